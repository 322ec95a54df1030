"""The quantizer's steps, put together."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import tvm
from tvm import relax

from d2py.cpu import build
from d2py.errors import InputError
from d2py.graph.ir import multiply_adds
from d2py.graph.regions import partition_like
from d2py.quant.calibration import Calibration, calibrate
from d2py.quant.integer import to_integer
from d2py.quant.options import QuantizationWarning
from d2py.quant.plan import Plan, annotate
from d2py.quant.reporting import Layer, Report
from d2py.quant.rewriting import realize
from d2py.quant.scales import Grid, choose_scales
from d2py.quant.sensitivity import Noise, decibels, narrow, protect

POOR_SNR = 15.0  # dB at the last layers; about here a classifier changes one answer in ten


def quantize(
    mod: tvm.IRModule, dataset: Iterable[Mapping[str, Any]] | None = None, **options: Any
) -> tvm.IRModule:
    """A copy of `mod` whose convolutions and dense layers compute with 8-bit integers.

    `dataset` yields `{input name: array}` for inputs like those that the model will meet; about
    100 are enough. It is read once. `d2py.quant.Options` lists the options, and
    `d2py.quant.report` gives the result's report. A result that is far from the float model comes
    with a `QuantizationWarning`. Taught in :doc:`/doc/quantization/index`.
    """
    plan = annotate(mod, **options)
    if not plan.layers:
        raise InputError("The module has no convolution or dense layer, so nothing to quantize.")
    settings = plan.options
    calibration = None if dataset is None else calibrate(plan, dataset)
    if calibration and settings.protects:
        plan = protect(plan, calibration)
    if calibration and settings.seven_bit:
        plan = narrow(plan, calibration)
    grids = choose_scales(plan, calibration)
    result = realize(plan, grids, calibration)
    if settings.accelerator and settings.integer_only:
        result = to_integer(result, settings.rounding)

    report = assess(plan, grids, calibration if settings.check else None)
    if report.output_snr is not None and report.output_snr < POOR_SNR:
        warnings.warn(
            "The quantized model is far from the float one: on the calibration data its last "
            f"layers have a signal to noise of {report.output_snr:.1f} dB, where a good model has "
            "20. Measure its accuracy before you use it. d2py.quant.report shows where the noise "
            "arises, and skip_conv_layers leaves those layers in float.",
            QuantizationWarning,
            stacklevel=2,
        )
    return partition_like(report.attach(result), mod)


def assess(plan: Plan, grids: dict[relax.Var, Grid], calibration: Calibration | None) -> Report:
    """The report for a plan; with `calibration`, the noise is measured on its kept samples.

    Taught in :doc:`/doc/quantization/mobilenet`.
    """
    snr, output_snr = {}, None
    if calibration:
        noise = _measure(plan, grids, calibration)
        snr = {layer: decibels(noise[var]) for layer, var in plan.results.items()}
        heads = plan.heads or list(noise)
        output_snr = decibels(sum(noise[head] for head in heads) / len(heads))
    layers = [
        Layer(plan.name(layer), multiply_adds(plan.flow.value(layer)), snr.get(layer), reason)
        for layer, reason in plan.layers.items()
    ]
    return Report(layers, output_snr, [plan.name(layer) for layer in plan.seven_bit])


def _measure(
    plan: Plan, grids: dict[relax.Var, Grid], calibration: Calibration
) -> dict[relax.Var, float]:
    """The noise in each layer's result, with the quantized model running on the integer kernels."""
    noises = {var: Noise() for var in plan.results.values()}
    model = build(realize(plan, grids, calibration, expose=list(noises)))
    for sample in calibration.samples:
        references = calibration.probe(sample)
        for (var, noise), found in zip(noises.items(), model(*sample), strict=True):
            noise.add(references[var], grids[var].values(found) if var in grids else found)
    return {var: noise.ratio for var, noise in noises.items()}
