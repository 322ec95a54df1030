import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm.relax import op

from d2py.cpu import plan
from d2py.graph.ir import const
from tests.cpu.support import assert_close, generators, module, normal, run, targets


@st.composite
def layers(draw):
    """The shapes of image and weights, and the attributes. Most have phases of one size."""
    size, strides, before, after, extra, extent = [], [], [], [], [], []
    for _ in range(2):
        k, s, pixels = draw(st.integers(1, 5)), draw(st.integers(1, 3)), draw(st.integers(1, 6))
        length = (pixels - 1) * s + k
        crop = draw(st.integers(0, min(3, length - 1)))
        end = draw(st.integers(0, min(2, length - 1 - crop)))
        more = (crop + end - length) % s * draw(st.sampled_from([1, 1, 1, 0]))
        numbers = k, s, crop, end, more, pixels
        for values, value in zip((size, strides, before, after, extra, extent), numbers):
            values.append(value)
    groups, depth = draw(st.integers(1, 2)), draw(st.integers(1, 9))
    weights = groups * depth, draw(st.sampled_from([19, 32, 16, 2])), *size
    attrs = {"strides": strides, "padding": before + after, "output_padding": extra}
    return (draw(st.integers(1, 2)), groups * depth, *extent), weights, attrs | {"groups": groups}


def reference(x, w, strides, padding, output_padding, groups):
    x, w = torch.tensor(x, dtype=torch.float64), torch.tensor(w, dtype=torch.float64)
    y = torch.conv_transpose2d(x, w, None, strides, 0, output_padding, groups).numpy()
    top, left, bottom, right = padding
    return y[:, :, top : y.shape[2] - bottom, left : y.shape[3] - right]


@settings(max_examples=15)
@given(layers(), targets, generators)
def test_float_with_a_fused_addition(layer, target, rng):
    image, weights, attrs = layer
    x, w = normal(rng, *image), normal(rng, *weights)
    expected = reference(x, w, **attrs)
    other = normal(rng, *expected.shape)

    def body(x, other):
        return op.nn.conv2d_transpose(x, const(w), **attrs) + other

    assert_close(run(body, x, other, target=target), expected + other)


@settings(max_examples=20)
@given(layers(), targets, generators)
def test_integers_with_zero_points_and_scales_by_channel(layer, target, rng):
    image, weights, attrs = layer
    q, w = rng.integers(0, 256, image, "uint8"), rng.integers(-128, 128, weights, "int8")
    zero, scale = rng.integers(0, 256, image[1], "uint8"), rng.random(weights[1], "float32") + 1

    def body(q):
        x = op.dequantize(q, const(0.5, "float32"), const(zero), 1)
        real = op.dequantize(const(w), const(scale), const(0, "int8"), 1)
        return op.nn.conv2d_transpose(x, real, **attrs)

    assert all(s.kernel.endswith("_int8") for s in plan(module(body, q)) if s.multiply_adds)
    x = (q.astype("float64") - zero[:, None, None]) / 2
    assert_close(run(body, q, target=target), reference(x, w * scale[:, None, None], **attrs))


@pytest.mark.parametrize(("size", "crop", "extra"), [(2, 0, 0), (4, 1, 0), (3, 1, 1)])
def test_the_usual_forms_write_into_a_padded_concat(size, crop, extra):
    rng = np.random.default_rng(0)
    shapes = (8, 4, 1, 1), (8, 16, size, size), (4, 32, 3, 3)
    first, up, last = (const(normal(rng, *shape)) for shape in shapes)

    def body(x):
        y = op.nn.conv2d_transpose(op.nn.conv2d(x, first), up, 2, crop, extra)
        skip = op.nn.conv2d_transpose(op.nn.conv2d(op.abs(x), first), up, 2, crop, extra)
        return op.sum(op.nn.conv2d(op.concat([op.nn.relu(y), skip], 1), last, padding=1), 1)

    kernels = [step.kernel for step in plan(module(body, normal(rng, 1, 4, 6, 5)))]
    assert kernels.count("transposed") == 2
    assert "copy" not in kernels
