"""Recognizing attention, however an exporter spelled it.

Taught in :doc:`/doc/kernels/transformer`.
"""

import math
from dataclasses import dataclass

from tvm import relax

from d2py.graph.ir import Graph, dtype_of, is_constant, op_name, operands, scalar, shape_of
from d2py.graph.operators import is_elementwise
from d2py.graph.sampling import permutation

MOST_STEPS = 12  # between the first product and the softmax


@dataclass(frozen=True)
class Attention:
    """`softmax(steps(queries @ keys)) @ values`, where the steps scale and mask the scores.

    Attributes:
        keys: As the product takes them, with a column for each key.
        lines: The first product, each step in order, and the softmax.
        is_transposed: Whether the second product is written `values @ softmax(...).T`.
        is_guarded: Whether a query that may see no key gives 0, and not NaN.
    """

    queries: relax.Expr
    keys: relax.Expr
    values: relax.Expr
    lines: dict[relax.Var, relax.Call]
    is_transposed: bool
    is_guarded: bool

    @property
    def operands(self) -> list[relax.Expr]:
        return [self.queries, self.keys, self.values]

    @property
    def steps(self) -> dict[relax.Var, relax.Call]:
        return dict(list(self.lines.items())[1:-1])

    @property
    def masks(self) -> list[relax.Expr]:
        """What the steps read besides the scores."""
        return [x for call in self.steps.values() for x in operands(call) if x not in self.lines]

    @property
    def ignores_shifts(self) -> bool:
        """Whether adding one number to all of a query's scores leaves the result as it is."""

        def keeps_a_shift(call: relax.Call) -> bool:
            if op_name(call) in ("multiply", "divide"):
                factor = call.args[1]
                return call.args[0] in self.lines and shape_of(factor)[-1:] in ((), (1,))
            return op_name(call) in ("add", "subtract", "reshape")

        return all(map(keeps_a_shift, self.steps.values()))


def attention_at(call: relax.Expr, graph: Graph) -> Attention | None:
    """The attention that ends in `call`, if nothing else reads its scores or probabilities."""
    if not _multiplies_activations(call):
        return None
    shares, values = call.args
    turned = graph.value(values)
    is_transposed = op_name(turned) == "permute_dims" and permutation(turned) == turn(values)
    if is_transposed := is_transposed and op_name(graph.value(turned.args[0])) == "nn.softmax":
        shares, values = turned.args[0], shares
    if not graph.has_one_user(shares):
        return None
    guarded = _without_nan(graph.value(shares), graph)
    shares = shares if guarded is None else guarded
    softmax = graph.value(shares)
    if op_name(softmax) != "nn.softmax" or softmax.attrs.axis not in (-1, shares.ty.ndim - 1):
        return None
    lines = _scores(softmax.args[0], graph, MOST_STEPS)
    if not lines or shape_of(call)[:-2] != shape_of(shares)[:-2]:
        return None
    queries, keys = next(iter(lines.values())).args
    lines[shares] = softmax
    return Attention(queries, keys, values, lines, is_transposed, guarded is not None)


def turn(x: relax.Expr) -> list[int]:
    """The permutation that swaps a tensor's last two axes."""
    *outer, rows, columns = range(x.ty.ndim)
    return [*outer, columns, rows]


def _multiplies_activations(call: relax.Expr) -> bool:
    if op_name(call) != "matmul" or is_constant(call.args[1]):
        return False
    tensors = call, *call.args
    return all(dtype_of(x) == "float32" and x.ty.ndim >= 2 and all(shape_of(x)) for x in tensors)


def _without_nan(call: relax.Expr, graph: Graph) -> relax.Expr | None:
    """x, if `call` is `where(isnan(x), 0, x)`. PyTorch's exporters write that after a mask."""
    if op_name(call) != "where":
        return None
    condition, fill, x = call.args
    test = graph.value(condition)
    is_guard = op_name(test) == "isnan" and test.args[0].same_as(x) and scalar(fill) == 0
    return x if is_guard and shape_of(x) == shape_of(call) else None


def _scores(x: relax.Expr, graph: Graph, depth: int) -> dict[relax.Var, relax.Call]:
    """The lines from a product of activations up to `x`, or none if there is no such run."""
    call = graph.value(x)
    if not op_name(call) or not graph.has_one_user(x):
        return {}
    if _multiplies_activations(call):
        return {x: call}
    has_axis = op_name(call) in ("take", "quantize", "dequantize")
    is_step = op_name(call) == "reshape" or (is_elementwise(call) and not has_axis)
    for operand in operands(call) if is_step and depth else []:
        shape = shape_of(operand)
        is_whole = shape[-2:] == shape_of(x)[-2:] and math.prod(shape) == math.prod(shape_of(x))
        if is_whole and (lines := _scores(operand, graph, depth - 1)):
            return lines | {x: call}
    return {}
