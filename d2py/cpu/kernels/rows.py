"""Reductions, softmax and layer norm: the operators that take a whole row at a time."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import relax, tirx
from tvm.tirx import Expr

from d2py.cpu.kernels import vector_math as vm
from d2py.cpu.kernels.builder import Index, Kernel, like, pick, splat, tile_start, tiles
from d2py.cpu.kernels.formula import Formula
from d2py.cpu.views import merged
from d2py.graph.ir import ints, op_name, shape_of

Combine = Callable[[Expr, Expr], Expr]
REDUCTIONS: dict[str, tuple[Combine, float]] = {
    "sum": (operator.add, 0),
    "mean": (operator.add, 0),
    "max": (tirx.Max, -math.inf),
    "min": (tirx.Min, math.inf),
}
NORMALIZATIONS = ("nn.softmax", "nn.log_softmax", "nn.layer_norm")


def row_axes(call: relax.Call) -> list[int]:
    """The axes that make up one row."""
    rank = len(shape_of(call.args[0]))
    axes = call.attrs.axes if op_name(call) == "nn.layer_norm" else call.attrs.axis
    axes = range(rank) if axes is None else [axes] if isinstance(axes, int) else ints(axes)
    return sorted(axis % rank for axis in axes)


@dataclass
class Row:
    """One row, read in vectors; or, where memory runs `across` rows, one row in each lane."""

    k: Kernel
    source: Formula
    outer: list[Index]
    extents: list[int]
    lanes: int
    across: list[Index]  # the first lane's row, or empty

    @contextmanager
    def each(self) -> Iterator[tuple[list[Index], Expr]]:
        """Loops over the row's vectors. Yields each one's index and values."""
        *extents, length = self.extents
        step = 1 if self.across else self.lanes
        with self.k.loops([*extents, tiles(length, step)], "j") as (*inner, self._step):
            start = self.k.let(tile_start(self._step, step, length))
            index = [*self.outer, *inner, start, *self.across]
            yield index, self.k.let(self.source.at(self.k, index, self.lanes))

    def fold(self, op: str, function: Callable[[Expr], Expr] = lambda x: x) -> Expr:
        """The reduction `op` of `function` over the row, in every lane."""
        k, lanes, (combine, identity) = self.k, self.lanes, REDUCTIONS[op]
        total = k.registers(1, "float32", lanes, op)
        k.set(total, 0, like(total[0], identity))
        with self.each() as (index, x):
            value = function(x)
            if not self.across and self.extents[-1] % lanes:  # the last vector stepped back
                fresh = tirx.Ramp(index[-1], 1, lanes) >= splat(self._step * lanes, lanes)
                value = tirx.Select(fresh, value, like(value, identity))
            k.set(total, 0, combine(total[0], value))
        result = k.let(total[0])
        for bit in range(0 if self.across else lanes.bit_length() - 1):
            partners = [lane ^ (1 << bit) for lane in range(lanes)]
            result = k.let(combine(result, pick([result], partners)))
        return k.let(result / like(result, math.prod(self.extents))) if op == "mean" else result


def _normalization(row: Row, call: relax.Call) -> Callable[[Expr], Expr]:
    """Takes the row's statistics, and returns what to do to each element."""
    k = row.k
    if op_name(call) == "nn.layer_norm":
        mean = row.fold("mean")
        variance = row.fold("mean", lambda x: (x - mean) * (x - mean))
        gain = k.let(like(mean, 1) / tirx.sqrt(variance + like(mean, call.attrs.epsilon)))
        return lambda x: (x - mean) * gain
    peak = row.fold("max")
    total = row.fold("sum", lambda x: vm.exp(k, x - peak))
    if op_name(call) == "nn.log_softmax":
        logarithm = k.let(tirx.log(total))
        return lambda x: x - peak - logarithm
    share = k.let(like(total, 1) / total)
    return lambda x: vm.exp(k, x - peak) * share


def rowwise(k: Kernel, call: relax.Call, source: Formula, epilogue: Formula) -> None:
    """Computes `call` on `source`, with vectors along whichever axis is contiguous."""
    op, axes = op_name(call), row_axes(call)
    if op in REDUCTIONS:
        kept_shape = [1 if axis in axes else size for axis, size in enumerate(source.shape)]
        epilogue = epilogue.with_views(
            source.shape, lambda view: view.reshape(kept_shape).broadcast(source.shape)
        )
    source, epilogue, kept, is_across = _arranged(source, epilogue, axes)
    outer, extents = list(source.shape[:kept]), list(source.shape[kept:])
    lanes = min(k.isa.lanes, 1 << extents[-1].bit_length() - 1)
    width = [extents.pop()] if is_across else []
    cycles = math.prod(source.shape) / lanes * (3 if op in REDUCTIONS else 16)
    with k.tasks([*outer, *(tiles(size, lanes) for size in width)], cycles) as index:
        across = [k.let(tile_start(index.pop(), lanes, size)) for size in width]
        row = Row(k, source, index, extents, lanes, across)
        if op in REDUCTIONS:
            result = row.fold(op)
            result = result if is_across else k.let(pick([result], [0]))
            epilogue.store(k, [*index, *[0] * len(extents), *across], result)
        else:
            normalize = _normalization(row, call)
            with row.each() as (position, x):
                epilogue.store(k, position, k.let(normalize(x)))


def _arranged(
    source: Formula, epilogue: Formula, axes: Sequence[int]
) -> tuple[Formula, Formula, int, bool]:
    """Both formulas with the kept axes first, then the row's, then a kept one if that is innermost
    in memory. Also how many kept axes lead, and whether one trails."""
    order = source.main_input.order
    is_across = order[-1] not in axes
    trailing = list(order[-1:]) if is_across else []
    kept = [axis for axis in order if axis not in (*axes, *trailing)]
    order = (*kept, *(axis for axis in order if axis in axes), *trailing)
    source, epilogue = source.permute(order), epilogue.permute(order)
    views = [*source.views, *epilogue.views]
    outer = merged(views, range(len(kept)))
    inner = merged(views, range(len(kept), len(kept) + len(axes)))
    shape = [*outer, *inner, *source.shape[len(kept) + len(axes) :]]
    return source.reshape(shape), epilogue.reshape(shape), len(outer), is_across
