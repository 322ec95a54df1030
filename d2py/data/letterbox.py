"""Fitting a photo into a model's input without distorting it, and the way back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from d2py.data.photos import check_pixels
from d2py.errors import InputError


@dataclass(frozen=True)
class Placement:
    """Where a resized photo lies on the model's input, the canvas. Pairs are (height, width).

    Taught in :doc:`/doc/yolo/preprocessing`.
    """

    photo: tuple[int, int]
    resized: tuple[int, int]
    canvas: tuple[int, int]
    corner: tuple[int, int]
    """The canvas's row and column at which the photo starts; negative where it is cropped."""

    def to_photo(self, boxes: np.ndarray) -> np.ndarray:
        """Boxes (left, top, right, bottom) on the canvas as boxes on the photo, clipped to it."""
        corner, resized, photo = _xyxy(self.corner), _xyxy(self.resized), _xyxy(self.photo)
        return np.clip((boxes - corner) * (photo / resized), 0, photo)

    def points_to_photo(self, points: np.ndarray) -> np.ndarray:
        """Points (x, y) on the canvas as points on the photo, which may lie outside it."""
        return (points - _xyxy(self.corner)[:2]) * self.shrink

    @property
    def shrink(self) -> np.ndarray:
        """How many of the photo's pixels make one of the canvas's, along x and along y."""
        return (_xyxy(self.photo) / _xyxy(self.resized))[:2]


def _xyxy(pair: tuple[int, int]) -> np.ndarray:
    y, x = pair
    return np.array([x, y, x, y], np.float32)


class LetterBox:
    """Resize a photo to fit `size`, a side or (height, width), and pad it evenly with `fill`.

    With `auto`, pad only up to the next size that all `strides` divide. With `scaleup=False`,
    a small photo is padded but not enlarged.

    Taught in :doc:`/doc/yolo/preprocessing`.
    """

    def __init__(
        self,
        size: int | Sequence[int] = 640,
        strides: int | Sequence[int] = (8, 16, 32),
        auto: bool = False,
        scaleup: bool = True,
        fill: int = 114,
    ) -> None:
        sides, steps = np.atleast_1d(size), np.atleast_1d(strides)
        if sides.shape not in ((1,), (2,)) or sides.dtype.kind not in "iu" or sides.min() < 1:
            raise InputError(f"A size is one or two positive whole numbers, not {size}.")
        if steps.size == 0 or steps.min() < 1 or np.any(steps % 1):
            raise InputError(f"Strides are positive whole numbers, not {strides}.")
        if not 0 <= fill <= 255:
            raise InputError(f"fill is a grey level from 0 to 255, not {fill}.")
        self.size = (int(sides[0]), int(sides[-1]))
        self.stride = math.lcm(*(int(step) for step in steps))
        self.auto, self.scaleup, self.fill = auto, scaleup, fill

    def place(self, shape: Sequence[int]) -> Placement:
        """Where a photo of this shape, (height, width, ...), ends up."""
        height, width = shape[:2]
        gain = min(self.size[0] / height, self.size[1] / width, math.inf if self.scaleup else 1)
        rows, columns = max(round(height * gain), 1), max(round(width * gain), 1)
        canvas = self.size
        if self.auto:
            canvas = (rows + -rows % self.stride, columns + -columns % self.stride)
        corner = ((canvas[0] - rows) // 2, (canvas[1] - columns) // 2)
        return Placement((height, width), (rows, columns), canvas, corner)

    def __call__(self, image: np.ndarray) -> np.ndarray:
        """The letterboxed image: a new, contiguous uint8 array with the same channels."""
        check_pixels(image)
        placement = self.place(image.shape)
        (top, left), (rows, columns) = placement.corner, placement.resized
        canvas = np.full(placement.canvas + image.shape[2:], self.fill, np.uint8)
        window = canvas[top : top + rows, left : left + columns]
        cv2.resize(image, (columns, rows), dst=window, interpolation=cv2.INTER_LINEAR)
        return canvas
