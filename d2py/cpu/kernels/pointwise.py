"""Elementwise work, copies, resizes and changes of layout: a formula at every position."""

import math
from collections.abc import Sequence

import numpy as np
from tvm import tirx
from tvm.tirx import Expr

from d2py.cpu.kernels.builder import Kernel, lanes_of, pick, tile_start, tiles
from d2py.cpu.kernels.formula import Formula
from d2py.cpu.views import View, merged

VECTORS_A_TASK = 64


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
    with k.tasks([*outer, extents[0]], cycles) as (*index, i), k.loop(extents[1], "tile") as j:
        i, j = (i, j) if down > across else (j, i)
        row, column = k.let(tile_start(i, height, rows)), k.let(tile_start(j, lanes, length))
        square = k.registers(height, output.dtype, lanes, "square")
        with k.loop(height, "row", tirx.ForKind.UNROLLED) as r:
            k.set(square, r, formula.at(k, [*index, row + r, column], lanes))
        zipped = _interleave(k, [k.let(square[r]) for r in range(height)])
        start = k.let(k.address(output, [*index, row, column]))
        if output.strides[-2:] == (1, height):  # the columns follow each other without gaps
            for position, vector in enumerate(zipped):
                k.write(output, start + position * lanes_of(vector), vector)
            return
        for c in range(lanes):
            position, first = divmod(c * height, lanes_of(zipped[0]))
            vector = pick([zipped[position]], range(first, first + height))
            k.write(output, start + c * output.strides[-1], vector, output.strides[-2])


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
