"""Which family of kernels computes a line, and what it reads to do so."""

import math
from collections.abc import Collection

from tvm import relax

from d2py.cpu.isa import InstructionSet
from d2py.cpu.kernels import attention, winograd_int8
from d2py.cpu.kernels.rows import row_axes
from d2py.cpu.kernels.winograd_choice import method_for
from d2py.graph.attention import attention_at
from d2py.graph.ir import Dataflow, array_of, dtype_of, is_constant, op_name, operands, shape_of
from d2py.graph.operators import Kind, is_elementwise, row_of
from d2py.graph.pairs import BYTES, bits_of
from d2py.graph.patterns import channel_axis, is_depthwise
from d2py.graph.windows import window_of
from d2py.lower.attention import stored
from d2py.lower.fusion import Role
from d2py.lower.integer import layer_data
from d2py.lower.transposed import is_in_place, phases_of
from d2py.lower.views import NO_HALO


def role_of(
    call: relax.Expr, flow: Dataflow, isa: InstructionSet, without: Collection[str]
) -> Role:
    """How the CPU computes `call`."""
    op, kind, tensors = op_name(call), row_of(call).kind, operands(call)
    generic = Role("generic", tensors)
    if not op or not all(isinstance(t.ty, relax.TensorType) for t in (call, *tensors)):
        return generic
    if op == "concat":
        return Role("concat", tensors)
    if not all(math.prod(shape_of(tensor)) for tensor in tensors):
        return generic
    if kind == Kind.VIEW and len(tensors) == 1:
        return Role("move", tensors)
    if is_elementwise(call) or (isa.bf16 and _converts_bf16(call)):
        return Role("pointwise", tensors)
    if "fusion" not in without and (role := _attention_role(call, flow, isa)):
        return role
    is_layer = op in ("nn.conv2d", "matmul") or is_in_place(call)
    if is_layer and min(len(shape_of(t)) for t in tensors) >= 2:
        data, weights = layer_data(call, flow)[0], call.args[1]
        types = dtype_of(data), dtype_of(weights), dtype_of(call)
        integer = types[0] in BYTES and types[1:] == ("int8", "int32") and is_constant(weights)
        half = isa.bf16 and types[::2] == ("bfloat16", "float32") and is_constant(weights)
        half = half and types[1] == ("float32" if is_depthwise(call) else "bfloat16")
        if not integer and not half and set(types) != {"float32"}:
            return generic
        if op == "matmul":
            return Role("matmul", [data, weights])
        if op == "nn.conv2d_transpose":
            return Role("transposed", [data, weights], phases_of(call).padding)
        if channel_axis(call) == 1:
            return _convolution_role(call, flow, isa, without)
    if op == "nn.max_pool2d" and call.attrs.layout == call.attrs.out_layout == "NCHW":
        has_kernel = dtype_of(call) in ("float32", "bfloat16", *BYTES)
        return Role("window", tensors, NO_HALO) if has_kernel else generic
    has_kernel = dtype_of(call) == "float32" or (op, dtype_of(call)) == ("sum", "int32")
    if kind in (Kind.REDUCTION, Kind.NORMALIZATION) and has_kernel:
        return Role("rows", tensors, widens=True) if shape_of(call.args[0]) else generic
    return generic


def _converts_bf16(call: relax.Expr) -> bool:
    types = {dtype_of(x) for x in (call, *operands(call))}
    return op_name(call) == "astype" and types == {"bfloat16", "float32"}


def _attention_role(call: relax.Call, flow: Dataflow, isa: InstructionSet) -> Role | None:
    """The second product's kernel takes on all the lines from the first one on."""
    found = attention_at(call, flow)
    if found is None or found.is_transposed or "reshape" in map(op_name, found.steps.values()):
        return None
    *_, count, depth = shape_of(found.queries)
    if count < isa.lanes or max(depth, shape_of(call)[-1]) > attention.WIDEST:
        return None
    queries, keys, values = (stored(x, flow) for x in found.operands)
    types = {dtype_of(queries), dtype_of(keys)}
    # The kernel leaves the keys' bytes uncentred, which shifts all of a query's scores alike.
    are_bytes = types <= set(BYTES) and found.ignores_shifts
    if depth % 4 or not (are_bytes or (types == {"bfloat16"} and isa.bf16)):
        queries, keys = found.queries, found.keys
    if not (isa.pairs if dtype_of(values) in BYTES else isa.bf16):
        values = found.values
    return Role("attention", [queries, keys, values, *found.masks])


def _convolution_role(
    call: relax.Call, flow: Dataflow, isa: InstructionSet, without: Collection[str]
) -> Role:
    """The depthwise and Winograd's kernels mask the image's border, and so need no halo."""
    (data, zero), weights = layer_data(call, flow), call.args[1]
    if is_depthwise(call):
        return Role("window", [data, weights], NO_HALO)
    if "winograd" not in without:
        if method_for(call, isa):
            return Role("winograd", [data, weights], NO_HALO)
        stored, bits = bits_of(data, flow)
        if bits == winograd_int8.BITS and winograd_int8.fits(call, zero, array_of(weights)):
            return Role("seven_bit", [stored, weights], NO_HALO)
    if "fusion" not in without and _is_expectation(call, flow):
        return Role("expectation", [flow.value(data).args[0], weights])
    return Role("dense", [data, weights], window_of(call).padding)


def _is_expectation(call: relax.Call, flow: Dataflow) -> bool:
    """Whether a convolution only weighs a softmax's probabilities, as detectors do for a box."""
    (x, weights), softmax, window = call.args, flow.value(call.args[0]), window_of(call)
    return (
        op_name(softmax) == "nn.softmax"
        and row_axes(softmax) == [1]
        and len(flow.users[x]) == 1
        and is_constant(weights)
        and shape_of(weights) == (1, shape_of(x)[1], 1, 1)
        and (window.padding, window.strides) == (NO_HALO, (1, 1))
    )
