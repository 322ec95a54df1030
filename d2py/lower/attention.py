"""One spelling for attention, in which a kernel can read its operands as they are stored.

Taught in :doc:`/doc/kernels/transformer`.
"""

import numpy as np
from tvm import relax
from tvm.relax import op

from d2py.graph import pairs
from d2py.graph.attention import Attention, attention_at, turn
from d2py.graph.ir import Graph, const, dtype_of, op_name, shape_of, with_operands
from d2py.graph.names import layer_names
from d2py.graph.operators import Kind, row_of
from d2py.graph.pairs import BYTES, Grid
from d2py.graph.rewrite import Rewriter
from d2py.graph.scales import Affine, as_affine
from d2py.lower.integer import is_widening
from d2py.lower.moves import carried

CENTRES = {"uint8": 128, "int8": 0}


def plain_attention(call: relax.Call, rewriter: Rewriter) -> relax.Expr | None:
    """Drops the reshapes between the two products, and takes the operands' scales out of them.

    (a q) @ (b k + c) = a b (q @ k) + one number a query, which the softmax ignores. And as a
    query's probabilities add up to 1, p @ (a v + c) = a (p @ v) + c.
    """
    found = attention_at(call, rewriter)
    shape = _common_shape(found) if found else None
    if found is None or shape is None:
        return None
    first, *_, softmax = found.lines.values()

    def fitted(x: relax.Expr, line: relax.Call) -> relax.Expr:
        """An operand of one of the products, with the common shape's leading axes."""
        matrix = shape_of(x)[-2:]
        old, new = (*shape_of(line)[:-2], *matrix), (*shape[:-2], *matrix)
        return rewriter.emit(op.reshape(x, carried(shape_of(x), old, new))) if old != new else x

    values = found.values
    if found.is_transposed:
        values = rewriter.emit(op.permute_dims(values, turn(values)))
    queries, keys = fitted(found.queries, first), fitted(found.keys, first)
    values = fitted(values, softmax)

    q, k = (_scaled(x, rewriter, from_bytes=True) for x in (queries, keys))
    if not (found.ignores_shifts and _multiply_as_bytes(q, k)):
        q, k = (_scaled(x, rewriter, from_bytes=False) for x in (queries, keys))
    scores = rewriter.emit(op.matmul(_centred(q.x), _centred(k.x)), *layer_names(first))
    scores = _times(scores, (q.scale * k.scale.mT)[..., :1])
    for line in found.steps.values():
        if op_name(line) != "reshape":
            args = [scores if x in found.lines else _carry(x, line, shape) for x in line.args]
            scores = with_operands(line, *args)
    shares = rewriter.emit(op.nn.softmax(scores, -1), *layer_names(softmax))

    v = _scaled(values, rewriter, from_bytes=True)
    if v.scale.shape[-2] > 1 or v.shift.shape[-2] > 1 or (found.is_guarded and v.shift.any()):
        v = _scaled(values, rewriter, from_bytes=False)
    if found.is_guarded:
        shares = op.where(op.isnan(shares), const(0, "float32"), shares)
    result = _times(op.matmul(shares, _centred(v.x)), v.scale)
    result = rewriter.emit(op.add(result, const(v.shift, "float32")) if v.shift.any() else result)
    if found.is_transposed:
        result = rewriter.emit(op.permute_dims(result, turn(result)))
    return result if shape_of(result) == shape_of(call) else op.reshape(result, shape_of(call))


def stored(x: relax.Expr, graph: Graph) -> relax.Expr:
    """The narrow tensor behind an operand of `plain_attention`'s products, or else the operand."""
    call = graph.value(x)
    if op_name(call) == "dequantize" and is_widening(call):
        grid = pairs.grid_of(call)
        is_centred = grid is not None and grid.equals(_centred_grid(call.args[0]))
        return call.args[0] if is_centred else x
    return call.args[0] if is_widening(call) and dtype_of(call.args[0]) == "bfloat16" else x


def _common_shape(found: Attention) -> tuple[int, ...] | None:
    """One of the scores' shapes, to which every operand can be reshaped and still broadcast."""
    first, *_, softmax = found.lines.values()
    products = [(found.queries, first), (found.keys, first), (found.values, softmax)]
    steps = [line for line in found.steps.values() if op_name(line) != "reshape"]
    masks = [(x, line) for line in steps for x in line.args if x in set(found.masks)]
    for shape in map(shape_of, found.lines):
        leading = [
            carried(shape_of(x)[:-2], shape_of(line)[:-2], shape[:-2])
            for x, line in products + masks
        ]
        if None not in leading:
            return shape
    return None


def _carry(x: relax.Expr, line: relax.Call, shape: tuple[int, ...]) -> relax.Expr:
    """An argument of `line`, for the same line on scores of this shape."""
    if shape_of(line) == shape or not isinstance(x.ty, relax.TensorType) or x.ty.ndim <= 2:
        return x
    return op.reshape(x, carried(shape_of(x), shape_of(line), shape))


def _scaled(x: relax.Expr, rewriter: Rewriter, from_bytes: bool) -> Affine:
    """`x` as a tensor times one number or, `from_bytes`, as centred bytes with scales and shifts.

    The scale and the shift have the rank of `x`, and length 1 along the axes where they are equal.
    """
    call, ones = rewriter.value(x), np.ones([1] * x.ty.ndim)
    if from_bytes and op_name(call) == "dequantize" and is_widening(call):
        grid = pairs.grid_of(call)
        assert grid is not None
        scale, zero = (_compact(vector.astype("float64")) for vector in grid.shaped(x.ty.ndim))
        return Affine(call.args[0], scale, (CENTRES[dtype_of(call.args[0])] - zero) * scale)
    if step := as_affine(call):
        inner = _scaled(step.x, rewriter, from_bytes)
        scale, shift = inner.scale * step.scale, inner.shift * step.scale + step.shift
        if dtype_of(inner.x) in BYTES or (scale.size == 1 and not shift.any()):
            return Affine(inner.x, _compact(scale), _compact(shift))
    elif row_of(call).kind == Kind.VIEW:
        inner, move = _scaled(call.args[0], rewriter, from_bytes), row_of(call).numpy
        if move and not inner.x.same_as(call.args[0]):
            scale, shift = (
                _compact(move(call, np.broadcast_to(array, shape_of(inner.x))))
                for array in (inner.scale, inner.shift)
            )
            return Affine(rewriter.emit(with_operands(call, inner.x, *call.args[1:])), scale, shift)
    return Affine(x, ones, 0 * ones)


def _compact(array: np.ndarray) -> np.ndarray:
    """The smallest array that broadcasts to this one."""
    for axis in range(array.ndim):
        if (array == (first := array.take([0], axis))).all():
            array = first
    return array


def _multiply_as_bytes(q: Affine, k: Affine) -> bool:
    """Whether the product of these queries and keys is one scale a head times that of bytes."""
    if dtype_of(q.x) not in BYTES or dtype_of(k.x) not in BYTES:
        return False
    if q.scale.shape[-2] > 1 or k.scale.shape[-1] > 1 or k.shift.shape[-1] > 1 or q.shift.any():
        return False
    products = q.scale * k.scale.mT
    return np.allclose(products, products[..., :1], rtol=2e-6, atol=0)


def _centred_grid(integers: relax.Expr) -> Grid:
    return Grid(np.ones(1, "float32"), np.array([CENTRES[dtype_of(integers)]], dtype_of(integers)))


def _centred(x: relax.Expr) -> relax.Expr:
    """Bytes as floats from -128 to 127. Floats stay as they are."""
    return pairs.dequantize(x, _centred_grid(x)) if dtype_of(x) in BYTES else x


def _times(x: relax.Expr, scale: np.ndarray) -> relax.Expr:
    return x if (scale == 1).all() else op.multiply(x, const(scale, "float32"))
