"""`precision="bf16"`: the pass on any CPU, and the kernels on one that has the instructions."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import te
from tvm.relax import op

import d2py
from d2py.cpu import bf16, instruction_set, plan
from d2py.graph.ir import Dataflow, const, dtype_of, op_name
from d2py.lower.precision import to_half
from tests.cpu.support import (
    RUNNABLE,
    assert_close,
    convolutions,
    generators,
    module,
    normal,
    reference_convolution,
    uses_generic,
)
from tests.cpu.test_graphs import STEPS, convolve, random_graph, unary

TARGET = "avx512-bf16"
needs_bf16 = pytest.mark.skipif(TARGET not in RUNNABLE, reason="this CPU has no bf16 instructions")


def rounded(array, dtype="bfloat16"):
    return torch.tensor(array).to(getattr(torch, dtype)).float().numpy()


def run(body, x, without=()):
    """Runs on NaNs first, so that a kernel which reads more than its tensor meets them."""
    model = d2py.build(module(body, x), without=without, precision="bf16")
    assert not uses_generic(model)
    model(np.full_like(x, np.nan))
    return model(x)[0]


def kernels(mod, target=TARGET):
    steps = plan(mod, target, without=["winograd"], precision="bf16")
    return [step.kernel for step in steps if step.multiply_adds]


@needs_bf16
@settings(max_examples=15)
@given(convolutions(), generators)
def test_a_convolution_sums_the_products_of_rounded_operands_in_fp32(layer, rng):
    image, kernel, attrs = layer
    x, w, bias = normal(rng, *image), normal(rng, *kernel), normal(rng, 1, kernel[0], 1, 1)
    is_dense = np.prod(kernel[1:]) >= 16 and not 1 < attrs["groups"] == image[1] == kernel[0]
    operands = (rounded(x), rounded(w)) if is_dense else (x, w)
    actual = run(lambda x: op.nn.conv2d(x, const(w), **attrs) + const(bias), x, ["winograd"])
    assert_close(actual, reference_convolution(*operands, **attrs) + bias)


@needs_bf16
@settings(max_examples=8)
@given(st.integers(2, 40), st.integers(16, 70), st.integers(1, 70), generators)
def test_a_nan_or_an_infinity_reaches_its_own_row_and_no_other(rows, depth, columns, rng):
    x, w = normal(rng, rows, depth), normal(rng, depth, columns)
    x[1, 0], x[-1, -1] = np.nan, np.inf
    expected = torch.tensor(rounded(x)) @ torch.tensor(rounded(w))
    assert_close(run(lambda x: op.matmul(x, const(w)), x), expected)


def hard_to_round():
    ties = 1 + np.arange(4) / 128 + 1 / 256
    largest = np.finfo("float32").max
    values = np.float32([*ties, *np.nextafter(np.float32(ties), 2), largest, np.inf, np.nan, 0])
    all_ones = np.int32(0x7FFFFFFF).view("float32")  # a NaN that rounding up would wrap around
    return np.concatenate([values, -values, [all_ones]])


def test_rounding_without_the_instruction():
    values = hard_to_round()
    x = te.placeholder(values.shape, "float32")
    y = te.compute(values.shape, lambda i: bf16.widened(bf16.rounded(x(i), has_instruction=False)))
    result = tvm.runtime.empty(values.shape, "float32")
    tvm.compile(te.create_prim_func([x, y]), "llvm")(tvm.runtime.tensor(values), result)
    np.testing.assert_array_equal(result.numpy(), rounded(values))


@pytest.mark.parametrize("width", [1, 5, 16, 40])
@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=needs_bf16)])
def test_rounding_is_to_the_nearest_and_then_to_even(precision, width):
    x = np.repeat(hard_to_round()[:, None], width + 1, 1)

    def body(x):
        half = op.astype(op.strided_slice(x, [1], [0], [width]), "bfloat16")
        return op.astype(op.flip(half, 0), "float32")

    if precision == "fp32":  # the casts are TVM's own then, and only the copy is ours
        x = rounded(x)
    (actual,) = d2py.build(module(body, x), precision=precision)(x)
    np.testing.assert_array_equal(actual, rounded(x)[::-1, :width])


@needs_bf16
def test_winograd_rounds_about_as_much_as_the_plain_sum():
    rng = np.random.default_rng(0)
    x, w = normal(rng, 1, 127, 31, 36), normal(rng, 128, 127, 3, 3)

    def body(x):
        return op.nn.conv2d(x, const(w), padding=1)

    assert "winograd_bf16" in [step.kernel for step in plan(module(body, x), precision="bf16")]
    exact = reference_convolution(x, w, padding=(1, 1, 1, 1))
    plain = reference_convolution(rounded(x), rounded(w), padding=(1, 1, 1, 1))
    assert np.std(run(body, x) - exact) < 2.5 * np.std(plain - exact)


@needs_bf16
def test_a_fused_activation_is_off_by_less_than_its_rounding():
    x = np.linspace(-12, 12, 64 * 32, dtype="float32").reshape(64, 32)
    same = np.eye(32, dtype="float32")
    actual = run(lambda x: op.matmul(op.nn.silu(op.matmul(x, const(same))), const(same)), x)
    expected = F.silu(torch.tensor(rounded(x))).numpy()
    np.testing.assert_allclose(actual, expected, rtol=1.1 * 2**-8)


def through_a_layer(ours, theirs):
    """A step whose result a convolution reads, so that it works on 16-bit tensors."""

    def step(rng, pick):
        pair = unary(ours, theirs)(rng, pick)
        return convolve(rng, lambda: pair)

    return step


MORE_STEPS = [
    through_a_layer(
        lambda x: op.nn.pad(
            op.strided_slice(x, [3], [1], [10]), [0, 0, 0, 0, 0, 0, 0, 1], "constant", 2
        ),
        lambda t: F.pad(t[..., 1:], (0, 1), value=2),
    ),
    through_a_layer(
        lambda x: op.image.resize2d(
            op.nn.max_pool2d(x, (1, 2), (1, 2)), (7, 10), method="nearest_neighbor"
        ),
        lambda t: F.interpolate(F.max_pool2d(t, (1, 2)), (7, 10)),
    ),
    through_a_layer(
        lambda x: op.nn.max_pool2d(x, 3, 1, 1, layout="NHWC"),  # TVM's own
        lambda t: F.max_pool2d(t.permute(0, 3, 1, 2), 3, 1, 1).permute(0, 2, 3, 1),
    ),
]


@needs_bf16
@settings(max_examples=10)
@given(st.integers(6, 14), st.sampled_from([(), (), ["fusion"], ["placement"]]), generators)
def test_random_graphs(length, without, rng):
    mod, image, expected = random_graph(rng, length, [*STEPS, *MORE_STEPS, *[convolve] * 4])
    model = d2py.build(mod, without=without, precision="bf16")
    model(image * np.nan)
    for actual, wanted in zip(model(image), expected, strict=True):
        assert actual.dtype == "float32"
        assert_close(actual, wanted, 0.02)


def detector(rng):
    """A layer whose result is an output too, a head, and the decoding of boxes."""
    x, first, head = normal(rng, 1, 16, 4, 5), normal(rng, 16, 16, 1, 1), normal(rng, 16, 16, 1, 1)
    bins = np.arange(16, dtype="float32").reshape(1, 16, 1, 1) + 0.3
    corners = normal(rng, 5, 4)

    def body(x):
        features = op.nn.relu(op.nn.conv2d(x, const(first / 4)))
        odds = op.nn.softmax(op.nn.conv2d(features, const(head / 4)), 1)
        return [features, op.matmul(op.nn.conv2d(odds, const(bins)), const(corners))]

    def reference(dtype):
        features = reference_convolution(rounded(x, dtype), rounded(first / 4, dtype)).clip(0)
        logits = reference_convolution(rounded(features, dtype), rounded(head / 4, dtype))
        odds = torch.tensor(logits).softmax(1).numpy()
        return features, reference_convolution(odds, bins) @ corners

    return module(body, x), x, reference


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_pass_rounds_only_the_operands_of_layers_and_leaves_the_tail(dtype):
    mod, x, reference = detector(np.random.default_rng(0))
    half = to_half(d2py.optimize(mod), dtype)
    calls = Dataflow(half["main"]).values.values()
    layers = [call for call in calls if op_name(call) in ("nn.conv2d", "matmul")]
    assert [dtype_of(call.args[0]) for call in layers] == [dtype, dtype, "float32", "float32"]
    for actual, wanted in zip(d2py.build(half, "generic")(x), reference(dtype), strict=True):
        assert_close(actual, wanted)


def test_only_a_bf16_build_asks_for_the_instructions():
    mod, _, _ = detector(np.random.default_rng(0))
    zen4 = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "znver4"}
    assert not instruction_set().bf16 and instruction_set(zen4).name == "avx512-vnni"
    assert kernels(mod, zen4) == kernels(mod) == ["conv_bf16", "conv_bf16", "expectation", "matmul"]
    assert [step.kernel for step in plan(mod, TARGET)] == [s.kernel for s in plan(mod, zen4)]
    assert "avx512bf16" not in d2py.build(mod, zen4).cpu.features
    assert "avx512bf16" in d2py.build(mod, zen4, precision="bf16").cpu.features


def test_a_cpu_without_the_instructions_gets_fp32():
    mod, x, reference = detector(np.random.default_rng(0))
    outputs = d2py.build(mod, "generic", precision="bf16")(x)
    for actual, wanted in zip(outputs, reference("float32"), strict=True):
        assert_close(actual, wanted)


@needs_bf16
def test_one_saved_file_holds_bf16_and_fp32(tmp_path):
    mod, x, reference = detector(np.random.default_rng(0))
    d2py.build(mod, ["avx2", TARGET], precision="bf16").save(tmp_path / "model.so")
    for target, dtype in [(None, "bfloat16"), ("avx2", "float32")]:
        model = d2py.Model.load(tmp_path / "model.so", target=target)
        assert_close(model(x)[1], reference(dtype)[1])


def test_a_quantized_module_runs_its_float_layers_in_bf16():
    rng = np.random.default_rng(0)
    x, weights = normal(rng, 1, 16, 6, 6), [normal(rng, 16, 16, 1, 1) / 4 for _ in range(3)]

    def body(x):
        for w in weights:
            x = op.nn.relu(op.nn.conv2d(x, const(w)))
        return x

    qmod = d2py.quantize(module(body, x), [{"x0": x}], skip_conv_layers=[0, 2])
    assert kernels(qmod) == ["conv_bf16", "conv_int8", "conv_bf16"]
    expected = x
    for w in weights:
        expected = reference_convolution(expected, w).clip(0)
    assert_close(d2py.build(qmod, precision="bf16")(x)[0], expected, 0.03)


@pytest.mark.parametrize("precision", ["fp16", "int8", "bfloat16", None])
def test_an_unknown_precision_is_named(precision):
    with pytest.raises(d2py.Error, match=f"`precision` is {precision!r}"):
        d2py.build(module(op.nn.relu, np.zeros(3, "float32")), precision=precision)
