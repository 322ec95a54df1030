"""Checking a module against its source, or against its float self, layer by layer."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import tvm
from tvm import relax

from d2py.cpu import build
from d2py.errors import InputError, UnsupportedError
from d2py.frontend import Source, read_onnx, run_onnx
from d2py.frontend.reference import summary
from d2py.graph.ir import Dataflow, op_name
from d2py.graph.names import input_names, layer_names, layers, output_names, with_names
from d2py.graph.regions import inline_regions
from d2py.graph.rewrite import Rewriter

Inputs = Mapping[str, np.ndarray] | Sequence[np.ndarray] | np.ndarray
Tap = tuple[str, int]  # a layer of the source, and which of its results


@dataclass(frozen=True)
class Difference:
    """How far one layer or output is from the reference."""

    name: str
    snr: float  # signal to noise in decibels: each 20 dB is one more right digit
    max_error: float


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
            mark = "  differs" * (row.snr < self.min_snr)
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
    under the first name. Taught in :doc:`/doc/frontends/wrong-import`.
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

    taps = _taps(mod)
    got, got_outputs = _run_module(mod, taps, feeds)
    if isinstance(reference, tvm.IRModule):
        reference = inline_regions(reference)
        shared = {tap: var for tap, var in _taps(reference).items() if tap in taps}
        wanted, wanted_outputs = _run_module(reference, shared, feeds)
    else:
        wanted, wanted_outputs = _run_source(read_onnx(reference, feeds), taps, feeds)
    if len(got_outputs) != len(wanted_outputs):
        raise InputError(
            f"The module has {len(got_outputs)} outputs and the reference {len(wanted_outputs)}. "
            "Compare a module with the model that it was made from."
        )

    flow, known = Dataflow(mod["main"]), layers(mod)
    if min_snr is None:
        quantized = any(op_name(value).endswith("quantize") for value in flow.values.values())
        halved = any(array.dtype == "float16" for array in [*wanted.values(), *wanted_outputs])
        min_snr = 20 if quantized else 40 if halved else 80
    rows = []
    for (layer, index), array in got.items():
        # The integers inside an integer-only module have no scale to compare them by.
        if (layer, index) in wanted and array.dtype.kind == wanted[layer, index].dtype.kind:
            name = layer_names(flow.value(known[layer]))[0] + (f":{index}" if index else "")
            rows.append(difference(name, array, wanted[layer, index]))
    outputs = map(difference, output_names(mod), got_outputs, wanted_outputs)
    return Comparison(tuple(rows), tuple(outputs), min_snr)


def _taps(mod: tvm.IRModule) -> dict[Tap, relax.Var]:
    """The variables that hold a value of the source, in the order of computation."""
    flow, known, taps = Dataflow(mod["main"]), layers(mod), {}
    for var, value in flow.values.items():
        whole, index = var, 0
        if isinstance(value, relax.TupleGetItem):
            whole, index = value.tuple_value, value.index
        names = layer_names(flow.value(whole))
        if names and known[names[-1]].same_as(whole) and isinstance(var.ty, relax.TensorType):
            taps[names[-1], index] = var
    return taps


def _run_module(
    mod: tvm.IRModule, taps: dict[Tap, relax.Var], feeds: dict[str, np.ndarray]
) -> tuple[dict[Tap, np.ndarray], list[np.ndarray]]:
    """The tapped values and the outputs, from one build that returns them all."""
    with Rewriter(mod).function() as rewriter:
        rewriter.copy()
        rewriter.returns([rewriter.new(var) for var in (*taps.values(), *rewriter.old.outputs)])
    results = build(with_names(rewriter.mod, input_names(mod), []))(*feeds.values())
    return dict(zip(taps, results)), list(results[len(taps) :])


def _run_source(
    model: onnx.ModelProto, taps: Iterable[Tap], feeds: dict[str, np.ndarray]
) -> tuple[dict[Tap, np.ndarray], list[np.ndarray]]:
    graph = model.graph
    produced = {(n.name, i): name for n in graph.node for i, name in enumerate(n.output) if name}
    tensors = {tap: produced[tap] for tap in taps if tap in produced}
    outputs = [value.name for value in graph.output]
    extra = set(tensors.values()) - set(outputs)
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in extra)
    try:
        results = dict(zip([value.name for value in graph.output], run_onnx(model, feeds)))
    except Exception as error:
        message = f"ONNX Runtime cannot run the reference: {summary(error)}. Pass a module instead."
        raise UnsupportedError(message) from error
    arrays = {t: results[n] for t, n in tensors.items() if isinstance(results[n], np.ndarray)}
    return arrays, [results[name] for name in outputs]


def difference(name: str, got: np.ndarray, wanted: np.ndarray) -> Difference:
    """How far one array is from the right one."""
    if got.shape != wanted.shape:
        return Difference(name, -np.inf, np.inf)
    got, wanted = got.astype("float64"), wanted.astype("float64")
    same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
    if same.all():
        return Difference(name, np.inf, 0.0)
    error = np.abs(got[~same] - wanted[~same])
    if not np.isfinite(error).all():
        return Difference(name, -np.inf, np.inf)
    with np.errstate(divide="ignore"):
        snr = 10 * np.log10(np.sum(wanted[np.isfinite(wanted)] ** 2) / np.sum(error**2))
    return Difference(name, float(snr), float(error.max()))
