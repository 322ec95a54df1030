"""From quantize/dequantize pairs to real integers.

Each `dequantize` sinks below the operators that only move data, until it cancels against a
`quantize` or reaches a convolution, which then runs on the integers.
Taught in :doc:`/doc/kernels/network`.
"""

import math
from typing import NamedTuple

import numpy as np
from tvm import relax
from tvm.relax import op

from d2py.cpu.kernels.elementwise import is_elementwise, is_selection
from d2py.cpu.moves import concat_parts, cuts
from d2py.graph.constants import dequantized
from d2py.graph.ir import along, array_of, const, dtype_of, ints, is_constant, op_name, shape_of
from d2py.graph.rewrite import Rewriter
from d2py.graph.sampling import permutation

BYTES = ("uint8", "int8")


class Scaling(NamedTuple):
    """The scale and zero point of each position along one axis."""

    scale: np.ndarray
    zero: np.ndarray
    axis: int

    @property
    def is_uniform(self) -> bool:
        return not (np.ptp(self.scale) or np.ptp(self.zero))

    def select(self, axis: int, positions: np.ndarray | slice) -> "Scaling":
        if axis != self.axis or self.is_uniform:
            return self
        return Scaling(self.scale[positions], self.zero[positions], axis)

    def equals(self, other: "Scaling") -> bool:
        if self.is_uniform and other.is_uniform:
            return bool(self.scale[0] == other.scale[0] and self.zero[0] == other.zero[0])
        same = np.array_equal
        return (
            self.axis == other.axis
            and same(self.scale, other.scale)
            and same(self.zero, other.zero)
        )

    def arguments(self) -> tuple[relax.Expr, relax.Expr, int]:
        if self.is_uniform:
            return const(self.scale[0]), const(self.zero[0]), 0
        return const(self.scale), const(self.zero), self.axis


def _scaling(call: relax.Expr, kind: str) -> Scaling | None:
    """The scaling of an 8-bit `quantize` or `dequantize`."""
    if op_name(call) != kind or not is_elementwise(call) or not shape_of(call):
        return None
    whole = call if kind == "quantize" else call.args[0]
    if dtype_of(whole) not in BYTES:
        return None
    scale, zero = np.broadcast_arrays(*(array_of(arg).ravel() for arg in call.args[1:]))
    return Scaling(scale, zero, call.attrs.axis % len(shape_of(call))) if scale.min() > 0 else None


def sink_dequantize(call: relax.Call, rewriter: Rewriter) -> relax.Expr | None:
    """move(dequantize(q)) = dequantize(move(q)), where the scaling can follow the move."""
    name = op_name(call)
    source = rewriter.value(call.args[0]) if name and call.args else call
    scaling = _scaling(source, "dequantize")
    if scaling is None:
        return None
    if name == "strided_slice":
        for axis, positions in cuts(call).items():
            scaling = scaling.select(axis, np.array(positions, int))
    elif is_selection(call):
        scaling = scaling.select(call.attrs.axis % len(shape_of(call)), array_of(call.args[1]))
    elif name == "permute_dims":
        scaling = scaling._replace(axis=permutation(call).index(scaling.axis))
    elif name == "reshape":
        kept = shape_of(call)[: scaling.axis + 1] == shape_of(source)[: scaling.axis + 1]
        if not (scaling.is_uniform or kept):
            return None
    elif name != "nn.max_pool2d" or not (scaling.is_uniform or scaling.axis == 1):
        return None
    if not shape_of(call) or not math.prod(shape_of(call)):
        return None
    moved = relax.Call(call.op, [source.args[0], *call.args[1:]], call.attrs, [], call.span)
    return op.dequantize(moved, *scaling.arguments())


def concat_integers(call: relax.Call, rewriter: Rewriter) -> relax.Expr | None:
    """concat(dequantize(q), ...) = dequantize(concat(q, ...)), where all have the same scaling."""
    if op_name(call) != "concat" or not isinstance(call.args[0], relax.Tuple):
        return None
    parts = [rewriter.value(part) for part in call.args[0].fields]
    first, *others = (_scaling(part, "dequantize") for part in parts)
    if not (first and first.is_uniform and all(part and part.equals(first) for part in others)):
        return None
    integers = [part.args[0] for part in parts]
    if len(set(map(dtype_of, integers))) > 1:
        return None
    return op.dequantize(op.concat(integers, call.attrs.axis), *first.arguments())


def hoist_quantize(call: relax.Call, rewriter: Rewriter) -> relax.Expr | None:
    """Moves a `quantize` above a concat, and drops what it undoes or makes needless."""

    def quantized(x: relax.Expr, scaling: Scaling) -> relax.Expr:
        source, dtype = rewriter.value(x), dtype_of(call)
        undone = _scaling(source, "dequantize")
        if undone and undone.equals(scaling) and dtype_of(source.args[0]) == dtype:
            return source.args[0]
        if op_name(source) == "nn.relu" and np.all(scaling.zero == np.iinfo(dtype).min):
            x = source.args[0] if rewriter.has_one_user(x) else x  # saturation does the same
        elif op_name(source) == "concat" and isinstance(source.args[0], relax.Tuple):
            axis, parts = concat_parts(source)
            spans = [(p, slice(start, start + shape_of(p)[axis])) for p, start in parts]
            kept = [quantized(p, scaling.select(axis, at)) for p, at in spans if at.stop > at.start]
            return op.concat(kept, axis)
        return op.quantize(x, *scaling.arguments(), dtype)

    scaling = _scaling(call, "quantize")
    return quantized(call.args[0], scaling) if scaling else None


def integer_layer(call: relax.Call, rewriter: Rewriter) -> relax.Expr | None:
    """conv(s * (x - z), t * w) = s * t * conv(x - z, w), and likewise for a matmul."""
    name = op_name(call)
    if name not in ("nn.conv2d", "matmul") or dtype_of(call) != "float32":
        return None
    x, w = (rewriter.value(arg) for arg in call.args)
    data, weights = _scaling(x, "dequantize"), _scaling(w, "dequantize")
    if data is None or weights is None or not is_constant(w.args[0]):
        return None
    rank, weight_rank = len(shape_of(x)), len(shape_of(w))
    if name == "matmul":
        summed, produced, groups = rank - 1, weight_rank - 1, 1
        supported = min(rank, weight_rank) >= 2
    else:
        summed, produced, groups = 1, 0, call.attrs.groups
        supported = (call.attrs.data_layout, call.attrs.kernel_layout) == ("NCHW", "OIHW")
    aligned = (data.is_uniform or data.axis == summed) and (
        weights.is_uniform or weights.axis == produced
    )
    if not (supported and aligned):
        return None
    by_group = data.scale[:1, None] if data.is_uniform else data.scale.reshape(groups, -1)
    zeros = weights.zero.reshape(along(weights.axis, weight_rank))
    centred = array_of(w.args[0]).astype("int32") - zeros
    if np.ptp(by_group, 1).any() or centred.min() < -128 or centred.max() > 127:
        return None
    channel = along(-1 if name == "matmul" else 1, len(shape_of(call)))
    scale = np.repeat(by_group[:, 0], shape_of(w)[produced] // len(by_group))
    scale = scale * (weights.scale[0] if weights.is_uniform else weights.scale)
    zero = data.zero[:1] if data.is_uniform else data.zero
    shifted = op.subtract(
        op.astype(x.args[0], "int32"), const(zero.reshape(along(summed, rank)), "int32")
    )
    if name == "matmul":
        sums = op.matmul(shifted, const(centred, "int8"), out_dtype="int32")
    else:
        attrs = call.attrs
        geometry = (ints(values) for values in (attrs.strides, attrs.padding, attrs.dilation))
        sums = op.nn.conv2d(shifted, const(centred, "int8"), *geometry, groups, out_dtype="int32")
    return op.multiply(op.astype(sums, "float32"), const(scale.reshape(channel)))


RULES = (sink_dequantize, concat_integers, hoist_quantize, integer_layer)


def fold_dequantize(call: relax.Call, _: Rewriter) -> relax.Expr | None:
    """Constants that no integer kernel took, biases for one, are dequantized now."""
    if op_name(call) != "dequantize" or not all(is_constant(arg) for arg in call.args):
        return None
    return const(dequantized(call))
