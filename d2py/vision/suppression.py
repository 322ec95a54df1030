"""Non-maximum suppression, in a time that grows little faster than the number of boxes."""

import cv2
import numpy as np

from d2py.vision.boxes import Detections
from d2py.vision.rotated import rotated_survivors

# Up to these sizes, comparing every pair of boxes costs less than dividing the work.
_FEW_BOXES = 512
_FEW_PAIRS = 8192
_NO_AREA = np.finfo(np.float64).eps


def suppress(found: Detections, iou: float = 0.7, limit: int | None = None) -> Detections:
    """Non-maximum suppression: drop each box that overlaps a kept, better one of its class.

    The result is sorted by score. The work stops once `limit` boxes are kept.

    Taught in :doc:`/doc/yolo/detection`.
    """
    found = found[found.scores > 0].best(len(found))
    limit = len(found) if limit is None else limit
    if found.rotated is not None:
        return found[rotated_survivors(found.rotated, found.classes, iou, limit)]
    return found[survivors(found.boxes, found.classes, iou, limit)]


def survivors(boxes: np.ndarray, classes: np.ndarray, iou: float, limit: int) -> np.ndarray:
    """The indices of the boxes that `suppress` keeps, of boxes that are sorted best first."""
    if not len(boxes):
        return np.zeros(0, np.intp)
    apart = boxes.astype(np.float64)
    # Moved apart, boxes of different classes never overlap, so that one pass serves all classes.
    apart[:, ::2] += classes[:, None] * (float(np.ptp(boxes)) + 1)
    return _survivors(apart, iou, limit)


def _survivors(boxes: np.ndarray, iou: float, limit: int) -> np.ndarray:
    """The indices of the first `limit` boxes that stay, of boxes that are sorted best first."""
    if len(boxes) <= _FEW_BOXES:
        rectangles = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).tolist()
        ranks = list(range(len(boxes), 0, -1))
        return np.array(cv2.dnn.NMSBoxes(rectangles, ranks, 0, iou), np.intp)[:limit]
    half = len(boxes) // 2
    kept = _survivors(boxes[:half], iou, limit)
    if len(kept) == limit:
        return kept
    rest = half + np.flatnonzero(~_duplicates(boxes[half:].T.copy(), boxes[kept].T.copy(), iou))
    return np.concatenate([kept, rest[_survivors(boxes[rest], iou, limit - len(kept))]])


def _duplicates(boxes: np.ndarray, kept: np.ndarray, iou: float) -> np.ndarray:
    """Which boxes overlap a kept one by more than `iou`. Both have one box a column.

    As in a k-d tree, the boxes are halved into ever closer groups, and each group meets only the
    kept boxes that could match one of its own.
    """
    low, high = boxes.min(axis=1), boxes.max(axis=1)
    hull, core = np.concatenate([low[:2], high[2:]]), np.concatenate([high[:2], low[2:]])
    # Each box lies within the hull and covers the core, which bounds its intersection and union.
    areas = _signed_area(kept)
    least_union = areas + _shared(core, core) - _shared(kept, core)
    near = _shared(kept, hull) > max(iou - 1e-6, 0) * least_union
    kept = kept[:, near | (areas + _signed_area(boxes).min() <= _NO_AREA)]

    count = boxes.shape[1]
    if count * kept.shape[1] <= _FEW_PAIRS or count == 1:
        return np.logical_or.reduce(_overlap(boxes[:, None, :], kept[:, :, None], iou))
    duplicate = np.empty(count, bool)
    order = np.argpartition(boxes[np.argmax(high - low)], count // 2)
    for group in (order[: count // 2], order[count // 2 :]):
        duplicate[group] = _duplicates(boxes.take(group, axis=1), kept, iou)
    return duplicate


def _overlap(first: np.ndarray, second: np.ndarray, iou: float) -> np.ndarray:
    """OpenCV's test for a duplicate, with its rounding, so that dividing the work changes nothing.

    To OpenCV, two boxes without an area are equal.
    """
    shared, total = _shared(first, second), _signed_area(first) + _signed_area(second)
    ratio = np.divide(shared, total - shared, out=np.ones_like(total), where=total > _NO_AREA)
    return 1 - (1 - ratio).astype(np.float32) > np.float32(iou)


def _shared(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    width = np.minimum(first[2], second[2]) - np.maximum(first[0], second[0])
    height = np.minimum(first[3], second[3]) - np.maximum(first[1], second[1])
    return np.maximum(width, 0) * np.maximum(height, 0)


def _signed_area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[2] - boxes[0]) * (boxes[3] - boxes[1])
