"""Rules that give each activation one spelling. Taught in :doc:`/doc/ops/hardswish`."""

import math
from collections.abc import Callable
from itertools import permutations

import numpy as np
from numpy.polynomial import Polynomial
from tvm import relax

from d2py.graph.ir import const, dtype_of, op_name, scalar, shape_of
from d2py.graph.patterns import bias_of
from d2py.graph.rewrite import Rewriter
from d2py.graph.scales import as_affine

DEPTH = 6  # lines that a rule looks back; no spelling of an activation needs more
# x * (a * gate(p(x)) + b), as gate: (a, b, the coefficients of p, the operator that it equals).
GATED = {
    "sigmoid": (1, 0, [0, 1], relax.op.nn.silu),
    "erf": (0.5, 0.5, [0, math.sqrt(0.5)], relax.op.nn.gelu),
    "tanh": (
        0.5,
        0.5,
        math.sqrt(2 / math.pi) * np.array([0, 1, 0, 0.044715]),
        relax.op.nn.gelu_tanh,
    ),
}
# The operators that are a clip, each with its bounds.
LIMITERS: dict[str, Callable[..., tuple[float, float]]] = {
    "clip": lambda lo, hi: (lo, hi),
    "maximum": lambda lo: (lo, math.inf),
    "minimum": lambda hi: (-math.inf, hi),
    "nn.relu": lambda: (0, math.inf),
}


def close(found: np.typing.ArrayLike, wanted: np.typing.ArrayLike) -> bool:
    """Whether the numbers are the same but for their rounding to float32."""
    return np.shape(found) == np.shape(wanted) and np.allclose(found, wanted, rtol=1e-6, atol=1e-7)


def unwind(
    expr: relax.Expr, graph: Rewriter, depth: int = DEPTH
) -> tuple[relax.Expr, float, float]:
    """(x, a, b) with `expr` = a * x + b, looking back through arithmetic that no one else reads."""
    value = graph.value(expr)
    step = as_affine(value) if depth and graph.has_one_user(expr) else None
    if step is None or step.scale.size * step.shift.size != 1:
        return expr, 1, 0
    if bias_of(value, graph) is not None and graph.has_one_user(step.x):
        return expr, 1, 0
    x, a, b = unwind(step.x, graph, depth - 1)
    return x, a * step.scale.item(), b * step.scale.item() + step.shift.item()


def factors(
    expr: relax.Expr, graph: Rewriter, depth: int = DEPTH
) -> tuple[float, list[relax.Expr]]:
    """(c, tensors) with `expr` = c * the product of the tensors, however it was bracketed."""
    x, c, shift = unwind(expr, graph)
    if shift:
        return 1, [expr]
    if not depth or op_name(value := graph.value(x)) != "multiply" or not graph.has_one_user(x):
        return c, [x]
    if value.args[0].same_as(value.args[1]):
        return c, list(value.args)
    (c1, left), (c2, right) = (factors(arg, graph, depth - 1) for arg in value.args)
    return c * c1 * c2, left + right


def polynomial(expr: relax.Expr, x: relax.Expr, graph: Rewriter, depth: int = DEPTH) -> Polynomial:
    """`expr` as a polynomial in x, with NaN for coefficients if it is none."""
    if expr.same_as(x):
        return Polynomial([0, 1])
    if (number := scalar(expr)) is not None:
        return Polynomial([number])
    op = op_name(value := graph.value(expr))
    if depth and op in ("add", "multiply", "divide", "power"):
        p, q = (polynomial(arg, x, graph, depth - 1) for arg in value.args)
        if op in ("add", "multiply"):
            return p + q if op == "add" else p * q
        if op == "divide" and q.degree() == 0 and q.coef[0]:
            return p * (1 / q.coef[0])
        if op == "power" and q.degree() == 0 and q.coef[0] in (2, 3):
            return p ** int(q.coef[0])
    return Polynomial([math.nan])


def _ramp(x: relax.Expr, a: float, b: float) -> relax.Expr:
    scaled = relax.op.multiply(x, const(a, dtype_of(x)))
    return relax.op.clip(relax.op.add(scaled, const(b, dtype_of(x))), 0.0, 1.0)


def _spans_unit(clip: relax.Expr, a: float, b: float) -> bool:
    """Whether a * clip + b runs from 0 to 1."""
    if op_name(clip) != "clip":
        return False
    return close(a * np.array([scalar(bound) for bound in clip.args[1:]], float) + b, [0, 1])


def hard_sigmoid(call: relax.Call, graph: Rewriter) -> relax.Expr | None:
    """c * clip(y, lo, hi) + d = clip(c * y + d, 0, 1), if c * lo + d = 0 and c * hi + d = 1."""
    inner, c, d = unwind(call, graph)
    clip = graph.value(inner)
    if not _spans_unit(clip, c, d) or not graph.has_one_user(inner):
        return None
    x, a, b = unwind(clip.args[0], graph)
    if a == 1 and inner.same_as(call):
        return None
    return _ramp(x, c * a, c * b + d) if c * a != 1 else None


def gated(call: relax.Call, graph: Rewriter) -> relax.Expr | None:
    """x * gate(x) = HardSwish, SiLU or GELU, if all of the gate's numbers fit."""
    c, tensors = factors(call, graph)
    if len(tensors) != 2 or any(shape_of(t) != shape_of(call) for t in tensors):
        return None
    for x, other in permutations(tensors):
        # The call is x * (a * gate(p(x)) + b), for some polynomial p.
        inner, a, b = unwind(other, graph)
        gate, a, b = graph.value(inner), c * a, c * b
        if _spans_unit(gate, a, b):
            p = polynomial(gate.args[0], x, graph)
            if close((a * p + b).coef, [1 / 2, 1 / 6]):
                return relax.op.multiply(x, _ramp(x, 1 / 6, 1 / 2))
        elif op_name(gate) in GATED:
            p = polynomial(gate.args[0], x, graph)
            *outer, coefficients, operator = GATED[op_name(gate)]
            if close([a, b], outer) and close(p.coef, coefficients):
                return operator(x)
    return None


def _limits(call: relax.Expr) -> np.ndarray | None:
    """[lo, hi], if `call` only keeps a float tensor between these two numbers."""
    op = op_name(call)
    if op not in LIMITERS or shape_of(call.args[0]) != shape_of(call):
        return None
    limits = np.array(LIMITERS[op](*map(scalar, call.args[1:])), float)
    return limits if dtype_of(call).startswith("float") and limits[0] <= limits[1] else None


def one_clip(call: relax.Call, graph: Rewriter) -> relax.Expr | None:
    """clip(clip(x, a, b), c, d) = clip(x, clip(a, c, d), clip(b, c, d)); max(x, 0) = relu(x)."""
    x, limits = call.args[0], _limits(call)
    if limits is None:
        return None
    before = graph.value(x)
    if graph.has_one_user(x) and (inner := _limits(before)) is not None:
        return relax.op.clip(before.args[0], *inner.clip(*limits).tolist())
    return relax.op.nn.relu(x) if limits.tolist() == [0, math.inf] else None
