"""Reductions, softmax and layer norm: the operators that take a whole row at a time."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tvm import relax, tirx
from tvm.tirx import Expr

from d2py.cpu.kernels import vector_math as vm
from d2py.cpu.kernels.builder import (
    Index,
    Kernel,
    cast,
    lanes_of,
    like,
    pieces,
    splat,
    sum_type,
    tile_start,
    tiles,
)
from d2py.cpu.kernels.formula import Formula
from d2py.cpu.kernels.pointwise import AHEAD, square, transpose
from d2py.cpu.kernels.tiling import SIDE_BY_SIDE
from d2py.graph.ir import dtype_of, ints, op_name, shape_of
from d2py.lower.views import View, merged

Combine = Callable[[Expr, Expr], Expr]
REDUCTIONS: dict[str, tuple[Combine, float]] = {
    "sum": (operator.add, 0),
    "mean": (operator.add, 0),
    "max": (vm.maximum, -math.inf),
    "min": (vm.minimum, math.inf),
}
# Softmax may overlook a NaN in its peak, which is quicker: the NaN then spoils its sum.
FOLDS = REDUCTIONS | {"peak": (tirx.Max, -math.inf)}
KEPT_NUMBERS = 4096  # of a row, on the stack
SHORT_ROWS = (4, 8, 16)  # lengths that cost less to transpose than to fold lane by lane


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
    kept: tirx.Buffer | None = None  # the row's vectors, if they are on the stack
    is_whole: bool = False  # whether it holds int32, which is only ever summed

    @property
    def steps(self) -> list[int]:
        *extents, length = self.extents
        return [*extents, length if self.across else tiles(length, self.lanes)]

    @contextmanager
    def each(self) -> Iterator[tuple[list[Index], Expr]]:
        """Loops over the row's vectors. Yields each one's index and values."""
        k, step = self.k, 1 if self.across else self.lanes
        with k.loops(self.steps, "j") as (*inner, self._step):
            start = k.let(tile_start(self._step, step, self.extents[-1]))
            index = [*self.outer, *inner, start, *self.across]
            if self.kept is None:
                yield index, k.let(self.source.at(k, index, self.lanes))
            else:
                yield index, k.let(self.kept[self._step])

    def keeping(self, function: Callable[[Expr], Expr]) -> "Row":
        """The row of `function`'s results. It must have one axis, and fit on the stack."""
        kept = self.k.registers(self.steps[0], "float32", self.lanes, "kept")
        with self.each() as (_, x):
            self.k.set(kept, self._step, function(x))
        return replace(self, kept=kept)

    def transposed(self) -> "Row":
        """The same rows, one in each lane, for short ones that are contiguous themselves."""
        k, lanes, (length,), (first,) = self.k, self.lanes, self.extents, self.across
        rank, width = len(self.source.shape), min(length, lanes)
        source = self.source.permute([*range(rank - 2), rank - 1, rank - 2])
        kept = k.registers(length, "float32", lanes, "kept")
        for start in range(0, length, width):
            corner = [*self.outer, first, start]
            vectors = square(k, source, corner, lanes, width, (AHEAD * lanes, 0))
            for j, column in enumerate(transpose(k, vectors)):
                k.set(kept, start + j, column)
        return replace(self, kept=kept)

    def spread(self, statistic: Expr) -> Expr:
        """What `fold` returns, as a vector to go with the row's."""
        return self.k.let(statistic if self.across else splat(statistic, self.lanes))

    def fold(
        self, op: str, function: Callable[[Expr], Expr] = lambda x: x, weights: View | None = None
    ) -> Expr:
        """The reduction `op` of `function` over the row: a number, or one in each lane if they
        hold different rows. A row with one axis can have a weight for each element."""
        k, lanes, (combine, identity) = self.k, self.lanes, FOLDS[op]
        element = sum_type(math.prod(self.steps)) if op in ("sum", "mean") else "float32"
        element = "int32" if self.is_whole else element
        total = k.registers(1, element, lanes, op)
        k.set(total, 0, like(total[0], identity))
        with self.each() as (index, x):
            value = function(x)
            if weights:
                stride = 0 if self.across else 1  # across rows, all lanes share one weight
                value *= k.read(weights, index[len(self.outer)], lanes, stride)
            if not self.across and self.extents[-1] % lanes:  # the last vector stepped back
                fresh = tirx.Ramp(index[-1], 1, lanes) >= splat(self._step * lanes, lanes)
                value = tirx.Select(fresh, value, like(value, identity))
            k.set(total, 0, combine(cast(value, element), total[0]))
        result = k.let(total[0])
        while not self.across and lanes_of(result) > 1:
            result = k.let(combine(*pieces(result, lanes_of(result) // 2)))
        if op == "mean":
            result = result / like(result, math.prod(self.extents))
        return result if self.is_whole else k.let(cast(result, "float32"))


def _normalization(row: Row, call: relax.Call) -> tuple[Row, Callable[[Expr], Expr]]:
    """Takes the row's statistics. Returns a row, and what to do to each of its elements."""
    k = row.k

    def inverse(statistic: Expr) -> Expr:
        return row.spread(like(statistic, 1) / statistic)

    if op_name(call) == "nn.layer_norm":
        mean = row.spread(row.fold("mean"))
        variance = row.fold("mean", lambda x: (x - mean) * (x - mean))
        gain = inverse(tirx.sqrt(variance + like(variance, call.attrs.epsilon)))
        return row, lambda x: (x - mean) * gain
    peak = row.spread(row.fold("peak"))

    def odds(x: Expr) -> Expr:
        return vm.exp(k, x - peak)

    if op_name(call) == "nn.log_softmax":
        logarithm = row.spread(tirx.log(row.fold("sum", odds)))
        return row, lambda x: x - peak - logarithm
    if len(row.steps) == 1 and row.steps[0] * row.lanes <= KEPT_NUMBERS:
        row = row.keeping(odds)
        share = inverse(row.fold("sum"))
        return row, lambda x: x * share
    share = inverse(row.fold("sum", odds))
    return row, lambda x: odds(x) * share


def rowwise(
    k: Kernel, call: relax.Call, source: Formula, epilogue: Formula, weights: View | None = None
) -> None:
    """Computes `call` on `source`. With `weights`, it then takes each row's weighted sum."""
    op, axes = op_name(call), row_axes(call)
    order, reduces = list(source.main_input.order), op in REDUCTIONS or weights is not None
    longest = max(order, key=source.shape.__getitem__)
    is_short = axes == order[-1:] and source.shape[axes[0]] in SHORT_ROWS
    is_whole = dtype_of(call) == "int32"
    transposes = reduces and is_short and not is_whole and source.shape[longest] > max(SHORT_ROWS)
    if transposes:  # otherwise, vectors run along whichever axis is contiguous
        order.append(order.pop(order.index(longest)))
    if reduces:
        kept_shape = [1 if axis in axes else size for axis, size in enumerate(source.shape)]
        epilogue = epilogue.with_views(
            source.shape, lambda view: view.reshape(kept_shape).broadcast(source.shape)
        )
    source, epilogue, kept, is_across = _arranged(source, epilogue, axes, order)
    outer, extents = list(source.shape[:kept]), list(source.shape[kept:])
    lanes = min(k.isa.lanes, 1 << extents[-1].bit_length() - 1)
    cycles = math.prod(source.shape) / lanes * (3 if op in REDUCTIONS else 16)
    if not is_across:  # several registers side by side, so that none waits for its last result
        lanes = max(lanes, math.gcd(extents[-1], SIDE_BY_SIDE * k.isa.lanes))
    elif is_whole:  # a whole register of bytes
        lanes = min(SIDE_BY_SIDE * k.isa.lanes, 1 << extents[-1].bit_length() - 1)
    width = [extents.pop()] if is_across else []
    at = 0 if transposes else len(outer)  # threads share out what lies outermost in memory
    with k.tasks([*outer[:at], *(tiles(n, lanes) for n in width), *outer[at:]], cycles) as index:
        across = [k.let(tile_start(index.pop(at), lanes, size)) for size in width]
        row = Row(k, source, index, extents, lanes, across, is_whole=is_whole)
        row = row.transposed() if transposes else row
        if op in REDUCTIONS:
            result = row.fold(op)
        else:
            row, normalize = _normalization(row, call)
            if weights is None:
                with row.each() as (position, x):
                    epilogue.store(k, position, k.let(normalize(x)))
                return
            result = row.fold("sum", normalize, weights)
        epilogue.store(k, [*index, *[0] * len(extents), *across], result)


def _arranged(
    source: Formula, epilogue: Formula, axes: Sequence[int], order: Sequence[int]
) -> tuple[Formula, Formula, int, bool]:
    """Both formulas with the kept axes first, then the row's, then a kept one if that is the last
    of `order`. Also how many kept axes lead, and whether one trails."""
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
