"""From quantize/dequantize pairs to real integers.

Each `dequantize` sinks below the operators that only move data, until it cancels against a
`quantize` or reaches a convolution, which then runs on the integers.
Taught in :doc:`/doc/kernels/network`.
"""

from dataclasses import replace

import numpy as np
from tvm import relax
from tvm.relax import op

from d2py.graph import pairs
from d2py.graph.ir import (
    HALVES,
    Dataflow,
    along,
    array_of,
    const,
    dtype_of,
    ints,
    is_constant,
    op_name,
    shape_of,
    with_operands,
)
from d2py.graph.operators import is_elementwise, only_copies, row_of
from d2py.graph.pairs import BYTES, Grid
from d2py.graph.patterns import channel_axis, is_transposed, summing_in
from d2py.graph.rewrite import Rewriter
from d2py.lower.moves import concat_parts

LARGE_IMAGE = 512  # pixels


def byte_grid(call: relax.Expr, operator: str) -> Grid | None:
    """The grid of `call`, if it is this operator, "quantize" or "dequantize", on bytes."""
    grid = pairs.grid_of(call) if op_name(call) == operator else None
    if grid is None or not is_elementwise(call) or not shape_of(call):
        return None
    is_usable = pairs.integer_type(call) in BYTES and grid.scale.min() > 0
    return grid.spelled_out() if is_usable else None


def sink_dequantize(call: relax.Call, rewriter: Rewriter) -> relax.Expr | None:
    """move(dequantize(q)) = dequantize(move(q)), where the grid can follow the move."""
    follow = row_of(call).follow
    if follow is None or not only_copies(call) or not shape_of(call) or not all(shape_of(call)):
        return None
    source = rewriter.value(call.args[0])
    grid = byte_grid(source, "dequantize")
    if grid is None:
        return None
    if not grid.is_uniform:
        if (destination := follow(call, grid.axis)) is None:
            return None
        axis, positions = destination
        grid = replace(grid.select(positions), axis=axis)
    return pairs.dequantize(with_operands(call, source.args[0], *call.args[1:]), grid)


def concat_integers(call: relax.Call, rewriter: Rewriter) -> relax.Expr | None:
    """concat(dequantize(q), ...) = dequantize(concat(q, ...)), where all have the same grid."""
    if op_name(call) != "concat" or not isinstance(call.args[0], relax.Tuple):
        return None
    parts = [rewriter.value(part) for part in call.args[0].fields]
    first, *others = (byte_grid(part, "dequantize") for part in parts)
    if not (first and first.is_uniform and all(part and part.equals(first) for part in others)):
        return None
    integers = [part.args[0] for part in parts]
    if len(set(map(dtype_of, integers))) > 1:
        return None
    return pairs.dequantize(op.concat(integers, call.attrs.axis), first)


def hoist_quantize(call: relax.Call, rewriter: Rewriter) -> relax.Expr | None:
    """Moves a `quantize` above a concat, and drops what it undoes or makes needless."""

    def quantized(x: relax.Expr, grid: Grid) -> relax.Expr:
        source, dtype = rewriter.value(x), dtype_of(call)
        undone = byte_grid(source, "dequantize")
        if undone and undone.equals(grid) and dtype_of(source.args[0]) == dtype:
            return source.args[0]
        if op_name(source) == "nn.relu" and np.all(grid.zero_point == np.iinfo(dtype).min):
            x = source.args[0] if rewriter.has_one_user(x) else x  # saturation does the same
        elif op_name(source) == "concat" and isinstance(source.args[0], relax.Tuple):
            axis, parts = concat_parts(source)
            kept = []
            for part, start in parts:
                if length := shape_of(part)[axis]:
                    own = grid.select(slice(start, start + length)) if axis == grid.axis else grid
                    kept.append(quantized(part, own))
            return op.concat(kept, axis)
        return pairs.quantize(x, grid, dtype)

    grid = byte_grid(call, "quantize")
    return quantized(call.args[0], grid) if grid else None


def integer_layer(call: relax.Call, rewriter: Rewriter) -> relax.Expr | None:
    """conv(s * (x - z), t * w) = s * t * conv(x - z, w), and likewise for a matmul."""
    name = op_name(call)
    if not (name in ("nn.conv2d", "matmul") or is_transposed(call)) or dtype_of(call) != "float32":
        return None
    x, w = (rewriter.value(arg) for arg in call.args)
    data, weights = byte_grid(x, "dequantize"), byte_grid(w, "dequantize")
    if data is None or weights is None or not is_constant(w.args[0]):
        return None
    rank, weight_rank = len(shape_of(x)), len(shape_of(w))
    if name == "matmul":
        summed, produced, groups = rank - 1, weight_rank - 1, 1
        supported = min(rank, weight_rank) >= 2
    else:
        summed, produced, groups = 1, int(is_transposed(call)), call.attrs.groups
        supported = channel_axis(call) == 1
    aligned = (data.is_uniform or data.axis == summed) and (
        weights.is_uniform or weights.axis == produced
    )
    if not (supported and aligned):
        return None
    by_group = data.scale[:1, None] if data.is_uniform else data.scale.reshape(groups, -1)
    centred = array_of(w.args[0]).astype("int32") - weights.shaped(weight_rank)[1]
    if np.ptp(by_group, 1).any() or centred.min() < -128 or centred.max() > 127:
        return None
    channel = along(-1 if name == "matmul" else 1, len(shape_of(call)))
    outputs = shape_of(call)[-1 if name == "matmul" else 1]
    # The groups of a transposed convolution share the axis that its weights' scales run along.
    scale = np.repeat(by_group[:, 0], outputs // len(by_group)) * np.resize(weights.scale, outputs)
    zero = data.zero_point[:1] if data.is_uniform else data.zero_point
    shifted = op.subtract(
        op.astype(x.args[0], "int32"), const(zero.reshape(along(summed, rank)), "int32")
    )
    sums = summing_in("int32", call, shifted, const(centred, "int8"))
    return op.multiply(op.astype(sums, "float32"), const(scale.reshape(channel)))


def integer_mean(call: relax.Call, rewriter: Rewriter) -> relax.Expr | None:
    """mean(s * (q - z)) = s * (sum(q) / n - z), over the pixels of an image."""
    if op_name(call) != "mean" or len(shape := shape_of(call.args[0])) != 4:
        return None
    source, count = rewriter.value(call.args[0]), shape[2] * shape[3]
    grid = byte_grid(source, "dequantize")
    if grid is None or not (grid.is_uniform or grid.axis == 1) or not 0 < count < 2**23:
        return None
    if sorted(axis % 4 for axis in ints(call.attrs.axis or [0])) != [2, 3]:
        return None
    total = op.astype(source.args[0], "int32")
    if count > LARGE_IMAGE:  # each thread first adds up the rows that lie in its own cache
        total = op.sum(total, [3], keepdims=True)
    total = op.sum(total, [2, 3], call.attrs.keepdims)
    grid, channel = grid.compact(), along(1, len(shape_of(call)))
    total = op.subtract(total, const(grid.zero_point.reshape(channel).astype("int32") * count))
    return op.multiply(op.astype(total, "float32"), const(grid.scale.reshape(channel) / count))


RULES = (sink_dequantize, concat_integers, hoist_quantize, integer_layer, integer_mean)


def fold_dequantize(call: relax.Call, _: Rewriter) -> relax.Expr | None:
    """Constants that no integer kernel took, biases for one, are dequantized now."""
    if op_name(call) != "dequantize" or not all(is_constant(arg) for arg in call.args):
        return None
    return const(pairs.dequantized(call))


def layer_data(call: relax.Call, flow: Dataflow) -> tuple[relax.Expr, np.ndarray]:
    """What a convolution or matmul reads, and the zero point of each channel that it sums over.

    This reads back what `integer_layer` wrote: a kernel sees through `int32(bytes) - zero`.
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


def is_widening(call: relax.Expr) -> bool:
    """Whether each reader had better compute `call` itself than read a wider tensor."""
    if op_name(call) == "astype" and dtype_of(call.args[0]) in HALVES:
        return dtype_of(call) == "float32"
    widens = op_name(call) in ("dequantize", "astype") and dtype_of(call.args[0]) in BYTES
    return widens and is_elementwise(call)
