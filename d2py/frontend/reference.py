"""ONNX Runtime as the judge of what an ONNX model means."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from d2py.frontend.tidy import ONNX_DOMAINS, varying

# Where a rounding error in an operand can change the result by a whole step, or reorder it.
CHOICES = {
    *("ArgMax", "ArgMin", "Hardmax", "TopK"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Sign", "ThresholdedRelu"),
    *("Ceil", "Floor", "Round"),
}
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)


def run_onnx(
    model: onnx.ModelProto,
    inputs: Mapping[str, np.ndarray],
    extra: Sequence[str] = (),
    choose_from: Mapping[str, np.ndarray] | None = None,
) -> list[np.ndarray]:
    """The model's outputs and then the tensors named in `extra`, with no node fused or rewritten.

    `choose_from` holds another engine's values for some of `choice_inputs(model)`. The nodes that
    choose read those, so that both engines break near ties in the same way.
    Taught in :doc:`/doc/frontends/wrong-import`.
    """
    copy, feeds = onnx.ModelProto(), dict(inputs)
    copy.CopyFrom(model)
    graph = copy.graph
    wanted = [*(value.name for value in graph.output), *extra]
    for name, array in (choose_from or {}).items():
        feeds[_replace_for_choices(graph, name, array)] = array
    _make_sigmoids_exact(graph)
    declared = {value.name for value in graph.output}
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in set(extra) - declared)

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4  # errors are raised, and need not be printed as well
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(
        copy.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return session.run(wanted, feeds)


def choice_inputs(model: onnx.ModelProto) -> list[str]:
    """The tensors that a node ranks, compares or rounds, where they depend on the input's values.

    Taught in :doc:`/doc/frontends/wrong-import`.
    """
    varies = varying(model.graph, (value.name for value in model.graph.input))
    operands = (name for node in filter(_chooses, model.graph.node) for name in node.input)
    return [name for name in dict.fromkeys(operands) if name in varies]


def _chooses(node: onnx.NodeProto) -> bool:
    if node.op_type == "Cast":  # to an integer, it rounds
        return helper.get_node_attr_value(node, "to") not in _FLOATS
    return node.op_type in CHOICES


def _replace_for_choices(graph: onnx.GraphProto, name: str, array: np.ndarray) -> str:
    """Makes the nodes that choose from a tensor read a new input instead. Returns its name."""
    given = f"{name}:given"
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    graph.input.append(helper.make_tensor_value_info(given, element, array.shape))
    for node in filter(_chooses, graph.node):
        node.input[:] = [given if operand == name else operand for operand in node.input]
    return given


def _make_sigmoids_exact(graph: onnx.GraphProto) -> None:
    """ONNX Runtime's own sigmoid may be off by 1e-7, which is the whole of a small score."""
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        is_sigmoid = node.op_type == "Sigmoid" and node.domain in ONNX_DOMAINS
        nodes += _exact_sigmoid(node.input[0], node.output[0]) if is_sigmoid else [node]
    del graph.node[:]
    graph.node.extend(nodes)


def _exact_sigmoid(x: str, y: str) -> list[onnx.NodeProto]:
    """sigmoid(x) = exp(min(x, 0)) * sigmoid(|x|), where that sigmoid is never small."""
    nodes: list[onnx.NodeProto] = []

    def add(op: str, operand: str) -> str:
        nodes.append(helper.make_node(op, [operand], [f"{y}:step{len(nodes)}"]))
        return str(nodes[-1].output[0])

    minimum = add("Neg", add("Relu", add("Neg", x)))
    factors = [add("Exp", minimum), add("Sigmoid", add("Abs", x))]
    return [*nodes, helper.make_node("Mul", factors, [y])]


def summary(error: BaseException) -> str:
    """The line of another library's error that says what went wrong."""
    lines = str(error).strip().splitlines() or [repr(error)]
    line = lines[-1] if "TorchScript" in lines[0] else lines[0]  # its errors begin with a trace
    return line.partition(". Please ")[0].rstrip(".")
