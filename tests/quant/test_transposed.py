import warnings

import numpy as np
import pytest
import torch
from torch import nn

import d2py
from d2py import quant
from d2py.cpu import plan
from d2py.frontend import read_onnx, run_onnx
from d2py.quant.weights import Weights
from tests.quant.nets import SHAPE, calls, outputs, samples, snr


def network(*settings, **options):
    torch.manual_seed(0)
    up = nn.ConvTranspose2d(8, 32, *settings, **options)
    return nn.Sequential(nn.Conv2d(4, 8, 1), nn.ReLU(), up, nn.ReLU(), nn.Conv2d(32, 3, 1)).eval()


def called(net):
    return lambda x: (net(torch.tensor(x)).detach().numpy(),)


def work_in_float(mod):
    return [step for step in plan(mod) if step.multiply_adds and "int8" not in step.kernel]


@pytest.mark.parametrize("preset", ["cpu", "accelerator"])
@pytest.mark.parametrize("net", [network(2, 2), network(4, 2, 1, groups=2), network(3, 2, 1)])
def test_runs_on_integers_and_stays_close_to_pytorch(net, preset):
    with warnings.catch_warnings(action="error", category=quant.QuantizationWarning):
        qmod = d2py.quantize(d2py.load(net, {"x": SHAPE}), samples(), preset=preset, check=False)
    assert quant.report(qmod).int8_share == 1
    assert not work_in_float(qmod)
    assert snr(outputs(d2py.build(qmod)), outputs(called(net))) > 30


def test_exports_round_alike_and_load_again(tmp_path):
    qmod = d2py.quantize(d2py.load(network(4, 2, 1), {"x": SHAPE}), samples(), check=False)
    ours, path = outputs(d2py.build(qmod)), d2py.to_onnx(qmod, tmp_path / "int8.onnx")
    again = d2py.load(path)
    assert not work_in_float(again)
    for other in (called(d2py.to_torch(qmod)), lambda x: run_onnx(read_onnx(path), {"x": x})):
        assert snr(ours, outputs(other)) > 50
    assert snr(ours, outputs(d2py.build(again))) > 50


def test_bias_correction_is_the_mean_error_of_the_result():
    net = network(3, 2, 1, groups=2)[2:3].eval()
    annotated = quant.annotate(d2py.load(net, {"x": (1, 8, 3, 4)}))
    (layer,) = calls(annotated.mod, "nn.conv2d_transpose")
    offset = np.arange(8, dtype="float32")
    grid = quant.Grid(np.ones(1, "float32"), np.zeros(1, "uint8"), offset)
    weights = Weights(layer, grid, annotated.options)
    x = torch.tensor(offset).reshape(1, 8, 1, 1).expand(1, 8, 3, 4)
    rounded = torch.tensor(weights.integers * weights.scale)
    expected = torch.conv_transpose2d(x, rounded, None, 2, 1, 0, 2).mean((0, 2, 3))
    np.testing.assert_allclose(weights.bias_correction(None), expected, atol=1e-5)
