"""Step four: writing the plan into the module, as quantize/dequantize pairs."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import tvm
from tvm import relax

from d2py.graph import pairs
from d2py.graph.ir import along, array_of, const, ints, is_constant, op_name, with_operands
from d2py.graph.names import layer_names
from d2py.graph.pairs import Grid
from d2py.graph.patterns import bias_after, channel_axis
from d2py.graph.rewrite import Rewriter
from d2py.quant.calibration import Calibration
from d2py.quant.plan import Plan
from d2py.quant.probe import as_rows, pinned, pins_for, unnamed
from d2py.quant.weights import Weights

Versions = dict[relax.Var, relax.Expr]


class IntegerLayer(NamedTuple):
    """A layer's rounded weights, their grid, and what its bias gains."""

    integers: np.ndarray
    grid: Grid
    correction: np.ndarray


def round_layers(
    plan: Plan, grids: dict[relax.Var, Grid], calibration: Calibration | None
) -> dict[relax.Var, IntegerLayer]:
    """Rounds the weights of each int8 layer that has some."""
    corrects = calibration and plan.options.correct_bias and plan.options.calibrated
    statistics = calibration.statistics if calibration and corrects else {}
    layers = {}
    for var in plan.int8_layers:
        call = plan.flow.value(var)
        if is_constant(call.args[1]):
            data = call.args[0]
            weights = Weights(call, grids[data], plan.options, var in plan.seven_bit)
            scales, zero = weights.scale.ravel().astype("float32"), np.zeros(1, "int8")
            seen = statistics.get(data) if plan.axis(data) == channel_axis(call) else None
            correction = weights.bias_correction(seen).astype("float32")
            grid = Grid(scales, zero, axis=weights.axis)
            layers[var] = IntegerLayer(weights.integers, grid, correction)
    return layers


def realize(
    plan: Plan,
    grids: dict[relax.Var, Grid],
    calibration: Calibration | None = None,
    expose: list[relax.Var] | None = None,
) -> tvm.IRModule:
    """The quantized module. `calibration` serves to correct the biases.

    With `expose`, the module returns those tensors as they are stored, as positions x channels,
    and has one more input for each of the plan's pinned rankings.
    Taught in :doc:`/doc/quantization/writing-the-pass`.
    """
    return write(plan, grids, round_layers(plan, grids, calibration), expose)


def write(
    plan: Plan,
    grids: dict[relax.Var, Grid],
    layers: dict[relax.Var, IntegerLayer],
    expose: list[relax.Var] | None = None,
) -> tvm.IRModule:
    """The rest of `realize`, for weights that are rounded already."""
    pins = {} if expose is None else pins_for(plan)
    with Rewriter(plan.mod).function([*plan.mod["main"].params, *pins.values()]) as graph:
        writer = _Writer(graph, plan, grids, layers, pins)
        for var in plan.order:
            writer.write(var)
        if expose is None:
            graph.returns([writer.exact.get(output, output) for output in plan.flow.outputs])
        else:
            stored = writer.exact | writer.integers
            graph.returns([as_rows(graph, stored[var], plan.axis(var)) for var in expose])
    return graph.mod if expose is None else unnamed(graph.mod)


class _Writer:
    """Writes each line in float and, as planned, in 8 bits too. Unread lines get dropped."""

    def __init__(
        self,
        graph: Rewriter,
        plan: Plan,
        grids: dict[relax.Var, Grid],
        layers: dict[relax.Var, IntegerLayer],
        pins: dict[relax.Var, relax.Var],
    ) -> None:
        self.graph, self.plan, self.grids, self.layers, self.pins = graph, plan, grids, layers, pins
        self.int8_layers = set(plan.int8_layers)
        self.exact: Versions = {}  # before its own rounding
        self.integers: Versions = {}
        self.dequantized: Versions = {}
        self.unshifted: Versions = {}  # and each channel's share of the scale put back
        self.restored: Versions = {}  # and the offset too
        self.biases: dict[relax.Var, np.ndarray] = {}

    def write(self, var: relax.Var) -> None:
        plan, value = self.plan, self.plan.flow.value(var)
        if var in self.layers:
            self.exact[var] = self.layer(var, value)
        elif var in self.biases:
            biased = with_operands(value, self.exact[value.args[0]], const(self.biases[var]))
            self.exact[var] = self.graph.emit(biased)
        elif var in plan.moved or any(self.is_part(user) for user in plan.flow.users[var]):
            # The exact copy spares a float layer its input's rounding through a concat or a split.
            self.exact[var] = self.line(var)
            self.dequantized[var] = self.line(var, self.dequantized)
        elif (offset := self.pooled_offset(value)) is not None:
            # Added after the mean, the offset leaves the kernel its 8-bit input.
            pooled = self.line(var, self.unshifted) + const(offset)
            self.exact[var] = self.graph.emit(pooled, *layer_names(value))
        else:
            is_float_layer = var in plan.layers and var not in self.int8_layers
            self.exact[var] = self.line(var, None if is_float_layer else self.restored)
        if var in self.grids:
            self.store(var)

    def pooled_offset(self, call: relax.Expr) -> np.ndarray | None:
        """The offset of the tensor that `call` pools, if it is a mean over space and has one."""
        if op_name(call) != "mean" or (x := call.args[0]) not in self.grids:
            return None
        axes = [axis % x.ty.ndim for axis in ints(call.attrs.axis or [0])]
        if self.plan.axis(x) == 1 and min(axes) > 1 and self.grids[x].offset.any():
            return self.grids[x].offset.reshape(1, -1, *[1] * (call.ty.ndim - 2))
        return None

    def is_part(self, var: relax.Var) -> bool:
        return var in self.plan.moved and isinstance(self.plan.flow.value(var), relax.TupleGetItem)

    def line(self, var: relax.Var, versions: Versions | None = None) -> relax.Expr:
        """A copy of a line, which reads these versions of its operands, or else the exact ones."""
        for x in self.plan.data(var):
            self.graph.replace(x, (versions or {}).get(x, self.exact[x]))
        value = self.plan.flow.value(var)
        line = pinned(self.graph.new(value), self.pins.get(var))
        return self.graph.emit(line, *layer_names(value))

    def store(self, var: relax.Var) -> None:
        """Quantizes a tensor, and dequantizes it for the readers that are no int8 layers."""
        grid = self.grids[var]
        scale, offset, shape = grid.scale, grid.offset, along(grid.axis, var.ty.ndim)
        x, shares = self.dequantized.get(var, self.exact[var]), None
        if offset.any() and var not in self.plan.moved:
            x = x + const(-offset.reshape(shape))
        if np.ptp(scale) and not (self.plan.policy.channel_scales and grid.axis == 1):
            # Where a tensor may have only one scale, a multiplication equalizes its channels.
            scale, shares = scale.max(keepdims=True), scale.reshape(shape) / scale.max()
            x = x * const(1 / shares)
        grid = replace(grid, scale=scale).compact()
        self.integers[var] = self.graph.emit(pairs.quantize(x, grid, grid.zero_point.dtype.name))
        x = self.dequantized[var] = self.graph.emit(pairs.dequantize(self.integers[var], grid))
        x = self.unshifted[var] = self.graph.emit(x if shares is None else x * const(shares))
        if offset.any():
            x = self.graph.emit(x + const(offset.reshape(shape)))
        self.restored[var] = x

    def layer(self, var: relax.Var, call: relax.Call) -> relax.Expr:
        data, narrowing = call.args[0], self.plan.policy.narrowing
        grid, seven_bit = self.grids[data], var in self.plan.seven_bit
        integers, weight_grid, correction = self.layers[var]
        # The weights hold each channel's share of the scale, so the layer reads the largest.
        widest = replace(grid, scale=grid.scale.max(keepdims=True)).compact()
        bits = narrowing.bits if narrowing and seven_bit else 8
        x = pairs.dequantize(self.integers[data], widest, bits)
        w = pairs.dequantize(const(integers), weight_grid)
        result = self.graph.emit(with_operands(call, self.graph.emit(x), self.graph.emit(w)))
        if not correction.any():
            return result
        correction = correction if op_name(call) == "matmul" else correction.reshape(1, -1, 1, 1)
        biased, bias = bias_after(self.plan.flow, var)
        if bias is None:
            return self.graph.emit(result + const(correction), *layer_names(call))
        self.biases[biased] = array_of(self.plan.flow.value(biased).args[1]) + correction
        return result
