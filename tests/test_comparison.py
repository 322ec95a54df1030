import numpy as np
import pytest
import torch
from torch import nn

import d2py
from d2py.frontend import stock
from tests.frontend.models import graph_model, normal

X = normal(1, 4, 5, 7)
TEXT = """
    conv = Conv(x, w, b)
    norm = BatchNormalization(conv, b, b, b, variance)
    relu = Relu(norm)
    left, right = Split<axis=1>(relu)
    resize = Resize<mode="linear">(right, , scales)
    y = Sigmoid(resize)
"""
WEIGHTS = {"w": normal(4, 4, 1, 1), "b": normal(4), "variance": abs(normal(4))}
MODEL = graph_model(TEXT, {"x": X}, {**WEIGHTS, "scales": np.float32([1, 1, 1.5, 1.5])}, 17)


TIED = 1 + 3e-7 * normal(1, 4, 5, 100)


def names(comparison):
    return [layer.name for layer in comparison.layers]


def test_a_right_import_has_no_layer_that_differs():
    comparison = d2py.compare(d2py.load(MODEL), MODEL, {"x": X})
    assert names(comparison) == ["conv", "norm", "relu", "left:1", "resize", "y"]
    assert comparison.first is None and "Nothing differs" in str(comparison)


def test_the_first_wrong_layer_is_named():
    comparison = d2py.compare(d2py.load(MODEL, converters={"Resize": stock}), MODEL, X)
    assert comparison.first == "resize" and "resize is the first to differ" in str(comparison)
    assert comparison.outputs[0].snr < 60


def test_folded_layers_are_compared_as_one():
    comparison = d2py.compare(d2py.optimize(d2py.load(MODEL)), MODEL, [X])
    assert names(comparison)[:2] == ["conv", "relu"] and comparison.first is None


@pytest.mark.parametrize("preset", ["cpu", "accelerator"])
def test_a_quantized_module_against_its_float_self(preset):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.ReLU()).eval()
    mod = d2py.load(net, {"x": X.shape})
    quantized = d2py.quantize(mod, [{"x": X}], preset=preset, integer_only=False, check=False)
    comparison = d2py.compare(quantized, mod, X)
    assert "/1/Relu" in names(comparison) and comparison.first is None
    assert all(20 < layer.snr < 70 for layer in comparison.layers)


def test_other_weights_show_in_their_layer():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 1)).eval()
    mod = d2py.load(net, {"x": X.shape})
    net[2].bias.data[0] = float("nan")
    assert d2py.compare(mod, net, X).first == "/2/Conv"


def ranking(scale=1.0):
    text = "scores = Conv(x, w)  best, rows = TopK(scores, k)  y = GatherElements<axis=3>(x, rows)"
    weights = {"w": scale * normal(4, 4, 1, 1), "k": np.int64([20])}
    return graph_model(text, {"x": TIED}, weights)


@pytest.mark.parametrize("as_module", [False, True])
def test_near_ties_may_rank_in_another_order_but_wrong_scores_show(as_module):
    source = ranking(1 + 3e-7)
    reference = d2py.load(source) if as_module else source
    assert d2py.compare(d2py.load(ranking()), reference, TIED).first is None
    assert d2py.compare(d2py.load(ranking(1.01)), reference, TIED).first == "scores"


@pytest.mark.parametrize("inputs", [{"images": X}, [X, X], X[0]])
def test_wrong_inputs(inputs):
    with pytest.raises(d2py.Error, match="'x'"):
        d2py.compare(d2py.load(MODEL), MODEL, inputs)
