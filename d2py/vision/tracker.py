"""Following one object through a video with NanoTrack's backbone and head."""

import cv2
import numpy as np

from d2py.data import Photo, read_photo
from d2py.errors import InputError
from d2py.vision.boxes import box_iou
from d2py.vision.detector import Network

TEMPLATE_SIDE, SEARCH_SIDE, STRIDE = 127, 255, 16
# The values that NanoTrack's authors publish for version 3 of their model.
SHAPE_PENALTY, CENTRE_WEIGHT, SIZE_RATE = 0.138, 0.455, 0.348
SMALLEST_SIDE = 10


class NanoTracker:
    """A tracker of the object in `box` (left, top, right, bottom) on `frame`.

    The three networks are the backbone built for 127x127 pixels, the backbone built for 255x255,
    and the head. Each is a function from its inputs to a sequence of outputs.

    Taught in :doc:`/doc/frontends/tracker`.
    """

    def __init__(
        self, template: Network, search: Network, head: Network, frame: Photo, box: np.ndarray
    ) -> None:
        rgb, box = read_photo(frame), np.asarray(box, np.float64)
        height, width, _ = rgb.shape
        if box.shape != (4,) or not box_iou(box, np.array([0, 0, width, height])) > 0:
            raise InputError(f"{box} is not a box (left, top, right, bottom) on the first frame.")
        self.search, self.head = search, head
        self.centre, self.size = (box[:2] + box[2:]) / 2, box[2:] - box[:2]
        self.border = cv2.mean(rgb)[:3]
        self.template = template(self.crop(rgb, TEMPLATE_SIDE))[0]

    @property
    def zoom(self) -> float:
        """The enlargement at which the object and its surroundings fill the template."""
        return float(TEMPLATE_SIDE / _side_with_context(self.size))

    def crop(self, rgb: np.ndarray, side: int) -> np.ndarray:
        """The square around the object as the backbone takes it: BGR, 0 to 255, (1, 3, H, W)."""
        x, y = (side - 1) / 2 - self.zoom * (self.centre - 0.5)
        warp = np.array([[self.zoom, 0, x], [0, self.zoom, y]])
        square = cv2.warpAffine(rgb, warp, (side, side), borderValue=self.border)
        return np.ascontiguousarray(square.transpose(2, 0, 1)[None, ::-1], np.float32)

    def update(self, frame: Photo) -> tuple[np.ndarray, float]:
        """The object's box in the next frame, and the head's confidence in it, from 0 to 1."""
        rgb, zoom = read_photo(frame), self.zoom
        (features,) = self.search(self.crop(rgb, SEARCH_SIDE))
        (logits,), (reach,) = self.head(self.template, features)
        scores = (1 + np.tanh((logits[1] - logits[0]) / 2)) / 2  # the softmax of two classes

        # Each cell proposes a box by its distances to the left, top, right and bottom edges.
        cells = len(scores)
        steps = (np.arange(cells) - cells // 2) * STRIDE
        shifts = (np.stack(np.meshgrid(steps, steps)) + (reach[2:] - reach[:2]) / 2) / zoom
        sizes = (reach[:2] + reach[2:]) / zoom

        # Objects change little between frames: prefer the same shape, and the same place.
        growth = _side_with_context(sizes) / _side_with_context(self.size)
        stretch = (sizes[0] / sizes[1]) / (self.size[0] / self.size[1])
        change = np.maximum(growth, 1 / growth) * np.maximum(stretch, 1 / stretch)
        trust = scores * np.exp(-(change - 1) * SHAPE_PENALTY)
        centred = np.outer(np.hanning(cells), np.hanning(cells))
        merit = (1 - CENTRE_WEIGHT) * trust + CENTRE_WEIGHT * centred
        row, column = np.unravel_index(merit.argmax(), merit.shape)

        height, width, _ = rgb.shape
        rate = trust[row, column] * SIZE_RATE
        self.centre = np.clip(self.centre + shifts[:, row, column], 0, (width, height))
        size = (1 - rate) * self.size + rate * sizes[:, row, column]
        self.size = np.clip(size, SMALLEST_SIDE, (width, height))
        box = np.concatenate([self.centre - self.size / 2, self.centre + self.size / 2])
        return box, float(scores[row, column])


def _side_with_context(size: np.ndarray) -> np.ndarray:
    """The side of the square that is as large as a box with a margin of its mean side."""
    margin = (size[0] + size[1]) / 2
    return np.sqrt((size[0] + margin) * (size[1] + margin))
