"""Sizing TVM's thread pool, of which each calling thread has its own."""

import os
import threading
from numbers import Integral

from d2py.errors import InputError
from d2py.runtime.native import tvm_ffi

_SHARE_ALL_CORES = -3  # TVM's affinity mode that pins no worker, so that callers do not collide
_caller = threading.local()


def usable_cores() -> list[int]:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def check_threads(threads: int | None) -> None:
    """Refuses anything but a positive count, or None for all usable cores."""
    if threads is not None and (not isinstance(threads, Integral) or threads < 1):
        raise InputError(f"threads is {threads!r}. Pass 1 or more, or None for all usable cores.")


def use_threads(count: int) -> None:
    """Makes this thread's parallel loops use `count` threads. Cheap when they do already."""
    if getattr(_caller, "wanted", None) == count and _caller.pool_size() == _caller.granted:
        return
    cores = [str(core) for core in usable_cores()]
    tvm_ffi.get_global_func("runtime.config_threadpool")(_SHARE_ALL_CORES, count, cores)
    _caller.pool_size = tvm_ffi.get_global_func("runtime.NumThreads")
    _caller.wanted, _caller.granted = count, _caller.pool_size()
