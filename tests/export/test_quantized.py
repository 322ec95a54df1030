import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import d2py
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
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # AVX2 would saturate
    found = onnxruntime.InferenceSession(path, options).run(None, SAMPLES[0])[0]
    assert_rounds_alike(found, expected)


def test_the_integer_only_form_is_refused_with_the_remedy(mod):
    integer = d2py.quantize(mod, SAMPLES, preset="accelerator", check=False, progress=False)
    with pytest.raises(d2py.Error, match="integer_only=False"):
        d2py.to_torch(integer)
