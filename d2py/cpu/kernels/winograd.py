"""Winograd's convolution: F(4x4, 3x3), for one, takes 36 multiplications in place of 144.

Each patch of the input is transformed, multiplied position by position with transformed weights,
and transformed back into a few outputs. The multiplying is one matmul for each position.

Bytes are transformed into 16 bits, which is exact. That pays on a CPU without an 8-bit dot product.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from tvm import tirx
from tvm.tirx import Expr

from d2py.cpu.kernels.builder import Index, Kernel, cast, index_of, like, tile_start, tiles
from d2py.cpu.kernels.formula import Formula
from d2py.cpu.kernels.product import WORD, Corner, Product
from d2py.cpu.kernels.tiling import splits_weights
from d2py.cpu.kernels.winograd_choice import Method
from d2py.graph.windows import Window
from d2py.lower.arena import LINE
from d2py.lower.views import CHANNELS_LAST, View


class _Patches(NamedTuple):
    """How the result is cut into patches."""

    method: Method
    images: int
    down: int
    across: int

    @property
    def total(self) -> int:
        return self.images * self.down * self.across

    def corner(self, k: Kernel, number: Index) -> tuple[Index, Index, Index]:
        """The image, row and column of a patch's first output."""
        line = k.let(tirx.truncdiv(index_of(number), self.across))
        top = k.let(tirx.truncmod(line, self.down) * self.method.down.outputs, "top")
        left = k.let((number - line * self.across) * self.method.across.outputs, "left")
        return k.let(tirx.truncdiv(line, self.down)), top, left


def convolution(
    k: Kernel,
    image: View,
    weights: View,
    zero: np.ndarray,
    window: Window,
    method: Method,
    epilogue: Formula,
) -> None:
    """A task takes a few patches through all three stages, within its core's cache.

    `zero` is what stands for 0 in each channel.
    """
    image, epilogue = image.permute(CHANNELS_LAST), epilogue.permute(CHANNELS_LAST)
    (n, rows, columns, _), (down, across, tile, *_) = epilogue.shape, method
    patches = _Patches(method, n, tiles(rows, down.outputs), tiles(columns, across.outputs))
    factor, total = ("int16", "int32") if image.is_integer else (image.dtype, "float32")
    matrices = _transformed(weights, image.shape[-1] // weights.shape[1], method, factor)
    groups, *_, depth, channels = matrices.shape
    positions = down.products, across.products
    blocks = tiles(channels, tile.vectors * k.isa.lanes)
    batches, shares = tiles(patches.total, tile.columns), tiles(blocks, method.blocks)
    by_weights = splits_weights(matrices, image.size + math.prod(epilogue.shape))
    extents = [groups, shares, batches] if by_weights else [batches, groups, shares]
    # Where threads would lack work, each block is a task. Otherwise a share's first does them all.
    is_fine = k.let(tirx.Select(2 * k.team_size() > math.prod(extents), 1, 0)) > 0

    with (
        k.tasks([*extents, method.blocks], method.cycles) as (*task, part),
        k.when(tirx.any(is_fine, index_of(part) < 1)),
    ):
        group, share, batch = task if by_weights else (*task[1:], task[0])
        first_block = k.let(share * method.blocks + part)
        count = tirx.min(
            tirx.Select(is_fine, index_of(1), index_of(method.blocks)), blocks - first_block
        )
        first = k.let(tile_start(batch, tile.columns, patches.total), "first")
        inputs = _matrices(k, (*positions, tile.columns, depth), factor)
        with k.loop(tile.columns, "patch") as patch:
            _transform(k, image, zero, window, patches, first, patch, group * depth, inputs)

        data = inputs.reshape((*positions, 1, tile.columns, depth))
        data = data.broadcast((*matrices.shape[:3], *data.shape))
        zeros = View.of(np.zeros(channels, total)).broadcast((*data.shape[:-1], channels))
        product = Product(k, data, matrices.broadcast((*data.shape, channels)), zeros, tile)
        sums = _matrices(k, (*positions, math.prod(tile), product.lanes), total)
        with k.loop(count, "block") as block:
            # LLVM gives registers to the most deeply nested loop first, so no other nests deeper.
            with k.loops(positions, "position") as (r, c):
                matrix = tirx.min(r, down.matrices - 1), tirx.min(c, across.matrices - 1)
                at = Corner(first_block + block, [group, *matrix, r, c], 0, 0)
                registers = product.sums(at)
                with product.each() as (*_, slot):
                    k.store(sums, [r, c, slot, 0], registers[slot])
            with k.loop(math.prod(tile), "slot") as slot:
                patch = k.let(tirx.truncdiv(index_of(slot), tile.vectors))
                channel = group * channels + product.channel(at, slot - patch * tile.vectors)
                corner = [*patches.corner(k, first + patch), k.let(channel)]
                _transform_back(k, sums, slot, method, corner, product, epilogue)


def _transformed(weights: View, groups: int, method: Method, dtype: str) -> View:
    """The different matrices of weights of each group. Integers are four times as large."""
    (channels, depth, *_), down, across = weights.shape, method.down, method.across
    transform = np.kron(down.weights[: down.matrices], across.weights[: across.matrices])
    transform *= 4 if dtype == "int16" else 1
    taps = np.broadcast_to(weights.array(), weights.shape)
    taps = taps.reshape(groups, channels // groups, depth, -1).transpose(0, 3, 2, 1)
    taps = taps.astype("float64", order="C").reshape(groups, transform.shape[1], -1)
    taps = np.einsum("pt,gtn->gpn", transform, taps)  # `@` would leave BLAS's threads spinning
    shape = groups, down.matrices, across.matrices, 1, 1, 1, 1, depth, -1
    return View.of(taps.astype(dtype).reshape(shape))


def _matrices(k: Kernel, shape: tuple[int, ...], dtype: str) -> View:
    """Scratch whose matrices lie a line apart, or they would compete for the cache's sets."""
    size = math.prod(shape[2:])
    spaced = k.scratch((*shape[:2], size + LINE // np.dtype(dtype).itemsize), dtype)
    return spaced.slice(2, 0, size).reshape(shape)


def _transform(
    k: Kernel,
    image: View,
    zero: np.ndarray,
    window: Window,
    patches: _Patches,
    first: Index,
    patch: Index,
    first_channel: Index,
    inputs: View,
) -> None:
    """Transforms one patch into `inputs`. What lies outside the image counts as 0."""
    (_, height, width, _), (down, across, *_) = image.shape, patches.method
    depth, strides = inputs.shape[-1], window.strides
    dtype = "int16" if image.is_integer else "float32"
    lanes = min(k.isa.lanes * WORD // np.dtype(dtype).itemsize, depth)
    i, top, left = patches.corner(k, first + patch)
    last_left = (patches.across - 1) * across.outputs * strides[1]
    rows, columns = down.pixels.shape[1], across.pixels.shape[1]
    lines, zeros = k.scratch((rows, across.products, lanes), dtype), View.of(zero.astype(dtype))

    def pixel(y: Expr, offset: int, channel: Index) -> Expr:
        x = k.let(left * strides[1] + offset, "x")
        may_leave = offset < 0 or last_left + offset >= width
        inside = k.let(tirx.min(tirx.max(x, 0), width - 1)) if may_leave else x
        value = cast(k.load(image, [i, y, inside, channel], lanes), dtype)
        if zero.any():
            value = value - k.load(zeros, [channel], lanes)
        return tirx.Select(tirx.EQ(x, inside), value, like(value, 0)) if may_leave else value

    with k.loop(tiles(depth, lanes), "vector") as vector:
        start = k.let(tile_start(vector, lanes, depth))
        with k.loop(rows, "r") as r:
            y = k.let(top * strides[0] - window.before[0] + r, "y")
            with k.when(tirx.all(y >= 0, y < height)):
                offsets = range(-window.before[1], columns - window.before[1])
                pixels = [pixel(y, offset, first_channel + start) for offset in offsets]
                for c, value in enumerate(_times(k, across.pixels, pixels)):
                    k.store(lines, [r, c, 0], value)
            with k.when(tirx.any(y < 0, y >= height)):
                for c in range(across.products):
                    k.store(lines, [r, c, 0], like(value, 0))
        with k.loop(across.products, "c") as c:
            column = [k.load(lines, [r, c, 0], lanes) for r in range(rows)]
            for r, value in enumerate(_times(k, down.pixels, column)):
                k.store(inputs, [r, c, patch, start], value)


def _transform_back(
    k: Kernel,
    sums: View,
    slot: Index,
    method: Method,
    corner: list[Index],
    product: Product,
    epilogue: Formula,
) -> None:
    """Turns one vector of each position's `sums` into the outputs that begin at `corner`."""
    (down, across, *_), (i, top, left, channel), lanes = method, corner, product.lanes
    _, rows, columns, _ = epilogue.shape
    lines = k.scratch((down.outputs, across.products, lanes), sums.dtype)
    with k.loop(across.products, "c") as c:
        column = [k.load(sums, [r, c, slot, 0], lanes) for r in range(down.products)]
        for r, value in enumerate(_times(k, down.results, column)):
            k.store(lines, [r, c, 0], value)
    epilogue = epilogue.holding(k, channel, min(lanes, product.work.channels))
    with k.loop(tirx.min(down.outputs, rows - top), "r") as r:
        line = [k.load(lines, [r, c, 0], lanes) for c in range(across.products)]
        results = _times(k, across.results, line)
        if sums.is_integer:
            results = [result >> like(result, 2) for result in results]
        lefts = [left + c for c in range(across.outputs)]
        if columns % across.outputs:  # outputs past the edge go to the last column, before its own
            lefts = [tirx.min(x, columns - 1) for x in lefts]
        indices = [[i, top + r, x, channel] for x in reversed(lefts)]
        epilogue.store_all(k, indices, [product.trimmed(result) for result in reversed(results)])


def _times(k: Kernel, matrix: np.ndarray, vectors: Sequence[Expr]) -> list[Expr]:
    """A constant matrix times a column of vectors, with no multiplication by 0, 1 or -1."""
    vectors, results = [k.let(vector) for vector in vectors], []
    for row in matrix:
        first, *others = sorted(np.flatnonzero(row), key=lambda i: row[i] != 1)
        total = vectors[first] if row[first] == 1 else vectors[first] * like(vectors[0], row[first])
        for i in others:
            if abs(row[i]) == 1:
                total = total + vectors[i] if row[i] == 1 else total - vectors[i]
            else:
                total = vectors[i] * like(total, row[i]) + total
        results.append(total)
    return results
