"""Depthwise convolution with the 8-bit dot product. Taught in :doc:`/doc/kernels/integer-dot`.

The instruction adds up a word's four bytes, which must therefore belong to one channel. So the
kernel first interleaves four rows of the image. A word then holds a column of a window, and serves
every row of the result whose window overlaps it.
"""

from functools import partial

import numpy as np
from tvm import tirx
from tvm.tirx import Expr, ForKind

from d2py.cpu.isa import InstructionSet
from d2py.cpu.kernels import tiling
from d2py.cpu.kernels.builder import (
    Index,
    Kernel,
    index_of,
    lanes_of,
    like,
    pick,
    tile_start,
    tiles,
    vector_type,
)
from d2py.cpu.kernels.formula import Formula
from d2py.cpu.kernels.four_rows import four_rows
from d2py.cpu.kernels.product import WORD
from d2py.graph.windows import Window
from d2py.lower.views import CHANNELS_LAST, View

NARROWEST = 16  # channels: so many bytes are interleaved within themselves
LARGEST = 9  # taps along an axis
MOST_COLUMNS = 64  # of a task, so that its words stay in the first-level cache


def suits(image: View, weights: View, window: Window, isa: InstructionSet) -> bool:
    """Whether this kernel can compute a depthwise layer, and is the faster one."""
    fits = image.is_integer and weights.is_constant and image.shape[1] >= NARROWEST
    is_small = max(*window.size, *window.strides) <= LARGEST and window.dilation == (1, 1)
    # Interleaving pays only if more than one row of the result reads each word.
    return fits and is_small and isa.dot_registers == 1 and _band(window) > 1


def _band(window: Window) -> int:
    """How many rows of the result lie within the words that one window needs."""
    return -window.size[0] % 4 // window.strides[0] + 1


def convolution(
    k: Kernel, image: View, weights: View, zero: np.ndarray, window: Window, epilogue: Formula
) -> None:
    """`zero` is what stands for 0 in each channel."""
    image, epilogue = image.permute(CHANNELS_LAST), epilogue.permute(CHANNELS_LAST)
    (n, rows, columns, channels), lanes = epilogue.shape, k.isa.lanes
    (height, width), (down, right) = window.size, window.strides
    layers = tiles(height, 4)  # of words, one below the other
    band = min(_band(window), rows)
    depth = min(1 << (channels.bit_length() - 1), 4 * lanes)  # the channels of a task
    tile = _tile(band, columns, k.isa)
    across = tiles(columns, tile.columns)
    run = tiles(across, tiles(columns * right, MOST_COLUMNS))
    span = min(run * tile.columns, columns)

    array = np.broadcast_to(weights.array(), weights.shape)[:, 0]
    taps = _packed(array, band, down, layers, lanes)
    flip = np.iinfo(k.isa.dot_pixels).min - np.iinfo(image.dtype).min
    first = View.of((-(zero.astype("int32") + flip) * array.sum((1, 2))).astype("int32"))

    pixels, parts = [n, tiles(rows, band), tiles(across, run)], tiles(channels, depth)
    by_weights = tiling.splits_weights(taps, image.size // WORD)
    cycles = n * rows * columns * channels / lanes * (layers * width / 2 + 4)
    with k.tasks([parts, *pixels] if by_weights else [*pixels, parts], cycles) as task:
        part = task.pop(0 if by_weights else -1)
        i, level, chunk = task
        top, start = k.let(tile_start(level, band, rows)), k.let(tile_start(chunk, span, columns))
        base = k.let(tile_start(part, depth, channels), "base")
        words = k.scratch((layers, (span - 1) * right + width, depth), "int32")
        with k.loop(layers, "layer") as layer:
            y, x = top * down + 4 * layer - window.before[0], start * right - window.before[1]
            use = partial(_store_words, k, words, layer, bool(flip))
            four_rows(k, image, zero, [i, k.let(y), k.let(x), base], words.shape[1], depth, use)

        # A last part that stepped back leaves out the vectors that are done already.
        with (
            k.stretch(part, depth // lanes, tiles(channels, lanes), "vector") as vector,
            k.stretch(chunk, run, across, "tile") as step,
        ):
            channel = k.let(tile_start(vector, lanes, channels), "channel")
            left = k.let(tile_start(step, tile.columns, columns), "left")
            sums = k.registers(band * tile.columns, "int32", lanes, "sums")
            with k.loop(band * tile.columns, "slot", ForKind.UNROLLED) as slot:
                k.set(sums, slot, k.load(first, [channel], lanes))
            with (
                k.loops([layers, width], "tap") as (layer, tap),
                k.loop(tile.columns, "c", ForKind.UNROLLED) as c,
                k.loop(band, "r", ForKind.UNROLLED) as r,
            ):
                x, slot = (left - start + c) * right + tap, r * tile.columns + c
                word = k.load(words, [layer, x, channel - base], lanes)
                weight = k.load(taps, [vector, layer, tap, r, 0], lanes)
                k.set(sums, slot, k.isa.dot(sums[slot], word, weight))
            _finish(k, sums, tile, [i, top, left, channel], epilogue)


def _tile(band: int, columns: int, isa: InstructionSet) -> tiling.Tile:
    """The width that wastes least on overhang, on loading weights, and on a narrow epilogue."""

    def cost(tile: tiling.Tile) -> float:
        together, _ = tiling.finished_together(tile, isa.lanes, isa.lanes)
        return tiles(columns, tile.columns) * (tile.columns * band * (3 + 2 / together) + 8)

    widths = range(1, min(max(isa.registers // 2 // band, 1), columns) + 1)
    return min((tiling.Tile(band, width, 1) for width in widths), key=cost)


def _packed(weights: np.ndarray, band: int, stride: int, layers: int, lanes: int) -> View:
    """A vector of words for each vector of channels, layer, column of taps and row of the band."""
    channels, height, width = weights.shape
    taps = np.zeros((band, channels, 4 * layers, width), "int8")
    for r in range(band):
        taps[r, :, r * stride : r * stride + height] = weights
    starts = np.minimum(np.arange(0, channels, lanes), channels - lanes)
    taps = taps[:, starts[:, None] + np.arange(lanes)]
    taps = taps.reshape(band, -1, lanes, layers, 4, width).transpose(1, 3, 5, 0, 2, 4)
    return View.of(np.ascontiguousarray(taps).view("int32")[..., 0])


def _store_words(
    k: Kernel, words: View, layer: Index, flips: bool, column: Index, _: Index, rows: list[Expr]
) -> None:
    """Interleaves four rows. The CPU's shuffles of bytes stay within each 16 of them, so every
    group of four channels first moves into the 16 from which it will reach its place."""
    size = lanes_of(rows[0])

    def as_(element: str, vector: Expr) -> Expr:
        lanes = size // np.dtype(element).itemsize
        return k.let(tirx.reinterpret(vector_type(element, lanes), vector))

    def zipped(element: str, a: Expr, b: Expr) -> list[Expr]:
        a, b = as_(element, a), as_(element, b)
        order = np.arange(2 * lanes_of(a)).reshape(2, size // NARROWEST, 2, -1)
        return [pick([a, b], half.ravel().tolist()) for half in order.transpose(2, 1, 3, 0)]

    places = np.arange(size // 4).reshape(4, -1).T.ravel().tolist()
    rows = [pick([as_("int32", row)], places) for row in rows]
    if flips:  # flipping the top bit moves a byte's range by 128
        rows = [row ^ like(row, -0x7F7F7F80) for row in rows]
    pairs = zip(zipped("int8", *rows[:2]), zipped("int8", *rows[2:]), strict=True)
    for j, quarter in enumerate(half for pair in pairs for half in zipped("int16", *pair)):
        k.store(words, [layer, column, j * size // 4], as_("int32", quarter))


def _finish(
    k: Kernel, sums: tirx.Buffer, tile: tiling.Tile, corner: list[Index], epilogue: Formula
) -> None:
    (i, top, left, channel), lanes = corner, k.isa.lanes
    together, _ = tiling.finished_together(tile, lanes, lanes)
    epilogue = epilogue.holding(k, channel, lanes)
    with k.loop(tile.rows * tile.columns // together, "group", epilogue.loop_kind) as group:
        slots = [index_of(group * together + j) for j in range(together)]
        places = ((tirx.truncdiv(s, tile.columns), tirx.truncmod(s, tile.columns)) for s in slots)
        indices = [[i, top + r, left + c, channel] for r, c in places]
        epilogue.store_all(k, indices, [sums[slot] for slot in slots])
