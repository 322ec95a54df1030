"""How like a labelled object a detection is, from 0 to 1, for masks and for keypoints."""

from collections.abc import Sequence

import cv2
import numpy as np

from d2py.vision.masks import Patch

# How far people disagree about each of COCO's 17 keypoints, as a share of the person's size:
# the nose, then left and right eye, ear, shoulder, elbow, wrist, hip, knee and ankle.
COCO_SIGMAS = np.array([26, *np.repeat([25, 35, 79, 72, 62, 107, 87, 89], 2)]) / 1000
_FILLED_SHARE = 0.53  # of its box, by a typical person


def paint(polygons: Sequence[np.ndarray], canvas: Sequence[int], grid: Sequence[int]) -> np.ndarray:
    """Polygons on the model's input as one map of the size `grid`: 0, or a polygon's index + 1.

    A pixel has one owner, as in Ultralytics' training: the smallest object that covers it.
    """
    masks = []
    for polygon in polygons:
        mask = np.zeros(canvas, np.uint8)
        cv2.fillPoly(mask, [_outline(polygon).astype(np.int32)], (1,))
        masks.append(cv2.resize(mask, (grid[1], grid[0])) > 0)
    owners = np.zeros(grid, np.intp)
    # Equal areas are left in the order of NumPy's default sort, as Ultralytics leaves them.
    for index in np.argsort([-np.count_nonzero(mask) for mask in masks]):
        owners[masks[index]] = index + 1
    return owners


def _outline(polygon: np.ndarray, count: int = 1000) -> np.ndarray:
    """Points all along the edges, which Ultralytics rounds down to pixels before it fills."""
    closed = np.vstack([polygon, polygon[:1]])
    corners = np.arange(len(closed))
    steps = np.union1d(corners, np.linspace(0, len(polygon), max(count - len(closed), 0)))
    return np.column_stack([np.interp(steps, corners, axis) for axis in closed.T])


def mask_iou(masks: Sequence[Patch], owners: np.ndarray, count: int) -> np.ndarray:
    """The IoU of each mask (rows) with each of the `count` objects in `paint`'s map (columns)."""
    counts = np.zeros((len(masks), count + 1))
    for row, mask in zip(counts, masks):
        row[:] = np.bincount(owners[mask.window][mask.pixels], minlength=count + 1)
    shared, areas = counts[:, 1:], np.bincount(owners.ravel(), minlength=count + 1)[1:]
    return shared / np.maximum(counts.sum(axis=1, keepdims=True) + areas - shared, 1)


def keypoint_similarity(
    found: np.ndarray, truth: np.ndarray, boxes: np.ndarray, sigmas: Sequence[float] | None = None
) -> np.ndarray:
    """COCO's object keypoint similarity of each detection (rows) with each object (columns).

    Each marked point counts by a bell curve of its distance, whose width grows with its sigma and
    with the object's box. Other skeletons than COCO's get the sigma 1 / keypoints by default.
    """
    count = truth.shape[1]
    if sigmas is None:
        sigmas = COCO_SIGMAS.tolist() if found.shape[1:] == (17, 3) else [1 / count] * count
    areas = _FILLED_SHARE * np.prod(boxes[:, 2:] - boxes[:, :2], axis=1) + 1e-7
    squares = np.sum((found[:, None, :, :2] - truth[..., :2]) ** 2, axis=-1)
    bells = np.exp(-squares / (2 * areas[:, None] * (2 * np.array(sigmas)) ** 2))
    marked = truth[..., 2]
    return np.sum(bells * marked, axis=-1) / np.maximum(marked.sum(axis=-1), 1)
