"""Winograd's F(2x2, 3x3): a 3x3 convolution with 16 multiplications in place of 36.

Each 4x4 patch of the input is transformed, multiplied position by position with transformed
weights, and transformed back into 2x2 outputs. The multiplying is 16 matmuls for the dense kernel.
Larger patches would save more, but lose about a decimal digit.

Bytes are transformed into 16 bits, which is exact. That pays on a CPU without an 8-bit dot product.
"""

from collections.abc import Callable, Sequence

import numpy as np
from tvm import relax, tirx
from tvm.tirx import Expr

from d2py.cpu.isa import InstructionSet
from d2py.cpu.kernels import dense, tiling
from d2py.cpu.kernels.builder import Index, Kernel, busiest, cast, index_of, like, tile_start, tiles
from d2py.cpu.kernels.formula import Computed, Formula
from d2py.cpu.kernels.product import WORD
from d2py.graph.ir import dtype_of, is_constant, shape_of
from d2py.graph.windows import window_of
from d2py.lower.arena import LINE
from d2py.lower.views import CHANNELS_LAST, Halo, View

WEIGHT_TRANSFORM = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
LOCAL_BYTES = 160 << 10  # of scratch on a thread's stack
SHARED_BYTES = 4 << 20  # of scratch in the arena
EXACT_DEPTH = 2**31 // (4 * 9 * 255 * 128)  # input channels whose fourfold sums fit 32 bits


def forward(d: Sequence[Expr]) -> list[Expr]:
    """The transform of four neighbouring pixels."""
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _backward(m: Sequence[Expr]) -> list[Expr]:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


def pays_off(call: relax.Call, isa: InstructionSet) -> bool:
    """With few channels the transforms outweigh the saving; with few patches, the time to read
    weights that are 16/9 as large does."""
    (n, channels, rows, columns), depth = shape_of(call), shape_of(call.args[0])[1]
    if dtype_of(call) == "int32" and not (isa.pairs and depth <= EXACT_DEPTH):
        return False
    fits = is_constant(call.args[1]) and shape_of(call.args[1])[1:] == (depth, 3, 3)
    wide = min(channels, depth) >= isa.lanes and channels + depth >= 48
    large = min(rows, columns) >= 2 and n * (rows // 2) * (columns // 2) >= 32
    return window_of(call).is_plain and fits and wide and large


def convolution(
    k: Kernel, image: View, weights: View, zero: np.ndarray, padding: Halo, epilogue: Formula
) -> None:
    """For stride and dilation 1. `image` has room for the padding around it."""
    dense.fill_padding(k, image, padding, zero)
    image, epilogue = image.padded(padding).permute(CHANNELS_LAST), epilogue.permute(CHANNELS_LAST)
    (n, rows, columns, channels), depth, lanes = epilogue.shape, image.shape[-1], k.isa.lanes
    integer = image.is_integer
    factor, total = ("int16", "int32") if integer else (image.dtype, "float32")
    transform = WEIGHT_TRANSFORM * (2 if integer else 1)  # whole numbers, for four times the sums
    taps = transform @ np.broadcast_to(weights.array(), weights.shape) @ transform.T
    matrices = View.of(taps.transpose(2, 3, 1, 0).reshape(16, depth, channels).astype(factor))
    a_word = WORD // matrices.storage.itemsize  # how many factors share one
    width, down, across = min(lanes * a_word, depth), tiles(rows, 2), tiles(columns, 2)
    patches, patch_bytes = n * down * across, 16 * WORD * (depth // a_word + channels)

    # While all the weights fit a core's cache, each thread takes a few patches through all three
    # stages. Otherwise the threads share each stage, and so the weights.
    is_local = matrices.storage.bytes <= tiling.CACHES[1][0] and patch_bytes * 8 <= LOCAL_BYTES
    if is_local:

        def cycles(count: int) -> float:
            work = tiling.Work(1, count, channels, depth // a_word, 16, 1)
            one_batch = tiling.cycles(tiling.best_tile(work, k.isa, 1), work, k.isa, 1)
            one_batch += count * patch_bytes / 32
            return busiest(tiles(patches, count), k.threads) * one_batch

        most = min(LOCAL_BYTES // patch_bytes, patches, 32)
        count = min(range(most, most // 2, -1), key=cycles)
    else:
        count = tiles(patches, tiles(patches, max(SHARED_BYTES // patch_bytes, 64)))

    with k.tasks([tiles(patches, count)], cycles(count) if is_local else 0) as (batch,):
        first = k.let(tile_start(batch, count, patches), "first")
        inputs = _scratch(k, count, depth, factor, is_local)
        products = _scratch(k, count, channels, total, is_local)

        def corner(patch: Index) -> tuple[Index, Index, Index, Index, Index]:
            """A patch's image, its top and left, and those two stepped back to fit."""
            line = k.let(tirx.truncdiv(index_of(first + patch), across))
            top, left = tirx.truncmod(line, down) * 2, (first + patch - line * across) * 2
            i, top, left = k.let(tirx.truncdiv(line, down)), k.let(top, "top"), k.let(left, "left")
            y, x = k.let(tirx.min(top, rows - 2), "y"), k.let(tirx.min(left, columns - 2), "x")
            return i, top, left, y, x

        with k.tasks([count], count * depth * 2) as (patch,):
            i, _, _, y, x = corner(patch)
            with k.loop(tiles(depth, width), "vector") as vector:
                channel = k.let(tile_start(vector, width, depth))
                pixels = [k.load(image, [i, y + r, x + c, channel], width) for r, c in _GRID]
                if integer:
                    blank = k.let(k.load(View.of(zero.astype(factor)), [channel], width))
                    pixels = [cast(pixel, factor) - blank for pixel in pixels]
                for position, value in enumerate(_both_axes(k, forward, pixels)):
                    k.store(inputs, [position, patch, channel], value)

        as_it_is = Formula(products.shape, [Computed(total)], [], [products])
        dense.matmul(k, inputs, matrices, np.zeros(depth), as_it_is)

        with k.tasks([count], count * channels * 2) as (patch,):
            i, top, left, y, x = corner(patch)
            with k.loop(tiles(channels, lanes), "vector") as vector:
                channel = k.let(tile_start(vector, lanes, channels))
                sums = [
                    k.load(products, [position, patch, channel], lanes) for position in range(16)
                ]
                for (r, c), value in zip(
                    np.ndindex(2, 2), _both_axes(k, _backward, sums), strict=True
                ):
                    # A patch that stepped back rounds differently from its neighbour, so it must
                    # not write their common pixels: the result would depend on who came last.
                    checks = (y + r >= top, rows), (x + c >= left, columns)
                    fresh = [check for check, extent in checks if extent % 2]
                    with k.when(tirx.all(tirx.const(True), *fresh)):
                        value = k.let(value >> like(value, 2)) if integer else value
                        epilogue.store(k, [i, y + r, x + c, channel], value)


_GRID = list(np.ndindex(4, 4))


def _both_axes(
    k: Kernel, transform: Callable[[Sequence[Expr]], list[Expr]], grid: Sequence[Expr]
) -> list[Expr]:
    """Applies a transform along the rows of a 4x4 grid, and then down its columns."""
    grid = [k.let(value) for value in grid]
    lines = [[k.let(value) for value in transform(grid[r : r + 4])] for r in range(0, 16, 4)]
    columns = [transform(column) for column in zip(*lines, strict=True)]
    return [k.let(value) for line in zip(*columns, strict=True) for value in line]


def _scratch(k: Kernel, patches: int, channels: int, dtype: str, is_local: bool) -> View:
    """16 matrices, a cache line apart, or they would all compete for the same sets of the cache."""
    size = patches * channels
    shape = 16, size + LINE // np.dtype(dtype).itemsize
    spaced = k.scratch(shape, dtype) if is_local else View.allocate(shape, dtype, (0, 1))
    return spaced.slice(1, 0, size).reshape((16, patches, channels))
