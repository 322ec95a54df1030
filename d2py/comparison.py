"""Checking a module against its source, or against its float self, layer by layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tvm

from d2py.agreement import Difference, difference
from d2py.errors import InputError, UnsupportedError
from d2py.frontend import Source, read_onnx
from d2py.graph.ir import Dataflow, op_name
from d2py.graph.names import input_names, layer_names, layers, output_names
from d2py.graph.regions import inline_regions
from d2py.taps import Feeds, Run, Tap, find_taps, run_module, run_source

Inputs = Mapping[str, np.ndarray] | Sequence[np.ndarray] | np.ndarray


@dataclass(frozen=True, repr=False)
class Comparison:
    """The differences, in the order of computation. It prints as a table and a verdict."""

    layers: tuple[Difference, ...]
    outputs: tuple[Difference, ...]
    min_snr: float

    @property
    def first(self) -> str | None:
        """The first layer, or else output, whose signal to noise is under `min_snr`, if any."""
        return next((d.name for d in (*self.layers, *self.outputs) if d.snr < self.min_snr), None)

    def __repr__(self) -> str:
        rows = [*self.layers, *self.outputs]
        width = max(len(row.name) for row in rows) + len("output ")
        lines = [f"{'layer':{width}}  SNR, dB  largest error"]
        for index, row in enumerate(rows):
            name = row.name if index < len(self.layers) else f"output {row.name}"
            mark = "  differs" if row.snr < self.min_snr else ""
            lines.append(f"{name:{width}}  {row.snr:7.1f}  {row.max_error:13.2e}{mark}")
        verdict = (
            "Nothing differs" if self.first is None else f"{self.first} is the first to differ"
        )
        return "\n".join([*lines, f"{verdict}, at a limit of {self.min_snr:g} dB."])


def compare(
    mod: tvm.IRModule,
    reference: Source | tvm.IRModule,
    inputs: Inputs,
    min_snr: float | None = None,
) -> Comparison:
    """Runs `mod` and `reference` on the same inputs, and compares each layer that both have.

    `reference` is whatever `d2py.load` takes, or another module. `inputs` are arrays by name or in
    order. A layer differs below `min_snr` decibels: by default 80, or 40 if the reference computes
    in fp16, or 20 if `mod` is quantized. Layers that were folded into one are compared as one,
    under the first name. An output counts by its worst part, and where a layer ranks or compares
    values, both sides choose from those of `mod`. Taught in :doc:`/doc/frontends/wrong-import`.
    """
    if not isinstance(mod, tvm.IRModule):
        raise InputError(f"compare takes a module from d2py.load, not a {type(mod).__name__}.")
    mod, names = inline_regions(mod), input_names(mod)
    if not isinstance(inputs, Mapping):
        arrays = list(inputs) if isinstance(inputs, Sequence) else [inputs]
        inputs = dict(zip(names, arrays)) if len(arrays) == len(names) else {}
    if set(inputs) != set(names):
        raise InputError(f"Give one array for each of the inputs {names}.")
    feeds = {name: np.asarray(inputs[name]) for name in names}

    got, got_outputs = run_module(mod, find_taps(mod), [feeds])[0]
    wanted, wanted_outputs = _run_reference(reference, got, feeds)
    if len(got_outputs) != len(wanted_outputs):
        raise InputError(
            f"The module has {len(got_outputs)} outputs and the reference {len(wanted_outputs)}. "
            "Compare a module with the model that it was made from."
        )

    flow, known = Dataflow(mod["main"]), layers(mod)
    quantized = any(op_name(value) in ("quantize", "dequantize") for value in flow.values.values())
    if min_snr is None:
        halved = any(array.dtype == "float16" for array in [*wanted.values(), *wanted_outputs])
        min_snr = 20 if quantized else 40 if halved else 80
    rows = []
    for (layer, index), array in got.items():
        # The integers inside an integer-only module have no scale to compare them by.
        if (layer, index) in wanted and array.dtype.kind == wanted[layer, index].dtype.kind:
            name = layer_names(flow.value(known[layer]))[0] + (f":{index}" if index else "")
            rows.append(_layer_difference(name, array, wanted[layer, index], quantized))
    results = zip(output_names(mod), got_outputs, wanted_outputs, strict=True)
    outputs = [difference(name, ours, theirs, coarse=quantized) for name, ours, theirs in results]
    return Comparison(tuple(rows), tuple(outputs), min_snr)


def _layer_difference(name: str, got: np.ndarray, wanted: np.ndarray, coarse: bool) -> Difference:
    """A layer is judged whole. Its faint channels may well be less exact, and they matter less."""
    if got.shape == wanted.shape:
        got, wanted = got.ravel(), wanted.ravel()
    return difference(name, got, wanted, coarse)


def _run_reference(
    reference: Source | tvm.IRModule, ours: dict[Tap, np.ndarray], feeds: Feeds
) -> Run:
    if isinstance(reference, tvm.IRModule):
        reference = inline_regions(reference)
        shared = {tap: var for tap, var in find_taps(reference).items() if tap in ours}
        return run_module(reference, shared, [feeds], ours)[0]
    source = read_onnx(reference, feeds)
    try:
        return run_source(source, ours, feeds)
    except UnsupportedError as error:
        raise UnsupportedError(f"{error} Pass a module instead.") from error
