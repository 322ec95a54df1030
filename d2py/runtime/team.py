"""The threads that help a caller with a model's parallel loops.

TVM's own pool belongs to one calling thread, and waits for each of its workers: it is slow to
start and to end, and it hangs in a forked process, where the workers are gone. A team is lent to
one call at a time, and its caller does any task that no helper has begun. The machine code for
that is in every model; `d2py.cpu.launcher` generates it. Taught in :doc:`/doc/kernels/threads`.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from time import CLOCK_MONOTONIC, monotonic
from typing import Any

import numpy as np

from d2py.runtime.native import FFI_LIBRARY
from d2py.utils.cores import usable_cores

# Saved files depend on all of these. For another layout, give the two functions other names.
LAUNCH, SERVE = "d2py_team_launch_2", "d2py_team_serve_2"
STREAM = 1, 1  # a caller's board is its "stream" on this device: TVM keeps one for each thread
TASK_COUNT = 1, 2  # and here a kernel leaves the number of tasks in its next parallel loop
ROW = 16  # 64-bit words; each thread's row of the board has its cache lines to itself
THREADS, CLOCK, LATE = 1, 2, 3  # words of the header; LATE is the nanoseconds lost to late helpers

TOLERATED = 0.05  # the share of its time that a caller may lose to late helpers
GRACE = 0.01  # for each of these seconds that it has lost beyond that, it does without one helper

_set_stream = ctypes.PyDLL(FFI_LIBRARY).TVMFFIEnvSetStream
_set_stream.argtypes = [ctypes.c_int32, ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p]
_serve: Callable[[int, int], int] | None = None
_idle: list["Team"] = []
_teams: list["Team"] = []


def is_installed() -> bool:
    """Whether the code that TVM loads from now on runs its parallel loops on teams."""
    return _serve is not None


def install(launch: int, serve: int, owner: object) -> None:
    """Takes the addresses of the two functions, and keeps the `owner` of their code for ever."""
    global _serve
    if _serve is None:
        _keep(owner)
        register = ctypes.CDLL(FFI_LIBRARY).TVMFFIEnvModRegisterContextSymbol
        register(b"__TVMBackendParallelLaunch", ctypes.c_void_p(launch))
        _serve = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64)(serve)


def run(function: Callable[[], Any], threads: int) -> Any:
    """Calls `function` in this thread, with its parallel loops shared among `threads`."""
    team = _borrow(threads) if threads > 1 else None
    outer = ctypes.c_void_p()  # a kernel may call Python, and that another model
    try:
        _set_stream(*STREAM, (team or _alone).address, ctypes.byref(outer))
        if team:
            team.wake(threads)
        return function()
    finally:
        _set_stream(*STREAM, outer, None)
        if team:
            team.wanted = 0
            _idle.append(team)


class Team:
    """A board on which a caller offers tasks, and the helpers that watch a row each."""

    def __init__(self, rows: int) -> None:
        words = np.zeros((rows + 2) * ROW, np.int64)  # and the header, and room to align them
        _keep(words)
        skipped = -words.ctypes.data % (ROW * words.itemsize)  # bytes, up to a row's boundary
        self.board = words[skipped // words.itemsize :].data
        self.board[THREADS], self.board[CLOCK] = 1, CLOCK_MONOTONIC
        self.rows = rows
        self.address = words.ctypes.data + skipped
        self.wanted = 0  # threads, while a call runs
        self.lost, self.counted = 0.0, monotonic()  # seconds, and when they were added up
        self.awake: list[threading.Event] = []

    def wake(self, threads: int) -> None:
        """Has `threads - 1` helpers watch the board. It does not wait for them."""
        threads = min(threads, self.rows)  # the launcher writes a row for each, unchecked
        threads -= self._spared(threads - 1)
        if self.board[THREADS] != threads:
            self.board[THREADS] = threads
        self.wanted = threads
        while len(self.awake) < threads - 1:
            awake = threading.Event()
            arguments = len(self.awake) + 1, awake
            threading.Thread(target=self._help, name="d2py", args=arguments, daemon=True).start()
            self.awake.append(awake)
        for awake in self.awake[: threads - 1]:
            if not awake.is_set():
                awake.set()

    def _spared(self, helpers: int) -> int:
        """How many helpers to do without. They are late when there are too few cores for all."""
        now, late = monotonic(), self.board[LATE] / 1e9
        excess = min(late - TOLERATED * (now - self.counted), 0.75 * GRACE)  # once is no habit
        self.lost, self.counted = min(max(self.lost + excess, 0), (helpers + 1) * GRACE), now
        if late:  # a write takes the header out of the helpers' caches
            self.board[LATE] = 0
        return min(int(self.lost / GRACE), helpers)

    def _help(self, row: int, awake: threading.Event) -> None:
        assert _serve is not None
        while awake.wait():
            _serve(self.address, row)
            awake.clear()
            if row < self.wanted:  # the call goes on, or the next has begun
                awake.set()


def _borrow(threads: int) -> Team | None:
    """An idle team. There is none when other calls keep all the cores busy already."""
    try:
        return _idle.pop()
    except IndexError:
        cores = len(usable_cores())
        if _teams and (len(_teams) + 1) * threads > cores:
            return None
        team = Team(max(os.cpu_count() or 1, cores))  # PYTHON_CPU_COUNT may understate the first
        _teams.append(team)
        return team


def _keep(owner: object) -> None:
    """Python's exit must not free what a helper may still be reading."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


def _forget_helpers() -> None:
    _idle.clear()
    _teams.clear()


_alone = Team(1)
os.register_at_fork(after_in_child=_forget_helpers)
