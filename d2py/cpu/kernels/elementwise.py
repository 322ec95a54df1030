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
from d2py.cpu.kernels.packing import x86_bytes
from d2py.graph.ir import dtype_of, op_name
from d2py.graph.pairs import BYTES, grid_of


class Site(NamedTuple):
    """Where an operator is being computed."""

    k: Kernel
    call: relax.Call
    rough: bool  # the result ends as 8 bits or as bf16, which hide a fraction of a step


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


def _gelu_tanh(at: Site, x: Expr) -> Expr:
    gain = 2 * math.sqrt(2 / math.pi)
    inner = x * vm.polynomial(x * x, [gain, gain * 0.044715])
    return vm.over_one_plus_exp(at.k, x, inner, at.rough)


def _softplus(at: Site, x: Expr) -> Expr:
    """log(1 + exp(y)) = max(y, 0) + log(1 + exp(-|y|)), which cannot overflow."""
    beta, k = at.call.attrs.beta, at.k
    y = k.let(x * like(x, beta))
    smooth = vm.log1p(k, k.let(vm.exp(k, tirx.abs(y) * like(x, -1)))) + tirx.Max(like(x, 0), y)
    return tirx.Select(y > like(x, at.call.attrs.threshold), x, smooth * like(x, 1 / beta))


def pair_operands(call: relax.Call, rough: bool) -> tuple[np.ndarray, ...]:
    """The two constants that the formula of a `quantize` or a `dequantize` takes. A
    `quantize` that only rounds takes none."""
    grid = grid_of(call)
    assert grid is not None
    scale, zero = grid.shaped(call.ty.ndim)
    if op_name(call) == "dequantize":
        return scale, (-zero.astype("float32") * scale if rough else zero.astype("int32"))
    if np.all(scale == 1) and not zero.any():
        return ()
    return 1 / scale if rough else scale, zero.astype("float32")


def _quantize(at: Site, x: Expr, *grid: Expr) -> Expr:
    k, dtype, limits = at.k, dtype_of(at.call), np.iinfo(dtype_of(at.call))
    only_rounds = at.rough or not grid
    if at.rough and grid:  # one multiply-add, which may round a tie the other way
        x = k.let(x * grid[0] + grid[1])
    if only_rounds and k.isa.architecture == "x86_64" and dtype in BYTES:
        return x86_bytes(k, x, dtype)
    rounder = like(x, vm.ROUNDER)
    rounded = x + rounder if only_rounds else k.let(x / grid[0] + rounder) + grid[1]
    clamped = vm.clamp(k.let(rounded), vm.ROUNDER + limits.min, vm.ROUNDER + limits.max)
    return cast(bits_as(k.let(clamped), "int32"), dtype)


def _dequantize(at: Site, q: Expr, scale: Expr, zero: Expr) -> Expr:
    q = cast(q, "int32")
    return cast(q, "float32") * scale + zero if at.rough else cast(q - zero, "float32") * scale


#: The formula of each elementwise row of `d2py.graph.operators.OPERATORS`.
FORMULAS: dict[str, Callable[..., Expr]] = {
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
    "nn.gelu": lambda at, x: vm.gelu(at.k, x, at.rough),
    "nn.softplus": _softplus,
    "nn.gelu_tanh": _gelu_tanh,
    "nn.leakyrelu": lambda at, x: _leaky(x, like(x, at.call.attrs.alpha)),
    "quantize": _quantize,
}
#: About how many instructions the long ones take. `power` calls the C library for each lane.
INSTRUCTIONS = {
    **dict.fromkeys(("exp", "sigmoid", "nn.silu", "nn.gelu", "nn.gelu_tanh"), 20),
    **dict.fromkeys(("log", "tanh", "erf", "nn.softplus"), 35),
    "power": 200,
}
