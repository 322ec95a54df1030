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


def mask_in_box(
    coefficients: np.ndarray, prototypes: np.ndarray, box: np.ndarray, placement: Placement
) -> Patch:
    """Where the weighted sum of the prototypes is positive, within a box on the photo."""
    start, end = np.ceil(box).astype(int).reshape(2, 2)  # pairs are (x, y)
    (left, top), (width, height) = start.tolist(), (end - start).tolist()
    if width <= 0 or height <= 0:
        return Patch(top, left, np.zeros((0, 0), bool))
    # The centre of the photo's pixel p lies at p * step + origin on the prototypes' grid.
    grid = np.array(prototypes.shape[:0:-1])
    cells = grid / placement.canvas[::-1]
    step = cells / placement.shrink
    origin = cells * placement.corner[::-1] + step / 2 - 0.5
    first, last = start * step + origin, (end - 1) * step + origin
    low = np.clip(np.floor(first), 0, grid - 1).astype(int)
    high = np.clip(np.ceil(last), low, grid - 1).astype(int) + 1
    # Unlike a matrix product, einsum starts no threads that would compete with the model's.
    logits = np.einsum("c,chw->hw", coefficients, prototypes[:, low[1] : high[1], low[0] : high[0]])
    resampled = cv2.warpAffine(
        logits,
        np.column_stack([np.diag(step), first - low]),
        (width, height),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    return Patch(top, left, resampled > 0)
