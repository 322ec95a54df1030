"""The check of an export refuses each planted fault, and no right model."""

import numpy as np
import pytest
import torch
from onnx import helper, numpy_helper, parser
from torch.nn import functional as F

from d2py.book import models
from d2py.errors import UnsupportedError
from d2py.frontend import read_onnx, run_onnx
from d2py.frontend.reference import choice_inputs
from d2py.frontend.torch_check import check
from tests.frontend.models import Function

SHAPE = (2, 6, 200)


def exported(function):
    return read_onnx(Function(function), {"x": SHAPE})


def check_against(model, function):
    torch.manual_seed(0)
    check(model, Function(function), {"x": torch.zeros(SHAPE)})


def one_label_changed(x):
    labels = x.argmax(1)
    return torch.where(torch.arange(200) == 7, 5 - labels, labels)


FAULTS = {
    "a limit that only pixels reach": (lambda x: x.clamp(max=20), lambda x: x + 0),
    "a limit that only noise reaches": (lambda x: x.clamp(min=-1), lambda x: x + 0),
    "before a top-k": (lambda x: x.sigmoid().topk(3)[0], lambda x: x.topk(3)[0]),
    "before a top-k, in the same order": (lambda x: (x * 1.005).topk(3)[1], lambda x: x.topk(3)[1]),
    "after a top-k": (lambda x: x.topk(3)[0] * 1.01, lambda x: x.topk(3)[0]),
    "the wrong end": (lambda x: x.topk(3, largest=False)[1], lambda x: x.topk(3)[1]),
    "half a percent of the labels": (one_label_changed, lambda x: x.argmax(1)),
    "before a threshold that is not reached": (lambda x: x * 2 > 900, lambda x: x > 900),
    "after rounding": (lambda x: x.round() * 1.01, lambda x: x.round()),
    "scores beside boxes": (
        lambda x: torch.cat([x * 1e5, x.sigmoid()], 1),
        lambda x: torch.cat([x * 1e5, x.sigmoid() * 0.9], 1),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault(fault):
    right, wrong = FAULTS[fault]
    check_against(exported(right), right)
    with pytest.raises(UnsupportedError, match="differs from PyTorch"):
        check_against(exported(wrong), right)


@pytest.mark.parametrize(
    "choose",
    [
        lambda y: y.topk(50),
        lambda y: y.sort(descending=True),
        lambda y: (y.argmax(2), y.min(2)),
        lambda y: (y > 1, y == F.max_pool1d(y, 3, 1, 1)),
        lambda y: (y.floor(), y.long(), y.clone().floor_(), y // 0.5, y % 0.5),
    ],
)
def test_near_ties_that_fall_the_other_way(choose):
    """The export differs by a rounding error, which decides between values that PyTorch ties."""
    errors = torch.linspace(-1e-6, 1e-6, 200)

    def tied(x):
        return choose(x[..., :1] * 0 + torch.ones(200))

    model = exported(lambda x: choose(x[..., :1] * 0 + (1 + errors)))
    x = torch.zeros(SHAPE)
    pairs = zip(run_onnx(model, {"x": x.numpy()}), torch.utils._pytree.tree_leaves(tied(x)))
    assert not all(np.allclose(got, wanted, atol=0.1) for got, wanted in pairs)
    check_against(model, tied)


@pytest.mark.parametrize("divide", [torch.div, torch.floor_divide, torch.remainder])
def test_a_plain_number_divided_by_a_tensor(divide):
    def function(x):
        return divide(2.0, x.abs() + 0.3), x.argmax(1)

    check_against(exported(function), function)


def test_a_choice_from_the_result_of_a_branch():
    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        g (float[4] x) => (int64[1] best) <bool taken = {1}> {
            y = If <then_branch = a () => (float[4] p) { p = Relu(x) },
                    else_branch = b () => (float[4] q) { q = Neg(x) }> (taken)
            best = ArgMax(y)
        }""")
    assert choice_inputs(model) == ["y"]


def test_the_random_numbers_of_the_caller_are_left_alone(monkeypatch):
    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda _: pytest.fail("reseeds the GPU"))
    before = torch.get_rng_state()
    exported(torch.relu)
    assert torch.equal(before, torch.get_rng_state())


def test_inputs_outside_a_models_domain_are_passed_over():
    def logarithms(x):
        return x.log().topk(3)[0]

    check_against(exported(logarithms), logarithms)
    with pytest.raises(UnsupportedError, match="differs"):
        check_against(exported(lambda x: logarithms(x) + 0.1), logarithms)
    with pytest.raises(UnsupportedError, match="cannot be checked"):
        exported(lambda x: (-1 - x.abs()).sqrt())


def test_an_unknown_operator_excuses_only_what_follows_it():
    model = exported(lambda x: (x.cos(), x.sin()))
    next(node for node in model.graph.node if node.op_type == "Cos").domain = "mine"
    check_against(model, lambda x: (x, x.sin()))
    with pytest.raises(UnsupportedError, match="'output1' differs"):
        check_against(model, lambda x: (x, -x.sin()))


@pytest.mark.parametrize("name", ["yolo26n", "rtdetr"])
def test_detectors_that_rank_their_own_boxes(name):
    from ultralytics.nn.modules import RTDETRDecoder
    from ultralytics.nn.tasks import DetectionModel

    torch.manual_seed(0)
    if name == "yolo26n":
        net = DetectionModel("yolo26n.yaml", verbose=False)
        net.end2end = True
    else:  # RT-DETR's decoder, on one level of features
        decoder = RTDETRDecoder(ch=(16,), hd=32, nq=50, ndl=2, d_ffn=32)
        net = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 8, 8), Function(lambda x: [x]), decoder)
    net = models.settle(net, models.photo_batch(128, 128))
    model = read_onnx(net, {"x": (1, 3, 128, 128)})
    assert any(node.op_type == "TopK" for node in model.graph.node)

    last = next(n for n in model.graph.node if model.graph.output[0].name in n.output)
    model.graph.initializer.append(numpy_helper.from_array(np.float32(1.02), "factor"))
    model.graph.node.append(helper.make_node("Mul", ["right", "factor"], last.output))
    last.output[0] = "right"
    with pytest.raises(UnsupportedError, match="'output0' differs"):
        check(model, net, {"x": torch.zeros(1, 3, 128, 128)})
