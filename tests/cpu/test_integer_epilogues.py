"""What surrounds the integer product: depthwise layers, means, and the way back to bytes."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tvm.relax import op

from d2py.cpu import INSTRUCTION_SETS, plan
from d2py.graph.ir import const
from tests.cpu.support import (
    RUNNABLE,
    assert_close,
    generators,
    module,
    reference_convolution,
    run,
    targets,
    threads,
)
from tests.cpu.test_integer_kernels import byte_types, random_bytes

WITH_DOT = [name for name in RUNNABLE if INSTRUCTION_SETS[name].dot_registers == 1]
SEEDED = np.random.default_rng(0)


def by_channel(vector):
    return np.asarray(vector, "float32").reshape(1, -1, 1, 1)


@pytest.mark.parametrize("target", WITH_DOT)
@settings(max_examples=8)
@given(
    st.tuples(st.integers(1, 2), st.integers(16, 150), st.integers(9, 14), st.integers(9, 80)),
    st.tuples(st.sampled_from([1, 2, 3, 5, 6, 7, 9]), st.integers(1, 9)),
    st.tuples(st.integers(1, 2), st.integers(1, 3)),
    st.tuples(*[st.integers(0, 4)] * 4),
    byte_types,
    threads,
    generators,
)
@example((1, 72, 3, 3), (5, 5), (1, 1), (2, 2, 2, 2), "int8", 2, SEEDED)  # shares out the weights
@example((1, 40, 9, 140), (5, 3), (2, 2), (2, 1, 2, 1), "uint8", 2, SEEDED)  # several tasks a row
def test_depthwise_sums_are_exact(target, image, size, strides, padding, dtype, threads, rng):
    x, w = random_bytes(rng, image, dtype), random_bytes(rng, (image[1], 1, *size), "int8")
    zero = random_bytes(rng, (1, image[1], 1, 1), dtype).astype("int32")
    attrs = {"strides": strides, "padding": padding, "groups": image[1]}

    def body(x):
        shifted = op.subtract(op.astype(x, "int32"), const(zero))
        return op.nn.conv2d(shifted, const(w), **attrs, out_dtype="int32")

    actual = run(body, x, target=target, threads=threads)
    np.testing.assert_array_equal(actual, reference_convolution(x - zero, w, **attrs))


def integer_layer(x, w):
    weights = op.dequantize(const(w), const(0.01, "float32"), const(0, "int8"), 0)
    return op.nn.conv2d(op.dequantize(x, const(0.01, "float32"), const(0, "int8")), weights)


@settings(max_examples=10)
@given(
    st.sampled_from([8, 24, 32, 64, 80]),
    st.sampled_from([(0, np.inf), (0, 2), (-1, 50), (-np.inf, np.inf)]),
    st.sampled_from([0.01, 0.05, 1e-10]),
    byte_types,
    targets,
    generators,
)
@example(64, (-np.inf, np.inf), 1e-10, "uint8", RUNNABLE[0], SEEDED)  # beyond 32 bits
@example(64, (0, 2), 0.01, "int8", RUNNABLE[0], SEEDED)  # both bounds lie inside the byte
def test_a_residual_block_is_within_half_a_step(channels, bounds, step, dtype, target, rng):
    x, w = random_bytes(rng, (1, 12, 4, 8), "int8"), random_bytes(rng, (channels, 12, 1, 1), "int8")
    shortcut = random_bytes(rng, (1, channels, 4, 8), "uint8")
    scale, steps = (unit * rng.uniform(1, 2, channels).astype("float32") for unit in (0.01, step))
    zero, centre = random_bytes(rng, channels, "uint8"), rng.integers(0, 40, channels).astype(dtype)
    bias, shift = (by_channel(rng.normal(0, unit, channels)) for unit in (1, step))

    def body(x, shortcut):
        y = (
            integer_layer(x, w)
            + const(bias)
            + op.dequantize(shortcut, const(scale), const(zero), 1)
        )
        y = op.nn.relu(y) if bounds == (0, np.inf) else op.clip(y, *map(float, bounds))
        return op.quantize(y + const(shift), const(steps), const(centre), 1, dtype)

    y = reference_convolution(x, w) / 1e4 + bias + (shortcut - by_channel(zero)) * by_channel(scale)
    y = (y.clip(*bounds) + shift) / by_channel(steps) + by_channel(centre)
    error = run(body, x, shortcut, target=target) - y.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    assert np.abs(error).max() < 0.501


def test_a_shortcut_is_stored_in_bytes_and_each_term_takes_one_multiplication():
    x, w = random_bytes(SEEDED, (1, 8, 4, 4), "int8"), random_bytes(SEEDED, (8, 8, 1, 1), "int8")
    grid = const(0.1, "float32"), const(0, "uint8")

    def body(x):
        shortcut = op.dequantize(op.quantize(integer_layer(x, w), *grid, 0, "uint8"), *grid)
        return op.quantize(op.nn.relu(shortcut + integer_layer(x, w[::-1])), *grid, 0, "uint8")

    layers = [step.operators for step in plan(module(body, x)) if step.multiply_adds]
    assert [(ops.count("multiply"), ops.count("quantize")) for ops in layers] == [(1, 1), (2, 1)]


@pytest.mark.parametrize("target", RUNNABLE)
def test_rounding_alone_sends_ties_to_even_and_saturates(target):
    x = np.concatenate([np.arange(-700, 704) / 2, [-np.inf, -3e9, 3e9, np.inf]]).astype("float32")
    grid = const(1, "float32"), const(0, "int8")
    actual = run(lambda x: op.quantize(x, *grid, 0, "int8"), x, target=target)
    np.testing.assert_array_equal(actual, np.rint(x).clip(-128, 127))


@settings(max_examples=8)
@given(
    st.tuples(st.integers(1, 2), st.integers(1, 150), st.integers(1, 30), st.integers(1, 30)),
    st.booleans(),
    st.booleans(),
    byte_types,
    targets,
    generators,
)
@example((1, 72, 300, 300), True, True, "uint8", RUNNABLE[0], SEEDED)
def test_the_mean_of_bytes_is_summed_in_integers(shape, last, keepdims, dtype, target, rng):
    q, zero = random_bytes(rng, shape, dtype), random_bytes(rng, shape[1], dtype)
    scale = rng.uniform(1, 2, shape[1]).astype("float32")
    stored = np.ascontiguousarray(q.transpose(0, 2, 3, 1)) if last else q

    def body(q):
        q = op.permute_dims(q, [0, 3, 1, 2]) if last else q
        return op.mean(op.dequantize(q, const(scale), const(zero), 1), [2, 3], keepdims)

    assert "mean" not in [step.kernel for step in plan(module(body, stored))]
    expected = ((q - by_channel(zero)) * by_channel(scale)).mean((2, 3), "float64", None, keepdims)
    assert_close(run(body, stored, target=target), expected)
