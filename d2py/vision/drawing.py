"""Detections drawn on their photo."""

import colorsys
from collections.abc import Mapping, Sequence

from PIL import Image, ImageDraw, ImageFont

from d2py.data import Photo, read_photo
from d2py.errors import InputError
from d2py.vision.boxes import Detections

_GOLDEN_RATIO = 0.618  # as a step round the colour wheel, it keeps neighbouring classes apart


def draw(
    photo: Photo, found: Detections, names: Sequence[str] | Mapping[int, str] | None = None
) -> Image.Image:
    """A copy of the photo with each box, its class's name or number, and its score.

    Taught in :doc:`/doc/yolo/detection`.
    """
    image = Image.fromarray(read_photo(photo))
    pen, line = ImageDraw.Draw(image), max(round(max(image.size) / 250), 1)
    font = ImageFont.load_default(max(8 * line, 11))
    found = found.best(len(found))[::-1]  # the best is drawn last, on top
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
        labels.append((label, left, top, colour))
    for label, left, top, colour in labels:  # after all the boxes, so that no line crosses them
        *_, width, height = pen.textbbox((2 * line, line), label, font)
        x, y = max(min(left, image.width - width), 0), max(top - height, 0)
        pen.rectangle((x, y, x + width, y + height), fill=colour)
        pen.text((x + line, y), label, fill="black", font=font)
    return image
