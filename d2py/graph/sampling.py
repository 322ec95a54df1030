"""Which elements a permutation, a slice, a split or a resize reads."""

from collections.abc import Callable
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


# The ways in which a nearest-neighbour resize picks the element at a position.
ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.round,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}


def axis_positions(convention: str, old: int, new: int, scale: float | None = None) -> np.ndarray:
    """Where in the input each result of a resize lies, along one axis.

    ONNX Runtime divides by the node's `scale`. TVM has none, and multiplies by `old / new`. The two
    round differently in float32, which decides ties, so each is followed step for step.
    """
    x: Any = np.arange(new, dtype="float32")
    gaps = max(new - 1, 1)
    if scale is None:
        step = np.float32(old) / np.float32(new)
        starts, centres = x * step, (x + 0.5) * step
        corners = x * (np.float32(old - 1) / np.float32(gaps))
    else:
        starts, centres = x / np.float32(scale), (x + 0.5) / np.float32(scale)
        corners = x * (old - 1) / gaps
        if convention == "half_pixel_symmetric":
            return centres - 0.5 + old / 2 * (1 - new / (np.float32(scale) * old))
    return {
        "asymmetric": starts,
        "half_pixel": centres - 0.5,
        "pytorch_half_pixel": centres - 0.5 if new > 1 else starts,
        "tf_half_pixel_for_nn": centres,
        "align_corners": corners,
    }[convention]


def resize_positions(call: relax.Call) -> list[np.ndarray]:
    """Where each row, and each column, of a `resize2d` lies in its NCHW input."""
    convention = call.attrs.coordinate_transformation_mode
    sizes = zip(shape_of(call.args[0])[2:], shape_of(call)[2:], strict=True)
    return [axis_positions(convention, old, new).clip(0, old - 1) for old, new in sizes]


def nearest_indices(call: relax.Call) -> list[np.ndarray]:
    """The rows, and the columns, that a nearest-neighbour `resize2d` copies."""
    corners = call.attrs.coordinate_transformation_mode == "align_corners"
    method = call.attrs.rounding_method or ("round" if corners else "floor")
    slack = {"floor": 1e-5, "ceil": -1e-5}.get(method, 0)  # TVM's, for nearly whole positions
    return [ROUNDINGS[method](at + slack).astype("int64") for at in resize_positions(call)]
