"""The models that several pages share, with trained or seeded weights."""

import set_env

import contextlib
import hashlib
import io
import warnings
from collections.abc import Container, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from d2py.book import scratch
from d2py.book.assets import PHOTOS, asset, photo
from d2py.utils.file import atomic_write

Trained = bool | Literal["detector"]


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hide the warnings and progress reports that exporters print. Errors still get through."""
    sink = io.StringIO()
    with (
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(sink),
        contextlib.redirect_stderr(sink),
    ):
        yield


def photo_batch(height: int, width: int) -> np.ndarray:
    """The six free photos, stretched to one size: float32 NCHW, RGB from 0 to 1."""
    images = [Image.open(photo(name)).convert("RGB").resize((width, height)) for name in PHOTOS]
    return np.ascontiguousarray(np.array(images).transpose(0, 3, 1, 2), "float32") / 255


def settle(net: Any, batch: np.ndarray, keep: Container[str] = ()) -> Any:
    """Give an untrained network's batch norms seeded scales and the statistics of `batch`.

    Without them the signal fades layer by layer, and any two inputs give the same output.
    Changes `net`, but for the layers named in `keep`, and returns it in eval mode.
    """
    import torch

    generator = torch.Generator().manual_seed(set_env.SEED)
    layers = [layer for name, layer in net.named_modules() if name not in keep]
    norms = [m for m in layers if isinstance(m, torch.nn.modules.batchnorm._BatchNorm)]
    net.eval()
    with torch.no_grad():
        for norm in norms:
            # Small scales and positive shifts keep a deep random network from amplifying noise.
            norm.weight.uniform_(0.3, 0.7, generator=generator)
            norm.bias.uniform_(0.0, 0.8, generator=generator)
            norm.reset_running_stats()
            norm.train().momentum = 1.0
        net(torch.from_numpy(batch))
    for norm in norms:
        norm.momentum = 0.1
    return net.eval()


def classifier(name: str, trained: bool = True, **options: Any) -> Any:
    """A timm classifier in eval mode. Trained weights are the asset `name + ".safetensors"`."""
    import timm

    if trained:
        weights = {"file": str(asset(f"{name}.safetensors"))}
        return timm.create_model(name, True, pretrained_cfg_overlay=weights, **options).eval()
    with _seeded():
        net = timm.create_model(name, **options)
    return settle(net, photo_batch(*net.pretrained_cfg["input_size"][1:]))


def yolo(name: str = "yolo11n", trained: Trained = False) -> Any:
    """An `ultralytics.YOLO`, whose `.model` is the PyTorch module.

    `name` is any of Ultralytics' architectures, such as "yolov8n-seg"; "-relu" at its end puts
    ReLU in place of SiLU. Trained weights are the asset `name + ".pt"`. With
    `trained="detector"`, a model such as "yolo11n-seg" gets the trained weights of "yolo11n", and
    only its branches for masks, keypoints or angles are seeded.
    """
    import torch
    from ultralytics import YOLO

    if trained is True:
        model = YOLO(asset(f"{name}.pt"))
        model.model.eval()
        return model
    with _seeded():
        model = YOLO(name.removesuffix("-relu") + ".yaml")
    for layer in list(model.model.modules()):
        if name.endswith("-relu") and isinstance(getattr(layer, "act", None), torch.nn.SiLU):
            layer.act = torch.nn.ReLU()
    for key, bias in model.model.model[-1].named_parameters():
        if "cv3" in key and key.endswith(".2.bias"):
            bias.data.fill_(-2.0)  # the initial bias puts every score below any tolerance
    weights = {}
    if trained == "detector":
        detector = yolo(name.partition("-")[0], trained=True)
        weights, model.model.names = detector.model.state_dict(), detector.names
        model.model.load_state_dict(weights, strict=False)
    settle(model.model, photo_batch(192, 192), keep={key.rpartition(".")[0] for key in weights})
    return model


def yolo_file(
    name: str = "yolo11n",
    trained: Trained = False,
    size: tuple[int, int] = (640, 640),
    format: str = "onnx",
    **options: Any,
) -> Path:
    """`yolo(name, trained)` as Ultralytics exports it, "onnx" or "torchscript", exported once.

    `size` is (height, width). `options` go to `YOLO.export`: opset, simplify, dynamic, batch...
    """
    recipe = [name, trained, size, sorted(options.items()), Path(__file__).read_bytes()]
    recipe += [metadata.version(package) for package in ("torch", "ultralytics-opencv-headless")]
    if trained:
        weights = name.partition("-")[0] if trained == "detector" else name
        recipe.append(hashlib.sha256(asset(f"{weights}.pt").read_bytes()).digest())
    digest = hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]
    path = scratch(f"models/{digest}") / f"{name}.{format}"
    if not path.exists():
        with atomic_write(path) as draft, quiet():
            model = yolo(name, trained)
            model.model.pt_path = str(draft.with_suffix(".pt"))  # the export is put beside this
            model.export(format=format, imgsz=size, **options)
    return path


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    """The same weights whatever was drawn before, and no effect on what is drawn after."""
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(set_env.SEED)
        yield
