"""Boxes as (left, top, right, bottom), and their overlap."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Detections:
    """What a detector found in one photo: boxes of shape (N, 4), N scores and N classes.

    Taught in :doc:`/doc/yolo/detection`.
    """

    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, which: int | slice | np.ndarray) -> "Detections":
        """A selection, such as `found[found.classes == 0]` or `found[:3]`."""
        rows = np.atleast_1d(np.arange(len(self))[which])
        return Detections(self.boxes[rows], self.scores[rows], self.classes[rows])

    def best(self, count: int) -> "Detections":
        """Up to `count` of them, by falling score."""
        return self[np.argsort(-self.scores, kind="stable")[:count]]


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
