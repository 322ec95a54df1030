"""Rules that compute now what does not depend on the inputs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm import relax

from d2py.graph.ir import (
    Dataflow,
    along,
    array_of,
    const,
    dtype_of,
    is_constant,
    op_name,
    operands,
    shape_of,
)
from d2py.graph.rewrite import Rewriter
from d2py.graph.sampling import permutation, slices, split_sizes


def _quantize(call: relax.Call, x: np.ndarray, scale: np.ndarray, zero: np.ndarray) -> np.ndarray:
    shape = along(call.attrs.axis, x.ndim)
    limits = np.iinfo(dtype_of(call))
    return np.clip(np.rint(x / scale.reshape(shape)) + zero.reshape(shape), limits.min, limits.max)


def dequantized(call: relax.Call) -> np.ndarray:
    """The real numbers that a `dequantize` of constants stands for."""
    integers, scale, zero = map(array_of, call.args)
    shape = along(call.attrs.axis, integers.ndim)
    real = (integers.astype("float64") - zero.reshape(shape)) * scale.reshape(shape)
    return np.asarray(real, dtype_of(call))


RESHAPES = ("flatten", "squeeze", "expand_dims", "reshape")
# What weights commonly go through. TVM can fold any operator, but runs LLVM for each call.
IN_NUMPY: dict[str, Callable[..., Any]] = {
    "add": lambda call, a, b: a + b,
    "subtract": lambda call, a, b: a - b,
    "multiply": lambda call, a, b: a * b,
    "divide": lambda call, a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "negative": lambda call, x: -x,
    "sqrt": lambda call, x: np.sqrt(x),
    "rsqrt": lambda call, x: 1 / np.sqrt(x),
    "astype": lambda call, x: x,
    **dict.fromkeys(RESHAPES, lambda call, x: x.reshape(shape_of(call))),
    "permute_dims": lambda call, x: x.transpose(permutation(call)),
    "broadcast_to": lambda call, x: np.broadcast_to(x, shape_of(call)),
    "full": lambda call, x: np.broadcast_to(x, shape_of(call)),
    "zeros": lambda call: np.zeros(shape_of(call)),
    "ones": lambda call: np.ones(shape_of(call)),
    "strided_slice": lambda call, x: x[slices(call)],
    "concat": lambda call, *parts: np.concatenate(parts, call.attrs.axis),
    "quantize": _quantize,
}


def fold_constant(call: relax.Call, graph: Rewriter) -> relax.Expr | None:
    """f(constants) = a constant. `dequantize` stays: it marks weights as integers."""
    op, inputs = op_name(call), operands(call)
    if not op or op == "dequantize" or not all(map(is_constant, inputs)):
        return None
    if op == "split":
        ends = np.cumsum(split_sizes(call))
        parts = np.split(array_of(inputs[0]), ends[:-1], call.attrs.axis)
        return relax.Tuple([const(part) for part in parts])
    if op in IN_NUMPY:
        with np.errstate(all="ignore"):
            return const(IN_NUMPY[op](call, *map(array_of, inputs)), dtype_of(call))
    kernels = {call.args[0]: graph.mod[call.args[0]]} if op == "call_tir" else {}
    builder = relax.BlockBuilder(tvm.IRModule(kernels))
    with builder.function("main", []):
        with builder.dataflow():
            result = builder.emit_output(builder.emit(call))
        builder.emit_func_output(result)
    folded = relax.transform.FoldConstant()(builder.get())
    results = Dataflow(folded["main"]).outputs
    if not all(map(is_constant, results)):
        return None
    return relax.Tuple(results) if isinstance(call.ty, relax.TupleType) else results[0]


def permute_integers(call: relax.Call, graph: Rewriter) -> relax.Expr | None:
    """permute(dequantize(w)) = dequantize(permute(w)), so that weights sit beside their layer."""
    source = graph.value(call.args[0])
    if op_name(source) != "dequantize" or not is_constant(source.args[0]):
        return None
    integers, scale, zero = source.args
    axes = permutation(call)
    axis = axes.index(source.attrs.axis % len(axes))
    permuted = relax.op.permute_dims(integers, axes)
    return relax.op.dequantize(permuted, scale, zero, axis, dtype_of(source))
