import zipfile

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import d2py
from d2py.graph import input_names, layers, output_names
from tests.frontend.models import Function, assert_same, normal, run

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # TorchScript is deprecated
X = normal(1, 4, 5, 7)
WEIGHTS = torch.from_numpy(normal(4, 2, 3, 3))


def small_net():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(4, 3, 3), nn.BatchNorm2d(3), nn.Dropout(), nn.Upsample(None, 2))
    net(torch.randn(8, 4, 5, 7) + 1)
    return net.eval()


def check(source, module, shapes=None, x=X):
    mod = d2py.load(source, shapes)
    wanted = torch.utils._pytree.tree_leaves(module(torch.tensor(x)))
    assert_same(run(mod, x), [tensor.detach().numpy() for tensor in wanted])
    return mod


def through_a_view(x):
    y = x + 1
    y[:, :2].mul_(2)
    y[..., 1:3] = y[..., 1:3].sigmoid()
    return y


def test_the_faults_of_tvms_own_frontends():
    module = Function(
        lambda x: (
            F.interpolate(x, size=(8, 10)),
            F.interpolate(x, scale_factor=1.5, mode="bilinear"),
            F.avg_pool2d(x, 2, divisor_override=3),
            F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            torch.add(x, x.relu(), alpha=2),
            F.hardtanh(x, 0, 1),
            F.conv2d(x, WEIGHTS, stride=2, padding=1, groups=2),
            F.pad(x, (1, 2, 2, 1), "reflect"),
            F.scaled_dot_product_attention(x, x, x, scale=0.3),
            F.gelu(x, approximate="tanh"),
            through_a_view(x),
        )
    )
    check(module, module, {"x": X.shape})


def test_floor_division_rounds_down():
    def ranked(x):
        top = x.topk(5).values
        return top // 0.3, (top * 9).long() // 4, (top * 9).long() // -4, x * -(-x.shape[2] // 2)

    check(Function(ranked), ranked, {"x": X.shape})


def test_what_only_torch_export_can_do():
    module = Function(
        lambda x: (
            F.interpolate(x, size=(3, 4), mode="bilinear", antialias=True),
            F.adaptive_avg_pool2d(x, 3),
            x / x.max().item(),
        )
    )
    check(module, module, {"x": X.shape})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.abs().sum() > 0 else -x, r"line \d+ of test_pytorch.py"),
        (lambda x: F.dropout(x, training=True), "'/Dropout'.*training mode"),
        (lambda x: F.avg_pool2d(x, 2, ceil_mode=True, divisor_override=3), "differs from PyTorch"),
        (  # a ranking in one output does not excuse another
            lambda x: (x.topk(2).values, F.avg_pool2d(x, 2, ceil_mode=True, divisor_override=3)),
            "'output1' differs from PyTorch",
        ),
    ],
)
def test_what_no_exporter_gets_right_is_refused_quietly(function, message, capfd):
    with pytest.raises(d2py.Error, match=message):
        d2py.load(Function(function), {"x": X.shape})
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("form", ["module", "program", "pt2", "script", "trace file"])
def test_each_form_keeps_values_and_names(form, tmp_path):
    source = net = small_net()
    if form in ("program", "pt2"):
        source = torch.export.export(net, (torch.tensor(X),))
    if form == "pt2":
        torch.export.save(source, source := tmp_path / "net.pt2")
    if form == "script":
        source = torch.jit.script(net)
    if form == "trace file":
        torch.jit.trace(net, torch.tensor(X)).save(source := str(tmp_path / "net.pt"))
    mod = check(source, net, None if form == "pt2" else {"photo": X.shape})
    assert input_names(mod) == ["input" if form == "pt2" else "photo"]
    assert list(layers(mod))[:2] == ["/0/Conv", "/1/BatchNormalization"]


def test_a_dynamic_program_needs_shapes_and_a_static_one_keeps_its_own():
    net, batch = small_net(), normal(3, 4, 5, 7)
    axes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(net, (torch.zeros(2, 4, 5, 7),), dynamic_shapes=axes)
    with pytest.raises(d2py.Error, match="dynamic axis"):
        d2py.load(program)
    with pytest.raises(d2py.Error, match="The program fixes"):
        d2py.load(program, {"x": (1, 4, 9, 9)})
    check(program, net, {"x": batch.shape}, batch)


def test_inputs_in_argument_order_and_outputs_by_key():
    module = Function(lambda z, unused, a: {"less": z - a, "more": z + a})
    pixels = torch.ones(2, dtype=torch.uint8)
    mod = d2py.load(module, {"z": (2,), "unused": (3,), "a": pixels})
    assert (input_names(mod), output_names(mod)) == (["z", "unused", "a"], ["less", "more"])
    z = normal(2)
    assert_same(run(mod, z, normal(3), pixels.numpy()), [z - 1, z + 1])


def test_the_module_and_the_random_state_are_left_alone():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            return -x

    module, state = Counting().eval(), torch.get_rng_state()
    d2py.load(module, {"x": (2,)})
    assert module.calls == 0 and torch.equal(state, torch.get_rng_state())


def test_training_mode():
    net = small_net()
    net[1].train()
    for source in (net, torch.jit.script(net), torch.export.export(net, (torch.tensor(X),))):
        with pytest.raises(d2py.Error, match=r"training mode.*model\.eval\(\)"):
            d2py.load(source, {"x": X.shape})


@pytest.mark.parametrize(
    ("shapes", "message"), [(None, "Name them"), ({"x": (1, 3, 5, 7)}, "does not run on")]
)
def test_missing_or_wrong_shapes(shapes, message):
    with pytest.raises(d2py.Error, match=message):
        d2py.load(small_net(), shapes)


class Touch:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_nothing_is_unpickled(tmp_path):
    marker, checkpoint = tmp_path / "unpickled", tmp_path / "checkpoint.pt"
    for zipped in (False, True):
        torch.save({"model": Touch(marker)}, checkpoint, _use_new_zipfile_serialization=zipped)
        with pytest.raises(d2py.Error, match=r"pickled checkpoint.*torch\.onnx\.export"):
            d2py.load(checkpoint, {"x": X.shape})

    good, bad = tmp_path / "good.pt2", tmp_path / "bad.pt2"
    torch.export.save(torch.export.export(small_net(), (torch.tensor(X),)), good)
    with zipfile.ZipFile(good) as source, zipfile.ZipFile(bad, "w") as target:
        for name in source.namelist():
            swapped = "sample_inputs" in name
            target.writestr(name, checkpoint.read_bytes() if swapped else source.read(name))
    with pytest.raises(d2py.Error, match="pickled objects"):
        d2py.load(bad)
    assert not marker.exists()
