"""How `d2py compile` compares what it has built with the source, on ONNX Runtime."""

import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
import tvm

from d2py.agreement import difference
from d2py.data import Dataset
from d2py.errors import Error, UnsupportedError
from d2py.runtime import Model, Signature, TensorSpec
from d2py.taps import Feeds, Tap, choice_taps, run_module, run_source
from d2py.vision import Detector, evaluate
from d2py.vision.scores import aligned


def check(
    model: Model,
    mod: tvm.IRModule,
    source: onnx.ModelProto,
    feeds: list[tuple[Feeds, Feeds]],
    options: Namespace,
) -> Iterator[str]:
    """A line for each output, or an error. `feeds` pairs the model's inputs with the source's."""
    quantized = options.int8 or any(n.op_type == "QuantizeLinear" for n in source.graph.node)
    halved = any(t.data_type == onnx.TensorProto.FLOAT16 for t in source.graph.initializer)
    limit = options.min_snr
    if limit is None:
        limit = 10 if quantized else 20 if options.bf16 else 40 if halved else 60
    precision = "bf16" if options.bf16 else "fp32"
    for name, ours, theirs in _side_by_side(model, mod, source, feeds, precision):
        found = difference(name, ours, theirs, coarse=quantized or options.bf16)
        if found.snr < limit:
            raise Error(
                f"{name!r} is too far from the source's: {found.snr:.1f} dB of signal to noise, "
                f"where --min-snr is {limit:g}. Nothing was written. d2py.compare finds the first "
                "layer that differs."
            )
        yield f"  {name}: signal to noise {found.snr:.1f} dB, largest error {found.max_error:.2g}"


def _side_by_side(
    model: Model,
    mod: tvm.IRModule,
    source: onnx.ModelProto,
    feeds: list[tuple[Feeds, Feeds]],
    precision: str,
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Our values and the source's: for each layer that the model chooses from, and each output."""
    ours, theirs = zip(*feeds, strict=True)
    taps = choice_taps(mod, source)
    inner: list[dict[Tap, np.ndarray]] = [{}] * len(feeds)
    if taps:
        runs = run_module(mod, taps, ours, target=model.target, precision=precision)
        inner = [values for values, _ in runs]
    try:
        runs = [run_source(source, *pair) for pair in zip(inner, theirs, strict=True)]
    except UnsupportedError as error:
        raise Error(f"{error} d2py.build, in Python, builds without this check.") from error
    their_inner, their_outputs = zip(*runs, strict=True)
    for tap in taps:
        layer, _ = tap
        yield layer, _stack(inner, tap), _stack(their_inner, tap)
    outputs = [model(**inputs) for inputs in ours]
    for index, spec in enumerate(model.outputs):
        yield spec.name, _stack(outputs, index), _stack(their_outputs, index)


def _stack(runs: Iterable[Any], key: Any) -> np.ndarray:
    return np.stack([run[key] for run in runs])


class Source:
    """The source at each of its shapes, in the form in which `Detector` feeds a model."""

    def __init__(
        self, sources: Sequence[onnx.ModelProto], inputs: Sequence[tuple[TensorSpec, ...]]
    ) -> None:
        self.signatures = [Signature(each, ()) for each in inputs]
        self.inputs = inputs[0]
        settings = onnxruntime.SessionOptions()
        settings.log_severity_level = 4
        self._sessions = {
            image.shape: onnxruntime.InferenceSession(
                source.SerializeToString(), settings, providers=["CPUExecutionProvider"]
            )
            for source, (image,) in zip(sources, inputs, strict=True)
        }

    def __call__(self, x: np.ndarray) -> list[np.ndarray]:
        name, _, dtype = self.inputs[0]
        return self._sessions[x.shape].run(None, {name: x.astype(dtype, copy=False)})


def score(model: Model, source: Source, dataset: Dataset, label: str) -> list[str]:
    """A table of the source's accuracy beside the model's, which is called `label`."""
    ours, progress = Detector(model), sys.stderr.isatty()
    before = evaluate(Detector(source, ours.card), dataset, progress=progress)
    after = evaluate(ours, dataset, progress=progress)
    rows = [["top-1", before.top1, after.top1], ["top-5", before.top5, after.top5]]
    if before.scores:
        rows = []
        for kind, old in before.scores.items():
            new = after.scores[kind]
            rows += [
                [f"{kind} mAP50-95", old.map, new.map],
                [f"{kind} mAP50", old.map50, new.map50],
            ]
    return aligned([[f"On {after.photos} photos", "float", label], *rows]).splitlines()
