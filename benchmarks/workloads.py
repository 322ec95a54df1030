"""What is timed: each model's source, and the samples that calibrate and feed it."""

import glob
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from shutil import copyfile
from typing import Any, ClassVar

import numpy as np

from d2py.book import models
from d2py.book.assets import PHOTOS, asset, imagenet_sample, photo
from d2py.data import InputSpec, read_photo
from d2py.errors import InputError

Samples = Sequence[Mapping[str, np.ndarray]]
CALIBRATION_PHOTOS = 100


@dataclass(frozen=True)
class Workload:
    """A model at one input size."""

    name: str
    has_torch: ClassVar[bool] = False

    def export(self, path: Path) -> None:
        """Write the model as .onnx or, if `has_torch`, as .torchscript, by the path's suffix."""
        raise NotImplementedError

    def samples(self, onnx_file: Path) -> Samples:
        """Inputs for the quantizers to calibrate on."""
        raise NotImplementedError

    def inputs(self, onnx_file: Path) -> list[np.ndarray]:
        """The input that is checked and timed."""
        return list(self.samples(onnx_file)[0].values())

    @property
    def files(self) -> list[Path]:
        """The files that the export is made from."""
        return [Path(models.__file__)]


@dataclass(frozen=True)
class Yolo(Workload):
    """One of Ultralytics' architectures, as Ultralytics exports it."""

    architecture: str
    size: tuple[int, int]
    trained: bool = False
    has_torch = True

    @property
    def spec(self) -> InputSpec:
        """The model's input."""
        return InputSpec("images", *self.size)

    def export(self, path: Path) -> None:
        copyfile(
            models.yolo_file(self.architecture, self.trained, self.size, path.suffix[1:]), path
        )

    def samples(self, onnx_file: Path) -> Samples:
        if self.trained:
            return self.spec.batches(asset("coco128_yolo") / "images/train2017", CALIBRATION_PHOTOS)
        return self.spec.batches(map(photo, PHOTOS))

    def inputs(self, onnx_file: Path) -> list[np.ndarray]:
        return [self.spec.preprocess(photo("bus"))]


@dataclass(frozen=True)
class PhotoToBoxes(Workload):
    """A detector with its pre- and post-processing, from a decoded photo of 810x1080 pixels."""

    detector: Yolo

    def inputs(self, onnx_file: Path) -> list[np.ndarray]:
        return [read_photo(photo("bus"))]


@dataclass(frozen=True)
class Network(Workload):
    """One of timm's classifiers, or "unet"."""

    architecture: str
    size: tuple[int, int] = (224, 224)
    trained: bool = False
    batch: int = 1
    has_torch = True

    def export(self, path: Path) -> None:
        import onnxslim
        import torch

        if self.architecture == "unet":
            net = models.settle(_unet(), models.photo_batch(*self.size))
        else:
            net = models.classifier(self.architecture, self.trained)
        example = torch.zeros(self.batch, 3, *self.size)
        if path.suffix == ".torchscript":
            torch.jit.trace(net, example, check_trace=False).save(path)
        else:
            torch.onnx.export(net, example, path, input_names=["images"], dynamo=False)
            onnxslim.slim(str(path), str(path))

    def samples(self, onnx_file: Path) -> Samples:
        if self.trained:
            photos = [path for path, _ in imagenet_sample()][::5][:CALIBRATION_PHOTOS]
            return InputSpec.imagenet("images", *self.size).batches(photos)
        images = models.photo_batch(*self.size)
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


_YOLO11N = Yolo("yolo11n", "yolo11n", (640, 640), trained=True)
SUITES: dict[str, list[Workload]] = {
    "book": [
        _YOLO11N,
        Yolo("yolov5n", "yolov5n-relu", (384, 640)),
        Network("mobilenetv3", "mobilenetv3_small_100.lamb_in1k", trained=True),
        Network("resnet18", "resnet18.a1_in1k", trained=True),
        OnnxAsset("nanotrack-head", Path("nanotrack_head.onnx")),
        PhotoToBoxes("photo-to-boxes", _YOLO11N),
    ],
    "others": [
        Yolo("yolov8s-416", "yolov8s", (416, 416)),
        Yolo("yolo11n-seg-352x480", "yolo11n-seg", (352, 480)),
        Yolo("yolo11n-1280", "yolo11n", (1280, 1280)),
        Network("efficientnet-b0", "efficientnet_b0"),
        Network("regnety-800mf", "regnety_008"),
        Network("unet-256", "unet", (256, 256)),
        Network("mobilenetv2-199x257", "mobilenetv2_100", (199, 257)),
        Network("resnet18-batch8", "resnet18", batch=8),
    ],
}
