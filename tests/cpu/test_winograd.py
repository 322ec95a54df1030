from itertools import product

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from tvm.relax import op

import d2py
from d2py.cpu import instruction_set, plan
from d2py.cpu.kernels.toom_cook import algorithm
from d2py.graph.ir import const
from tests.cpu.support import (
    assert_close,
    forced_winograd,
    generators,
    module,
    normal,
    reference_convolution,
    small_paddings,
    targets,
    threads,
)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def test_every_algorithm_slides_its_filter():
    rng, count = np.random.default_rng(0), 0
    for outputs, taps, stride in product((2, 3, 4), range(1, 8), (1, 2, 3)):
        if found := algorithm(outputs, taps, stride):
            d, g = rng.normal(size=(outputs - 1) * stride + taps), rng.normal(size=taps)
            shared = np.arange(found.products).clip(max=found.matrices - 1)
            got = found.results @ ((found.pixels @ d) * (found.weights @ g)[shared])
            np.testing.assert_allclose(got, np.correlate(d, g)[::stride], atol=1e-10)
            count += 1
    assert count > 40


@settings(max_examples=25)
@given(
    st.tuples(st.integers(1, 2), st.sampled_from([1, 1, 4]), st.integers(2, 40), pairs(5, 19)),
    st.integers(1, 70),
    st.tuples(pairs(2, 4), st.sampled_from([(3, 3), (3, 3), (1, 3), (5, 2)]), pairs(1, 2)),
    small_paddings,
    st.integers(0, 200),
    targets,
    threads,
    generators,
)
def test_any_method_on_any_layer(image, channels, kind, padding, nth, target, threads, rng):
    (n, groups, depth, extent), (outputs, size, strides) = image, kind
    assume(all(map(algorithm, outputs, size, strides)))
    x, w = normal(rng, n, groups * depth, *extent), normal(rng, groups * channels, depth, *size)
    attrs = {"strides": strides, "padding": padding, "groups": groups}
    bias = normal(rng, 1, len(w), 1, 1)
    expected = (reference_convolution(x, w, **attrs) + bias).clip(0)
    residual = normal(rng, *expected.shape)

    def body(x, residual):
        return op.nn.relu(op.nn.conv2d(x, const(w), **attrs) + const(bias)) + residual

    with forced_winograd(outputs, nth):
        model = d2py.build(module(body, x, residual), target, threads)
    assert any(kernel.startswith("winograd") for _, kernel in model.kernels)
    assert_close(model(x, residual)[0], expected + residual)


@pytest.mark.parametrize(("outputs", "limit"), [(2, 4e-7), (3, 1.5e-6), (4, 1.5e-6)])
def test_the_error_is_as_stated(outputs, limit):
    rng = np.random.default_rng(0)
    x, w = normal(rng, 1, 128, 24, 24).clip(0), normal(rng, 32, 128, 3, 3)
    with forced_winograd((outputs, outputs)):
        (got,) = d2py.build(module(lambda x: op.nn.conv2d(x, const(w), padding=1), x))(x)
    expected = reference_convolution(x, w, padding=(1,) * 4)
    assert np.std(got - expected) < limit * np.std(expected)


@pytest.mark.parametrize("target", ["avx512", "avx2", "neon"])
def test_large_patches_only_where_their_weights_are_used_often(target):
    def weight_bytes(channels, extent):
        x = np.zeros((1, channels, extent, extent), "float32")
        w = normal(np.random.default_rng(0), channels, channels, 3, 3)
        mod = module(lambda x: op.nn.conv2d(x, const(w), padding=1), x)
        storages = [s for step in plan(mod, instruction_set(target)) for s in step.storages]
        return sum(s.bytes for s in storages if s.data is not None) / w.nbytes

    assert weight_bytes(64, 80) == pytest.approx(4, 0.05)
    assert weight_bytes(256, 2) < 2
