"""Reading a Relax function as plain Python values: operators, shapes, constants and users."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np
import tvm
from tvm import relax

HALVES = ("bfloat16", "float16")
MAX_ELEMENTS = 2**30  # in one tensor: tables of offsets are 32-bit, and padding adds to them


def op_name(expr: relax.Expr) -> str:
    """The operator that `expr` calls, such as "nn.conv2d", or "" if it calls none."""
    if isinstance(expr, relax.Call) and isinstance(expr.op, tvm.ir.Op):
        return str(expr.op.name).removeprefix("relax.")
    return ""


def shape_of(expr: relax.Expr) -> tuple[int, ...]:
    """The static shape of a tensor."""
    return tuple(int(size) for size in expr.ty.shape.values)


def dtype_of(expr: relax.Expr) -> str:
    """The element type of a tensor, such as "float32"."""
    return str(expr.ty.dtype.dtype)


def is_constant(expr: relax.Expr) -> bool:
    """Whether `expr` is a constant tensor."""
    return isinstance(expr, tvm.ir.GenericConst) and isinstance(expr.value, tvm.runtime.Tensor)


def array_of(constant: relax.Expr) -> np.ndarray:
    """A constant's data, as a read-only view."""
    is_numpys = dtype_of(constant) != "bfloat16"  # NumPy takes only its own types without a copy
    array = np.from_dlpack(constant.value) if is_numpys else constant.value.numpy()
    array.flags.writeable = False
    return array


def const(value: np.typing.ArrayLike, dtype: str | None = None) -> relax.Expr:
    """A constant tensor. Unlike `relax.const`, it never narrows a 64-bit type unasked."""
    return relax.const(tvm.runtime.tensor(np.asarray(value, dtype, order="C")))


def ints(values: Any) -> tuple[int, ...]:
    """An attribute's or an argument's whole numbers, however TVM boxes them."""
    items = values.fields if isinstance(values, relax.Tuple) else values
    return tuple(int(item) for item in items)


def scalar(expr: relax.Expr) -> float | None:
    """The number in a constant of one element, or in a bound of `clip`."""
    if is_constant(expr):
        array = array_of(expr)
        return float(array.item()) if array.size == 1 else None
    value = getattr(expr, "value", None)
    return float(value) if isinstance(value, int | float) else None


def with_operands(call: relax.Call, *args: relax.Expr) -> relax.Call:
    """The same call, under the same name, on other arguments."""
    return relax.Call(call.op, args, call.attrs, call.ty_args, call.span)


def along(axis: int, rank: int) -> list[int]:
    """The shape that turns a vector so that it broadcasts along `axis`."""
    return [-1 if position == axis % rank else 1 for position in range(rank)]


def bindings(func: relax.Function) -> Iterator[tuple[relax.Var, relax.Expr]]:
    """Each `variable = value` line of a function, in order."""
    for block in func.body.blocks:
        for binding in block.bindings:
            yield binding.var, binding.value


def operands(expr: relax.Expr) -> list[relax.Expr]:
    """The variables and constant tensors that `expr` reads, with tuples flattened."""
    if isinstance(expr, relax.Call):
        return [leaf for arg in expr.args for leaf in operands(arg)]
    if isinstance(expr, relax.Tuple):
        return [leaf for field in expr.fields for leaf in operands(field)]
    if isinstance(expr, relax.TupleGetItem):
        return operands(expr.tuple_value)
    return [expr] if isinstance(expr, relax.Var) or is_constant(expr) else []


class Graph(Protocol):
    """Anything that can look behind a variable: a `Dataflow` or a `Rewriter`."""

    def value(self, expr: relax.Expr) -> relax.Expr: ...

    def has_one_user(self, var: relax.Expr) -> bool: ...


class Dataflow:
    """An index of one function: what defines each variable, who reads it, and what is returned."""

    def __init__(self, func: relax.Function) -> None:
        self.values: dict[relax.Var, relax.Expr] = dict(bindings(func))
        self.users: dict[relax.Var, list[relax.Var]] = defaultdict(list)
        for var, value in self.values.items():
            for operand in dict.fromkeys(operands(value)):
                self.users[operand].append(var)
        self.outputs: list[relax.Expr] = self._leaves(func.body.body)

    def value(self, expr: relax.Expr) -> relax.Expr:
        """The expression bound to `expr`; a parameter or a constant stands for itself."""
        return self.values.get(expr, expr)

    def data(self, var: relax.Var) -> list[relax.Var]:
        """The operands of a line that are not constant."""
        value = self.values.get(var)
        return [] if value is None else [x for x in operands(value) if not is_constant(x)]

    def has_one_user(self, var: relax.Expr) -> bool:
        """Whether only one line reads this variable, and the function does not return it."""
        return len(self.users[var]) == 1 and not any(map(var.same_as, self.outputs))

    def _leaves(self, expr: relax.Expr) -> list[relax.Expr]:
        value = self.value(expr)
        if isinstance(value, relax.Tuple):
            return [leaf for field in value.fields for leaf in self._leaves(field)]
        if not value.same_as(expr) and (isinstance(value, relax.Var) or is_constant(value)):
            return self._leaves(value)
        return [expr]


def reachable(
    starts: Iterable[relax.Var], step: Callable[[relax.Var], list[relax.Var]]
) -> set[relax.Var]:
    """All that one or more steps lead to from `starts`. A step goes to operands, or to users."""
    found: set[relax.Var] = set()
    todo = list(starts)
    while todo:
        new = set(step(todo.pop())) - found
        found |= new
        todo += new
    return found


def multiply_adds(call: relax.Expr) -> int:
    """The multiply-adds of a convolution or a matmul, and 0 for anything else."""
    op = op_name(call)
    if op == "matmul":
        return math.prod(shape_of(call)) * shape_of(call.args[0])[-1]
    if op.startswith("nn.conv"):
        positions = call.args[0] if op.endswith("transpose") else call
        return math.prod(shape_of(positions)) * math.prod(shape_of(call.args[1])[1:])
    return 0
