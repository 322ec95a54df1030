"""The float model, compiled so that the quantizer can watch and round its inner tensors."""

import math
from collections.abc import Mapping
from itertools import chain

import numpy as np
import tvm
from tvm import relax

from d2py.graph.ir import shape_of, with_operands
from d2py.graph.names import layer_names, with_names
from d2py.graph.rewrite import Rewriter
from d2py.quant.plan import Plan

Sample = list[np.ndarray]
Tensors = dict[relax.Var, np.ndarray]
Rounding = tuple[np.ndarray, ...]  # step and offset
NO_ROUNDING = 2.0**-60  # a step that changes no value


class Probe:
    """The float model, compiled to return its inner tensors, as positions x channels.

    Each tensor that the plan rounds has two more inputs: the step and the offset of a grid to
    round it to. So one build serves both to calibrate and to try out any tensor's rounding.
    A layer that might run on seven bits has them too, to imitate the error in its weights.
    """

    def __init__(self, plan: Plan) -> None:
        inputs = [data for layer in plan.int8_layers for data in plan.data(layer)]
        self.watched = list(dict.fromkeys([*plan.rounded, *inputs, *plan.results.values()]))
        self.ranked = [plan.data(choice)[0] for choice in plan.pinned]
        self.tensors = list(dict.fromkeys([*self.watched, *plan.outputs, *self.ranked]))
        self.plan = plan
        self._references: dict[int, tuple[Sample, Tensors]] = {}
        self.idle: dict[relax.Var, Rounding] = {}
        knobs = {}
        for var in [*plan.rounded, *plan.narrowable]:
            shape = [size if a == plan.axis(var) else 1 for a, size in enumerate(shape_of(var))]
            knobs[var] = [
                relax.Var(n, relax.TensorType(shape, "float32")) for n in ("step", "shift")
            ]
            self.idle[var] = np.full(shape, NO_ROUNDING, "float32"), np.zeros(shape, "float32")
        pins = pins_for(plan)
        params = [*plan.mod["main"].params, *chain(*knobs.values()), *pins.values()]
        with Rewriter(plan.mod).function(params) as graph:
            for var in plan.order:
                value = plan.flow.value(var)
                new = graph.emit(pinned(graph.new(value), pins.get(var)), *layer_names(value))
                if var in knobs:
                    step, offset = knobs[var]
                    rounded = relax.op.round((new - offset) / step) * step + offset
                    # The division may overflow on a mask, which has to keep its value.
                    new = graph.emit(relax.op.maximum(rounded, new - step))
                graph.replace(var, new)
            graph.returns([as_rows(graph, graph.new(v), plan.axis(v)) for v in self.tensors])
        self.model = plan.policy.build(unnamed(graph.mod))

    def __call__(
        self, sample: Sample, roundings: Mapping[relax.Var, Rounding] | None = None
    ) -> Tensors:
        """With `roundings`, the rankings pick what they pick without, so that rows compare."""
        knobs = dict(self.idle)
        for var, pair in (roundings or {}).items():
            if var in knobs:
                knobs[var] = tuple(np.resize(setting, knobs[var][0].shape) for setting in pair)
        if roundings:
            pins = self.pins(self.reference(sample))
        else:
            pins = [np.full(shape_of(var), np.nan, "float32") for var in self.ranked]
        results = self.model(*sample, *chain(*knobs.values()), *pins)
        return dict(zip(self.tensors, results, strict=True))

    def reference(self, sample: Sample) -> Tensors:
        """The last layers' results and what is ranked, in float. Each sample is run only once."""
        if id(sample) not in self._references:
            found, wanted = self(sample), [*self.plan.heads, *self.ranked]
            self._references[id(sample)] = sample, {var: found[var].copy() for var in wanted}
        return self._references[id(sample)][1]

    def pins(self, found: Tensors) -> list[np.ndarray]:
        """The arrays for the inputs that `pins_for` adds."""
        return [from_rows(found[var], var, self.plan.axis(var)) for var in self.ranked]


def pins_for(plan: Plan) -> dict[relax.Var, relax.Var]:
    """One more input for each pinned ranking."""
    return {choice: relax.Var("ranked", plan.data(choice)[0].ty) for choice in plan.pinned}


def pinned(line: relax.Expr, pin: relax.Var | None) -> relax.Expr:
    """A ranking that ranks `pin` in place of its operand, unless `pin` is NaN."""
    if pin is None:
        return line
    return with_operands(line, relax.op.where(relax.op.equal(pin, pin), pin, line.args[0]))


def as_rows(graph: Rewriter, x: relax.Expr, axis: int) -> relax.Expr:
    """`x` as positions x channels, which is how the kernels hold it anyway."""
    moved = relax.op.permute_dims(x, [*(a for a in range(x.ty.ndim) if a != axis), axis])
    channels = shape_of(x)[axis]
    return graph.emit(relax.op.reshape(moved, [math.prod(shape_of(x)) // channels, channels]))


def from_rows(rows: np.ndarray, var: relax.Var, axis: int) -> np.ndarray:
    """Undoes `as_rows`."""
    shape = list(shape_of(var))
    shape.append(shape.pop(axis))
    return np.moveaxis(rows.reshape(shape), -1, axis)


def unnamed(mod: tvm.IRModule) -> tvm.IRModule:
    """`mod` without the source's names for inputs and outputs, which no longer fit it."""
    return with_names(mod, [f"input{index}" for index in range(len(mod["main"].params))], [])
