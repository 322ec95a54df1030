"""What each elementwise Relax operator does to vectors. Any of these fuses into any kernel."""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from tvm import relax, tirx
from tvm.tirx import Expr

from d2py.cpu.kernels import vector_math as vm
from d2py.cpu.kernels.builder import Kernel, bits_as, cast, element_of, like
from d2py.graph.ir import array_of, dtype_of, is_constant, op_name, operands, shape_of


class Site(NamedTuple):
    """Where an operator is being computed."""

    k: Kernel
    call: relax.Call
    rough: bool  # the result ends as 8 bits, which hide an error of a fraction of a step


def _plain(function: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda _, *values: function(*values)


def _clip(at: Site, x: Expr) -> Expr:
    low, high = (bound.value for bound in at.call.args[1:])
    if "int" in element_of(x):
        limits = np.iinfo(element_of(x))
        low, high = int(max(low, limits.min)), int(min(high, limits.max))
    return vm.clamp(x, low, high)


def _leaky(x: Expr, slope: Expr) -> Expr:
    return tirx.Select(x < like(x, 0), x * slope, x)


def _gelu(at: Site, x: Expr) -> Expr:
    half = x * like(x, 0.5)
    return half * vm.erf(at.k, at.k.let(x * like(x, math.sqrt(0.5)))) + half


def _gelu_tanh(at: Site, x: Expr) -> Expr:
    gain = 2 * math.sqrt(2 / math.pi)
    inner = x * vm.polynomial(x * x, [gain, gain * 0.044715])
    return vm.over_one_plus_exp(at.k, x, inner, at.rough)


def grid_constants(
    call: relax.Call, scale: np.ndarray, zero: np.ndarray, rough: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The two constants of a `quantize` or a `dequantize`, as the functions below want them."""
    if op_name(call) == "dequantize":
        return scale, (-zero.astype("float32") * scale if rough else zero.astype("int32"))
    zero = zero.astype("float32")
    return (1 / scale, zero + np.float32(vm.ROUNDER)) if rough else (scale, zero)


def _quantize(at: Site, x: Expr, scale: Expr, zero: Expr) -> Expr:
    # The rough form is one multiply-add, which may round a tie the other way.
    rounded = x * scale + zero if at.rough else at.k.let(x / scale + like(x, vm.ROUNDER)) + zero
    limits = np.iinfo(dtype_of(at.call))
    clamped = vm.clamp(at.k.let(rounded), vm.ROUNDER + limits.min, vm.ROUNDER + limits.max)
    return cast(bits_as(at.k.let(clamped), "int32"), dtype_of(at.call))


def _dequantize(at: Site, q: Expr, scale: Expr, zero: Expr) -> Expr:
    q = cast(q, "int32")
    return cast(q, "float32") * scale + zero if at.rough else cast(q - zero, "float32") * scale


#: For any element type.
ARITHMETIC: dict[str, Callable[..., Expr]] = {
    "add": _plain(operator.add),
    "subtract": _plain(operator.sub),
    "multiply": _plain(operator.mul),
    "negative": lambda _, x: like(x, -0.0 if "float" in element_of(x) else 0) - x,
    "square": lambda _, x: x * x,
    "abs": _plain(tirx.abs),
    "maximum": _plain(vm.maximum),
    "minimum": _plain(vm.minimum),
    "clip": _clip,
    "nn.relu": lambda _, x: tirx.Max(like(x, 0), x),
    "left_shift": _plain(operator.lshift),
    "right_shift": _plain(operator.rshift),
    "equal": _plain(tirx.EQ),
    "less": _plain(tirx.LT),
    "less_equal": _plain(tirx.LE),
    "greater": _plain(tirx.GT),
    "greater_equal": _plain(tirx.GE),
    "where": _plain(tirx.Select),
    "astype": lambda at, x: cast(x, dtype_of(at.call)),
    "dequantize": _dequantize,
}
#: For float32.
FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "divide": _plain(tirx.Div),
    "sqrt": _plain(tirx.sqrt),
    "rsqrt": lambda _, x: like(x, 1) / tirx.sqrt(x),
    "round": _plain(tirx.nearbyint),  # ties to even
    "floor": _plain(tirx.floor),
    "ceil": _plain(tirx.ceil),
    "log": lambda at, x: vm.log(at.k, x),
    "power": _plain(tirx.power),
    "exp": lambda at, x: vm.exp(at.k, x),
    "tanh": lambda at, x: vm.tanh(at.k, x),
    "erf": lambda at, x: vm.erf(at.k, x),
    "sigmoid": lambda at, x: vm.over_one_plus_exp(at.k, like(x, 1), x, at.rough),
    "nn.silu": lambda at, x: vm.over_one_plus_exp(at.k, x, x, at.rough),
    "nn.gelu": _gelu,
    "nn.gelu_tanh": _gelu_tanh,
    "nn.leakyrelu": lambda at, x: _leaky(x, like(x, at.call.attrs.alpha)),
    "quantize": _quantize,
}
OPERATORS = ARITHMETIC | FUNCTIONS
#: About how many instructions the long ones take. `power` calls the C library for each lane.
INSTRUCTIONS = {
    **dict.fromkeys(("exp", "sigmoid", "nn.silu", "nn.gelu_tanh"), 20),
    **dict.fromkeys(("log", "tanh", "erf", "nn.gelu"), 35),
    "power": 200,
}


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


def is_elementwise(call: relax.Expr) -> bool:
    """Whether a formula can hold this call, with its types."""
    op = op_name(call)
    if op not in OPERATORS:
        return is_selection(call) or is_lookup(call)
    dtypes = [dtype_of(operand) for operand in operands(call)]
    if any(dtype.startswith(("float8", "float4", "bfloat")) for dtype in (*dtypes, dtype_of(call))):
        return False
    if op in ("quantize", "dequantize"):
        real, whole = (dtypes[0], dtype_of(call))[:: 1 if op == "quantize" else -1]
        narrow = whole.endswith(("int8", "int16")) or (op, whole) == ("dequantize", "int32")
        per_axis = all(
            is_constant(vector) and len(shape_of(vector)) <= 1 for vector in call.args[1:]
        )
        return real == dtypes[1] == "float32" and narrow and per_axis
    if op in FUNCTIONS:
        return set(dtypes) == {"float32"}
    if op == "clip" and not all(hasattr(bound, "value") for bound in call.args[1:]):
        return False
    return op in ("astype", "where") or "bool" not in dtypes
