"""Winograd's F(2, 3) on bytes: two rows of a 3x3 convolution from four rows of products, not six.

The algorithm multiplies sums of two pixels by sums of three weights, and those have to fit a byte
too. So it takes pixels of seven bits, and weights with room to spare, as `d2py.quantize` makes them
where the model can afford it. The sums are then exactly those of the plain convolution.
Taught in :doc:`/doc/kernels/network`.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relax, tirx

from d2py.cpu.kernels.builder import Index, Kernel, index_of, like, tile_start, tiles
from d2py.cpu.kernels.formula import Formula
from d2py.cpu.kernels.product import Product, starting_sums
from d2py.graph.ir import op_name, shape_of
from d2py.graph.pairs import largest
from d2py.graph.policy import Narrowing
from d2py.graph.windows import window_of
from d2py.lower.views import CHANNELS_LAST, Halo, View

BITS = 7
TOP = largest(BITS)  # the largest pixel
# Whole numbers in place of halves: the two middle lines are halved once they are summed.
WEIGHT_TRANSFORM = np.array([[1, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 1]], "int8")
OFFSETS = 128, 0, 128, 128  # make each line's differences fit an unsigned byte
LEAST_DEPTH = 32  # with fewer input channels, the transforms outweigh the saving


def suits(call: relax.Call) -> bool:
    """Whether this is a layer that the algorithm makes faster."""
    if op_name(call) != "nn.conv2d":
        return False
    _, depth, *size = shape_of(call.args[1])
    is_plain = window_of(call).is_plain and call.attrs.groups == 1
    return is_plain and size == [3, 3] and depth >= LEAST_DEPTH and shape_of(call)[2] >= 4


def reach(weights: np.ndarray) -> np.ndarray:
    """The largest magnitude that the transform gives each column of three weights."""
    above, middle, below = np.split(weights, 3, axis=2)
    return np.max([abs(above), abs(below), abs(above + below) + abs(middle)], axis=0)


def fits(call: relax.Call, zero: np.ndarray, weights: np.ndarray) -> bool:
    """Whether a layer on seven-bit pixels leaves the room that the algorithm needs in a byte."""
    return bool(zero.max() <= TOP and suits(call) and reach(weights.astype("int16")).max() <= 127)


# The kernel adds up three weights, and rounding may add 1 to each of them.
NARROWING = Narrowing(BITS, suits, lambda weights: reach(weights) * 127 / 124)


def convolution(
    k: Kernel, image: View, weights: View, zero: np.ndarray, padding: Halo, epilogue: Formula
) -> None:
    """Pixels over `TOP` count as `TOP`. `zero` is what stands for 0 in each channel."""
    epilogue = epilogue.permute(CHANNELS_LAST)
    (n, rows, columns, channels), depth = epilogue.shape, image.shape[1]
    lines = View.allocate((4, n, tiles(rows, 2), columns + 2, depth), "uint8", (1, 2, 0, 3, 4))
    _transform(k, image.permute(CHANNELS_LAST), zero, padding, rows, lines)

    windows = View(lines.storage, (*lines.shape[:3], columns, 3 * depth), lines.strides)
    taps = np.broadcast_to(weights.array(), weights.shape).transpose(2, 3, 1, 0)
    taps = np.tensordot(WEIGHT_TRANSFORM, taps, 1).reshape(4, 1, 1, 1, 3 * depth, channels)
    matrices = View.of(taps).broadcast((*windows.shape, channels))
    zeros = np.array(_lines([np.tile(zero.astype("int32"), 3)] * 4)).reshape(4, 1, 1, 1, -1)
    product = Product(k, windows, matrices, starting_sums(k, windows, matrices, zeros, 4))

    with product.corners([n]) as at:
        size = math.prod(product.tile)
        kept = k.registers(4 * size, "int32", product.lanes, "kept")
        with k.loop(4, "line") as line:
            sums = product.sums(at._replace(outer=[line, *at.outer]))
            with product.each() as (*_, slot):
                k.set(kept, line * size + slot, sums[slot])
        with product.results(at, epilogue, tirx.ForKind.SERIAL) as (finish, position, slot):
            m = [k.let(kept[line * size + slot]) for line in range(4)]
            half = k.let((m[1] + m[2]) >> like(m[0], 1))  # of an even number
            i, pair, column, channel = position
            top = k.let(tile_start(pair, 2, rows))
            for r, total in enumerate([m[0] + half, m[1] - half - m[3]]):
                finish.store(k, [i, top + r, column, channel], product.trimmed(total))


def _lines(d: Sequence[Any]) -> list[Any]:
    """What the kernel stores for four rows of pixels. Bytes wrap around on the way."""
    lines = d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]
    return [line + offset for line, offset in zip(lines, OFFSETS, strict=True)]


def _transform(
    k: Kernel, image: View, zero: np.ndarray, padding: Halo, rows: int, lines: View
) -> None:
    """Four lines for each pair of output rows, padding included."""
    (_, n, pairs, columns, depth), (_, height, width, _) = lines.shape, image.shape
    lanes, zeros = min(4 * k.isa.lanes, depth), View.of(zero.astype("uint8"))
    vectors = tiles(depth, lanes)

    def nearest(position: Index, extent: int) -> tuple[Index, tirx.Expr]:
        inside = k.let(tirx.min(tirx.max(index_of(position), 0), extent - 1))
        return inside, tirx.EQ(inside, position)

    with k.tasks([n, pairs], 8 * n * pairs * columns * vectors) as (i, pair):
        ys = [nearest(tile_start(pair, 2, rows) - padding[0] + r, height) for r in range(4)]
        with k.loop(columns, "column") as column, k.loop(vectors, "vector") as vector:
            x, has_column = nearest(column - padding[1], width)
            channel = k.let(tile_start(vector, lanes, depth))
            blank = k.let(k.load(zeros, [channel], lanes))
            top, d = like(blank, TOP), []
            for y, has_row in ys:
                pixel = tirx.Min(k.let(k.load(image, [i, y, x, channel], lanes)), top)
                d.append(k.let(tirx.Select(tirx.all(has_row, has_column), pixel, blank)))
            for line, value in enumerate(_lines(d)):
                k.store(lines, [line, i, pair, column, channel], value)
