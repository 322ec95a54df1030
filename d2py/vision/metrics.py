"""Average precision: matching detections to labelled objects, and the area under their curve."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from d2py.data import BoxedPhoto
from d2py.errors import InputError
from d2py.vision.boxes import Detections, box_iou
from d2py.vision.scores import ClassScore, Score

THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_CONFIDENCES = np.linspace(0, 1, 1000)


def match(overlaps: np.ndarray) -> np.ndarray:
    """Which detections are right at each threshold, from their overlaps with the objects.

    `overlaps` has a row for each detection, the surest first. In that order, each detection takes
    the free object that it overlaps most, so a second detection of an object is wrong.
    """
    right = np.zeros((len(overlaps), len(THRESHOLDS)), bool)
    for column, threshold in enumerate(THRESHOLDS):
        free = overlaps.copy()
        for row in np.flatnonzero(overlaps.max(axis=1, initial=0) >= threshold):
            nearest = free[row].argmax()
            if free[row, nearest] >= threshold:
                right[row, column] = True
                free[:, nearest] = 0
    return right


class Curve(NamedTuple):
    """One class's detections by falling score, and at each the precision and recall so far.

    `precision` and `recall` have a column for each threshold.
    """

    scores: np.ndarray
    precision: np.ndarray
    recall: np.ndarray

    def average_precision(self, coco: bool = False) -> np.ndarray:
        """The area under the curve at each threshold, from its height at 101 recalls.

        COCO takes the mean of the heights. Ultralytics joins them with trapezoids, and at a step
        reads the lower side, so that a perfect detector gets 0.995.
        """
        areas = []
        for precision, recall in zip(self.precision.T, self.recall.T):
            # The height at a recall is the best precision at that recall or beyond.
            best = np.maximum.accumulate(np.append(precision, 0)[::-1])[::-1]
            heights = best[np.searchsorted(recall, _RECALLS, "left" if coco else "right")]
            areas.append(heights.mean() if coco else np.trapezoid(heights, _RECALLS))
        return np.array(areas)

    def by_confidence(self) -> np.ndarray:
        """Precision and recall, at the first threshold, for each of 1,000 confidences."""
        if len(self.scores) == 0:
            return np.zeros((2, len(_CONFIDENCES)))
        rising = self.scores[::-1]
        precision = np.interp(_CONFIDENCES, rising, self.precision[::-1, 0], right=1)
        return np.stack([precision, np.interp(_CONFIDENCES, rising, self.recall[::-1, 0], right=0)])


class Matches:
    """All that scoring keeps of the photos: each detection's class, score and ten verdicts."""

    def __init__(self) -> None:
        self.objects: Counter[int] = Counter()
        self.rows: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def add(self, found: Detections, classes: np.ndarray, overlaps: np.ndarray) -> None:
        """One photo: `overlaps` has a row for each of `found`, and a column for each object."""
        order = np.argsort(-found.scores, kind="stable")
        right = match(np.where(found.classes[:, None] == classes, overlaps, 0)[order])
        self.rows.append((found.classes[order].astype(np.int32), found.scores[order], right))
        self.objects.update(classes.tolist())

    def curves(self) -> dict[int, Curve]:
        """The curve of each class that has a labelled object."""
        if not self.objects:
            raise InputError(
                "The photos have no labelled box, so there is nothing to score against."
            )
        classes, scores, right = map(np.concatenate, zip(*self.rows))
        order = np.lexsort((-scores, classes))
        classes, scores, right = classes[order], scores[order], right[order]
        curves = {}
        for index, objects in sorted(self.objects.items()):
            own = slice(*np.searchsorted(classes, np.array([index, index + 1], classes.dtype)))
            hits = right[own].cumsum(axis=0)
            tries = np.arange(1, len(hits) + 1)[:, None]
            curves[index] = Curve(scores[own], hits / tries, hits / objects)
        return curves

    def score(self, names: Sequence[str]) -> Score:
        """The figures as Ultralytics defines them."""
        curves = self.curves()
        precision, recall = np.stack([curve.by_confidence() for curve in curves.values()], axis=1)
        f1 = np.mean(2 * precision * recall / np.maximum(precision + recall, 1e-16), axis=0)
        # A sum over a tenth of the range keeps a lucky spike from being taken for the peak.
        peak = np.convolve(np.pad(f1, 50, "edge"), np.ones(101), "valid").argmax()
        rows = []
        for row, (index, curve) in enumerate(curves.items()):
            areas = curve.average_precision()
            shares = np.array([areas.mean(), areas[0], precision[row, peak], recall[row, peak]])
            name = names[index] if index < len(names) else str(index)
            rows.append(ClassScore(index, name, self.objects[index], *(100 * shares).tolist()))
        means = np.mean([[row.ap, row.ap50, row.precision, row.recall] for row in rows], axis=0)
        ap, ap50, mean_precision, mean_recall = means.tolist()
        return Score(ap, ap50, mean_precision, mean_recall, float(_CONFIDENCES[peak]), tuple(rows))


def mean_average_precision(
    detect: Callable[[Path], Detections], photos: Iterable[BoxedPhoto]
) -> float:
    """COCO's mAP50-95, from 0 to 100, of the boxes that any function finds in each photo's file.

    The measure rewards every right box, however unsure, so published figures come from a detector
    with `confidence=0.001`. For a `Detector`, `evaluate` sets that itself.

    Taught in :doc:`/doc/yolo/detection`.
    """
    matches = Matches()
    for photo in photos:
        found = detect(photo.path)
        matches.add(found, photo.classes, box_iou(found.boxes[:, None], photo.boxes))
    areas = [curve.average_precision(coco=True) for curve in matches.curves().values()]
    return 100 * float(np.mean(areas))
