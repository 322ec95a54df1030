"""The machine code with which a team of threads shares a parallel loop; see `d2py.runtime.team`.

TVM compiles a parallel loop into a function of a task's number. The launcher puts a stretch of
the tasks into each thread's row of the board. A thread claims tasks from the front of its own row,
and then from the back of the others. The caller waits only for tasks that have been claimed.
Taught in :doc:`/doc/kernels/threads`.
"""

from functools import cache
from typing import Any, no_type_check

import numpy as np
import tvm
from tvm import tirx
from tvm.script import tirx as T
from tvm.tirx import transform

from d2py.cpu.isa import InstructionSet, instruction_set
from d2py.runtime import team
from d2py.runtime.team import CLOCK, LATE, LAUNCH, ROW, SERVE, STREAM, TASK_COUNT, THREADS

# The words of a thread's row. The loop's function reads the second: how many tasks there are.
STATE, TASKS, WORK, CLOSURE, TURN_ENDS = range(5)
FAILED = 4  # the header's words for a task that failed in the caller, and in a helper
# STATE is three numbers: the first unclaimed task, the end of those, and the unfinished claims.
FRONT, BACK, RUNNING = 1, 1 << 20, 1 << 40
TASKS_A_THREAD = 4  # for a kernel that does not say how many it has
LARGEST_CLAIM = 8  # tasks

# Nanoseconds. A helper that offers its core to others between claims seldom loses it during one.
TURN = 500_000
SPIN = 20_000  # a helper without work keeps its core this long, and then offers it at each look
DOZE = 200_000  # any longer wait is spent in naps, so that the core is free for whoever is late
PATIENCE = 2_000_000  # after this long without work, a helper sleeps until it is woken
NAP = 50  # microseconds

ADDRESSES, SHARE = "d2py_team_addresses", "d2py_team_share"
FAILURE = "A task of a parallel loop failed."

# TIR has no atomic access and no function pointers. Each of these is one instruction of LLVM's.
_SHIMS = f"""
define i64 @acquire(ptr %word) {{
  %value = load atomic i64, ptr %word acquire, align 8
  ret i64 %value
}}
define i32 @publish(ptr %word, i64 %value) {{
  store atomic i64 %value, ptr %word release, align 8
  ret i32 0
}}
define i64 @increase(ptr %word, i64 %amount) {{
  %before = atomicrmw add ptr %word, i64 %amount release
  ret i64 %before
}}
define i64 @exchange(ptr %word, i64 %old, i64 %new) {{
  %outcome = cmpxchg ptr %word, i64 %old, i64 %new acq_rel acquire
  %before = extractvalue {{ i64, i1 }} %outcome, 0
  ret i64 %before
}}
define i32 @perform(ptr %work, i32 %task, ptr %row, ptr %closure) {{
  %result = call i32 %work(i32 %task, ptr %row, ptr %closure)
  ret i32 %result
}}
declare i32 @{LAUNCH}(ptr, ptr, i32)
declare i32 @{SERVE}(ptr, i64)
define ptr @launch_address() {{ ret ptr @{LAUNCH} }}
define ptr @serve_address() {{ ret ptr @{SERVE} }}
"""


def _row(board: Any, thread: Any) -> Any:
    """The board begins with a header. Thread 0 is the caller."""
    return tirx.handle_add_byte_offset(board, (thread + 1) * ROW * 8)


def _word(row: Any, column: Any) -> Any:
    return tirx.handle_add_byte_offset(row, T.int64(8) * column)


def _read(row: Any, column: Any) -> Any:
    return tirx.call_extern("int64", "acquire", _word(row, column))


def _write(row: Any, column: Any, value: Any) -> Any:
    return tirx.call_extern("int32", "publish", _word(row, column), T.int64(0) + value)


def _field(state: Any, unit: int) -> Any:
    return tirx.truncmod(tirx.truncdiv(state, T.int64(unit)), BACK)


def _unclaimed(state: Any) -> Any:
    return _field(state, BACK) - _field(state, FRONT)


def _now(board: Any) -> Any:
    """Writes the statements that read the clock, and returns its nanoseconds."""
    time = T.alloc_buffer((2,), "int64", scope="local")
    T.evaluate(tirx.call_extern("int32", "clock_gettime", T.int32(_read(board, CLOCK)), time.data))
    return time[0] * 1_000_000_000 + time[1]


@no_type_check  # TVMScript's annotations are not Python's
@cache
def _functions() -> dict[str, tirx.PrimFunc]:
    @T.prim_func
    def share(board: T.handle, thread: T.int64) -> T.int32:
        # Works until no task is left unclaimed.
        threads: T.let = _read(board, THREADS)
        # With one task a thread, a helper's look at other rows would only disturb their owners.
        looks_around: T.let = thread == 0 or _read(_row(board, thread), TASKS) > threads
        step: T.int64 = 0
        while step < T.Select(looks_around, threads, T.int64(1)):
            owner: T.let = T.Select(thread + step < threads, thread + step, thread + step - threads)
            row: T.let = _row(board, owner)
            state: T.let = _read(row, STATE)
            # Claims shrink towards the end, so that the threads finish together.
            count: T.let = T.min(T.truncdiv(_unclaimed(state) + 2, 3), LARGEST_CLAIM)
            first: T.let = T.Select(step == 0, _field(state, FRONT), _field(state, BACK) - count)
            claimed: T.let = state + RUNNING + count * T.Select(step == 0, FRONT, -BACK)
            if count == 0:
                step = step + 1
            elif T.call_extern("int64", "exchange", _word(row, STATE), state, claimed) == state:
                work: T.let = T.reinterpret("handle", _read(row, WORK))
                closure: T.let = T.reinterpret("handle", _read(row, CLOSURE))
                for i in range(count):
                    if (
                        T.call_extern("int32", "perform", work, T.int32(first + i), row, closure)
                        != 0
                    ):
                        _write(board, FAILED + T.min(thread, 1), 1)
                T.call_extern("int64", "increase", _word(row, STATE), T.int64(-RUNNING))
                if thread > 0:  # noqa: SIM102
                    if _now(board) > _read(_row(board, thread), TURN_ENDS):
                        T.call_extern("int32", "sched_yield")
                        _write(_row(board, thread), TURN_ENDS, _now(board) + TURN)
        return 0

    @T.prim_func
    def launch(work: T.handle, closure: T.handle, count: T.int32) -> T.int32:
        T.attr(0, "pragma_import_llvm", _SHIMS)
        stated = T.alloc_buffer((1,), "int64", scope="local")
        nothing: T.let = T.reinterpret("handle", T.int64(0))
        T.call_extern("int32", "TVMFFIEnvSetStream", *TASK_COUNT, nothing, stated.data)
        board: T.let = T.call_extern("handle", "TVMFFIEnvGetStream", *STREAM)
        if T.isnullptr(board):  # not within a model's call
            if T.call_extern("int32", "TVMBackendParallelLaunch", work, closure, count) != 0:
                T.tvm_throw_last_error()
            return 0
        threads: T.let = _read(board, THREADS)
        if threads == 1:  # to the function, the header is a row with one task
            if T.call_extern("int32", "perform", work, 0, board, closure) != 0:
                T.tvm_throw_last_error()
            return 0

        tasks: T.let = T.Select(stated[0] > 0, T.max(stated[0], threads), threads * TASKS_A_THREAD)
        for step in range(threads):
            thread: T.let = threads - 1 - step  # the helpers first
            row: T.let = _row(board, thread)
            front: T.let = T.truncdiv(thread * tasks + threads - 1, threads)
            back: T.let = T.truncdiv((thread + 1) * tasks + threads - 1, threads)
            _write(row, TASKS, tasks)
            _write(row, WORK, T.reinterpret("int64", work))
            _write(row, CLOSURE, T.reinterpret("int64", closure))
            _write(row, STATE, front * FRONT + back * BACK)
        start: T.let = _now(board)
        T.call_extern("int32", SHARE, board, T.int64(0))

        done: T.let = _now(board)
        waited: T.int64 = 0
        for thread in range(threads):
            while _read(_row(board, thread), STATE) >= RUNNING:
                if waited > DOZE:
                    T.call_extern("int32", "usleep", NAP)
                waited = _now(board) - done
        # One claim should take no longer than the caller took for all of its own.
        if waited > DOZE + done - start:
            _write(board, LATE, _read(board, LATE) + waited)

        if _read(board, FAILED) + _read(board, FAILED + 1) != 0:
            if _read(board, FAILED) == 0:  # the error itself stays in the helper's thread
                T.call_extern("int32", "TVMFFIErrorSetRaisedFromCStr", "RuntimeError", FAILURE)
            _write(board, FAILED, 0)
            _write(board, FAILED + 1, 0)
            T.tvm_throw_last_error()
        return 0

    @T.prim_func
    def serve(board: T.handle, thread: T.int64) -> T.int32:
        worked: T.int64 = _now(board)
        idle: T.int64 = 0
        while idle < PATIENCE:
            if _unclaimed(_read(_row(board, thread), STATE)) > 0:
                T.call_extern("int32", SHARE, board, thread)
                worked = _now(board)
            elif idle > DOZE:
                T.call_extern("int32", "usleep", NAP)
            elif idle > SPIN:
                T.call_extern("int32", "sched_yield")
            idle = _now(board) - worked
        return 0

    @T.prim_func
    def addresses(found: T.Buffer((2,), "int64")) -> None:
        found[0] = T.reinterpret("int64", T.call_extern("handle", "launch_address"))
        found[1] = T.reinterpret("int64", T.call_extern("handle", "serve_address"))

    return {SHARE: share, LAUNCH: launch, SERVE: serve, ADDRESSES: addresses}


@cache
def compile_launcher(isa: InstructionSet) -> tvm.runtime.Module:
    """The launcher and the helpers' loop, as plain C functions."""
    functions = {
        name: function.with_attrs({"global_symbol": name, "target": isa.target})
        for name, function in _functions().items()
    }
    # Only `addresses` is called from Python, and gets TVM's own calling convention.
    hosted = functions.pop(ADDRESSES).with_attr("target", isa.target.with_host(isa.target))
    mod = transform.MakePackedAPI()(transform.FlattenBuffer()(tvm.IRModule({ADDRESSES: hosted})))
    mod = transform.LowerTVMBuiltin()(mod)
    mod.update(transform.FlattenBuffer()(tvm.IRModule(functions)))
    mod = transform.LowerIntrin()(mod)
    return tvm.get_global_func("target.build.llvm")(mod, isa.target)


def install_launcher() -> None:
    """Makes teams run the parallel loops of the kernels that this process compiles from now on."""
    if not team.is_installed():
        library, found = compile_launcher(instruction_set("generic")), np.zeros(2, "int64")
        library[ADDRESSES](found)
        launch, serve = found.tolist()
        team.install(launch, serve, owner=library)
