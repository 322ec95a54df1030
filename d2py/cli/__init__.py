"""The `d2py` command. Taught in :doc:`/doc/deploy/your-model`."""

import io
import os
import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence

from d2py.cli.options import parse
from d2py.errors import Error, needs_full_install
from d2py.utils.imports import without_torch

# The library's messages name Python's arguments. These options stand for them.
_OPTIONS = {
    r"`shapes`|shapes=\{": "write --shape NAME=1,3,224,224",
    r"keypoint_shape": "write --task pose --keypoints 17 3",
    r"class_count=,": "write --task segment, or --task pose --keypoints 17 3",
    r"d2py\.graph\.describe|layout=|task=": (
        "use --task, --names and --layout, which are under `description` in --help"
    ),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status. Results go to stdout, the rest to stderr."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a class name's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options = parse(arguments)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"d2py: warning: {message}")
            _run(options)
    except Error as error:
        _say(f"d2py: error: {error}{_hint(str(error))}")
        return 1
    except BrokenPipeError:  # as after `| head`; Python would try to write again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    return 0


def _run(options: Namespace) -> None:
    """Each command imports only what it needs, so that --help does not wait for TVM."""
    if options.command == "compile":
        with needs_full_install("d2py compile"), without_torch():
            from d2py.cli.compiling import compile_file
        print(compile_file(options, _say))
    elif options.command == "wheel":
        with needs_full_install("d2py wheel"):
            from d2py.runtime.wheel import write_wheel
        print(write_wheel(options.output, options.tvm_wheel))
    else:
        from d2py.cli.running import predict, validate

        command = validate if options.command == "val" else predict
        command(options)


def _hint(message: str) -> str:
    hints = (hint for words, hint in _OPTIONS.items() if re.search(words, message))
    return next((f" On the command line, {hint}." for hint in hints), "")


def _say(text: str) -> None:
    print(" ".join(text.splitlines()), file=sys.stderr, flush=True)
