"""What was found in a photo; boxes as (left, top, right, bottom), and their overlap."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from d2py.vision.masks import Patch, Patches


class _Masks:
    """A field that is kept as patches, and becomes a full-size array when it is first read."""

    def __get__(self, found: Any, owner: Any = None) -> np.ndarray | None:
        return None if found is None or found._masks is None else found._masks.full

    def __set__(self, found: Any, masks: np.ndarray | Patches | None) -> None:
        vars(found)["_masks"] = Patches.of(masks) if isinstance(masks, np.ndarray) else masks


@dataclass(frozen=True, eq=False)
class Detections:
    """What a model found in one photo: boxes of shape (N, 4), N scores and N classes.

    Where the task has them, and None elsewhere:

    - `masks`, bool of shape (N, photo height, photo width).
    - `keypoints`, of shape (N, K, 3): x, y, and the confidence that the point can be seen.
    - `rotated`, of shape (N, 5): centre, size, and the angle in radians, clockwise. `boxes` are
      then the upright boxes around them.

    A classifier gives all its classes, best first, and sets `whole_photo`. Each box is then the
    part of the photo that it saw. Taught in :doc:`/doc/yolo/detection` and :doc:`/doc/yolo/tasks`.
    """

    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    masks: _Masks = _Masks()
    keypoints: np.ndarray | None = None
    rotated: np.ndarray | None = None
    whole_photo: bool = False

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, which: int | slice | np.ndarray) -> "Detections":
        """A selection, such as `found[found.classes == 0]` or `found[:3]`."""
        rows = np.atleast_1d(np.arange(len(self))[which])
        masks = vars(self)["_masks"]
        return Detections(
            self.boxes[rows],
            self.scores[rows],
            self.classes[rows],
            None if masks is None else masks.select(rows),
            None if self.keypoints is None else self.keypoints[rows],
            None if self.rotated is None else self.rotated[rows],
            self.whole_photo,
        )

    @property
    def patches(self) -> list[Patch]:
        """Each mask within its box, which takes less memory than `masks`. Empty without masks."""
        masks = vars(self)["_masks"]
        return [] if masks is None else masks.each

    def best(self, count: int) -> "Detections":
        """Up to `count` of them, by falling score."""
        return self[np.argsort(-self.scores, kind="stable")[:count]]


def corners_of(boxes: np.ndarray) -> np.ndarray:
    """Boxes of a centre and a size as boxes of corners."""
    centres, sizes = boxes[:, :2], boxes[:, 2:]
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Intersection over union, from 0 (apart) to 1 (equal). Leading axes broadcast.

    Taught in :doc:`/doc/yolo/detection`.
    """
    first, second = np.asarray(first, np.float64), np.asarray(second, np.float64)
    start = np.maximum(first[..., :2], second[..., :2])
    end = np.minimum(first[..., 2:], second[..., 2:])
    shared = _area(start, end)
    union = _area(first[..., :2], first[..., 2:]) + _area(second[..., :2], second[..., 2:]) - shared
    return shared / np.maximum(union, np.finfo(np.float64).tiny)


def _area(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    return np.maximum(end - start, 0).prod(axis=-1)
