"""Tiny ONNX models from text, and the check against ONNX Runtime."""

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

import d2py
from d2py.frontend import run_onnx


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, *inputs):
        return self.function(*inputs)


def normal(*shape, dtype="float32"):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def graph_model(nodes, feeds, constants=None, opset=19, outputs=None):
    """`nodes` is a list of NodeProtos, or ONNX's text for them. The last one gives the outputs."""
    if isinstance(nodes, str):
        nodes = onnx.parser.parse_graph(f"g () => () {{ {nodes} }}").node
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    weights = [numpy_helper.from_array(np.asarray(v), k) for k, v in (constants or {}).items()]
    results = [onnx.ValueInfoProto(name=name) for name in outputs or nodes[-1].output]
    graph = helper.make_graph(nodes, "test", inputs, results, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def node_model(op, x, *constants, opset=19, outputs=1, **attributes):
    """One node, named "it", that reads the input x and then constants. None leaves one out."""
    named = {f"c{i}": value for i, value in enumerate(constants) if value is not None}
    inputs = ["x", *(f"c{i}" * (value is not None) for i, value in enumerate(constants))]
    node = helper.make_node(op, inputs, [f"y{i}" for i in range(outputs)], "it", **attributes)
    return graph_model([node], {"x": x}, named, opset)


def assert_same(got, wanted, tolerance=1e-4):
    assert [(y.shape, y.dtype) for y in got] == [(y.shape, y.dtype) for y in wanted]
    for a, b in zip(got, wanted):
        if b.dtype.kind == "f":
            limit = max(tolerance, 2e-3) if b.dtype == "float16" else tolerance
            np.testing.assert_allclose(a, b, rtol=limit, atol=limit)
        else:
            np.testing.assert_array_equal(a, b)


def run(mod, *inputs):
    return d2py.build(mod, threads=1)(*inputs)


def check(model, tolerance=1e-4, **feeds):
    """Asserts that d2py computes what ONNX Runtime does, and returns the module."""
    mod = d2py.load(model, {name: x.shape for name, x in feeds.items()})
    assert_same(run(mod, *feeds.values()), run_onnx(model, feeds), tolerance)
    return mod


def check_node(op, x, *constants, **options):
    return check(node_model(op, x, *constants, **options), x=x)
