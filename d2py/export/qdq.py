"""Two edits that change nothing in a QDQ graph's meaning, and let ONNX Runtime load and run it."""

from collections import Counter

import onnx

# The nodes at which ONNX Runtime fuses, and through how many of their first inputs.
FUSED_INPUTS = {"QuantizeLinear": 1, "MatMul": 2, "Gemm": 2}


def unshare_zero_points(graph: onnx.GraphProto) -> None:
    """Gives each weight its own. ONNX Runtime's exact mode for AVX2 rewrites them one by one."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    weights = [n for n in graph.node if n.op_type == "DequantizeLinear" and n.input[0] in constants]
    readers = Counter(name for node in graph.node for name in node.input)
    for node in weights:
        if readers[node.input[2]] > 1:
            readers[node.input[2]] -= 1
            own = graph.initializer.add()
            own.CopyFrom(constants[node.input[2]])
            own.name = node.input[2] = f"{node.output[0]}/zero_point"


def fence_channel_scales(graph: onnx.GraphProto) -> None:
    """Keeps ONNX Runtime from fusing layers whose activations have a scale for each channel.

    It would pick its integer kernels for them, which then fail on any scale but a scalar. A Sum of
    one tensor is the identity, and ends the pattern that it looks for.
    """
    rank = {tensor.name: len(tensor.dims) for tensor in graph.initializer}  # of each constant
    unfusable: set[str] = set()  # float tensors that come from per-channel activations
    nodes = []
    for node in graph.node:
        quantizes = node.op_type == "QuantizeLinear"
        per_channel = False
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            data, scale = node.input[:2]
            per_channel = data not in rank and rank[scale] > 0
        if not quantizes and (per_channel or unfusable.intersection(node.input)):
            unfusable.update(node.output)
        for index in range(FUSED_INPUTS.get(node.op_type, 0)):
            name = node.input[index]
            if per_channel or name in unfusable:
                node.input[index] = f"{node.output[0]}/fence{index}"
                nodes.append(onnx.helper.make_node("Sum", [name], [node.input[index]]))
        nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(nodes)
