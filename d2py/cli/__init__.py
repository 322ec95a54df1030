"""The `d2py` command. Taught in :doc:`/doc/deploy/your-model`."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from d2py.errors import Error, InputError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status. Results go to stdout, the rest to stderr."""
    try:
        options = _parse(arguments)
        from d2py.cli.compiling import compile_file  # imports TVM, for which --help need not wait

        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"d2py: warning: {message}")
            print(compile_file(options, _say))
    except Error as error:
        message = f"d2py: error: {error}"
        if "shapes" in str(error):
            message += " On the command line, write --shape NAME=1,3,224,224."
        _say(message)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _say(text: str) -> None:
    print(" ".join(text.splitlines()), file=sys.stderr, flush=True)


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="d2py", description="Compile vision models with Apache TVM.")
    about = "Compile a model to one file, check that against the source, and time it."
    command = parser.add_subparsers(metavar="COMMAND", required=True).add_parser(
        "compile", help=about, description=about
    )
    add = command.add_argument
    add("model", metavar="MODEL", type=_path, help="an ONNX, .pt2 or TorchScript file")
    add("-o", "--output", metavar="OUT", type=_path, required=True, help="such as model.so")
    add(
        "--shape",
        type=parse_shape,
        action="append",
        default=[],
        help="[NAME=]1,3,224,224; once an input",
    )
    add("--target", help="an instruction set, such as avx2 or neon-dot (default: this CPU's)")
    add("--threads", type=int, help="(default: the cores of the machine that loads it)")
    add("--min-snr", type=float, metavar="DB", help="fail below this (fp32 60, fp16 40, int8 10)")
    add = command.add_argument_group("int8").add_argument
    add("--int8", action="store_true", help="quantize; needs --calibrate, --mean and --std")
    add("--calibrate", type=_path, metavar="FOLDER", help="photos to calibrate and check with")
    add("--mean", type=_numbers, nargs="+", help="one, or one a channel, in pixel units (YOLO: 0)")
    add("--std", type=_numbers, nargs="+", help="the input is (pixel - mean) / std (YOLO: 255)")
    add("--bgr", action="store_true", help="the model takes BGR, not RGB")
    add("--crop", type=float, help="crop to this central share, such as 0.875 (default: letterbox)")
    add("--count", type=int, default=100, help="how many photos calibrate (default: 100)")
    options = parser.parse_args(arguments)
    photo_options = [options.calibrate, options.mean, options.std]
    if any([options.int8, options.bgr, options.crop, *photo_options]) and not all(photo_options):
        command.error(
            "Photos take all of --calibrate FOLDER, --mean and --std, and --int8 needs photos"
        )
    if options.count < 1:
        command.error("--count must be 1 or more")
    return options


def _path(text: str) -> Path:
    return Path(text).expanduser()  # a shell leaves the tilde in --output=~/model.so


def parse_shape(text: str) -> tuple[str | None, tuple[int, ...]]:
    """The value of `--shape`: the input's name, if it is given, and its sizes."""
    name, _, sizes = text.rpartition("=")
    try:
        shape = tuple(int(size) for size in sizes.strip("()[]").replace("x", ",").split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like images=1,3,224,224") from None
    return name or None, shape


def _numbers(text: str) -> list[float]:
    try:
        return [float(number) for number in text.rstrip(",").split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number") from None
