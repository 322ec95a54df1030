"""Rounding a layer's weights, and working out the error that this leaves."""

from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from tvm import relax

from d2py.graph.ir import array_of, op_name, shape_of
from d2py.graph.pairs import Grid
from d2py.graph.patterns import is_transposed
from d2py.graph.scales import scaled_weights
from d2py.graph.windows import window_of
from d2py.quant.options import Options
from d2py.quant.statistics import Statistics

PATCHES = 128  # of an input, on which the error of rounded weights is measured


class Weights:
    """The int8 weights of a convolution or dense layer whose input lies on `grid`.

    An integer dot product needs one scale for all of its input channels. So the layer reads its
    input with the largest, and each channel's share of that is folded into the weights.
    """

    def __init__(
        self, layer: relax.Call, grid: Grid, options: Options, seven_bit: bool = False
    ) -> None:
        self.layer, self.grid = layer, grid
        self.is_dense = op_name(layer) == "matmul"
        self.is_transposed = is_transposed(layer)
        self.axis = 1 if self.is_dense or self.is_transposed else 0  # of the output channels
        self.groups = 1 if self.is_dense else int(layer.attrs.groups)
        channels = shape_of(layer.args[0])[-1 if self.is_dense else 1]
        self.shares = np.resize(grid.scale / grid.scale.max(), channels)
        self.folded = array_of(scaled_weights(layer, self.shares, "input"))
        others = tuple(a for a in range(self.folded.ndim) if a != self.axis)
        narrowing = options.policy.narrowing if seven_bit else None
        sizes = narrowing.weight_sizes(self.folded) if narrowing else np.abs(self.folded)
        peak = sizes.max(others if options.per_channel else None, keepdims=True)
        self.scale = np.where(peak > 1e-20, peak, peak.max() + 1e-20) / 127
        if options.weight_scale == "power2":
            self.scale = np.exp2(np.ceil(np.log2(self.scale)))
        steps = self.folded / self.scale
        # A transposed convolution's taps go to different pixels, where no errors cancel.
        self.integers = np.rint(steps).astype("int8") if self.is_transposed else _round(steps)

    def bias_correction(self, seen: Statistics | None) -> np.ndarray:
        """What to add to the bias: the input grid's offset, which the layer does not see, and
        what rounding loses on average, where that stands out from the noise of the samples."""
        coverage = self._coverage()
        rounded = self.integers * self.scale * coverage
        correction = self._apply(rounded, self.grid.offset[None])[0]
        if seen is None:
            return correction
        exact = self._apply(self.folded * coverage, seen.rows)
        lost = exact - self._apply(rounded, self.grid.snap(seen.rows))
        helps = lost.mean(0) ** 2 * min(seen.positions, len(lost)) > lost.var(0)
        return correction + np.where(helps, lost.mean(0), 0)

    def noise(self, seen: Statistics) -> float:
        """The variance that rounding the weights adds to the output, against the output's own."""
        variance = seen.rows.var(0, keepdims=True) / self.shares
        signal = self._apply(self.folded**2, variance).sum()
        error = self._apply((self.integers * self.scale - self.folded) ** 2, variance).sum()
        return float(error / signal) if signal else 0.0

    def error_variance(self, image: np.ndarray) -> np.ndarray:
        """The variance that rounding the weights adds to each output channel of a plain
        convolution, measured on an input of shape (batch, height, width, channels)."""
        height, width = self.folded.shape[2:]
        padding = [(0, 0), (height // 2,) * 2, (width // 2,) * 2, (0, 0)]
        windows = sliding_window_view(np.pad(image, padding), (height, width), (1, 2))
        places = np.random.default_rng(0).integers(windows.shape[:3], size=(PATCHES, 3))
        errors = (self.integers * self.scale - self.folded) / self.shares[:, None, None]
        return np.tensordot(windows[tuple(places.T)], errors, ([1, 2, 3], [1, 2, 3])).var(0)

    def _apply(self, weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The layer's outputs, were each row of `rows` the input at every tap."""
        matrix = weights if self.is_dense else weights.sum((2, 3))
        matrix = matrix.reshape(self.groups, -1, matrix.shape[1])
        matrix = matrix if self.axis == 1 else matrix.transpose(0, 2, 1)
        inputs = (rows / self.shares).reshape(len(rows), self.groups, -1).transpose(1, 0, 2)
        return (inputs @ matrix).transpose(1, 0, 2).reshape(len(rows), -1)

    def _coverage(self) -> np.ndarray:
        """For each tap of the kernel, the share of the outputs to which it adds an input."""
        if self.is_dense:
            return np.ones(1, "float32")
        window, counts = window_of(self.layer), shape_of(self.layer)[2:]
        if self.is_transposed:  # the same window, sliding over the result
            back, steps = replace(window, extent=counts), enumerate(window.extent)
            shares = [back.counted(axis, count).sum(0) / counts[axis] for axis, count in steps]
        else:
            shares = [window.counted(axis, count).mean(0) for axis, count in enumerate(counts)]
        return np.outer(*shares).astype("float32")


def _round(weights: np.ndarray) -> np.ndarray:
    """Rounds so that the errors of each spatial kernel nearly cancel.

    Neighbouring pixels are alike, so a kernel's error is mostly that of its sum. The weights that
    lie nearest to a tie go the other way, until the sum is right.
    """
    taps = weights.reshape(*weights.shape[:2], -1)
    rounded = np.rint(taps)
    lost = taps - rounded
    missing = np.rint(lost.sum(-1, keepdims=True))
    rank = np.argsort(np.argsort(-lost * np.sign(missing), stable=True), stable=True)
    rounded += np.where(rank < np.abs(missing), np.sign(missing), 0)
    return rounded.clip(-127, 127).reshape(weights.shape).astype("int8")
