"""Making up for narrow calibration data, or for none, with generated images."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from itertools import count, cycle, islice

import numpy as np
from tvm import relax

from d2py.data import InputSpec
from d2py.errors import InputError
from d2py.graph.ir import dtype_of, shape_of
from d2py.graph.names import input_names
from d2py.graph.pairs import Grid
from d2py.quant.calibration import Calibration, calibrate, room_for_samples
from d2py.quant.generated import generate_image
from d2py.quant.pixels import PixelFormat, pixel_format
from d2py.quant.plan import Plan
from d2py.quant.probe import Sample
from d2py.quant.scales import calibrated_grid
from d2py.quant.statistics import Statistics

TRIED, ADDED, ALONE = 8, 40, 64  # images: to test the data, to widen it, and to replace it
LEAST_VARIATION = 42  # of a pixel from photo to photo, out of 255; in varied photos it is about 65
LEAST_COLOUR = 4  # the usual difference between a pixel's channels, out of 255
# Both are an error's power against a tensor's, on average over the tensors.
CLIPPING = 10**-2.4  # data is narrow if its ranges clip generated images by more than this
RUINOUS = 10**-1.5  # wider ranges are refused if they round the real data by more than this


def widen(plan: Plan, calibration: Calibration) -> Calibration:
    """`calibration`, with generated images added if its own are too few or too much alike.

    Varied photos are left as they are, and so are inputs that are no images.
    Taught in :doc:`/doc/quantization/calibration`.
    """
    formats = [pixel_format(list(arrays)) for arrays in zip(*calibration.samples)]
    if not any(formats) or not plan.rounded:
        return calibration
    images = _generated_like(calibration.samples, formats)
    tried = list(islice(images, TRIED))
    statistics = {var: deepcopy(seen) for var, seen in calibration.statistics.items()}
    wider = replace(calibration, statistics=statistics, generated=ADDED)
    grids, clipping = _grids(plan, calibration), []
    for sample in tried:
        wider.add(found := wider.probe(sample))
        clipping.append([_clipping(grid, found[var]) for var, grid in grids.items()])
    error, power = np.sum(clipping, axis=0).T
    if not _is_monotonous(calibration, formats) and np.mean(error / power.clip(1e-30)) < CLIPPING:
        return calibration
    for sample in islice(images, ADDED - TRIED):
        wider.add(wider.probe(sample))
    own, late = calibration.statistics, plan.rounded[len(plan.rounded) * 2 // 3 :]
    # Photos of many things, however dark or grey, drive the late layers further than shapes do.
    records = np.mean([np.mean(own[var].high[0] >= statistics[var].high[0]) for var in late])
    _leave_headroom(plan, wider, np.interp(records, [0.5, 0.7], [1, 0]))
    # A model that knows one kind of image may answer any other with huge values.
    if np.mean([_rounding(grid, own[var]) for var, grid in _grids(plan, wider).items()]) > RUINOUS:
        return calibration
    half = room_for_samples(plan) // 2
    return replace(wider, stand_ins=tried[:half])


def calibrate_without_data(plan: Plan, spec: InputSpec) -> Calibration:
    """Calibrates on generated images alone, preprocessed as `spec` says.

    Taught in :doc:`/doc/quantization/without-data`.
    """
    names, (param, *others) = input_names(plan.mod), plan.mod["main"].params
    if others:
        raise InputError(
            f"The model has the inputs {names}, but generated images can stand in only for a "
            "model with one. Pass real samples, as an iterable of {input name: array}."
        )
    prepare = spec.pixels if dtype_of(param) == "uint8" else spec.preprocess
    if (shape := prepare(generate_image(8, 8)).shape)[1:] != shape_of(param)[1:]:
        raise InputError(
            f"The InputSpec gives images of shape {shape}, but the model's input {names[0]!r} has "
            f"shape {shape_of(param)}. Give it the model's height, width and mode."
        )
    # Photos come in several shapes, so a letterboxed input has bars as often as not.
    height, width = spec.height, spec.width
    sizes = [(height, width), (height * 3 // 4 + 1, width), (height, width * 3 // 4 + 1)]
    images = (prepare(generate_image(*sizes[seed % 3], seed)) for seed in count())
    batch = shape_of(param)[0]
    dataset = ({names[0]: np.concatenate(list(islice(images, batch)))} for _ in range(ALONE))
    calibration = replace(calibrate(plan, dataset), generated=ALONE)
    _leave_headroom(plan, calibration)
    return calibration


def _is_monotonous(calibration: Calibration, formats: list[PixelFormat | None]) -> bool:
    """Whether the photos differ little, as dim ones or those of one scene do, or lack colour."""
    for index, form in enumerate(formats):
        if form is None:
            continue
        variation = calibration.variation[index] / form.step.mean()
        pixels = form.decode(np.array([sample[index] for sample in calibration.samples]), 7)
        is_grey = len(pixels) == 3 and np.diff(pixels, axis=0).std(1).max() < LEAST_COLOUR
        if is_grey or (len(calibration.samples) > 1 and variation < LEAST_VARIATION):
            return True
    return False


def _generated_like(samples: list[Sample], formats: list[PixelFormat | None]) -> Iterator[Sample]:
    """Endless copies of the samples, with new images in the inputs that hold some."""
    seeds = count()
    for sample in cycle(samples):
        copy = list(sample)
        for index, form in enumerate(formats):
            if form:
                batch, height, width = form.size(sample[index])
                images = [generate_image(height, width, seed) for seed in islice(seeds, batch)]
                copy[index] = form.encode(np.array(images), sample[index])
        yield copy


def _leave_headroom(plan: Plan, calibration: Calibration, doubt: float = 1) -> None:
    """Early layers respond to edges, which generated images have. Late ones wait for objects."""
    for var, depth in zip(plan.rounded, np.linspace(0, 1, len(plan.rounded))):
        calibration.statistics[var].doubt = doubt * depth**2


def _grids(plan: Plan, calibration: Calibration) -> dict[relax.Var, Grid]:
    """Each tensor's plain min-max grid, so that no option changes what counts as narrow."""
    options = replace(plan.options, calibrate_mode="min_max")
    return {
        var: calibrated_grid(calibration.statistics[var], options, equalize=True, symmetric=False)
        for var in plan.rounded
    }


def _clipping(grid: Grid, rows: np.ndarray) -> tuple[float, float]:
    """The power that the grid's ends cut off some of these rows, and the rows' own."""
    rows = rows[:: len(rows) // 1000 + 1]
    low, high = grid.values(np.array([[0], [255]]))
    return float(np.mean((rows - rows.clip(low, high)) ** 2)), float(np.mean(rows**2))


def _rounding(grid: Grid, seen: Statistics) -> float:
    """The power of the rounding error, against that of the values."""
    power = np.mean(seen.rows**2)
    return float(np.mean((grid.snap(seen.rows) - seen.rows) ** 2) / power) if power else 0.0
