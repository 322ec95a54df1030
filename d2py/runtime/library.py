"""From TVM's executable to a shared library, and back."""

import ctypes
import mmap
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from d2py.errors import InputError, UnsupportedError
from d2py.runtime import team
from d2py.runtime.host import CPU
from d2py.runtime.linker import find_compiler, link_objects
from d2py.runtime.native import tvm_ffi
from d2py.utils.file import scratch_file

# The functions that TVM's runtime library brings to every process that loads a model.
_RUNTIME_FUNCTIONS = ("vm.builtin.", "tvm.contrib.sort.")
# In the library, TVM writes this key, the size of the bytecode and weights, and then those.
_BYTECODE = re.compile(rb"\x12\0{7}relax\.VMExecutable(.{8})", re.DOTALL)
_HEADERS = 16 << 10  # bytes; more than an object file needs besides its content


def link(executable: Any, cpu: CPU, library: Path) -> None:
    """Links the executable into a shared library that needs nothing but TVM's runtime.

    The object files are left beside the library.
    """
    compiler = find_compiler(cpu)
    link_objects(compiler, cpu, _write_objects(executable.mod, library), library)
    if foreign := _foreign_functions(executable, library):
        raise UnsupportedError(
            f"The model cannot be saved: it calls {', '.join(foreign)}, which is registered in "
            "this process and is no part of TVM's runtime. Build it from operators and kernels "
            "only; for a simulated accelerator, build the module from before to_simulator."
        )


def open_library(library: Path) -> tvm_ffi.Module:
    """Loads a private copy of a model's library, and then empties the copy of its weights."""
    try:
        _install_launcher(library)
        executable = tvm_ffi.load_module(library, keep_module_alive=False)
    except (OSError, RuntimeError) as error:
        raise InputError(
            "The system refused the model's code. It must be built for this operating system, "
            f"and TMPDIR must be a folder that allows execution. {error}"
        ) from error
    # TVM has copied the weights into tensors. Where the system can, free the pages they came from.
    with library.open("r+b") as file, mmap.mmap(file.fileno(), 0) as pages:
        start, size = next((m.end(), m[1]) for m in _BYTECODE.finditer(pages))
        first, end = -(-start // mmap.PAGESIZE), start + int.from_bytes(size, "little")
        if (count := end // mmap.PAGESIZE - first) > 0:
            with suppress(AttributeError, OSError):
                pages.madvise(mmap.MADV_REMOVE, first * mmap.PAGESIZE, count * mmap.PAGESIZE)
    return executable


def _install_launcher(library: Path) -> None:
    """The first library that has a launcher lends it to the process, before TVM links to one."""
    if team.is_installed():
        return
    code = ctypes.CDLL(str(library))
    if hasattr(code, team.LAUNCH):
        launch, serve = (ctypes.cast(code[n], ctypes.c_void_p) for n in (team.LAUNCH, team.SERVE))
        team.install(launch.value or 0, serve.value or 0, owner=code)


def _write_objects(root: Any, library: Path) -> list[str]:
    """What TVM's `export_library` hands to the linker: the kernels, and the rest as one blob.

    LLVM ends the process when it cannot write a file. So it writes into memory, and only once
    Python has shown that a file of that size can be written.
    """
    modules = root._collect_dso_modules()
    # No instruction's machine code is longer than its text.
    sizes = [len(module.inspect_source("ll")) for module in modules]
    sizes.append(tvm_ffi.get_global_func("runtime.ModulePackImportsToTensor")(root).shape[0])
    pack = tvm_ffi.get_global_func("runtime.ModulePackImportsToLLVM")
    modules.append(pack(root, False, modules[-1].get_function("_get_target_string")(), ""))
    paths = [f"{library}.{index}.o" for index in range(len(modules))]
    for module, size, path in zip(modules, sizes, paths, strict=True):
        with scratch_file() as scratch:
            scratch.write_bytes(bytes(size + _HEADERS))
            module.write_to_file(str(scratch), "o")
            shutil.copyfile(scratch, path)
    return paths


def _foreign_functions(executable: Any, library: Path) -> list[str]:
    """What the bytecode or a kernel looks up by name, and another process would not find."""
    names = set(re.findall(r"^ +call +(\S+)", executable.as_text(), re.MULTILINE))
    names |= {name.decode() for name in re.findall(rb"\.tvm_func\.([^\0]+)", library.read_bytes())}
    return sorted(
        name
        for name in names
        if not name.startswith(_RUNTIME_FUNCTIONS)
        and tvm_ffi.get_global_func(name, allow_missing=True) is not None
    )
