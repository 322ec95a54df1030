"""Rules that drop what inference does not need, and pick one of several equal operators."""

import numpy as np
import tvm_ffi
from tvm import relax

from d2py.graph.ir import (
    array_of,
    const,
    dtype_of,
    ints,
    is_constant,
    op_name,
    operands,
    scalar,
    shape_of,
)
from d2py.graph.patterns import channel_axis
from d2py.graph.rewrite import Rewriter
from d2py.graph.sampling import permutation
from d2py.graph.windows import window_of


def batch_norm(call: relax.Call, graph: Rewriter) -> relax.Expr:
    """batch_norm(x) = x * s + (beta - mean * s), with s = gamma / sqrt(variance + epsilon)."""
    x, gamma, beta, mean, variance = call.args
    op, attrs, dtype = relax.op, call.attrs, dtype_of(x)
    along = [size if axis == attrs.axis % x.ty.ndim else 1 for axis, size in enumerate(shape_of(x))]
    deviation = op.sqrt(op.add(variance, const(attrs.epsilon, dtype)))
    scale = op.divide(gamma if attrs.scale else const(1, dtype), deviation)
    shift = op.subtract(beta if attrs.center else const(0, dtype), op.multiply(mean, scale))
    y = op.add(op.multiply(x, op.reshape(scale, along)), op.reshape(shift, along))
    return relax.Tuple([y, mean, variance])


def dropout(call: relax.Call, graph: Rewriter) -> relax.Expr:
    """dropout(x) = x, under a mask of ones."""
    x = call.args[0]
    return relax.Tuple([x, relax.op.ones_like(x)])


def constant_last(call: relax.Call, graph: Rewriter) -> relax.Expr | None:
    """c + x = x + c, and likewise for *, min and max, so that other rules look on one side only."""
    left, right = call.args
    is_first = is_constant(left) and not is_constant(right)
    return relax.Call(call.op, [right, left]) if is_first else None


def unchanged(call: relax.Call, graph: Rewriter) -> relax.Expr | None:
    """A cast, broadcast or concat of one tensor that keeps its shape and type = that tensor."""
    x, *others = operands(call)
    return x if not others and tvm_ffi.structural_equal(x.ty, call.ty) else None


def one_reshape(call: relax.Call, graph: Rewriter) -> relax.Expr:
    """Any run of flatten, squeeze, expand_dims and reshape = one reshape, or none."""
    x = call.args[0]
    if op_name(before := graph.value(x)) == "reshape":
        x = before.args[0]
    return x if shape_of(x) == shape_of(call) else relax.op.reshape(x, shape_of(call))


def one_permutation(call: relax.Call, graph: Rewriter) -> relax.Expr:
    """permute(permute(x, p), q) = permute(x, p[q]), which may be x itself."""
    x, axes = call.args[0], permutation(call)
    if op_name(before := graph.value(x)) == "permute_dims":
        x, axes = before.args[0], [permutation(before)[axis] for axis in axes]
    return x if axes == sorted(axes) else relax.op.permute_dims(x, axes)


def one_position(call: relax.Call, graph: Rewriter) -> relax.Expr | None:
    """x[i] = reshape(x[i : i + 1]), which is a view."""
    (x, position), axis = call.args, call.attrs.axis
    if axis is None or not is_constant(position) or position.ty.ndim:
        return None
    start = int(array_of(position))
    if not 0 <= start < shape_of(x)[axis]:
        return None
    part = relax.op.strided_slice(x, [axis % x.ty.ndim], [start], [start + 1])
    return relax.op.reshape(part, relax.ShapeExpr(shape_of(call)))


def global_pool(call: relax.Call, graph: Rewriter) -> relax.Expr | None:
    """An average whose window is the whole image = mean over height and width."""
    x, op, attrs = call.args[0], op_name(call), call.attrs
    if op == "mean":
        whole = x.ty.ndim == 4 and {axis % 4 for axis in ints(attrs.axis or ())} == {2, 3}
        return relax.op.mean(x, [2, 3], bool(attrs.keepdims)) if whole else None
    if (attrs.layout, attrs.out_layout) != ("NCHW", "NCHW") or shape_of(call)[2:] != (1, 1):
        return None
    if op == "nn.avg_pool2d":
        window = window_of(call)
        if any(window.padding) or window.size != window.extent:
            return None
    return relax.op.mean(x, [2, 3], keepdims=True) if dtype_of(x).startswith("float") else None


def layer_norm(call: relax.Call, graph: Rewriter) -> relax.Expr | None:
    """d / sqrt(mean(d * d) + epsilon) = layer_norm(x), with d = x - mean(x), as before opset 17."""

    def behind(x: relax.Expr, *names: str) -> list[relax.Expr] | None:
        line = graph.value(x)
        return list(line.args) if op_name(line) in names else None

    centred, deviation = call.args
    if not (
        (difference := behind(centred, "subtract"))
        and (averaged := behind(difference[1], "mean"))
        and (root := behind(deviation, "sqrt"))
        and (padded := behind(root[0], "add"))
        and (squares := behind(padded[0], "mean"))
        and (factors := behind(squares[0], "multiply", "power"))
    ):
        return None
    x, epsilon = difference[0], scalar(padded[1])
    is_power = op_name(graph.value(squares[0])) == "power"
    is_square = scalar(factors[1]) == 2 if is_power else factors[1].same_as(centred)
    first, second = (graph.value(mean).attrs for mean in (difference[1], padded[0]))
    is_alike = first.keepdims and first.axis and tvm_ffi.structural_equal(first, second)
    if not (is_square and is_alike and factors[0].same_as(centred) and averaged[0].same_as(x)):
        return None
    if epsilon is None or dtype_of(x) != "float32" or shape_of(x) != shape_of(call):
        return None
    axes = sorted(axis % x.ty.ndim for axis in ints(first.axis))
    sizes = [shape_of(x)[axis] for axis in axes]
    gain, shift = (const(np.full(sizes, value), "float32") for value in (1, 0))
    return relax.op.nn.layer_norm(x, gain, shift, axes, epsilon, center=False, scale=False)


def merge_padding(call: relax.Call, graph: Rewriter) -> relax.Expr | None:
    """conv2d(pad(x, zeros)) = conv2d(x) with more padding of its own."""
    pad, attrs = graph.value(call.args[0]), call.attrs
    if op_name(pad) != "nn.pad" or channel_axis(call) is None:
        return None
    *others, top, bottom, left, right = ints(pad.attrs.pad_width)
    extra = top, left, bottom, right
    if pad.attrs.pad_mode != "constant" or pad.attrs.pad_value or any(others) or min(extra) < 0:
        return None
    window = window_of(call)
    padded = window.with_padding(np.add(window.before, extra[:2]), np.add(window.after, extra[2:]))
    x, weights = pad.args[0], call.args[1]
    options = {"groups": attrs.groups, "out_dtype": attrs.out_dtype, **padded.options()}
    return relax.op.nn.conv2d(x, weights, **options)
