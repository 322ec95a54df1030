"""The one measure of how well an array agrees with its reference.

It is the signal to noise of the array's worst part. A detector's output joins boxes of hundreds
of pixels with scores under 1, so a figure for the whole would not notice that every score is wrong.
Taught in :doc:`/doc/frontends/wrong-import`.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

SMALLEST_SLICE = 16  # values; fewer say too little about what kind of number they are
# Rounding errors do not shrink with a slice that happens to lie near 0. So its signal counts as
# no less than this share of the whole array's power or, for scores, as no less than this power.
LEAST_SHARE, LEAST_SCORE_POWER = 1e-3, 1e-6
FAINT = 0.1  # scores that all stay below this have found nothing
NEGLIGIBLE = 1e-30  # engines differ in whether they keep numbers this small


@dataclass(frozen=True)
class Difference:
    """How far one layer or output is from the reference."""

    name: str
    snr: float  # signal to noise in decibels: each 20 dB is one more right digit
    max_error: float


def decibels(signal: float, noise: float) -> float:
    """The ratio of two powers, in dB. It is infinite where there is no noise."""
    if not noise:
        return np.inf
    return float(10 * np.log10(signal / noise)) if signal else -np.inf


def difference(name: str, got: np.ndarray, wanted: np.ndarray, coarse: bool = False) -> Difference:
    """How far `got` is from `wanted`, in the part where it is farthest.

    The parts are the whole, each run of neighbouring slices that hold scores, and each slice on
    its own, along every axis. With `coarse`, for a result computed in 8 bits, no slice is judged
    on its own. Indices and truth values are right or wrong: their noise is the share of wrong ones.
    Taught in :doc:`/doc/frontends/wrong-import`.
    """
    if got.shape != wanted.shape:
        return Difference(name, -np.inf, np.inf)
    are_labels = wanted.dtype.name in ("bool", "int32", "int64")
    got, wanted = got.astype("float64"), wanted.astype("float64")
    same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
    if not np.all(same | (np.isfinite(got) & np.isfinite(wanted))):
        return Difference(name, -np.inf, np.inf)
    got, wanted = (np.where(np.isfinite(x), x, 0) for x in (got, wanted))
    max_error = float(np.abs(got - wanted).max(initial=0))
    if max_error < NEGLIGIBLE:
        return Difference(name, np.inf, max_error)
    if are_labels:
        return Difference(name, decibels(same.size, int(np.count_nonzero(~same))), max_error)
    parts = _coarse_parts(got, wanted) if coarse else _fine_parts(got, wanted)
    return Difference(name, min(parts), max_error)


def _fine_parts(got: np.ndarray, wanted: np.ndarray) -> Iterator[float]:
    signal, noise = wanted**2, (got - wanted) ** 2
    yield decibels(signal.mean(), noise.mean())
    for _, others in _axes(wanted):
        signals, noises = signal.mean(others), noise.mean(others)
        floors = np.full(len(signals), LEAST_SHARE * signal.mean())
        for run in _score_runs(wanted, others):
            power = signals[run].mean()
            floors[run] = max(LEAST_SHARE * power, min(LEAST_SCORE_POWER, signal.mean()))
        signals = np.maximum(signals, floors)
        worst = np.argmax(noises / np.maximum(signals, NEGLIGIBLE**2))
        yield decibels(signals[worst], noises[worst])


def _coarse_parts(got: np.ndarray, wanted: np.ndarray) -> Iterator[float]:
    yield _coarse_snr(got, wanted)
    for axis, others in _axes(wanted):
        for run in _score_runs(wanted, others):
            indices = range(run.start, run.stop)
            ours = got.take(indices, axis)
            # A score is never just below 0. These are other numbers, that happen to be small.
            if not -FAINT < ours.min() < 0:
                yield _coarse_snr(ours, wanted.take(indices, axis))


def _coarse_snr(got: np.ndarray, wanted: np.ndarray) -> float:
    """8 bits may well double a faint score, which does no harm. Its logarithm hardly moves."""
    versions = [(got, wanted)]
    if _hold_scores(wanted) and max(np.abs(got).max(), wanted.max()) < FAINT:
        versions.append((np.log(got.clip(NEGLIGIBLE)), np.log(wanted.clip(NEGLIGIBLE))))
    return max(decibels(np.sum(right**2), np.sum((ours - right) ** 2)) for ours, right in versions)


def _axes(array: np.ndarray) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Each axis along which the array can be cut into slices, and the axes of such a slice."""
    for axis, size in enumerate(array.shape):
        if size > 1 and array.size >= size * SMALLEST_SLICE:
            yield axis, tuple(other for other in range(array.ndim) if other != axis)


def _hold_scores(array: np.ndarray, axes: tuple[int, ...] | None = None) -> np.ndarray:
    """Scores lie between 0 and 1 and, unlike what a ReLU leaves, are hardly ever 0."""
    within = (array.min(axes) >= 0) & (array.max(axes) <= 1)
    return within & (np.mean(array > 0, axes) > 0.9)


def _score_runs(array: np.ndarray, others: tuple[int, ...]) -> list[slice]:
    """The stretches of the remaining axis in which every slice holds scores."""
    edges = np.flatnonzero(np.diff(_hold_scores(array, others), prepend=False, append=False))
    return [slice(start, end) for start, end in edges.reshape(-1, 2)]
