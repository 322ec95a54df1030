"""The one table of Relax operators, which the optimizer, the quantizer, the back ends and the
exporters all read. An operator without a row still runs, on TVM's own kernel."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
from tvm import relax

from d2py.graph.ir import (
    along,
    array_of,
    dtype_of,
    is_constant,
    op_name,
    operands,
    scalar,
    shape_of,
)
from d2py.graph.pairs import grid_of, integer_type, quantized
from d2py.graph.sampling import permutation, slices

Function = Callable[[np.ndarray], np.ndarray]
# Where one axis of the operand goes: its axis in the result, and which positions are kept.
Destination = tuple[int, np.ndarray | slice] | None
ALL = slice(None)


class Kind(Enum):
    """What an operator does, as far as any step needs to know."""

    ACTIVATION = auto()  # elementwise, and what usually follows a layer
    ELEMENTWISE = auto()  # any other operator that computes each element on its own
    LAYER = auto()  # sums of products with weights
    VIEW = auto()  # the same elements under other strides
    COPY = auto()  # each element of the result is one of the operands' elements
    REDUCTION = auto()  # one number for each row
    NORMALIZATION = auto()  # each element, scaled by the statistics of its row
    CHOICE = auto()  # ranks its operand, so that a rounding error can change the answer
    OTHER = auto()


@dataclass(frozen=True)
class Operator:
    """One row.

    Attributes:
        numpy: Its meaning, as a function of the call and of its operands' arrays.
        torch: The function of `torch` or `torch.nn.functional` that takes the same operands, and
            then the call's `attributes`. Without one, `d2py.export` has code for the operator.
        on_integers: Whether an elementwise operator takes other types than float32.
        gate: For a smooth activation, a function that levels off and so fits an integer table.
        times_x: Whether the activation is `x * gate(x)`, and not the gate itself.
        follow: For a view or a copy, where an axis goes, so that a scale for each channel can too.
    """

    kind: Kind
    numpy: Callable[..., Any] | None = None
    torch: str | None = None
    attributes: tuple[str, ...] = ()
    on_integers: bool = False
    gate: Function | None = None
    times_x: bool = False
    follow: Callable[[relax.Call, int], Destination] | None = None


def _plain(function: Callable[..., Any], torch: str | None, on_integers: bool = False) -> Operator:
    """An elementwise operator that has no attributes."""
    return Operator(Kind.ELEMENTWISE, lambda _, *x: function(*x), torch, on_integers=on_integers)


def _smooth(gate: Function, torch: str | None, times_x: bool = False) -> Operator:
    """The activation `gate(x)`, or `x * gate(x)`."""

    def meaning(_: relax.Call, x: np.ndarray) -> np.ndarray:
        return x * gate(x) if times_x else gate(x)

    return Operator(Kind.ACTIVATION, meaning, torch, gate=gate, times_x=times_x)


_erf = np.vectorize(math.erf, otypes=[float])


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x.astype("float64")))


def _gelu_tanh_gate(x: np.ndarray) -> np.ndarray:
    return _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


def _softplus(call: relax.Call, x: np.ndarray) -> np.ndarray:
    beta = call.attrs.beta
    return np.where(beta * x > call.attrs.threshold, x, np.logaddexp(0, beta * x) / beta)


def _prelu(call: relax.Call, x: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    return np.where(x < 0, x * slopes.reshape(along(call.attrs.axis, x.ndim)), x)


def _clip(call: relax.Call, x: np.ndarray) -> np.ndarray:
    return np.clip(x, *(bound.value for bound in call.args[1:]))


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Integers are divided as in C, towards zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _reshape(call: relax.Call, x: np.ndarray) -> np.ndarray:
    return x.reshape(shape_of(call))


def _fill(call: relax.Call, x: np.ndarray) -> np.ndarray:
    return np.broadcast_to(x, shape_of(call))


def _through_reshape(call: relax.Call, axis: int) -> Destination:
    is_kept = shape_of(call)[: axis + 1] == shape_of(call.args[0])[: axis + 1]
    return (axis, ALL) if is_kept else None


def _through_take(call: relax.Call, axis: int) -> Destination:
    is_taken = call.attrs.axis % call.ty.ndim == axis
    return axis, array_of(call.args[1]) if is_taken else ALL


def _past_the_image(call: relax.Call, axis: int) -> Destination:
    return (axis, ALL) if call.attrs.layout[axis] == "C" else None


RESHAPES = ("flatten", "squeeze", "expand_dims", "reshape")
CONVOLUTIONS = tuple(f"nn.conv{n}d{form}" for n in (1, 2, 3) for form in ("", "_transpose"))
COMPARISONS = ("equal", "less", "less_equal", "greater", "greater_equal")

OPERATORS: dict[str, Operator] = {
    # Activations
    "sigmoid": _smooth(_sigmoid, "sigmoid"),
    "tanh": _smooth(np.tanh, "tanh"),
    "nn.silu": _smooth(_sigmoid, "silu", times_x=True),
    "nn.gelu": _smooth(lambda x: (1 + _erf(x / math.sqrt(2))) / 2, "gelu", times_x=True),
    "nn.gelu_tanh": _smooth(_gelu_tanh_gate, None, times_x=True),
    "nn.softplus": Operator(Kind.ACTIVATION, _softplus, "softplus", ("beta", "threshold")),
    "nn.relu": Operator(Kind.ACTIVATION, lambda _, x: np.maximum(x, 0), "relu", on_integers=True),
    "nn.leakyrelu": Operator(
        Kind.ACTIVATION,
        lambda call, x: np.where(x < 0, x * call.attrs.alpha, x),
        "leaky_relu",
        ("alpha",),
    ),
    "nn.prelu": Operator(Kind.ACTIVATION, _prelu),
    "clip": Operator(Kind.ACTIVATION, _clip, "clamp", on_integers=True),
    # Other elementwise operators
    "add": _plain(np.add, None, on_integers=True),
    "subtract": _plain(np.subtract, None, on_integers=True),
    "multiply": _plain(np.multiply, None, on_integers=True),
    "divide": _plain(_divide, None),
    "power": _plain(np.power, None),
    "negative": _plain(np.negative, "neg", on_integers=True),
    **{
        name: _plain(getattr(np, name), name, on_integers=True)
        for name in ("abs", "square", "maximum", "minimum", "where")
    },
    **{name: _plain(getattr(np, name), None, on_integers=True) for name in COMPARISONS},
    **{n: _plain(getattr(np, n), n) for n in ("sqrt", "exp", "log", "round", "floor", "ceil")},
    "rsqrt": _plain(lambda x: 1 / np.sqrt(x), "rsqrt"),
    "erf": _plain(_erf, "erf"),
    "left_shift": _plain(np.left_shift, "bitwise_left_shift", on_integers=True),
    "right_shift": _plain(np.right_shift, "bitwise_right_shift", on_integers=True),
    "astype": _plain(lambda x: x, None, on_integers=True),
    "quantize": Operator(Kind.ELEMENTWISE, quantized),
    "dequantize": Operator(Kind.ELEMENTWISE, on_integers=True),  # never folded: it marks weights
    # Layers
    **dict.fromkeys((*CONVOLUTIONS, "matmul"), Operator(Kind.LAYER)),
    # Moving data
    **dict.fromkeys(RESHAPES, Operator(Kind.VIEW, _reshape, follow=_through_reshape)),
    "permute_dims": Operator(
        Kind.VIEW,
        lambda call, x: x.transpose(permutation(call)),
        follow=lambda call, axis: (permutation(call).index(axis), ALL),
    ),
    "strided_slice": Operator(
        Kind.VIEW,
        lambda call, x: x[slices(call)],
        follow=lambda call, axis: (axis, slices(call)[axis]),
    ),
    "flip": Operator(Kind.VIEW, lambda call, x: np.flip(x, int(call.attrs.axis))),
    "broadcast_to": Operator(Kind.VIEW, _fill),
    "concat": Operator(Kind.COPY, lambda call, *parts: np.concatenate(parts, call.attrs.axis)),
    "split": Operator(Kind.COPY),
    "take": Operator(Kind.COPY, follow=_through_take),
    "nn.max_pool2d": Operator(Kind.COPY, follow=_past_the_image),
    "image.resize2d": Operator(Kind.COPY, follow=_past_the_image),
    # Whole rows
    **dict.fromkeys(("sum", "mean", "max", "min"), Operator(Kind.REDUCTION)),
    **dict.fromkeys(
        ("nn.softmax", "nn.log_softmax", "nn.layer_norm"), Operator(Kind.NORMALIZATION)
    ),
    **dict.fromkeys(("argmax", "argmin", "argsort", "sort", "topk"), Operator(Kind.CHOICE)),
    # These run on TVM's own kernels.
    "full": Operator(Kind.OTHER, _fill),
    "zeros": Operator(Kind.OTHER, lambda call: np.zeros(shape_of(call))),
    "ones": Operator(Kind.OTHER, lambda call: np.ones(shape_of(call))),
    "mod": Operator(Kind.OTHER, torch="fmod"),
    "nn.selu": Operator(Kind.OTHER, torch="selu"),
    "nn.pixel_shuffle": Operator(Kind.OTHER, None, "pixel_shuffle", ("upscale_factor",)),
    **{
        name: Operator(Kind.OTHER, torch=name)
        for name in (
            *("sin", "cos", "atan", "sign", "isnan", "isinf", "zeros_like"),
            *("logical_and", "logical_not", "logical_or", "logical_xor"),
        )
    },
}
_UNKNOWN = Operator(Kind.OTHER)


def row_of(call: relax.Expr) -> Operator:
    """The row of the operator that `call` calls."""
    return OPERATORS.get(op_name(call), _UNKNOWN)


def named_for(*kinds: Kind) -> list[str]:
    """The operators of these kinds."""
    return sorted(name for name, row in OPERATORS.items() if row.kind in kinds)


def is_selection(call: relax.Expr) -> bool:
    """Whether `call` takes a fixed list of positions along one axis, as a resize does."""
    if op_name(call) != "take" or not is_constant(call.args[1]) or call.attrs.axis is None:
        return False
    positions, size = array_of(call.args[1]), shape_of(call.args[0])[call.attrs.axis]
    return positions.ndim == 1 and bool(np.all((positions >= 0) & (positions < size)))


def is_lookup(call: relax.Expr) -> bool:
    """Whether `call` looks each element up in a constant table."""
    if op_name(call) != "take" or call.attrs.mode not in ("fast", "clip"):
        return False
    table, positions = call.args
    return is_constant(table) and len(shape_of(table)) == 1 and not is_constant(positions)


def only_copies(call: relax.Expr) -> bool:
    """Whether `call` computes no new values, so that it can work on a tensor's integers."""
    op, row = op_name(call), row_of(call)
    if op == "image.resize2d":
        return bool(call.attrs.method == "nearest_neighbor")
    if op == "take":
        return is_selection(call)
    return row.follow is not None or row.kind == Kind.COPY


def is_elementwise(call: relax.Expr) -> bool:
    """Whether a kernel can compute `call`, with its types, on the values in its registers."""
    op, row = op_name(call), row_of(call)
    if row.kind not in (Kind.ACTIVATION, Kind.ELEMENTWISE):
        return is_selection(call) or is_lookup(call)
    dtypes = [dtype_of(operand) for operand in operands(call)]
    if any(dtype.startswith(("float8", "float4", "bfloat")) for dtype in (*dtypes, dtype_of(call))):
        return False
    if op in ("quantize", "dequantize"):
        return _is_plain_pair(call)
    if not row.on_integers:
        return set(dtypes) == {"float32"}
    if op == "clip" and any(scalar(bound) is None for bound in call.args[1:]):
        return False
    return op in ("astype", "where") or "bool" not in dtypes


def _is_plain_pair(call: relax.Call) -> bool:
    """Whether it goes between float32 and narrow integers, by constants along one axis."""
    quantizes, whole = op_name(call) == "quantize", integer_type(call)
    real = dtype_of(call.args[0] if quantizes else call)
    is_narrow = whole.endswith(("int8", "int16")) or (whole == "int32" and not quantizes)
    by_axis = grid_of(call) is not None and all(vector.ty.ndim <= 1 for vector in call.args[1:])
    return real == dtype_of(call.args[1]) == "float32" and is_narrow and by_axis
