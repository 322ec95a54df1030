"""Compiling run_model.cpp, and running saved models with it, on this CPU or on an emulated Arm."""

import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from d2py.book.assets import asset
from d2py.runtime import Model

SOURCE = Path(__file__).with_name("run_model.cpp")


def compile_runner(compiler: Path, wheels: Path, program: Path) -> None:
    """Compiles the program against the packages `tvm` and `tvm_ffi` in the folder `wheels`."""
    command: list[str | Path] = [compiler, "-std=c++17", SOURCE, "-o", program]
    for package in (wheels / "tvm", wheels / "tvm_ffi"):
        command += [f"-I{package}/include", f"-L{package}/lib", f"-Wl,-rpath,{package}/lib"]
    # The program names no symbol of the runtime, which registers its functions as it is loaded.
    # GNU's linker would drop such a library. Apple's keeps it, and refuses the option.
    if sys.platform != "darwin" or "linux" in Path(compiler).name:
        command.append("-Wl,--no-as-needed")
    command += ["-ltvm_runtime", "-ltvm_runtime_extra", "-ltvm_ffi"]
    subprocess.run(command, check=True)


def emulate(model: Model, *inputs: np.ndarray, cpu: str) -> list[np.ndarray]:
    """Saves a model built for Arm, and runs the file on the processor that QEMU calls `cpu`."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        model.save(folder / "model.so")
        command = [*_emulator(cpu), "./model.so", "output"]
        for index, array in enumerate(inputs):
            array.tofile(folder / f"input{index}.bin")
            command += [f"input{index}.bin", str(array.dtype), "x".join(map(str, array.shape))]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr.strip())
        return [
            np.fromfile(folder / f"output{index}.bin", dtype).reshape(shape)
            for index, (_, shape, dtype) in enumerate(model.outputs)
        ]


def _emulator(cpu: str) -> list[str | Path]:
    compiler = asset("aarch64-linux-gnu-g++")
    libc = subprocess.check_output([compiler, "-print-file-name=libc.so.6"], text=True).strip()
    root = Path(libc).resolve().parents[1]  # where QEMU finds Arm's system libraries
    return [asset("qemu-aarch64"), "-cpu", cpu, "-L", root, Path(_arm_runner().name, "run_model")]


@cache
def _arm_runner() -> TemporaryDirectory[str]:
    folder = TemporaryDirectory()
    program = Path(folder.name, "run_model")
    compile_runner(asset("aarch64-linux-gnu-g++"), asset("tvm-aarch64"), program)
    return folder
