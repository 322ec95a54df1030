"""What a model expects of its input, and how a photo becomes that."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, islice
from numbers import Integral
from typing import Any, TypeVar

import cv2
import numpy as np
from PIL import Image

from d2py.data.letterbox import LetterBox, Placement
from d2py.data.photos import FilePath, Photo, photo_files, read_photo
from d2py.errors import InputError

_FROM_RGB = {"RGB": None, "BGR": cv2.COLOR_RGB2BGR, "L": cv2.COLOR_RGB2GRAY}
_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
_OTHER_NAMES = {"GREY": "L", "GRAY": "L"}

Item = TypeVar("Item")


def spread(items: Iterable[Item], count: int | None) -> list[Item]:
    """`count` of the items, evenly spaced and in their order; all of them if `count` is None.

    Neighbours in a folder are often one class or one scene, so the first few stand for little. An
    iterator may never end, as a camera's frames do not, so it gives its first `count`.
    Taught in :doc:`/doc/quantization/calibration`.
    """
    if count is None:
        return list(items)
    if not isinstance(count, Integral) or count < 1:
        raise InputError(f"count is a whole number from 1 up, or None for all photos: {count!r}.")
    if not isinstance(items, Collection) or len(items) <= count:
        return list(islice(items, count))
    listed = list(items)
    return [listed[index * len(listed) // count] for index in range(count)]


@dataclass(frozen=True)
class InputSpec:
    """A model's image input: `(pixels - mean) / std`, as float32 of shape (1, C, height, width).

    `mode` is "RGB", "BGR" or "L" (grey). `mean` and `std` are in pixel units, 0 to 255: one
    number, or one for each channel in `mode`'s order. The photo is letterboxed, unless `crop`
    is given: then it is resized so that its central `crop` share fills the input, as classifiers
    expect. With `stretch` it fills the input and loses its proportions, as RT-DETR expects.
    `resample`, "bilinear" or "bicubic", names the Pillow filter that crops or stretches. Without
    it a crop is bicubic, and a stretch is OpenCV's bilinear one, which does not smooth first.

    Taught in :doc:`/doc/yolo/preprocessing`.
    """

    name: str = "images"
    height: int = 640
    width: int = 640
    mode: str = "RGB"
    mean: float | Sequence[float] = 0
    std: float | Sequence[float] = 255
    crop: float | None = None
    stretch: bool = False
    resample: str | None = None

    def __post_init__(self) -> None:
        mode = _OTHER_NAMES.get(self.mode.upper(), self.mode.upper())
        if mode not in _FROM_RGB:
            raise InputError(f"mode is 'RGB', 'BGR' or 'L' (grey), not {self.mode!r}.")
        object.__setattr__(self, "mode", mode)
        for label, values in (("mean", self.mean), ("std", self.std)):
            if (
                np.shape(values) not in ((), (1,), (self.channels,))
                or not np.isfinite(values).all()
            ):
                raise InputError(f"{label} needs one number, or one a channel of {mode}: {values}.")
            plain = np.asarray(values).tolist()  # so that specs compare, hash and go into JSON
            object.__setattr__(self, label, tuple(plain) if np.ndim(values) else plain)
        if np.min(self.std) < 1:
            raise InputError(
                f"std={self.std} is below 1, but mean and std are in pixel units, 0 to 255. "
                "Multiply values that were meant for pixels from 0 to 1 by 255."
            )
        if self.crop is not None and not 0 < self.crop <= 1:
            raise InputError(f"crop is a share above 0 and up to 1, such as 0.875: {self.crop}.")
        if self.stretch and self.crop is not None:
            raise InputError("A photo is cropped or stretched, not both. Drop crop or stretch.")
        if self.resample and (self.resample not in _FILTERS or not (self.crop or self.stretch)):
            raise InputError(
                f"resample is 'bilinear' or 'bicubic', and goes with crop or stretch: {self}."
            )
        self.place((1, 1))  # refuses a bad size now, rather than at the first photo

    @classmethod
    def imagenet(
        cls, name: str = "images", height: int = 224, width: int = 224, crop: float = 0.875
    ) -> "InputSpec":
        """The input of most classifiers that were trained on ImageNet."""
        mean, std = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
        return cls(name, height, width, "RGB", mean, std, crop)

    @property
    def channels(self) -> int:
        """The number of colour channels."""
        return 1 if self.mode == "L" else 3

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The shape of what `preprocess` returns."""
        return (1, self.channels, self.height, self.width)

    @property
    def offset(self) -> np.ndarray:
        """What is subtracted from each channel."""
        return np.full(self.channels, self.mean, np.float32)

    @property
    def scale(self) -> np.ndarray:
        """What each channel is then multiplied by."""
        return 1 / np.full(self.channels, self.std, np.float32)

    def sized_for(self, name: str, shape: Sequence[int], dtype: str) -> "InputSpec":
        """This spec with the name, height and width of a model's input, of floats or of pixels."""
        channel_axis = 3 if dtype == "uint8" else 1
        if len(shape) != 4 or shape[channel_axis] != self.channels:
            raise InputError(
                f"Input {name!r} is {dtype} of shape {tuple(shape)}, which is no batch of "
                f"{self.mode} images: float (batch, {self.channels}, height, width), or uint8 with "
                "the channels last. Check the spec's mode."
            )
        height, width = shape[1:3] if dtype == "uint8" else shape[2:]
        return replace(self, name=name, height=int(height), width=int(width))

    @cached_property
    def _letterbox(self) -> LetterBox:
        return LetterBox((self.height, self.width))

    def place(self, shape: Sequence[int]) -> Placement:
        """Where a photo of this shape lies on the input; its `to_photo` takes boxes back."""
        letterboxed = self._letterbox.place(shape)
        if self.stretch:
            return replace(letterboxed, resized=letterboxed.canvas, corner=(0, 0))
        if self.crop is None:
            return letterboxed
        height, width = shape[:2]
        rows, columns = int(self.height / self.crop), int(self.width / self.crop)
        resized = (max(rows, columns * height // width), max(columns, rows * width // height))
        corner = (round((self.height - resized[0]) / 2), round((self.width - resized[1]) / 2))
        return Placement((height, width), resized, letterboxed.canvas, corner)

    def pixels(self, photo: Photo) -> np.ndarray:
        """The photo fitted to the input but not yet normalized: uint8 of shape (1, H, W, C).

        A model takes this in place of `preprocess`'s result after `d2py.graph.fold_input`.
        """
        rgb = read_photo(photo)
        if self.crop or self.resample:
            fitted = self._filtered(rgb)
        elif self.stretch:
            fitted = cv2.resize(rgb, (self.width, self.height), interpolation=cv2.INTER_LINEAR)
        else:
            fitted = self._letterbox(rgb)
        if (conversion := _FROM_RGB[self.mode]) is not None:
            fitted = cv2.cvtColor(fitted, conversion)
        return fitted.reshape(1, self.height, self.width, self.channels)

    def preprocess(self, photo: Photo) -> np.ndarray:
        """The photo as the model's input: contiguous float32 of shape (1, C, H, W)."""
        tensor = np.empty(self.shape, np.float32)
        planes = cv2.split(self.pixels(photo)[0])
        for out, plane, offset, scale in zip(
            tensor[0], planes, self.offset, self.scale, strict=True
        ):
            np.subtract(plane, offset, out=out)
            out *= scale
        return tensor

    def batches(
        self, photos: FilePath | Iterable[Photo], count: int | None = None, batch: int = 1
    ) -> Sequence[dict[str, np.ndarray]]:
        """`{name: array}` for `count` photos, `spread` over a folder, by name, or over a list.

        Each array holds `batch` photos, and the last is filled up with the first photos again.
        A photo is read when its turn comes, so memory does not grow with their number.
        """
        if not isinstance(batch, Integral) or batch < 1:
            raise InputError(f"batch is a whole number from 1 up, not {batch!r}.")
        found = photo_files(photos) if isinstance(photos, str | os.PathLike) else photos
        chosen = spread(found, count)
        again = cycle(chosen)
        return _Batches(self, [list(islice(again, batch)) for _ in range(0, len(chosen), batch)])

    def _filtered(self, rgb: np.ndarray) -> np.ndarray:
        placement = self.place(rgb.shape)
        height, width = placement.canvas
        window = placement.to_photo(np.array([0, 0, width, height])).tolist()
        # Pillow filters before it shrinks, as the classifiers' training pipelines do.
        resample = _FILTERS[self.resample or "bicubic"]
        return np.array(Image.fromarray(rgb).resize((width, height), resample, window))


@dataclass(frozen=True)
class _Batches(Sequence):
    spec: InputSpec
    groups: list[list[Photo]]

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return _Batches(self.spec, self.groups[index])
        return {self.spec.name: np.concatenate(list(map(self.spec.preprocess, self.groups[index])))}
