"""Decoding the output of the YOLO family, and the whole way from a photo to its boxes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from d2py.data import InputSpec, Photo, read_photo
from d2py.errors import InputError
from d2py.vision.boxes import Detections
from d2py.vision.layouts import read_proposals
from d2py.vision.suppression import suppress

Network = Callable[..., Sequence[np.ndarray]]

_MOST_CANDIDATES = 30_000  # as in Ultralytics, whose results we match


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
    An output that does not fit `layout`, or whose layout is in doubt, is an error.

    Taught in :doc:`/doc/yolo/detection`.
    """
    if not (0 <= confidence <= 1 and 0 <= iou <= 1 and limit > 0):
        raise InputError(f"Need 0 <= {confidence=} <= 1, 0 <= {iou=} <= 1 and {limit=} above 0.")
    proposals = read_proposals(output, layout, class_count)
    # Few boxes pass, so find those before looking for their classes.
    likely = np.flatnonzero(proposals.scores > confidence)
    boxes, scores = proposals.boxes[likely], proposals.scores[likely]
    if proposals.layout == "nms-free":
        return Detections(boxes, scores, proposals.classes[likely]).best(limit)

    by_class = proposals.classes[likely]
    if proposals.layout == "objectness":
        scores = scores * by_class.max(axis=1)
    centres, sizes = boxes[:, :2], boxes[:, 2:]
    corners = np.hstack([centres - sizes / 2, centres + sizes / 2])
    found = Detections(corners, scores, by_class.argmax(axis=1))
    return suppress(found[scores > confidence].best(_MOST_CANDIDATES), iou, limit)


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
        outputs = self.model(self.spec.pixels(rgb) if takes_pixels else self.spec.preprocess(rgb))
        output = _output_with_boxes(outputs)
        found = decode(output, self.confidence, self.iou, self.limit, self.layout, self.class_count)
        return replace(found, boxes=self.spec.place(rgb.shape).to_photo(found.boxes))


def _output_with_boxes(outputs: Sequence[np.ndarray]) -> np.ndarray:
    """The first output. Maps may follow it, such as masks, but no other part of the detections."""
    if isinstance(outputs, Mapping) or len(outputs) == 0:
        raise InputError("A Detector's model returns a sequence of arrays, with the boxes first.")
    shapes = [np.shape(output) for output in outputs if hasattr(output, "shape")]
    # Tables that share a side with the first hold more boxes, or more values for the same boxes.
    if any(len(shape) == 3 and set(shape[1:]) & set(shapes[0][-2:]) for shape in shapes[1:]):
        raise InputError(
            f"The model seems to spread its detections over several outputs, of shapes {shapes}. "
            "Give Detector a function that joins them into one, or returns only the right one."
        )
    return outputs[0]
