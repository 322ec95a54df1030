"""Which program links a model's code."""

import shutil

from d2py.errors import UnsupportedError
from d2py.runtime.host import host_cpu


def find_compiler(architecture: str) -> str:
    """The program that links code for this architecture."""
    from tvm.support.cc import get_cc

    compiler, package = get_cc() or "g++", "g++"
    if architecture != host_cpu().architecture:
        compiler = f"{architecture}-linux-gnu-g++"
        package = f"g++-{architecture.replace('_', '-')}-linux-gnu"
    if not shutil.which(compiler):
        raise UnsupportedError(
            f"Saving a model for {architecture} needs a C++ compiler to link it, and {compiler} "
            f"was not found. Install it. On Debian or Ubuntu: sudo apt install {package}"
        )
    return compiler
