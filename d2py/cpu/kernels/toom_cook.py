"""The matrices of Winograd's algorithms along one axis, by Toom and Cook's construction.

A convolution is the transpose of a product of polynomials. That product is fixed by its values at
a few points, and each value takes one multiplication. Taught in :doc:`/doc/kernels/network`.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval

# By the number of products; infinity is always one more point. Points near 1, in reciprocal pairs,
# round half as badly as the usual 0, ±1, ±2. Further points would lose more digits.
POINTS = {
    3: (0, 1),
    4: (0, 1, -1),
    5: (0, 1, -1, 2),
    6: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2),
}


class Algorithm(NamedTuple):
    """`results @ ((pixels @ d) * (weights @ g))` slides the filter `g` over the pixels `d`."""

    pixels: np.ndarray
    weights: np.ndarray
    results: np.ndarray

    @property
    def outputs(self) -> int:
        return len(self.results)

    @property
    def products(self) -> int:
        return len(self.weights)

    @property
    def matrices(self) -> int:
        """How many products have weights of their own. Any later ones share the last of those."""
        return int(np.flatnonzero((self.weights != self.weights[-1]).any(1)).max(initial=-1)) + 2

    @property
    def is_whole(self) -> bool:
        """Whether it only adds and subtracts, once its weights are doubled."""
        sums = np.isin(self.pixels, (-1, 0, 1)).all() and np.isin(self.results, (-1, 0, 1)).all()
        return bool(sums and not (2 * self.weights % 1).any())


@cache
def algorithm(outputs: int, taps: int, stride: int = 1) -> Algorithm | None:
    """F(outputs, taps), or None if it needs too many points to be accurate.

    With a stride, each set of taps that lie one stride apart is a filter of stride 1 over pixels
    that lie as far apart, and the results of those filters add up.
    """
    pixels, weights, results = [], [], []
    for phase in range(min(stride, taps)):
        own_taps = np.eye(taps)[phase::stride]
        own_pixels = np.eye((outputs - 1) * stride + taps)[phase::stride]
        if (part := _without_stride(outputs, len(own_taps))) is None:
            return None
        pixels.append(part.pixels @ own_pixels)
        weights.append(part.weights @ own_taps)
        results.append(part.results)
    return Algorithm(np.vstack(pixels), np.vstack(weights), np.hstack(results))


def _without_stride(outputs: int, taps: int) -> Algorithm | None:
    if taps == 1:
        return Algorithm(np.eye(outputs), np.ones((outputs, 1)), np.eye(outputs))
    if (points := POINTS.get(outputs + taps - 1)) is None:
        return None
    pixels, weights, results = [], [], []
    for point in points:
        zero_at_others = polyfromroots([other for other in points if other != point])
        pixels.append([*zero_at_others, 0])
        weights.append(point ** np.arange(taps) / polyval(point, zero_at_others))
        results.append(point ** np.arange(outputs))
    # At infinity, only a polynomial's highest coefficient counts.
    return Algorithm(
        np.array([*pixels, polyfromroots(points)]).round(12),
        np.array([*weights, np.eye(taps)[-1]]),
        np.array([*results, np.eye(outputs)[-1]]).T,
    )
