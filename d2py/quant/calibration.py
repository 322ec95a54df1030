"""Step two: running the float model on samples, to see what values each tensor takes."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import tvm
from tqdm import tqdm
from tvm import relax

from d2py.cpu import build
from d2py.cpu.kernels import winograd_int8
from d2py.errors import InputError
from d2py.graph.ir import dtype_of, multiply_adds, shape_of
from d2py.graph.names import input_names, layer_names, with_names
from d2py.graph.rewrite import Rewriter
from d2py.quant import masks
from d2py.quant.plan import Plan

Sample = list[np.ndarray]
Rounding = tuple[np.ndarray, np.ndarray]  # step and offset

KEPT_VALUES = 2**17  # of each tensor, drawn at random, and no fewer than KEPT_ROWS of each channel
KEPT_ROWS = 1024
# Checks use up to this many samples: fewer once those would take so many multiply-adds.
KEPT_SAMPLES, KEPT_WORK = 16, 2e10
NO_ROUNDING = 2.0**-60  # a step that changes no value
ALIKE = 0.01  # samples that differ by less than this share of their spread count as one


class Statistics:
    """What calibration remembers of one tensor. It does not grow with the number of samples.

    Attributes:
        low, high: Each channel's extremes, in row 0. Row 1 has them again with the most extreme
            sample left out, which shows how far a new sample may overshoot.
        rows: The channels' values at positions drawn evenly from all samples.
        doubt: From 0 to 1, how far real inputs may exceed the generated images that were seen.
    """

    def __init__(self, channels: int) -> None:
        self.low = np.full((2, channels), np.inf)
        self.high = np.full((2, channels), -np.inf)
        self.rows = np.empty((max(KEPT_ROWS, KEPT_VALUES // channels), channels), "float32")
        self.samples = self.positions = 0
        self.doubt = 0.0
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

    @property
    def masked(self) -> bool:
        """Whether some values were a mask's minus infinity, or a stand-in for it."""
        return masks.holds_mask(self.low[0].min(), self.high[0].max())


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
        suited = [v for v in plan.int8_layers if winograd_int8.suits(plan.flow.value(v))]
        self.idle: dict[relax.Var, Rounding] = {}
        knobs = {}
        for var in [*plan.rounded, *suited]:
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

    Attributes:
        variation: For each input, the standard deviation of a value from sample to sample.
        flaw: Why the data cannot serve, or "" if it can.
        generated: How many generated images went into the statistics.
        stand_ins: A few of those, where they were added to real samples.
    """

    statistics: dict[relax.Var, Statistics]
    samples: list[Sample]
    probe: Probe
    variation: list[float] = field(default_factory=list)
    flaw: str = ""
    generated: int = 0
    stand_ins: list[Sample] = field(default_factory=list)

    def observe(self, sample: Sample) -> dict[relax.Var, np.ndarray]:
        """Adds a sample's tensors to the statistics, and returns them."""
        found = self.probe(sample)
        for var, seen in self.statistics.items():
            seen.add(found[var])
        return found

    @property
    def trial_groups(self) -> list[list[Sample]]:
        """What roundings are tried out on. Stand-ins take the place of up to half the samples."""
        kept = max(len(self.samples) - len(self.stand_ins), len(self.stand_ins))
        return [self.samples[:kept], self.stand_ins] if self.stand_ins else [self.samples]


def room_for_samples(plan: Plan) -> int:
    """How many samples the checks can afford to run."""
    work = sum(multiply_adds(plan.flow.value(layer)) for layer in plan.layers)
    return int(np.clip(KEPT_WORK / max(work, 1), 2, KEPT_SAMPLES))


def calibrate(plan: Plan, dataset: Iterable[Mapping[str, Any]]) -> Calibration:
    """Runs the float model on each `{input name: array}` of `dataset`, in one pass.

    Taught in :doc:`/doc/quantization/calibration`.
    """
    if isinstance(dataset, str | os.PathLike | Mapping) or not isinstance(dataset, Iterable):
        raise InputError(
            f"The calibration data is a {type(dataset).__name__}, but must be an iterable of "
            "{input name: array}. For a folder of photos, pass InputSpec(...).batches(folder)."
        )
    room, random, found = room_for_samples(plan), np.random.default_rng(0), None
    blank, variations = True, [_Variation() for _ in plan.mod["main"].params]
    hidden = None if plan.options.progress is None else not plan.options.progress
    for index, given in enumerate(tqdm(dataset, "Calibrating", leave=False, disable=hidden)):
        sample = _checked(given, index, plan.mod)
        if found is None:  # only now, so that a bad data set is refused before the build
            probe = Probe(plan)
            empty = {var: Statistics(shape_of(var)[plan.axis(var)]) for var in probe.watched}
            found = Calibration(empty, [], probe)
        for variation, array in zip(variations, sample):
            variation.add(array)
        blank = blank and all(map(_is_blank, sample))
        found.observe(sample)
        for var, seen in found.statistics.items():
            if not (seen.high < np.inf).all():  # minus infinity is a mask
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
    found.variation = [variation.deviation for variation in variations]
    alike = all(v.deviation <= ALIKE * v.mean.std() for v in variations)
    if blank and any(array.size > 1 for array in sample):
        found.flaw = "every sample is blank (all zero, or one value throughout)"
    elif alike and index > 0:
        found.flaw = f"its {index + 1} samples are all alike"
    return found


def spare_masks(plan: Plan, calibration: Calibration) -> Plan:
    """`plan`, with the tensors in which calibration met a mask left in float.

    Taught in :doc:`/doc/quantization/calibration`.
    """
    masked = {var: masks.REASON for var in plan.rounded if calibration.statistics[var].masked}
    return Plan(plan.mod, plan.options, plan.keep | masked, plan.seven_bit) if masked else plan


class _Variation:
    """The running mean and variance of each value of an input, by Welford's method."""

    def __init__(self) -> None:
        self.count, self.mean, self.squares = 0, np.zeros(1), 0.0

    def add(self, array: np.ndarray) -> None:
        values = array.ravel()[:: array.size // KEPT_VALUES | 1].astype("float64")
        change = masks.unmasked(values, values)[0] - self.mean
        self.count += 1
        self.mean = self.mean + change / self.count
        self.squares += float(np.mean(change**2)) * (1 - 1 / self.count)

    @property
    def deviation(self) -> float:
        return math.sqrt(self.squares / max(self.count - 1, 1))


def _is_blank(array: np.ndarray) -> bool:
    """Whether all values are the same or, in a batch of images, all of each channel's."""
    is_image = array.ndim == 4 and array.shape[1] <= 4 and min(array.shape[2:]) > 1
    return bool(np.all(array == (array[:, :, :1, :1] if is_image else array.flat[0])))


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
        if not (array < np.inf).all():  # minus infinity is a mask
            raise InputError(f"{where} holds NaN or infinity. Mend the sample or leave it out.")
        arrays.append(array.astype(dtype_of(param), order="C"))
    return arrays
