"""Which elements a slice, a split or a nearest-neighbour resize reads, as NumPy indices."""

import numpy as np
from tvm import relax

from d2py.graph.ir import ints, shape_of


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


def nearest_indices(call: relax.Call) -> list[np.ndarray]:
    """The rows, and the columns, that a nearest-neighbour `resize2d` of an NCHW tensor copies."""
    mode, rounding = call.attrs.coordinate_transformation_mode, call.attrs.rounding_method
    picks = []
    for old, new in zip(shape_of(call.args[0])[2:], shape_of(call)[2:], strict=True):
        # In float32, and step for step as TVM does it, so that ties fall on the same side.
        x, scale = np.arange(new, dtype="float32"), np.float32(old) / np.float32(new)
        position = {
            "asymmetric": x * scale,
            "half_pixel": (x + 0.5) * scale - 0.5,
            "pytorch_half_pixel": ((x + 0.5) * scale - 0.5) * (new > 1),
            "tf_half_pixel_for_nn": (x + 0.5) * scale,
            "align_corners": x * (np.float32(old - 1) / np.float32(max(new - 1, 1))),
        }[mode]
        index = {
            "floor": np.floor(position + 1e-5),
            "ceil": np.ceil(position - 1e-5),
            "round": np.round(position),
            "round_prefer_floor": np.ceil(position - 0.5),
            "round_prefer_ceil": np.floor(position + 0.5),
        }[rounding or ("round" if mode == "align_corners" else "floor")]
        picks.append(index.astype("int64").clip(0, old - 1))
    return picks
