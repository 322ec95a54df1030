"""Convolution, grouped convolution and matmul, in any precision: one register-tiled kernel.

All of them are `out[..., n] = sum(data[..., taps] * weights[..., taps, n])`. A convolution's
sliding window is only a view of its input, whose strides overlap.
"""

import numpy as np
from tvm import tirx

from d2py.cpu.isa import InstructionSet
from d2py.cpu.kernels.builder import Index, Kernel, index_of, tile_start, tiles
from d2py.cpu.kernels.formula import Formula
from d2py.cpu.kernels.product import Product, starting_sums
from d2py.graph.windows import Window
from d2py.lower.views import CHANNELS_LAST, Halo, View, merged


def convolution(
    k: Kernel, image: View, weights: View, zero: np.ndarray, window: Window, epilogue: Formula
) -> None:
    """`image` has room for the padding around it. `zero` is what stands for 0 in each channel."""
    n, channels, rows, columns = epilogue.shape
    padding, strides, dilation = window.padding, window.strides, window.dilation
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


def groups_to_join(groups: int, channels: int, isa: InstructionSet) -> int:
    """How many neighbouring groups of a convolution fill one vector with their output channels."""
    most = max(isa.lanes * groups // channels, 1)
    return max(count for count in range(1, most + 1) if groups % count == 0)


def joined_groups(weights: View, groups: int, isa: InstructionSet) -> View:
    """Constant weights for fewer and wider groups, with zeros between those that were joined."""
    channels, depth, *size = weights.shape
    count = groups_to_join(groups, channels, isa)
    if count == 1:
        return weights
    array = np.broadcast_to(weights.array(), weights.shape)
    array = array.reshape(groups // count, count, channels // groups, 1, -1)
    diagonal = np.eye(count, dtype=bool).reshape(count, 1, count, 1)
    return View.of(np.where(diagonal, array, 0).reshape(channels, count * depth, *size))


def matmul(k: Kernel, left: View, right: View, zero: np.ndarray, epilogue: Formula) -> None:
    *outer, columns = epilogue.shape
    left = left.broadcast((*outer, left.shape[-1]))
    right = right.reshape((*right.shape[:-2], 1, *right.shape[-2:]))
    dense(k, left, right.broadcast((*left.shape, columns)), zero, epilogue)


def dense(k: Kernel, data: View, weights: View, zero: np.ndarray, epilogue: Formula) -> None:
    """Computes the sum in this module's docstring, a tile at a time, and hands it to `epilogue`."""
    data, weights, first, epilogue = _arranged(k, data, weights, zero, epilogue)
    product = Product(k, data, weights, first)
    with product.corners(product.outer) as at:
        product.finish(at, product.sums(at), epilogue)


def _arranged(
    k: Kernel, data: View, weights: View, zero: np.ndarray, epilogue: Formula
) -> tuple[View, View, View, Formula]:
    """The operands, and what each sum starts from, with as few axes as can be: outer ones, two of
    pixels, then the taps."""
    rank, channels = len(epilogue.shape) - 1, epilogue.shape[-1]
    if weights.is_constant:
        weights = View.of(weights.array()).broadcast(weights.shape)
    # The pixels of a tile must share their weights, so axes that change the weights stay outside.
    fixed = max((axis + 1 for axis in range(rank) if weights.strides[axis]), default=0)
    *more, rows, columns = [1, *merged([data, *epilogue.views], range(fixed, rank))]
    pixels = (*epilogue.shape[:fixed], *more[1:], rows, columns)
    shape = (*pixels, *merged([data, weights], range(rank, len(data.shape))))
    if data.is_narrow and not data.reshape(shape).is_contiguous(-1):
        shape += (1,)  # no two taps are neighbours, so each fills a word alone
    return (
        data.reshape(shape),
        weights.reshape((*shape, channels)),
        starting_sums(k, data, weights, zero, rank).reshape((*pixels, channels)),
        epilogue.reshape((*pixels, channels)),
    )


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
