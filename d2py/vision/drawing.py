"""Detections drawn on their photo."""

import colorsys
import math
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from d2py.data import Photo, read_photo
from d2py.errors import InputError
from d2py.vision.boxes import Detections

_GOLDEN_RATIO = 0.618  # as a step round the colour wheel, it keeps neighbouring classes apart


def draw(
    photo: Photo, found: Detections, names: Sequence[str] | Mapping[int, str] | None = None
) -> Image.Image:
    """A copy of the photo with each box, its class's name or number, and its score.

    No label covers another. The best scores get their places first, and in a crowd a box whose
    label finds no room goes without one. Taught in :doc:`/doc/yolo/detection`.
    """
    image = Image.fromarray(read_photo(photo))
    pen, line = ImageDraw.Draw(image), max(round(max(image.size) / 250), 1)
    font = ImageFont.load_default(max(8 * line, 11))
    found = found.best(len(found))[::-1]  # the best box is drawn last, on top
    labels = []
    for box, score, index in zip(found.boxes, found.scores, found.classes.tolist(), strict=True):
        try:
            label = f"{index if names is None else names[index]} {score:.2f}"
        except LookupError as error:
            raise InputError(f"names has no entry for class {index}.") from error
        rgb = colorsys.hsv_to_rgb((0.15 + index * _GOLDEN_RATIO) % 1, 0.6, 1)
        colour = tuple(round(255 * part) for part in rgb)
        (left, right), (top, bottom) = sorted(box[0::2]), sorted(box[1::2])
        pen.rectangle((left, top, right, bottom), outline=colour, width=line)
        labels.append((label, (left, top, right, bottom), colour))
    taken = np.zeros((image.height, image.width), bool)
    for label, box, colour in reversed(labels):  # after all the boxes, so that no line crosses them
        *_, width, height = map(math.ceil, pen.textbbox((2 * line, line), label, font))
        if place := _free_place(taken, box, width, height):
            x, y = place
            taken[y : y + height, x : x + width] = True
            pen.rectangle((x, y, x + width - 1, y + height - 1), fill=colour)
            pen.text((x + line, y), label, fill="black", font=font)
    return image


def _free_place(
    taken: np.ndarray, box: Sequence[float], width: int, height: int
) -> tuple[int, int] | None:
    """The first corner for a label that covers no other: above the box, then down its sides."""
    last_x, last_y = taken.shape[1] - width, taken.shape[0] - height
    left, top, right, bottom = np.clip(box, 0, taken.shape[::-1] * 2).round().astype(int).tolist()
    for row in [*range(top - height, bottom, height), bottom]:
        for column in (left, right - width):
            x, y = max(min(column, last_x), 0), max(min(row, last_y), 0)
            if not taken[y : y + height, x : x + width].any():
                return x, y
    return None
