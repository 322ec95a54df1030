"""Quantized models. Whatever their form, they arrive as float operators between pairs."""

import numpy as np
from tvm import relax
from tvm.relax import op

from d2py.frontend.converters.movement import reshape
from d2py.frontend.converters.table import converts
from d2py.frontend.node import Node, Value, as_tensor, computed_as
from d2py.graph.ir import dtype_of


def _parameters(node: Node, first: int, dtype: str) -> list[relax.Expr]:
    """The scale at the input `first` and the zero point after it: two scalars or two vectors."""
    scale, zero_point = node.value(first), node.value(first + 1)
    count = int(np.prod(node.shape(first)))
    shape = (count,) if count > 1 else ()
    if zero_point is None:
        zero_point = np.zeros(shape, dtype)
    elif isinstance(zero_point, np.ndarray):
        zero_point = np.broadcast_to(zero_point.squeeze(), shape)
    return [as_tensor(reshape(value, shape)) for value in (scale, zero_point)]


def _axis(node: Node) -> int:
    axis = node.attribute("axis", 1)
    return axis % len(node.shape(0)) if np.prod(node.shape(1)) > 1 else -1


@converts("QuantizeLinear")
def _quantize(node: Node) -> relax.Expr:
    node.ignore("output_dtype", "saturate")  # the second is for 8-bit floats
    dtype = computed_as(node.output_dtype)
    return op.quantize(node.tensor(0), *_parameters(node, 1, dtype), _axis(node), dtype)


@converts("DequantizeLinear")
def _dequantize(node: Node) -> Value:
    node.ignore("output_dtype")
    x, axis = node.tensor(0), _axis(node)
    known = all(value is None or isinstance(value, np.ndarray) for value in node.inputs)
    if known and dtype_of(x) == "int32" and len(node.shape(0)) <= 1:
        # A bias: `build` adds it in float, after the integer sum.
        zero_point = 0 if node.value(2) is None else node.value(2)
        return np.reshape((node.value(0) - zero_point) * node.value(1), node.shape(0))
    return op.dequantize(x, *_parameters(node, 1, dtype_of(x)), axis, "float32")
