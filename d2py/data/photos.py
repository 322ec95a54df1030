"""Finding photos in a folder, and reading any of them as upright 8-bit RGB."""

import os
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from d2py.errors import InputError

FilePath = str | os.PathLike[str]
Photo = FilePath | Image.Image | np.ndarray

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".avif", ".tif", ".tiff", ".gif")


def photo_files(folder: FilePath) -> list[Path]:
    """The photos in a folder, sorted by name. Subfolders, hidden and other files are passed over.

    Taught in :doc:`/doc/yolo/preprocessing`.
    """
    folder = Path(folder).expanduser()
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Pass the folder that holds the photos.")
    files = sorted(
        path
        for path in folder.iterdir()
        if path.suffix.lower() in SUFFIXES and not path.name.startswith(".") and not path.is_dir()
    )
    if not files:
        raise InputError(
            f"{folder} holds no photo ({', '.join(SUFFIXES)}). Subfolders are not searched."
        )
    return files


def read_photo(photo: Photo) -> np.ndarray:
    """A file, a Pillow image or an array as RGB pixels: uint8, of shape (height, width, 3).

    EXIF rotation is applied, and transparency is dropped. An array is taken to be RGB, RGBA or
    grey already; OpenCV's BGR frames need `frame[..., ::-1]`.

    Taught in :doc:`/doc/yolo/preprocessing`.
    """
    if isinstance(photo, np.ndarray):
        return _from_array(photo)
    if not isinstance(photo, str | os.PathLike | Image.Image):
        raise InputError(f"A photo is a path, a Pillow image or an array, not {type(photo)}.")
    try:
        if isinstance(photo, Image.Image):
            return _from_image(photo)
        with Image.open(Path(photo).expanduser()) as image:
            return _from_image(image)
    except Exception as error:  # each of Pillow's decoders fails in its own way
        name = getattr(photo, "filename", "") or photo
        # Ultralytics patches Pillow to import a plug-in after any failure, which hides the cause.
        cause = error.__context__ if isinstance(error, ImportError) else error
        raise InputError(
            f"Cannot read {name} as a photo: {cause}. Replace it with a whole JPEG or PNG file."
        ) from error


def _from_image(image: Image.Image) -> np.ndarray:
    upright = ImageOps.exif_transpose(image)
    if upright.mode in ("I", "F"):
        raise InputError("its 32-bit values have no fixed range")
    if upright.mode.startswith("I;16"):  # Pillow's own conversion would clip at 255
        return _from_array((np.asarray(upright) >> 8).astype(np.uint8))
    if upright.mode == "P":  # straight to RGB, a palette with transparency draws a warning
        upright = upright.convert("RGBA")
    return np.array(upright.convert("RGB"))


def _from_array(array: np.ndarray) -> np.ndarray:
    check_pixels(array)
    pixels = np.atleast_3d(array)
    if pixels.shape[2] == 3 and pixels.strides[2] < 0:  # NumPy would be ten times slower
        return cv2.cvtColor(pixels[..., ::-1], cv2.COLOR_BGR2RGB)
    return np.repeat(pixels, 3, axis=2) if pixels.shape[2] == 1 else pixels[..., :3]


def check_pixels(array: np.ndarray) -> None:
    """Refuse what is not an 8-bit image with its channels last."""
    if not isinstance(array, np.ndarray):
        raise InputError(f"Expected an array, not {type(array)}. Read it with read_photo first.")
    channels_last = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
    if array.dtype != np.uint8 or not channels_last or array.size == 0:
        raise InputError(
            f"An image is a uint8 array of shape (height, width) or (height, width, 1, 3 or 4), "
            f"with values from 0 to 255, but this one is {array.dtype} of shape {array.shape}."
        )
