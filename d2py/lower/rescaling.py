"""Folding the scales, biases and zero points after an integer layer into one multiply-add.

Taught in :doc:`/doc/kernels/integer-dot`.
"""

import numpy as np
from tvm import relax
from tvm.relax import op

from d2py.graph import pairs
from d2py.graph.attention import attention_at
from d2py.graph.ir import array_of, const, dtype_of, is_constant, op_name, operands, scalar
from d2py.graph.operators import Kind, is_elementwise, row_of
from d2py.graph.pairs import BYTES, Grid
from d2py.graph.rewrite import Rewriter
from d2py.lower.integer import byte_grid, is_widening

DEEPEST = 16  # elementwise lines between a layer and its `quantize`
LARGEST = 1e12  # a gain or an offset beyond this is a mask's, and would swallow the other terms


class _Sum:
    """`sum(gain * tensor) + offset`, where the gains and the offset are constants."""

    def __init__(self, rewriter: Rewriter, offset: np.ndarray) -> None:
        self.rewriter, self.offset = rewriter, offset.astype("float64")
        self.terms: list[tuple[relax.Expr, np.ndarray]] = []

    def add(self, x: relax.Expr, gain: np.ndarray) -> None:
        """Adds `gain * x`, multiplied out as far as `x` is linear."""
        call = self.rewriter.value(x)
        name = op_name(call) if self.rewriter.has_one_user(x) else ""
        if is_constant(x):
            self.offset = self.offset + gain * array_of(x)
        elif grid := byte_grid(call, "dequantize"):
            scale, zero = grid.shaped(call.ty.ndim)
            self.terms.append((op.astype(call.args[0], "float32"), gain * scale))
            self.offset = self.offset - gain * scale * zero
        elif name == "add":
            for operand in call.args:
                self.add(operand, gain)
        elif name == "multiply" and is_constant(call.args[1]):
            self.add(call.args[0], gain * array_of(call.args[1]))
        else:
            self.terms.append((x, gain))

    def take_out_clip(self) -> list[np.ndarray]:
        """If the one term is a ReLU or a clip, multiplies through it, and returns its bounds:
        g * clip(x, a, b) + c = clip(g * x + c, g * a + c, g * b + c), for a positive g."""
        x, gain = self.terms[0]
        call = self.rewriter.value(x)
        is_clip = op_name(call) in ("nn.relu", "clip") and is_elementwise(call)
        if not is_clip or not self.rewriter.has_one_user(x) or gain.min() <= 0:
            return []
        bounds = map(scalar, call.args[1:]) if op_name(call) == "clip" else (0, np.inf)
        moved = [bound * gain + self.offset for bound in bounds]
        self.terms.clear()
        self.add(call.args[0], gain)
        return moved


def fold_rescaling(call: relax.Call, rewriter: Rewriter) -> relax.Expr | None:
    """quantize(a * x + b) = round(a / scale * x + (b / scale + zero)), for any number of terms.

    That may round a tie the other way, which only the result of an integer layer is allowed to,
    and what comes out of a norm or an attention, whose last bits depend on the CPU anyway.
    """
    if (grid := byte_grid(call, "quantize")) is None:
        return None
    return rescaled(call.args[0], *grid.shaped(call.ty.ndim), dtype_of(call), rewriter)


def rescaled(
    real: relax.Expr, scale: np.ndarray, zero: np.ndarray, dtype: str, rewriter: Rewriter
) -> relax.Expr | None:
    """`fold_rescaling`, for a scale and a zero point of any shape that broadcasts."""
    if dtype not in BYTES or scale.min() <= 0 or not _may_round_roughly(real, rewriter):
        return None
    total = _Sum(rewriter, zero)
    total.add(real, 1 / scale.astype("float64"))
    bounds = total.take_out_clip() if len(total.terms) == 1 else []
    if not all(np.abs(c).max() < LARGEST for c in (total.offset, *(g for _, g in total.terms))):
        return None
    result = const(total.offset, "float32")
    for x, gain in total.terms:
        result = op.add(op.multiply(x, const(gain, "float32")), result)
    limits = np.iinfo(dtype)
    for bound, is_beyond, end in zip(bounds, (op.less, op.greater), (limits.min, limits.max)):
        bound = bound.clip(limits.min, limits.max)
        if np.any(np.rint(bound) != end):  # or else saturation does the same
            result, bound = rewriter.emit(result), const(bound, "float32")
            result = op.where(is_beyond(result, bound), bound, result)
    unit = Grid(np.ones(1, "float32"), np.zeros(1, dtype))
    return pairs.quantize(result, unit, dtype)


def _may_round_roughly(x: relax.Expr, rewriter: Rewriter) -> bool:
    todo = {x}
    for _ in range(DEEPEST):
        calls = [call for call in map(rewriter.value, todo) if isinstance(call, relax.Call)]
        if any(row_of(call).kind == Kind.LAYER and dtype_of(call) == "int32" for call in calls):
            return True
        if any(op_name(call) == "nn.layer_norm" or attention_at(call, rewriter) for call in calls):
            return True
        calls = [call for call in calls if is_elementwise(call) and not is_widening(call)]
        todo = {operand for call in calls for operand in operands(call)}
    return False
