"""What is timed: each model's source, and the samples that calibrate and feed it.

Processes whose imports are timed read this file, so it imports PyTorch only where it exports.
"""

import glob
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from shutil import copyfile
from typing import Any, ClassVar, Literal

import cv2
import numpy as np

from d2py.book.assets import PHOTOS, asset, imagenet_sample, photo
from d2py.data import InputSpec, photo_files
from d2py.errors import InputError

Samples = Sequence[Mapping[str, np.ndarray]]
Size = tuple[int, int]
CALIBRATION_PHOTOS = 100


def calibration_folder() -> Path:
    """The photos that trained detectors are calibrated on."""
    return asset("coco128_yolo") / "images/train2017"


@dataclass(frozen=True)
class Workload:
    """A model at one input size."""

    name: str
    transformer: bool = field(default=False, kw_only=True)
    has_torch: ClassVar[bool] = False

    def export(self, path: Path) -> None:
        """Write the model as .onnx or, if `has_torch`, as .torchscript, by the path's suffix."""
        raise NotImplementedError

    def samples(self, onnx_file: Path) -> Samples:
        """Inputs for the quantizers to calibrate on."""
        raise NotImplementedError

    def feeds(self, onnx_file: Path) -> list[list[np.ndarray]]:
        """The inputs of each call that is checked and timed."""
        return [list(self.samples(onnx_file)[0].values())]

    @property
    def shape_sets(self) -> list[Any]:
        """The `shapes` of each module that d2py builds."""
        return [None]

    @property
    def files(self) -> list[Path]:
        """The user's files that the export is made from."""
        return []


@dataclass(frozen=True)
class Yolo(Workload):
    """One of Ultralytics' architectures, as Ultralytics exports it."""

    architecture: str
    size: Size
    trained: bool | Literal["detector"] = False
    has_torch: ClassVar[bool] = True

    @property
    def spec(self) -> InputSpec:
        """The model's input."""
        return InputSpec("images", *self.size)

    def export(self, path: Path, **options: Any) -> None:
        from d2py.book.models import yolo_file

        kind = path.suffix[1:]
        copyfile(yolo_file(self.architecture, self.trained, self.size, kind, **options), path)

    def samples(self, onnx_file: Path) -> Samples:
        if self.trained:
            return self.spec.batches(calibration_folder(), CALIBRATION_PHOTOS)
        return self.spec.batches(map(photo, PHOTOS))

    def feeds(self, onnx_file: Path) -> list[list[np.ndarray]]:
        return [[self.spec.preprocess(photo("bus"))]]


@dataclass(frozen=True)
class ChangingShapes(Yolo):
    """A YOLO exported with open sizes. Calls take `size` and `others` in turn, and then `new`."""

    others: tuple[Size, ...] = ()
    new: Size = (480, 640)
    has_torch = False

    @property
    def at_new_shape(self) -> "ChangingShapes":
        """The same export, for the shape that nobody has prepared for."""
        return replace(self, name=f"{self.name}-new", size=self.new, others=())

    @property
    def shape_sets(self) -> list[Any]:
        return [{"images": (1, 3, *size)} for size in (self.size, *self.others)]

    def export(self, path: Path, **options: Any) -> None:
        Yolo.export(replace(self, size=(640, 640)), path, dynamic=True)

    def feeds(self, onnx_file: Path) -> list[list[np.ndarray]]:
        specs = (InputSpec("images", *size) for size in (self.size, *self.others))
        return [[spec.preprocess(photo("bus"))] for spec in specs]


@dataclass(frozen=True)
class FileToResults(Workload):
    """A detector with all that surrounds it: reading, decoding, pre- and post-processing."""

    detector: Yolo
    source: Literal["photo.jpg", "folder", "video.mp4"]
    frames: int

    @property
    def has_masks(self) -> bool:
        """Whether the detector finds masks too."""
        return self.detector.architecture.endswith("-seg")

    def export(self, path: Path) -> None:
        """Write the photo, the folder of photos or the video."""
        if self.source == "photo.jpg":
            copyfile(photo("bus"), path)
        elif self.source == "folder":
            path.mkdir()
            for file in photo_files(asset("coco128_yolo") / "images/val2017")[: self.frames]:
                copyfile(file, path / file.name)
        else:
            scene: Any = cv2.imread(str(photo("zidane")))
            scene = cv2.resize(scene, (1280 + 4 * self.frames, 720 + 2 * self.frames))
            video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 30, (1280, 720))
            for index in range(self.frames):  # the camera pans
                video.write(scene[2 * index :, 4 * index :][:720, :1280].copy())
            video.release()


@dataclass(frozen=True)
class Network(Workload):
    """One of timm's classifiers, or "unet". `options` go to timm, and `scaling` to the spec."""

    architecture: str
    size: Size = (224, 224)
    trained: bool = False
    batch: int = 1
    options: Mapping[str, Any] = field(default_factory=dict)
    scaling: Mapping[str, Any] = field(default_factory=dict)
    has_torch = True

    @property
    def spec(self) -> InputSpec:
        """The trained model's input."""
        return replace(InputSpec.imagenet("images", *self.size), **self.scaling)

    def export(self, path: Path) -> None:
        import onnxslim
        import torch

        from d2py.book import models

        if self.architecture == "unet":
            torch.manual_seed(0)
            net = models.settle(_unet(), models.photo_batch(*self.size))
        else:
            net = models.classifier(self.architecture, self.trained, **self.options)
        example = torch.zeros(self.batch, 3, *self.size)
        with models.quiet():
            if path.suffix == ".torchscript":
                torch.jit.trace(net, example, check_trace=False).save(path)
            else:
                torch.onnx.export(net, example, path, input_names=["images"], dynamo=False)
                onnxslim.slim(str(path), str(path))

    def samples(self, onnx_file: Path) -> Samples:
        if self.trained:
            photos = [path for path, _ in imagenet_sample()][::5][:CALIBRATION_PHOTOS]
            return self.spec.batches(photos)
        from d2py.book.models import photo_batch

        images = photo_batch(*self.size)
        picks = np.arange(len(images))[:, None] + np.arange(self.batch)
        return [{"images": images.take(pick, axis=0, mode="wrap")} for pick in picks]


@dataclass(frozen=True)
class OnnxFile(Workload):
    """Any ONNX file, with `shapes` for the inputs that it leaves open. Its input is noise."""

    path: Path
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)

    @property
    def files(self) -> list[Path]:
        path = self.path.resolve()
        return [path, *path.parent.glob(f"{glob.escape(path.stem)}*data")]  # and external weights

    def export(self, path: Path) -> None:
        import onnx
        import onnxslim

        model = onnx.load(self.files[0])
        inputs = _inputs(model)
        if unknown := self.shapes.keys() - inputs.keys():
            raise InputError(f"{self.path} has the inputs {list(inputs)}, not {sorted(unknown)}.")
        for name, tensor in inputs.items():
            for axis, size in zip(tensor.shape.dim, self.shapes.get(name, ())):
                axis.dim_value = size
            if not all(axis.dim_value > 0 for axis in tensor.shape.dim):
                raise InputError(f"Fix the open axes of {name!r} with --shape {name}=1,3,H,W.")
        onnx.save(onnxslim.slim(model), path)

    def samples(self, onnx_file: Path) -> Samples:
        import onnx

        inputs, random = _inputs(onnx.load(onnx_file)), np.random.default_rng(0)

        def noise(tensor: Any) -> np.ndarray:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            values = random.random([axis.dim_value for axis in tensor.shape.dim])
            return (values * (256 if dtype == np.uint8 else 1)).astype(dtype)

        return [{name: noise(tensor) for name, tensor in inputs.items()} for _ in range(8)]


@dataclass(frozen=True)
class OnnxAsset(OnnxFile):
    """An ONNX file from the book's assets."""

    @property
    def files(self) -> list[Path]:
        return [asset(self.path.name)]


def _inputs(model: Any) -> dict[str, Any]:
    weights = {tensor.name for tensor in model.graph.initializer}
    return {arg.name: arg.type.tensor_type for arg in model.graph.input if arg.name not in weights}


def _unet() -> Any:
    import torch
    from torch import nn

    def block(before: int, after: int) -> nn.Module:
        first, second = (nn.Conv2d(size, after, 3, padding=1) for size in (before, after))
        norms = nn.BatchNorm2d(after), nn.BatchNorm2d(after)
        return nn.Sequential(first, norms[0], nn.ReLU(), second, norms[1], nn.ReLU())

    class Level(nn.Module):
        def __init__(self, width: int, depth: int) -> None:
            super().__init__()
            below = [Level(2 * width, depth - 1)] if depth > 1 else []
            up = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
            self.detour = nn.Sequential(nn.MaxPool2d(2), block(width, 2 * width), *below, up)
            self.merge = block(2 * width, width)

        def forward(self, x: Any) -> Any:
            return self.merge(torch.cat([x, self.detour(x)], 1))

    return nn.Sequential(block(3, 16), Level(16, depth=4), nn.Conv2d(16, 2, 1))
