"""Instance masks: from coefficients and prototypes to pixels, computed only inside each box."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import cv2
import numpy as np

from d2py.data import Placement


class Patch(NamedTuple):
    """The part of a mask that can be true, and the photo's row and column at which it starts."""

    top: int
    left: int
    pixels: np.ndarray

    @property
    def window(self) -> tuple[slice, slice]:
        """Where it lies in an array of the photo's size."""
        height, width = self.pixels.shape
        return slice(self.top, self.top + height), slice(self.left, self.left + width)


@dataclass(frozen=True, eq=False)
class Patches:
    """The masks on one photo, whose (height, width) is `shape`."""

    shape: tuple[int, ...]
    each: list[Patch]

    @classmethod
    def of(cls, masks: np.ndarray) -> Self:
        """Full-size masks as patches."""
        return cls(masks.shape[1:], [Patch(0, 0, mask) for mask in np.asarray(masks, bool)])

    def select(self, rows: Iterable[int]) -> "Patches":
        """Some of the masks."""
        return Patches(self.shape, [self.each[row] for row in rows])

    @cached_property
    def full(self) -> np.ndarray:
        """All masks at the photo's size."""
        masks = np.zeros((len(self.each), *self.shape), bool)
        for mask, patch in zip(masks, self.each, strict=True):
            mask[patch.window] = patch.pixels
        return masks


def masks_in_boxes(
    coefficients: np.ndarray, prototypes: np.ndarray, boxes: np.ndarray, placement: Placement
) -> Patches:
    """Where each weighted sum of the prototypes is positive, within its box on the photo."""
    # Pairs are (x, y). The prototypes' grid is refined until the photo covers whole cells of it,
    # so that the padding can be cut off and does not bleed into the photo.
    grid, photo = np.array(prototypes.shape[:0:-1]), np.array(placement.photo[::-1])
    ends = np.cumsum([placement.corner[::-1], placement.resized[::-1]], axis=0)
    ends = ends * grid / placement.canvas[::-1]
    fineness = next((factor for factor in (1, 2) if not np.any(ends * factor % 1)), 4)
    near, far = ends * fineness
    lowest, highest = np.maximum(near, 0), np.minimum(far, grid * fineness) - 1
    step = (far - near) / photo
    origin = near + step / 2 - 0.5  # the centre of pixel p lies at origin + p * step

    def patch(weights: np.ndarray, box: np.ndarray) -> Patch:
        start, end = np.ceil(box).astype(int).reshape(2, 2)
        (left, top), size = start.tolist(), (end - start).tolist()
        if min(size) <= 0:
            return Patch(top, left, np.zeros((0, 0), bool))
        first, last = origin + start * step, origin + (end - 1) * step
        low, high = np.clip([np.floor(first), np.ceil(last)], lowest, highest).astype(int)
        logits = _refined_sum(weights, prototypes, fineness, low, high + 1)
        to_grid = np.column_stack([np.diag(step), first - low])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        logits = cv2.warpAffine(logits, to_grid, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
        return Patch(top, left, logits > 0)

    return Patches(placement.photo, list(map(patch, coefficients, boxes)))


def _refined_sum(
    weights: np.ndarray, prototypes: np.ndarray, fineness: int, start: np.ndarray, end: np.ndarray
) -> np.ndarray:
    """The weighted sum on a grid that is `fineness` times finer, from cell `start` to `end`."""
    low, high = np.maximum(start // fineness - 1, 0), end // fineness + 2
    # Unlike a matrix product, einsum starts no threads that would compete with the model's.
    coarse = np.einsum("c,chw->hw", weights, prototypes[:, low[1] : high[1], low[0] : high[0]])
    (left, top), (right, bottom) = start - low * fineness, end - low * fineness
    return cv2.resize(coarse, None, fx=fineness, fy=fineness)[top:bottom, left:right]
