"""Scoring a detector on a data set, by the conventions of Ultralytics' `val`."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

import cv2
import numpy as np

from d2py.data import Dataset, Labels, Placement, read_dataset
from d2py.data.class_names import are_unnamed
from d2py.data.photos import FilePath
from d2py.errors import InputError
from d2py.vision.boxes import Detections, box_iou
from d2py.vision.detector import Detector
from d2py.vision.likeness import keypoint_similarity, mask_iou, paint
from d2py.vision.masks import masks_in_boxes
from d2py.vision.metrics import Matches
from d2py.vision.rotated import rotated_iou
from d2py.vision.scores import Evaluation
from d2py.vision.yolo import select_objects

_USUAL_LIMIT = 300


def evaluate(
    detector: Detector, data: Dataset | FilePath, split: str = "val", progress: bool = False
) -> Evaluation:
    """A detector's mAP, precision and recall on a data set, or a classifier's top-1 and top-5.

    `data` is a `Dataset`, or a path whose `split` is read with `read_dataset`. The detector's
    `confidence` does not apply, since mAP rewards every right detection, however unsure. Its `iou`
    does. `progress` shows a bar on the standard error.

    Taught in :doc:`/doc/yolo/scoring`.
    """
    if not isinstance(detector, Detector):
        raise InputError(
            f"evaluate takes a Detector, not a {type(detector).__name__}. Pass Detector(model), or "
            "Detector.load(path)."
        )
    dataset = data if isinstance(data, Dataset) else read_dataset(data, split)
    task = detector.card.task or "detect"
    if task == "classify":
        return _evaluate_classifier(detector, dataset, progress)

    scorer = _Scorer(**{field.name: getattr(detector, field.name) for field in fields(Detector)})
    dataset = _with_keypoint_shape(dataset, detector.card.keypoint_shape)
    names = detector.names or _numbers(scorer.count_classes(dataset))
    labels = dataset.labels(task, names)
    scorer = replace(
        scorer,
        confidence=0.01 if task == "obb" else 0.001,
        limit=max(_USUAL_LIMIT, detector.limit, *(len(truth.classes) for truth in labels)),
        multi_label=True,
    )
    matches: dict[str, Matches] = defaultdict(Matches)
    for seen, truth in zip(_results(scorer, dataset, progress), labels, strict=True):
        for kind, overlaps in _overlaps(seen, truth, dataset.keypoint_sigmas).items():
            matches[kind].add(seen.found, truth.classes, overlaps)
    if are_unnamed(names) and dataset.class_count:
        names = dataset.names
    scores: dict[str, Any] = {kind: each.score(names) for kind, each in matches.items()}
    return Evaluation(task, len(labels), **scores)


def _evaluate_classifier(detector: Detector, dataset: Dataset, progress: bool) -> Evaluation:
    names = detector.names or _numbers(len(detector(dataset.photos[0])))
    labels = dataset.labels("classify", names)
    first = among_five = 0
    for found, truth in zip(_results(detector, dataset, progress), labels, strict=True):
        first += truth.classes[0] in found.classes[:1]
        among_five += truth.classes[0] in found.classes[:5]
    count = len(labels)
    return Evaluation("classify", count, top1=100 * first / count, top5=100 * among_five / count)


def _results(detector: Detector, dataset: Dataset, progress: bool) -> Iterator[Any]:
    return (found for _, found in detector.stream(dataset.photos, progress))


def _numbers(count: int) -> list[str]:
    return [str(index) for index in range(count)]


def _with_keypoint_shape(dataset: Dataset, shape: Sequence[int] | None) -> Dataset:
    if shape and not dataset.keypoint_shape:
        return replace(dataset, keypoint_shape=tuple(shape))
    if shape and dataset.keypoint_shape and shape[0] != dataset.keypoint_shape[0]:
        raise InputError(
            f"{dataset.source} has {dataset.keypoint_shape[0]} keypoints, but the model finds "
            f"{shape[0]}. Use the data set that the model was trained for."
        )
    return dataset


class _Seen(NamedTuple):
    """Detections in the pixels of the model's input, unclipped, with masks on the model's grid."""

    found: Detections
    placement: Placement
    size: np.ndarray
    """The photo's height and width on the input, before they are rounded to pixels."""
    grid: tuple[int, int] | None
    class_count: int
    """0 if the output does not tell."""


class _Scorer(Detector):
    """A detector that returns `_Seen`, and so never makes a mask of the photo's size."""

    def count_classes(self, dataset: Dataset) -> int:
        seen: Any = self(dataset.photos[0])
        return self.class_count or seen.class_count

    def _detect(self, images: list[np.ndarray], *turn: Any) -> list[Detections]:
        return super()._detect(list(map(self._resized, images)), *turn)

    def _resized(self, image: np.ndarray) -> np.ndarray:
        """Unlike its `predict`, Ultralytics' `val` first fits the longer side, and rounds up."""
        spec = self.spec_for(image.shape)
        if spec.stretch or spec.crop:
            return image
        side = max(spec.height, spec.width)
        gain = side / max(image.shape[:2])
        height, width = (min(math.ceil(length * gain), side) for length in image.shape[:2])
        return cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)

    def _decode(self, outputs: Sequence[np.ndarray], placement: Placement) -> Any:
        card, grid = self.card, None
        found, kept = select_objects(outputs, card, placement, self.selection, self.class_count)
        if card.task == "segment":
            prototypes = np.asarray(outputs[1][0], np.float32)
            grid = prototypes.shape[1], prototypes.shape[2]
            to_grid = Placement(grid, placement.canvas, placement.canvas, (0, 0))
            masks = masks_in_boxes(kept.extras, prototypes, to_grid.to_photo(found.boxes), to_grid)
            found = replace(found, masks=masks)
        elif card.keypoint_shape:
            found = replace(found, keypoints=kept.extras.reshape(-1, *card.keypoint_shape))
        elif card.task == "obb":
            found = replace(found, rotated=np.hstack([kept.boxes, kept.extras]))
        size = np.array(placement.resized)
        if card.spec and not (card.spec.stretch or card.spec.crop):
            size = np.divide(placement.canvas, placement.photo).min() * np.array(placement.photo)
        class_count = kept.classes.shape[1] if kept.classes.ndim == 2 else 0
        return _Seen(found, placement, size, grid, class_count)


def _overlaps(seen: _Seen, truth: Labels, sigmas: Sequence[float] | None) -> dict[str, np.ndarray]:
    """For each thing that is scored, how well each detection (rows) fits each object (columns)."""
    found, placement = seen.found, seen.placement
    size, corner = np.array([seen.size, placement.corner], np.float32)[:, ::-1]

    def on_input(shares: np.ndarray) -> np.ndarray:
        return shares * size + corner

    polygons = [on_input(polygon) for polygon in truth.polygons]
    if found.rotated is not None:
        rectangles = map(cv2.minAreaRect, polygons)
        rotated = [(*centre, *sides, math.radians(angle)) for centre, sides, angle in rectangles]
        return {"boxes": rotated_iou(found.rotated[:, None], np.reshape(rotated, (-1, 5)))}
    boxes = on_input(truth.boxes.reshape(-1, 2)).reshape(-1, 4)
    overlaps = {"boxes": box_iou(found.boxes[:, None], boxes)}
    if seen.grid:
        owners = paint(polygons, placement.canvas, seen.grid)
        overlaps["masks"] = mask_iou(found.patches, owners, len(polygons))
    if found.keypoints is not None and truth.keypoints is not None:
        points = np.dstack([on_input(truth.keypoints[..., :2]), truth.keypoints[..., 2]])
        overlaps["keypoints"] = keypoint_similarity(found.keypoints, points, boxes, sigmas)
    return overlaps
