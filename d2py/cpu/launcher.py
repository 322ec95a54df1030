"""The machine code with which a team of threads shares a parallel loop; see `d2py.runtime.team`.

TVM compiles a parallel loop into a function of a task's number. The launcher offers task `i` in
row `i` of the team's board, does task 0, and then takes back each task that no helper has begun.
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
from d2py.runtime.team import LAUNCH, ROW, SERVE, STREAM, TASKS

STATUS, WORK, CLOSURE, RESULT = range(4)  # the words of a helper's row
IDLE, OFFERED, BEGUN = range(3)
ADDRESSES = "d2py_team_addresses"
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
define i64 @exchange(ptr %word, i64 %old, i64 %new) {{
  %outcome = cmpxchg ptr %word, i64 %old, i64 %new acq_rel acquire
  %before = extractvalue {{ i64, i1 }} %outcome, 0
  ret i64 %before
}}
define i32 @perform(ptr %work, i32 %task, ptr %board, ptr %closure) {{
  %result = call i32 %work(i32 %task, ptr %board, ptr %closure)
  ret i32 %result
}}
declare i32 @{LAUNCH}(ptr, ptr, i32)
declare i32 @{SERVE}(ptr, i32, i32)
define ptr @launch_address() {{ ret ptr @{LAUNCH} }}
define ptr @serve_address() {{ ret ptr @{SERVE} }}
"""


def _word(board: Any, row: Any, column: int) -> Any:
    return tirx.handle_add_byte_offset(board, (row * ROW + column) * 8)


def _read(board: Any, row: Any, column: int) -> Any:
    return tirx.call_extern("int64", "acquire", _word(board, row, column))


def _write(board: Any, row: Any, column: int, value: Any) -> Any:
    return tirx.call_extern("int32", "publish", _word(board, row, column), T.int64(0) + value)


def _take(board: Any, row: Any, status: int) -> Any:
    """Whether this thread is the one that gets the task which is on offer in a row."""
    words = _word(board, row, STATUS), T.int64(OFFERED), T.int64(status)
    return tirx.call_extern("int64", "exchange", *words) == OFFERED


@no_type_check  # TVMScript's annotations are not Python's
def _functions() -> dict[str, tirx.PrimFunc]:
    @T.prim_func
    def launch(work: T.handle, closure: T.handle, count: T.int32) -> T.int32:
        T.attr(0, "pragma_import_llvm", _SHIMS)
        board: T.let = T.call_extern("handle", "TVMFFIEnvGetStream", *STREAM)
        if T.isnullptr(board):  # not within a model's call
            if T.call_extern("int32", "TVMBackendParallelLaunch", work, closure, count) != 0:
                T.tvm_throw_last_error()
            return 0
        tasks: T.let = T.int32(_read(board, 0, TASKS))
        for row in range(1, tasks):
            _write(board, row, WORK, T.reinterpret("int64", work))
            _write(board, row, CLOSURE, T.reinterpret("int64", closure))
            _write(board, row, RESULT, 0)
            _write(board, row, STATUS, OFFERED)
        failed: T.int32 = T.call_extern("int32", "perform", work, 0, board, closure)
        for row in range(1, tasks):
            if _read(board, row, STATUS) == OFFERED:  # noqa: SIM102
                if _take(board, row, IDLE):
                    failed = failed | T.call_extern("int32", "perform", work, row, board, closure)
        for row in range(1, tasks):
            while _read(board, row, STATUS) != IDLE:
                T.call_extern("int32", "sched_yield")
            if _read(board, row, RESULT) != 0:  # the error itself stays in the helper's thread
                T.call_extern("int32", "TVMFFIErrorSetRaisedFromCStr", "RuntimeError", FAILURE)
                failed = -1
        if failed != 0:
            T.tvm_throw_last_error()
        return 0

    @T.prim_func
    def serve(board: T.handle, row: T.int32, patience: T.int32) -> T.int32:
        looks: T.int32 = 0
        while looks < patience:
            if _read(board, row, STATUS) != OFFERED:
                T.call_extern("int32", "sched_yield")
                looks = looks + 1
            elif _take(board, row, BEGUN):
                work: T.let = T.reinterpret("handle", _read(board, row, WORK))
                closure: T.let = T.reinterpret("handle", _read(board, row, CLOSURE))
                result: T.let = T.call_extern("int32", "perform", work, row, board, closure)
                _write(board, row, RESULT, T.int64(result))
                _write(board, row, STATUS, IDLE)
                looks = 0
        return 0

    @T.prim_func
    def addresses(found: T.Buffer((2,), "int64")) -> None:
        found[0] = T.reinterpret("int64", T.call_extern("handle", "launch_address"))
        found[1] = T.reinterpret("int64", T.call_extern("handle", "serve_address"))

    return {LAUNCH: launch, SERVE: serve, ADDRESSES: addresses}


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
        library, found = compile_launcher(instruction_set()), np.zeros(2, "int64")
        library[ADDRESSES](found)
        launch, serve = found.tolist()
        team.install(launch, serve, owner=library)
