"""Step two: running the float model on samples, to see what values each tensor takes."""

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tvm
from tqdm import tqdm
from tvm import relax

from d2py.errors import InputError
from d2py.graph.ir import dtype_of, multiply_adds, shape_of
from d2py.graph.names import input_names
from d2py.quant import masks
from d2py.quant.plan import Plan
from d2py.quant.probe import Probe, Sample, Tensors
from d2py.quant.statistics import Statistics, Variation

# Checks use up to this many samples: fewer once those would take so many multiply-adds.
KEPT_SAMPLES, KEPT_WORK = 16, 2e10
ALIKE = 0.01  # samples that differ by less than this share of their spread count as one


@dataclass
class Calibration:
    """Each tensor's statistics, a few samples for later checks, and the model that ran them.

    Taught in :doc:`/doc/quantization/calibration`.

    Attributes:
        variation: For each input, the standard deviation of a value from sample to sample.
        flaw: Why the data cannot serve, if it cannot.
        generated: How many generated images went into the statistics.
        stand_ins: A few of those, where they were added to real samples.
    """

    statistics: dict[relax.Var, Statistics]
    samples: list[Sample]
    probe: Probe
    variation: list[float] = field(default_factory=list)
    flaw: str | None = None
    generated: int = 0
    stand_ins: list[Sample] = field(default_factory=list)

    def add(self, tensors: Tensors) -> None:
        """Adds what the probe returned for a sample to the statistics."""
        for var, seen in self.statistics.items():
            seen.add(tensors[var])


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
    blank, variations = True, [Variation() for _ in plan.mod["main"].params]
    hidden = None if plan.options.progress is None else not plan.options.progress
    tallied: list[Future] = []
    # NumPy tallies one sample on another thread, while this one reads and runs the next.
    with ThreadPoolExecutor(1) as pool:
        for index, given in enumerate(tqdm(dataset, "Calibrating", leave=False, disable=hidden)):
            sample = _checked(given, index, plan.mod)
            # Only now, so that a bad data set is refused before the build.
            found = found or _empty(plan)
            for variation, array in zip(variations, sample):
                variation.add(array)
            blank = blank and all(map(_is_blank, sample))
            tensors = found.probe(sample)
            if tallied:
                tallied.pop().result()
            tallied.append(pool.submit(_tally, plan, found, tensors, index))
            if index < room:
                found.samples.append(sample)
            elif (slot := random.integers(index + 1)) < room:
                found.samples[slot] = sample
    if found is None:
        raise InputError("The calibration data has no samples. Is it a generator that has run out?")
    tallied.pop().result()
    found.variation = [variation.deviation for variation in variations]
    alike = all(v.deviation <= ALIKE * v.mean.std() for v in variations)
    if blank and any(array.size > 1 for array in sample):
        found.flaw = "every sample is blank (all zero, or one value throughout)"
    elif alike and index > 0:
        found.flaw = f"its {index + 1} samples are all alike"
    return found


def _empty(plan: Plan) -> Calibration:
    probe = Probe(plan)
    channels = {var: shape_of(var)[plan.axis(var)] for var in probe.watched}
    statistics = {var: Statistics(count, var in plan.moved) for var, count in channels.items()}
    return Calibration(statistics, [], probe)


def _tally(plan: Plan, calibration: Calibration, tensors: Tensors, index: int) -> None:
    calibration.add(tensors)
    for var, seen in calibration.statistics.items():
        if not seen.high[0].max() < np.inf:  # minus infinity is a mask
            raise InputError(
                f"On calibration sample {index}, {plan.name(var)!r} overflows or is NaN in "
                "float. Check that the sample is preprocessed as the model expects."
            )


def spare_masks(plan: Plan, calibration: Calibration) -> Plan:
    """`plan`, with the tensors in which calibration met a mask left in float.

    Taught in :doc:`/doc/quantization/calibration`.
    """
    masked = {var: masks.REASON for var in plan.rounded if calibration.statistics[var].masked}
    return Plan(plan.mod, plan.options, plan.keep | masked, plan.seven_bit) if masked else plan


def _is_blank(array: np.ndarray) -> bool:
    """Whether all values are the same or, in a batch of images, all of each channel's."""
    is_image = array.ndim == 4 and array.shape[1] <= 4 and min(array.shape[2:]) > 1
    return bool(np.all(array == (array[:, :, :1, :1] if is_image else array.flat[0])))


def _checked(sample: Any, index: int, mod: tvm.IRModule) -> Sample:
    """Copies of a sample's arrays, in the order of the model's inputs."""
    names = input_names(mod)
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
