import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm.relax import op

from d2py.graph.ir import const
from tests.cpu.support import (
    assert_close,
    convolutions,
    generators,
    normal,
    reference_convolution,
    run,
    targets,
    threads,
)

shapes = st.lists(st.sampled_from([1, 2, 3, 5, 8, 16, 17, 40]), min_size=1, max_size=4)


@settings(max_examples=60)
@given(convolutions(), st.booleans(), targets, threads, generators)
def test_convolution_with_bias_activation_and_residual(layer, constant, target, threads, rng):
    image, kernel, attrs = layer
    x, w, bias = normal(rng, *image), normal(rng, *kernel), normal(rng, 1, kernel[0], 1, 1)
    expected = F.silu(torch.tensor(reference_convolution(x, w, **attrs) + bias)).numpy()
    residual = normal(rng, *expected.shape)

    def body(x, weights, residual):
        y = op.nn.conv2d(x, const(w) if constant else weights, **attrs)
        return op.add(op.nn.silu(op.add(y, const(bias))), residual)

    assert_close(run(body, x, w, residual, target=target, threads=threads), expected + residual)


@given(
    st.tuples(*[st.integers(1, 70)] * 3),
    st.sampled_from([((), ()), ((3,), ()), ((), (2,)), ((2, 3), (2, 3)), ((2, 1), (1, 3))]),
    st.sampled_from(["neither", "left", "right"]),
    st.tuples(st.booleans(), st.booleans()),
    targets,
    generators,
)
def test_matmul(sizes, batches, constant, transposed, target, rng):
    (m, k, n), flips = sizes, [(-1, -2) if flip else (-1, -1) for flip in transposed]
    a, b = normal(rng, *batches[0], m, k), normal(rng, *batches[1], k, n)
    stored = [x.swapaxes(*flip).copy() for x, flip in zip((a, b), flips, strict=True)]

    def body(*inputs):
        left, right = (
            op.permute_dims(x, np.arange(y.ndim)[[*range(y.ndim - 2), -1, -2]].tolist()) if t else x
            for x, y, t in zip(inputs, stored, transposed, strict=True)
        )
        left = const(a) if constant == "left" else left
        return op.nn.relu(op.matmul(left, const(b) if constant == "right" else right))

    assert_close(run(body, *stored, target=target), np.maximum(a @ b, 0))


@given(st.integers(2, 5), st.integers(1, 3), st.data(), st.booleans(), targets, generators)
def test_pooling(size, stride, data, ceil, target, rng):
    pad, count_pad = data.draw(st.integers(0, size // 2)), data.draw(st.booleans())
    channels = data.draw(st.integers(1, 40))
    x = normal(rng, 2, channels, data.draw(st.integers(5, 14)), data.draw(st.integers(5, 30))) - 3
    attrs = {"pool_size": size, "strides": stride, "padding": pad, "ceil_mode": ceil}

    def body(x):
        return op.nn.max_pool2d(x, **attrs), op.nn.avg_pool2d(
            x, **attrs, count_include_pad=count_pad
        )

    largest, average = run(body, x, target=target)
    assert_close(largest, F.max_pool2d(torch.tensor(x), size, stride, pad, ceil_mode=ceil))
    assert_close(average, F.avg_pool2d(torch.tensor(x), size, stride, pad, ceil, count_pad))


@given(st.integers(1, 4), st.integers(1, 3), st.integers(1, 2), st.data(), generators)
def test_transposed_convolution(size, stride, groups, data, rng):
    pad, extra = data.draw(st.integers(0, size - 1)), data.draw(st.integers(0, stride - 1))
    x, w = normal(rng, 2, 6, 5, 7), normal(rng, 6, 5, size, size)

    def body(x):
        return op.nn.conv2d_transpose(x, const(w), stride, pad, extra, groups=groups)

    expected = F.conv_transpose2d(
        torch.tensor(x), torch.tensor(w), None, stride, pad, extra, groups
    )
    assert_close(run(body, x), expected)


@given(shapes, st.data(), st.booleans(), targets, generators)
def test_rows_in_any_layout(shape, data, keep, target, rng):
    order = data.draw(st.permutations(range(len(shape))))
    axes = sorted(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))
    # Distinct whole numbers: two near-equal values would leave layer norm ill-conditioned.
    stored = (rng.permutation(math.prod(shape)) % 97).reshape(shape).astype("float32")
    x = torch.tensor(stored.transpose(order))
    gain, shift = normal(rng, x.shape[-1]), normal(rng, x.shape[-1])

    def body(x):
        x = op.permute_dims(x, order)
        return (
            op.nn.relu(op.mean(x, axes, keep)),
            op.max(x, axes, keep),
            op.nn.softmax(x, axes[0]),
            op.nn.log_softmax(x, axes[0]),
            op.nn.layer_norm(x, const(gain), const(shift), [-1]),
        )

    expected = (
        x.mean(axes, keep).relu(),
        x.amax(axes, keep),
        x.softmax(axes[0]),
        x.log_softmax(axes[0]),
        F.layer_norm(x.double(), x.shape[-1:]).numpy() * gain + shift,
    )
    for actual, wanted in zip(run(body, stored, target=target), expected, strict=True):
        assert_close(actual, wanted)


@settings(max_examples=30)
@given(
    st.sampled_from([1, 4, 5, 8, 16, 17, 300]),
    st.tuples(st.integers(1, 2), st.integers(1, 5), st.integers(1, 50)),
    st.permutations(range(4)),
    targets,
    threads,
    generators,
)
def test_short_rows_and_weighted_softmax(bins, sizes, layout, target, threads, rng):
    x, w = 5 * normal(rng, sizes[0], bins, *sizes[1:]), normal(rng, 1, bins, 1, 1)

    def body(stored):
        x = op.permute_dims(stored, np.argsort(layout).tolist())
        return op.nn.relu(op.nn.conv2d(op.nn.softmax(x, 1), const(w))), op.max(x, 1), op.sum(x, 1)

    stored = np.ascontiguousarray(x.transpose(layout))
    weighted = (torch.tensor(x).softmax(1).numpy() * w).sum(1, keepdims=True)
    results = run(body, stored, target=target, threads=threads)
    for actual, wanted in zip(results, (weighted.clip(0), x.max(1), x.sum(1)), strict=True):
        assert_close(actual, wanted)


@settings(max_examples=50)
@given(shapes, st.data(), st.sampled_from(["float32", "uint8", "int64"]), targets, generators)
def test_permute_slice_and_broadcast(shape, data, dtype, target, rng):
    order = data.draw(st.permutations(range(len(shape))))
    x = rng.integers(0, 100, shape).astype(dtype)
    step = data.draw(st.sampled_from([1, 2, -1]))
    expected = x.transpose(order)[::step]
    other = rng.integers(
        0, 100, [data.draw(st.sampled_from([1, n])) for n in expected.shape], "int64"
    )

    def body(x):
        bounds = ([0], [999]) if step > 0 else ([999], [-999])
        y = op.strided_slice(op.permute_dims(x, order), [0], *bounds, [step])
        return op.flatten(op.add(y, const(other, dtype))), y

    flat, plain = run(body, x, target=target)
    np.testing.assert_array_equal(flat, (expected + other.astype(dtype)).ravel())
    np.testing.assert_array_equal(plain, expected)


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([1, 3, 20]), generators)
def test_resize(height, width, channels, rng):
    x, size = normal(rng, 1, channels, 8, 16), (height, width)

    def body(x):
        return (
            op.image.resize2d(x, size, method="linear"),
            op.image.resize2d(x, size, coordinate_transformation_mode="align_corners"),
            op.image.resize2d(x, size, None, "NCHW", "nearest_neighbor", "asymmetric", "floor"),
        )

    modes = {"mode": "bilinear"}, {"mode": "bilinear", "align_corners": True}, {"mode": "nearest"}
    for actual, mode in zip(run(body, x), modes, strict=True):
        assert_close(actual, F.interpolate(torch.tensor(x), size, **mode))


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding(mode):
    x = normal(np.random.default_rng(0), 2, 5, 6, 7)
    actual = run(lambda x: op.nn.pad(op.abs(x), [0, 0, 0, 0, 1, 2, 3, 0], mode, 1.5), x)
    value = 1.5 if mode == "constant" else None
    assert_close(actual, F.pad(torch.tensor(x).abs(), (3, 0, 1, 2), mode, value))


@pytest.mark.parametrize("target", [None, "generic"])
@pytest.mark.parametrize(
    ("ours", "theirs", "floor"),
    [
        (op.exp, torch.exp, 1e-37),
        (op.log, torch.log, 0),
        (op.nn.softplus, F.softplus, 1e-37),
        (op.sigmoid, torch.sigmoid, 1e-37),
        (op.tanh, torch.tanh, 0),
        (op.erf, torch.erf, 0),
        (op.nn.silu, F.silu, 1e-35),
        (op.nn.gelu, F.gelu, 1e-6),
        (op.nn.gelu_tanh, lambda x: F.gelu(x, approximate="tanh"), 1e-6),
        (op.nn.relu, F.relu, 0),
        (op.round, torch.round, 0),
    ],
)
def test_functions_over_their_whole_range(ours, theirs, floor, target):
    sizes = np.concatenate([np.geomspace(1e-20, 1e9, 2000), np.linspace(0, 100, 4001)])
    if ours is op.log:
        sizes = np.concatenate([sizes, np.geomspace(1e-45, 3e38, 500), [np.inf]])
    x = np.concatenate([sizes, -sizes, [np.nan]]).astype("float32")
    expected = theirs(torch.tensor(x).double()).float()
    np.testing.assert_allclose(run(ours, x, target=target), expected, rtol=2e-6, atol=floor)


@pytest.mark.parametrize("target", [None, "generic"])
def test_conditions(target):
    rng = np.random.default_rng(0)
    x, slopes, mask = normal(rng, 3, 20), normal(rng, 20), normal(rng, 3, 20) > 0

    def body(x, mask):
        large = op.greater(x, const(1, "float32"))
        return (
            op.nn.prelu(x, const(slopes), 1),
            op.where(
                mask, x, op.multiply(op.astype(op.less(x, const(0, "float32")), "float32"), x)
            ),
            large,
        )

    expected = np.where(x < 0, x * slopes, x), np.where(mask, x, (x < 0) * x), x > 1
    for actual, wanted in zip(run(body, x, mask, target=target), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize("channels", [1, 32])
@pytest.mark.parametrize("extent", [(1, 1), (1, 9), (9, 1), (1, 90)])
def test_padding_around_an_image_one_pixel_thick(extent, channels):
    rng = np.random.default_rng(0)
    x, w = normal(rng, 1, channels, *extent), normal(rng, channels, channels, 3, 3)

    def body(x):
        return op.nn.conv2d(op.nn.conv2d(x, const(w), padding=1), const(w), padding=2)

    once = reference_convolution(x, w, padding=(1,) * 4)
    assert_close(run(body, x), reference_convolution(once, w, padding=(2,) * 4))
