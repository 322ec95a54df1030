"""Preparing the kernels that are not ours: TVM's own for an operator, and those of users."""

from contextlib import suppress

import tvm
from tvm import s_tir, tirx
from tvm_ffi import structural_map

from d2py.cpu.kernels.builder import element_of

DROPPED_PRAGMAS = (
    "pragma_scope",  # TVM's scatter leaves it behind, and its own code generator then warns of it
    # A team may run a loop's tasks one after another, so they cannot wait for each other.
    # Without these, each parallel loop is launched on its own, which has the same effect.
    "pragma_parallel_launch_point",
    "pragma_parallel_stride_pattern",
    "pragma_parallel_barrier_when_finish",
)


def prepare(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """The kernel, fit to run on a team of threads and on the caller's arrays."""
    cleaners = [(tirx.AttrStmt, _without_pragma), (tirx.For, _without_loop_pragma)]
    return _unaligned(_threaded(func.with_body(structural_map(func.body, cleaners))))


def _without_pragma(statement: tirx.AttrStmt) -> tirx.Stmt:
    return statement.body if statement.attr_key in DROPPED_PRAGMAS else statement


def _without_loop_pragma(loop: tirx.For) -> tirx.For:
    kept = {key: value for key, value in loop.annotations.items() if key not in DROPPED_PRAGMAS}
    bounds = loop.loop_var, loop.min, loop.extent
    return tirx.For(*bounds, loop.kind, loop.body, loop.thread_binding, kept, loop.step)


def _keeping_nan(extreme: tirx.Max | tirx.Min) -> tirx.Expr:
    """Max and Min return their second operand if either is a NaN, and so lose one in the first."""
    if "float" not in element_of(extreme):
        return extreme
    return tirx.Select(tirx.isnan(extreme.a), extreme.a, extreme)


def _threaded(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """The generic schedule: threads share the leading loops of each stage that has no sum there."""
    has_stages = isinstance(func.body, s_tir.SBlockRealize) and func.body.block.name_hint == "root"
    if not has_stages or func.attrs.get("tirx.is_scheduled"):
        return func
    schedule = s_tir.Schedule(func)
    for block in schedule.get_child_blocks(schedule.get_sblock("root")):
        loops, axes = schedule.get_loops(block), schedule.get(block).iter_vars
        spatial = [axis.iter_type == tirx.IterVar.DataPar for axis in axes] + [False]
        count = min(spatial.index(False), len(loops) - 1, 3)
        if count > 0 and all(schedule.get(loop).kind == tirx.ForKind.SERIAL for loop in loops):
            with suppress(s_tir.ScheduleError):  # TVM checks that it is safe; if not, one thread
                schedule.parallel(schedule.fuse(*loops[:count]))
    extremes = [(tirx.Max, _keeping_nan), (tirx.Min, _keeping_nan)]
    return func.with_body(structural_map(schedule.mod["main"].body, extremes))


def _unaligned(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM expects tensors at multiples of 64 bytes, and a caller's array may lie anywhere."""
    loose = {
        old: tirx.decl_buffer(
            old.ty.shape,
            old.ty.dtype,
            old.name,
            strides=old.ty.strides,
            elem_offset=old.ty.elem_offset,
            data_alignment=1,
            layout=old.ty.layout,
        )
        for old in func.params
        if isinstance(old.ty, tirx.BufferType)
    }
    body = structural_map(func.body, (tvm.ir.Var, lambda var: loose.get(var, var)))
    params = [loose.get(param, param) for param in func.params]
    return tirx.PrimFunc(params, body, ret_type=func.ret_type, attrs=func.attrs)
