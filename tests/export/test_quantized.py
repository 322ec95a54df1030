import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import d2py
from d2py.book import models
from d2py.data import InputSpec, read_coco_sample
from d2py.vision import Detector, mean_average_precision
from tests.export.toys import SAMPLES, SHAPE, Blocks


@pytest.fixture(scope="module")
def mod():
    return d2py.load(Blocks(), {"x": SHAPE})


@pytest.fixture(scope="module", params=["cpu", "accelerator"])
def quantized(request, mod):
    """A quantized module, and what its integer kernels give."""
    options = {"integer_only": False, "protect": False, "check": False, "progress": False}
    qmod = d2py.quantize(mod, SAMPLES, preset=request.param, **options)
    return qmod, d2py.build(qmod)(**SAMPLES[0])[0]


def session_for(path):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # AVX2 would saturate
    return onnxruntime.InferenceSession(path, options)


def assert_rounds_alike(found, expected):
    """Far closer than float is: all but a few ties are rounded the same way."""
    exact = Blocks()(torch.tensor(SAMPLES[0]["x"]))[0].detach().numpy()
    assert np.abs(found - expected).mean() < 0.25 * np.abs(exact - expected).mean()


def test_pytorch_simulates_the_rounding_and_passes_gradients(quantized):
    qmod, expected = quantized
    net = d2py.to_torch(qmod)
    features, scores = net(torch.tensor(SAMPLES[0]["x"]))
    assert_rounds_alike(features.detach().numpy(), expected)
    scores[0, 0].backward()
    assert len(list(net.parameters())) == len(list(Blocks().parameters()))
    assert all(parameter.grad.abs().sum() > 0 for parameter in net.parameters())


def test_onnx_holds_8_bit_weights_and_runs(quantized, tmp_path):
    qmod, expected = quantized
    path = d2py.to_onnx(d2py.partition(qmod, merge=True), tmp_path / "int8.onnx")
    graph = onnx.load(path).graph
    producers = {node.output[0]: node for node in graph.node}
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    convolutions = [node for node in graph.node if node.op_type == "Conv"]
    assert len(convolutions) == 4
    for node in convolutions:
        data, weights = (producers[name] for name in node.input[:2])
        assert data.op_type == weights.op_type == "DequantizeLinear"
        assert types[weights.input[0]] == onnx.TensorProto.INT8
    assert_rounds_alike(session_for(path).run(None, SAMPLES[0])[0], expected)


def test_yolo_keeps_its_accuracy_in_onnx_runtime(asset, tmp_path):
    asset("yolo11n.pt")
    train, val = (read_coco_sample(asset("coco128_yolo"), part) for part in ("train", "val"))
    spec = InputSpec("images", 256, 256, mean=0, std=255)
    mod = d2py.load(models.yolo_file(trained=True, size=(256, 256)))
    dataset = spec.batches([photo.path for photo in train[:8]])
    qmod = d2py.quantize(mod, dataset, check=False, progress=False)
    session = session_for(d2py.to_onnx(qmod, tmp_path / "yolo.onnx"))
    here, there = (
        mean_average_precision(Detector(run, spec, confidence=0.001), val[:64])
        for run in (d2py.build(qmod), lambda x: session.run(None, {"images": x}))
    )
    assert here > 20
    assert there == pytest.approx(here, abs=1)


def test_the_integer_only_form_is_refused_with_the_remedy(mod):
    integer = d2py.quantize(mod, SAMPLES, preset="accelerator", check=False, progress=False)
    with pytest.raises(d2py.Error, match="integer_only=False"):
        d2py.to_torch(integer)
