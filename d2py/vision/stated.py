"""Reading outputs as their card says. Nothing is guessed; only the impossible is refused."""

from collections.abc import Sequence

import numpy as np

from d2py.data import Card
from d2py.errors import InputError
from d2py.vision.boxes import corners_of
from d2py.vision.layouts import Proposals, are_scores, are_whole, check_pixels, finite


def read_stated(outputs: Sequence[np.ndarray], card: Card, canvas: tuple[int, int]) -> Proposals:
    """The parts of the first output. `canvas` is the input's height and width."""
    shapes = [np.shape(output) for output in outputs]
    layout, table = card.layouts(shapes)[0], np.asarray(outputs[0][0], np.float32)
    rows = table.T if layout == "anchor-free" else table
    boxes, middle, extras = np.split(rows, [4, rows.shape[1] - card.extra_values(shapes)], axis=1)
    scores = middle.max(axis=1) if layout in ("anchor-free", "detr-scores") else middle[:, 0]
    is_list = layout in ("nms-free", "detr")
    if not are_scores(scores) or (is_list and not are_whole(middle[:, 1])):
        raise InputError(
            f"The output of shape {shapes[0]} does not fit {layout=}: it has no scores from 0 to "
            "1, or no class numbers, where that puts them. Logits need a sigmoid. State the right "
            "layout with d2py.graph.describe."
        )
    for values in (boxes, extras):
        finite(values.max(initial=0))
    if layout in ("detr", "detr-scores"):
        classes = middle[:, 1].astype(int) if is_list else middle.argmax(axis=1)
        corners = corners_of(boxes) * np.array(canvas[::-1] * 2, np.float32)
        return Proposals(corners, scores, classes, "nms-free", extras)
    if len(rows):
        check_pixels(rows[:: len(rows) // 100 + 1], layout)
    if is_list:
        return Proposals(boxes, scores, middle[:, 1].astype(int), layout, extras)
    by_class = middle[:, 1:] if layout == "objectness" else middle
    return Proposals(boxes, scores, by_class, layout, extras)


def read_probabilities(output: np.ndarray, card: Card) -> np.ndarray:
    """A classifier's probability for each class. Without a layout, their range tells logits."""
    card.layouts([np.shape(output)])
    values = np.asarray(output, np.float32).ravel()
    if are_scores(values) and card.layout != "logits":
        return values
    if card.layout == "probabilities":
        raise InputError("The output is not between 0 and 1. Describe it with layout='logits'.")
    powers = np.exp(values - values.max())
    return powers / powers.sum()
