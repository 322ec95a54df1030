"""Transposed convolution on the dense kernel. Interleaving its phases is a view of the result."""

import numpy as np

from d2py.cpu.kernels.builder import Kernel
from d2py.cpu.kernels.dense import dense, fill_padding
from d2py.cpu.kernels.formula import Formula
from d2py.lower.transposed import Phases
from d2py.lower.views import View


def convolution(
    k: Kernel, image: View, phases: Phases, zero: np.ndarray, epilogue: Formula
) -> None:
    """`image` has room for the padding around it. `zero` is what stands for 0 in each channel."""
    groups, sy, sx, height, width, depth, channels = phases.weights.shape
    n, rows, columns = epilogue.shape[0], epilogue.shape[2] // sy, epilogue.shape[3] // sx
    fill_padding(k, image, phases.padding, zero)
    image = image.padded(phases.padding)
    per_image, per_channel, down, right = image.strides
    outer_steps = per_image, per_channel * depth, down * phases.shift[0], right * phases.shift[1]
    windows = View(
        image.storage,
        (n, groups, sy, sx, rows, columns, height, width, depth),
        (*outer_steps, down, right, down, right, per_channel),
        image.offset + down * phases.start[0] + right * phases.start[1],
    )
    weights = View.of(phases.weights[:, :, :, None, None])
    epilogue = epilogue.reshape((n, groups, channels, rows, sy, columns, sx))
    dense(
        k,
        windows,
        weights.broadcast((*windows.shape, channels)),
        zero.reshape(groups, *[1] * 6, depth),
        epilogue.permute((0, 1, 4, 6, 3, 5, 2)),
    )
