"""IRModule to an ONNX file, by way of PyTorch's exporter."""

import io
import json
import warnings
from pathlib import Path
from typing import Any

import onnx
import onnxslim
import torch
import tvm

from d2py.export.operators import OPERATORS
from d2py.export.pytorch import trace
from d2py.export.qdq import fence_channel_scales, unshare_zero_points
from d2py.export.quantized import linear_node
from d2py.frontend.cards import METADATA_KEY
from d2py.graph.ir import dtype_of, shape_of
from d2py.graph.names import input_names, metadata_of, output_names
from d2py.utils.file import atomic_write

OPSET = 17  # has LayerNormalization, and is old enough for most tool chains


def to_onnx(mod: tvm.IRModule, path: str | Path) -> Path:
    """Writes `mod` as an ONNX file, with its own input and output names and its card.

    A quantized module is written in QDQ form: 8-bit weights, and QuantizeLinear and
    DequantizeLinear nodes around float operators. Taught in :doc:`/doc/accelerators/export`.
    """
    network = trace(mod, OPERATORS | {"quantize": linear_node, "dequantize": linear_node})
    inputs = {f"input{index}": param for index, param in enumerate(mod["main"].params)}
    examples = tuple(
        torch.zeros(shape_of(param), dtype=getattr(torch, dtype_of(param)))
        for param in inputs.values()
    )
    file: Any = io.BytesIO()
    # The tracing exporter is much quicker than the newer one. It warns that it is deprecated, and
    # that it fixes the shapes, which are static here anyway.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network, examples, file, input_names=list(inputs), opset_version=OPSET, dynamo=False
        )
    # Folds the exporter's shape arithmetic. The fusions of onnxslim fail on quantized weights.
    model = onnx.load_from_string(file.getvalue())
    model = onnxslim.slim(model, skip_optimizations=["graph_fusion"])
    # The exporter drops an input that nothing reads.
    del model.graph.input[:]
    for name, example in zip(inputs, examples, strict=True):
        dtype = onnx.helper.np_dtype_to_tensor_dtype(example.numpy().dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, example.shape))
    unshare_zero_points(model.graph)
    fence_channel_scales(model.graph)
    _name_ends(model.graph, [*input_names(mod), *output_names(mod)])
    if metadata := metadata_of(mod):
        onnx.helper.set_model_props(model, {METADATA_KEY: json.dumps(metadata)})
    onnx.checker.check_model(model, full_check=True)
    with atomic_write(path) as draft:
        draft.write_bytes(model.SerializeToString())
    return Path(path).expanduser()


def _name_ends(graph: onnx.GraphProto, names: list[str]) -> None:
    """Names the inputs and outputs. PyTorch would refuse some names, such as "0"."""
    new: dict[str, str] = {}
    copies = []
    for end, name in zip([*graph.input, *graph.output], names, strict=True):
        if new.setdefault(end.name, name) != name:  # one tensor is two ends
            copies.append(onnx.helper.make_node("Identity", [new[end.name]], [name]))
        end.name = name
    new = {name: f"{name}/inner" for name in names} | new
    for tensor in (*graph.initializer, *graph.value_info):
        tensor.name = new.get(tensor.name, tensor.name)
    for node in graph.node:
        node.input[:] = [new.get(name, name) for name in node.input]
        node.output[:] = [new.get(name, name) for name in node.output]
    graph.node.extend(copies)
