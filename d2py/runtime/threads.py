"""Thread counts, and TVM's own pool, of which each calling thread has one.

A model runs on a `team`. The pool serves stock TVM, and saved files that hold no launcher.
"""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from functools import cache
from numbers import Integral
from queue import SimpleQueue
from typing import Any

from d2py.errors import InputError
from d2py.runtime.native import tvm_ffi
from d2py.utils.cores import pool_would_warn, usable_cores

_SHARE_ALL_CORES = -3  # TVM's affinity mode that pins no worker, so that callers do not collide
_caller = threading.local()


def check_threads(threads: int | None) -> None:
    """Refuses anything but a positive count, or None for the default."""
    if threads is not None and (not isinstance(threads, Integral) or threads < 1):
        raise InputError(f"threads is {threads!r}. Pass 1 or more, or None for the default.")


def limit_threads(count: int) -> None:
    """Has the models that this thread calls from now on use no more than `count` threads."""
    _caller.limit = count


def within_limit(threads: int) -> int:
    """`threads`, or fewer if this thread has set a limit."""
    return min(threads, getattr(_caller, "limit", threads))


def use_threads(count: int) -> None:
    """Makes this thread's parallel loops use `count` threads. Cheap when they do already."""
    if getattr(_caller, "wanted", None) == count and _caller.pool_size() == _caller.granted:
        return
    cores = [str(core) for core in usable_cores()]
    with _without_stderr() if pool_would_warn() else nullcontext():
        tvm_ffi.get_global_func("runtime.config_threadpool")(_SHARE_ALL_CORES, count, cores)
    _caller.pool_size = tvm_ffi.get_global_func("runtime.NumThreads")
    _caller.wanted, _caller.granted = count, _caller.pool_size()


def run_on_pool(function: Callable[[], Any], threads: int) -> Any:
    """Calls `function` in a thread that lives as long as its process, and so keeps its pool."""
    result: Future = Future()
    _pool_owner(os.getpid(), threads).put((function, result))
    return result.result()


@cache
def _pool_owner(process: int, threads: int) -> SimpleQueue:
    """The queue of a thread with a pool of this size. A forked process starts its own."""
    jobs: SimpleQueue = SimpleQueue()

    def run(function: Callable[[], Any], result: Future) -> None:
        try:
            use_threads(threads)
            result.set_result(function())
        except Exception as error:
            result.set_exception(error)

    def serve() -> None:
        while True:
            run(*jobs.get())

    threading.Thread(target=serve, name="d2py", daemon=True).start()
    return jobs


@contextmanager
def _without_stderr() -> Iterator[None]:
    """TVM's log has no switch, and writes to the process's standard error itself."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nothing:
            os.dup2(nothing.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
