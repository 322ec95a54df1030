"""Finding photos in a folder, and reading any of them as upright 8-bit RGB."""

import io
import os
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile

from d2py.errors import InputError

FilePath = str | os.PathLike[str]
Photo = FilePath | bytes | BinaryIO | Image.Image | np.ndarray

# Pillow reads more, but a .psd, .pdf or .ico beside the photos is not one of them.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".gif"),
    *(".tif", ".tiff", ".bmp", ".dib", ".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".pcx", ".qoi"),
)
VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".ogv", ".3gp"),
    *(".mpg", ".mpeg", ".ts", ".mts", ".m2ts"),
)
_PLUG_IN_SUFFIXES = (".heic", ".heif", ".hif", ".jxl")
_UPRIGHT = {  # what each EXIF orientation asks for
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def photo_files(folder: FilePath) -> list[Path]:
    """The photos in a folder, sorted by name. Subfolders, hidden and other files are passed over.

    HEIC and JPEG XL files count once a plug-in for them is registered with Pillow.

    Taught in :doc:`/doc/yolo/preprocessing`.
    """
    folder = Path(folder).expanduser()
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Pass the folder that holds the photos.")
    files = sorted(filter(is_photo, folder.iterdir()))
    if not files:
        raise InputError(
            f"{folder} holds no photo ({', '.join(SUFFIXES)}). Subfolders are not searched. "
            "For HEIC files, call pillow_heif.register_heif_opener() first."
        )
    return files


def is_photo(path: Path) -> bool:
    """Whether a file is named like a photo that Pillow can read, and is not hidden."""
    suffix = path.suffix.lower()
    readable = suffix in SUFFIXES or (suffix in _PLUG_IN_SUFFIXES and suffix in Image.EXTENSION)
    return readable and not path.name.startswith(".") and not path.is_dir()


def read_photo(photo: Photo) -> np.ndarray:
    """A path, bytes, an open file, a Pillow image or an array as RGB: uint8, (height, width, 3).

    EXIF rotation is applied, and transparency is dropped. An array is taken to be RGB, RGBA or
    grey already; OpenCV's BGR frames need `frame[..., ::-1]`.

    Taught in :doc:`/doc/yolo/preprocessing`.
    """
    if isinstance(photo, np.ndarray):
        return _from_array(photo)
    name: object
    file: Any
    if isinstance(photo, str | os.PathLike):
        name, file = str(photo), Path(photo).expanduser()
        if file.suffix.lower() in VIDEO_SUFFIXES:
            raise InputError(f"{name} is a video, not a photo. Pass it to Detector.stream.")
    elif isinstance(photo, bytes | bytearray):
        name, file = "the bytes", io.BytesIO(photo)
    elif isinstance(photo, Image.Image) or hasattr(photo, "read"):
        name, file = getattr(photo, "filename", "") or getattr(photo, "name", photo), photo
    else:
        raise InputError(
            "A photo is a path, a file's bytes, an open file, a Pillow image or an array, not "
            f"{type(photo)}."
        )
    try:
        if isinstance(photo, Image.Image):
            return _from_image(photo)
        with Image.open(file) as image:
            return _from_image(image)
    except Exception as error:  # each of Pillow's decoders fails in its own way
        # Ultralytics patches Pillow to import a plug-in after any failure, which hides the cause.
        cause = error.__context__ if isinstance(error, ImportError) else error
        raise InputError(
            f"Cannot read {name} as a photo: {cause}. Replace it with a whole JPEG or PNG file."
        ) from error


def _from_image(image: Image.Image) -> np.ndarray:
    upright = _upright(image)
    # Pillow would clip 16 bits at 255. It holds those of a PGM file in 32.
    if upright.mode.startswith("I;16") or (upright.mode, image.format) == ("I", "PPM"):
        return _from_array((np.asarray(upright) >> 8).astype(np.uint8))
    if upright.mode in ("I", "F"):
        raise InputError("its 32-bit values have no fixed range")
    if upright.mode == "P":  # straight to RGB, a palette with transparency draws a warning
        upright = upright.convert("RGBA")
    return np.array(upright if upright.mode == "RGB" else upright.convert("RGB"))


def _upright(image: Image.Image) -> Image.Image:
    """Unlike Pillow's `exif_transpose`, this writes no tags back, which fails on a mistyped one."""
    _load(image)
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if isinstance(orientation, bytes):  # typed as a byte, where the standard has a short
        orientation = int.from_bytes(orientation[:1])
    return image.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else image


def _load(image: Image.Image) -> None:
    """Pillow maps an uncompressed TIFF whose name it knows, and then scrambles a turned one."""
    if not isinstance(image, ImageFile.ImageFile):
        return
    name, image.filename = image.filename, ""
    try:
        image.load()  # which turns a TIFF upright, and removes its orientation
    finally:
        image.filename = name


def _from_array(array: np.ndarray) -> np.ndarray:
    check_pixels(array)
    pixels = np.atleast_3d(array)
    if pixels.shape[2] == 3 and pixels.strides[2] < 0:  # a BGR frame, reversed
        # OpenCV makes the contiguous copy ten times faster than NumPy.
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
