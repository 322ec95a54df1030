"""The default tables of what an accelerator can run.

Taught in :doc:`/doc/accelerators/partition`.
"""

import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, NamedTuple

from tvm import relax
from tvm.relax.dpl import DFPattern, is_const, is_op, reject, wildcard

from d2py.graph.ir import dtype_of, operands, shape_of
from d2py.graph.operators import Kind, named_for

ACTIVATIONS = " ".join(named_for(Kind.ACTIVATION))


class Pattern(NamedTuple):
    """A row of a table, with the fields of TVM's `FusionPattern`, which may stand in its place.

    Taught in :doc:`/doc/accelerators/partition`.
    """

    name: str
    pattern: DFPattern
    annotation_patterns: Mapping[str, DFPattern] | None = None
    check: Callable[[Any], bool] | None = None


def call(names: str, *arguments: DFPattern) -> DFPattern:
    """A call of any operator in the space-separated list, whose arguments begin with these."""
    ops = reduce(operator.or_, (is_op(f"relax.{name}") for name in names.split()))
    return ops(*arguments, varg_default_wildcard=True)


def _biased(x: DFPattern) -> DFPattern:
    return call("add", x, is_const()) | x


def _product() -> DFPattern:
    return call("multiply", wildcard(), wildcard())


def _ramp(x: DFPattern) -> DFPattern:
    return call("clip", call("add", call("multiply", x, is_const()), is_const()))


def _hardswish(x: DFPattern) -> DFPattern:
    return call("multiply", x, _ramp(x))


def _activated(x: DFPattern) -> DFPattern:
    y = _hardswish(x) | _ramp(x) | call(ACTIVATIONS, x) | x
    centred = _biased(y)  # the quantizer may shift and scale each channel before it rounds
    return call("quantize", call("multiply", centred, is_const()) | centred) | y


def _convolution() -> DFPattern:
    """With constant weights, which an accelerator packs ahead of time."""
    return call("nn.conv2d", call("nn.pad") | wildcard(), is_const())


def _squeeze_excite() -> Pattern:
    x, gate = wildcard(), _ramp(wildcard()) | call("clip sigmoid")
    gated = call("multiply", x, call("dequantize", call("quantize", gate)) | gate)

    def one_gate_a_channel(match: Any) -> bool:
        return shape_of(match.annotated_expr["gate"]) != shape_of(match.annotated_expr["x"])

    return Pattern("squeeze_excite", _activated(gated), {"x": x, "gate": gate}, one_gate_a_channel)


def is_integer(expr: relax.Expr) -> bool:
    """Whether `expr` is a tensor of integers."""
    return isinstance(expr.ty, relax.TensorType) and "int" in dtype_of(expr)


def on_integers(match: Any) -> bool:
    """Whether the match has no float operand or result, and no interpolation."""
    root = match.matched_expr
    copies = getattr(root.attrs, "method", "nearest_neighbor") == "nearest_neighbor"
    results = [] if isinstance(root.ty, relax.TupleType) else [root]
    return copies and all(map(is_integer, [*operands(root), *results]))


#: For float and quantized modules. The first row that matches an operator gets it.
PATTERNS = (
    _squeeze_excite(),
    Pattern("conv2d", _activated(_biased(_convolution()))),
    Pattern("dense", _activated(_biased(call("matmul", wildcard(), is_const())))),
    Pattern("pool", call("nn.max_pool2d nn.avg_pool2d") | call("mean").has_attr({"axis": [2, 3]})),
    Pattern("hardswish", _hardswish(wildcard())),
    Pattern("multiply_add", _activated(call("add", _product(), wildcard()))),
    Pattern("add", _activated(call("add"))),
    Pattern("multiply", _product()),
    Pattern("activation", call(ACTIVATIONS)),
    Pattern("concat", call("concat")),
    Pattern("split", call("split strided_slice")),
    Pattern("resize", call("image.resize2d")),
    Pattern("reshape", call("reshape")),
)

#: What the integer-only form spells biases, activations and requantization with.
RESCALING = "astype add subtract multiply floor_divide right_shift clip maximum minimum take"

#: For integer-only modules: what the simulator runs.
INTEGER_PATTERNS = tuple(
    Pattern(name, pattern, check=on_integers)
    for name, pattern in {
        "conv2d": call("nn.conv2d", wildcard(), is_const()),
        "dense": call("matmul"),
        "pool": call("nn.max_pool2d sum max"),
        "add": call("add", reject(is_const()), reject(is_const())),
        "multiply": call("multiply", reject(is_const()), reject(is_const())),
        "concat": call("concat"),
        "split": call("split strided_slice"),
        "resize": call("image.resize2d"),
        "reshape": call("reshape permute_dims nn.pad"),
        "rescale": call(RESCALING),
    }.items()
)
