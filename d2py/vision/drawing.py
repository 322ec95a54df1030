"""Detections drawn on their photo."""

import colorsys
import math
from collections.abc import Mapping, Sequence
from itertools import chain, pairwise

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from d2py.data import Photo, read_photo
from d2py.errors import InputError
from d2py.vision.boxes import Detections
from d2py.vision.rotated import rotated_corners

Names = Sequence[str] | Mapping[int, str] | None
TOP_CLASSES = 5  # how many of a classifier's classes are shown
_GOLDEN_RATIO = 0.618  # as a step round the colour wheel, it keeps neighbouring classes apart
_SEEN = 0.5  # the confidence from which a keypoint is drawn
# Paths through COCO's 17 keypoints of a person: the face, the arms, and the trunk with the legs.
_SKELETON = ((3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12))


def draw(photo: Photo, found: Detections, names: Names = None) -> Image.Image:
    """A copy of the photo with each box, mask and keypoint, its class's name or number, and score.

    No label covers another. The best scores get their places first, and in a crowd a box whose
    label finds no room goes without one. A classifier's best five classes are listed in a corner.

    Taught in :doc:`/doc/yolo/detection`.
    """
    found = found.best(TOP_CLASSES if found.whole_photo else len(found))[::-1]  # the best on top
    colours = [_colour(index) for index in found.classes.tolist()]
    image = Image.fromarray(_tinted(read_photo(photo), found, colours))
    pen, line = ImageDraw.Draw(image), max(round(max(image.size) / 250), 1)
    font = ImageFont.load_default(max(8 * line, 11))
    labels = []
    for row, colour in enumerate(colours):
        label = f"{name_of(int(found.classes[row]), names)} {found.scores[row]:.2f}"
        (left, right), (top, bottom) = (
            sorted(found.boxes[row, 0::2]),
            sorted(found.boxes[row, 1::2]),
        )
        if found.rotated is not None:
            corners = rotated_corners(found.rotated[row : row + 1])[0]
            pen.line(corners[[0, 1, 2, 3, 0, 1]].ravel().tolist(), colour, line, joint="curve")
        elif not found.whole_photo:
            pen.rectangle((left, top, right, bottom), outline=colour, width=line)
        if found.keypoints is not None:
            _draw_keypoints(pen, found.keypoints[row], colour, line)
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


def name_of(index: int, names: Names) -> str:
    """A class's name, or its number if there are no names."""
    try:
        return str(index if names is None or len(names) == 0 else names[index])
    except LookupError as error:
        raise InputError(f"names has no entry for class {index}.") from error


def _colour(index: int) -> tuple[int, ...]:
    rgb = colorsys.hsv_to_rgb((0.15 + index * _GOLDEN_RATIO) % 1, 0.6, 1)
    return tuple(round(255 * part) for part in rgb)


def _tinted(rgb: np.ndarray, found: Detections, colours: list[tuple[int, ...]]) -> np.ndarray:
    """The pixels, halfway to each mask's colour."""
    if not found.patches:
        return rgb
    paint = np.array(rgb, order="C")
    for patch, colour in zip(found.patches, colours, strict=True):
        paint[patch.window][patch.pixels] = colour
    return cv2.addWeighted(rgb, 0.5, paint, 0.5, 0)


def _draw_keypoints(
    pen: ImageDraw.ImageDraw, points: np.ndarray, colour: tuple[int, ...], line: int
) -> None:
    seen = {index: (x, y) for index, (x, y, score) in enumerate(points.tolist()) if score >= _SEEN}
    if len(points) == 17:
        for start, end in chain.from_iterable(map(pairwise, _SKELETON)):
            if start in seen and end in seen:
                pen.line([seen[start], seen[end]], colour, line)
    for index, point in seen.items():
        pen.circle(point, 2 * line, fill=_colour(index), outline="black")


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
