"""The float model, compiled so that the quantizer can watch and round its inner tensors."""

import math
from collections.abc import Mapping
from itertools import chain

import numpy as np
import tvm
from tvm import relax

from d2py.graph.ir import shape_of
from d2py.graph.names import layer_names, with_names
from d2py.graph.rewrite import Rewriter
from d2py.quant.plan import Plan

Sample = list[np.ndarray]
Rounding = tuple[np.ndarray, np.ndarray]  # step and offset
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
        self.tensors = list(dict.fromkeys([*self.watched, *plan.outputs]))
        self.idle: dict[relax.Var, Rounding] = {}
        knobs = {}
        for var in [*plan.rounded, *plan.narrowable]:
            shape = [size if a == plan.axis(var) else 1 for a, size in enumerate(shape_of(var))]
            knobs[var] = [
                relax.Var(n, relax.TensorType(shape, "float32")) for n in ("step", "shift")
            ]
            self.idle[var] = np.full(shape, NO_ROUNDING, "float32"), np.zeros(shape, "float32")
        params = [*plan.mod["main"].params, *chain(*knobs.values())]
        with Rewriter(plan.mod).function(params) as graph:
            for var in plan.order:
                value = plan.flow.value(var)
                new = graph.emit(graph.new(value), *layer_names(value))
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
    ) -> dict[relax.Var, np.ndarray]:
        knobs = [
            np.resize(setting, idle.shape)
            for var, pair in self.idle.items()
            for setting, idle in zip((roundings or {}).get(var, pair), pair)
        ]
        return dict(zip(self.tensors, self.model(*sample, *knobs), strict=True))


def as_rows(graph: Rewriter, x: relax.Expr, axis: int) -> relax.Expr:
    """`x` as positions x channels, which is how the kernels hold it anyway."""
    moved = relax.op.permute_dims(x, [*(a for a in range(x.ty.ndim) if a != axis), axis])
    channels = shape_of(x)[axis]
    return graph.emit(relax.op.reshape(moved, [math.prod(shape_of(x)) // channels, channels]))


def unnamed(mod: tvm.IRModule) -> tvm.IRModule:
    """`mod` without the source's names for inputs and outputs, which no longer fit it."""
    return with_names(mod, [f"input{index}" for index in range(len(mod["main"].params))], [])
