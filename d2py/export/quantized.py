"""The two ways to write `quantize` and `dequantize`: simulated for PyTorch, real for ONNX."""

from typing import Any

import numpy as np
import torch
from tvm import relax

from d2py.export.tracer import Tracer
from d2py.graph.ir import along, dtype_of, is_constant, op_name
from d2py.graph.pairs import dequantized, grid_of, integer_type


def _grid(op: Tracer, call: relax.Call) -> tuple[np.ndarray, np.ndarray, int]:
    """The grid as PyTorch and ONNX want it: two scalars, or two vectors and their axis."""
    grid = grid_of(call)
    op.require(grid is not None, "with a scale or zero point that is computed")
    assert grid is not None
    grid = grid.spelled_out()
    return (
        grid.scale.squeeze().astype("float32"),
        grid.zero_point.squeeze().astype("int32"),
        grid.axis,
    )


def _along(op: Tracer, values: np.ndarray, axis: int, role: str) -> Any:
    if values.ndim == 0:
        return values.item()
    return op.member(values.reshape(along(axis, len(op.shape))[axis:]), role)


def _snap(op: Tracer, x: Any, call: relax.Call, dtype: str) -> Any:
    """`x` on the grid of `call`. Its gradient passes straight through the rounding."""
    scale, zero, axis = _grid(op, call)
    limits = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    if scale.ndim == 0:
        return torch.fake_quantize_per_tensor_affine(x, scale.item(), zero.item(), *limits)
    scales: Any = op.member(scale, "scale")
    zeros: Any = op.member(zero, "zero_point")
    return torch.fake_quantize_per_channel_affine(x, scales, zeros, axis, *limits)


def fake_quantize(op: Tracer) -> Any:
    """The integers themselves. They are dead code unless something but `dequantize` reads them."""
    scale, zero, axis = _grid(op, op.call)
    steps = op.value(op.call.args[0]) / _along(op, scale, axis, "scale")
    limits = torch.iinfo(op.dtype)
    integers = steps.round() + _along(op, zero, axis, "zero_point")
    return integers.clamp(limits.min, limits.max).to(op.dtype)


def fake_dequantize(op: Tracer) -> Any:
    """Stays in float from the tensor that was quantized, so that gradients get through."""
    scale, zero, axis = _grid(op, op.call)
    data = op.call.args[0]
    source, dtype = op.flow.value(data), dtype_of(data)
    if is_constant(data):
        weight = op.member(dequantized(op.call), "weight", trained=True)
        return weight if dtype == "int32" else _snap(op, weight, op.call, dtype)
    if op_name(source) == "quantize":
        own_scale, own_zero, own_axis = _grid(op, source)
        axes_agree = own_axis == axis or scale.ndim == 0 or own_scale.ndim == 0
        if np.all(own_zero == zero) and axes_agree:
            snapped = _snap(op, op.value(source.args[0]), source, dtype)
            # Equalization reads the integers back with another scale than it wrote them with.
            ratio = np.asarray(scale / own_scale)
            axis = axis if scale.ndim else own_axis
            return snapped if np.all(ratio == 1) else snapped * _along(op, ratio, axis, "rescale")
    centred = op.value(data).float() - _along(op, zero, axis, "zero_point")
    return centred * _along(op, scale, axis, "scale")


class _Node(torch.autograd.Function):
    """Makes PyTorch's exporter write one ONNX node. Only its result's shape and type are real."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, scale: Any, zero: Any, kind: str, axis: int) -> Any:
        return torch.zeros_like(x, dtype=zero.dtype if kind == "QuantizeLinear" else scale.dtype)

    @staticmethod
    def symbolic(graph: Any, x: Any, scale: Any, zero: Any, kind: str, axis: int) -> Any:
        return graph.op(kind, x, scale, zero, axis_i=axis)


def onnx_node(*arguments: Any) -> torch.Tensor:
    """`_Node` as a plain function, which fx can put in a graph."""
    return _Node.apply(*arguments)


def linear_node(op: Tracer) -> Any:
    """ONNX's QuantizeLinear or DequantizeLinear."""
    scale, zero, axis = _grid(op, op.call)
    data, zero = op.call.args[0], zero.astype(integer_type(op.call))
    kind = "QuantizeLinear" if op_name(op.call) == "quantize" else "DequantizeLinear"
    tensors = op.value(data), op.member(scale, "scale"), op.member(zero, "zero_point")
    return op.create_proxy("call_function", onnx_node, (*tensors, kind, axis), {})
