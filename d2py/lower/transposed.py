"""Transposed convolutions as plain ones.

With stride s, the outputs fall into s x s interleaved grids, the phases. Each phase is a plain
convolution with every s-th tap of the weights.
"""

import math
from dataclasses import dataclass

import numpy as np
from tvm import relax
from tvm.relax import op

from d2py.graph.ir import array_of, const, dtype_of, is_constant, shape_of
from d2py.graph.patterns import is_transposed
from d2py.graph.rewrite import Rewriter
from d2py.graph.windows import window_of
from d2py.lower.views import Halo

LEAST_CHANNELS = 16  # in a group; fewer fill a vector only if all the phases share it


@dataclass(frozen=True)
class Phases:
    """How a kernel writes each phase straight to its pixels of the result.

    Attributes:
        weights: As (groups, s, s, taps down, taps across, inputs, outputs).
        padding: What the windows need around the input.
        start: Where the first phase's first window lies in the padded input.
        shift: How much further down, and further right, each next phase's windows lie.
    """

    weights: np.ndarray
    padding: Halo
    start: tuple[int, ...]
    shift: tuple[int, ...]


def is_in_place(call: relax.Expr) -> bool:
    """Whether `call` is a transposed convolution with phases of one size, evenly shifted."""
    if not is_transposed(call) or not is_constant(call.args[1]):
        return False
    window = window_of(call)
    axes = zip(shape_of(call)[2:], window.strides, window.before, strict=True)
    is_even = all(size % s == 0 and (s == 2 or crop % s == 0) for size, s, crop in axes)
    return is_even and shape_of(call.args[1])[1] >= LEAST_CHANNELS


def phases_of(call: relax.Call) -> Phases:
    """The phases of a call that `is_in_place`."""
    window, weights = window_of(call), _by_phase(call)
    skipped, shift = np.divmod(window.before, window.strides)  # cropping starts at a later phase
    first = skipped + 1 - weights.shape[3:5]
    end = np.array(shape_of(call)[2:]) // window.strides + skipped + shift
    padding = np.concatenate([-first, end - window.extent]).clip(min=0)
    numbers = (tuple(x.tolist()) for x in (padding, first.clip(min=0), shift))
    return Phases(np.roll(weights, tuple(-shift), (1, 2)), *numbers)


def shuffle_phases(call: relax.Call, _: Rewriter) -> relax.Expr | None:
    """For the others, one convolution computes all phases as channels, and a copy sorts them."""
    if not is_transposed(call) or not is_constant(call.args[1]) or is_in_place(call):
        return None
    window, w, groups = window_of(call), _by_phase(call), call.attrs.groups
    (n, channels, *extent), size, crop = shape_of(call), window.extent, window.before
    (sy, sx), taps = window.strides, w.shape[3:5]
    w = w.transpose(0, 1, 2, 6, 5, 3, 4).reshape(channels * sy * sx, -1, *taps)
    grid = [max(math.ceil((crop[i] + extent[i]) / s), size[i]) for i, s in enumerate((sy, sx))]
    padding = [taps[0] - 1, taps[1] - 1, grid[0] - size[0], grid[1] - size[1]]
    y = op.nn.conv2d(call.args[0], const(w), 1, padding, groups=groups, out_dtype=dtype_of(call))
    y = op.permute_dims(
        op.reshape(y, [n, groups, sy, sx, channels // groups, *grid]), [0, 5, 2, 6, 3, 1, 4]
    )
    y = op.permute_dims(op.reshape(y, [n, grid[0] * sy, grid[1] * sx, channels]), [0, 3, 1, 2])
    return op.strided_slice(y, [2, 3], crop, [crop[0] + extent[0], crop[1] + extent[1]])


def _by_phase(call: relax.Call) -> np.ndarray:
    """The weights of each phase of the uncropped result, with the axes that `Phases` lists."""
    w, (sy, sx) = array_of(call.args[1]), window_of(call).strides
    w = np.pad(w, [(0, 0), (0, 0), (0, -w.shape[2] % sy), (0, -w.shape[3] % sx)])
    _, outputs, height, width = w.shape
    w = w.reshape(call.attrs.groups, -1, outputs, height // sy, sy, width // sx, sx)
    return w[:, :, :, ::-1, :, ::-1].transpose(0, 4, 6, 3, 5, 1, 2)
