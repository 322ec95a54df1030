"""TVM's runtime library, without the rest of TVM: `import tvm` would also load the compiler."""

import ctypes
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from d2py.utils.imports import without_torch

with without_torch():
    import tvm_ffi

LIBRARIES = ("tvm_runtime", "tvm_runtime_extra")  # the second has `tvm.contrib.sort`
BUNDLED = Path(__file__).with_name("lib")  # where the run-only wheel has them
if BUNDLED.exists():
    TVM_VERSION = (BUNDLED / "VERSION").read_text().strip()
    for _library in LIBRARIES:
        ctypes.CDLL(str(next(BUNDLED.glob(f"lib{_library}.*"))), ctypes.RTLD_GLOBAL)
else:
    TVM_VERSION = version("apache-tvm")
    for _library in LIBRARIES:
        tvm_ffi.libinfo.load_lib_ctypes("apache-tvm", _library, "RTLD_GLOBAL")

FFI_LIBRARY = tvm_ffi.libinfo.find_libtvm_ffi()
_CPU = (1, 0)  # a device is a kind and an index
_POOLED_ALLOCATOR = 2


def start_machine(executable: tvm_ffi.Module) -> tvm_ffi.Module:
    """What `relax.VirtualMachine(executable, tvm.cpu())` does."""
    machine = executable["vm_load_executable"]()
    machine["vm_initialization"](*_CPU, _POOLED_ALLOCATOR)
    return machine


def release_unused_memory() -> None:
    """Hands back to the system what TVM's pool, and then the C library, keep for reuse."""
    tvm_ffi.get_global_func("vm.builtin.memory_manager.clear")()
    with suppress(AttributeError, TypeError):  # only glibc has this function
        ctypes.CDLL(None).malloc_trim(0)
