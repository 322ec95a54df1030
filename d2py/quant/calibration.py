"""Step two: running the float model on samples, to see what values each tensor takes."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import tvm
from tqdm import tqdm
from tvm import relax

from d2py.cpu import build
from d2py.errors import InputError
from d2py.graph.ir import dtype_of, multiply_adds, shape_of
from d2py.graph.names import input_names, layer_names, with_names
from d2py.graph.rewrite import Rewriter
from d2py.quant.plan import Plan

Sample = list[np.ndarray]
Rounding = tuple[np.ndarray, np.ndarray]  # step and offset

KEPT_VALUES = 2**17  # of each tensor, drawn at random, and no fewer than KEPT_ROWS of each channel
KEPT_ROWS = 1024
# Checks use up to this many samples: fewer once those would take so many multiply-adds.
KEPT_SAMPLES, KEPT_WORK = 16, 2e10
NO_ROUNDING = 2.0**-60  # a step that changes no value


class Statistics:
    """What calibration remembers of one tensor. It does not grow with the number of samples.

    Attributes:
        low, high: Each channel's extremes, in row 0. Row 1 has them again with the most extreme
            sample left out, which shows how far a new sample may overshoot.
        rows: The channels' values at positions drawn evenly from all samples.
    """

    def __init__(self, channels: int) -> None:
        self.low = np.full((2, channels), np.inf)
        self.high = np.full((2, channels), -np.inf)
        self.rows = np.empty((max(KEPT_ROWS, KEPT_VALUES // channels), channels), "float32")
        self.samples = self.positions = 0
        self._random = np.random.default_rng(0)

    def add(self, values: np.ndarray) -> None:
        """Takes in one sample's tensor, as positions x channels."""
        self.samples += 1
        self.positions += len(values)
        # NumPy reduces long rows far faster than short ones.
        wide = values.reshape(-1, math.gcd(len(values), 64) * values.shape[1])
        low, high = (part.reshape(-1, values.shape[1]) for part in (wide.min(0), wide.max(0)))
        self.low = np.sort([*self.low, low.min(0)], axis=0)[:2]
        self.high = np.sort([*self.high, high.max(0)], axis=0)[:0:-1]
        replaced = np.flatnonzero(self._random.random(len(self.rows)) * self.samples < 1)
        self.rows[replaced] = values[self._random.integers(len(values), size=len(replaced))]


class Probe:
    """The float model, compiled to return its inner tensors, as positions x channels.

    Each tensor that the plan rounds has two more inputs: the step and the offset of a grid to
    round it to. So one build serves both to calibrate and to try out any tensor's rounding.
    """

    def __init__(self, plan: Plan) -> None:
        inputs = [data for layer in plan.int8_layers for data in plan.data(layer)]
        self.tensors = list(dict.fromkeys([*plan.rounded, *inputs, *plan.results.values()]))
        self.idle: dict[relax.Var, Rounding] = {}
        knobs = {}
        for var in plan.rounded:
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
                    new = graph.emit(relax.op.round((new - offset) / step) * step + offset)
                graph.replace(var, new)
            graph.returns([as_rows(graph, graph.new(v), plan.axis(v)) for v in self.tensors])
        self.model = build(unnamed(graph.mod))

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


@dataclass
class Calibration:
    """Each tensor's statistics, a few samples for later checks, and the model that ran them.

    Taught in :doc:`/doc/quantization/calibration`.
    """

    statistics: dict[relax.Var, Statistics]
    samples: list[Sample]
    probe: Probe


def calibrate(plan: Plan, dataset: Iterable[Mapping[str, Any]]) -> Calibration:
    """Runs the float model on each `{input name: array}` of `dataset`, in one pass.

    Taught in :doc:`/doc/quantization/calibration`.
    """
    if isinstance(dataset, str | os.PathLike | Mapping) or not isinstance(dataset, Iterable):
        raise InputError(
            f"The calibration data is a {type(dataset).__name__}, but must be an iterable of "
            "{input name: array}. For a folder of photos, pass InputSpec(...).batches(folder)."
        )
    work = sum(multiply_adds(plan.flow.value(layer)) for layer in plan.layers)
    room = int(np.clip(KEPT_WORK / max(work, 1), 2, KEPT_SAMPLES))
    random, found = np.random.default_rng(0), None
    hidden = None if plan.options.progress is None else not plan.options.progress
    for index, given in enumerate(tqdm(dataset, "Calibrating", leave=False, disable=hidden)):
        sample = _checked(given, index, plan.mod)
        if found is None:  # only now, so that a bad data set is refused before the build
            probe = Probe(plan)
            empty = {var: Statistics(shape_of(var)[plan.axis(var)]) for var in probe.tensors}
            found = Calibration(empty, [], probe)
        for var, values in found.probe(sample).items():
            seen = found.statistics[var]
            seen.add(values)
            if not np.isfinite([seen.low[0], seen.high[0]]).all() or np.isnan(seen.high).any():
                raise InputError(
                    f"On calibration sample {index}, {plan.name(var)!r} overflows or is NaN in "
                    "float. Check that the sample is preprocessed as the model expects."
                )
        if index < room:
            found.samples.append(sample)
        elif (slot := random.integers(index + 1)) < room:
            found.samples[slot] = sample
    if found is None:
        raise InputError("The calibration data has no samples. Is it a generator that has run out?")
    return found


def _checked(sample: Any, index: int, mod: tvm.IRModule) -> Sample:
    """Copies of a sample's arrays, in the order of the model's inputs."""
    names: Sequence[str] = input_names(mod)
    if not isinstance(sample, Mapping) or set(sample) != set(names):
        what = f"has {list(sample)}" if isinstance(sample, Mapping) else "is no dict"
        raise InputError(
            f"Calibration sample {index} {what}, but needs an array for each of {names}."
        )
    arrays = []
    for name, param in zip(names, mod["main"].params, strict=True):
        array, where = np.asarray(sample[name]), f"{name!r} of calibration sample {index}"
        if array.shape != shape_of(param) or array.dtype.kind != np.dtype(dtype_of(param)).kind:
            raise InputError(
                f"{where} is {array.dtype} of shape {array.shape}, but the model takes "
                f"{dtype_of(param)} of shape {shape_of(param)}."
            )
        if not np.isfinite(array).all():
            raise InputError(f"{where} holds NaN or infinity. Mend the sample or leave it out.")
        arrays.append(array.astype(dtype_of(param), order="C"))
    return arrays
