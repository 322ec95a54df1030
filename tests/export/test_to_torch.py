import copy
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import tvm
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from tvm import relax, topi
from tvm.relax import op

import d2py
from d2py.book import models
from d2py.export import save_source
from d2py.graph.ir import const
from d2py.graph.names import named, with_names
from tests.export.toys import module_of, random, weights


def resize(size, method, mode, **options):
    return lambda x: op.image.resize2d(x, size, None, "NCHW", method, mode, **options)


# Attributes that PyTorch lacks or spells otherwise, on a (1, 4, 7, 9) input.
AWKWARD = {
    "uneven conv": lambda x: op.nn.conv2d(x, weights(6, 2, 3, 2), (2, 1), (0, 1, 2, 0), (1, 2), 2),
    "transposed": lambda x: op.nn.conv2d_transpose(x, weights(4, 3, 3, 3), 2, (1, 0, 0, 2), (1, 0)),
    "correlation": lambda x: op.nn.conv2d(x, op.strided_slice(x, [2, 3], [0, 0], [3, 3])),
    "grid": lambda x: op.image.grid_sample(x, op.strided_slice(x, [1], [0], [2])),
    "ceil max": lambda x: op.nn.max_pool2d(x, 2, 2, ceil_mode=True),
    "uneven max": lambda x: op.nn.max_pool2d(x, 3, 2, (0, 0, 1, 2)),
    "uneven mean": lambda x: op.nn.avg_pool2d(x, 3, 2, (0, 1, 2, 0)),
    "ceil mean": lambda x: op.nn.avg_pool2d(x, 4, 3, 1, ceil_mode=True, count_include_pad=True),
    "nearest": resize((10, 13), "nearest_neighbor", "half_pixel", rounding_method="floor"),
    "bilinear": resize((10, 13), "linear", "half_pixel"),
    "corners": resize((10, 5), "linear", "align_corners"),
    "asymmetric": resize((14, 13), "linear", "asymmetric"),
    "backwards": lambda x: op.strided_slice(x, [3, 1], [7, 1], [-100, 9], [-2, 2]),
    "reflect": lambda x: op.nn.pad(x, [0, 0, 0, 0, 1, 2, 3, 0], "reflect"),
    "pad": lambda x: op.nn.pad(x, [0, 0, 1, 0, 1, 2, 3, 0], pad_value=1.5),
    "take": lambda x: op.take(x, const([[0, 9], [2, 2]]), axis=2, mode="clip"),
    "channel norm": lambda x: op.nn.layer_norm(x, weights(4), weights(4), axes=[1]),
    "group norm": lambda x: op.nn.group_norm(x, weights(4), weights(4), 2, 1, [2, 3]),
    "prelu": lambda x: op.nn.prelu(x, weights(4)),
    "variance": lambda x: op.variance(x, [1, 3]),
    "top": lambda x: op.topk(x, 3, ret_type="values", largest=False),
    "argmax": lambda x: op.argmax(x, 1),
    "where": lambda x: op.where(x > const(0, "float32"), op.nn.gelu_tanh(x), op.exp(x)),
    "reversed": lambda x: const(2, "float32") / (const(9, "float32") - x),
    "cumsum": lambda x: op.cumsum(x, 2, exclusive=True),
}


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """Each case's result from stock TVM, from to_torch and from to_onnx. One module holds all."""
    x = random(1, 4, 7, 9)
    mod = module_of(lambda x: [case(x) for case in AWKWARD.values()], x.shape)
    stock = relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())["main"](tvm.runtime.tensor(x))
    path = d2py.to_onnx(mod, tmp_path_factory.mktemp("awkward") / "model.onnx")
    from_onnx = onnxruntime.InferenceSession(path).run(None, {"x0": x})
    from_torch = [y.detach().numpy() for y in d2py.to_torch(mod)(torch.tensor(x))]
    return dict(zip(AWKWARD, zip([y.numpy() for y in stock], from_torch, from_onnx)))


@pytest.mark.parametrize("case", AWKWARD)
def test_operators_mean_what_they_do_in_tvm(awkward, case):
    expected, *exported = awkward[case]
    for found in exported:
        np.testing.assert_allclose(found, expected, 1e-4, 1e-5, strict=True)


@given(st.data())
def test_any_convolution_comes_back_with_its_gradients(data):
    pair = st.tuples(st.integers(1, 3), st.integers(1, 3))
    size, stride, padding, dilation = (data.draw(pair) for _ in range(4))
    source = nn.Conv2d(4, 8, size, stride, padding, dilation, data.draw(st.sampled_from([1, 2, 4])))
    weight, bias = (const(p.detach().numpy()) for p in source.parameters())

    def layer(x):
        y = op.nn.conv2d(x, weight, stride, padding, dilation, source.groups)
        return y + op.reshape(bias, (1, 8, 1, 1))

    back, x = d2py.to_torch(module_of(layer, (2, 4, 9, 8))), torch.tensor(random(2, 4, 9, 8))
    for net in (source, back):
        net(x).square().sum().backward()
    for mine, theirs in zip(back.parameters(), source.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, theirs.grad)


@pytest.mark.parametrize("name", ["mobilenet", "yolo", "nanotrack"])
def test_models_make_the_round_trip(name, asset, tmp_path):
    if name == "mobilenet":
        source = models.classifier("mobilenetv3_small_100.lamb_in1k", trained=False)
        path = tmp_path / "source.onnx"
        with models.quiet():
            torch.onnx.export(source, (torch.zeros(1, 3, 96, 96),), path, dynamo=False)
    else:
        path = models.yolo_file(size=(96, 128)) if name == "yolo" else asset("nanotrack_head.onnx")
    reference = onnxruntime.InferenceSession(path)
    feed = {i.name: abs(random(*i.shape)) / 3 for i in reference.get_inputs()}
    net = d2py.to_torch(d2py.load(path))
    outputs = net(*map(torch.tensor, feed.values()))
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    for found, expected in zip(outputs, reference.run(None, feed), strict=True):
        np.testing.assert_allclose(found.detach(), expected, 1e-3, 1e-4)
    sum(y.square().sum() for y in outputs).backward()
    assert all(p.grad is not None for p in net.parameters())
    assert next(net.parameters()).grad.abs().sum() > 0


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.up = nn.Conv2d(3, 8, 3), nn.ConvTranspose2d(8, 4, 2, 2)
        self.norm, self.dense = nn.LayerNorm(4), nn.Linear(4, 5)
        self.register_buffer("offset", torch.arange(5.0))

    def forward(self, x):
        x = self.up(F.hardswish(self.conv(x))).mean((2, 3))
        return F.gelu(self.dense(self.norm(x))) + self.offset


def test_saved_source_runs_without_tvm_after_a_move(tmp_path):
    source, x = Small().eval(), torch.tensor(random(1, 3, 8, 8))
    net = d2py.to_torch(d2py.load(source, {"x": x.shape}))
    assert sum(p.numel() for p in net.parameters()) == sum(p.numel() for p in source.parameters())
    torch.testing.assert_close(copy.deepcopy(net)(x), source(x))
    folder = save_source(net, tmp_path / "first" / "small.py").parent.rename(tmp_path / "second")
    torch.save((x, source(x)), folder / "case.pt")
    script = (
        "import sys; sys.modules['tvm'] = sys.modules['d2py'] = None; import small, torch;"
        "x, y = torch.load('case.pt'); torch.testing.assert_close(small.Network()(x), y)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=folder, check=True)


def test_saving_spares_a_checkpoint_of_the_same_name(tmp_path):
    (checkpoint := tmp_path / "best.pt").write_text("weeks of training")
    save_source(d2py.to_torch(module_of(op.nn.relu, (3,))), tmp_path / "best.py")
    assert checkpoint.read_text() == "weeks of training"


def test_training_leaves_the_module_alone():
    mod = module_of(lambda x: op.matmul(x, weights(3, 2)), (1, 3))
    next(d2py.to_torch(mod).parameters()).data.zero_()
    np.testing.assert_array_equal(next(d2py.to_torch(mod).parameters()).detach().T, random(3, 2))


@pytest.mark.parametrize(
    "name", ["0", "self", "torch", "class", "training", "a'\n#b", "图", "/Relu"]
)
def test_names_stay_text(name, tmp_path):
    def layers(x):
        y = named(op.matmul(x, weights(3, 3)), name)
        y = relax.BlockBuilder.current().emit(y)
        return [op.nn.relu(y), op.nn.relu(y), x]

    mod = with_names(module_of(layers, (1, 3)), [name], ["1", "/Relu_output_0", "same"])
    x = random(1, 3)
    expected = np.maximum(x @ random(3, 3), 0)
    np.testing.assert_allclose(d2py.to_torch(mod)(torch.tensor(x))[0].detach(), expected, 1e-5)
    session = onnxruntime.InferenceSession(d2py.to_onnx(mod, tmp_path / "named.onnx"))
    found = session.run(["1", "/Relu_output_0", "same"], {name: x})
    np.testing.assert_allclose(found, [expected, expected, x], 1e-5)


def test_a_missing_operator_is_named_and_nothing_is_written(tmp_path):
    mod = module_of(lambda x: named(op.tril(x), "/head/mask"), (3, 3))
    with pytest.raises(d2py.Error, match="tril of layer '/head/mask'"):
        d2py.to_onnx(mod, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
    kernel = module_of(lambda x: relax.BlockBuilder.current().call_te(topi.tanh, x), (3,))
    with pytest.raises(d2py.Error, match=r"call_tir .*tanh"):
        d2py.to_torch(kernel)
