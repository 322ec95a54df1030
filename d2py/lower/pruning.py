"""Computing only the rows that are read.

A classifier that reads one token of a transformer's result needs only that token of the last block,
from its queries on. Taught in :doc:`/doc/kernels/transformer`.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import tvm
from tvm import relax

from d2py.graph.constants import fold_constant
from d2py.graph.ir import Dataflow, ints, op_name, operands, shape_of, with_operands
from d2py.graph.operators import is_elementwise
from d2py.graph.pairs import grid_of
from d2py.graph.rewrite import Rewriter
from d2py.graph.sampling import permutation
from d2py.lower.moves import cuts


class Part(NamedTuple):
    """Some neighbouring positions along one axis of a tensor."""

    axis: int
    start: int
    stop: int


def prune_rows(mod: tvm.IRModule) -> tvm.IRModule:
    """f(x)[part] = f(x[part]), as far back as all of a tensor's readers want the same part."""
    flow = Dataflow(mod["main"])
    narrowed = _narrowed(flow)
    if "matmul" not in (op_name(flow.value(var)) for var in narrowed):
        return mod

    def argument(x: relax.Expr, part: Part | None, rewriter: Rewriter) -> relax.Expr:
        if part is None or x in narrowed:
            return rewriter.new(x)
        cut = relax.op.strided_slice(rewriter.new(x), [part.axis], [part.start], [part.stop])
        folded = fold_constant(rewriter.builder.normalize(cut), rewriter)
        return cut if folded is None else folded

    with Rewriter(mod).function() as rewriter:
        for var, call in flow.values.items():
            if var in narrowed:
                part, parts = narrowed[var]
                args = [argument(x, own, rewriter) for x, own in zip(call.args, parts)]
                if op_name(call) == "reshape":
                    shape = list(shape_of(call))
                    shape[part.axis] = part.stop - part.start
                    args[1] = relax.ShapeExpr(shape)
                new = with_operands(call, *args)
            elif _sliced(call) and call.args[0] in narrowed:
                new = rewriter.new(call.args[0])
            else:
                new = rewriter.new(call)
            rewriter.replace(var, rewriter.emit(new))
        rewriter.returns([rewriter.new(output) for output in flow.outputs])
    return rewriter.mod


def _narrowed(flow: Dataflow) -> dict[relax.Var, tuple[Part, list[Part | None]]]:
    """The lines of which only a part is read, with that part, and what it takes of each argument.
    None stands for the whole."""
    wanted: dict[relax.Expr, set[Part | None]] = defaultdict(set)
    wanted.update({output: {None} for output in flow.outputs})
    narrowed = {}
    for var, call in reversed(flow.values.items()):
        part = wanted[var].pop() if len(wanted[var]) == 1 else None
        reads = [(x, _sliced(call)) for x in operands(call)]
        if part and (axes := _axes_behind(call, part.axis)):
            parts = [None if axis is None else part._replace(axis=axis) for axis in axes]
            narrowed[var], reads = (part, parts), list(zip(call.args, parts, strict=True))
        for x, own in reads:
            wanted[x].add(own)
    return narrowed


def _sliced(call: relax.Expr) -> Part | None:
    """The part that `call` takes, if it is a slice of one."""
    if op_name(call) != "strided_slice" or len(changed := cuts(call)) != 1:
        return None
    ((axis, kept),) = changed.items()
    return Part(axis, kept.start, kept.stop) if kept and kept.step == 1 else None


def _axes_behind(call: relax.Expr, axis: int) -> list[int | None]:
    """For each argument, the axis whose positions become those along the result's `axis`, or None
    if each of those takes all of it. Empty if the positions are not computed one by one."""
    op, shape = op_name(call), shape_of(call)
    if op == "permute_dims":
        return [permutation(call)[axis]]
    if op == "reshape":
        before, place = shape_of(call.args[0]), (math.prod(shape[:axis]), shape[axis])
        same = [a for a, size in enumerate(before) if (math.prod(before[:a]), size) == place]
        return [same[0], None] if same else []
    if op == "matmul" and axis == len(shape) - 2 and min(x.ty.ndim for x in call.args) >= 2:
        return [call.args[0].ty.ndim - 2, None]
    if op in ("nn.softmax", "nn.layer_norm"):
        row = [call.attrs.axis] if op == "nn.softmax" else ints(call.attrs.axes)
        is_across = axis not in (a % len(shape) for a in row)
        return [axis, *[None] * (len(call.args) - 1)] if is_across else []
    if not is_elementwise(call) or op == "take":
        return []
    if grid := grid_of(call):
        return [axis, None, None] if grid.axis != axis or grid.spelled_out().scale.size == 1 else []

    def aligned(x: relax.Expr) -> int | None:
        own = axis - len(shape) + x.ty.ndim if isinstance(x.ty, relax.TensorType) else -1
        return own if own >= 0 and shape_of(x)[own] > 1 else None

    return [aligned(x) for x in call.args]
