"""The commands' options."""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from d2py.errors import InputError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="d2py", description="Compile, score and run vision models with TVM.")
    commands = parser.add_subparsers(metavar="COMMAND", dest="command", required=True)
    for name, (about, add_options) in _COMMANDS.items():
        add_options(commands.add_parser(name, help=about, description=about))
    return parser.parse_args(arguments)


def _compile(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", type=_path, help="an ONNX, .pt2 or TorchScript file")
    add("-o", "--output", metavar="OUT", type=_path, required=True, help="such as model.so")
    precision = command.add_mutually_exclusive_group().add_argument
    precision("--int8", action="store_true", help="quantize")
    precision("--bf16", action="store_true", help="multiply in bfloat16 on CPUs that can")
    add("--data", type=_path, help=f"{_DATA}: calibrate on its train split, and score on val")
    add("--calibrate", type=_path, metavar="FOLDER", help="photos to calibrate and check with")
    add("--count", type=_count, default=100, help="how many photos calibrate (default: 100)")
    shape = "[NAME=]1,3,224,224; again for each other input, and for each further shape"
    add("--shape", type=parse_shape, action="append", default=[], help=shape)
    target = "an instruction set, such as avx2 or neon-dot; again for more (default: this CPU's)"
    add("--target", action="append", help=target)
    add("--pixels", action="store_true", help="the file takes uint8 pixels, which is faster")
    add("--threads", type=int, help="(default: the cores of the machine that loads it)")
    limits = "fail below this (fp32 60, fp16 40, bf16 20, int8 10)"
    add("--min-snr", type=float, metavar="DB", help=limits)
    _description(command)


def _val(command: argparse.ArgumentParser) -> None:
    _saved_file(command)
    add = command.add_argument
    add("--data", type=_path, required=True, help=_DATA)
    add("--split", default="val", help="(default: val)")
    add("--json", action="store_true", help="print one object, with figures from 0 to 100")
    _description(command)


def _predict(command: argparse.ArgumentParser) -> None:
    _saved_file(command)
    add = command.add_argument
    add("sources", metavar="SOURCE", type=_path, nargs="+", help="a photo, a video or a folder")
    add("-o", "--output", metavar="FOLDER", type=_path, help="draw the results into this folder")
    add("--json", action="store_true", help="print one object a photo or frame, a line each")
    add("--confidence", type=_share, default=0.25, help="the least score to keep (default: 0.25)")
    _description(command)


def _wheel(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("-o", "--output", metavar="FOLDER", type=_path, default=".", help="(default: this one)")
    add("--tvm-wheel", type=_path, help="apache-tvm's wheel for another platform, to make it for")


def _saved_file(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("file", metavar="FILE", type=_path, help="a saved model; it is native code, so trust it")
    add("--threads", type=int, help="(default: as it was built)")
    add("--iou", type=_share, default=0.7, help="the overlap that makes a duplicate (default: 0.7)")


def _description(command: argparse.ArgumentParser) -> None:
    about = "Only for what the model does not say itself. An Ultralytics export says all of it."
    group = command.add_argument_group("description", about)
    add = group.add_argument
    add("--task", help="detect, segment, pose, obb or classify")
    add(
        "--names", type=_path, metavar="FILE", help="a data.yaml, or a text file with a name a line"
    )
    add("--layout", help="of the output, such as anchor-free or nms-free")
    add("--keypoints", type=int, nargs=2, metavar="N", help="how many, and values for each: 17 3")
    add("--mean", type=_numbers, nargs="+", help="one, or one a channel, in pixel units (YOLO: 0)")
    add("--std", type=_numbers, nargs="+", help="the input is (pixel - mean) / std (YOLO: 255)")
    add("--bgr", action="store_true", help="the model takes BGR, not RGB")
    fit = group.add_mutually_exclusive_group().add_argument
    fit("--crop", type=float, help="crop to this central share, such as 0.875 (default: letterbox)")
    fit("--stretch", action="store_true", help="stretch a photo to fill the input")


_DATA = "a data.yaml, or a folder with a subfolder for each class"
_COMMANDS = {
    "compile": ("Compile a model to one file, check it against the source, and time it.", _compile),
    "val": ("Score a saved model on labelled photos.", _val),
    "predict": ("Run a saved model on photos and videos.", _predict),
    "wheel": ("Write a small package that runs saved models, and cannot build them.", _wheel),
}


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def _share(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 1")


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
