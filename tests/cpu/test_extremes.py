"""Long sums, NaN, and graphs that are much longer or wider than usual."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import relax
from tvm.relax import op

import d2py
from d2py.graph.ir import const
from tests.cpu.support import assert_close, generators, module, normal, run, targets


def letterboxed(*shape):
    """Mostly one value, so that the rounding errors of a plain sum all point the same way."""
    x = np.full(shape, 114 / 255, "float32")
    x[..., : shape[-2] // 8, :] = np.random.default_rng(0).random(shape[-1])
    return x


def rows(x):
    return op.reshape(x, [4, -1])


def gram(x):
    return x.flatten(1) @ x.flatten(1).T


ONES = const(np.ones(4, "float32"))
LONG_SUMS = {
    "sum": (op.sum, torch.sum),
    "mean": (lambda x: op.mean(x, [2, 3]), lambda x: x.mean((2, 3))),
    "mean across": (
        lambda x: op.mean(op.reshape(x, [-1, 32]), 0),
        lambda x: x.view(-1, 32).mean(0),
    ),
    "variance": (lambda x: op.variance(x, [2, 3]), lambda x: x.var((2, 3), correction=0)),
    "softmax": (lambda x: op.nn.softmax(rows(x)), lambda x: x.view(4, -1).softmax(1)),
    "cumsum": (lambda x: op.cumsum(rows(x), 1), lambda x: x.view(4, -1).cumsum(1)),
    "pooling": (lambda x: op.nn.avg_pool2d(x, 128, 128), lambda x: F.avg_pool2d(x, 128)),
    "adaptive": (lambda x: op.nn.adaptive_avg_pool2d(x, 3), lambda x: F.adaptive_avg_pool2d(x, 3)),
    "matmul": (lambda x: op.matmul(rows(x), op.permute_dims(rows(x))), lambda x: gram(x[0])),
    "einsum": (lambda x: op.einsum([rows(x), rows(x)], "ik,jk->ij"), lambda x: gram(x[0])),
    "dot": (lambda x: op.matmul(op.flatten(x), op.flatten(x)), lambda x: (x * x).sum()),
    "convolution": (lambda x: op.nn.conv2d(x, x), lambda x: F.conv2d(x, x)),
    "instance norm": (
        lambda x: op.nn.instance_norm(x, ONES, ONES, 1, [2, 3]),
        lambda x: F.instance_norm(x) + 1,
    ),
    "group norm": (
        lambda x: op.nn.group_norm(x, ONES, ONES, 2, 1, [2, 3]),
        lambda x: F.group_norm(x, 2) + 1,
    ),
}


@pytest.mark.parametrize("name", LONG_SUMS)
def test_long_sums_do_not_drift(name):
    (ours, theirs), x = LONG_SUMS[name], letterboxed(1, 4, 384, 384)
    (got,), wanted = d2py.build(module(ours, x))(x), theirs(torch.tensor(x).double()).numpy()
    np.testing.assert_allclose(got, wanted, rtol=0, atol=4e-6 * abs(wanted).max())


@settings(max_examples=10)
@given(st.integers(1, 3), st.integers(230, 2300), st.integers(1, 40), targets, generators)
def test_a_convolution_that_sums_in_runs_counts_every_tap_once(size, depth, width, target, rng):
    x, w = normal(rng, 1, depth, 4, 5), normal(rng, width, depth, size, 3)
    wanted = F.conv2d(torch.tensor(x).double(), torch.tensor(w).double())
    assert_close(run(lambda x: op.nn.conv2d(x, const(w)), x, target=target), wanted)


@settings(max_examples=8)
@given(st.integers(1, 20), st.integers(3, 20), st.integers(1, 3), targets, generators)
def test_a_nan_survives_every_maximum(channels, size, axis, target, rng):
    x, other = normal(rng, 2, channels, size, size), normal(rng, 2, channels, size, size)
    x.flat[rng.integers(x.size, size=3)] = np.nan

    def body(x, y):
        return (
            *(op.max(x, axis), op.min(x, axis), op.argmax(x, axis), op.argmin(x, axis)),
            *(op.maximum(x, y), op.maximum(y, x), op.minimum(x, y), op.nn.softmax(x, axis)),
            op.nn.max_pool2d(x, 3, 2, 1),
            op.nn.max_pool3d(op.expand_dims(x, 0), (1, 2, 2), 1),
            op.max(op.astype(x, "float64"), axis),
            op.topk(x, 2, 3, "values"),
        )

    t, y = torch.tensor(x), torch.tensor(other)
    expected = (
        *(t.amax(axis), t.amin(axis), t.argmax(axis), t.argmin(axis)),
        *(t.maximum(y), t.maximum(y), t.minimum(y), t.softmax(axis)),
        F.max_pool2d(t, 3, 2, 1),
        F.max_pool3d(t[None], (1, 2, 2), 1),
        t.amax(axis),
        t.topk(2).values,
    )
    for got, wanted in zip(run(body, x, other, target=target, generic=True), expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-6)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (op.add, np.add),
        (op.multiply, np.multiply),
        (lambda y, x: op.multiply(y, const(np.float32(1.001))), lambda y, x: y * np.float32(1.001)),
        (lambda y, x: op.nn.leakyrelu(op.negative(y), 1.0), lambda y, x: -y),
    ],
)
def test_a_chain_longer_than_pythons_stack(ours, theirs):
    x = wanted = 1 + normal(np.random.default_rng(0), 40) / 1e3

    def body(x):
        y = x
        for _ in range(550):
            y = relax.BlockBuilder.current().emit(ours(y, x))
        return y

    for _ in range(550):
        wanted = theirs(wanted, x)
    assert_close(run(body, x), wanted, 1e-4)


def test_a_long_epilogue_is_written_once_and_not_for_each_register():
    rng = np.random.default_rng(0)
    x, w = normal(rng, 1, 8, 18, 18), normal(rng, 48, 8, 1, 1)

    def body(x):
        y = op.nn.conv2d(x, const(w))
        for _ in range(4):
            y = relax.BlockBuilder.current().emit(op.nn.gelu(y))
            y = y * op.tanh(op.log(op.exp(y) + const(np.float32(1))))
        return y

    wanted = F.conv2d(torch.tensor(x), torch.tensor(w))
    for _ in range(4):
        wanted = F.mish(F.gelu(wanted))
    model = d2py.build(module(body, x))
    assert_close(model(x)[0], wanted)
    code = "".join(
        part.inspect_source("ll") for part in model.executable.mod._collect_dso_modules()
    )
    assert 0 < code.count(" fdiv ") < 50


@pytest.mark.parametrize("width", [4096, 4097, 21843])
def test_a_wide_bias(width):
    rng = np.random.default_rng(0)
    x, w, bias = normal(rng, 1, 5, 8), normal(rng, 8, width), normal(rng, width)
    assert_close(run(lambda x: op.matmul(x, const(w)) + const(bias), x), x @ w + bias)
