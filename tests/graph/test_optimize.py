"""optimize keeps the answer (PyTorch's or NumPy's), reaches its normal form, and stays there."""

from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import tvm
import tvm_ffi
from hypothesis import given
from hypothesis import strategies as st
from tvm import relax
from tvm.relax import op

import d2py
from d2py.data import InputSpec
from d2py.graph import fold_input, layers, patterns
from d2py.graph.ir import Dataflow, array_of, bindings, const, op_name
from d2py.graph.names import layer_names, named, with_names

SHAPE = (2, 4, 5, 6)
X = np.random.default_rng(0).normal(0, 3, SHAPE).astype("float32")


def c(value):
    return const(value, "float32")


def module(body, shape=SHAPE, dtype="float32"):
    """A module made as a reader would: `body(x, emit)` gives the result."""
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType(shape, dtype))
    with builder.function("main", [x]):
        with builder.dataflow():
            result = builder.emit_output(body(x, builder.emit))
        builder.emit_func_output(result)
    return builder.get()


def operators(mod):
    return [op_name(value) for _, value in bindings(mod["main"]) if op_name(value)]


def check(mod, expected, x=X, **options):
    """The optimized module, once it is known to give `expected` and to be a fixed point."""
    saved = tvm.ir.save_json(mod)
    result = d2py.optimize(mod, **options)
    assert tvm.ir.save_json(mod) == saved
    tvm.ir.assert_structural_equal(d2py.optimize(result, **options), result)
    outputs = d2py.to_torch(result)(torch.tensor(x))
    found = outputs if isinstance(outputs, tuple) else (outputs,)
    for one, wanted in zip(
        found, expected if isinstance(expected, tuple) else [expected], strict=True
    ):
        wanted = np.asarray(wanted)
        assert one.shape == wanted.shape
        np.testing.assert_allclose(one.detach(), wanted, 1e-4, 1e-5 * max(1, abs(wanted).max()))
    return result


def add_step(kind, rng, y, ref, emit):
    """One more random layer, on the Relax value `y` and on its PyTorch twin `ref`."""

    def draw(*shape):
        return (rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape)).astype("float32")

    channels = ref.shape[1]
    if kind in ("conv", "transpose"):
        groups, size, pad = (
            int(rng.choice([1, 2, 4])),
            int(rng.choice([1, 3])),
            int(rng.integers(2)),
        )
        w, pad = draw(channels, channels // groups, size, size) / 2, max(pad, size // 2)
        if kind == "conv":
            call = op.nn.conv2d(y, c(w), padding=pad, groups=groups)
            return emit(call), F.conv2d(ref, torch.tensor(w), padding=pad, groups=groups)
        call = op.nn.conv2d_transpose(y, c(w), groups=groups)
        return emit(call), F.conv_transpose2d(ref, torch.tensor(w), groups=groups)
    if kind == "matmul":
        w = draw(5, ref.shape[-1])
        return emit(op.linear(y, c(w))), F.linear(ref, torch.tensor(w))
    if kind == "norm":
        gamma, beta, mean, var = *draw(3, channels), abs(draw(channels))
        call = op.nn.batch_norm(y, *map(c, (gamma, beta, mean, var)), axis=1, training=False)
        return emit(emit(call)[0]), F.batch_norm(ref, *map(torch.tensor, (mean, var, gamma, beta)))
    if kind == "pad":
        (top, bottom, left, right), value = rng.integers(0, 3, 4).tolist(), float(rng.integers(2))
        call = op.nn.pad(y, [0, 0, 0, 0, top, bottom, left, right], "constant", value)
        return emit(call), F.pad(ref, (left, right, top, bottom), value=value)
    if kind == "clip":
        return emit(op.clip(y, 0.0, 1.0)), ref.clip(0, 1)
    shapes = [(), (1, 1, 1, 1), (channels, 1, 1), (ref.shape[-1],), (2, 1, 1, 1), ref.shape[1:]]
    k = np.asarray(draw(*shapes[rng.integers(len(shapes))]))
    if kind != "divide" and rng.integers(2):
        return emit(getattr(op, kind)(c(k), y)), getattr(torch, kind)(torch.tensor(k), ref)
    return emit(getattr(op, kind)(y, c(k))), getattr(torch, kind)(ref, torch.tensor(k))


KINDS = [
    "conv",
    "conv",
    "transpose",
    "matmul",
    "norm",
    "pad",
    "clip",
    "add",
    "subtract",
    "multiply",
    "divide",
]


@pytest.mark.parametrize("fold_scales", [True, False])
@given(st.lists(st.sampled_from(KINDS), min_size=8, max_size=16), st.integers(0, 2**32))
def test_any_chain_of_layers_keeps_its_answer(fold_scales, kinds, seed):
    rng, expected = np.random.default_rng(seed), []

    def body(y, emit):
        ref, outputs = torch.tensor(X), []
        for index, kind in enumerate(kinds):
            y, ref = add_step(kind, rng, y, ref, emit)
            if index == len(kinds) - 1 or rng.random() < 0.15:  # a second reader forbids folding
                outputs.append(y)
                expected.append(ref)
        return relax.Tuple(outputs)

    mod = module(body)
    assert "nn.batch_norm" not in operators(check(mod, tuple(expected), fold_scales=fold_scales))


@pytest.mark.parametrize("kind", ["conv", "transpose"])
@pytest.mark.parametrize("fold_scales", [True, False])
def test_scales_fold_from_both_sides_unless_switched_off(kind, fold_scales):
    rng, scale, expected = np.random.default_rng(1), X[:1, :, :1, :1], []

    def body(x, emit):
        y, ref = add_step(kind, rng, emit(x * c(scale)), torch.tensor(X * scale), emit)
        y, ref = add_step("norm", rng, y, ref, emit)
        expected.append(ref)
        return y

    result = check(module(body), tuple(expected), fold_scales=fold_scales)
    assert operators(result)[-1] == "add"
    assert len(operators(result)) == (2 if fold_scales else 4)


def relu6(x):
    return op.clip(x, 0.0, 6.0)


def tanh_gate(x, cube):
    return c(1) + op.tanh(c((2 / np.pi) ** 0.5) * (x + c(0.044715) * cube))


HARDSWISH = ["multiply", "add", "clip", "multiply"]
SPELLINGS = [
    (lambda x: x * relu6(x + c(3)) / c(6), F.hardswish, HARDSWISH),
    (lambda x: relu6(c(3) + x) / c(6) * x, F.hardswish, HARDSWISH),
    (lambda x: x / c(6) * relu6(x + c(3)), F.hardswish, HARDSWISH),
    (lambda x: x * op.clip(x / c(6) + c(0.5), 0.0, 1.0), F.hardswish, HARDSWISH),
    (lambda x: x * op.clip((x + c(3)) * c(1 / 6), 0.0, 1.0), F.hardswish, HARDSWISH),
    (lambda x: x * (op.clip(x, -3.0, 3.0) / c(6) + c(0.5)), F.hardswish, HARDSWISH),
    (lambda x: x * op.minimum(op.maximum(x + c(3), c(0)), c(6)) / c(6), F.hardswish, HARDSWISH),
    (
        lambda x: x * op.clip(op.clip(x + c(3), 0, np.inf), -np.inf, 6) / c(6),
        F.hardswish,
        HARDSWISH,
    ),
    (lambda x: relu6(x + c(3)) / c(6), F.hardsigmoid, HARDSWISH[:3]),
    (lambda x: op.sigmoid(x) * x, F.silu, ["nn.silu"]),
    (lambda x: x * (op.erf(x / c(2**0.5)) + c(1)) * c(0.5), F.gelu, ["nn.gelu"]),
    (lambda x: c(0.5) * x * (c(1) + op.erf(x * c(0.5**0.5))), F.gelu, ["nn.gelu"]),
    *[
        (spelling, lambda x: F.gelu(x, approximate="tanh"), ["nn.gelu_tanh"])
        for spelling in (
            lambda x: c(0.5) * x * tanh_gate(x, op.power(x, c(3))),
            lambda x: c(0.5) * (x * tanh_gate(x, x * x * x)),
        )
    ],
]


@pytest.mark.parametrize(("spelling", "reference", "form"), SPELLINGS)
def test_equal_activations_get_one_form_and_keep_it_between_layers(spelling, reference, form):
    result = check(module(lambda x, emit: spelling(x)), reference(torch.tensor(X)))
    assert operators(result) == form

    def between_layers(x, emit):
        w = c(np.eye(4).reshape(4, 4, 1, 1))
        return op.nn.conv2d(spelling(emit(op.nn.conv2d(x, w) + c(np.ones((4, 1, 1))))), w)

    result = check(module(between_layers), reference(torch.tensor(X + 1)))
    rest = ["clip"] if reference is F.hardsigmoid else form  # its slope moves into the weights
    assert operators(result) == ["nn.conv2d", "add", *rest, "nn.conv2d"]
    flow = Dataflow(result["main"])
    assert patterns.bias_after(flow, next(iter(flow.values)))[1].shape == (4,)


@given(*[st.sampled_from(v) for v in ([1, 0.2, 1 / 6, -1], [0, 0.5, 3], [1, 6], [1, 1 / 6, -1])])
def test_look_alikes_keep_their_own_curve(a, b, high, factor):
    mod = module(lambda x, emit: x * op.clip(x * c(a) + c(b), 0.0, float(high)) * c(factor))
    expected = X * np.clip(X * a + b, 0, high) * factor
    flow = Dataflow(check(mod, expected)["main"])
    matched = any(patterns.hardswish_input(v, flow) is not None for v in flow.values.values())
    assert matched == np.allclose(expected, F.hardswish(torch.tensor(X)), atol=1e-5)


@given(st.lists(st.tuples(st.sampled_from(["minimum", "maximum"]), st.integers(-2, 2)), min_size=1))
def test_a_run_of_bounds_becomes_one_operator(bounds):
    def limited(library, x, number):
        for name, bound in bounds:
            x = getattr(library, name)(x, number(bound))
        return x

    result = check(module(lambda x, emit: limited(op, x, c)), limited(np, X, float))
    assert len(operators(result)) == 1


def test_a_gate_of_another_tensor_or_slope_is_no_silu():
    t = torch.tensor(X)
    mod = module(lambda x, emit: (x * op.sigmoid(x * c(1.702)), x * op.sigmoid(op.abs(x))))
    result = check(mod, (t * torch.sigmoid(1.702 * t), t * torch.sigmoid(t.abs())))
    assert "nn.silu" not in operators(result)


def test_division_stays_exact():
    x = np.arange(0, 41 * 240, 41, "float32").reshape(SHAPE)
    check(module(lambda x, emit: op.floor(x / c(41))), x // 41, x)


def test_a_classifier_head_becomes_mean_reshape_matmul_add():
    w, b = X[0, :3, :4, 0], X[0, :3, 0, 1]

    def body(x, emit):
        y = op.squeeze(op.expand_dims(op.nn.adaptive_avg_pool2d(x, 1), 2), [2, 3, 4])
        return op.linear(emit(op.nn.dropout(y))[0], c(w), c(b))

    result = check(module(body), X.mean((2, 3)) @ w.T + b)
    assert operators(result) == ["mean", "reshape", "matmul", "add"]


@given(st.permutations(range(4)), st.permutations(range(4)))
def test_two_permutations_become_at_most_one(p, q):
    mod = module(lambda x, emit: op.abs(op.permute_dims(op.permute_dims(x, p), q)))
    assert operators(check(mod, abs(X.transpose(p).transpose(q)))).count("permute_dims") <= 1


def test_repeated_calls_merge_but_different_attributes_do_not():
    t = torch.tensor(X)
    mod = module(lambda x, emit: op.nn.softmax(x, 1) + op.nn.softmax(x, 1) + op.nn.softmax(x, 2))
    result = check(mod, 2 * t.softmax(1) + t.softmax(2))
    assert Counter(operators(result)) == {"nn.softmax": 2, "add": 2}


def test_operators_that_numpy_does_not_cover_still_fold():
    mod = module(lambda x, emit: x + op.exp(emit(op.split(c(X), 2))[1]))
    assert operators(check(mod, X + np.exp(X[1:]))) == ["add"]
    kernels = relax.transform.LegalizeOps()(module(lambda x, emit: x + op.exp(c(X))))
    assert operators(d2py.optimize(kernels)) == ["call_tir"]


def test_integer_constants_divide_as_in_c():
    a, b = np.array([7, -7, 7, -7, 2**40]), np.array([2, 2, -2, -2, 3])
    mod = module(lambda x, emit: x + const(a) / const(b), (5,), "int64")
    (_, add), *_ = bindings(d2py.optimize(mod)["main"])
    assert array_of(add.args[1]).tolist() == [3, -3, -3, 3, 2**40 // 3]


def test_pairs_stay_and_weights_end_up_as_integers_beside_their_layer():
    w, scales, zeros = X[0, :3, 0], np.float32([0.1, 0.2, 0.05]), np.zeros(3, "int8")

    def pair(x, scale, zero):
        return op.dequantize(op.quantize(x, c(scale), const(zero), 0), c(scale), const(zero), 0)

    mod = module(
        lambda x, emit: op.linear(pair(x, 0.125, np.int8(0)), pair(c(w), scales, zeros)) * c(2)
    )
    rounded = np.clip(np.rint(w / scales[:, None]), -128, 127) * scales[:, None]
    result = check(mod, np.clip(np.rint(X * 8), -128, 127) / 8 @ rounded.T * 2)
    assert operators(result) == ["quantize", "dequantize", "dequantize", "matmul", "multiply"]


def test_a_folded_layer_keeps_its_name():
    def body(x, emit):
        y = emit(named(op.nn.conv2d(x, c(X[:, :, :1, :1])), "stem/Conv"))
        y = emit(emit(named(op.nn.batch_norm(y, *[c([1, 2])] * 4, axis=1), "stem/Norm"))[0])
        return emit(named(y * emit(named(op.sigmoid(y), "stem/Sigmoid")), "stem/Mul"))

    result = d2py.optimize(module(body))
    names = [layer_names(value) for _, value in bindings(result["main"]) if op_name(value)]
    assert names == [("stem/Conv",), ("stem/Conv", "stem/Norm"), ("stem/Mul",)]
    assert layers(result)["stem/Norm"].same_as(layers(result)["stem/Conv"])


def test_what_is_no_static_module_is_refused():
    with pytest.raises(d2py.Error, match="got a str"):
        d2py.optimize("model.onnx")
    with pytest.raises(d2py.Error, match="only known at run time"):
        d2py.optimize(module(lambda x, emit: op.abs(x), (tvm.te.var("n", "int64"), 3)))


def test_a_concat_of_a_whole_split_keeps_its_answer():
    mod = module(lambda x, emit: op.concat(emit(op.split(x, 2, axis=1)), axis=0))
    check(mod, np.concatenate(np.split(X, 2, axis=1)))


def test_calls_of_other_functions_stay():
    pattern = relax.dpl.is_op("relax.sigmoid")(relax.dpl.wildcard())
    mod = module(lambda x, emit: x * op.sigmoid(x))
    mod = relax.transform.FuseOpsByPattern([("npu.sigmoid", pattern)], annotate_codegen=True)(mod)
    result = d2py.optimize(mod)
    assert operators(result) == ["multiply"]
    (region,) = [var for var in mod.get_global_vars() if var.name_hint != "main"]
    assert tvm_ffi.structural_equal(result[region], mod[region])


@pytest.mark.parametrize(
    "options", [{"mean": 0, "std": 255}, {"mean": (9, 99, 199), "std": (5, 6, 7)}]
)
def test_fold_input_takes_pixels(options):
    spec = InputSpec(name="images", height=8, width=6, mode="BGR", **options)
    photo = np.random.default_rng(0).integers(0, 256, (10, 20, 3), "uint8")
    w = X[:, :3, :3, :3]
    mod = module(lambda x, emit: op.nn.conv2d(x, c(w), padding=1), spec.shape)
    folded = fold_input(with_names(mod, ["input.1"], ["y"]), spec)
    expected = F.conv2d(torch.tensor(spec.preprocess(photo)), torch.tensor(w), padding=1)
    assert "multiply" not in operators(check(folded, expected, spec.pixels(photo)))
    assert d2py.graph.input_names(folded) == ["input.1"]
    with pytest.raises(d2py.Error, match="pixels already"):
        fold_input(folded, spec)
    with pytest.raises(d2py.Error, match=r"has shape \(2, 4, 5, 6\)"):
        fold_input(module(lambda x, emit: op.abs(x)), spec)
