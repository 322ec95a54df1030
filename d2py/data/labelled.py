"""Photos with their right answers: YOLO boxes, ImageNet classes and VOT tracks."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from d2py.data.label_files import match_labels, warn_of_unused
from d2py.data.photos import FilePath, photo_files, read_photo
from d2py.errors import InputError

_LINES = {  # what a line of a label file holds, by task
    "detect": "'class x y width height'",
    "segment": "'class x1 y1 x2 y2 x3 y3 ...' of a polygon, as the model finds masks",
    "obb": "'class x1 y1 ... x4 y4' of four corners, as the model finds rotated boxes",
    "pose": "'class x y width height' and {count} keypoints of {depth} numbers each",
}


class Labels(NamedTuple):
    """The objects in one photo, or its one class. Coordinates are shares of the photo's size.

    `boxes` are (left, top, right, bottom). `polygons` outline masks or rotated boxes, each as rows
    of (x, y). `keypoints` has the shape (N, K, 3): x, y, and 1 if the point is marked.

    Taught in :doc:`/doc/yolo/scoring`.
    """

    classes: np.ndarray
    boxes: np.ndarray = np.empty((0, 4), np.float32)
    polygons: Sequence[np.ndarray] = ()
    keypoints: np.ndarray | None = None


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
    warn_of_unused(unused, list(files.values()).count(None))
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
    rows = []
    for number, line in read_lines(file):
        rows.append(_numbers(line, ","))
        if len(rows[-1]) != 8:
            raise InputError(
                f"{file}, line {number}: expected the numbers 'x1,y1,x2,y2,x3,y3,x4,y4', "
                f"not {line[:80]!r}."
            )
    corners = np.reshape(rows, (-1, 4, 2))
    if len(corners) != len(frames):
        raise InputError(f"{file} has {len(corners)} lines for {len(frames)} frames.")
    return frames, np.hstack([corners.min(axis=1), corners.max(axis=1)])


def read_labels(
    file: Path | None, task: str, keypoint_shape: Sequence[int] | None = None
) -> Labels:
    """The objects in a YOLO label file. Polygons and keypoints also serve as boxes."""
    if task not in _LINES:
        raise InputError(f"A label file's task is one of {list(_LINES)}, not {task!r}.")
    count, depth = keypoint_shape or (0, 3)
    classes, boxes, polygons, keypoints = [], [], [], []
    seen = set()
    for number, line in read_lines(file) if file else ():
        where = f"{file}, line {number}"
        row = _numbers(line)
        has_keypoints = count > 0 and len(row) == 5 + count * depth
        is_polygon = len(row) >= 7 and len(row) % 2 == 1 and not has_keypoints
        fits = {"detect": len(row) == 5 or has_keypoints or is_polygon, "pose": has_keypoints}
        if not fits.get(task, is_polygon):
            expected = _LINES[task].format(count=count, depth=depth)
            raise InputError(f"{where}: expected the numbers {expected}, not {line[:80]!r}.")
        if row.tobytes() in seen:  # a repeated line is one object, as it is to Ultralytics
            continue
        seen.add(row.tobytes())

        centre, size = row[1:3], row[3:5]
        if is_polygon:
            polygons.append(corners := row[1:].reshape(-1, 2))
            size = np.ptp(corners, axis=0)
            centre = corners.min(axis=0) + size / 2
        shares = [*centre, *size]
        if task == "pose":
            points = row[5:].reshape(count, depth)
            marked = points[:, 2] != 0 if depth == 3 else points.min(axis=1) >= 0
            keypoints.append(np.column_stack([points[:, :2], marked]))
            shares += points[marked, :2].ravel().tolist()
        # Labelling tools round, and so let a box stick out a little.
        if row[0] % 1 or not 0 <= row[0] < 2**24 or min(shares) < -0.01 or max(shares) > 1.01:
            raise InputError(
                f"{where}: classes are whole numbers from 0, and boxes and points are shares from "
                "0 to 1. Divide pixels by the photo's width and height."
            )
        classes.append(row[0])
        boxes.append([*(centre - size / 2), *(centre + size / 2)])
    return Labels(
        np.array(classes, int),
        np.array(boxes, np.float32).reshape(-1, 4),
        polygons if task in ("segment", "obb") else (),
        np.reshape(keypoints, (-1, count, 3)) if task == "pose" else None,
    )


def read_lines(file: Path) -> list[tuple[int, str]]:
    """The lines of a text file that are not blank, each with its number."""
    try:
        lines = file.read_text("utf-8-sig").splitlines()
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    except UnicodeError as error:
        raise InputError(f"Cannot read {file} as UTF-8 text: {error}.") from error
    return [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]


def _boxed_photo(path: Path, file: Path | None) -> BoxedPhoto:
    labels = read_labels(file, "detect")
    height, width, _ = read_photo(path).shape
    return BoxedPhoto(path, labels.boxes * ([width, height] * 2), labels.classes)


def _numbers(line: str, separator: str | None = None) -> np.ndarray:
    """The numbers on a line, or none if it holds anything else."""
    try:
        return np.asarray_chkfinite(line.split(separator), np.float32)
    except ValueError:
        return np.empty(0, np.float32)
