import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from tvm import relax
from tvm.relax import op

import d2py
from d2py.book.models import quiet
from d2py.cpu import plan
from d2py.graph.ir import const
from tests.cpu.support import RUNNABLE, assert_close, generators, module, normal, run, targets

MASKS = [None, "padding", "causal", "bias", "filled"]


def kernels(mod, **options):
    return [step.kernel for step in plan(mod, **options)]


def softmax(x):
    return torch.tensor(x).softmax(-1).numpy()


@settings(max_examples=5)
@given(
    st.integers(1, 110),
    st.integers(1, 70) | st.integers(280, 700),
    st.tuples(st.integers(1, 40), st.integers(1, 70)),
    st.sampled_from(MASKS),
    targets,
    generators,
)
@example(97, 601, (8, 20), "causal", RUNNABLE[0], np.random.default_rng(0))
@example(20, 601, (8, 20), "bias", RUNNABLE[-1], np.random.default_rng(0))
def test_any_lengths_and_masks(count, keys, sizes, mask, target, rng):
    q, k = 2 * normal(rng, 2, 3, count, sizes[0]), normal(rng, 2, 1, sizes[0], keys)
    v, visible = normal(rng, 2, 3, keys, sizes[1]), rng.random((2, 1, 1, keys)) < 0.7
    visible[..., -1] = True
    added = {
        "padding": np.where(visible, 0, np.finfo("float32").min),
        # Seen from the end, so that the first runs of keys are hidden altogether.
        "causal": np.where(np.tri(count, keys)[:, ::-1], 0, -np.inf),
        "bias": normal(rng, 3, count, keys),
    }.get(mask, np.zeros(1))

    def body(q, k, v, visible, given):
        scores = op.matmul(q * const(0.5, "float32"), k)
        if mask == "filled":
            scores = op.where(visible, scores, const(-3, "float32"))
        elif mask:
            scores = scores + (const(added, "float32") if mask == "causal" else given)
        return op.matmul(op.nn.softmax(scores), v)

    scores = q.astype("float64") @ k / 2 + added
    expected = softmax(np.where(visible, scores, -3) if mask == "filled" else scores) @ v
    assert_close(run(body, q, k, v, visible, added.astype("float32"), target=target), expected)


@settings(max_examples=3)
@given(st.integers(16, 60), st.integers(1, 600), st.integers(1, 9), targets, generators)
@example(49, 577, 8, RUNNABLE[0], np.random.default_rng(0))
def test_bytes_give_what_their_values_give(count, keys, words, target, rng):
    depth, width = 4 * words, int(rng.integers(1, 50))
    shapes = (2, count, depth), (2, depth, keys), (2, keys, width)
    arrays = [rng.integers(0, 256, shape).astype("uint8") for shape in shapes]
    balance = rng.uniform(0.5, 2, depth)
    grids = [  # each with a scale, a zero point and their axis
        (0.01 * balance, np.full(depth, 128), 2),
        (0.01 / balance, rng.integers(0, 256, depth), 1),
        (rng.uniform(0.01, 0.02, width), rng.integers(0, 256, width), 2),
    ]

    def body(*tensors):
        q, k, v = (
            op.dequantize(x, const(scale, "float32"), const(zero, "uint8"), axis)
            for x, (scale, zero, axis) in zip(tensors, grids)
        )
        return op.matmul(op.nn.softmax(op.matmul(q, k)), v)

    q, k, v = (
        ((x.swapaxes(axis, 2) - zero) * scale).swapaxes(axis, 2)
        for x, (scale, zero, axis) in zip(arrays, grids)
    )
    assert kernels(module(body, *arrays), target=target)[-1] == "attention_int8"
    # Half a step of the finest values.
    np.testing.assert_allclose(run(body, *arrays, target=target), softmax(q @ k) @ v, atol=5e-3)


def test_bytes_that_are_not_balanced_or_not_only_shifted_stay_right():
    rng = np.random.default_rng(0)
    q, k = (rng.integers(0, 256, shape).astype("uint8") for shape in ((20, 8), (8, 30)))
    v, scale = normal(rng, 30, 8), np.linspace(0.01, 0.02, 8)

    def body(q, k, v):
        def real(x, scale, zero, axis=0):
            return op.dequantize(x, const(scale, "float32"), const(zero, "uint8"), axis)

        centred, keys = real(q, 0.01, 128), real(k, 0.01, 90)
        all_scores = [
            op.matmul(real(q, scale, [128] * 8, 1), keys),
            op.matmul(real(q, 0.01, 100), keys),
            op.tanh(op.matmul(centred, keys)),
            op.tanh(op.matmul(real(q, 1, 128), real(k, 1, 128)) * const(1e-4, "float32")),
        ]
        return relax.Tuple([op.matmul(op.nn.softmax(scores), v) for scores in all_scores])

    centred, keys = q - 128.0, (k - 90.0) * 0.01
    all_scores = [
        centred * scale @ keys,
        (q - 100.0) * 0.01 @ keys,
        np.tanh(centred * 0.01 @ keys),
        np.tanh(centred @ (k - 128.0) * 1e-4),
    ]
    for found, scores in zip(run(body, q, k, v), all_scores, strict=True):
        assert_close(found, softmax(scores) @ v)


class Block(nn.Module):
    """A transformer's block on 4 x 20 tokens, with its attention written in one of many ways."""

    def __init__(self, style):
        super().__init__()
        self.style, self.norm, self.multihead = (
            style,
            nn.LayerNorm(32),
            nn.MultiheadAttention(32, 2),
        )
        self.joint, self.out = nn.Linear(32, 96), nn.Linear(32, 32)
        self.apart = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))
        self.bias, self.windows = torch.randn(1, 2, 20, 20), -100.0 * (torch.rand(2, 20, 20) > 0.7)

    def forward(self, x):
        return x + self.out(F.gelu(self.attend(self.norm(x), x[:, None, None, :, 0] > 0)))

    def attend(self, x, visible):
        qkv = self.joint(x).reshape(4, 20, 3, 2, 16).permute(2, 0, 3, 1, 4)
        q, k, v = qkv.unbind(0)
        if self.style == "fused":
            y = F.scaled_dot_product_attention(q, k, v)
        elif self.style == "masked":
            visible = visible & (torch.arange(20) > 0)[:, None]  # the first query sees nothing
            y = F.scaled_dot_product_attention(q, k, v, visible)
        elif self.style == "indexed":
            y = ((qkv[0] * 0.25) @ qkv[1].transpose(2, 3)).softmax(-1) @ qkv[2]
        elif self.style == "apart":
            q, k, v = (layer(x).view(4, 20, 2, 16).transpose(1, 2) for layer in self.apart)
            y = (q @ k.transpose(-1, -2) / 4 + ~visible * -1e4).softmax(-1) @ v
        elif self.style == "windows":
            scores = ((q * 0.25) @ k.transpose(2, 3) + self.bias).view(
                2, 2, 2, 20, 20
            ) + self.windows[:, None]
            y = scores.view(4, 2, 20, 20).softmax(-1) @ v
        elif self.style == "transposed":
            y = (
                v.transpose(2, 3) @ (q @ k.transpose(2, 3) * 0.25).softmax(-1).transpose(2, 3)
            ).transpose(2, 3)
        else:
            x = x.transpose(0, 1)
            return self.multihead(x, x, x)[0].transpose(0, 1)
        return y.transpose(1, 2).reshape(4, 20, 32)


def exported(style, folder, **options):
    torch.manual_seed(0)
    net, x = Block(style).eval(), torch.randn(4, 20, 32)
    with quiet():
        torch.onnx.export(net, x, folder / "block.onnx", input_names=["x"], dynamo=False, **options)
    return d2py.load(folder / "block.onnx"), x.numpy(), net(x).detach().numpy()


@pytest.mark.parametrize(
    "style", ["fused", "masked", "indexed", "apart", "windows", "transposed", "multihead"]
)
def test_each_spelling_becomes_one_kernel(style, tmp_path):
    mod, x, expected = exported(style, tmp_path, opset_version=14)  # layer norm comes in pieces
    model = d2py.build(mod)
    names = [name.rpartition("_")[0] for _, name in model.kernels]
    assert names.count("attention") == names.count("layer_norm") == 1
    assert not {"softmax", "mean"} & set(names)
    # A mask takes a copy to compute, and MultiheadAttention makes one axis of images and heads.
    assert "copy" not in names or style in ("masked", "apart", "multihead")
    assert_close(model(x)[0], expected)


@pytest.mark.parametrize("style", ["fused", "apart"])
def test_the_quantizer_hands_attention_bytes(style, tmp_path):
    mod, x, expected = exported(style, tmp_path)
    rng = np.random.default_rng(0)
    qmod = d2py.quantize(mod, [{"x": normal(rng, *x.shape)} for _ in range(8)], check=False)
    assert d2py.quant.report(qmod).int8_share == 1
    model = d2py.build(qmod)
    assert any(name.startswith("attention_int8") for _, name in model.kernels)
    assert (model(x)[0] - expected).std() < 0.03 * (expected - x).std()


@pytest.mark.skipif("avx512-bf16" not in RUNNABLE, reason="this CPU has no bf16 instructions")
def test_attention_in_bf16(tmp_path):
    mod, x, expected = exported("masked", tmp_path)
    model = d2py.build(mod, precision="bf16")
    assert any(name.startswith("attention_bf16") for _, name in model.kernels)
    assert (model(x)[0] - expected).std() < 0.01 * (expected - x).std()


def test_probabilities_that_are_returned_too_are_computed_once():
    rng = np.random.default_rng(0)
    q, k, v = normal(rng, 20, 8), normal(rng, 8, 30), normal(rng, 30, 8)

    def body(q, k, v):
        shares = relax.BlockBuilder.current().emit(op.nn.softmax(op.matmul(q, k)))
        return relax.Tuple([shares, op.matmul(shares, v)])

    assert kernels(module(body, q, k, v)) == ["matmul", "softmax", "matmul"]
    assert_close(run(body, q, k, v)[1], softmax(q @ k) @ v)


@settings(max_examples=5)
@given(st.permutations(range(3)), st.sampled_from([(24, 5), (6, 20), (4, 30), (120,)]), generators)
@example([1, 2, 0], (30, 4), np.random.default_rng(0))
def test_elementwise_work_after_moves_stays_right(axes, shape, rng):
    x, w, other = normal(rng, 4, 6, 7), normal(rng, 7, 5), normal(rng, *shape)
    gain, scale = normal(rng, shape[-1]), rng.uniform(0.05, 0.1, shape[-1]).astype("float32")
    zero = rng.integers(100, 150, shape[-1]).astype("uint8")

    def body(x, other):
        y = op.reshape(op.permute_dims(op.matmul(x, const(w)), list(axes)), shape)
        y = op.quantize(other - y * const(gain), const(scale), const(zero), -1, "uint8")
        return relax.Tuple([y, op.nn.relu(other)])

    exact = (other - (x @ w).transpose(axes).reshape(shape) * gain) / scale + zero
    assert np.abs(run(body, x, other)[0] - exact.clip(0, 255)).max() < 0.501


def test_a_dense_layer_between_reshapes_keeps_its_activation_and_shortcut():
    rng = np.random.default_rng(0)
    x, w = normal(rng, 1, 10, 16), normal(rng, 16, 16)

    def body(x):
        y = op.reshape(op.matmul(op.reshape(x, [10, 16]), const(w)), [1, 10, 16])
        return x + op.nn.gelu(y)

    assert kernels(module(body, x)) == ["matmul"]
    assert_close(run(body, x), x + F.gelu(torch.tensor(x @ w)).numpy())


@pytest.mark.parametrize("tokens", [slice(0, 1), slice(2, 19)])
def test_tokens_that_nothing_reads_are_not_computed(tokens):
    rng = np.random.default_rng(0)
    x, w, places = normal(rng, 2, 20, 8), normal(rng, 8, 8), normal(rng, 20, 20)

    def body(x):
        emit = relax.BlockBuilder.current().emit
        y = emit(op.matmul(x, const(w)))
        scores = op.matmul(y, op.permute_dims(y, [0, 2, 1])) + const(places)
        y = emit(x + op.matmul(op.nn.softmax(scores), y))
        y = y + op.reshape(
            op.nn.relu(op.matmul(op.reshape(y, [2, 1, 20, 8]), const(w))), x.ty.shape
        )
        return op.strided_slice(y, [1], [tokens.start], [tokens.stop])

    work = sum(step.multiply_adds for step in plan(module(body, x)))
    assert work == 2 * 20 * 64 + 2 * (tokens.stop - tokens.start) * (2 * 20 * 8 + 64)
    y = x @ w
    y = x + softmax(y @ y.mT + places) @ y
    assert_close(run(body, x), (y + np.maximum(y @ w, 0))[:, tokens])


@pytest.mark.parametrize("target", [None, "generic"])
def test_gelu_before_bytes_is_within_a_fraction_of_a_step(target):
    x, weights = np.arange(256, dtype="uint8")[:, None], np.arange(1, 33, dtype="int8")[None]

    def body(x):
        data = op.dequantize(x, const(0.01, "float32"), const(128, "uint8"), 0)
        w = op.dequantize(const(weights), const(0.5, "float32"), const(0, "int8"), 0)
        y = op.nn.gelu(op.matmul(data, w))
        return op.quantize(y, const(0.01, "float32"), const(20, "uint8"), 0, "uint8")

    exact = F.gelu(torch.tensor((x - 128.0) * 0.005 @ weights)).numpy() / 0.01 + 20
    assert np.abs(run(body, x, target=target) - exact.clip(0, 255)).max() < 0.56


@pytest.mark.parametrize(("axis", "power", "is_norm"), [(1, 2, True), (2, 2, False), (1, 4, False)])
def test_only_a_true_layer_norm_is_taken_for_one(axis, power, is_norm):
    x = normal(np.random.default_rng(0), 2, 5, 5)

    def body(x):
        centred = relax.BlockBuilder.current().emit(x - op.mean(x, [1], keepdims=True))
        spread = op.mean(op.power(centred, const(power, "float32")), [axis], keepdims=True)
        return centred / op.sqrt(spread + const(0.1, "float32"))

    assert (kernels(module(body, x)) == ["layer_norm"]) == is_norm
    centred = x - x.mean(1, keepdims=True)
    assert_close(run(body, x), centred / np.sqrt((centred**power).mean(axis, keepdims=True) + 0.1))
