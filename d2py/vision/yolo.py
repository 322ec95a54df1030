"""Reading the output of the YOLO family, and the whole way from a photo to its boxes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from d2py.data import InputSpec, Photo, read_photo
from d2py.errors import InputError
from d2py.vision.boxes import Detections, suppress

Network = Callable[..., Sequence[np.ndarray]]

LAYOUTS = {
    "anchor-free": "(1, 4 + classes, boxes), as in YOLOv8 and YOLO11",
    "objectness": "(1, boxes, 5 + classes), as in classic YOLOv5",
    "nms-free": "(1, boxes, 6), as in YOLO26",
}
_CHOICES = "; ".join(f"{name!r} for {shape}" for name, shape in LAYOUTS.items())
_MOST_CANDIDATES = 30_000  # suppression's time grows with their square
_SLACK = 0.01  # quantized scores may leave the range from 0 to 1 by a rounding step


def output_layout(output: np.ndarray) -> str:
    """Which of `LAYOUTS` a detector's output has.

    Shapes alone cannot tell: classic YOLOv5 with one class has six columns, like YOLO26. But in
    all of them four coordinates in pixels are followed by a score from 0 to 1.

    Taught in :doc:`/doc/yolo/detection`.
    """
    table = _table(output)
    down = table.shape[0] > 4 and _are_scores(table[4])
    across = table.shape[1] > 5 and _are_scores(table[:, 4])
    if across and not np.any(np.diff(table[:, 4]) > 0) and not np.any(table[:, 5] % 1):
        return "nms-free"  # sorted by score, with a class index
    if down != across:
        return "anchor-free" if down else "objectness"
    raise InputError(
        f"Cannot tell where the scores are in an output of shape {np.shape(output)}. If this is a "
        f"detector's decoded output, pass layout= {_CHOICES}."
    )


def decode(
    output: np.ndarray,
    confidence: float = 0.25,
    iou: float = 0.7,
    limit: int = 300,
    layout: str | None = None,
    class_count: int | None = None,
) -> Detections:
    """A detector's output for one photo as detections, best first, in the input's pixels.

    Boxes that score above `confidence` are kept, less duplicates that overlap by more than `iou`,
    up to `limit`. `class_count` is needed only when mask or pose values follow the scores.

    Taught in :doc:`/doc/yolo/detection`.
    """
    if not (0 <= confidence <= 1 and 0 <= iou <= 1 and limit > 0):
        raise InputError(f"Need 0 <= {confidence=} <= 1, 0 <= {iou=} <= 1 and {limit=} above 0.")
    table, layout = _table(output), layout or output_layout(output)
    if layout not in LAYOUTS:
        raise InputError(f"There is no layout {layout!r}. Pass {_CHOICES}.")
    rows = table.T if layout == "anchor-free" else table
    first_class = 4 if layout == "anchor-free" else 5
    needed = 1 if layout == "nms-free" or class_count is None else class_count
    if not 0 < needed <= rows.shape[1] - first_class:
        raise InputError(f"An output of {table.shape} does not fit {layout=} and {class_count=}.")
    if layout == "nms-free":
        found = Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(int))
        return found[found.scores > confidence].best(limit)

    by_class = rows[:, first_class:][:, :class_count]
    # Few boxes pass, so find those in one sweep before looking for their classes.
    likely = np.flatnonzero(
        (by_class.max(axis=1) if layout == "anchor-free" else rows[:, 4]) > confidence
    )
    rows, by_class = rows[likely], by_class[likely]
    if not _are_scores(by_class):
        raise InputError(
            "The output has class scores outside the range from 0 to 1. For a segmentation or "
            "pose model, pass class_count=, the number of its classes."
        )
    scores = by_class.max(axis=1) * (rows[:, 4] if layout == "objectness" else 1)
    centres, sizes = rows[:, :2], rows[:, 2:4]
    boxes = np.hstack([centres - sizes / 2, centres + sizes / 2])
    found = Detections(boxes, scores, by_class.argmax(axis=1))
    return suppress(found[scores > confidence].best(_MOST_CANDIDATES), iou)[:limit]


def _table(output: np.ndarray) -> np.ndarray:
    if isinstance(output, tuple | list):
        raise InputError("Pass one of the model's outputs, such as model(x)[0], not all of them.")
    table = np.asarray(output, np.float32)
    if table.ndim < 2 or table.shape[:-2] not in ((), (1,)):
        raise InputError(
            f"Expected a detector's output for one photo, not an array of shape {table.shape}. "
            "Decode a batch photo by photo: [decode(row) for row in output]."
        )
    return table.reshape(table.shape[-2:])


def _are_scores(values: np.ndarray) -> bool:
    return bool(values.min(initial=0) >= -_SLACK and values.max(initial=0) <= 1 + _SLACK)


@dataclass(frozen=True)
class Detector:
    """A YOLO with its pre- and post-processing: call it with a photo, get boxes on that photo.

    `model` is a `d2py.Model`, which may take float input or pixels, or any function from a float
    input to a sequence of outputs. The other fields are `decode`'s options.

    Taught in :doc:`/doc/yolo/detection`.
    """

    model: Network
    spec: InputSpec
    confidence: float = 0.25
    iou: float = 0.7
    limit: int = 300
    layout: str | None = None
    class_count: int | None = None

    def __call__(self, photo: Photo) -> Detections:
        rgb = read_photo(photo)
        takes_pixels = any(tensor.dtype == "uint8" for tensor in getattr(self.model, "inputs", ()))
        output = self.model(self.spec.pixels(rgb) if takes_pixels else self.spec.preprocess(rgb))[0]
        found = decode(output, self.confidence, self.iou, self.limit, self.layout, self.class_count)
        return replace(found, boxes=self.spec.place(rgb.shape).to_photo(found.boxes))
