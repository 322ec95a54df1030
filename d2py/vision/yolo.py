"""Decoding the outputs of the YOLO family: boxes, masks, keypoints, rotated boxes and classes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from d2py.data import Card, Placement
from d2py.errors import InputError
from d2py.vision.boxes import Detections, corners_of
from d2py.vision.layouts import Proposals, read_proposals
from d2py.vision.masks import masks_in_boxes
from d2py.vision.rotated import rotated_corners, rotated_survivors
from d2py.vision.stated import read_probabilities, read_stated
from d2py.vision.suppression import survivors

_MOST_CANDIDATES = 30_000  # as in Ultralytics, whose results we match


class Selection(NamedTuple):
    """Which proposals to keep: the options of `decode`."""

    confidence: float
    iou: float
    limit: int
    multi_label: bool

    def check(self) -> None:
        """Refuses values that make no sense."""
        confidence, iou, limit, _ = self
        if not (0 <= confidence <= 1 and 0 <= iou <= 1 and limit > 0):
            raise InputError(
                f"Need 0 <= {confidence=} <= 1, 0 <= {iou=} <= 1 and {limit=} above 0."
            )


def decode(
    output: np.ndarray,
    confidence: float = 0.25,
    iou: float = 0.7,
    limit: int = 300,
    layout: str | None = None,
    class_count: int | None = None,
    multi_label: bool = False,
) -> Detections:
    """A detector's output for one photo as detections, best first, in the input's pixels.

    Boxes that score above `confidence` are kept, less duplicates that overlap by more than `iou`,
    up to `limit`. With `multi_label`, a box counts once for each class that passes, and not only
    for its best. `class_count` is needed only when mask or pose values follow the scores.
    An output that does not fit `layout`, or whose layout is in doubt, is an error.

    Taught in :doc:`/doc/yolo/detection`.
    """
    selection = Selection(confidence, iou, limit, multi_label)
    selection.check()
    return _select(read_proposals(output, layout, class_count), selection)[0]


def decode_outputs(
    outputs: Sequence[np.ndarray],
    card: Card,
    placement: Placement,
    selection: Selection,
    class_count: int | None = None,
) -> Detections:
    """All of a model's outputs for one photo as what was found, in that photo's pixels."""
    if isinstance(outputs, Mapping) or len(outputs) == 0:
        raise InputError("A Detector's model returns a sequence of arrays, with the boxes first.")
    if card.task == "classify":
        return _classes(read_probabilities(outputs[0], card), placement)
    found, kept = select_objects(outputs, card, placement, selection, class_count)
    found = replace(found, boxes=placement.to_photo(found.boxes))
    extras = kept.extras
    if card.task == "segment":
        prototypes = np.asarray(outputs[1][0], np.float32)
        found = replace(found, masks=masks_in_boxes(extras, prototypes, found.boxes, placement))
        # Ultralytics' predict drops a box with an empty mask, and its val counts it as a mistake.
        filled = [patch.pixels.any() or selection.multi_label for patch in found.patches]
        return found[np.array(filled, bool)]
    if card.keypoint_shape:
        return _with_keypoints(found, extras.reshape(-1, *card.keypoint_shape), placement)
    if card.task == "obb":
        return _with_angles(found, kept.boxes, extras, placement)
    return found


def select_objects(
    outputs: Sequence[np.ndarray],
    card: Card,
    placement: Placement,
    selection: Selection,
    class_count: int | None,
) -> tuple[Detections, Proposals]:
    """The boxes that stay, in the input's pixels, and the proposals that they came from."""
    if card.task is None or (card.task == "detect" and card.layout is None):
        proposals = _unstated(outputs, card, placement, class_count)
    else:
        proposals = read_stated(outputs, card, placement.canvas)
    found, rows = _select(proposals, selection, rotated=card.task == "obb")
    boxes, scores, classes, layout, extras = proposals
    return found, Proposals(boxes[rows], scores[rows], classes[rows], layout, extras[rows])


def _unstated(
    outputs: Sequence[np.ndarray], card: Card, placement: Placement, class_count: int | None
) -> Proposals:
    """The first output. Maps may follow it, such as masks, but no other part of the detections."""
    shapes = [np.shape(output) for output in outputs if hasattr(output, "shape")]
    # Tables that share a side with the first hold more boxes, or more values for the same boxes.
    if any(len(shape) == 3 and set(shape[1:]) & set(shapes[0][-2:]) for shape in shapes[1:]):
        raise InputError(
            f"The model seems to spread its detections over several outputs, of shapes {shapes}. "
            "Give Detector a function that joins them into one, or returns only the right one."
        )
    if card.layout in ("detr", "detr-scores"):
        return read_stated(outputs, card, placement.canvas)
    if card.names and not class_count and len(shapes) == 1 and len(shapes[0]) == 3:
        card.layouts(shapes)  # too few names would hide the other classes
    return read_proposals(outputs[0], card.layout, class_count or len(card.names) or None)


def _select(
    proposals: Proposals, selection: Selection, rotated: bool = False
) -> tuple[Detections, np.ndarray]:
    """The boxes that stay, and the proposal that each came from."""
    confidence, iou, limit, multi_label = selection
    # Few boxes pass, so find those before looking for their classes.
    rows = np.flatnonzero(proposals.scores > confidence)
    if proposals.layout == "nms-free":
        rows = rows[np.argsort(-proposals.scores[rows], kind="stable")[:limit]]
        found = Detections(proposals.boxes[rows], proposals.scores[rows], proposals.classes[rows])
        return found, rows

    by_class = proposals.classes[rows]
    if proposals.layout == "objectness":
        by_class = by_class * proposals.scores[rows, None]
    if multi_label:
        which, classes = np.nonzero(by_class > confidence)
    else:
        which = np.flatnonzero(by_class.max(axis=1) > confidence)
        classes = by_class[which].argmax(axis=1)
    scores = by_class[which, classes]
    order = np.argsort(-scores, kind="stable")[:_MOST_CANDIDATES]
    rows, scores, classes = rows[which[order]], scores[order], classes[order]
    boxes = corners_of(proposals.boxes[rows])
    if rotated:
        turned = np.hstack([proposals.boxes[rows], proposals.extras[rows]])
        kept = rotated_survivors(turned, classes, iou, limit)
    else:
        kept = survivors(boxes, classes, iou, limit)
    return Detections(boxes[kept], scores[kept], classes[kept]), rows[kept]


def _with_keypoints(found: Detections, points: np.ndarray, placement: Placement) -> Detections:
    keypoints = np.ones((*points.shape[:2], 3), np.float32)  # a model may give no confidence
    keypoints[..., :2] = placement.points_to_photo(points[..., :2]).clip(0, placement.photo[::-1])
    keypoints[..., 2 : points.shape[2]] = points[..., 2:]
    return replace(found, keypoints=keypoints)


def _with_angles(
    found: Detections, boxes: np.ndarray, angles: np.ndarray, placement: Placement
) -> Detections:
    centres, sizes = placement.points_to_photo(boxes[:, :2]), boxes[:, 2:] * placement.shrink
    rotated = np.hstack([centres, sizes, angles])
    corners = rotated_corners(rotated).clip(0, np.array(placement.photo[::-1], np.float32))
    upright = np.hstack([corners.min(axis=1), corners.max(axis=1)])
    return replace(found, boxes=upright, rotated=rotated)


def _classes(probabilities: np.ndarray, placement: Placement) -> Detections:
    height, width = placement.canvas
    seen = placement.to_photo(np.array([0, 0, width, height], np.float32))
    classes = np.argsort(-probabilities, kind="stable")
    boxes = np.tile(seen, (len(classes), 1))
    return Detections(boxes, probabilities[classes], classes, whole_photo=True)
