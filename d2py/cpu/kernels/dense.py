"""Convolution, grouped convolution and matmul, in fp32 and int8: one register-tiled kernel.

All of them are `out[..., n] = sum(data[..., taps] * weights[..., taps, n])`. A convolution's
sliding window is only a view of its input, whose strides overlap.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from tvm import tirx
from tvm.tirx import Expr, ForKind

from d2py.cpu.kernels import tiling
from d2py.cpu.kernels.builder import (
    Index,
    Kernel,
    index_of,
    lanes_of,
    like,
    pick,
    splat,
    tile_start,
    tiles,
)
from d2py.cpu.kernels.formula import Formula
from d2py.cpu.views import CHANNELS_LAST, Halo, View, merged

WORD = 4  # bytes that an 8-bit dot product takes from each pixel at once


def convolution(
    k: Kernel,
    image: View,
    weights: View,
    zero: np.ndarray,
    padding: Halo,
    strides: tuple[int, ...],
    dilation: tuple[int, ...],
    epilogue: Formula,
) -> None:
    """`image` has room for the padding around it. `zero` is what stands for 0 in each channel."""
    n, channels, rows, columns = epilogue.shape
    _, depth, height, width = weights.shape
    groups = image.shape[1] // depth
    fill_padding(k, image, padding, zero)
    image = image.padded(padding)
    per_image, per_channel, down, right = image.strides
    pixel_steps = per_image, per_channel * depth, down * strides[0], right * strides[1]
    tap_steps = down * dilation[0], right * dilation[1], per_channel
    windows = View(
        image.storage,
        (n, groups, rows, columns, height, width, depth),
        pixel_steps + tap_steps,
        image.offset,
    )
    weights = weights.reshape((groups, 1, 1, -1, depth, height, width))
    epilogue = epilogue.reshape((n, groups, channels // groups, rows, columns))
    dense(
        k,
        windows,
        weights.permute((0, 1, 2, 5, 6, 4, 3)).broadcast((*windows.shape, channels // groups)),
        zero.reshape(groups, 1, 1, 1, 1, depth),
        epilogue.permute((0, 1, 3, 4, 2)),
    )


def matmul(k: Kernel, left: View, right: View, zero: np.ndarray, epilogue: Formula) -> None:
    *outer, columns = epilogue.shape
    left = left.broadcast((*outer, left.shape[-1]))
    right = right.reshape((*right.shape[:-2], 1, *right.shape[-2:]))
    dense(k, left, right.broadcast((*left.shape, columns)), zero, epilogue)


def dense(k: Kernel, data: View, weights: View, zero: np.ndarray, epilogue: Formula) -> None:
    """Computes the sum in this module's docstring, a tile at a time, and hands it to `epilogue`."""
    integer, lanes, channels = data.dtype != "float32", k.isa.lanes, epilogue.shape[-1]
    data, weights, first, epilogue = _arranged(k, data, weights, zero, epilogue)
    *outer, rows, columns, _ = epilogue.shape
    *steps, last = data.shape[len(outer) + 2 :]
    steps.append(tiles(last, WORD) if integer else last)
    registers = k.isa.dot_registers if integer else 1
    work = tiling.Work(rows, columns, channels, math.prod(steps), math.prod(outer), registers)
    tile = tiling.best_tile(work, k.isa, k.threads)
    blocks, across = tiles(channels, tile.vectors * lanes), tiles(columns, tile.columns)
    used = min(lanes, channels)

    def channel(block: Index, vector: Index) -> Index:
        start = (block * tile.vectors + vector) * lanes
        return start if channels % (tile.vectors * lanes) == 0 else tirx.min(start, channels - used)

    # A thread takes a stretch of the outermost loop, so that loop runs over the larger operand:
    # each thread then reads only its part of it, and only once.
    by_weights = weights.size > math.prod(data.storage.shape)
    run = across if rows > 1 else max(min(across // (4 * k.threads), 8), 1)
    pixel_tasks = [*outer, tiles(rows, tile.rows), tiles(across, run)]
    extents = [blocks, *pixel_tasks] if by_weights else [*pixel_tasks, blocks]
    packed, first = weights.is_constant, _packed(first, blocks, tile.vectors, lanes)
    if packed:
        weights = _packed(weights, blocks, tile.vectors, lanes, registers)
    width = lanes if packed else used

    with k.tasks(extents, tiling.cycles(tile, work, k.isa, 1)) as task:
        block = task.pop(0 if by_weights else -1)
        *index, band, chunk = task
        top = k.let(tile_start(band, tile.rows, rows), "top")
        with k.stretch(chunk, run, across, "tile") as step:
            left = k.let(tile_start(step, tile.columns, columns), "left")
            corner = [*index, top, left]
            sums = k.registers(math.prod(tile), first.dtype, width, "sums")
            with _each(k, tile) as (_, _, v, slot):
                start = k.load(first, [block, *corner, v * lanes], width) if integer else None
                k.set(sums, slot, like(sums[0], 0) if start is None else start)
            with k.loops(steps, "tap") as tap, _each(k, tile) as (r, c, v, slot):
                if packed:
                    starts = [(v * registers + half) * lanes for half in range(registers)]
                    w = [k.load(weights, [block, *corner, *tap, at], width) for at in starts]
                else:
                    w = [k.load(weights, [*corner, *tap, channel(block, v)], width)]
                pixel = [*index, top + r, left + c, *tap]
                k.set(sums, slot, _multiply_add(k, sums[slot], data, pixel, *w))
            with _each(k, tile) as (r, c, v, slot):
                position = [*index, top + r, left + c, k.let(channel(block, v))]
                epilogue.store(k, position, k.let(pick([sums[slot]], range(used))))


@contextmanager
def _each(k: Kernel, tile: tiling.Tile) -> Iterator[tuple[Index, Index, Index, Index]]:
    """Unrolled loops over a tile, and the register that each position owns."""
    with (
        k.loop(tile.rows, "r", ForKind.UNROLLED) as r,
        k.loop(tile.columns, "c", ForKind.UNROLLED) as c,
        k.loop(tile.vectors, "v", ForKind.UNROLLED) as v,
    ):
        yield r, c, v, (r * tile.columns + c) * tile.vectors + v


def _multiply_add(k: Kernel, total: Expr, data: View, index: list[Index], *weights: Expr) -> Expr:
    """One step: a pixel's next channel, or its next four bytes, times a vector of weights."""
    lanes = lanes_of(total)
    if data.dtype == "float32":
        return splat(k.load(data, index), lanes) * weights[0] + total
    word = tirx.reinterpret(
        "int32", k.read(data, k.address(data, [*index[:-1], index[-1] * WORD]), WORD)
    )
    pixel = splat(word, lanes)
    if data.dtype != k.isa.dot_pixels:  # flipping the top bit moves a byte's range by 128
        pixel = pixel ^ like(pixel, -0x7F7F7F80)
    return k.isa.dot(total, pixel, *weights)


def _arranged(
    k: Kernel, data: View, weights: View, zero: np.ndarray, epilogue: Formula
) -> tuple[View, View, View, Formula]:
    """The operands with as few axes as can be: outer ones, two of pixels, then the taps.

    Also what each sum starts from. As `sum((x - zero) * w) = sum(x * w) - sum(zero * w)`, zero
    points cost nothing at run time.
    """
    rank, channels = len(epilogue.shape) - 1, epilogue.shape[-1]
    tap_axes = range(rank, len(data.shape))
    first = np.zeros(channels, "float32")
    if weights.is_constant:
        weights = View.of(weights.array()).broadcast(weights.shape)
    if data.dtype != "float32":
        flip = np.iinfo(k.isa.dot_pixels).min - np.iinfo(data.dtype).min
        products = (zero.astype("int32") + flip)[..., None] * weights.array()
        first = -products.sum(tuple(tap_axes), "int32")
    # The pixels of a tile must share their weights, so axes that change the weights stay outside.
    fixed = max((axis + 1 for axis in range(rank) if weights.strides[axis]), default=0)
    *more, rows, columns = [1, *merged([data, *epilogue.views], range(fixed, rank))]
    pixels = (*epilogue.shape[:fixed], *more[1:], rows, columns)
    shape = (*pixels, *merged([data, weights], tap_axes))
    if data.dtype != "float32" and not data.reshape(shape).is_contiguous(-1):
        shape += (1,)  # no four taps are neighbours, so each fills a word alone
    return (
        data.reshape(shape),
        weights.reshape((*shape, channels)),
        View.of(first).broadcast(epilogue.shape).reshape((*pixels, channels)),
        epilogue.reshape((*pixels, channels)),
    )


def _packed(weights: View, blocks: int, vectors: int, lanes: int, registers: int = 1) -> View:
    """Weights in the order in which the kernel reads them: by block of output channels, then by
    tap. Four 8-bit taps make one 32-bit word, or two if the dot product wants them widened."""
    array, channels = weights.array(), weights.shape[-1]
    starts = np.minimum(np.arange(blocks * vectors) * lanes, max(channels - lanes, 0))
    array = array.take((starts[:, None] + np.arange(lanes)).reshape(blocks, -1), -1, mode="clip")
    array, shape = np.moveaxis(array, -2, 0), [blocks, *weights.shape[:-1]]
    if array.dtype == "int8":
        *outer, taps, _ = array.shape
        shape[-1] = tiles(taps, WORD)
        array = np.pad(array, [(0, 0)] * len(outer) + [(0, -taps % WORD), (0, 0)])
        array = array.reshape(-1, WORD // registers, registers, vectors, lanes)
        array = array.transpose(0, 3, 2, 4, 1).astype(f"int{8 * registers}", order="C")
        array = array.view("int32").reshape(*outer, shape[-1], -1)
    return View.of(array).broadcast([*shape, array.shape[-1]])


def fill_padding(k: Kernel, image: View, padding: Halo, zero: np.ndarray) -> None:
    """Writes the border, which the image's producer left out and the arena has since reused."""
    if not any(padding):
        return
    (n, channels, height, width), (top, left, bottom, right) = image.shape, padding
    image, fill = image.padded(padding).permute(CHANNELS_LAST), View.of(zero.astype(image.dtype))
    lanes = min(channels, k.isa.lanes * 4 // image.storage.itemsize)
    vectors = tiles(channels, lanes)

    def write(image_index: Index, row: Index, start: int, count: int) -> None:
        if count:
            with k.loop(count, "column") as column, k.loop(vectors, "vector") as vector:
                channel = k.let(tile_start(vector, lanes, channels))
                pixel = k.load(fill, [channel], lanes)
                k.store(image, [image_index, row, start + column, channel], pixel)

    border = (top + height + bottom) * (left + width + right) - height * width
    with k.tasks([n, top + height + bottom], 8 * n * border * vectors) as (i, row):
        write(i, row, 0, left)
        write(i, row, left + width, right)
        with k.when(tirx.any(index_of(row) < top, index_of(row) >= top + height)):
            write(i, row, left, width)
