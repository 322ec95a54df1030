"""Elementwise operators and reductions."""

from functools import reduce

import numpy as np
from tvm import relax
from tvm.relax import op

from d2py.frontend.converters.table import converts
from d2py.frontend.node import Node, Value, computed_as
from d2py.graph.ir import const, dtype_of


def astype(x: relax.Expr, dtype: str) -> relax.Expr:
    """`x`, which must have been emitted, in another type."""
    return x if dtype_of(x) == dtype else op.astype(x, dtype)


@converts("Cast", "CastLike")
def _cast(node: Node) -> Value:
    node.ignore("to", 1, "saturate", "round_mode")  # the last two are for 8-bit floats
    x, dtype = node.value(0), node.output_dtype
    if isinstance(x, np.ndarray):
        return x.astype(dtype)
    if dtype.name == "bool":
        return x if dtype_of(x) == "bool" else op.not_equal(x, const(0, dtype_of(x)))
    if dtype.kind in "iu" and dtype.itemsize < 4 and "float" in dtype_of(x):
        return op.astype(op.astype(x, "int32"), dtype.name)  # wraps around, as the runtimes do
    if dtype.name == "bfloat16":
        node.refuse("a cast to bfloat16 is not supported")
    return astype(node.emit(astype(x, dtype.name)), computed_as(dtype))


@converts("Clip")
def _clip(node: Node) -> relax.Expr:
    x = node.tensor(0)
    dtype = dtype_of(x)
    is_fixed = not any(isinstance(bound, relax.Expr) for bound in node.inputs[1:])
    if is_fixed and dtype in ("float32", "uint8", "int8"):
        low, high = node.number("min", 1, -np.inf), node.number("max", 2, np.inf)
        if -np.inf < low <= high < np.inf:
            return op.clip(x, low, high)
    for index, name, limit in ((1, "min", op.maximum), (2, "max", op.minimum)):
        if node.value(index) is not None:
            x = limit(x, node.tensor(index))
        elif node.attribute(name) is not None:
            x = limit(x, const(node.attribute(name), dtype))
    return x


@converts("Equal")
def _equal(node: Node) -> relax.Expr:
    a, b = node.tensors()
    return op.logical_not(op.logical_xor(a, b)) if dtype_of(a) == "bool" else op.equal(a, b)


@converts("IsInf")
def _is_infinite(node: Node) -> relax.Expr:
    x = node.tensor(0)
    infinities = {"detect_positive": np.inf, "detect_negative": -np.inf}
    wanted = [value for flag, value in infinities.items() if node.attribute(flag)]
    found = [op.equal(x, const(value, dtype_of(x))) for value in wanted]
    return reduce(op.logical_or, found) if found else const(np.zeros(node.shape(0), bool))


@converts("Mod")
def _remainder(node: Node) -> relax.Expr:
    if node.attribute("fmod"):
        return op.mod(*node.tensors())
    if node.output_dtype.kind == "f":
        node.refuse("fmod=0 on floats is not supported")
    return op.floor_mod(*node.tensors())


@converts("OneHot")
def _one_hot(node: Node) -> relax.Expr:
    depth = int(node.number("depth", 1))
    off, on = node.setting("values", 2)
    axis, dtype = node.attribute("axis") % (len(node.shape(0)) + 1), computed_as(node.output_dtype)
    indices = op.expand_dims(astype(node.tensor(0), "int64"), axis)
    classes = np.arange(depth).reshape([-1] + [1] * (len(node.shape(0)) - axis))
    hit = op.logical_or(
        op.equal(indices, const(classes)), op.equal(indices, const(classes - depth))
    )
    return op.where(hit, const(on, dtype), const(off, dtype))


@converts("Pow")
def _power(node: Node) -> relax.Expr:
    x, exponent = node.tensors()
    dtype, known = dtype_of(x), node.value(1)
    is_scalar = isinstance(known, np.ndarray) and known.size == 1
    if is_scalar and known.item() in (1, 2, 3, 4) and node.output_shape == node.shape(0):
        return reduce(op.multiply, [x] * int(known.item()))
    wide = dtype if dtype.startswith("float") else "float64"
    return astype(node.emit(op.power(astype(x, wide), astype(exponent, wide))), dtype)


@converts("Max", "Mean", "Min", "Sum")
def _variadic(node: Node) -> relax.Expr:
    kind, tensors = node.proto.op_type, node.tensors()
    result = reduce({"Max": op.maximum, "Min": op.minimum}.get(kind, op.add), tensors)
    return result / const(len(tensors), dtype_of(tensors[0])) if kind == "Mean" else result


def _log_sum_exp(x: relax.Expr, axes: list[int], keepdims: bool) -> relax.Expr:
    peak = op.max(x, axes, keepdims=True)
    peak = op.where(op.isinf(peak), op.zeros_like(peak), peak)  # or x - peak is NaN
    result = op.log(op.sum(op.exp(x - peak), axes, keepdims=True)) + peak
    return result if keepdims else op.squeeze(result, axes)


REDUCTIONS = {
    "ReduceL1": lambda x, *how: op.sum(op.abs(x), *how),
    "ReduceL2": lambda x, *how: op.sqrt(op.sum(x * x, *how)),
    "ReduceLogSum": lambda x, *how: op.log(op.sum(x, *how)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": op.max,
    "ReduceMean": op.mean,
    "ReduceMin": op.min,
    "ReduceProd": op.prod,
    "ReduceSum": op.sum,
    "ReduceSumSquare": lambda x, *how: op.sum(x * x, *how),
}


@converts(*REDUCTIONS)
def _reduce(node: Node) -> relax.Expr:
    x, shape = node.tensor(0), node.shape(0)
    axes, keepdims = node.setting("axes", 1), bool(node.attribute("keepdims"))
    if 0 in shape:
        node.refuse("a reduction of an empty tensor is not supported")
    if (node.attribute("noop_with_empty_axes") and not axes) or not shape:
        # Over a new axis of size 1, so that ReduceL1 and its like still change each element.
        x, axes, keepdims = op.reshape(x, (1, *shape)), [0], False
    else:
        axes = sorted({axis % len(shape) for axis in axes or range(len(shape))})
    reduction = REDUCTIONS[node.proto.op_type]
    if node.output_dtype.kind == "b":
        return op.astype(reduction(op.astype(x, "uint8"), axes, keepdims), "bool")
    if node.output_dtype.kind in "iu" and reduction not in (op.max, op.min, op.prod, op.sum):
        return op.astype(reduction(op.astype(x, "float64"), axes, keepdims), node.output_dtype.name)
    return reduction(x, axes, keepdims)


@converts("CumSum")
def _cumulative_sum(node: Node) -> relax.Expr:
    x, axis = node.tensor(0), node.number("axis", 1) % len(node.shape(0))
    dtype, exclusive = dtype_of(x), bool(node.attribute("exclusive"))
    if node.attribute("reverse"):
        return op.flip(op.cumsum(op.flip(x, axis), axis, dtype, exclusive), axis)
    return op.cumsum(x, axis, dtype, exclusive)


@converts("TopK")
def _top_k(node: Node) -> relax.Expr:
    node.ignore("sorted")  # where any order will do, so will this one
    k, axis = node.number("k", 1), node.attribute("axis") % len(node.shape(0))
    if dtype_of(node.tensor(0)) not in ("float32", "float64", "int32", "int64"):
        node.refuse(f"the type {node.output_dtype} is not supported")
    return op.topk(node.tensor(0), k, axis, "both", bool(node.attribute("largest", 1)), "int64")
