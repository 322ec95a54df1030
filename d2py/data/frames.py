"""Photos, folders and videos as one sequence of frames."""

import math
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from d2py.data.photos import VIDEO_SUFFIXES, Photo, is_photo
from d2py.errors import InputError

Source = Photo | cv2.VideoCapture
_USUAL_FPS = 30.0  # for a video that states no rate


class Frame(NamedTuple):
    """A photo, or one frame of a video. Taught in :doc:`/doc/yolo/video`."""

    source: Path | None
    """The file, or None for what came from memory or from a camera."""
    number: int | None
    """From 0 in each video, and None for a photo."""
    image: np.ndarray
    """Upright RGB pixels: uint8 of shape (height, width, 3)."""
    fps: float | None = None
    last: bool = False
    """Whether a video file ends with it."""


def is_video(source: Source) -> bool:
    """Whether a source is an open capture, or a file that is named like a video."""
    named = isinstance(source, Path) and source.suffix.lower() in VIDEO_SUFFIXES
    return named or isinstance(source, cv2.VideoCapture)


def list_sources(sources: Source | Iterable[Source]) -> Iterable[Source]:
    """The sources, with each folder's photos and videos in its place.

    A list is checked at once, so that a typing mistake costs no work. An iterator stays lazy.
    """
    is_one = isinstance(sources, str | bytes | bytearray | np.ndarray | Image.Image)
    if is_one or hasattr(sources, "read") or not isinstance(sources, Iterable):
        return _expanded(sources)
    each = (file for source in sources for file in _expanded(source))
    return each if isinstance(sources, Iterator) else list(each)


def count_frames(source: Source) -> int:
    """How many frames a source says that it has, which for a video may be an estimate."""
    if not (isinstance(source, Path) and is_video(source)):
        return 1
    capture = _open(source)
    count = max(int(capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)
    capture.release()
    return count


def video_frames(video: Path | cv2.VideoCapture) -> Iterator[Frame]:
    """Each frame of a file or of an open capture, read when it is asked for."""
    path, capture = (video, _open(video)) if isinstance(video, Path) else (None, video)
    try:
        fps = capture.get(cv2.CAP_PROP_FPS)
        fps = fps if 0 < fps < math.inf else _USUAL_FPS
        number, reached, more = 0, 0.0, capture.grab()
        while more and (bgr := capture.retrieve()[1]) is not None:
            reached = max(capture.get(cv2.CAP_PROP_POS_MSEC) / 1000, number / fps)
            rgb = cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB, dst=bgr)
            if path:
                more = capture.grab()
                yield Frame(path, number, rgb, fps, last=not more)
            else:  # a camera's frame should not wait for the next
                yield Frame(None, number, rgb, fps)
                more = capture.grab()
            number += 1
        if number == 0:
            raise InputError(
                f"Cannot read a frame from {path or 'the capture'}: it is damaged, empty, or in a "
                "format that OpenCV lacks. Copy it again, or convert it to H.264 in an MP4 file."
            )
        # Only a warning: some formats state the length of their sound, which may last longer.
        length = capture.get(cv2.CAP_PROP_FRAME_COUNT) / fps
        if path and length - reached > max(0.5, 2 / fps):
            cause = f"{path} states {length:.1f} s, but its frames end at {reached:.1f} s."
            warnings.warn(f"{cause} It may be cut short.", stacklevel=2)
    finally:
        if path:
            capture.release()


def _open(path: Path) -> cv2.VideoCapture:
    # FFmpeg would take the start of a relative name such as "12:30.mp4" for a protocol.
    capture = cv2.VideoCapture(os.fsencode(path.absolute()), cv2.CAP_FFMPEG)  # type: ignore[call-overload]
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # a phone stores its frames on their side
    return capture


def _expanded(source: object) -> list:
    if not isinstance(source, str | os.PathLike):
        return [source]
    path = Path(source).expanduser()
    if not path.exists():
        raise InputError(f"There is no file or folder {source}. Check the path.")
    if not path.is_dir():
        return [path]
    shown = (file for file in path.iterdir() if not (file.name.startswith(".") or file.is_dir()))
    if files := sorted(file for file in shown if is_photo(file) or is_video(file)):
        return files
    raise InputError(f"{path} holds no photo or video. Subfolders are not searched.")
