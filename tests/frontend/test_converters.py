"""Each kind of fault in stock TVM, with ONNX Runtime as the judge."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx import helper
from tvm import topi

import d2py
from d2py.graph.ir import array_of, bindings, op_name
from tests.frontend.models import check, check_node, graph_model, node_model, normal, run

X = normal(1, 2, 5, 7)
few = settings(max_examples=12)
sides = st.integers(4, 9)


def floats(*values):
    return np.array(values, "float32")


def operators(mod):
    return [op_name(value) for _, value in bindings(mod["main"]) if op_name(value)]


def pairs(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2)


@st.composite
def windows(draw):
    kernel = draw(pairs(1, 3))
    found = {"kernel_shape": kernel, "strides": draw(pairs(1, 3))}
    if mode := draw(st.sampled_from(["", "", "VALID", "SAME_UPPER", "SAME_LOWER"])):
        assume(all(k >= s for k, s in zip(kernel, found["strides"])))
        return {**found, "auto_pad": mode}
    return {**found, "pads": [draw(st.integers(0, k - 1)) for k in kernel * 2]}


@given(
    st.tuples(sides, sides),
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from(["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]),
    st.sampled_from(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
    st.one_of(pairs(1, 14), st.tuples(*[st.sampled_from([0.4, 0.5, 1.0, 1.5, 2.0, 2.3])] * 2)),
    st.booleans(),
)
def test_resize(size, mode, convention, rounding, target, antialias):
    how = [None, [1, 2, *target]] if isinstance(target, list) else [floats(1, 1, *target)]
    options = {"coordinate_transformation_mode": convention, "nearest_mode": rounding}
    antialias = int(antialias and mode != "nearest")
    check_node("Resize", normal(1, 2, *size), None, *how, mode=mode, antialias=antialias, **options)


@few
@given(st.tuples(sides, sides), windows(), st.booleans(), st.sampled_from(["max", "in", "out"]))
def test_pooling(size, window, ceil, kind):
    more = {"outputs": 2} if kind == "max" else {"count_include_pad": int(kind == "in")}
    op = "MaxPool" if kind == "max" else "AveragePool"
    check_node(op, normal(2, 2, *size), ceil_mode=int(ceil), **window, **more)


@few
@given(st.sampled_from(["Conv", "ConvTranspose"]), windows(), st.sampled_from([1, 2, 4]))
def test_convolutions(op, window, groups):
    weights = normal(4, 4 // groups, *window["kernel_shape"])
    check_node(op, normal(1, 4, 5, 6), weights, normal(4), group=groups, **window)


@few
@given(pairs(-1, 3), pairs(-1, 3), st.sampled_from(["constant", "edge", "reflect", "wrap"]))
def test_pad(before, after, mode):
    check_node("Pad", normal(1, 2, 6, 7), before + after, np.float32(3), [2, -1], mode=mode)


@few
@given(*[st.integers(-9, 9) | st.sampled_from([2**63 - 1, -(2**63)])] * 2, st.integers(-3, 3))
def test_slice(start, end, step):
    check_node("Slice", X, [start], [end], [-1], [step or 1])


@pytest.mark.parametrize(
    ("op", "x", "constants", "options"),
    [
        ("Upsample", X, [], {"opset": 7, "scales": [1.0, 1.0, 2.0, 1.5]}),
        ("Upsample", X, [floats(1, 1, 2, 2)], {"opset": 9, "mode": "linear"}),
        ("Resize", X, [floats(1, 1, 0.6, 2)], {"opset": 10}),
        ("Resize", X, [None, floats(1, 2, 2, 1)], {}),
        ("Resize", X, [None, None, [10, 14]], {"axes": [2, 3]}),
        ("Slice", X, [], {"opset": 9, "starts": [1], "ends": [4], "axes": [2]}),
        ("Pad", X, [], {"opset": 9, "pads": [0, 0, 1, -1, 0, 0, 2, 1], "value": 1.5}),
        ("TopK", X, [], {"opset": 9, "k": 3, "outputs": 2}),
        ("TopK", X, [[3]], {"opset": 10, "outputs": 2}),
        ("Split", X, [[0, 3, 0, 4]], {"axis": 3, "outputs": 4}),
        ("Split", X, [], {"opset": 9, "split": [2, 3], "axis": 2, "outputs": 2}),
        ("Softmax", X, [], {"opset": 11}),
        ("Unsqueeze", X, [], {"opset": 11, "axes": [-1, 0]}),
        ("Clip", X.astype("float16"), [], {"opset": 9, "min": 0.0, "max": 1.0}),
        ("GlobalAveragePool", abs(normal(1, 2, 56, 56, dtype="float16")), [], {}),
        ("Pow", X, [np.int64(2)], {}),
        ("Pow", X, [np.int64(-3)], {}),
        ("Equal", X > 0, [False], {}),
        ("Cast", X * 100, [], {"to": 2}),
        ("Div", (X * 9).astype("int64"), [[-2]], {}),
        ("Mod", (X * 9).astype("int64"), [[-2]], {}),
        ("ReduceMean", (X * 9).astype("int32"), [[1, 2]], {}),
        ("ConvTranspose", X, [normal(2, 3, 3, 3)], {"strides": [2, 2], "output_shape": [10, 14]}),
        ("LayerNormalization", X, [normal(7)], {"axis": 2, "outputs": 3}),
        ("LayerNormalization", X + 50, [normal(7)], {}),
        ("GroupNormalization", X + 50, [normal(2), normal(2)], {"opset": 21, "num_groups": 1}),
        ("RoiAlign", X, [floats([1, 2, 9, 7]), [0]], {"spatial_scale": 0.5, "output_width": 2}),
        ("ScatterND", X, [[[0, -1, 2]], normal(1, 7)], {}),
    ],
)
def test_corner(op, x, constants, options):
    check_node(op, x, *constants, **options)


@pytest.mark.parametrize(
    ("opset", "text"),
    [
        (9, "c = Clip<min=0.0, max=0.5>(w)"),
        (11, "c = Clip(w, half)"),
        (9, "c = ReduceMax<axes=[1]>(w)"),
        (11, "c = ReduceSum<axes=[-1], keepdims=0>(w)"),
        (13, "c = ReduceL2<axes=[0]>(w)"),
        (9, "c = Slice<starts=[1], ends=[2], axes=[0]>(w)"),
        (9, "c, d = Split<axis=0, split=[1, 6]>(w)"),
        (11, "c = Softmax<axis=0>(w)"),
        (9, "i = Div(minus, two)\nc = Gather(w, i)"),
    ],
)
def test_constants_fold_by_the_models_own_opset(opset, text):
    constants = {"w": normal(7, 7), "half": np.float32(0.5), "minus": -5, "two": 2}
    x = normal(7, 7)
    check(graph_model(f"{text}\ny = Add(x, c)", {"x": x}, constants, opset), x=x)


def test_shape_arithmetic_folds_away():
    text = """
        shape = Shape(x)
        channels = Gather(shape, one)
        half = Div(channels, two)
        part = Slice(x, zero, half, one)
        batch = Gather(shape, zero)
        target = Concat<axis=0>(batch, rest)
        flat = Reshape(part, target)
        k = Min(channels, two)
        best, where = TopK(flat, k)
    """
    constants = {"zero": [0], "one": [1], "two": [2], "rest": [-1]}
    mod = check(graph_model(text, {"x": X}, constants), x=X)
    assert operators(mod) == ["strided_slice", "reshape", "topk"]


def test_a_branch_on_a_shape_is_taken_at_import():
    text = """
        size = Size(x)
        large = Greater(size, ten)
        y = If<then_branch = a () => (t) { t = Relu(x) },
               else_branch = b () => (e) { e = Neg(x) }>(large)
    """
    assert operators(check(graph_model(text, {"x": X}, {"ten": 10}), x=X)) == ["nn.relu"]


def test_sequences():
    text = """
        parts = SplitToSequence<axis=3>(x, three)
        last = SequenceAt(parts, minus)
        both = SequenceConstruct(last, x)
        y = ConcatFromSequence<axis=3>(both)
    """
    check(graph_model(text, {"x": X}, {"three": 3, "minus": -1}), x=X)


@pytest.mark.parametrize(
    ("op", "constants", "options", "expected"),
    [
        ("Clip", [np.float32(0), np.float32(6)], {}, "clip"),
        ("Pad", [[0, 0, 1, 1, 0, 0, 1, 1]], {}, "nn.pad"),
        ("Resize", [None, floats(1, 1, 2, 2)], {}, "image.resize2d"),
        ("Resize", [None, None, [1, 2, 33, 20]], {"mode": "linear"}, "image.resize2d"),
        ("Tile", [[1, 1, 2, 1]], {}, "tile"),
    ],
)
def test_passes_can_see_the_operator(op, constants, options, expected):
    assert operators(d2py.load(node_model(op, X, *constants, **options))) == [expected]


def test_quantized_pairs_and_integer_weights_are_kept():
    text = """
        q = QuantizeLinear(x, s, z)
        d = DequantizeLinear(q, s, z)
        wq = QuantizeLinear<axis=0>(w, ws, wz)
        wd = DequantizeLinear<axis=0>(wq, ws, wz)
        bias = DequantizeLinear<axis=0>(b, ws)
        y = Conv(d, wd, bias)
    """
    constants = {"s": np.float32(0.03), "z": np.uint8(120), "w": normal(3, 2, 3, 3)}
    constants |= {"ws": floats(0.02, 0.03, 0.04), "wz": np.zeros(3, "int8")}
    mod = check(graph_model(text, {"x": X}, {**constants, "b": np.int32([5, -70, 9])}), x=X)
    assert operators(mod) == ["quantize", "dequantize", "dequantize", "nn.conv2d", "add"]
    weights = [value for _, value in bindings(mod["main"])][2].args[0]
    assert array_of(weights).dtype == "int8"


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (node_model("RoiAlign", X, floats([1, 1, 4, 4]), [0], mode="max"), "mode='max'"),
        (node_model("Relu", X, leak=0.5), "leak"),
        (node_model("Dropout", X, np.float32(0.5), True), "training mode"),
        (node_model("NonZero", X), "depends on the data"),
        (node_model("Gather", X, [2], axis=1), "out of range"),
        (node_model("Reshape", X, [1, 64]), "reshape|Reshape"),
        (node_model("Conv", X, normal(3, 2, 9, 9)), "smaller than its kernel"),
        (node_model("ConstantOfShape", np.int64([2])), "depend on the input"),
        (node_model("Expand", X, [2**40, 1, 1, 1]), "elements"),
        (node_model("Mystery", X, domain="com.example"), "com.example.Mystery"),
    ],
)
def test_refusals_name_the_node_and_the_cause(model, cause):
    with pytest.raises(d2py.Error, match=f"'it'.*({cause})"):
        d2py.load(model)


def test_a_converter_of_ones_own_must_read_everything():
    node = helper.make_node("Scale", ["x"], ["y"], "it", domain="com.example", by=2.0)
    model = graph_model([node], {"x": X})

    def scale(node):
        return node.tensor(0) * d2py.graph.ir.const(node.attribute("by"), "float32")

    assert operators(d2py.load(model, converters={"Scale": scale})) == ["multiply"]
    with pytest.raises(d2py.Error, match=r"'it'.*by=2"):
        d2py.load(model, converters={"Scale": lambda node: node.tensor(0)})


def test_a_converter_may_bring_a_kernel():
    def twice(node):
        return node.builder.call_te(lambda x: topi.add(x, x), node.tensor(0))

    mod = d2py.load(node_model("Twice", X, domain="com.example"), converters={"Twice": twice})
    np.testing.assert_array_equal(run(mod, X)[0], 2 * X)


@pytest.mark.parametrize(
    ("op", "reduction"),
    [("ReduceMax", np.max), ("ReduceMin", np.min), ("ReduceLogSumExp", np.logaddexp.reduce)],
)
def test_reductions_of_infinities(op, reduction):
    x = floats([-np.inf] * 3, [np.inf] * 3, [-np.inf, 1, 2], [np.inf, 1, 2])
    (got,) = run(d2py.load(node_model(op, x, [1], keepdims=0)), x)
    np.testing.assert_allclose(got, reduction(x, axis=1), rtol=1e-6)


def test_a_generic_kernel_reads_an_input_at_any_address():
    model = d2py.build(d2py.load(node_model("Gather", normal(1, 64), np.array(0))), threads=1)
    memory = normal(80)
    for start in range(16):
        row = memory[start : start + 64]
        np.testing.assert_array_equal(model(row[None])[0], row)
