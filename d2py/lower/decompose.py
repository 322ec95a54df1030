"""Rewrites that leave the back end few operators: each is told in terms of others that it has."""

import math
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op

from d2py.graph.ir import (
    along,
    array_of,
    const,
    dtype_of,
    ints,
    op_name,
    shape_of,
    with_operands,
)
from d2py.graph.rewrite import Rewriter, Rule
from d2py.graph.sampling import nearest_indices, resize_positions, split_sizes
from d2py.graph.windows import covering_window, window_of

EXTREMES = {"argmax": math.inf, "argmin": -math.inf}
# These get TVM's own kernels, which add one term after another in the type of the operands.
GENERIC_SUMS = (
    "cumsum",
    "einsum",
    "std",
    "variance",
    *(f"nn.adaptive_avg_pool{n}d" for n in "123"),
)


def _split(call: relax.Call, _: Rewriter) -> relax.Expr:
    """Each part is a slice."""
    axis = call.attrs.axis % len(shape_of(call.args[0]))
    bounds = pairwise(accumulate(split_sizes(call), initial=0))
    return relax.Tuple([op.strided_slice(call.args[0], [axis], [a], [b]) for a, b in bounds])


def _pad(call: relax.Call, _: Rewriter) -> relax.Expr | None:
    """A constant border is a concat with constants, and any other takes positions again."""
    x, shape, mode = call.args[0], list(shape_of(call.args[0])), str(call.attrs.pad_mode)
    widths = np.reshape(ints(call.attrs.pad_width), (-1, 2)).tolist()
    if np.min(widths) < 0:
        return None
    for axis in reversed([axis for axis, pair in enumerate(widths) if any(pair)]):
        if mode == "constant":
            fill = const(call.attrs.pad_value, dtype_of(call))
            before, after = (
                [op.broadcast_to(fill, [*shape[:axis], n, *shape[axis + 1 :]])] if n else []
                for n in widths[axis]
            )
            x = op.concat([*before, x, *after], axis)
        else:
            style: Any = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
            x = op.take(x, const(np.pad(np.arange(shape[axis]), widths[axis], style)), axis)
        shape[axis] += sum(widths[axis])
    return x


def _resize(call: relax.Call, rewriter: Rewriter) -> relax.Expr | None:
    """Along each axis in turn, takes the nearest position or blends the two around it."""
    x, attrs = call.args[0], call.attrs
    crops = attrs.coordinate_transformation_mode == "tf_crop_and_resize"
    if attrs.layout != "NCHW" or dtype_of(call) != dtype_of(x) or crops:
        return None
    if attrs.method == "nearest_neighbor":
        rows, columns = nearest_indices(call)
        return op.take(op.take(x, const(columns), 3), const(rows), 2)
    if attrs.method != "linear" or dtype_of(x) != "float32":
        return None
    for axis, exact in zip((3, 2), reversed(resize_positions(call)), strict=True):
        x = rewriter.emit(x)
        low, high = (op.take(x, const(side(exact), "int64"), axis) for side in (np.floor, np.ceil))
        weight = (exact % 1).reshape(along(axis, 4))
        x = op.add(op.multiply(low, const(1 - weight)), op.multiply(high, const(weight)))
    return x


def _average_pool(call: relax.Call, rewriter: Rewriter) -> relax.Expr | None:
    """A depthwise convolution with ones, divided by how many pixels each window counts."""
    x, attrs = call.args[0], call.attrs
    if attrs.layout != "NCHW" or dtype_of(x) != "float32":
        return None
    window, channels = window_of(call), shape_of(x)[1]
    ones = const(np.ones((channels, 1, *window.size), "int8"))
    if op_name(rewriter.value(x)) == "dequantize":  # these ones keep the sum in integers
        weights = op.dequantize(ones, const(1, "float32"), const(0, "int8"), 0)
    else:
        weights = const(array_of(ones), "float32")
    sums = op.nn.conv2d(x, weights, groups=channels, **covering_window(call).options())
    shares = 1 / window.divisors(shape_of(call)[2:], bool(attrs.count_include_pad))
    return op.multiply(sums, const(shares if np.ptp(shares) else shares[0, 0], "float32"))


def _layer_norm(call: relax.Call, _: Rewriter) -> relax.Expr:
    """The kernel only standardizes. Gain and shift follow it, and fuse like any other operator."""
    x, gain, shift = call.args
    axes = [axis % len(shape_of(x)) for axis in ints(call.attrs.axes)]
    shape = [size if axis in axes else 1 for axis, size in enumerate(shape_of(x))]
    ones, zeros = (const(np.full(shape_of(gain), value), dtype_of(gain)) for value in (1, 0))
    y = op.nn.layer_norm(x, ones, zeros, axes, call.attrs.epsilon)
    y = op.multiply(y, op.reshape(gain, shape)) if call.attrs.scale else y
    return op.add(y, op.reshape(shift, shape)) if call.attrs.center else y


def _group_norm(call: relax.Call, _: Rewriter) -> relax.Expr | None:
    """A layer norm over each group. Instance norm has a group for each channel."""
    (x, gain, shift), attrs, shape = call.args, call.attrs, shape_of(call)
    axes = sorted(axis % len(shape) for axis in ints(attrs.axes))
    if attrs.channel_axis != 1 or axes != list(range(2, len(shape))):
        return None
    groups = attrs.num_groups if op_name(call) == "nn.group_norm" else shape[1]
    length = math.prod(shape[1:]) // groups
    ones, zeros = (const(np.full(length, value), dtype_of(x)) for value in (1, 0))
    y = op.nn.layer_norm(op.reshape(x, [shape[0], groups, length]), ones, zeros, -1, attrs.epsilon)
    y, by_channel = op.reshape(y, shape), along(1, len(shape))
    y = op.multiply(y, op.reshape(gain, by_channel)) if attrs.scale else y
    return op.add(y, op.reshape(shift, by_channel)) if attrs.center else y


def _prelu(call: relax.Call, _: Rewriter) -> relax.Expr:
    x, slopes = call.args
    slopes = op.reshape(slopes, along(call.attrs.axis, len(shape_of(x))))
    return op.where(op.less(x, const(0, dtype_of(x))), op.multiply(x, slopes), x)


def _nan_as(x: relax.Expr, number: float) -> relax.Expr:
    return op.where(op.equal(x, x), x, const(number, dtype_of(x)))


def _position_of_extreme(call: relax.Call, _: Rewriter) -> relax.Expr | None:
    """As in PyTorch, a NaN beats every number. TVM's own kernel would pass over it."""
    if not dtype_of(call.args[0]).startswith("float"):
        return None
    return with_operands(call, _nan_as(call.args[0], EXTREMES[op_name(call)]))


def _top_k(call: relax.Call, rewriter: Rewriter) -> relax.Expr | None:
    """As in PyTorch, a NaN ranks above every number. TVM's own sort would put it anywhere."""
    x, attrs = call.args[0], call.attrs
    if not dtype_of(x).startswith("float"):
        return None
    ranked = op.topk(
        _nan_as(x, math.inf), attrs.k, attrs.axis, "indices", attrs.largest, attrs.dtype
    )
    indices = rewriter.emit(ranked)
    values = op.gather_elements(x, indices, attrs.axis % len(shape_of(x)))
    results = {"values": values, "indices": indices, "both": relax.Tuple([values, indices])}
    return results[attrs.ret_type]


def _with_a_vector(call: relax.Call, _: Rewriter) -> relax.Expr | None:
    """A vector is a matrix of one row on the left of a matmul, and of one column on its right."""
    left, right = call.args
    if dtype_of(call) != "float32" or min(len(shape_of(left)), len(shape_of(right))) > 1:
        return None
    if len(shape_of(left)) == 1:
        left = op.reshape(left, [1, -1])
    if len(shape_of(right)) == 1:
        right = op.reshape(right, [-1, 1])
    return op.reshape(op.matmul(left, right), relax.ShapeExpr(shape_of(call)))


def _in_float64(call: relax.Call, _: Rewriter) -> relax.Expr | None:
    """The same sums, but with the precision that long ones need."""

    def widened(x: relax.Expr) -> relax.Expr:
        if isinstance(x, relax.Tuple):
            return relax.Tuple([widened(field) for field in x.fields])
        return op.astype(x, "float64")

    if dtype_of(call) != "float32":
        return None
    if op_name(call) == "cumsum":  # it has an attribute for the type of its sums
        wide = op.cumsum(call.args[0], call.attrs.axis, "float64", bool(call.attrs.exclusive))
    else:
        wide = with_operands(call, *map(widened, call.args))
    return op.astype(wide, "float32")


RULES: dict[str, Rule] = {
    **dict.fromkeys(GENERIC_SUMS, _in_float64),
    "matmul": _with_a_vector,
    "argmax": _position_of_extreme,
    "argmin": _position_of_extreme,
    "topk": _top_k,
    "split": _split,
    "nn.pad": _pad,
    "image.resize2d": _resize,
    "nn.avg_pool2d": _average_pool,
    "nn.layer_norm": _layer_norm,
    "nn.group_norm": _group_norm,
    "nn.instance_norm": _group_norm,
    "nn.prelu": _prelu,
}


def decompose(call: relax.Call, rewriter: Rewriter) -> relax.Expr | None:
    """A rule for `rewrite`."""
    rule = RULES.get(op_name(call))
    return rule(call, rewriter) if rule else None
