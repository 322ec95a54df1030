"""Real architectures load, build and match PyTorch. Narrow ones, on small photos, are enough."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import timm
import torch
from onnxruntime import quantization
from torch import nn
from torchvision.models.segmentation.deeplabv3 import DeepLabHead

import d2py
from d2py.book import models
from d2py.frontend import run_onnx
from tests.frontend.models import assert_same, check, graph_model, normal

SIZE = (64, 96)
PHOTOS = models.photo_batch(*SIZE)


class UNet(nn.Module):
    """Two levels of U-Net under DeepLab's head."""

    def __init__(self):
        super().__init__()
        self.down, self.bottom = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 16, 3, 1, 1)
        self.up, self.head = nn.ConvTranspose2d(16, 8, 2, 2), DeepLabHead(16, 5, (2, 4))

    def forward(self, x):
        skip = self.down(x).relu()
        up = self.up(self.bottom(nn.functional.max_pool2d(skip, 2)).relu())
        scores = self.head(torch.cat([up, skip], 1))
        return nn.functional.interpolate(scores, x.shape[2:], mode="bilinear")


NETS = {
    "MobileNetV2": lambda: timm.models.efficientnet._gen_mobilenet_v2("mobilenetv2_035", 0.35, 0.3),
    "MobileNetV3": lambda: timm.create_model("tf_mobilenetv3_small_075"),  # with SAME padding
    "EfficientNet": lambda: timm.create_model("test_efficientnet"),
    "ResNet": lambda: timm.create_model("test_resnet"),
    "ConvNeXt": lambda: timm.create_model("test_convnext", ls_init_value=1.0),
    "ViT": lambda: timm.create_model("test_vit", img_size=SIZE, depth=2, init_values=1.0),
    "U-Net": UNet,
}


def assert_matches(model, reference):
    first, second = (reference(PHOTOS[i : i + 1]) for i in (0, 1))
    assert np.abs(first[0] - second[0]).max() > 0.01, "the reference must depend on its input"
    assert_same(model(PHOTOS[:1]), first, 1e-3)


@pytest.mark.parametrize("family", NETS)
def test_module(family):
    torch.manual_seed(0)
    net = models.settle(NETS[family](), PHOTOS)
    model = d2py.build(d2py.load(net, {"images": (1, 3, *SIZE)}), threads=1)
    assert_matches(model, lambda x: [net(torch.from_numpy(x)).detach().numpy()])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("yolov5n", {"opset": 12}),
        ("yolov8n-pose", {"dynamic": True}),
        ("yolo11n-seg", {}),
        ("yolo26n-pose", {"nms": False}),  # the head that ranks its own boxes
    ],
)
def test_yolo(name, options):
    path, shapes = models.yolo_file(name, size=SIZE, simplify=False, **options), (1, 3, *SIZE)
    model = d2py.build(d2py.load(path, {"images": shapes}), threads=1)
    source = onnx.load(path)

    def reference(x):
        return run_onnx(source, {"images": x})

    if "nms" not in options:
        assert_matches(model, reference)
        return
    # Boxes whose scores are nearly equal may change places, so match each to its nearest.
    (got,), (wanted,) = model(PHOTOS[:1])[0], reference(PHOTOS[:1])[0]
    np.testing.assert_allclose(got[:, 4], wanted[:, 4], atol=1e-4)
    assert np.abs(wanted[:50, None] - got).max(axis=2).min(axis=1).max() < 1e-2


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("activations", ["QInt8", "QUInt8"])
def test_onnx_runtimes_qdq_files_run_on_integer_kernels(per_channel, activations, tmp_path):
    feeds, path = {"x": normal(1, 3, 8, 10)}, tmp_path / "qdq.onnx"
    source = graph_model(
        "a = Conv(x, w, bias) b = Relu(a) c = GlobalAveragePool(b) d = Flatten(c) "
        "y = Gemm<transB=1>(d, dense)",
        feeds,
        {"w": normal(8, 3, 3, 3), "bias": normal(8), "dense": normal(5, 8)},
    )
    quantization.quantize_static(
        onnx.shape_inference.infer_shapes(source),
        path,
        SimpleNamespace(get_next=iter([feeds, None]).__next__),
        per_channel=per_channel,
        activation_type=quantization.QuantType[activations],
    )
    mod = check(onnx.load(path), **feeds)
    kernels = [step.kernel for step in d2py.cpu.plan(mod) if step.multiply_adds]
    assert kernels == ["conv_int8", "matmul_int8"]
