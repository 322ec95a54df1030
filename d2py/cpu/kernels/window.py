"""Depthwise convolution and pooling, where each channel slides a window over itself alone."""

import math

import numpy as np
from tvm import tirx
from tvm.tirx import Expr

from d2py.cpu.kernels import vector_math as vm
from d2py.cpu.kernels.builder import Kernel, cast, index_of, like, tile_start, tiles
from d2py.cpu.kernels.formula import Formula
from d2py.graph.windows import Window
from d2py.lower.views import CHANNELS_LAST, View

EXACT_TAPS = 2**24 // (255 * 128)  # float32 holds a sum of this many 8-bit products exactly
FLOAT_TAPS = 1024  # over more, a float32 sum drifts


def window(
    k: Kernel,
    image: View,
    weights: View | None,
    zero: np.ndarray,
    geometry: Window,
    epilogue: Formula,
) -> None:
    """The weighted sum of each window, or its maximum if there are no `weights`.

    There is too little arithmetic here to pay for a padded copy, so the kernel skips the rows that
    lie outside the image, and masks the columns.
    """
    image, epilogue = image.permute(CHANNELS_LAST), epilogue.permute(CHANNELS_LAST)
    (n, rows, columns, channels), (_, height, width, _) = epilogue.shape, image.shape
    size, padding = geometry.size, geometry.padding
    strides, dilation = geometry.strides, geometry.dilation
    if weights:
        if image.is_integer:  # products of bytes are exact in float lanes too, and faster there
            dtype = "float32" if math.prod(size) <= EXACT_TAPS else "int32"
        else:
            dtype = "float32" if math.prod(size) <= FLOAT_TAPS else "float64"
        if weights.is_constant:  # laid out channels-last, like the image
            array = np.broadcast_to(weights.array(), weights.shape).transpose(2, 3, 1, 0)
            weights = View.of(array.astype(dtype)).permute((3, 2, 0, 1))
        taps: View | None = weights.reshape((channels, *size)).permute((1, 2, 0))
        nothing, lanes = 0.0, k.isa.lanes
    else:
        dtype, taps = image.dtype, None
        nothing = np.iinfo(dtype).min if image.is_integer else -math.inf
        lanes = k.isa.lanes * 4 // min(epilogue.widest, 4)
    lanes, zeros = min(lanes, channels), View.of(zero.astype(dtype))
    most = max(min(k.isa.registers - size[1] - 4, 128 // size[1], 14), 1)
    tile = tiles(columns, tiles(columns, most))
    lefts = np.minimum(np.arange(0, columns, tile), columns - tile) * strides[1] - padding[1]
    cycles = math.prod(epilogue.shape) / lanes * (math.prod(size) + 4)

    # A task takes a run of vectors, which share the work of finding the tile and its border.
    vectors = tiles(channels, lanes)
    run = tiles(vectors, tiles(3 * k.threads, n * rows * len(lefts)))

    with (
        k.tasks([n, rows, len(lefts), tiles(vectors, run)], cycles) as (i, row, step, chunk),
        k.stretch(chunk, run, vectors, "vector") as vector,
    ):
        column = k.let(tile_start(step, tile, columns), "column")
        channel = k.let(tile_start(vector, lanes, channels), "channel")
        totals = k.registers(tile, dtype, lanes, "totals")
        blank = like(totals[0], nothing)
        for slot in range(tile):
            k.set(totals, slot, blank)

        def pixel(y: Expr, offset: int) -> Expr:
            x = index_of(0) + column * strides[1] - padding[1] + offset
            may_leave = lefts[0] + offset < 0 or lefts[-1] + offset >= width
            inside = tirx.min(tirx.max(x, 0), width - 1) if may_leave else x
            value = cast(k.load(image, [i, y, inside, channel], lanes), dtype)
            if zero.any():
                value = value - k.load(zeros, [channel], lanes)
            return k.let(tirx.Select(tirx.EQ(x, inside), value, blank) if may_leave else value)

        with k.loop(size[0], "r") as r:
            y = k.let(index_of(0) + row * strides[0] - padding[0] + r * dilation[0], "y")
            with k.when(tirx.all(y >= 0, y < height)):
                uses = [(slot, c) for slot in range(tile) for c in range(size[1])]
                row_taps = [
                    taps and k.let(cast(k.load(taps, [r, c, channel], lanes), dtype))
                    for c in range(size[1])
                ]
                pixels: dict[int, Expr] = {}  # neighbouring windows share their loads
                for slot, c in uses:
                    offset = slot * strides[1] + c * dilation[1]
                    if lefts[-1] + offset < 0 or lefts[0] + offset >= width:  # only padding
                        continue
                    if offset not in pixels:
                        pixels[offset] = pixel(y, offset)
                    x, total = pixels[offset], totals[slot]
                    k.set(totals, slot, x * row_taps[c] + total if taps else vm.maximum(x, total))
        finish = epilogue.holding(k, channel, lanes)
        with k.loop(tile, "c", epilogue.loop_kind) as c:
            finish.store(k, [i, row, column + c, channel], k.let(totals[c]))
