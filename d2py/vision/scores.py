"""What `evaluate` returns: records that print as tables. Every figure runs from 0 to 100."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any

_FIGURES = ("mAP50-95", "mAP50", "precision", "recall")
_COLUMNS = ("class", "name", "objects", "AP50-95", "AP50", "precision", "recall")


@dataclass(frozen=True)
class ClassScore:
    """One class's part in a `Score`: its labelled objects, AP50-95, AP50, precision and recall.

    Taught in :doc:`/doc/yolo/scoring`.
    """

    index: int
    name: str
    objects: int
    ap: float
    ap50: float
    precision: float
    recall: float


@dataclass(frozen=True)
class Score:
    """mAP50-95, mAP50, precision and recall: means over the `classes` that have labelled objects.

    Precision and recall hold at an overlap of 0.5 and at `confidence`, from 0 to 1, which is the
    threshold that balances them best.

    Taught in :doc:`/doc/yolo/scoring`.
    """

    map: float
    map50: float
    precision: float
    recall: float
    confidence: float
    classes: tuple[ClassScore, ...]

    def as_dict(self) -> dict[str, Any]:
        """The same, for `json.dumps`."""
        figures = dict(zip(_FIGURES, (self.map, self.map50, self.precision, self.recall)))
        classes = [dict(zip(_COLUMNS, astuple(row))) for row in self.classes]
        return {**figures, "confidence": self.confidence, "classes": classes}


@dataclass(frozen=True, repr=False)
class Evaluation:
    """A model's scores on a number of `photos`. What its task does not have is `None`.

    `boxes` are the rotated ones for the task "obb". `top1` and `top5` are a classifier's.

    Taught in :doc:`/doc/yolo/scoring`.
    """

    task: str
    photos: int
    boxes: Score | None = None
    masks: Score | None = None
    keypoints: Score | None = None
    top1: float | None = None
    top5: float | None = None

    @property
    def scores(self) -> dict[str, Score]:
        """Those of "boxes", "masks" and "keypoints" that the task has."""
        kinds = {"boxes": self.boxes, "masks": self.masks, "keypoints": self.keypoints}
        return {kind: score for kind, score in kinds.items() if score}

    def as_dict(self) -> dict[str, Any]:
        """For `json.dumps`: the boxes' figures, with "masks" or "keypoints" nested among them."""
        about = {"task": self.task, "photos": self.photos}
        if not self.boxes:
            return {**about, "top-1": self.top1, "top-5": self.top5}
        kinds = {kind: score.as_dict() for kind, score in self.scores.items()}
        boxes = kinds.pop("boxes")
        return {**about, **boxes, **kinds}

    def table(self, by_class: bool = True) -> str:
        """A row for each of `scores`, under a table of its classes if `by_class`."""
        title = f"{self.photos} photos"
        if not self.boxes:
            return aligned([[title, "top-1", "top-5"], ["all classes", self.top1, self.top5]])
        tables, summary = [], []
        for kind, score in self.scores.items():
            label = "rotated boxes" if self.task == "obb" else kind
            objects = sum(row.objects for row in score.classes)
            summary.append([label, objects, score.map, score.map50, score.precision, score.recall])
            if by_class and len(score.classes) > 1:
                rows = [astuple(row)[1:] for row in score.classes]
                tables.append(aligned([[label, *_COLUMNS[2:]], *rows]))
        return "\n\n".join([*tables, aligned([[title, "objects", *_FIGURES], *summary])])

    def __str__(self) -> str:
        return self.table()

    def __repr__(self) -> str:
        return self.table(by_class=False)


def aligned(rows: Sequence[Sequence[Any]]) -> str:
    cells = [[_text(cell) for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*cells))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in cells
    )


def printable(text: str) -> str:
    """Text with a line break or an escape code in it is quoted, and so cannot steer a terminal."""
    return text if text.isprintable() else repr(text)


def _text(cell: Any) -> str:
    return printable(f"{cell:.1f}" if isinstance(cell, float) else str(cell))
