"""Winograd's F(2, 3) on bytes: two rows of a 3x3 convolution from four rows of products, not six.

The algorithm multiplies sums of two pixels by sums of three weights, and those have to fit a byte
too. So it takes pixels of seven bits, and weights with room to spare, as `d2py.quantize` makes them
where the model can afford it. The sums are then exactly those of the plain convolution.
Taught in :doc:`/doc/kernels/network`.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from tvm import relax, tirx
from tvm.tirx import Expr

from d2py.cpu.kernels import tiling
from d2py.cpu.kernels.builder import Index, Kernel, like, tile_start, tiles
from d2py.cpu.kernels.formula import Formula
from d2py.cpu.kernels.four_rows import four_rows
from d2py.cpu.kernels.product import WORD, Corner, Product, starting_sums
from d2py.graph.ir import op_name, shape_of
from d2py.graph.pairs import largest
from d2py.graph.policy import Narrowing
from d2py.graph.windows import window_of
from d2py.lower.views import CHANNELS_LAST, Halo, View

BITS = 7
TOP = largest(BITS)  # the largest pixel
# Whole numbers in place of halves: the first two lines are halved once they are summed.
WEIGHT_TRANSFORM = np.array([[1, 1, 1], [1, -1, 1], [1, 0, 0], [0, 0, 1]], "int8")
LEAST_DEPTH = 16  # with fewer input channels, the transforms outweigh the saving
MOST_DEPTH = 4096  # with more, a tile's lines would be too large for a thread's stack
SCRATCH = 16 << 10  # bytes of lines that a task aims at
FEW_WEIGHTS = 320 << 10  # so many stay in every core's cache, once transformed
MOST_REPEATS = 8  # so many tasks may each transform the same rows, sooner than ask another core


def suits(call: relax.Call) -> bool:
    """Whether this is a layer that the algorithm makes faster."""
    if op_name(call) != "nn.conv2d":
        return False
    _, depth, *size = shape_of(call.args[1])
    is_plain = window_of(call).is_plain and call.attrs.groups == 1
    return (
        is_plain
        and size == [3, 3]
        and LEAST_DEPTH <= depth <= MOST_DEPTH
        and shape_of(call)[2] >= 4
    )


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
    """Pixels over `TOP` count as `TOP`. `zero` is what stands for 0 in each channel.

    A task transforms a stretch of four rows into its core's cache, and multiplies it there.
    Only if many tasks would transform the same rows is that done beforehand, for all of them.
    """
    image, epilogue = image.permute(CHANNELS_LAST), epilogue.permute(CHANNELS_LAST)
    (n, rows, columns, channels), depth = epilogue.shape, image.shape[-1]
    pairs, steps = tiles(rows, 2), 2 * tiles(3 * depth, WORD)
    work = tiling.Work(2, columns, channels, steps, n * pairs, k.isa.dot_registers, by_row=True)
    tile = tiling.best_tile(work, k.isa, k.threads)
    across, blocks = tiles(columns, tile.columns), tiles(channels, tile.vectors * k.isa.lanes)
    by_weights = weights.size > max(image.size, FEW_WEIGHTS)
    is_shared = by_weights and blocks > MOST_REPEATS
    parts = blocks if by_weights or n * pairs * across < k.threads else 1  # of the channels
    most = min(n * pairs * across * parts // (3 * k.threads), SCRATCH // (4 * depth * tile.columns))
    run = tiles(across, tiles(across, max(most, 1)))
    span = columns if is_shared else min(run * tile.columns, columns)
    shape = 4, span + 3, depth  # a last word may reach beyond its pixel

    def transform(i: Index, pair: Index, start: Index, lines: View) -> None:
        corner = i, k.let(tile_start(pair, 2, rows) - padding[0]), start - padding[1], 0
        four_rows(k, image, zero, corner, span + 2, depth, partial(_store_lines, k, lines))

    def shared_lines(i: Index, pair: Index) -> View:
        offset = k.address(shared, [i, pair, 0, 0, 0])
        return View(shared.storage, shape, shared.strides[2:], offset)

    if is_shared:
        shared = View.allocate((n, pairs, *shape), "uint8", range(5))
        with k.tasks([n, pairs], shared.size / k.isa.lanes) as (i, pair):
            transform(i, pair, 0, shared_lines(i, pair))

    extents = [parts, n, pairs, tiles(across, run)]
    with k.tasks(extents, tiling.cycles(tile, work, k.isa, 1)) as (part, i, pair, chunk):
        top = k.let(tile_start(pair, 2, rows))
        if is_shared:
            start, lines = 0, shared_lines(i, pair)
        else:
            start, lines = k.let(tile_start(chunk, span, columns)), k.scratch(shape, "uint8")
            transform(i, pair, start, lines)
        product = _product(k, lines, weights, zero, tile)
        product.prefetches = by_weights
        with (
            k.loop(blocks // parts, "block") as block,
            k.stretch(chunk, run, across, "tile") as step,
        ):
            left = k.let(tile_start(step, tile.columns, columns), "left")
            turn = (i * pairs + pair) * across + step, n * pairs * across
            sums = _two_rows(product, Corner(part + block, [], 0, left - start, turn))
            product.finish(Corner(part + block, [i], top, left), sums, epilogue)


def _lines(d: Sequence[Any]) -> list[Any]:
    """What the kernel stores for four rows of pixels. Bytes wrap around on the way, and 128 makes
    each difference fit an unsigned one."""
    return [d[1] + d[2], d[2] - d[1] + 128, d[0] - d[2] + 128, d[3] - d[1] + 128]


def _store_lines(k: Kernel, lines: View, column: Index, channel: Index, rows: list[Expr]) -> None:
    for line, value in enumerate(_lines([tirx.Min(row, like(row, TOP)) for row in rows])):
        k.store(lines, [line, column, channel], value)


def _product(k: Kernel, lines: View, weights: View, zero: np.ndarray, tile: tiling.Tile) -> Product:
    """Of each line with its own transformed weights, in two rounds of two lines."""
    (_, columns, depth), channels, pitch = lines.shape, weights.shape[0], lines.strides[0]
    shape, strides = (2, 2, columns - 3, 3 * depth), (2 * pitch, pitch, depth, 1)
    windows = replace(lines, shape=shape, strides=strides)
    taps = np.broadcast_to(weights.array(), weights.shape).transpose(2, 3, 1, 0)
    taps = np.tensordot(WEIGHT_TRANSFORM, taps, 1).reshape(2, 2, 1, 3 * depth, channels)
    matrices = View.of(taps).broadcast((*windows.shape, channels))
    zeros = np.array(_lines([np.tile(zero.astype("int32"), 3)] * 4)).reshape(2, 2, 1, -1)
    first = starting_sums(k, windows, matrices, zeros, 3)
    (m1, m2), (m0, m3) = first.array()  # the second round has no start of its own
    shares = View.of(np.array([m1 + m0 + m3, m2 + m0 - m3]))
    return Product(k, windows, matrices, shares.broadcast(first.shape), tile)


def _two_rows(product: Product, at: Corner) -> tirx.Buffer:
    """(m1 + m2) / 2 + m0 above (m1 - m2) / 2 + m3. The sums never leave their registers."""
    k, size = product.k, math.prod(product.tile) // 2
    sums = product.sums(at._replace(outer=[0]))
    with k.loop(size, "slot", tirx.ForKind.UNROLLED) as slot:
        half = k.let((sums[slot] + sums[size + slot]) >> like(sums[0], 1))  # of an even number
        k.set(sums, size + slot, sums[slot] - half)
        k.set(sums, slot, half)
    product.add_to(at._replace(outer=[1]), sums)
    return sums
