"""Writes in place, and other things that must load alike from each form of a PyTorch model."""

import io

import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import d2py
from d2py.frontend import run_onnx
from d2py.frontend.torch_writes import loses_writes, tensors_in
from d2py.graph import layers, output_names
from tests.frontend.models import Function, assert_same, normal, run

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning"
)
X = torch.from_numpy(normal(1, 3, 8, 8)) * 50
FORMS = ["module", "program", "trace", "script"]


class Net(nn.Module):
    def __init__(self, head):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)), head
        self.eval().requires_grad_(False)

    def forward(self, x):
        return self.head(self.body(x))


def in_form(net, form):
    if form == "module":
        return net
    if form == "program":
        return torch.export.export(net, (X,))
    script = torch.jit.script(net) if form == "script" else torch.jit.trace(net, X, strict=False)
    return torch.jit.load(io.BytesIO(script.save_to_buffer()))


def check(net, form):
    mod = d2py.load(in_form(net, form), {"x": X.shape})
    assert_same(run(mod, X.numpy()), [y.numpy() for y in tensors_in(net(X))], 1e-3)
    return mod


def through_views(y):
    rows = y.flatten(2)
    y.view(4, -1).clamp_(max=20.0)
    y.permute(0, 2, 3, 1)[..., 0].sigmoid_()
    y.narrow(2, 1, 2).mul_(2)
    y.detach().add_(1)
    y.chunk(2, 1)[1].neg_()
    y.unbind(3)[2].zero_()
    torch.add(y[:, :2], y[:, 2:], out=y[:, :2])
    y[:, 3] = y[:, 1, :1]
    y[:, :2][:, :, 0] = 2.0
    return y, rows.topk(5)[0]


@pytest.mark.parametrize("form", FORMS)
def test_writes_through_views_keep_values_and_names(form):
    names = list(layers(check(Net(through_views), form)))
    body = {"module": "/body/body.", "program": "/body."}.get(form, "/body/")
    assert {f"{body}0/Conv", f"{body}1/BatchNormalization"} <= set(names)


def through_data(y):
    y.data[:, 0].mul_(2)
    return y + 1


@pytest.mark.parametrize("form", ["module", "script"])
def test_a_write_through_data(form):
    check(Net(through_data), form)


def test_a_program_that_has_lost_its_write_is_refused():
    write = torch.export.export(Function(lambda x: (torch.ones(2).mul_(2), x + 1)[1]), (X,))
    d2py.load(write)  # an idle write to a tensor of its own is no loss
    with pytest.raises(d2py.Error, match=r"lost the tensor.*\.data"):
        d2py.load(torch.export.export(Net(through_data), (X,), strict=True))


VIEWS = [
    *("y", "y.view(4, -1)", "y.permute(0, 2, 3, 1)", "y.narrow(1, 1, 2)", "y.data", "y.detach()"),
    *("y.chunk(2, 1)[1]", "y.unbind(1)[0]", "y[:, :2]", "y[0]", "y.contiguous()", "early"),
]
WRITES = [
    *("{0}.add_(1)", "F.relu({0}, inplace=True)", "v = {0}; torch.neg(v, out=v)", "{0}[0] = 3"),
    *("{0}[..., 1:] *= 2", "{0}[None, 0] = 3", "v = {0}; v[v > 0] = 1", "v = {0}; v.data = v + 1"),
    "v = {0}\nv[..., :2] = v[..., 2:4].sin()",
]


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.sampled_from(WRITES), st.sampled_from(VIEWS)), min_size=1, max_size=2),
    st.sampled_from(["y", "early"]),
)
def test_the_tracer_is_trusted_only_where_it_is_right(steps, result):
    lines = ["y = x * 2", "early = y.transpose(2, 3)", *(w.format(view) for w, view in steps)]
    code = "\n".join(["def f(x):", *lines, f"return {result} + 1"]).replace("\n", "\n  ")
    exec(compile(code, "steps.py", "exec"), scope := {"torch": torch, "F": F})
    net, x = Function(scope["f"]), torch.from_numpy(normal(1, 4, 5, 5))
    if not loses_writes(net, (x,)):
        torch.onnx.export(net, (x,), file := io.BytesIO(), input_names=["x"], dynamo=False)
        model = onnx.load_from_string(file.getvalue())
        feeds = {value.name: x.numpy() for value in model.graph.input}
        assert_same(run_onnx(model, feeds), [net(x).numpy()])


def ordinary(y):
    y = F.relu(y, inplace=True).permute(0, 2, 3, 1)
    y += 1
    return y.flatten(1)


def assignments(y):
    y[..., :2] = y[..., 2:4].sigmoid()
    y[:, 0] *= 2
    return y


def test_ordinary_writes_keep_the_quick_route():
    assert not loses_writes(Net(ordinary), (X,))
    assert not loses_writes(Net(assignments), (X,))
    assert not loses_writes(in_form(Net(ordinary), "trace"), (X,))
    assert loses_writes(Net(torch.jit.script(through_data)), (X,))


def keyed(y):
    return {"out": y.relu(), "aux": y}


def nested(y):
    return [y + 1, y * 2], (y.relu(), (y.sin(), y))


def uneven(y):
    scales = torch.tensor([[1.0], [2.0], [3.0], [4.0]])
    return F.adaptive_avg_pool2d(y, (4, 5)) * scales, F.adaptive_max_pool2d(y, (4, 5))


def looping(y):
    planes = []
    for index in range(y.size(1)):
        planes.append(y[:, index] * index)
    return torch.stack(planes)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(36, 2, batch_first=True)
        self.early = nn.TransformerEncoderLayer(36, 2, 8, 0.0, "gelu", 1e-5, True, True)
        self.late = nn.TransformerEncoderLayer(36, 2, 8, batch_first=True)
        self.register_buffer("mask", torch.ones(4, 4).triu(1).bool())

    def forward(self, y):
        tokens = self.late(self.early(y.flatten(2) / 50), self.mask)
        return self.attention(tokens, tokens, tokens, key_padding_mask=self.mask[2:3])


@pytest.mark.parametrize("form", ["trace", "script"])
@pytest.mark.parametrize("head", [keyed, nested, uneven, looping, Attention])
def test_what_loads_as_a_module_loads_as_torchscript(head, form):
    mod = check(Net(head() if head is Attention else head), form)
    assert "/body/0/Conv" in layers(mod)
    assert head is not keyed or output_names(mod) == ["out", "aux"]


def test_uneven_pooling_of_a_large_map_is_a_few_nodes():
    x, net = torch.rand(1, 2, 90, 130), nn.AdaptiveAvgPool2d(7).eval()
    mod = d2py.load(net, {"x": x.shape})
    assert len(layers(mod)) < 20
    assert_same(run(mod, x.numpy()), [net(x).numpy()], 1e-6)
