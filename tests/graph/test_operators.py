"""Every row of the table has what its kind needs, and all who read it compute the same."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from tvm.relax import op

import d2py
from d2py import export
from d2py.cpu.kernels.elementwise import FORMULAS
from d2py.cpu.kernels.rows import REDUCTIONS
from d2py.graph.ir import bindings, const, op_name
from d2py.graph.operators import OPERATORS, RESHAPES, Kind, named_for
from d2py.lower.decompose import RULES
from tests.cpu.support import assert_close, generators, module, normal, run, targets

ELEMENTWISE = named_for(Kind.ACTIVATION, Kind.ELEMENTWISE)
BINARY = (
    *("add", "subtract", "multiply", "divide", "power", "maximum", "minimum"),
    *("equal", "less", "less_equal", "greater", "greater_equal"),
)
# How to call those that take more than one float tensor, given x and a positive y.
CALLS = {
    **{name: lambda x, y, name=name: getattr(op, name)(y, x) for name in BINARY},
    **{name: lambda x, y, name=name: getattr(op, name)(y) for name in ("log", "sqrt", "rsqrt")},
    "left_shift": lambda x, y: op.left_shift(op.astype(y, "int32"), const(np.int32(3))),
    "right_shift": lambda x, y: op.right_shift(op.astype(y, "int32"), const(np.int32(1))),
    "astype": lambda x, y: op.astype(x, "int32"),
    "clip": lambda x, y: op.clip(x, -1.0, 2.0),
    "where": lambda x, y: op.where(op.less(x, y), x, y),
    "nn.leakyrelu": lambda x, y: op.nn.leakyrelu(x, 0.2),
    "nn.prelu": lambda x, y: op.nn.prelu(x, const(np.float32([0.1, 2, -1])), 0),
    "nn.softplus": lambda x, y: op.nn.softplus(x, 2.0, 10.0),
    "quantize": lambda x, y: op.quantize(x, const(np.float32(0.1)), const(np.int8(3))),
}


def call_of(name):
    family = op.nn if name.startswith("nn.") else op
    return CALLS.get(name, lambda x, y: getattr(family, name.removeprefix("nn."))(x))


def missing(name, row):
    """What a row lacks."""
    if row.kind in (Kind.ACTIVATION, Kind.ELEMENTWISE):
        if name not in FORMULAS and name not in RULES:
            yield "a formula"
        if row.numpy is None and name != "dequantize":
            yield "a meaning"
    if row.kind == Kind.REDUCTION and name not in REDUCTIONS:
        yield "a fold"
    if row.kind == Kind.VIEW and row.numpy is None:
        yield "a meaning"
    optimized_away = name in ("full", "zeros", "ones", *set(RESHAPES) - {"reshape"})
    if name not in export.OPERATORS and not optimized_away and name not in ("sort", "argsort"):
        yield "a way to export it"


def test_every_row_has_what_its_kind_needs():
    assert not [(name, need) for name, row in OPERATORS.items() for need in missing(name, row)]
    assert set(FORMULAS) <= set(ELEMENTWISE)


def test_an_incomplete_row_is_found():
    row = type(OPERATORS["tanh"])(Kind.ACTIVATION)
    assert list(missing("nn.new", row)) == ["a formula", "a meaning", "a way to export it"]


@pytest.mark.parametrize("name", [name for name in ELEMENTWISE if name != "dequantize"])
@settings(max_examples=2)
@given(targets, generators)
def test_numpy_the_kernel_and_pytorch_agree(name, target, rng):
    x = 4 * normal(rng, 3, 37)
    y = np.abs(normal(rng, 3, 37)) + np.float32(0.5)
    call = call_of(name)
    assert name in [op_name(line) for _, line in bindings(module(call, x, y)["main"])]
    wanted = d2py.to_torch(module(call, x, y))(torch.tensor(x), torch.tensor(y)).detach().numpy()
    folded = d2py.optimize(module(lambda: call(const(x), const(y))))
    assert not [line for _, line in bindings(folded["main"]) if op_name(line)]
    for got in (run(call, x, y, target=target), d2py.build(folded)()[0]):
        assert got.dtype == wanted.dtype
        assert_close(got.astype("float64"), wanted.astype("float64"))


@pytest.mark.parametrize("name", [name for name, row in OPERATORS.items() if row.gate])
def test_a_gate_levels_off_so_that_a_table_can_hold_it(name):
    ends = OPERATORS[name].gate(np.array([-10.0, 10.0]))
    np.testing.assert_allclose(ends, ends.round(), atol=1e-4)
