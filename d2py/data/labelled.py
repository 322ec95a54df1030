"""Photos with their right answers: YOLO boxes, ImageNet classes and VOT tracks."""

import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from d2py.data.label_files import match_labels
from d2py.data.photos import FilePath, photo_files, read_photo
from d2py.errors import InputError


class BoxedPhoto(NamedTuple):
    """A photo's file, its objects' boxes (left, top, right, bottom, in pixels) and classes.

    Taught in :doc:`/doc/yolo/detection`.
    """

    path: Path
    boxes: np.ndarray
    classes: np.ndarray


def read_yolo_labels(photos: FilePath, labels: FilePath) -> list[BoxedPhoto]:
    """Each photo of one folder, with the boxes in the text file of the same name in another.

    A line is `class x y width height`: a box's centre and size, as shares of the photo's size.
    A photo without a file shows no object. Names may differ in case and in Unicode form. Labels
    that belong to no photo draw a warning, or an error if they seem meant for one.

    Taught in :doc:`/doc/yolo/detection`.
    """
    files, unused = match_labels(photos, labels)
    if unused:
        bare = sum(file is None for file in files.values())
        warnings.warn(
            f"No photo in {photos} is named like {unused[0]}. Such label files are left out "
            f"({len(unused)} in all), and photos without a file ({bare}) count as showing no "
            "object. Rename or remove these labels.",
            stacklevel=2,
        )
    return [_boxed_photo(path, file) for path, file in files.items()]


def read_coco_sample(root: FilePath, split: str = "val") -> list[BoxedPhoto]:
    """The "train" or "val" photos of the book's COCO sample, with their boxes.

    Taught in :doc:`/doc/yolo/detection`.
    """
    folder = f"{split}2017"
    # The sample is published with two label files whose photos are not in it.
    files, _ = match_labels(
        Path(root, "images", folder), Path(root, "object_detection", "labels", folder)
    )
    return [_boxed_photo(path, file) for path, file in files.items()]


def read_imagenet_sample(folder: FilePath) -> list[tuple[Path, int]]:
    """(file, class index) for photos whose names begin with a WordNet id: n01440764_tench.JPEG.

    Taught in :doc:`/doc/quantization/mobilenet`.
    """
    from timm.data import ImageNetInfo  # here, since it loads torch

    classes = {wordnet_id: index for index, wordnet_id in enumerate(ImageNetInfo().label_names())}
    files = photo_files(folder)
    if stray := next((path for path in files if path.name[:9] not in classes), None):
        raise InputError(f"The name of {stray} does not begin with an ImageNet class's WordNet id.")
    return [(path, classes[path.name[:9]]) for path in files]


def read_track(root: FilePath) -> tuple[list[Path], np.ndarray]:
    """A VOT sequence's frames, and in each the upright box around the object's four corners.

    Taught in :doc:`/doc/frontends/tracker`.
    """
    frames, file = photo_files(Path(root, "imgs")), Path(root, "groundtruth.txt")
    corners = _read_numbers(file, "x1,y1,x2,y2,x3,y3,x4,y4", ",").reshape(-1, 4, 2)
    if len(corners) != len(frames):
        raise InputError(f"{file} has {len(corners)} lines for {len(frames)} frames.")
    return frames, np.hstack([corners.min(axis=1), corners.max(axis=1)])


def _boxed_photo(path: Path, file: Path | None) -> BoxedPhoto:
    rows = _read_numbers(file, "class x y width height") if file else np.empty((0, 5), np.float32)
    classes, centres, sizes = rows[:, 0], rows[:, 1:3], rows[:, 3:]
    # Labelling tools round, and so let a box stick out a little.
    if np.any(classes % 1) or np.any(rows < -0.01) or np.any(rows[:, 1:] > 1.01):
        raise InputError(
            f"{file}: classes are whole numbers from 0, and boxes are shares from 0 to 1. "
            "Divide pixels by the photo's width and height."
        )
    height, width, _ = read_photo(path).shape
    boxes = np.hstack([centres - sizes / 2, centres + sizes / 2]) * ([width, height] * 2)
    return BoxedPhoto(path, boxes, classes.astype(int))


def _read_numbers(file: Path, columns: str, separator: str | None = None) -> np.ndarray:
    """The table in a text file whose lines read like `columns`."""
    try:
        lines = file.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {file} as UTF-8 text: {error}.") from error
    width, rows = len(columns.split(separator)), []
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                rows.append(np.asarray_chkfinite(line.split(separator), np.float32).reshape(width))
            except ValueError as error:
                raise InputError(
                    f"{file}, line {number}: expected the numbers '{columns}', not {line[:80]!r}."
                ) from error
    return np.array(rows, np.float32).reshape(-1, width)
