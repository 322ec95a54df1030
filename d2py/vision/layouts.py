"""Where a detector's output holds its boxes and scores, and the outputs that only look like one.

A wrong reading gives wrong boxes, or none, with nothing to show it. So each reading is checked
against all proposals, not just the confident ones, and a wrong model fails on its first photo.
"""

from typing import NamedTuple

import numpy as np

from d2py.data.card import BOX_LAYOUTS
from d2py.errors import InputError

# These have boxes in pixels, and so can be read without a card.
LAYOUTS = {name: BOX_LAYOUTS[name] for name in ("anchor-free", "objectness", "nms-free")}
_CHOICES = "; ".join(f"{name!r} for {shape}" for name, shape in LAYOUTS.items())
_SLACK = 0.01  # quantized scores may leave the range from 0 to 1 by a rounding step
_SURE = 0.25  # a score that tells of an object
_FEW = 1 / 3  # a head that predicts sides freely turns fewer of its boxes inside out
_CELLS = 16 + 4 + 1  # grids of stride 8, 16 and 32 have this many cells in 32 x 32 pixels
_ROTATED = (
    "The output seems to hold rotated boxes (OBB): its last value for each box is an angle. "
    "Without the angle they would be wrong. Use a Detector whose card has task='obb'"
)


class Proposals(NamedTuple):
    """An output's parts, with one row a box."""

    boxes: np.ndarray
    """Corners if the layout is "nms-free", and otherwise centre and size."""
    scores: np.ndarray
    """No class of the box scores higher than this."""
    classes: np.ndarray
    """The class's index if the layout is "nms-free", and otherwise a score for each class."""
    layout: str
    extras: np.ndarray
    """What follows the scores: mask coefficients, keypoints or an angle."""


def output_layout(output: np.ndarray) -> str:
    """Which of `LAYOUTS` a detector's output has. An output that may have none is an error.

    Shapes alone cannot tell: classic YOLOv5 with one class has six columns, like YOLO26. But in
    all of them four coordinates in pixels are followed by a score from 0 to 1.

    Taught in :doc:`/doc/yolo/detection`.
    """
    table = _table(output)
    layout = _guess(table, None)
    check_pixels(table.T if layout == "anchor-free" else table, layout)
    return layout


def read_proposals(output: np.ndarray, layout: str | None, class_count: int | None) -> Proposals:
    """The parts of an output, once its values are seen to fit the stated or the likely layout."""
    table = _table(output)
    layout = layout or _guess(table, class_count)
    if layout not in LAYOUTS:
        raise InputError(f"There is no layout {layout!r}. Pass {_CHOICES}.")
    rows = table.T if layout == "anchor-free" else table
    first_class = 4 if layout == "anchor-free" else 5
    needed = 1 if layout == "nms-free" or class_count is None else class_count
    if not 0 < needed <= rows.shape[1] - first_class:
        raise InputError(f"An output of {table.shape} does not fit {layout=} and {class_count=}.")
    if not are_scores(rows[:, 4]):
        raise InputError(
            f"An output of {table.shape} does not fit {layout=}, which is {LAYOUTS[layout]}: the "
            "fifth value of a box is not a score from 0 to 1. Is it transposed, or are they logits?"
        )
    check_pixels(rows, layout)
    if layout == "nms-free":
        _check_chosen_boxes(rows)
        return Proposals(rows[:, :4], rows[:, 4], rows[:, 5].astype(int), layout, rows[:, :0])

    by_class = rows[:, first_class:][:, :class_count]
    scores = by_class.max(axis=1) if layout == "anchor-free" else rows[:, 4]
    _check_class_scores(rows[:, first_class:], class_count, layout)
    _check_centres(rows[:, :4])
    return Proposals(rows[:, :4], scores, by_class, layout, rows[:, :0])


def _table(output: np.ndarray) -> np.ndarray:
    if isinstance(output, tuple | list | dict):
        raise InputError("Pass one of the model's outputs, such as model(x)[0], not all of them.")
    table = np.asarray(output, np.float32)
    one_vector = table.ndim != 3 and table.squeeze().ndim < 2 and table.size > 0
    one_box = table.shape == (1, 6) and are_whole(table[:, 5])
    if one_vector and not one_box:
        raise InputError(
            f"An output of shape {table.shape} holds no boxes. If the model is a classifier, "
            "its class is model(x)[0].argmax(); for Detector, give its card task='classify'."
        )
    if table.ndim > 3:
        raise InputError(
            f"An output of shape {table.shape} is a map, not a list of boxes. If it is from a "
            "detector's head, export the model with the step that decodes the boxes."
        )
    if table.ndim < 2 or table.shape[:-2] not in ((), (1,)):
        raise InputError(
            f"Expected a detector's output for one photo, not an array of shape {table.shape}. "
            "Decode a batch photo by photo: [decode(row) for row in output]."
        )
    return table.reshape(table.shape[-2:])


def _guess(table: np.ndarray, class_count: int | None) -> str:
    height, width = table.shape
    # Zeros pass for scores, but a short list of boxes that is padded with zeros is no grid.
    down = height > 4 and are_scores(table[4]) and (width >= _CELLS or table[4:].any())
    across = width > 5 and are_scores(table[:, 4])
    if down and across:
        down = table[4:].any() and are_scores(table[4:]) and not table[:, 4].any()

    if down and not _is_transposed_list(table) and not _is_transposed_objectness(table):
        return "anchor-free"
    if down:
        cause = "It seems to have one box a column, where its layout has one a row: transpose it."
    elif not across:
        cause = (
            "No four coordinates are followed by a score from 0 to 1. The scores may be logits, "
            "which need a sigmoid, or lie in another output; or the model is no detector."
        )
    elif _is_ranked(table) and (width < 8 or not are_scores(table[:, 5:])):
        return "nms-free"
    elif width == 6 and are_whole(table[:, 5]) and np.any(table[table[:, 4] > _SURE, 5] != 1):
        cause = "Its last column may hold class indices, but the rows are not sorted by score."
    elif class_count == width - 5 or not _lacks_objectness(table):
        return "objectness"
    else:
        cause = "Its fifth column seems to score a class. If it is a YOLOv8's, transpose it."
    raise InputError(
        f"Cannot tell where the scores are in an output of shape {(1, *table.shape)}. {cause} "
        f"If you know the layout, pass layout= {_CHOICES}."
    )


def _is_ranked(rows: np.ndarray) -> bool:
    """Whether the rows are sorted by score, and have a class index."""
    return not np.any(np.diff(rows[:, 4]) > 0) and are_whole(rows[:, 5])


def _is_transposed_list(table: np.ndarray) -> bool:
    if len(table) != 6 or table.shape[1] < _CELLS or table[4:].max() <= _SURE:
        return False
    return _is_ranked(table.T) and _inside_out(table.T).mean() < _FEW


def _is_transposed_objectness(table: np.ndarray) -> bool:
    three_a_cell = table.shape[1] % (3 * _CELLS) == 0 and table.shape[1] > 1000
    return three_a_cell and len(table) > 5 and _classes_presume_an_object(table.T)


def _classes_presume_an_object(rows: np.ndarray) -> bool:
    """After an objectness, the classes say what an object would be, even in the background."""
    sample = rows[:: len(rows) // 100 + 1]
    first, best = np.median(sample[:, 4]), np.median(sample[:, 5:].max(axis=1))
    return bool(best > max(50 * first, 0.02)) and are_scores(sample[:, 5:])


def _lacks_objectness(rows: np.ndarray) -> bool:
    """Whether the fifth column, which would scale all scores, behaves like one more class."""
    if len(rows) < _CELLS or _classes_presume_an_object(rows):
        return False
    first, best = rows[:, 4], rows[:, 5:].max(axis=1)
    if np.any(first > _SURE) and np.mean(best[first > _SURE] > _SURE) > 0.25:
        return False  # an object has an objectness and a class, but seldom two classes
    one_a_cell = len(rows) % _CELLS == 0 and len(rows) % (3 * _CELLS) != 0
    return max(first.max(), best.max()) > _SURE and (one_a_cell or np.median(best) < 0.01)


def check_pixels(rows: np.ndarray, layout: str) -> None:
    reach = np.abs(rows[:, :4]).max(axis=1)
    if finite(reach.max(initial=0)) == 0:
        return
    # Shares stay near 1, and offsets and log sizes below the side of a grid's smallest cell.
    least = 2 if layout == "nms-free" else 8
    if max(reach[reach > 0].mean(), reach[rows[:, 4].argmax()]) >= least:
        return
    if are_scores(rows[:, :4] / 1.5):
        raise InputError(
            "The output's boxes are not in pixels: they seem to be shares of the input's size, as "
            "in RT-DETR and TFLite exports. For RT-DETR, give Detector layout='detr' and a spec "
            "with stretch=True. Otherwise multiply them by the input's width and height."
        )
    raise InputError(
        "The output's boxes are not in pixels: they seem to be offsets from a grid, as from a "
        "head that is not decoded. Export the model with that step (YOLOX: --decode_in_inference)."
    )


def _check_chosen_boxes(rows: np.ndarray) -> None:
    scored, sure = rows[rows[:, 4] > 0], rows[rows[:, 4] > _SURE]
    if rows.shape[1] == 7 and len(scored):
        raise InputError(f"{_ROTATED}, or drop that value if it is no angle.")
    finite(rows[:, 5].max(initial=0))  # refuses NaN and infinity
    if not are_whole(rows[:, 5]) or np.any(scored[:, 5] < 0):
        raise InputError(
            "The output does not fit layout='nms-free': the sixth value of a box is not a class "
            "index. For classic YOLOv5, pass layout='objectness'."
        )
    if any(len(some) and _inside_out(some).mean() > _FEW for some in (scored, sure)):
        raise InputError(
            "The output's boxes are not corners (left, top, right, bottom): many end before they "
            "begin. If they are a centre and a size, turn them into corners."
        )


def _check_class_scores(values: np.ndarray, class_count: int | None, layout: str) -> None:
    """`values` are all that follow the box and its objectness."""
    by_class = values[:, :class_count]
    may_be_rotated = layout == "anchor-free" and values.shape[1] > 1
    if may_be_rotated and class_count == values.shape[1] - 1:
        raise InputError(f"{_ROTATED}, or drop that value if it is no angle.")
    if not are_scores(by_class):
        if may_be_rotated and are_scores(values[:, :-1]) and np.abs(values[:, -1]).max() < 7:
            raise InputError(f"{_ROTATED}.")
        raise InputError(
            "The output has class scores outside the range from 0 to 1. For a segmentation or "
            "pose model, pass class_count=, the number of its classes. Logits need a sigmoid."
        )
    # An angle may stay between 0 and 1, but no class alone is found in every cell of a grid.
    in_doubt = may_be_rotated and class_count is None and len(values) >= _CELLS
    if in_doubt and values[:, -1].min() > _SURE > np.median(values[:, :-1], axis=0).max():
        raise InputError(f"{_ROTATED}, or pass class_count={values.shape[1]} if it is a class.")


def _check_centres(boxes: np.ndarray) -> None:
    if len(boxes) < 10 * _CELLS or _inside_out(boxes).mean() > 0.1:
        return
    # Across the finest grid, which comes first, a far corner moves with the near one. A size does
    # not move with the centre.
    near, far = np.split(boxes[: len(boxes) // 2], 2, axis=1)
    if np.all((far - near).var(axis=0) < np.minimum(near.var(axis=0), far.var(axis=0))):
        raise InputError(
            "The output's boxes seem to be corners, where this layout has a centre and a size. "
            "Turn them into those."
        )


def _inside_out(rows: np.ndarray) -> np.ndarray:
    return (rows[:, 2] < rows[:, 0]) | (rows[:, 3] < rows[:, 1])


def are_scores(values: np.ndarray) -> bool:
    low, high = finite(values.min(initial=0)), finite(values.max(initial=0))
    return low >= -_SLACK and high <= 1 + _SLACK


def finite(extreme: float) -> float:
    """The least or greatest of many values is NaN if any of them is, which saves a sweep."""
    if not np.isfinite(extreme):
        raise InputError(
            "The output holds NaN or infinity. Check the input, then find the first layer that "
            "goes wrong with d2py.compare."
        )
    return float(extreme)


def are_whole(values: np.ndarray) -> bool:
    return bool(np.all(values == np.rint(values)))
