"""Attention on integers: the dense layers before it store queries, keys and values in 8 bits.

Taught in :doc:`/doc/kernels/transformer`.
"""

from collections.abc import Collection
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from tvm import relax

from d2py.graph.attention import attention_at
from d2py.graph.ir import Dataflow, op_name, scalar, shape_of
from d2py.graph.operators import Kind, row_of
from d2py.graph.pairs import Grid
from d2py.graph.sampling import split_sizes


class Projection(NamedTuple):
    """A dense layer's result, and for each element of an operand, which of its channels that is."""

    result: relax.Var
    channels: np.ndarray


class IntegerAttention(NamedTuple):
    """The products that run on integers, and where their operands come from."""

    products: list[relax.Var]
    queries: Projection
    keys: Projection
    values: Projection

    @property
    def results(self) -> set[relax.Var]:
        return {self.queries.result, self.keys.result, self.values.result}


def integer_attentions(flow: Dataflow, results: Collection[relax.Var]) -> list[IntegerAttention]:
    """Each attention that takes all three operands straight from these dense layers' results."""
    chosen = []
    for var, call in flow.values.items():
        found = attention_at(call, flow)
        if found is None or found.is_transposed or not found.ignores_shifts:
            continue
        q, k, v = (_projection(x, flow, results) for x in found.operands)
        if q and k and v and not any(np.ptp(x, -2).any() for x in (q[1], k[1].mT, v[1])):
            first = next(iter(found.lines))
            # A query that sees no key must not get the values' offset, so that product is in float.
            chosen.append(IntegerAttention([first] if found.is_guarded else [first, var], q, k, v))
    return chosen


def _projection(x: relax.Expr, flow: Dataflow, results: Collection[relax.Var]) -> Projection | None:
    """Follows `x` back through moves and single factors, and takes the channels' numbers along."""
    if x in results:
        return Projection(x, np.broadcast_to(np.arange(shape_of(x)[-1]), shape_of(x)))
    line = flow.value(x)
    call = flow.value(line.tuple_value) if isinstance(line, relax.TupleGetItem) else line
    op, row = op_name(call), row_of(call)
    is_factor = op in ("multiply", "divide") and scalar(call.args[1]) is not None
    if not (is_factor or op == "split" or row.kind == Kind.VIEW):
        return None
    found = _projection(call.args[0], flow, results)
    if found is None or is_factor:
        return found
    if op == "split":
        parts = np.split(found.channels, list(accumulate(split_sizes(call))), call.attrs.axis)
        return found._replace(channels=parts[line.index])
    assert row.numpy is not None
    return found._replace(channels=row.numpy(call, found.channels))


def balance(attention: IntegerAttention, grids: dict[relax.Var, Grid]) -> None:
    """Widens the queries' and keys' grids until a head's bytes can be multiplied as they are.

    That takes queries around 0, and the same product of the two scales in each of a head's
    channels. The keys keep their offsets, which shift all of a query's scores alike.
    """
    q, k = attention.queries, attention.keys
    for result in (q.result, k.result):  # copies with a number for each channel, to be changed
        grid, count = grids[result], shape_of(result)[-1]
        scale, offset = np.resize(grid.scale, count), np.resize(grid.offset, count)
        grids[result] = replace(grid, scale=scale, offset=offset)
    of_q, of_k = np.broadcast_arrays(q.channels[..., 0, :], k.channels[..., 0])
    queries, keys = grids[q.result], grids[k.result]
    uncentred = queries.scale[of_q] + np.abs(queries.offset[of_q]) / 127
    products = uncentred.astype("float64") * keys.scale[of_k]
    widening = np.sqrt(products.max(-1, keepdims=True) / products)
    queries.scale[of_q], queries.offset[of_q] = uncentred * widening, 0
    keys.scale[of_k] *= widening
