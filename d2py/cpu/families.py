"""Which kernel generator computes an operator, and what it reads to do so."""

import math
from collections.abc import Collection
from typing import Literal

import numpy as np
from tvm import relax

from d2py.cpu.decompose import sliding
from d2py.cpu.integer import BYTES
from d2py.cpu.isa import InstructionSet
from d2py.cpu.kernels import winograd, winograd_int8
from d2py.cpu.kernels.elementwise import is_elementwise
from d2py.cpu.kernels.rows import NORMALIZATIONS, REDUCTIONS, row_axes
from d2py.cpu.moves import MOVES
from d2py.cpu.views import NO_HALO
from d2py.graph.ir import Dataflow, array_of, dtype_of, is_constant, op_name, operands, shape_of

Family = Literal[
    "dense",
    "winograd",
    "seven_bit",
    "window",
    "matmul",
    "rows",
    "expectation",
    "pointwise",
    "move",
    "concat",
    "generic",
]


def layer_data(call: relax.Call, flow: Dataflow) -> tuple[relax.Expr, np.ndarray]:
    """What a convolution or matmul reads, and the zero point of each channel that it sums over.

    An integer kernel sees through `int32(bytes) - zero`.
    """
    data, axis = call.args[0], -1 if op_name(call) == "matmul" else 1
    shifted, channels = flow.value(data), shape_of(data)[axis]
    if op_name(shifted) == "subtract" and is_constant(shifted.args[1]):
        widened, zero = flow.value(shifted.args[0]), array_of(shifted.args[1])
        by_channel = zero.ndim == len(shape_of(data)) and zero.shape[axis] == zero.size
        if (
            is_widening(widened)
            and (op_name(widened), dtype_of(widened)) == ("astype", "int32")
            and shape_of(widened) == shape_of(data)
            and (by_channel or zero.size == 1)
            and np.array_equal(zero, zero.astype(dtype_of(widened.args[0])))
        ):
            return widened.args[0], np.broadcast_to(zero.ravel(), channels)
    return data, np.zeros(channels, "int32")


def family_of(
    call: relax.Expr, flow: Dataflow, isa: InstructionSet, without: Collection[str]
) -> Family:
    """The generator that can compute `call`."""
    op, tensors = op_name(call), operands(call)
    if not op or not all(isinstance(t.ty, relax.TensorType) for t in (call, *tensors)):
        return "generic"
    if op == "concat":
        return "concat"
    if not all(math.prod(shape_of(tensor)) for tensor in tensors):
        return "generic"
    if op in MOVES and len(tensors) == 1:
        return "move"
    if is_elementwise(call):
        return "pointwise"
    if op in ("nn.conv2d", "matmul") and min(len(shape_of(t)) for t in tensors) >= 2:
        types = dtype_of(layer_data(call, flow)[0]), dtype_of(call.args[1]), dtype_of(call)
        integer = types[0] in BYTES and types[1:] == ("int8", "int32") and is_constant(call.args[1])
        if not integer and set(types) != {"float32"}:
            return "generic"
        if op == "matmul":
            return "matmul"
        attrs = call.attrs
        if (attrs.data_layout, attrs.kernel_layout, attrs.out_layout) == ("NCHW", "OIHW", "NCHW"):
            return _convolution_family(call, flow, isa, without)
    if op == "nn.max_pool2d" and call.attrs.layout == call.attrs.out_layout == "NCHW":
        return "window" if dtype_of(call) in ("float32", *BYTES) else "generic"
    if op in (*REDUCTIONS, *NORMALIZATIONS) and dtype_of(call) == "float32":
        return "rows" if shape_of(call.args[0]) else "generic"
    return "generic"


def _convolution_family(
    call: relax.Call, flow: Dataflow, isa: InstructionSet, without: Collection[str]
) -> Family:
    if 1 < call.attrs.groups == shape_of(call)[1] == shape_of(call.args[0])[1]:
        return "window"
    if "winograd" not in without and winograd.pays_off(call, isa):
        return "winograd"
    if "winograd" not in without and _is_seven_bit(call, flow):
        return "seven_bit"
    return "expectation" if "fusion" not in without and _is_expectation(call, flow) else "dense"


def _is_seven_bit(call: relax.Call, flow: Dataflow) -> bool:
    """Whether a convolution's numbers leave the room that Winograd's algorithm needs in a byte."""
    data, zero = layer_data(call, flow)
    clip = flow.value(data)
    return (
        (op_name(clip), dtype_of(data)) == ("clip", "uint8")
        and is_elementwise(clip)
        and [bound.value for bound in clip.args[1:]] == [0, winograd_int8.TOP]
        and zero.max() <= winograd_int8.TOP
        and winograd_int8.suits(call)
        and winograd_int8.reach(array_of(call.args[1]).astype("int16")).max() <= 127
    )


def _is_expectation(call: relax.Call, flow: Dataflow) -> bool:
    """Whether a convolution only weighs a softmax's probabilities, as detectors do for a box."""
    (x, weights), softmax = call.args, flow.value(call.args[0])
    return (
        op_name(softmax) == "nn.softmax"
        and row_axes(softmax) == [1]
        and len(flow.users[x]) == 1
        and is_constant(weights)
        and shape_of(weights) == (1, shape_of(x)[1], 1, 1)
        and sliding(call)[:2] == (NO_HALO, (1, 1))
    )


def is_widening(call: relax.Expr) -> bool:
    """Whether each reader had better compute `call` itself than read four times the bytes."""
    widens = op_name(call) in ("dequantize", "astype") and dtype_of(call.args[0]) in BYTES
    return widens and is_elementwise(call)


def reads(call: relax.Expr, family: Family, flow: Dataflow) -> list[relax.Expr]:
    """The operands of `call`, but behind the steps that its kernel takes itself."""
    if family in ("seven_bit", "expectation"):
        return [flow.value(layer_data(call, flow)[0]).args[0], call.args[1]]
    if op_name(call) in ("nn.conv2d", "matmul") and family != "generic":
        return [layer_data(call, flow)[0], call.args[1]]
    return operands(call)
