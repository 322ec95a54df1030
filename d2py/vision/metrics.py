"""Scoring a detector against labelled photos."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from d2py.data import BoxedPhoto
from d2py.errors import InputError
from d2py.vision.boxes import Detections


def mean_average_precision(
    detect: Callable[[Path], Detections], photos: Iterable[BoxedPhoto]
) -> float:
    """COCO's mAP50-95, from 0 to 100, of what `detect` finds in each photo's file.

    The measure rewards every right box, however unsure, so published figures come from a detector
    with `confidence=0.001`.

    Taught in :doc:`/doc/yolo/detection`.
    """
    from faster_coco_eval import COCO, COCOeval_faster  # here, since detecting does not need it

    truth: list[dict[str, Any]] = []
    guesses: list[dict[str, Any]] = []
    images = []
    for image, photo in enumerate(photos):
        found = detect(photo.path)
        images.append({"id": image})
        truth += _records(image, Detections(photo.boxes, np.ones(len(photo.boxes)), photo.classes))
        guesses += _records(image, found)
    if not truth:
        raise InputError("The photos have no labelled box, so there is nothing to score against.")
    categories = [{"id": index} for index in sorted({box["category_id"] for box in truth})]

    def dataset(boxes: list[dict[str, Any]]) -> COCO:
        numbered = [{"id": number, **box} for number, box in enumerate(boxes, 1)]
        return COCO({"images": images, "categories": categories, "annotations": numbered})

    labelled, guessed = dataset(truth), dataset(guesses)
    scoring = COCOeval_faster(labelled, guessed, "bbox", print_function=lambda *_: None)
    scoring.run()
    return 100 * float(scoring.stats[0])


def _records(image: int, found: Detections) -> list[dict[str, Any]]:
    return [
        {
            "image_id": image,
            "category_id": index,
            "bbox": [left, top, right - left, bottom - top],
            "area": (right - left) * (bottom - top),
            "score": score,
            "iscrowd": 0,
        }
        for (left, top, right, bottom), score, index in zip(
            found.boxes.tolist(), found.scores.tolist(), found.classes.tolist(), strict=True
        )
    ]
