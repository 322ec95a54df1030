"""Which program links a model's code, and calling it."""

import shutil
import subprocess
from pathlib import Path

from d2py.errors import UnsupportedError
from d2py.runtime.host import CPU, host_cpu

# Debian has a package g++-ARCHITECTURE-linux-gnu for each of these.
_CROSS_PACKAGES = ("aarch64", "x86_64", "powerpc64le", "riscv64", "s390x")
_EXPORT = "model.executable.export_library(path, fcompile=tvm.support.{})"
_ELSEWHERE = {
    "darwin": "Build and save it on a Mac.",
    "android": f"With Android's NDK, TVM can: {_EXPORT.format('ndk.create_shared')}.",
    "wasm": f"With Emscripten, TVM can: {_EXPORT.format('emcc.create_tvmjs_wasm')}.",
}


def find_compiler(cpu: CPU) -> str:
    """The program that links code for this architecture and operating system."""
    from tvm.support.cc import get_cc  # only saving needs the whole of TVM

    if _is_native(cpu):
        compiler, package = get_cc() or "g++", "g++"
        on_a_mac = "Install Apple's: xcode-select --install"
    elif cpu.system in ("linux", "") and cpu.architecture in _CROSS_PACKAGES:
        compiler = f"{cpu.architecture}-linux-gnu-g++"
        package = f"g++-{cpu.architecture.replace('_', '-')}-linux-gnu"
        on_a_mac = (
            "Apple's tools cannot link for Linux: put a cross compiler of that name on the PATH, "
            "or build in a Linux container. For a model that runs on this Mac, pass no `target`."
        )
    elif cpu.system == "linux" and shutil.which(own := f"{cpu.architecture}-linux-gnu-g++"):
        return own
    else:
        advice = _ELSEWHERE.get(cpu.system, "Pass your own to model.executable.export_library.")
        raise UnsupportedError(
            f"d2py knows no linker for {cpu.architecture} on {cpu.system}, and so cannot save "
            f"this model. {advice}"
        )
    if not shutil.which(compiler):
        on_linux = f"Install it. On Debian or Ubuntu: sudo apt install {package}"
        raise UnsupportedError(
            f"Saving a model for {cpu.architecture} needs a C++ compiler to link it, and "
            f"{compiler} was not found. {on_a_mac if host_cpu().system == 'darwin' else on_linux}"
        )
    return compiler


def link_objects(compiler: str, cpu: CPU, objects: list[str], library: Path) -> None:
    """Links object files for `cpu` into a shared library."""
    from tvm.support.cc import create_shared

    try:
        if _is_native(cpu):
            create_shared(str(library), objects, cc=compiler)
        else:  # on a Mac, TVM would add options that only Apple's linker takes
            command = [compiler, "-shared", "-fPIC", "-o", str(library), *objects]
            subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
    except (RuntimeError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", error)
        raise UnsupportedError(f"{compiler} could not link the model. {cause}") from error


def _is_native(cpu: CPU) -> bool:
    return not host_cpu().lacks(CPU(cpu.architecture, system=cpu.system))
