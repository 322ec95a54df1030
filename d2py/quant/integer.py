"""Lowering quantize/dequantize pairs to integer operators alone, for hardware without floats.

Each float tensor becomes a `Fixed`: integers, with a scale that only the compiler knows. Changing
that scale is the one thing that takes work: a multiplication and a right shift.
"""

import math
import warnings
from typing import NamedTuple

import numpy as np
import tvm
from tvm import relax
from tvm.relax import op as ops

from d2py.errors import InputError
from d2py.graph.ir import (
    along,
    array_of,
    const,
    dtype_of,
    ints,
    is_constant,
    op_name,
    operands,
    reachable,
    shape_of,
    with_operands,
)
from d2py.graph.names import layer_name, layer_names
from d2py.graph.operators import Function, only_copies, row_of
from d2py.graph.pairs import grid_of
from d2py.graph.patterns import channel_axis, is_transposed, summing_in
from d2py.graph.regions import inline_regions, partition_like
from d2py.graph.rewrite import Rewriter
from d2py.graph.scales import as_affine
from d2py.quant.masks import masked_tensors
from d2py.quant.options import Options, QuantizationWarning
from d2py.quant.plan import LAYERS

# A smooth activation's gate is looked up in a table: its step, its steps from 0, and what 1 is.
TABLE_STEP, TABLE_REACH, TABLE_ONE = 1 / 64, 640, 2**14


class Fixed(NamedTuple):
    """The real tensor `integers * scale`, whose magnitude stays within `limit`."""

    integers: relax.Expr
    scale: np.ndarray
    limit: np.ndarray


def to_integer(mod: tvm.IRModule, rounding: str = "upward") -> tvm.IRModule:
    """`mod`, which has symmetric int8 pairs, with integer operators from first layer to last.

    A tie is rounded "upward", or with "nearest" away from zero. An operator that has no integer
    form stays in float, with a warning. Taught in :doc:`/doc/quantization/arithmetic`.
    """
    with Rewriter(inline_regions(mod)).function() as graph:
        lowering = _Lowering(graph, Options(rounding=rounding).rounding)
        lines = graph.old.values
        quantizes = [var for var, value in lines.items() if op_name(value) == "quantize"]
        inner = reachable(quantizes, lambda var: operands(graph.old.value(var)))
        left = []
        for var, value in lines.items():
            if not lowering.lower(var, var in inner):
                left.append(layer_name(value) or op_name(value))
        graph.returns([graph.new(output) for output in graph.old.outputs])
    if left:
        message = f"These layers stay in float, between integer ones: {list(dict.fromkeys(left))}."
        warnings.warn(message, QuantizationWarning, stacklevel=2)
    return partition_like(graph.mod, mod)


class _Lowering:
    """Gives each line an integer form if it can, and a float one. Unread lines get dropped."""

    def __init__(self, graph: Rewriter, rounding: str) -> None:
        self.graph, self.rounding = graph, rounding
        self.fixed: dict[relax.Expr, Fixed] = {}
        self.widened: dict[relax.Expr, relax.Expr] = {}
        self.names: tuple[str, ...] = ()
        self.masked = masked_tensors(graph.old)

    def lower(self, var: relax.Var, inner: bool) -> bool:
        """Lowers one line. False means that it breaks a run of integer lines."""
        graph, value = self.graph, self.graph.old.values[var]
        op, data = op_name(value), [x for x in operands(value) if not is_constant(x)]
        known = [self.fixed[x] for x in data if x in self.fixed]
        # A quantize has no name of its own; its lines go with the layer that it ends.
        self.names = layer_names(value) or self.names
        found = None
        if op == "dequantize":
            self.fixed[var] = self.dequantize(graph.new(value))
        elif op == "quantize" and known:
            graph.replace(var, self.quantize(known[0], value))
            return True
        elif known and len(known) == len(data) and (inner or op in LAYERS):
            found = None if var in self.masked else self.compute(value, *known)
        if found is not None:
            self.fixed[var] = found
        if found is None or isinstance(var.ty, relax.TupleType):
            graph.replace(var, graph.emit(graph.new(value)))
        else:
            graph.replace(var, self.real(found))
        return var in self.fixed or not (inner and known)

    def compute(self, call: relax.Expr, x: Fixed, *more: Fixed) -> Fixed | None:
        """The integer form of one operator, or None if it has none."""
        op, uniform = op_name(call), all(f.scale.size == 1 for f in (x, *more))
        if isinstance(call, relax.TupleGetItem):
            return x._replace(integers=self.emit(x.integers[call.index]))
        if op in LAYERS:
            return self.layer(call, x, *more) if more else None
        if step := as_affine(call):
            return self.shifted(self.scaled(x, step.scale), step.shift)
        if op in ("add", "subtract") and more:
            return self.add(x, self.scaled(more[0], np.array(1 if op == "add" else -1)))
        if op == "multiply" and more:
            return self.multiply(x, *more)
        if op == "nn.relu":
            return self.clip(x, 0, math.inf)
        if op == "clip":
            return self.clip(x, call.args[1].value, call.args[2].value)
        if op == "nn.leakyrelu":
            negative = self.scaled(self.clip(x, -math.inf, 0), np.array(call.attrs.alpha))
            return self.add(self.clip(x, 0, math.inf), negative)
        if gate := row_of(call).gate:
            return self.gate(x, gate, row_of(call).times_x)
        if op == "mean" and call.attrs.axis is not None:
            return self.mean(call, x)
        if op == "nn.softmax" and uniform and dtype_of(x.integers) == "int8":
            return self.softmax(x, int(call.attrs.axis))
        if op == "concat":
            has_constants = len(operands(call)) > 1 + len(more)
            return self.concat(call, [x, *more]) if uniform and not has_constants else None
        pads_zeros = op == "nn.pad" and not call.attrs.pad_value
        if (only_copies(call) or pads_zeros) and uniform:
            moved = self.emit(with_operands(call, x.integers, *call.args[1:]))
            return Fixed(moved, x.scale.reshape(()), x.limit.max())
        return None

    def emit(self, expr: relax.Expr) -> relax.Expr:
        return self.graph.emit(expr, *self.names)

    def wide(self, x: Fixed) -> relax.Expr:
        """The integers of `x` as int64."""
        if dtype_of(x.integers) != "int64" and x.integers not in self.widened:
            self.widened[x.integers] = self.emit(ops.astype(x.integers, "int64"))
        return self.widened.get(x.integers, x.integers)

    def real(self, x: Fixed) -> relax.Expr:
        """`x` in float, for a reader that has no integer form."""
        shape = (1,) * (x.integers.ty.ndim - x.scale.ndim) + x.scale.shape
        if dtype_of(x.integers) == "int64" or max(shape) < x.scale.size:
            return self.emit(ops.astype(x.integers, "float32") * const(x.scale, "float32"))
        scale = const(x.scale.squeeze(), "float32")
        return self.emit(ops.dequantize(x.integers, scale, const(0, "int8"), int(np.argmax(shape))))

    def dequantize(self, call: relax.Call) -> Fixed:
        integers = call.args[0]
        limit = np.abs(array_of(integers), dtype="float64").max() if is_constant(integers) else 128
        scale = _scale(call, integers)
        return Fixed(integers, scale, scale * limit)

    def quantize(self, x: Fixed, call: relax.Call) -> relax.Expr:
        scale = _scale(call, call)
        if dtype_of(x.integers) == "int8" and np.all(x.scale == scale):
            return x.integers
        return self.emit(ops.astype(ops.clip(self.wide(self.rescale(x, scale)), -128, 127), "int8"))

    def rescale(self, x: Fixed, scale: np.ndarray) -> Fixed:
        """`x` on another scale: (x * multiplier + half) >> shift."""
        ratio = x.scale / scale
        if np.all(ratio == 1):
            return x
        # The multiplier gets the bits that x leaves free in an int64, and 31 at most.
        bits = min(31, 61 - math.ceil(math.log2((x.limit / x.scale).max() + 1)))
        shift = (bits - np.frexp(ratio)[1]).clip(0, 62).astype("int64")
        multiplier = np.rint(np.ldexp(ratio, shift)).clip(max=2**bits - 1)
        product = self.emit(self.wide(x) * const(multiplier, "int64"))
        half = const((1 << shift) >> 1, "int64")
        if self.rounding == "nearest":  # a negative product gets one less
            product = product + ops.right_shift(product, const(63, "int64"))
        shifted = self.emit(ops.right_shift(product + half, const(shift, "int64")))
        return Fixed(shifted, np.asarray(scale), x.limit + scale)

    def layer(self, call: relax.Call, x: Fixed, w: Fixed) -> Fixed | None:
        if {dtype_of(x.integers), dtype_of(w.integers)} != {"int8"} or x.scale.size > 1:
            return None
        if op_name(call) == "matmul":
            terms, outputs, shape = shape_of(x.integers)[-1], w.scale.shape[-1:], [-1]
        elif is_transposed(call):
            terms = math.prod(shape_of(w.integers)) // shape_of(call)[1]
            outputs, shape = w.scale.shape[1:2], along(1, 4)
        elif op_name(call) == "nn.conv2d" and channel_axis(call) is not None:
            terms, outputs = math.prod(shape_of(w.integers)[1:]), w.scale.shape[:1]
            shape = along(1, 4)
        else:
            return None
        if math.prod(outputs) != w.scale.size:  # the scales must run along the output channels
            return None
        scale = x.scale.item() * w.scale.reshape(shape)
        if is_transposed(call) and scale.size > 1:  # its groups share their scales
            scale = np.resize(scale, (1, shape_of(call)[1], 1, 1))
        sums = summing_in("int32", call, x.integers, w.integers)
        return Fixed(self.emit(sums), scale, scale * terms * 2**14)

    def scaled(self, x: Fixed, factor: np.ndarray) -> Fixed:
        """A positive constant factor changes only the scale, and so costs nothing."""
        size = np.where(factor == 0, 1, np.abs(factor))
        if (factor <= 0).any():
            x = x._replace(integers=self.emit(self.wide(x) * const(np.sign(factor), "int64")))
        return Fixed(x.integers, x.scale * size, x.limit * size)

    def shifted(self, x: Fixed, offset: np.ndarray) -> Fixed:
        """A constant is added on x's scale, unless that is too coarse or too fine to hold it."""
        if not offset.any():
            return x
        limit = x.limit + np.abs(offset)
        x = self.rescale(x, np.clip(x.scale, limit / 2**31, limit / 2**13))
        total = self.wide(x) + const(np.rint(offset / x.scale), "int64")
        return Fixed(self.emit(total), x.scale, limit)

    def add(self, x: Fixed, y: Fixed) -> Fixed:
        limit = x.limit + y.limit
        x, y = (self.rescale(side, limit / 2**30) for side in (x, y))
        return Fixed(self.emit(self.wide(x) + self.wide(y)), x.scale, limit)

    def multiply(self, x: Fixed, y: Fixed) -> Fixed:
        """Multiplies within 46 bits, which leaves 15 for the multiplier that follows."""
        y = self.rescale(y, np.maximum(y.scale, y.limit / 2**22))
        x = self.rescale(x, np.maximum(x.scale, x.limit * (y.limit / y.scale).max() / 2**46))
        return Fixed(self.emit(self.wide(x) * self.wide(y)), x.scale * y.scale, x.limit * y.limit)

    def clip(self, x: Fixed, low: float, high: float) -> Fixed:
        reach = max(abs(low), abs(high))
        if 0 < reach < math.inf:  # the bounds must fall on the grid, or nearly
            x = self.rescale(x, np.minimum(x.scale, reach / 2**10))
        integers = self.wide(x)
        for bound, operator in ((low, ops.maximum), (high, ops.minimum)):
            if math.isfinite(bound):
                level = np.rint(bound / x.scale).clip(-(2**62), 2**62) if bound else 0
                integers = operator(integers, const(level, "int64"))
        limit = np.minimum(np.maximum(x.limit, max(low, -high)), reach + x.scale)
        return Fixed(self.emit(integers), x.scale, limit)

    def gate(self, x: Fixed, function: Function, times_x: bool) -> Fixed:
        points = np.arange(-TABLE_REACH, TABLE_REACH + 1) * TABLE_STEP
        table = np.rint(function(points) * TABLE_ONE)
        table[[0, -1]] = np.rint(table[[0, -1]] / TABLE_ONE) * TABLE_ONE
        steps = self.wide(self.rescale(x, np.array(TABLE_STEP)))
        index = ops.clip(steps + const(TABLE_REACH, "int64"), 0, 2 * TABLE_REACH)
        looked_up = self.emit(ops.take(const(table, "int16"), index, axis=0))
        gate = Fixed(looked_up, np.array(1 / TABLE_ONE), np.array(1.0))
        return self.multiply(x, gate) if times_x else gate

    def mean(self, call: relax.Call, x: Fixed) -> Fixed | None:
        shape, keepdims = shape_of(x.integers), bool(call.attrs.keepdims)
        axes = tuple(axis % len(shape) for axis in ints(call.attrs.axis))
        scale = x.scale.reshape((1,) * (len(shape) - x.scale.ndim) + x.scale.shape)
        count = math.prod(shape[axis] for axis in axes)
        if dtype_of(x.integers) != "int8" or count >= 2**24 or np.ptp(scale, axes).any():
            return None
        scale = scale.max(axes, keepdims=keepdims)
        total = self.emit(ops.sum(ops.astype(x.integers, "int32"), list(axes), keepdims))
        return Fixed(total, scale / count, scale * 128)

    def softmax(self, x: Fixed, axis: int) -> Fixed:
        table = np.rint(np.exp(-np.arange(256) * x.scale.item()) * 2**20)
        integers = self.emit(ops.astype(x.integers, "int32"))
        below_peak = ops.max(integers, [axis], keepdims=True) - integers
        powers = self.emit(ops.take(const(table, "int64"), below_peak, axis=0))
        shares = ops.floor_divide(powers * const(2**20, "int64"), ops.sum(powers, [axis], True))
        return Fixed(self.emit(shares), np.array(2.0**-20), np.array(1.0))

    def concat(self, call: relax.Call, parts: list[Fixed]) -> Fixed | None:
        """Joins the integers as they are, and the scales likewise."""
        if len({dtype_of(part.integers) for part in parts}) > 1:
            return None
        axis = call.attrs.axis % call.ty.ndim
        sizes = [shape_of(part.integers)[axis] for part in parts]
        shape = along(axis, call.ty.ndim)
        scale = np.repeat([part.scale.item() for part in parts], sizes).reshape(shape)
        limit = np.repeat([part.limit.max() for part in parts], sizes).reshape(shape)
        return Fixed(self.emit(ops.concat([part.integers for part in parts], axis)), scale, limit)


def _scale(call: relax.Call, integers: relax.Expr) -> np.ndarray:
    """The scale of a quantize or dequantize, shaped to broadcast against its tensor."""
    grid, signed = grid_of(call), dtype_of(integers) == "int8" or is_constant(integers)
    if grid is None or not signed or grid.zero_point.any():
        raise InputError(
            "The integer-only form needs int8 tensors with constant scales and no zero points. "
            'd2py.quantize(..., preset="accelerator") makes those.'
        )
    shape = along(grid.axis, call.args[0].ty.ndim) if grid.scale.size > 1 else []
    return grid.scale.astype("float64").reshape(shape)
