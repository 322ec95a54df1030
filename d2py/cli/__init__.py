"""The `d2py` command. Taught in :doc:`/doc/deploy/your-model`."""

import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence

from d2py.cli.options import parse
from d2py.errors import Error, needs_full_install
from d2py.utils.imports import without_torch


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status. Results go to stdout, the rest to stderr."""
    try:
        options = parse(arguments)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"d2py: warning: {message}")
            _run(options)
    except Error as error:
        message = f"d2py: error: {error}"
        if "`shapes`" in message or "shapes={" in message:
            message += " On the command line, write --shape NAME=1,3,224,224."
        if "d2py.graph.describe" in message:
            message += " On the command line, see the options under `description` in --help."
        _say(message)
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


def _say(text: str) -> None:
    print(" ".join(text.splitlines()), file=sys.stderr, flush=True)
