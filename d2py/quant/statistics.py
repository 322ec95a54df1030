"""What calibration remembers of the values that it sees."""

import math

import numpy as np

from d2py.quant import masks

KEPT_VALUES = 2**17  # of each tensor, drawn at random, and no fewer than KEPT_ROWS of each channel
KEPT_ROWS = 1024


class Statistics:
    """What calibration remembers of one tensor. It does not grow with the number of samples.

    Attributes:
        low, high: Each channel's extremes, in row 0. Row 1 has them again with the most extreme
            sample left out, which shows how far a new sample may overshoot.
        rows: The channels' values at positions drawn evenly from all samples.
        doubt: From 0 to 1, how far real inputs may exceed the generated images that were seen.
    """

    def __init__(self, channels: int, is_copy: bool = False) -> None:
        """A copy of other tensors takes their grids, so its extremes are not looked for."""
        self.is_copy = is_copy
        self.low = np.full((2, channels), np.inf)
        self.high = np.full((2, channels), -np.inf)
        self.rows = np.empty((max(KEPT_ROWS, KEPT_VALUES // channels), channels), "float32")
        self.samples = self.positions = 0
        self.doubt = 0.0
        self._random = np.random.default_rng(0)

    def add(self, values: np.ndarray) -> None:
        """Takes in one sample's tensor, as positions x channels."""
        self.samples += 1
        self.positions += len(values)
        # Reservoir sampling: the n-th sample replaces each row with a chance of 1 / n.
        replaced = np.flatnonzero(self._random.random(len(self.rows)) * self.samples < 1)
        self.rows[replaced] = values[self._random.integers(len(values), size=len(replaced))]
        if self.is_copy:
            return
        # NumPy reduces long rows far faster than short ones.
        wide = values.reshape(-1, math.gcd(len(values), 64) * values.shape[1])
        low, high = (part.reshape(-1, values.shape[1]) for part in (wide.min(0), wide.max(0)))
        low, high = low.min(0), high.max(0)
        self.low[1] = np.minimum(self.low[1], np.maximum(self.low[0], low))
        self.high[1] = np.maximum(self.high[1], np.minimum(self.high[0], high))
        self.low[0], self.high[0] = np.minimum(self.low[0], low), np.maximum(self.high[0], high)

    @property
    def masked(self) -> bool:
        """Whether some values were a mask's minus infinity, or a stand-in for it."""
        return masks.holds_mask(self.low[0].min(), self.high[0].max())


class Variation:
    """The running mean and variance of each value of an input, by Welford's method."""

    def __init__(self) -> None:
        self.count, self.mean, self.squares = 0, np.zeros(1), 0.0

    def add(self, array: np.ndarray) -> None:
        step = array.size // KEPT_VALUES | 1  # odd, so as not to keep to a few columns
        values = array.ravel()[::step].astype("float64")
        change = masks.unmasked(values, values)[0] - self.mean
        self.count += 1
        self.mean = self.mean + change / self.count
        self.squares += float(np.mean(change**2)) * (1 - 1 / self.count)

    @property
    def deviation(self) -> float:
        return math.sqrt(self.squares / max(self.count - 1, 1))
