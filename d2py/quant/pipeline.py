"""The quantizer's steps, put together."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, overload

import numpy as np
import tvm
from tvm import relax

from d2py.agreement import difference
from d2py.data import InputSpec
from d2py.errors import InputError
from d2py.graph import optimize
from d2py.graph.ir import multiply_adds
from d2py.graph.pairs import Grid
from d2py.graph.regions import partition_like
from d2py.quant.calibration import Calibration, calibrate, spare_masks
from d2py.quant.integer import to_integer
from d2py.quant.masks import unmasked
from d2py.quant.options import QuantizationWarning
from d2py.quant.plan import Plan, annotate
from d2py.quant.reporting import Layer, Report
from d2py.quant.rewriting import IntegerLayer, round_layers, write
from d2py.quant.scales import choose_scales, with_copies
from d2py.quant.sensitivity import Noise, decibels, narrow, protect
from d2py.quant.shapes import NO_TWIN, Twins
from d2py.quant.widening import calibrate_without_data, widen

Dataset = Iterable[Mapping[str, Any]] | InputSpec | None
Several = list[tvm.IRModule] | tuple[tvm.IRModule, ...]

POOR_SNR = 15.0  # dB; about here a classifier changes one answer in ten
POOR_SNR_WITHOUT_DATA = 6.0  # generated images show no object, so the signal is fainter
COMPARED_ROWS = 1000  # about so many positions of an inner layer give its noise


@overload
def quantize(mod: Several, dataset: Dataset = None, **options: Any) -> list[tvm.IRModule]: ...
@overload
def quantize(mod: tvm.IRModule, dataset: Dataset = None, **options: Any) -> tvm.IRModule: ...
def quantize(mod: tvm.IRModule | Several, dataset: Dataset = None, **options: Any) -> Any:
    """A copy of `mod` whose convolutions and dense layers compute with 8-bit integers.

    `dataset` yields `{input name: array}` for inputs like those that the model will meet; about
    100 are enough. It is read once. Photos that are few or much alike are made up for with
    generated images, and an `InputSpec` in place of the data calibrates on those alone.
    `d2py.quant.Options` lists the options, and `d2py.quant.report` gives the result's report. Data
    that cannot serve, or a result that is far from the float model, gives a `QuantizationWarning`.

    A list of modules, which are one network at several input shapes, gives a list. The data feeds
    the first, and all get its scales, its weights and, in their reports, its noise.
    Taught in :doc:`/doc/quantization/index`.
    """
    mods = list(mod) if isinstance(mod, list | tuple) else [mod]
    if not mods:
        raise InputError("The list of modules is empty. Pass one module for each input shape.")
    plan, *others = (annotate(each, **options) for each in mods)
    if not plan.layers:
        raise InputError("The module has no convolution or dense layer, so nothing to quantize.")
    shapes = [Twins(plan, other, index) for index, other in enumerate(others, 1)]
    if single := {var: NO_TWIN for twins in shapes for var in twins.single}:
        plan = Plan(plan.mod, plan.options, single)

    plan, calibration = _calibrated(plan, dataset)
    grids = choose_scales(plan, calibration)
    layers = round_layers(plan, grids, calibration)
    snr, output_snr = _measure(plan, grids, layers, calibration if plan.options.check else None)

    versions = [(plan, grids, layers, snr)]
    for twins in shapes:
        other = twins.plan(plan)
        versions += [(other, with_copies(other, twins.of(grids)), twins.of(layers), twins.of(snr))]
    results = []
    for source, (plan, grids, layers, snr) in zip(mods, versions, strict=True):
        result = write(plan, grids, layers)
        if plan.options.integer_only and not plan.policy.has_floats:
            result = to_integer(result, plan.options.rounding)
        report = _report(plan, snr, output_snr, calibration.generated if calibration else 0)
        results.append(partition_like(report.attach(result), source))

    poor = POOR_SNR_WITHOUT_DATA if isinstance(dataset, InputSpec) else POOR_SNR
    if output_snr is not None and output_snr < poor:
        message = (
            "The quantized model is far from the float one: on the calibration data its results "
            f"have a signal to noise of {output_snr:.1f} dB, where a good model has "
            "20. Measure its accuracy before you use it. d2py.quant.report shows where the noise "
            "arises, and skip_conv_layers leaves those layers in float."
        )
        if calibration and calibration.stand_ins:
            message += " If all inputs will be like these few or similar ones, try widen=False."
        warnings.warn(message, QuantizationWarning, stacklevel=2)
    return results if isinstance(mod, list | tuple) else results[0]


def _calibrated(plan: Plan, dataset: Dataset) -> tuple[Plan, Calibration | None]:
    """What the data shows, and the plan with all that follows from it."""
    if dataset is None:
        return plan, None
    if isinstance(dataset, InputSpec):
        calibration = calibrate_without_data(plan, dataset)
    else:
        calibration = calibrate(plan, dataset)
    plan, settings = spare_masks(plan, calibration), plan.options
    if settings.calibrated and calibration.flaw:
        warnings.warn(
            f"The calibration data cannot show the ranges of real inputs: {calibration.flaw}. "
            "Check how it is read, and pass about 100 varied samples.",
            QuantizationWarning,
            stacklevel=3,
        )
    if settings.calibrated and settings.widen and not calibration.generated:
        calibration = widen(plan, calibration)
    if settings.protects:
        plan = protect(plan, calibration)
    if settings.seven_bit:
        plan = narrow(plan, calibration)
    return plan, calibration


def assess(plan: Plan, grids: dict[relax.Var, Grid], calibration: Calibration | None) -> Report:
    """The report for a plan; with `calibration`, the noise is measured on its kept samples.

    Taught in :doc:`/doc/quantization/mobilenet`.
    """
    layers = round_layers(plan, grids, calibration)
    return _report(plan, *_measure(plan, grids, layers, calibration))


def _report(
    plan: Plan, snr: dict[relax.Var, float], output_snr: float | None, generated: int = 0
) -> Report:
    layers = [
        Layer(plan.name(layer), multiply_adds(plan.flow.value(layer)), snr.get(layer), reason)
        for layer, reason in plan.layers.items()
    ]
    return Report(layers, output_snr, [plan.name(layer) for layer in plan.seven_bit], generated)


def _measure(
    plan: Plan,
    grids: dict[relax.Var, Grid],
    layers: dict[relax.Var, IntegerLayer],
    calibration: Calibration | None,
) -> tuple[dict[relax.Var, float], float | None]:
    """The signal to noise of each layer and of the model, running on the integer kernels.

    The model's is that of its worst output, or that of its last layers if it is lower. Those are
    judged against their variance, since an offset that all logits share says nothing.
    """
    if calibration is None:
        return {}, None
    exposed = list(dict.fromkeys([*plan.results.values(), *plan.outputs]))
    model = plan.policy.build(optimize(write(plan, grids, layers, exposed)))
    noises: dict[relax.Var, list[float]] = {var: [] for var in plan.results.values()}
    heads = {var: Noise() for var in plan.heads or noises}
    outputs: dict[relax.Var, list[tuple[np.ndarray, np.ndarray]]] = {v: [] for v in plan.outputs}
    for sample in calibration.samples:
        references = calibration.probe(sample)
        results = model(*sample, *calibration.probe.pins(references))
        for var, found in zip(exposed, results, strict=True):
            step = len(found) // COMPARED_ROWS | 1  # odd, so as not to keep to a few columns
            wanted = references[var]
            if var not in heads and var not in outputs:
                found, wanted, step = found[::step], wanted[::step], 1
            got, wanted = unmasked(grids[var].values(found) if var in grids else found, wanted)
            if var in noises:
                snr = difference("", got[::step].ravel(), wanted[::step].ravel(), coarse=True).snr
                noises[var].append(10 ** (-snr / 10))
            if var in heads:
                heads[var].add(wanted, got)
            if var in outputs:
                outputs[var].append((got.copy(), wanted.copy()))
    snrs = {layer: decibels(float(np.mean(noises[var]))) for layer, var in plan.results.items()}
    figures = [decibels(sum(noise.ratio for noise in heads.values()) / len(heads))]
    for pairs in outputs.values():
        got, wanted = map(np.array, zip(*pairs))
        figures.append(difference("", got, wanted, coarse=True).snr)
    return snrs, min(figures)
