"""Steps that commute with a 1x1 convolution, and move to the side of it where they cost less.

Taught in :doc:`/doc/kernels/network`.
"""

import math

import numpy as np
from tvm import relax
from tvm.relax import op

from d2py.graph.ir import array_of, const, dtype_of, is_constant, op_name, shape_of, with_operands
from d2py.graph.operators import is_selection
from d2py.graph.patterns import channel_axis
from d2py.graph.rewrite import Rewriter
from d2py.graph.windows import window_of
from d2py.lower.moves import concat_parts

PIXELS_A_CHANNEL = 2  # with fewer for each output channel, scaling the weights is no less work


def _only_mixes_channels(call: relax.Call) -> bool:
    if op_name(call) != "nn.conv2d" or channel_axis(call) != 1 or not is_constant(call.args[1]):
        return False
    window, is_float = window_of(call), dtype_of(call) == dtype_of(call.args[0]) == "float32"
    is_one_pixel = window.size == (1, 1) and window.is_plain and not any(window.padding)
    return is_float and is_one_pixel and call.attrs.groups == 1


def convolve_before_enlarging(call: relax.Call, rewriter: Rewriter) -> relax.Expr | None:
    """conv(concat(enlarge(a), b), [u v]) = enlarge(conv(a, u)) + conv(b, v), as in the neck of a
    detector. Doubling `a`'s height and width would make four times the work."""
    joined = rewriter.value(call.args[0]) if _only_mixes_channels(call) else None
    if joined is None or op_name(joined) != "concat" or not isinstance(joined.args[0], relax.Tuple):
        return None
    (axis, parts), weights = concat_parts(joined), array_of(call.args[1])
    if axis != 1 or len(parts) < 2 or not all(shape_of(part)[1] for part, _ in parts):
        return None
    for index, (part, start) in enumerate(parts):
        small = part
        takes: list[relax.Call] = []
        while is_selection(take := rewriter.value(small)) and take.attrs.axis % 4 >= 2:
            small, takes = take.args[0], [take, *takes]
        if math.prod(shape_of(part)) >= 2 * math.prod(shape_of(small)):
            own = slice(start, start + shape_of(part)[1])
            enlarged = op.nn.conv2d(small, const(weights[:, own]))
            for take in takes:
                enlarged = with_operands(take, enlarged, take.args[1])
            others = [other for other, _ in parts[:index] + parts[index + 1 :]]
            rest = op.concat(others, 1) if len(others) > 1 else others[0]
            return op.add(op.nn.conv2d(rest, const(np.delete(weights, own, 1))), enlarged)
    return None


def scale_weights(call: relax.Call, rewriter: Rewriter) -> relax.Expr | None:
    """conv(x * s, w) = conv(x, w * s), for a gate `s` on each channel, as in squeeze-excite."""
    product = rewriter.value(call.args[0]) if _only_mixes_channels(call) else None
    if product is None or op_name(product) != "multiply" or not rewriter.has_one_user(call.args[0]):
        return None
    (channels, depth, *_), shape = shape_of(call.args[1]), shape_of(call.args[0])
    if math.prod(shape[2:]) < PIXELS_A_CHANNEL * channels:
        return None
    for x, gate in (product.args, product.args[::-1]):
        if shape_of(x) == shape and shape_of(gate) == (1, depth, 1, 1):
            weights = const(array_of(call.args[1]).transpose(2, 3, 1, 0))  # as a kernel reads them
            scaled = op.multiply(weights, op.reshape(gate, [1, 1, depth, 1]))
            return op.nn.conv2d(x, op.permute_dims(scaled, [3, 2, 0, 1]))
    return None
