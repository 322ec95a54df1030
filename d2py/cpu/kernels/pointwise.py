"""Elementwise work, copies, resizes and changes of layout: a formula at every position."""

import math
from collections.abc import Sequence

import numpy as np
from tvm.tirx import Expr

from d2py.cpu.kernels.builder import Index, Kernel, lanes_of, pick, tile_start, tiles
from d2py.cpu.kernels.formula import Formula
from d2py.lower.views import View, merged

VECTORS_A_TASK = 64
AHEAD = 2  # squares: a transpose jumps through memory in a way that the CPU does not foresee


def pointwise(k: Kernel, formula: Formula) -> None:
    """Walks the output in memory order, a vector at a time."""
    lanes = k.isa.lanes * 4 // min(formula.widest, 4)
    formula = _simplified(formula.permute(formula.outputs[0].order), lanes)
    source = formula.main_input
    cycles = math.prod(formula.shape) / lanes * (2 + len(formula.terms))
    along = source.order[-1]  # the axis along which the input can be read in vectors
    if source.strides[-1] > 1 and source.strides[along] == 1 and source.shape[along] >= 4:
        others = [axis for axis in range(len(source.shape)) if axis != along]
        _transposing(k, formula.permute([*others, along]), cycles)
        return
    *outer, rows, length = formula.shape
    if formula.outputs[0].storage.itemsize == 1 and length % (4 * k.isa.lanes) == 0:
        lanes = 4 * k.isa.lanes  # a whole register of bytes
    lanes = min(lanes, length)
    vectors = tiles(length, lanes)
    row_run, run = max(VECTORS_A_TASK // vectors, 1), min(VECTORS_A_TASK, vectors)
    with (
        k.tasks([*outer, tiles(rows, row_run), tiles(vectors, run)], cycles) as (*index, i, j),
        k.stretch(i, min(row_run, rows), rows, "row") as row,
        k.stretch(j, run, vectors, "vector") as vector,
    ):
        index = [*index, row, k.let(tile_start(vector, lanes, length))]
        k.store(formula.outputs[0], index, formula.at(k, index, lanes))


def _simplified(formula: Formula, lanes: int) -> Formula:
    """Joins what axes can be joined, and leaves at least two."""
    formula = formula.reshape([1, *merged(formula.views, range(len(formula.shape)))])
    last = range(len(formula.shape))[-2:]
    variable = [view for view in formula.views if not view.is_constant]
    if formula.shape[-1] < lanes and len(merged(variable, last)) == 1 and formula.shape[-2] > 1:
        # Only per-channel constants keep a few channels apart from the pixels: repeat them.
        def repeated(view: View) -> View:
            if not view.is_constant or not any(view.strides[-2:]):
                return view
            shape = (*view.array().shape[:-2], *view.shape[-2:])
            return View.of(np.broadcast_to(view.array(), shape)).broadcast(view.shape)

        formula = formula.with_views(formula.shape, repeated)
        formula = formula.reshape([1, *merged(formula.views, range(len(formula.shape)))])
    return formula


def _transposing(k: Kernel, formula: Formula, cycles: float) -> None:
    """The input is contiguous along the last axis and the output along the one before: computes
    a square of vectors, and transposes it in registers."""
    *outer, rows, length = formula.shape
    (output,) = formula.outputs
    height, lanes = min(k.isa.lanes, rows), min(k.isa.lanes, length)
    down, across = tiles(rows, height), tiles(length, lanes)
    # Threads share out the longer axis, usually the pixels, as they do in the neighbouring kernels.
    extents = (down, across) if down > across else (across, down)
    dy, dx = (AHEAD * height, 0) if down > across else (0, AHEAD * lanes)
    with k.tasks([*outer, *extents], cycles) as (*index, i, j):
        i, j = (i, j) if down > across else (j, i)
        row, column = k.let(tile_start(i, height, rows)), k.let(tile_start(j, lanes, length))
        vectors = square(k, formula, [*index, row, column], height, lanes, (dy, dx))
        start = k.let(k.address(output, [*index, row, column]))
        if output.strides[-2:] == (1, height):  # the columns follow each other without gaps
            for position, vector in enumerate(_interleave(k, vectors)):
                k.write(output, start + position * lanes_of(vector), vector)
        else:
            for c, vector in enumerate(transpose(k, vectors)):
                k.write(output, start + c * output.strides[-1], vector, output.strides[-2])
                k.prefetch(output, [*index, row + dy, column + c + dx])


def square(
    k: Kernel, formula: Formula, corner: list[Index], rows: int, lanes: int, ahead: tuple[int, int]
) -> list[Expr]:
    """The formula's vectors in some rows. Also prefetches the square that lies so far `ahead`."""
    *index, row, column = corner
    element = formula.outputs[0].dtype if formula.outputs else "float32"
    vectors = k.registers(rows, element, lanes, "square")
    with k.loop(rows, "row", formula.loop_kind) as r:
        k.set(vectors, r, formula.at(k, [*index, row + r, column], lanes))
        k.prefetch(formula.main_input, [*index, row + r + ahead[0], column + ahead[1]])
    return [k.let(vectors[r]) for r in range(rows)]


def transpose(k: Kernel, vectors: Sequence[Expr]) -> list[Expr]:
    """For each lane, a vector of what all the `vectors` hold there."""
    zipped, count = _interleave(k, vectors), len(vectors)
    places = (divmod(lane * count, lanes_of(zipped[0])) for lane in range(lanes_of(vectors[0])))
    return [pick([zipped[position]], range(first, first + count)) for position, first in places]


def _interleave(k: Kernel, vectors: Sequence[Expr]) -> list[Expr]:
    """Lane 0 of every vector, then lane 1, and so on. Each vector returned holds whole lanes."""
    count, lanes = len(vectors), lanes_of(vectors[0])
    if count & (count - 1) or lanes % count:
        return [
            k.let(pick(vectors, np.arange(count * lanes).reshape(count, -1).T.ravel().tolist()))
        ]
    halves = np.arange(2 * lanes).reshape(2, -1).T.reshape(2, -1).tolist()
    for _ in range(count.bit_length() - 1):  # like riffling a deck of cards
        pairs = zip(vectors[: count // 2], vectors[count // 2 :], strict=True)
        vectors = [k.let(pick(pair, half)) for pair in pairs for half in halves]
    return list(vectors)
