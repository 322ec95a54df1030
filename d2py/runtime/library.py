"""From TVM's executable to a shared library, and back."""

import ctypes
import mmap
import re
import shutil
import struct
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
# In the library, TVM writes this name after its length, then a size, then the bytecode and weights.
_BYTECODE_KEY = struct.pack("<Q", 18) + b"relax.VMExecutable"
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
    _erase_weights(library)
    return executable


def _erase_weights(library: Path) -> None:
    """Frees the part of a loaded library's file from which TVM has copied the weights.

    A format 1 file has its weights inside the library, and the system keeps a library's file for
    as long as its code is in use, even once it is deleted. Without this the weights would be held
    twice. TVM reads them only while it loads, and has no call that releases them.
    """
    with library.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        key = content.find(_BYTECODE_KEY)
        if key < 0:
            return
        content.seek(key + len(_BYTECODE_KEY))
        (size,) = struct.unpack("<Q", content.read(8))
        start, end = content.tell(), content.tell() + size
        start += -start % mmap.PAGESIZE  # only whole pages can be freed
        end -= end % mmap.PAGESIZE
        if start < end:
            with suppress(AttributeError, OSError):  # only Linux can, and not on every file system
                content.madvise(mmap.MADV_REMOVE, start, end - start)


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
