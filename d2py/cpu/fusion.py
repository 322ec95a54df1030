"""Which operators share a kernel. Taught in :doc:`/doc/graph/fusion-layout`."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from tvm import relax

from d2py.cpu.decompose import sliding
from d2py.cpu.integer import BYTES
from d2py.cpu.kernels import winograd_int8
from d2py.cpu.kernels.elementwise import is_elementwise, is_selection
from d2py.cpu.kernels.rows import NORMALIZATIONS, REDUCTIONS, row_axes
from d2py.cpu.moves import MOVES
from d2py.cpu.views import NO_HALO
from d2py.graph.ir import Dataflow, array_of, dtype_of, is_constant, op_name, operands, shape_of

Family = Literal[
    "dense",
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


@dataclass(eq=False)
class Group:
    """One kernel's work: at most one operator that needs loops of its own, the anchor, and
    elementwise operators around it. Only `result` is written to memory."""

    result: relax.Var
    family: Family = "pointwise"
    anchor: relax.Var | None = None
    calls: dict[relax.Var, relax.Expr] = field(default_factory=dict)  # the last line first

    @property
    def head(self) -> relax.Var:
        """The line that the kernel is named after."""
        return self.result if self.anchor is None else self.anchor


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
            _is_widening(widened)
            and (op_name(widened), dtype_of(widened)) == ("astype", "int32")
            and shape_of(widened) == shape_of(data)
            and (by_channel or zero.size == 1)
            and np.array_equal(zero, zero.astype(dtype_of(widened.args[0])))
        ):
            return widened.args[0], np.broadcast_to(zero.ravel(), channels)
    return data, np.zeros(channels, "int32")


def family_of(call: relax.Expr, flow: Dataflow) -> Family:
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
            depthwise = 1 < attrs.groups == shape_of(call)[1] == shape_of(call.args[0])[1]
            return "window" if depthwise else "dense"
    if op == "nn.max_pool2d" and call.attrs.layout == call.attrs.out_layout == "NCHW":
        return "window" if dtype_of(call) in ("float32", *BYTES) else "generic"
    if op in (*REDUCTIONS, *NORMALIZATIONS) and dtype_of(call) == "float32":
        return "rows" if shape_of(call.args[0]) else "generic"
    return "generic"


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


def _is_widening(call: relax.Expr) -> bool:
    """Whether each reader had better compute `call` itself than read four times the bytes."""
    widens = op_name(call) in ("dequantize", "astype") and dtype_of(call.args[0]) in BYTES
    return widens and is_elementwise(call)


def fuse(flow: Dataflow, without: Collection[str] = ()) -> list[Group]:
    """Groups the lines of a function, in an order in which they can run.

    Going backwards, a line joins its readers' group if they are all in that one group, and take
    it element by element.
    """
    groups: list[Group] = []
    readers: dict[relax.Expr, list[Group]] = defaultdict(list)  # that could compute it on the fly
    in_memory = set(flow.outputs)
    for var, call in reversed(flow.values.items()):
        family, hosts = family_of(call, flow), list(dict.fromkeys(readers[var]))
        if family == "dense" and "winograd" not in without and _is_seven_bit(call, flow):
            family = "seven_bit"
        elif family == "dense" and "fusion" not in without and _is_expectation(call, flow):
            family = "expectation"
        is_shared = family == "pointwise" and (_is_widening(call) or is_selection(call))
        if not is_shared and hosts and (len(hosts) > 1 or not _can_join(hosts[0], var, family)):
            in_memory.add(var)
        if var in in_memory:
            groups.append(Group(var))
            hosts = [*hosts, groups[-1]] if _is_widening(call) else groups[-1:]
        for group in hosts:
            group.calls[var] = call
            if family != "pointwise":
                group.family, group.anchor = family, var
            for operand in reads(call, family, flow):
                if "fusion" not in without and _takes_on_the_fly(call, family, flow.value(operand)):
                    readers[operand].append(group)
                else:
                    in_memory.add(operand)
    return groups[::-1]


def _can_join(group: Group, var: relax.Var, family: Family) -> bool:
    if family in ("move", "concat", "generic") or shape_of(var) != shape_of(group.result):
        return False
    return family == "pointwise" or group.anchor is None


def reads(call: relax.Expr, family: Family, flow: Dataflow) -> list[relax.Expr]:
    """The operands of `call`, but behind the steps that its kernel takes itself."""
    if family in ("seven_bit", "expectation"):
        return [flow.value(layer_data(call, flow)[0]).args[0], call.args[1]]
    if op_name(call) in ("nn.conv2d", "matmul") and family != "generic":
        return [layer_data(call, flow)[0], call.args[1]]
    return operands(call)


def _takes_on_the_fly(call: relax.Expr, family: Family, source: relax.Expr) -> bool:
    """Whether `call`'s kernel can compute the operand `source` as it goes."""
    if family != "pointwise":
        return family == "rows" and _is_widening(source)
    return is_selection(source) or not is_selection(call)
