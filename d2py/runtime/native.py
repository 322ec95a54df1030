"""TVM's runtime library, without the rest of TVM: `import tvm` would also load the compiler."""

import sys
from importlib.metadata import version

# tvm_ffi imports PyTorch if it can, which costs a second and half a gigabyte.
_hide_torch = "torch" not in sys.modules
if _hide_torch:
    sys.modules["torch"] = None  # type: ignore[assignment]
try:
    import tvm_ffi
finally:
    if _hide_torch:
        del sys.modules["torch"]

tvm_ffi.libinfo.load_lib_ctypes("apache-tvm", "tvm_runtime", "RTLD_GLOBAL")

TVM_VERSION = version("apache-tvm")
release_unused_memory = tvm_ffi.get_global_func("vm.builtin.memory_manager.clear")
_CPU, _POOLED_ALLOCATOR = (1, 0), 2  # a device is a kind and an index


def start_machine(executable: tvm_ffi.Module) -> tvm_ffi.Module:
    """What `relax.VirtualMachine(executable, tvm.cpu())` does."""
    machine = executable["vm_load_executable"]()
    machine["vm_initialization"](*_CPU, _POOLED_ALLOCATOR)
    return machine
