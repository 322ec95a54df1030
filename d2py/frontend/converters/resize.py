"""Resize, one axis at a time: each result is a weighted sum of inputs at positions known at import.

`image.resize2d` derives its scale from the two sizes, so it serves only where that is harmless.
"""

import math
from functools import reduce

import numpy as np
from tvm import relax
from tvm.relax import op

from d2py.frontend.converters.movement import take
from d2py.frontend.converters.table import converts
from d2py.frontend.node import Node
from d2py.graph.ir import along, const, dtype_of
from d2py.graph.sampling import ROUNDINGS, axis_positions


def _crop_positions(old: int, new: int, region: tuple[float, ...]) -> np.ndarray:
    """Under "tf_crop_and_resize" the results span a region, given in shares of the axis."""
    x, (start, end) = np.arange(new, dtype="float32"), np.array(region, "float32")
    if new == 1:
        return x + (start + end) / 2 * (old - 1)
    return start * (old - 1) + x * (end - start) * (old - 1) / (new - 1)


def _sizes_and_scales(node: Node, axes: list[int]) -> tuple[list[int], list[float]]:
    old = [node.shape(0)[axis] for axis in axes]
    scales, sizes = node.setting("scales", 1 if node.opset < 11 else 2), node.setting("sizes", 3)
    policy = node.attribute("keep_aspect_ratio_policy", "stretch")
    if not sizes:
        sizes = [int(np.float32(s) * np.float32(n)) for s, n in zip(scales, old, strict=True)]
        return sizes, scales
    scales = [size / n for size, n in zip(sizes, old, strict=True)]
    if policy == "stretch":
        return sizes, scales
    scale = {"not_larger": min(scales), "not_smaller": max(scales)}[policy]
    return [int(scale * n + 0.5) for n in old], [scale] * len(old)


def _taps(node: Node, at: np.ndarray, old: int, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """The indices that each result reads, and their weights: two arrays of [results, taps]."""
    cubic, a = node.attribute("mode") == "cubic", node.attribute("cubic_coeff_a")
    shrink = min(scale, 1) if node.attribute("antialias") else 1
    radius = math.ceil((2 if cubic else 1) / shrink)
    indices = np.floor(at).astype(int)[:, None] + np.arange(1 - radius, radius + 1)
    d = np.abs(indices - at[:, None]) * shrink
    if cubic:
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        weights = np.where(d <= 1, near, np.where(d < 2, far, 0))
    else:
        weights = (1 - d).clip(min=0)
    if node.attribute("exclude_outside"):
        weights = np.where((indices >= 0) & (indices < old), weights, 0)
    total = weights.sum(axis=1, keepdims=True)
    return indices.clip(0, old - 1), weights / np.where(total == 0, 1, total)


def _as_resize2d(node: Node, positions: dict[int, np.ndarray]) -> relax.Expr | None:
    """TVM's own operator, if it would read the same positions."""
    x, shape, mode = node.tensor(0), node.shape(0), node.attribute("mode")
    if len(shape) != 4 or positions.keys() - {2, 3} or mode == "cubic":
        return None
    axes = [(shape[axis], positions.get(axis, np.arange(shape[axis]))) for axis in (2, 3)]
    size = [len(at) for _, at in axes]
    if mode == "nearest":
        if all(np.array_equal(at, np.arange(old).repeat(len(at) // old)) for old, at in axes):
            return op.image.resize2d(
                x, size, None, "NCHW", "nearest_neighbor", "asymmetric", "floor"
            )
    elif not (node.attribute("antialias") and any(len(at) < old for old, at in axes)):
        corners = ["align_corners"] if min(size) > 1 else []
        for convention in ("half_pixel", "asymmetric", *corners):
            if all(
                np.allclose(at, axis_positions(convention, old, len(at), len(at) / old), 1e-7, 1e-6)
                for old, at in axes
            ):
                return op.image.resize2d(x, size, None, "NCHW", "linear", convention)
    return None


@converts("Resize", "Upsample")
def _resize(node: Node) -> relax.Expr:
    x, shape, mode = node.tensor(0), node.shape(0), node.attribute("mode")
    node.ignore("antialias", "cubic_coeff_a", "exclude_outside")  # each matters in some modes only
    convention = node.attribute("coordinate_transformation_mode", "asymmetric")
    rounding, fill = node.attribute("nearest_mode"), node.attribute("extrapolation_value")
    crops, dtype = convention == "tf_crop_and_resize", dtype_of(x)
    if mode not in ("nearest", "linear", "cubic") or (mode != "nearest" and "float" not in dtype):
        node.refuse(f"mode={mode!r} on {dtype} is not supported")
    axes = [axis % len(shape) for axis in node.attribute("axes", range(len(shape)))]
    sizes, scales = _sizes_and_scales(node, axes)
    node.ignore(1)
    roi = np.reshape(node.setting("roi", 1), (2, -1)).T if crops else [(0, 1)] * len(axes)
    if min(sizes) < 1:
        node.refuse(f"its result, {sizes}, is empty")
    if not crops and sizes == [shape[axis] for axis in axes]:
        return x

    positions, outside = {}, np.zeros([1] * len(shape), bool)
    for axis, new, scale, region in zip(axes, sizes, scales, roi, strict=True):
        old = shape[axis]
        if scale == 1 and tuple(region) == (0, 1):
            continue
        if crops:
            at = _crop_positions(old, new, region)
            outside = outside | ((at < 0) | (at > old - 1)).reshape(along(axis, len(shape)))
        else:
            at = axis_positions(convention, old, new, scale)
        if mode == "nearest":  # before opset 11, the direction decided how to round
            at = ROUNDINGS[rounding or ("ceil" if scale < 1 else "floor")](at).clip(0, old - 1)
        positions[axis] = at

    y = _as_resize2d(node, positions)
    if y is None:
        y = x
        for axis, at in positions.items():
            if mode == "nearest":
                y = take(y, at, axis)
                continue
            indices, weights = _taps(node, at, shape[axis], scales[axes.index(axis)])
            terms = [
                take(y, tap, axis) * const(weight.reshape(along(axis, len(shape))), dtype)
                for tap, weight in zip(indices.T, weights.T, strict=True)
            ]
            y = node.emit(reduce(op.add, terms))
    return op.where(const(outside), const(fill, dtype), y) if outside.any() else y
