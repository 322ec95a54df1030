"""Which elements a permutation, a slice, a split, a pool or a nearest-neighbour resize reads."""

from typing import Any

import numpy as np
from tvm import relax

from d2py.graph.ir import ints, shape_of


def permutation(call: relax.Call) -> list[int]:
    """The axes of a `permute_dims`, spelled out and not negative."""
    rank = call.ty.ndim
    axes = range(rank)[::-1] if call.attrs.axes is None else ints(call.attrs.axes)
    return [axis % rank for axis in axes]


def slices(call: relax.Call) -> tuple[slice, ...]:
    """A `strided_slice`, as one Python slice for each axis of its input."""
    axes, begins, ends, *strides = (ints(arg) for arg in call.args[1:])
    steps = strides[0] if strides else [1] * len(axes)
    cuts = [slice(None)] * call.ty.ndim
    for axis, begin, end, step in zip(axes, begins, ends, steps, strict=True):
        cuts[axis] = slice(begin, end, step)
    return tuple(cuts)


def split_sizes(call: relax.Call) -> list[int]:
    """The length of each part of a `split`, along its axis."""
    return [int(part.shape.values[call.attrs.axis]) for part in call.ty.fields]


def pool_overhang(call: relax.Call) -> np.ndarray:
    """How far a pool's last window reaches past the padding, on each axis, under `ceil_mode`."""
    attrs, windows = call.attrs, np.array(shape_of(call)[2:])
    window = (np.array(ints(attrs.pool_size)) - 1) * ints(attrs.dilation) + 1
    padded = np.reshape(ints(attrs.padding), (2, -1)).sum(0) + shape_of(call.args[0])[2:]
    return np.maximum((windows - 1) * ints(attrs.strides) + window - padded, 0)


def resize_positions(call: relax.Call) -> list[np.ndarray]:
    """Where each row, and each column, of a `resize2d` lies in its NCHW input."""
    positions = []
    for old, new in zip(shape_of(call.args[0])[2:], shape_of(call)[2:], strict=True):
        # In float32, and step for step as TVM does it, so that ties fall on the same side.
        x, scale = np.arange(new, dtype="float32"), np.float32(old) / np.float32(new)
        position: Any = {
            "asymmetric": x * scale,
            "half_pixel": (x + 0.5) * scale - 0.5,
            "pytorch_half_pixel": ((x + 0.5) * scale - 0.5) * (new > 1),
            "tf_half_pixel_for_nn": (x + 0.5) * scale,
            "align_corners": x * (np.float32(old - 1) / np.float32(max(new - 1, 1))),
        }[call.attrs.coordinate_transformation_mode]
        positions.append(position.clip(0, old - 1))
    return positions


def nearest_indices(call: relax.Call) -> list[np.ndarray]:
    """The rows, and the columns, that a nearest-neighbour `resize2d` copies."""
    corners = call.attrs.coordinate_transformation_mode == "align_corners"
    rounded = {
        "floor": lambda x: np.floor(x + 1e-5),
        "ceil": lambda x: np.ceil(x - 1e-5),
        "round": np.round,
        "round_prefer_floor": lambda x: np.ceil(x - 0.5),
        "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    }[call.attrs.rounding_method or ("round" if corners else "floor")]
    return [rounded(position).astype("int64") for position in resize_positions(call)]  # type: ignore[operator]
