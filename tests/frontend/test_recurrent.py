"""LSTM, GRU and RNN, with ONNX Runtime and PyTorch as the judges."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import d2py
from d2py.agreement import difference
from d2py.frontend import run_onnx
from tests.frontend.models import assert_same, check, graph_model, node_model, normal, run

GATES, FUNCTIONS = {"RNN": 1, "GRU": 3, "LSTM": 4}, {"RNN": 1, "GRU": 2, "LSTM": 3}
STEPS, BATCH, INPUTS, WIDTH = 3, 4, 5, 2


def weights(op, directions=1):
    rows = GATES[op] * WIDTH
    return [normal(directions, rows, INPUTS), normal(directions, rows, WIDTH)]


@pytest.mark.parametrize("op", GATES)
@settings(max_examples=6)
@given(data=st.data())
def test_each_option(op, data):
    def maybe(value):
        return value if data.draw(st.booleans()) else None

    direction = data.draw(st.sampled_from(["bidirectional", "reverse", "forward"]))
    count, state = 1 + (direction == "bidirectional"), normal(2, BATCH, WIDTH)
    lengths = np.array([STEPS, 1, 2, 2], "int32")
    rest = [maybe(normal(count, 2 * GATES[op] * WIDTH)), maybe(lengths), maybe(state[:count])]
    functions = ["HardSigmoid", "Softsign", "Relu"][: FUNCTIONS[op]] * count
    options = {"direction": direction, "hidden_size": WIDTH, "clip": maybe(0.7)}
    if maybe(True):
        options |= {"activations": functions}
        options |= {"activation_alpha": [0.3] * count, "activation_beta": [0.4] * count}
    if op == "GRU":
        options["linear_before_reset"] = maybe(1)
    if op == "LSTM":
        rest += [maybe(-state[:count]), maybe(normal(count, 3 * WIDTH))]
        options["input_forget"] = maybe(1)
    x, outputs = normal(STEPS, BATCH, INPUTS), 2 + (op == "LSTM")
    check(node_model(op, x, *weights(op, count), *rest, outputs=outputs, **options), x=x)


def test_lengths_and_states_that_are_inputs():
    feeds = {
        "x": normal(STEPS, BATCH, INPUTS),
        "n": np.array([2, STEPS, 0, 1], "int32"),
        "h": normal(2, BATCH, WIDTH),
    }
    text = f'y, last = GRU <hidden_size={WIDTH}, direction="bidirectional"> (x, w, r, "", n, h)'
    check(graph_model(text, feeds, dict(zip("wr", weights("GRU", 2)))), **feeds)


def test_batch_first_in_onnx():
    """ONNX Runtime has no such layout, so it judges the transposed problem."""
    x, state = normal(STEPS, BATCH, INPUTS), normal(2, BATCH, WIDTH)

    def model(x, state, layout):
        options = {"hidden_size": WIDTH, "direction": "bidirectional", "layout": layout}
        return node_model("GRU", x, *weights("GRU", 2), None, None, state, outputs=2, **options)

    y, last = run_onnx(model(x, state, 0), {"x": x})
    x, state = x.swapaxes(0, 1).copy(), state.swapaxes(0, 1)
    got = run(d2py.load(model(x, state, 1)), x)
    assert_same(got, [y.transpose(2, 0, 1, 3), last.swapaxes(0, 1)])


class Stateful(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, state):
        return self.layer(x, (state, -state) if isinstance(self.layer, nn.LSTM) else state)


@pytest.mark.parametrize("form", ["module", "program", "trace"])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.filterwarnings("ignore")  # PyTorch's, on tracing and exporting these layers
def test_from_pytorch(kind, form):
    torch.manual_seed(0)
    source = net = Stateful(kind(INPUTS, WIDTH, 2, batch_first=True, bidirectional=True)).eval()
    inputs = torch.randn(BATCH, STEPS, INPUTS), torch.randn(4, BATCH, WIDTH)
    if form != "module":
        source = {"program": torch.export.export, "trace": torch.jit.trace}[form](net, inputs)
    mod = d2py.load(source, {"x": inputs[0].shape, "state": inputs[1].shape})
    wanted = [y.detach().numpy() for y in torch.utils._pytree.tree_leaves(net(*inputs))]
    assert_same(run(mod, *(x.numpy() for x in inputs)), wanted)


def test_all_steps_share_their_weights_in_float_and_in_int8(tmp_path):
    torch.manual_seed(0)
    net, photos = nn.LSTM(256, 256).eval(), normal(8, 12, 1, 256)
    mod = d2py.load(net, {"x": photos[0].shape})
    wanted = net(torch.from_numpy(photos[0]))[0].detach().numpy()
    size = sum(4 * weights.numel() for weights in net.parameters())
    quantized = d2py.quantize(mod, [{"x": x} for x in photos])
    for version, snr, share in ((mod, 80, 1.2), (quantized, 25, 0.9)):
        model = d2py.build(version, threads=1)
        assert difference("y", model(photos[0])[0], wanted, coarse=True).snr > snr
        model.save(tmp_path / "lstm.so")
        assert (tmp_path / "lstm.so").stat().st_size < share * size
