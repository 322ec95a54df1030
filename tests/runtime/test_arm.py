"""The Arm kernels, run under QEMU. One model holds many layers, since each run starts a process."""

import numpy as np
import pytest
from tvm import relax
from tvm.relax import op

import d2py
from d2py.book.native import emulate
from d2py.cpu import plan
from d2py.graph.ir import const
from tests.cpu.support import assert_close, module, normal, reference_convolution

# A Raspberry Pi 4 and a Raspberry Pi 5.
BOARDS = [("neon", "cortex-a72"), ("neon-dot", "cortex-a76")]
LAYERS = [
    ((1, 19, 9, 13), (37, 19, 3, 3), {"padding": (1, 1, 1, 1)}),
    ((2, 3, 17, 12), (16, 3, 5, 3), {"padding": (2, 0, 1, 3), "strides": (2, 2)}),
    ((1, 22, 8, 11), (22, 1, 3, 3), {"padding": (2, 2, 2, 2), "dilation": (2, 1), "groups": 22}),
    ((1, 15, 6, 6), (21, 5, 1, 1), {"groups": 3}),
]


@pytest.fixture(autouse=True)
def tools(asset):
    for name in ("aarch64-linux-gnu-g++", "qemu-aarch64", "tvm-aarch64"):
        asset(name)


def run(cases, target, cpu):
    """Each case is an array, and a function from its variable to a result."""
    arrays = [array for array, _ in cases]
    mod = module(lambda *xs: relax.Tuple([f(x) for x, (_, f) in zip(xs, cases)]), *arrays)
    return emulate(d2py.build(mod, target), *arrays, cpu=cpu)


def extremes(rng, shape, dtype):
    limits = np.iinfo(dtype)
    return rng.choice([limits.min, limits.max, limits.min + 1, 3], shape).astype(dtype)


def test_float_layers_equal_the_reference():
    rng, cases, expected = np.random.default_rng(0), [], []
    for image, kernel, attrs in LAYERS:
        x, w = normal(rng, *image), normal(rng, *kernel)
        cases.append((x, lambda x, w=w, a=attrs: op.nn.silu(op.nn.conv2d(x, const(w), **a))))
        y = reference_convolution(x, w, **attrs)
        expected.append(y / (1 + np.exp(-y)))
    x = normal(rng, 5, 33)
    cases += [(x, op.nn.softmax), (x, lambda x: op.sort(x))]
    expected += [np.exp(x) / np.exp(x).sum(1, keepdims=True), np.sort(x)]
    for actual, wanted in zip(run(cases, *BOARDS[0]), expected, strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize(("target", "cpu"), BOARDS)
def test_accumulators_are_exact_at_the_extremes(target, cpu):
    rng, cases, expected = np.random.default_rng(0), [], []
    for (image, kernel, attrs), dtype in zip(LAYERS, ["uint8", "int8", "uint8", "uint8"]):
        x, w = extremes(rng, image, dtype), extremes(rng, kernel, "int8")
        zero = extremes(rng, (1, image[1], 1, 1), dtype).astype("int32")

        def layer(x, w=w, zero=zero, attrs=attrs):
            shifted = op.subtract(op.astype(x, "int32"), const(zero))
            return op.nn.conv2d(shifted, const(w), **attrs, out_dtype="int32")

        cases.append((x, layer))
        expected.append(reference_convolution(x - zero, w, **attrs))
    weights = np.tile(np.array([-128, 127], "int8"), (4099, 10))
    for dtype in ("uint8", "int8"):
        x = np.array([[np.iinfo(dtype).min], [np.iinfo(dtype).max]], dtype).repeat(4099, 1)
        cases.append((x, lambda x: op.matmul(x, const(weights), out_dtype="int32")))
        expected.append(x.astype("int64") @ weights.astype("int64"))
    x = np.concatenate([np.arange(-600, 600), [-1e30, 1e30, np.inf]]).astype("float32")
    cases.append((x, lambda x: op.quantize(x, const(2, "float32"), const(3, "uint8"), 0, "uint8")))
    expected.append(np.clip(np.rint(x / 2) + 3, 0, 255))
    for actual, wanted in zip(run(cases, target, cpu), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize(("target", "cpu"), BOARDS)
def test_winograd_equals_the_reference_in_float_and_on_seven_bits(target, cpu):
    rng, padding = np.random.default_rng(0), (1, 0, 1, 2)
    x, w = normal(rng, 1, 27, 15, 17), normal(rng, 29, 27, 3, 3)
    pixels = extremes(rng, (1, 35, 7, 9), "uint8")
    zero = rng.integers(0, 128, (1, 35, 1, 1), "int32")
    # Columns of weights whose sums reach both ends of a byte.
    columns = np.array([[127, 0, -127], [42, 43, 42], [-42, 43, -42], [0, -127, 0]], "int8")
    narrow = rng.choice(columns, (21, 35, 3)).transpose(0, 1, 3, 2)

    def layers(x, pixels):
        shifted = op.subtract(op.astype(op.clip(pixels, 0, 127), "int32"), const(zero))
        sums = op.nn.conv2d(shifted, const(narrow), padding=padding, out_dtype="int32")
        return relax.Tuple([op.nn.conv2d(x, const(w), padding=padding), sums])

    mod = module(layers, x, pixels)
    assert {"winograd", "winograd_int8"} <= {step.kernel for step in plan(mod, target)}
    floats, sums = emulate(d2py.build(mod, target), x, pixels, cpu=cpu)
    assert_close(floats, reference_convolution(x, w, padding=padding))
    expected = reference_convolution(np.minimum(pixels, 127) - zero, narrow, padding=padding)
    np.testing.assert_array_equal(sums, expected)


def test_the_dot_product_target_uses_an_instruction_that_older_cores_lack():
    x, w = np.ones((4, 64), "int8"), np.arange(64 * 8).reshape(64, 8).astype("int8")
    with pytest.raises(RuntimeError, match="Illegal instruction"):
        run([(x, lambda x: op.matmul(x, const(w), out_dtype="int32"))], "neon-dot", "cortex-a72")
