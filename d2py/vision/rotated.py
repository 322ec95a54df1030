"""Rotated boxes as (centre x, centre y, width, height, angle): corners, overlap and duplicates.

The angle is in radians, and turns the width's axis from x towards y: clockwise on a screen.
"""

import numpy as np

_BLOCK = 128  # boxes that are compared with all better ones at a time
_TINY = 1e-7


def rotated_corners(boxes: np.ndarray) -> np.ndarray:
    """The four corners of each rotated box, in order round it: (N, 5) to (N, 4, 2).

    Taught in :doc:`/doc/yolo/tasks`.
    """
    centre, width, height, angle = np.split(boxes, [2, 3, 4], axis=1)
    along = np.hstack([np.cos(angle), np.sin(angle)]) * width / 2
    across = np.hstack([-np.sin(angle), np.cos(angle)]) * height / 2
    offsets = [along + across, along - across, -along - across, -along + across]
    return centre[:, None] + np.stack(offsets, axis=1)


def rotated_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """ProbIoU, from 0 (apart) to 1 (equal). Leading axes broadcast.

    Each box stands for the Gaussian with its mean and covariance, and the result is one less their
    Hellinger distance (Llerena et al., 2021). Taught in :doc:`/doc/yolo/tasks`.
    """
    first, second = np.asarray(first, np.float64), np.asarray(second, np.float64)
    dx, dy = first[..., 0] - second[..., 0], first[..., 1] - second[..., 1]
    xx, yy, xy = ((a + b) / 2 for a, b in zip(_covariance(first), _covariance(second), strict=True))
    determinant = np.maximum(xx * yy - xy**2, _TINY)
    distance = (yy * dx**2 - 2 * xy * dx * dy + xx * dy**2) / determinant
    # The root of the determinant of a box's own covariance is its area over 12.
    areas = np.abs(first[..., 2] * first[..., 3] * second[..., 2] * second[..., 3])
    shared = np.sqrt(areas / 144 / determinant) * np.exp(-distance / 8)
    return 1 - np.sqrt(np.maximum(1 - shared, 0))


def _covariance(boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    along, across = boxes[..., 2] ** 2 / 12, boxes[..., 3] ** 2 / 12
    cos, sin = np.cos(boxes[..., 4]), np.sin(boxes[..., 4])
    xx, yy = along * cos**2 + across * sin**2, along * sin**2 + across * cos**2
    return xx, yy, (along - across) * cos * sin


def rotated_survivors(boxes: np.ndarray, classes: np.ndarray, iou: float, limit: int) -> np.ndarray:
    """The indices of the first `limit` boxes that overlap no better one of their class.

    The boxes are sorted best first. As in Ultralytics, a dropped box still drops worse ones.
    """
    kept: list[int] = []
    for start in range(0, len(boxes), _BLOCK):
        block = np.arange(start, min(start + _BLOCK, len(boxes)))
        earlier = np.arange(block[-1])
        rivals = (classes[block, None] == classes[earlier]) & (earlier < block[:, None])
        row, better = np.nonzero(rivals)
        duplicates = block[row][rotated_iou(boxes[block[row]], boxes[better]) > iou]
        kept += np.setdiff1d(block, duplicates).tolist()
        if len(kept) >= limit:
            break
    return np.array(kept[:limit], np.intp)
