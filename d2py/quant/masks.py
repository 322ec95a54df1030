"""Attention and padding masks, which put minus infinity, or nearly, among ordinary values.

No grid holds both, so a tensor with a mask in it stays in float.
Taught in :doc:`/doc/quantization/calibration`.
"""

import numpy as np
from tvm import relax

from d2py.graph.ir import Dataflow, array_of, dtype_of, is_constant, op_name, operands
from d2py.graph.operators import Kind, named_for

REASON = "its input holds a mask"
HUGE = 9e3  # the mildest stand-in for infinity in common use is 10,000
GAP = 100  # a mask's values are this many times the size of all others
# These apply a mask, and pass one on. A softmax, an exponential or a maximum ends it.
APPLY = frozenset({"add", "subtract", "multiply", "where", "minimum", "full", "full_like"})
PASS_ON = APPLY | {
    "divide",
    "negative",
    "astype",
    "concat",
    "nn.log_softmax",
    *named_for(Kind.VIEW),
}


def is_mask(constant: np.ndarray) -> bool:
    """Whether a constant has huge values, and none but small ones beside them."""
    sizes = np.abs(constant)
    huge = sizes >= HUGE
    return bool(huge.any() and sizes[~huge].max(initial=0) < sizes[huge].min() / GAP)


def holds_mask(low: float, high: float) -> bool:
    """Whether a tensor with these extremes has masked values."""
    return bool(low <= -HUGE and high < -low / GAP)


def masked_tensors(flow: Dataflow) -> set[relax.Var]:
    """The tensors that a constant may mask, even if no calibration sample has any padding."""
    found: set[relax.Var] = set()
    for var, value in flow.values.items():
        if op_name(value) not in PASS_ON or not dtype_of(value).startswith("float"):
            continue
        constants = [array_of(x) for x in operands(value) if is_constant(x)]
        applies = op_name(value) in APPLY and any(map(is_mask, constants))
        if applies or not found.isdisjoint(operands(value)):
            found.add(var)
    return found


def unmasked(got: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both arrays with 0 where both are masked, since those values would drown any noise."""
    if (low := wanted.min()) > -HUGE or not holds_mask(low, wanted.max()):
        return got, wanted
    masked = (got <= -HUGE) & (wanted <= -HUGE)
    return np.where(masked, 0, got), np.where(masked, 0, wanted)
