"""Moving elementwise operators above reshapes and permutations, where a kernel can take them on.

A transformer changes its tensors' shapes between nearly any two operators, and a group for one
kernel ends at every such change. Taught in :doc:`/doc/kernels/transformer`.
"""

from dataclasses import replace

import numpy as np
from tvm import relax
from tvm.relax import op

from d2py.graph import pairs
from d2py.graph.ir import array_of, const, dtype_of, is_constant, op_name, shape_of, with_operands
from d2py.graph.operators import Kind, is_elementwise, row_of
from d2py.graph.rewrite import Rewriter
from d2py.graph.sampling import permutation
from d2py.lower.integer import is_widening
from d2py.lower.moves import carried
from d2py.lower.rescaling import rescaled
from d2py.lower.views import inverse

MOVES = ("reshape", "permute_dims")


def hoist_elementwise(call: relax.Call, rewriter: Rewriter) -> relax.Expr | None:
    """f(move(x), y) = move(f(x, y moved back)), if only f reads x, and y is in memory anyway."""
    if not is_elementwise(call) or is_widening(call) or op_name(call) in ("take", "dequantize"):
        return None
    alone = {x for x in call.args if op_name(rewriter.value(x)) and rewriter.has_one_user(x)}
    if len(alone) != 1 or shape_of(x := alone.pop()) != shape_of(call) or not all(shape_of(x)):
        return None
    moves = _moves_after_a_kernel(x, rewriter)
    if not moves:
        return None
    if op_name(call) == "quantize":
        hoisted = _quantize_before(call, moves, rewriter)
    else:
        args = [moves[-1].args[0] if x.same_as(y) else _moved_back(y, moves) for y in call.args]
        hoisted = None if any(arg is None for arg in args) else with_operands(call, *args)
    if hoisted is None:
        return None
    for move in reversed(moves):
        hoisted = with_operands(move, hoisted, *move.args[1:])
    return hoisted


def _moves_after_a_kernel(x: relax.Expr, rewriter: Rewriter) -> list[relax.Call]:
    """The moves that lead to `x`, the last first, if they begin at a line that it could join."""
    moves = []
    while op_name(call := rewriter.value(x)) in MOVES and rewriter.has_one_user(x):
        moves.append(call)
        x = call.args[0]
    computes = row_of(call).kind in (Kind.LAYER, Kind.NORMALIZATION) or is_elementwise(call)
    return moves if computes and rewriter.has_one_user(x) and not is_widening(call) else []


def _moved_back(y: relax.Expr, moves: list[relax.Call]) -> relax.Expr | None:
    """An operand for the moves' result, as one for their source. None if it would not broadcast."""
    if not isinstance(y.ty, relax.TensorType):  # a bound of `clip`
        return y
    shape = shape_of(y)
    array = array_of(y) if is_constant(y) else None
    for move in moves:
        after, before = shape_of(move), shape_of(move.args[0])
        fitting = carried(shape, after, before if op_name(move) == "reshape" else after)
        if fitting is None:
            return None
        shape = fitting
        axes = inverse(permutation(move)) if op_name(move) == "permute_dims" else range(len(shape))
        if array is None:
            y = op.permute_dims(op.reshape(y, shape), list(axes))
        else:
            array = array.reshape(shape).transpose(axes)
        shape = tuple(shape[axis] for axis in axes)
    return y if array is None else const(array)


def _quantize_before(
    call: relax.Call, moves: list[relax.Call], rewriter: Rewriter
) -> relax.Expr | None:
    """A grid's axis may be several axes of the source, as the channels of all heads are."""
    x, grid, dtype = moves[-1].args[0], pairs.grid_of(call), dtype_of(call)
    assert grid is not None
    grid = grid.spelled_out()
    vectors = [_moved_back(const(vector), moves) for vector in grid.shaped(call.ty.ndim)]
    if any(vector is None for vector in vectors):
        return None
    scale, zero = map(array_of, vectors)
    if (folded := rescaled(x, scale, zero, dtype, rewriter)) is not None:
        return folded
    if scale.size > max(scale.shape, default=1):
        return None
    return pairs.quantize(x, replace(grid, axis=int(np.argmax(scale.shape or [1]))), dtype)
