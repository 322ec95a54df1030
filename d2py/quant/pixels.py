"""Telling from the samples alone whether an input is an image, and what black and white are."""

from typing import NamedTuple

import numpy as np

FEWEST_LEVELS = 8  # with fewer, an input is a map of labels or nothing at all
SMALLEST_SIDE = 16
MEAN_PIXEL = 118  # about what the usual normalizations subtract
# Black and white under the usual normalizations, narrowest first.
USUAL_RANGES = ((0, 1), (-0.5, 0.5), (-1, 1), (-2.12, 2.64), (0, 255), (-124, 152))


class PixelFormat(NamedTuple):
    """How an input holds images: `black + step * pixel`, with the channels on `axis`."""

    axis: int
    black: np.ndarray
    step: np.ndarray

    def size(self, like: np.ndarray) -> tuple[int, int, int]:
        """The number of images in such an input, and their height and width."""
        *batch, height, width, _ = np.moveaxis(like, self.axis, -1).shape
        return int(np.prod(batch)), height, width

    def decode(self, inputs: np.ndarray, every: int = 1) -> np.ndarray:
        """The pixels of such inputs, or every n-th, from 0 to 255, as channels x positions."""
        planes = np.moveaxis(inputs, self.axis, 0).reshape(len(self.step), -1)[:, ::every]
        return (planes - self.black[:, None]) / self.step[:, None]

    def encode(self, images: np.ndarray, like: np.ndarray) -> np.ndarray:
        """RGB images, as count x height x width x 3, in the shape and type of `like`."""
        values = self.black + self.step * images[..., : like.shape[self.axis]]
        values = values.reshape(np.moveaxis(like, self.axis, -1).shape)
        return np.moveaxis(values, -1, self.axis).astype(like.dtype, order="C")


def pixel_format(arrays: list[np.ndarray]) -> PixelFormat | None:
    """The format of an input with these samples, or None if they do not look like photos.

    Taught in :doc:`/doc/quantization/calibration`.
    """
    shape, dtype = arrays[0].shape, arrays[0].dtype
    if len(shape) not in (3, 4) or not (dtype.kind == "f" or dtype == "uint8"):
        return None
    axis = -3 if shape[-3] in (1, 3) and shape[-1] > 3 else -1
    planes = np.moveaxis(np.array(arrays, "float32"), axis, 0)
    if len(planes) not in (1, 3) or min(planes.shape[-2:]) < SMALLEST_SIDE:
        return None
    if not np.isfinite(planes).all() or not all(map(_is_smooth, planes)):
        return None
    levels = [np.unique(plane).astype("float64") for plane in planes]
    if max(map(len, levels)) < FEWEST_LEVELS:
        return None
    steps = np.array([_step(values) for values in levels])
    if dtype == "uint8":
        return PixelFormat(axis, np.zeros(len(planes)), np.ones(len(planes)))
    # Spectrograms and depth maps are smooth too, but have neither 256 levels nor three colours.
    if not steps.all() and not _has_colours(planes):
        return None
    low, high = np.array([(values[0], values[-1]) for values in levels]).T
    if steps.all() and (black := _black(low, high, steps)) is not None:
        return PixelFormat(axis, black, steps)
    for start, end in USUAL_RANGES:
        span = end - start
        fits = start - span / 20 <= low.min() and high.max() <= end + span / 20
        if fits and high.max() - low.min() > span / 32:
            return PixelFormat(axis, np.full(len(planes), start), np.full(len(planes), span / 255))
    return None


def _is_smooth(plane: np.ndarray) -> bool:
    """Whether neighbours, both down and across, have a correlation above a half."""
    return all(np.mean(np.diff(plane, axis=axis) ** 2) < plane.var() for axis in (-2, -1))


def _has_colours(planes: np.ndarray) -> bool:
    """Whether there are three channels that rise and fall together, as red, green and blue do."""
    return len(planes) == 3 and np.corrcoef(planes.reshape(3, -1)[:, ::7]).min() > 0.3


def _step(levels: np.ndarray) -> float:
    """The spacing of sorted values that are some of 256 evenly spaced ones, and otherwise 0."""
    if not 1 < len(levels) <= 256:
        return 0.0
    span = levels[-1] - levels[0]
    count = round(span / np.diff(levels).min())
    places = (levels - levels[0]) / span * count
    return span / count if count <= 255 and np.abs(places - places.round()).max() < 0.05 else 0.0


def _black(low: np.ndarray, high: np.ndarray, steps: np.ndarray) -> np.ndarray | None:
    """Each channel's black, if these are the steps of whole pixels under some normalization."""
    is_plain = np.allclose(steps, 1, rtol=0.01) or np.allclose(steps, 1 / 255, rtol=0.01)
    if is_plain and low.min() >= 0 and np.all(high < 255.5 * steps):
        return np.zeros(len(steps))
    black = np.clip(-MEAN_PIXEL * steps, high - 255 * steps, low)
    # Photos that were dimmed after they became floats have finer steps, and 0 in an odd place.
    is_centred = np.all((-black / steps > 20) & (-black / steps < 160))
    return black if is_centred and 255 * steps.min() > 1.9 else None
