"""From TVM's executable to a shared library, and back."""

import ctypes
import json
import mmap
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from d2py.errors import InputError, UnsupportedError
from d2py.runtime import team
from d2py.runtime.host import CPU
from d2py.runtime.linker import find_compiler, link_objects
from d2py.runtime.native import tvm_ffi
from d2py.utils.cores import default_threads
from d2py.utils.file import scratch_file

# The functions that TVM's runtime library brings to every process that loads a model.
_RUNTIME_FUNCTIONS = ("vm.builtin.", "tvm.contrib.sort.")
_HEADERS = 16 << 10  # bytes; more than an object file needs besides its content
WEIGHTS = "d2py_weights"
_PLACEHOLDER = "The weights go here."
# TVM copies an executable's constants out of the library while it loads it. Read-only data is only
# mapped, so it is never held twice, and what no call reads is never in memory. This reserves such
# data, and returns it as a DLTensor on the CPU, which is type 7 in TVM's calling convention.
_ROOM_FOR_WEIGHTS = """
target triple = "{triple}"
@data = private constant <{{[{marked} x i8], [{size} x i8]}}>
  <{{[{marked} x i8] c"{placeholder}", [{size} x i8] zeroinitializer}}>,
  code_model "large", align 64
@shape = private constant i64 {size}
@tensor = private constant {{ptr, i32, i32, i32, i8, i8, i16, ptr, ptr, i64}}
  {{ptr @data, i32 1, i32 0, i32 1, i8 1, i8 8, i16 1, ptr @shape, ptr null, i64 0}}
define i32 @__tvm_ffi_{name}(ptr %self, ptr %arguments, i32 %count, ptr %result) {{
  store {{i32, i32, ptr}} {{i32 7, i32 0, ptr @tensor}}, ptr %result
  ret i32 0
}}
"""


class Code(Protocol):
    """What a back end has compiled. Each call makes a new executable from it."""

    def whole(self) -> Any:
        """An executable with the weights among its constants."""

    def apart(self) -> tuple[Any, np.ndarray]:
        """An executable that calls `WEIGHTS` for the weights, and their bytes."""


def link(code: Code, cpu: CPU, library: Path) -> None:
    """Links the code into a shared library that needs nothing but TVM's runtime.

    The object files are left beside the library.
    """
    compiler = find_compiler(cpu)
    executable, weights = code.apart()
    objects = _write_objects(executable.mod, weights, library)
    if foreign := _foreign_functions(executable, objects[:-1]):
        raise UnsupportedError(
            f"The model cannot be saved: it calls {', '.join(foreign)}, which is registered in "
            "this process and is no part of TVM's runtime. Build it from operators and kernels "
            "only; for a simulated accelerator, build the module from before to_simulator."
        )
    link_objects(compiler, cpu, objects, library)


def open_library(library: Path) -> tvm_ffi.Module:
    """Loads a private copy of a model's library."""
    try:
        _install_launcher(library)
        return tvm_ffi.load_module(library, keep_module_alive=False)
    except (OSError, RuntimeError) as error:
        raise InputError(
            "The system refused the model's code. It must be built for this operating system, "
            f"and TMPDIR must be a folder that allows execution. {error}"
        ) from error


def page_out_weights(executable: tvm_ffi.Module) -> None:
    """Lets go of a loaded library's weights. A later call would read them from its file again.

    Unloading does the same, but the library that brought the launcher is never unloaded.
    """
    if executable.implements_function(WEIGHTS, query_imports=True):
        weights = executable.get_function(WEIGHTS, query_imports=True)()
        skipped = -weights.data_ptr() % mmap.PAGESIZE  # only whole pages, with nothing else in them
        size = max(weights.shape[0] - skipped, 0) // mmap.PAGESIZE * mmap.PAGESIZE
        start = ctypes.c_void_p(weights.data_ptr() + skipped)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def _install_launcher(library: Path) -> None:
    """Installs this library's launcher, unless the process has one already.

    This must come first, because TVM binds a library to the current launcher while it loads it.
    """
    if team.is_installed():
        return
    code = ctypes.CDLL(str(library))
    if hasattr(code, team.LAUNCH):
        launch, serve = (ctypes.cast(code[n], ctypes.c_void_p) for n in (team.LAUNCH, team.SERVE))
        team.install(launch.value or 0, serve.value or 0, owner=code)


def _write_objects(root: Any, weights: np.ndarray, library: Path) -> list[str]:
    """The kernels and the bytecode, as TVM's `export_library` links them, and then the weights.

    LLVM ends the process when it cannot write a file. So it writes into memory, and only once
    Python has shown that a file of that size can be written.
    """
    modules = root._collect_dso_modules()
    target = modules[0].get_function("_get_target_string")()
    # No instruction's machine code is longer than its text.
    sizes = [len(module.inspect_source("ll")) for module in modules]
    sizes.append(tvm_ffi.get_global_func("runtime.ModulePackImportsToTensor")(root).shape[0])
    modules.append(
        tvm_ffi.get_global_func("runtime.ModulePackImportsToLLVM")(root, False, target, "")
    )
    sizes.append(weights.size)
    modules.append(_room_for(weights, json.loads(target)["mtriple"]))
    paths = [f"{library}.{index}.o" for index in range(len(modules))]

    def write(module: tvm_ffi.Module, size: int, path: str) -> None:
        with scratch_file() as scratch:
            scratch.write_bytes(bytes(size + _HEADERS))
            module.write_to_file(str(scratch), "o")
            shutil.copyfile(scratch, path)

    with ThreadPoolExecutor(default_threads()) as pool:
        list(pool.map(write, modules, sizes, paths))
    with open(paths[-1], "r+b") as file:
        file.seek(file.read(_HEADERS).index(_PLACEHOLDER.encode()))
        file.write(weights.data)
    return paths


def _room_for(weights: np.ndarray, triple: str) -> tvm_ffi.Module:
    sizes = {"size": weights.size, "marked": len(_PLACEHOLDER)}
    source = _ROOM_FOR_WEIGHTS.format(
        triple=triple, name=WEIGHTS, placeholder=_PLACEHOLDER, **sizes
    )
    with scratch_file() as path:
        path.write_text(source)
        return tvm_ffi.get_global_func("ffi.Module.load_from_file.ll")(str(path), "ll")


def _foreign_functions(executable: Any, objects: list[str]) -> list[str]:
    """What the bytecode or a kernel looks up by name, and another process would not find."""
    names = set(re.findall(r"^ +call +(\S+)", executable.as_text(), re.MULTILINE))
    for path in objects:
        found = re.findall(rb"\.tvm_func\.([^\0]+)", Path(path).read_bytes())
        names |= {name.decode() for name in found}
    return sorted(
        name
        for name in names
        if not name.startswith(_RUNTIME_FUNCTIONS)
        and tvm_ffi.get_global_func(name, allow_missing=True) is not None
    )
