"""One network at several input shapes, with one set of scales and weights.

Only the first shape is calibrated. Each of its layers and 8-bit tensors has a twin in the others,
which takes over what was decided for it. Taught in :doc:`/doc/deploy/variants`.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from itertools import zip_longest
from typing import TypeVar

import numpy as np
from tvm import relax

from d2py.errors import InputError
from d2py.graph.ir import array_of, dtype_of, ints, is_constant, shape_of
from d2py.graph.operators import only_copies
from d2py.graph.patterns import bias_after
from d2py.quant.plan import Plan

T = TypeVar("T")
NO_TWIN = "not every input shape has this tensor, with these channels"


class Twins:
    """Pairs the variables of the first shape's plan with those of another's."""

    def __init__(self, first: Plan, other: Plan, index: int) -> None:
        self.other = other
        ours, theirs = _places(first), _places(other)
        self.pairs = {var: theirs[place] for place, var in ours.items() if place in theirs}
        self.pairs |= dict(zip(first.layers, other.layers))
        self.single = [var for var in first.rounded if var not in self.pairs]
        for layer, twin in zip_longest(first.layers, other.layers):
            if cause := self._difference(first, layer, twin):
                raise InputError(
                    f"Modules 0 and {index} are not one network at two input shapes: {cause}. "
                    "Load both from the same file, or quantize each on its own."
                )

    def of(self, values: Mapping[relax.Var, T]) -> dict[relax.Var, T]:
        """The same values, each under its variable's twin."""
        return {self.pairs[var]: value for var, value in values.items() if var in self.pairs}

    def plan(self, first: Plan) -> Plan:
        """The other shape's plan, with what has been decided for the first since."""
        other, paired = self.other, set(self.pairs.values())
        keep = self.of(first.keep) | {var: NO_TWIN for var in other.rounded if var not in paired}
        return Plan(other.mod, other.options, keep, [self.pairs[v] for v in first.seven_bit])

    def _difference(
        self, first: Plan, layer: relax.Var | None, twin: relax.Var | None
    ) -> str | None:
        other = self.other
        if layer is None or twin is None:
            return f"they have {len(first.layers)} and {len(other.layers)} layers"
        names = f"{first.name(layer)!r} and {other.name(twin)!r}"
        ours, theirs = _parameters(first, layer), _parameters(other, twin)
        if len(ours) != len(theirs) or not all(map(np.array_equal, ours, theirs)):
            return f"the layers {names} differ in their weights or settings"
        reads = [self.pairs.get(root) for root in _rounded_inputs(first, layer)]
        if set(reads) != _rounded_inputs(other, twin):
            return f"the inputs of the layers {names} are computed differently"
        return None


def _places(plan: Plan) -> dict[Hashable, relax.Var]:
    """Each rounded tensor, by what no input shape changes.

    Names will not do, nor positions: a reshape that changes nothing at one shape is not there.
    """
    numbers = {var: n for n, var in enumerate([*plan.mod["main"].params, *plan.layers])}
    latest: dict[relax.Var, int] = {}  # the last input or layer that a tensor comes from
    for var in plan.order:
        latest[var] = numbers.get(var, max((latest[x] for x in plan.data(var)), default=-1))
    places: dict[Hashable, relax.Var] = {}
    counts: Counter[Hashable] = Counter()
    for var in plan.rounded:
        source = var
        while only_copies(plan.flow.value(source)):
            source = plan.data(source)[0]
        # A transformer's tensor may have a scale for each token, which no other shape can use.
        scales = shape_of(var)[plan.axis(var)] if plan.equalizes(var) else 1
        place = latest[var], plan.op(source), dtype_of(var), scales
        places[place, counts[place]] = var
        counts[place] += 1
    return places


def _parameters(plan: Plan, layer: relax.Var) -> list:
    """What defines a layer, but for its padding, which may follow the input's size."""
    call = plan.flow.value(layer)
    found: list = [plan.op(layer), plan.layers[layer]]
    if plan.op(layer) != "matmul":
        found += [ints(call.attrs.strides), ints(call.attrs.dilation), int(call.attrs.groups)]
    if is_constant(call.args[1]):
        found += [array_of(call.args[1]), bias_after(plan.flow, layer)[1]]
    return found


def _rounded_inputs(plan: Plan, layer: relax.Var) -> set[relax.Var]:
    data = plan.data(layer) if layer in plan.int8_layers else []
    return {root for var in data for root in plan.roots(var)}
