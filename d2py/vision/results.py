"""Results as files: records for JSON, and photos and videos with the detections drawn on them."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from d2py.data import Frame
from d2py.data.frames import count_frames
from d2py.data.photos import FilePath
from d2py.errors import StorageError
from d2py.utils.file import atomic_write, mkdir
from d2py.vision.boxes import Detections
from d2py.vision.drawing import TOP_CLASSES, Names, draw, name_of
from d2py.vision.masks import Patch


def to_record(frame: Frame, found: Detections, names: Names = None) -> dict[str, Any]:
    """One frame's result as plain values, for `json.dumps`. Positions are in the frame's pixels.

    Each of its "detections" has a "class", "name", "score" and "box", and as the task has them
    "keypoints", "rotated", or a "mask": polygons through its border's pixels, to be filled by the
    even-odd rule. A classifier gives its best five. Taught in :doc:`/doc/yolo/video`.
    """
    found = found[:TOP_CLASSES] if found.whole_photo else found
    classes = found.classes.tolist()
    columns = {
        "class": classes,
        "name": [name_of(index, names) for index in classes],
        "score": _rounded(found.scores, 5),
        "box": _rounded(found.boxes, 2),
        "mask": list(map(_polygons, found.patches)) or None,
        "keypoints": _rounded(found.keypoints, 3),
        "rotated": _rounded(found.rotated, 4),
    }
    present = {key: column for key, column in columns.items() if column is not None}
    return {
        "source": frame.source and str(frame.source),
        "frame": frame.number,
        "height": frame.image.shape[0],
        "width": frame.image.shape[1],
        "detections": [dict(zip(present, row)) for row in zip(*present.values(), strict=True)],
    }


def _rounded(values: np.ndarray | None, digits: int) -> Any:
    return None if values is None else values.astype(np.float64).round(digits).tolist()


def _polygons(patch: Patch) -> list:
    if not patch.pixels.any():
        return []
    pixels, corner = patch.pixels.astype(np.uint8), (patch.left, patch.top)
    borders, _ = cv2.findContours(pixels, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=corner)
    return [border[:, 0].tolist() for border in borders]


def save_drawings(
    results: Iterable[tuple[Frame, Detections]], folder: FilePath, names: Names = None
) -> list[Path]:
    """Writes what `Detector.stream` yields into a folder, drawn, and returns the files.

    A file is named after its source. No file is ever replaced: if bus.jpg is there, the new one
    is bus-2.jpg. A video becomes an MP4 without sound. Taught in :doc:`/doc/yolo/video`.
    """
    folder, written = mkdir(folder), []
    numbers: Counter[str] = Counter()
    with ExitStack() as video:
        previous = None
        for frame, found in results:
            image = draw(frame.image, found, names)
            if previous is None or not _continues(previous, frame):
                video.close()
                written.append(_free_path(folder, frame, numbers))
                if frame.number is not None:
                    write = video.enter_context(_video(written[-1], image.size, frame.fps or 30))
            if frame.number is None:
                with atomic_write(written[-1]) as draft:
                    image.save(draft, quality=95)
            else:
                write(cv2.cvtColor(np.asarray(image), cv2.COLOR_RGB2BGR))
            if frame.last:  # now, so that an error in the next source does not cost this one
                video.close()
            previous = frame
    return written


def _continues(previous: Frame, frame: Frame) -> bool:
    if previous.last or previous.number is None or frame.number is None:
        return False
    return frame.source == previous.source and frame.number > previous.number


def _free_path(folder: Path, frame: Frame, numbers: Counter[str]) -> Path:
    """`numbers` says how far each name has been counted up."""
    source = frame.source or Path("frame")
    photo_suffix = ".png" if source.suffix.lower() == ".png" else ".jpg"
    stem, suffix = source.stem, photo_suffix if frame.number is None else ".mp4"
    while True:
        numbers[stem + suffix] += 1
        number = numbers[stem + suffix]
        path = folder / (f"{stem}{suffix}" if number == 1 else f"{stem}-{number}{suffix}")
        if not os.path.lexists(path):
            return path


@contextmanager
def _video(path: Path, size: tuple[int, int], fps: float) -> Iterator[Callable[[np.ndarray], None]]:
    """A function that adds a BGR frame to the file."""
    with atomic_write(path) as draft:
        codec, count = cv2.VideoWriter.fourcc(*"mp4v"), 0
        writer = cv2.VideoWriter(os.fsencode(draft), cv2.CAP_FFMPEG, codec, round(fps, 2), size)  # type: ignore[call-overload]

        def write(bgr: np.ndarray) -> None:
            nonlocal count
            writer.write(bgr)
            count += 1

        try:
            yield write
        finally:
            writer.release()
        if count_frames(draft) != count:  # OpenCV reports no failure to write
            raise StorageError(
                f"Cannot write all {count} frames of {path}. Check that the disk has room, and "
                "that the frames have one size, of at most 8191 pixels a side."
            )
