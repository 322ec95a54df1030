"""ONNX files as users have them, good and bad."""

import pickle

import numpy as np
import onnx
import pytest
from onnx import helper

import d2py
from d2py.graph import input_names, layers, output_names
from tests.frontend.models import check, graph_model, node_model, normal, run

X = normal(2, 2, 6, 6)


@pytest.fixture
def model():
    return node_model("Conv", X, normal(16, 2, 3, 3))


def dimensions(model):
    return model.graph.input[0].type.tensor_type.shape.dim


@pytest.mark.parametrize("size", [{"dim_param": "N"}, {"dim_value": -1}, {"dim_value": 0}, {}])
def test_a_dynamic_axis_needs_shapes(model, size):
    dimensions(model)[0].CopyFrom(onnx.TensorShapeProto.Dimension(**size))
    with pytest.raises(d2py.Error, match=r"shapes=\{'x': \(<.+>, 2, 6, 6\)\}"):
        d2py.load(model)
    assert d2py.load(model, {"x": X.shape})["main"].ret_ty.shape.values[0] == 2


def test_shapes_override_a_fixed_size_and_leave_the_model_alone(model):
    before = model.SerializeToString()
    assert run(d2py.load(model, {"x": (1, 2, 9, 4)}), normal(1, 2, 9, 4))[0].shape == (1, 16, 7, 2)
    assert model.SerializeToString() == before


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"images": X.shape}, r"no input 'images'.*\['x'\]"),
        ({"x": (2, 6, 6)}, "has 4 axes"),
        ({"x": (-1, 2, 6, 6)}, "positive whole numbers"),
        ({"x": (1.5, 2, 6, 6)}, "positive whole numbers"),
        ([X.shape], "maps input names"),
        ({"x": (1, 3, 6, 6)}, "node 'it'"),
    ],
)
def test_bad_shapes(model, shapes, message):
    with pytest.raises(d2py.Error, match=message):
        d2py.load(model, shapes)


def test_any_names_in_any_order():
    names = ["input.1", "input_1", "0", "größe:0"]
    nodes = [
        helper.make_node("Sub", ["a", "b"], ["out/0"], "twice"),
        helper.make_node("Mystery", ["a"], ["unused"]),
        helper.make_node("Sub", names[:2], ["a"], "twice"),
        helper.make_node("Mul", names[2:], ["b"]),
    ]
    feeds = {name: normal(2, 3) + index for index, name in enumerate(names)}
    mod = d2py.load(graph_model(nodes, feeds, outputs=["out/0", "0"]))
    assert (input_names(mod), output_names(mod)) == (names, ["out/0", "0"])
    assert set(layers(mod)) == {"twice", "twice_1", "b"}
    a, b, c, d = feeds.values()
    np.testing.assert_allclose(d2py.build(mod)(**feeds), [a - b - c * d, c], atol=1e-5)


def test_a_layer_that_does_nothing_keeps_its_name():
    mod = d2py.load(graph_model("a = Relu(x)\nb = Dropout(a)\ny = Neg(b)", {"x": X}))
    assert list(layers(mod)) == ["a", "b", "y"]


def test_weights_listed_as_inputs_are_bound(model):
    model.graph.input.append(helper.make_tensor_value_info("c0", 1, (16, 2, 3, 3)))
    assert input_names(check(model, x=X)) == ["x"]


def test_fp16_keeps_its_interface_and_computes_in_fp32():
    mod = check(
        node_model("Conv", X.astype("float16"), normal(4, 2, 3, 3, dtype="float16")),
        x=X.astype("float16"),
    )
    assert layers(mod)["it"].ty.dtype == "float32"


def test_local_functions_are_inlined():
    text = """
        <ir_version: 10, opset_import: ["" : 18, "local" : 1]>
        g (float[2, 2, 6, 6] x) => (float[2, 2, 6, 6] y) { y = local.Twice(x) }
        <domain: "local", opset_import: ["" : 18]>
        Twice (a) => (b) { b = Add(a, a) }
    """
    check(onnx.parser.parse_model(text), x=X)


def test_external_data(model, tmp_path):
    path, weights = tmp_path / "model.onnx", tmp_path / "weights.bin"
    wanted = d2py.frontend.run_onnx(model, {"x": X})
    onnx.save(model, path, save_as_external_data=True, location=weights.name)
    np.testing.assert_allclose(run(d2py.load(path), X), wanted, atol=1e-5)
    with pytest.raises(d2py.Error, match="Pass the path"):
        d2py.load(onnx.load(path, load_external_data=False))
    weights.write_bytes(weights.read_bytes()[:100])
    with pytest.raises(d2py.Error, match="missing or incomplete"):
        d2py.load(path)
    weights.unlink()
    with pytest.raises(d2py.Error, match=r"Copy it beside the model.*weights\.bin"):
        d2py.load(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "truncated, or is not"),
        (b"<!DOCTYPE html><title>404</title>", "truncated, or is not"),
        (b"PK\x03\x04 the start of an archive", "truncated, or is not"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (pickle.dumps({"weights": [1.0]}), "pickled checkpoint.*torch.onnx.export"),
    ],
)
def test_files_that_are_no_model(tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(d2py.Error, match=f"model.onnx.*{message}"):
        d2py.load(tmp_path / "model.onnx")


def test_a_file_cut_anywhere_is_refused(model, tmp_path):
    whole, path = model.SerializeToString(), tmp_path / "model.onnx"
    for length in [*range(0, len(whole), 37), *range(len(whole) - 9, len(whole))]:
        path.write_bytes(whole[:length])
        with pytest.raises(d2py.Error, match="truncated"):
            d2py.load(path)


@pytest.mark.parametrize("source", ["absent.onnx", ".", {"weight": X}, None])
def test_sources_that_are_no_file(source):
    with pytest.raises(d2py.Error, match=r"Check the path|Pass a path"):
        d2py.load(source)


def test_an_opset_that_is_too_old():
    with pytest.raises(d2py.Error, match="opset 6"):
        d2py.load(node_model("Relu", X, opset=6))
