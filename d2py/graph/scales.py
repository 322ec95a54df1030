"""Rules that move constant scales and shifts into the weights and bias of a neighbouring layer."""

from typing import NamedTuple

import numpy as np
from tvm import relax

from d2py.graph.ir import array_of, const, dtype_of, is_constant, op_name, shape_of, with_operands
from d2py.graph.names import layer_names, named
from d2py.graph.patterns import bias_of, channel_axis, per_channel
from d2py.graph.rewrite import Rewriter

AFFINE = ("add", "subtract", "multiply", "divide")


class Affine(NamedTuple):
    """x * scale + shift, with constant scale and shift."""

    x: relax.Expr
    scale: np.ndarray
    shift: np.ndarray


def as_affine(call: relax.Expr) -> Affine | None:
    """`call` as x * scale + shift, if it is float arithmetic of a tensor with a finite constant."""
    op = op_name(call)
    if op not in AFFINE or dtype_of(call) not in ("float32", "float64"):
        return None
    x, other = call.args
    if op == "subtract" and is_constant(x):
        x, other, op = other, x, "subtract from"
    if not is_constant(other) or shape_of(x) != shape_of(call):
        return None
    c = array_of(other).astype("float64")
    if not np.isfinite(c).all() or (op == "divide" and not c.all()):
        return None
    if op in ("multiply", "divide"):
        return Affine(x, c if op == "multiply" else 1 / c, np.zeros(()))
    return Affine(
        x, np.array(-1.0 if op == "subtract from" else 1.0), -c if op == "subtract" else c
    )


def scaled_weights(layer: relax.Call, scale: np.ndarray, side: str) -> relax.Expr:
    """The layer's weights, with each channel of its "input" or "output" side scaled."""
    weights, op = array_of(layer.args[1]), op_name(layer)
    groups = 1 if op == "matmul" else int(layer.attrs.groups)
    first_axis = "input" if op == "matmul" or op.endswith("transpose") else "output"
    # The first axis runs over all groups' channels, and the second over those of one group.
    grouped = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
    along = (groups, -1, 1, 1) if side == first_axis else (groups, 1, -1, 1)
    return const((grouped * scale.reshape(along)).reshape(weights.shape), weights.dtype.name)


def fold_after(call: relax.Call, graph: Rewriter, scales: bool = True) -> relax.Expr | None:
    """(layer(x, w) + b) * s + t = layer(x, w * s) + (b * s + t), channel by channel."""
    step = as_affine(call)
    if step is None or not graph.has_one_user(step.x):
        return None
    # Find the layer, which may be behind its bias.
    before = graph.value(step.x)
    bias = bias_of(before, graph)
    result = step.x if bias is None else before.args[0]
    layer = graph.value(result)
    axis = channel_axis(layer)
    if axis is None or not graph.has_one_user(result):
        return None
    scale = per_channel(step.scale, shape_of(call), axis)
    shift = per_channel(step.shift, shape_of(call), axis)
    if scale is None or shift is None:
        return None

    if (scale != 1).any():
        if not (scales and _has_own_weights(layer)):
            return None
        weights = scaled_weights(layer, scale, "output")
        result = with_operands(layer, layer.args[0], weights)
    total = shift if bias is None else bias * scale + shift
    if op_name(layer) != "matmul":
        total = total.reshape(1, -1, *[1] * (call.ty.ndim - 2))
    biased = relax.op.add(result, const(total, dtype_of(call)))
    if bias is None and op_name(call) == "add":
        return biased
    merged = (layer, before, graph.old.value(graph.var))
    return named(biased, *(name for part in merged for name in layer_names(part)))


def fold_before(call: relax.Call, graph: Rewriter) -> relax.Expr | None:
    """layer(x * s, w) = layer(x, w * s), for s per channel. A shift would change the padding."""
    data = call.args[0]
    axis, step = channel_axis(call), as_affine(graph.value(data))
    if axis is None or step is None or step.shift.any():
        return None
    scale = per_channel(step.scale, shape_of(data), axis)
    if scale is None or not _has_own_weights(call) or not graph.has_one_user(data):
        return None
    return with_operands(call, step.x, scaled_weights(call, scale, "input"))


def _has_own_weights(layer: relax.Call) -> bool:
    """Whether the weights are a constant of the result's precision, and so can take a scale."""
    return is_constant(layer.args[1]) and dtype_of(layer.args[1]) == dtype_of(layer)
