from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tvm.relax import op

import d2py
from d2py.cpu import plan
from d2py.graph.ir import const
from tests.cpu.support import (
    RUNNABLE,
    assert_close,
    convolutions,
    forced_winograd,
    generators,
    module,
    normal,
    reference_convolution,
    run,
    small_paddings,
    targets,
    threads,
)

byte_types = st.sampled_from(["uint8", "int8"])


def random_bytes(rng, shape, dtype):
    """A third each of the smallest value, the largest, and anything."""
    limits = np.iinfo(dtype)
    anything = rng.integers(limits.min, limits.max + 1, shape)
    return np.choose(rng.integers(0, 3, shape), [limits.min, limits.max, anything]).astype(dtype)


@pytest.mark.parametrize("target", RUNNABLE)
@settings(max_examples=15)
@given(convolutions(), byte_types, threads, generators)
def test_accumulators_are_exact(target, layer, dtype, threads, rng):
    image, kernel, attrs = layer
    x, w = random_bytes(rng, image, dtype), random_bytes(rng, kernel, "int8")
    zero = random_bytes(rng, (1, image[1], 1, 1), dtype).astype("int32")

    def body(x):
        shifted = op.subtract(op.astype(x, "int32"), const(zero))
        return op.nn.conv2d(shifted, const(w), **attrs, out_dtype="int32")

    actual = run(body, x, target=target, threads=threads)
    np.testing.assert_array_equal(actual, reference_convolution(x - zero, w, **attrs))


def seven_bit_convolution(x, zero, w, padding=1):
    shifted = op.subtract(op.astype(op.clip(x, 0, 127), "int32"), const(zero, "int32"))
    return op.nn.conv2d(shifted, const(w), padding=padding, out_dtype="int32")


@pytest.mark.parametrize("target", RUNNABLE)
@settings(max_examples=8)
@given(
    st.tuples(st.integers(1, 2), st.integers(16, 70), st.integers(6, 15), st.integers(3, 40)),
    st.integers(1, 90),
    small_paddings,
    threads,
    generators,
)
@example((2, 130, 7, 9), 300, (1, 1, 1, 1), 2, np.random.default_rng(0))  # shares out the weights
def test_winograd_on_seven_bits_is_exact(target, image, channels, padding, threads, rng):
    x, zero = (
        random_bytes(rng, image, "uint8"),
        random_bytes(rng, (1, image[1], 1, 1), "uint8") // 2,
    )
    # Columns of weights whose sums reach both ends of a byte.
    columns = np.array([[127, 0, -127], [42, 43, 42], [-42, 43, -42], [0, -127, 0], [5, -9, 2]])
    w = columns[rng.integers(0, 5, (channels, image[1], 3))].transpose(0, 1, 3, 2).astype("int8")
    body = partial(seven_bit_convolution, zero=zero, w=w, padding=padding)
    assert "winograd_int8" in [step.kernel for step in plan(module(body, x), "generic")]
    expected = reference_convolution(np.minimum(x, 127) - zero.astype(int), w, padding=padding)
    np.testing.assert_array_equal(run(body, x, target=target, threads=threads), expected)


@pytest.mark.parametrize("target", [name for name in RUNNABLE if name in ("avx512", "avx2")])
@settings(max_examples=10)
@given(
    st.tuples(st.integers(1, 2), st.integers(24, 70), st.integers(14, 21), st.integers(14, 21)),
    st.sampled_from([24, 33, 90, 600]),
    small_paddings,
    byte_types,
    threads,
    generators,
)
def test_winograd_on_sixteen_bits_is_exact(target, image, channels, padding, dtype, threads, rng):
    x, w = random_bytes(rng, image, dtype), random_bytes(rng, (channels, image[1], 3, 3), "int8")
    zero = random_bytes(rng, (1, image[1], 1, 1), dtype).astype("int32")
    stride = int(rng.integers(1, 3))

    def body(x):
        shifted = op.subtract(op.astype(x, "int32"), const(zero))
        return op.nn.conv2d(shifted, const(w), stride, padding, out_dtype="int32")

    with forced_winograd((stride + 1, 2)):
        assert "winograd_int8" in [step.kernel for step in plan(module(body, x), target)]
        actual = run(body, x, target=target, threads=threads)
    np.testing.assert_array_equal(actual, reference_convolution(x - zero, w, stride, padding))


@pytest.mark.parametrize(("weight", "zero"), [(43, 0), (1, 128)])
def test_numbers_too_large_for_winograd_get_the_plain_kernel(weight, zero):
    x = random_bytes(np.random.default_rng(0), (1, 32, 6, 6), "uint8")
    w = np.full((4, 32, 3, 3), weight, "int8")
    body = partial(seven_bit_convolution, zero=np.full((1, 32, 1, 1), zero), w=w)
    expected = reference_convolution(np.minimum(x, 127).astype(int) - zero, w, padding=[1] * 4)
    np.testing.assert_array_equal(run(body, x), expected)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize(("dtype", "pixel"), [("uint8", 255), ("int8", -128), ("int8", 127)])
def test_nothing_saturates(target, dtype, pixel):
    x = np.full((3, 4099), pixel, dtype)
    w = np.tile(np.array([-128, 127], "int8"), (4099, 10))
    actual = run(lambda x: op.matmul(x, const(w), out_dtype="int32"), x, target=target)
    np.testing.assert_array_equal(actual, x.astype("int64") @ w.astype("int64"))


def test_a_depthwise_sum_too_large_for_float_lanes_is_exact():
    x, w = np.full((1, 2, 25, 25), 255, "uint8"), np.full((2, 1, 25, 25), 127, "int8")
    actual = run(lambda x: op.nn.conv2d(x, const(w), groups=2, out_dtype="int32"), x)
    np.testing.assert_array_equal(actual, reference_convolution(x, w, groups=2))


@given(convolutions(), byte_types, targets, generators)
def test_quantized_layer_is_within_a_step_of_float_arithmetic(layer, dtype, target, rng):
    image, kernel, attrs = layer
    x, w = random_bytes(rng, image, dtype), random_bytes(rng, kernel, "int8")
    zero = random_bytes(rng, image[1], dtype)
    scales = rng.uniform(1e-3, 2e-3, kernel[0]).astype("float32")
    sums = reference_convolution(x - zero[:, None, None].astype(int), w, **attrs)
    y = sums * 0.01 * scales[:, None, None]
    y = y / (1 + np.exp(-y))
    step = np.float32(max(y.max(), 1) / 200)

    def body(x):
        x = op.dequantize(x, const(0.01, "float32"), const(zero), 1)
        weights = op.dequantize(const(w), const(scales), const(0, "int8"), 0)
        y = op.nn.silu(op.nn.conv2d(x, weights, **attrs))
        return op.quantize(y, const(step), const(57, "uint8"), 1, "uint8")

    assert sum(s.kernel.endswith("int8") for s in plan(module(body, x))) == 1
    error = run(body, x, target=target) - np.clip(y / step + 57, 0, 255)
    assert np.abs(error).max() < 0.5 + 1e-3 / step


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_quantize_rounds_ties_to_even_and_saturates(dtype):
    x = np.concatenate([np.arange(-600, 600), [-1e30, 1e30, np.inf]]).astype("float32")
    actual = run(lambda x: op.quantize(x, const(2, "float32"), const(3, dtype), 0, dtype), x)
    limits = np.iinfo(dtype)
    np.testing.assert_array_equal(actual, np.clip(np.rint(x / 2) + 3, limits.min, limits.max))


def test_split_pool_resize_and_concat_stay_in_bytes():
    rng = np.random.default_rng(0)
    x = random_bytes(rng, (1, 32, 6, 6), "uint8")
    scale, zero = rng.uniform(1, 2, 32).astype("float32"), random_bytes(rng, 32, "uint8")

    def body(x):
        halves = op.split(op.dequantize(x, const(scale), const(zero), 1), 2, 1)
        pooled = op.nn.max_pool2d(halves[0], 2, 2)
        grown = op.image.resize2d(
            pooled, (6, 6), None, "NCHW", "nearest_neighbor", "asymmetric", "floor"
        )
        return op.quantize(op.concat([grown, halves[1]], 1), const(scale), const(zero), 1, "uint8")

    steps = plan(module(body, x))
    assert not any("quantize" in name for step in steps for name in step.operators)
    grown = x[:, :16].reshape(1, 16, 3, 2, 3, 2).max((3, 5)).repeat(2, 2).repeat(2, 3)
    np.testing.assert_array_equal(run(body, x), np.concatenate([grown, x[:, 16:]], 1))


def test_input_scales_that_differ_within_a_sum_run_in_float():
    rng = np.random.default_rng(0)
    x, w = random_bytes(rng, (1, 8, 5, 5), "uint8"), random_bytes(rng, (4, 8, 1, 1), "int8")
    scale = np.abs(normal(rng, 8))

    def body(x):
        weights = op.dequantize(const(w), const(0.5, "float32"), const(0, "int8"), 0)
        return op.nn.conv2d(op.dequantize(x, const(scale), const(0, "uint8"), 1), weights)

    assert_close(run(body, x), reference_convolution(x * scale[:, None, None], w * 0.5))


def test_a_concat_of_one_grid_feeds_an_integer_kernel():
    rng = np.random.default_rng(0)
    a, b = (random_bytes(rng, (1, 8, 5, 5), "uint8") for _ in range(2))
    w = random_bytes(rng, (4, 16, 3, 3), "int8")

    def body(*parts):
        x = op.concat(
            [op.dequantize(q, const(0.5, "float32"), const(9, "uint8")) for q in parts], 1
        )
        return op.nn.conv2d(x, op.dequantize(const(w), const(1, "float32"), const(0, "int8")))

    assert any(step.kernel == "conv_int8" for step in plan(module(body, a, b)))
    assert_close(run(body, a, b), reference_convolution(np.concatenate([a, b], 1) / 2 - 4.5, w))


def test_a_transposed_convolution_with_quantized_weights_gets_a_generated_kernel():
    rng = np.random.default_rng(0)
    x, w = normal(rng, 1, 8, 5, 5), random_bytes(rng, (8, 4, 2, 2), "int8")

    def body(x):
        weights = op.dequantize(const(w), const(0.5, "float32"), const(0, "int8"))
        return op.nn.conv2d_transpose(x, weights, 2)

    assert_close(run(body, x), np.einsum("nchw,coij->nohiwj", x, w / 2).reshape(1, 4, 10, 10))


@pytest.mark.parametrize("shape", [(4, 1), (4, 8), (3, 40)])
def test_layer_norm_reads_bytes(shape):
    q = random_bytes(np.random.default_rng(0), shape, "int8")
    ones = np.ones(shape[1], "float32")

    def body(q):
        x = op.dequantize(q, const(0.5, "float32"), const(0, "int8"))
        return op.nn.layer_norm(x, const(ones), const(0 * ones), [-1])

    x = q / 2
    expected = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    assert_close(run(body, q), expected)


def test_floats_of_a_known_range_compile():
    """Saturated integers that turn into floats, and back: TVM's range analysis failed on these."""
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 8, 1), torch.nn.LayerNorm(11), torch.nn.Conv2d(8, 4, 1)
    net, x = torch.nn.Sequential(*layers).eval(), normal(np.random.default_rng(0), 1, 3, 9, 11)
    with pytest.warns(d2py.quant.QuantizationWarning, match="stay in float"):
        mod = d2py.quantize(
            d2py.load(net, {"x": x.shape}), [{"x": x}, {"x": x / 2}], preset="accelerator"
        )
    assert_close(d2py.build(mod)(x)[0], net(torch.tensor(x)).detach(), tolerance=0.05)
