"""What a model says about itself: its task, its classes, its input and how to read its output."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

from d2py.data.spec import InputSpec
from d2py.errors import InputError

TASKS = ("detect", "segment", "pose", "obb", "classify")
BOX_LAYOUTS = {
    "nms-free": "(1, boxes, 6), as in YOLO26",
    "anchor-free": "(1, 4 + classes, boxes), as in YOLOv8 and YOLO11",
    "objectness": "(1, boxes, 5 + classes), as in classic YOLOv5",
    "detr": "(1, boxes, 6) with boxes as shares of the input, as in RT-DETR",
    "detr-scores": "(1, boxes, 4 + classes), as in older exports of RT-DETR",
}
CLASS_LAYOUTS = ("probabilities", "logits")

Shape = Sequence[int]


@dataclass(frozen=True)
class Card:
    """All that `Detector` needs to know about a model. What nobody has stated is left empty.

    `task` is "detect", "segment", "pose", "obb" (rotated boxes) or "classify". `names` may be given
    as a list or as a map from class number to name. `keypoint_shape` is the number of keypoints
    and of values for each: x and y, and perhaps a confidence.

    Taught in :doc:`/doc/yolo/detection`.
    """

    task: str | None = None
    names: Sequence[str] = ()
    spec: InputSpec | None = None
    layout: str | None = None
    keypoint_shape: Sequence[int] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", _in_order(self.names))
        if self.task not in (None, *TASKS):
            raise InputError(f"task is one of {', '.join(TASKS)}, not {self.task!r}.")
        layouts = CLASS_LAYOUTS if self.task == "classify" else tuple(BOX_LAYOUTS)
        if self.layout not in (None, *layouts):
            raise InputError(f"layout is one of {', '.join(layouts)}, not {self.layout!r}.")
        if not isinstance(self.spec, InputSpec | None):
            raise InputError(f"spec is a d2py.data.InputSpec, not {self.spec!r}.")
        if self.task == "obb" and self.spec and self.spec.stretch:
            raise InputError("Stretching a photo skews its rotated boxes. Letterbox it instead.")
        match self.task, self.keypoint_shape:
            case "pose", [int(count), (2 | 3) as values] if count > 0:
                object.__setattr__(self, "keypoint_shape", (count, int(values)))
            case task, shape if task == "pose" or shape is not None:
                raise InputError(
                    "A pose model, and no other, needs a keypoint_shape such as (17, 3), with 2 or "
                    f"3 values a keypoint. Got {task=} and keypoint_shape={shape!r}."
                )

    def updated(self, **entries: Any) -> Self:
        """With the entries that are not None. A new task drops the layout and keypoint shape."""
        stated = {key: value for key, value in entries.items() if value is not None}
        if self.task and stated.get("task", self.task) != self.task:
            stated = {"layout": None, "keypoint_shape": None} | stated
        return replace(self, **stated)

    def to_dict(self) -> dict[str, Any]:
        """What is stated, ready for JSON."""
        return {key: value for key, value in asdict(self).items() if value}

    @classmethod
    def from_dict(cls, metadata: Mapping[str, Any]) -> Self:
        """The card in a model's or a module's metadata. Other keys are passed over."""
        stated = {key.name: metadata[key.name] for key in fields(cls) if key.name in metadata}
        try:
            if stated.get("spec") is not None:
                stated["spec"] = InputSpec(**stated["spec"])
        except (TypeError, AttributeError) as error:
            raise InputError(f"The model's input spec cannot be read: {error}.") from error
        return cls(**stated)

    def extra_values(self, outputs: Sequence[Shape]) -> int:
        """How many values follow each box's scores, given the shapes of the model's outputs."""
        if self.task == "segment":
            if len(outputs) < 2 or len(outputs[1]) != 4:
                raise InputError(
                    "A segmentation model's second output holds its mask prototypes, as (1, count, "
                    f"height, width), but this one's outputs have the shapes {list(outputs)}."
                )
            return outputs[1][1]
        if self.keypoint_shape:
            return math.prod(self.keypoint_shape)
        return 1 if self.task == "obb" else 0

    def layouts(self, outputs: Sequence[Shape]) -> list[str]:
        """The layouts that fit this card and outputs of these shapes. None at all is an error."""
        first, extra = tuple(outputs[0]), self.extra_values(outputs)

        def has_classes(count: int) -> bool:
            return count == len(self.names) if self.names else count > 0

        fits: dict[str, bool] = {}
        if self.task == "classify":
            is_vector = len(first) > 1 and math.prod(first[2:]) == 1
            fits = dict.fromkeys(CLASS_LAYOUTS, is_vector and has_classes(first[1]))
        elif len(first) == 3:
            height, width = first[1] - extra, first[2] - extra
            fits = {
                "nms-free": width == 6,
                "anchor-free": has_classes(height - 4),
                "objectness": has_classes(width - 5),
                "detr": width == 6 and not extra,
                "detr-scores": has_classes(width - 4) and not extra,
            }
        if found := [name for name, fit in fits.items() if fit and self.layout in (None, name)]:
            return found
        raise InputError(
            f"An output of shape {first} does not fit task={self.task!r}, layout={self.layout!r} "
            f"and {len(self.names)} class names. State the right ones with d2py.graph.describe."
        )


def _in_order(names: Any) -> tuple[str, ...]:
    if isinstance(names, Mapping):
        by_number = {str(number): name for number, name in names.items()}
        if by_number.keys() != set(map(str, range(len(names)))):
            raise InputError(f"names must number its {len(names)} classes from 0, with no gaps.")
        names = [by_number[str(number)] for number in range(len(names))]
    if isinstance(names, str | bytes) or not isinstance(names, Sequence):
        raise InputError(f"names is a list, or a map from class number to name, not {names!r}.")
    return tuple(map(str, names))
