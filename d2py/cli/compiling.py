"""What `d2py compile` does: load, quantize, build, save, and check the saved file."""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tvm
from google.protobuf.message import DecodeError

import d2py
from d2py.agreement import difference
from d2py.cpu.isa import instruction_set
from d2py.data import InputSpec, photo_files, spread
from d2py.errors import Error, InputError, UnsupportedError
from d2py.frontend import read_onnx
from d2py.frontend.tidy import fed_inputs
from d2py.graph.ir import dtype_of, shape_of
from d2py.graph.names import input_names
from d2py.quant import report
from d2py.runtime import Model, TensorSpec
from d2py.runtime.host import host_cpu
from d2py.runtime.linker import find_compiler
from d2py.runtime.threads import check_threads
from d2py.taps import Feeds, choice_taps, run_module, run_source
from d2py.utils.file import atomic_write

CHECKS = 4  # how many inputs the result is checked on


def compile_file(options: Namespace, progress: Callable[[str], None]) -> str:
    """Writes `options.output`, only if it passes the check. Returns the report."""
    isa, output = instruction_set(options.target), options.output
    check_threads(options.threads)
    find_compiler(isa.cpu)
    if output.is_dir() or (
        output.exists() and options.model.exists() and output.samefile(options.model)
    ):
        raise InputError(f"-o {output} is a folder, or the model itself. Name a new file.")
    photos = photo_files(options.calibrate) if options.calibrate else []

    with atomic_write(output) as draft:
        progress(f"Importing {options.model}")
        source = read_onnx(options.model, _named_shapes(options.model, options.shape))
        mod = d2py.load(source)
        params = zip(input_names(mod), mod["main"].params, strict=True)
        inputs = [TensorSpec(name, shape_of(x), dtype_of(x)) for name, x in params]
        samples = spread(photos[::-1], CHECKS)  # from the end, as calibration starts at the front
        checks = list(_feeds(samples, inputs, options) if photos else _noise(inputs))
        if options.int8:
            progress(f"Quantizing, with {min(len(photos), options.count)} photos")
            mod = d2py.quantize(mod, _feeds(spread(photos, options.count), inputs, options))
            progress(f"{report(mod).int8_share:.0%} of the multiply-adds run in int8")
        progress(f"Building for {isa.name}")
        d2py.build(mod, options.target, options.threads).save(draft)

        runs_here = not host_cpu().lacks(isa.cpu)
        progress("Checking" if runs_here else "Building for this CPU too, to check")
        model = Model.load(draft) if runs_here else d2py.build(mod, None, options.threads)
        lines = list(_check(model, mod, source, checks, options))
    if runs_here:
        low, median, high = 1e3 * np.percentile(model.time(**checks[0]), [10, 50, 90])
        lines.append(f"{median:.3g} ms a call ({low:.3g} to {high:.3g}), threads: {model.threads}")
    else:
        lines.append(
            f"That is a build for this CPU. Check and time the {isa.name} code on its own."
        )
    size = output.stat().st_size / 1e6
    return "\n".join([f"Wrote {output} ({size:.3g} MB, for {isa.name})", f"  {model}", *lines])


def _named_shapes(path: Path, shapes: list[tuple[str | None, tuple]]) -> dict[str, tuple]:
    """A shape without a name is for the input in its position."""
    names = [f"input{index}" for index in range(len(shapes))]  # PyTorch takes any names
    if not all(name for name, _ in shapes):
        try:
            graph = onnx.load(path, format="protobuf", load_external_data=False).graph
            names = [value.name for value in fed_inputs(graph)] + names
        except (DecodeError, OSError):
            pass  # not ONNX; read_onnx says what else it is
    return {name or default: shape for (name, shape), default in zip(shapes, names)}


def _noise(inputs: list[TensorSpec]) -> Iterator[Feeds]:
    """Floats from 0 to 1, any bytes, and other integers that are 0 or 1, as they may be indices."""
    rng = np.random.default_rng(0)
    highs = {"uint8": 256, "int8": 128, "bool": 2, "int32": 2, "int64": 2}
    for _ in range(CHECKS):
        feeds = {}
        for name, shape, dtype in inputs:
            x = rng.random(shape)
            feeds[name] = np.array(np.floor(highs[dtype] * x) if dtype in highs else x, dtype)
        yield feeds


def _feeds(photos: list[Path], inputs: list[TensorSpec], options: Namespace) -> Iterator[Feeds]:
    """The photos, in batches of the model's size and with its order of axes."""
    name, shape, dtype = inputs[0]
    if len(inputs) > 1 or len(shape) != 4 or not {shape[1], shape[3]} & {1, 3}:
        shapes = {spec.name: spec.shape for spec in inputs}
        raise InputError(
            f"--calibrate feeds one image, but the model takes {shapes}. "
            "Call d2py.quantize from Python, with your own arrays."
        )
    channels_first = shape[1] in (1, 3)
    channels, height, width = shape[1:] if channels_first else (shape[3], *shape[1:3])
    mode = "L" if channels == 1 else "BGR" if options.bgr else "RGB"
    mean, std = (np.concatenate(values).tolist() for values in (options.mean, options.std))
    spec = InputSpec(name, height, width, mode, mean, std, options.crop)
    for start in range(0, len(photos), shape[0]):
        chosen = (photos[(start + i) % len(photos)] for i in range(shape[0]))
        batch = np.concatenate([spec.preprocess(photo) for photo in chosen])
        yield {name: (batch if channels_first else np.moveaxis(batch, 1, 3)).astype(dtype)}


def _check(
    model: Model,
    mod: tvm.IRModule,
    source: onnx.ModelProto,
    checks: list[Feeds],
    options: Namespace,
) -> Iterator[str]:
    quantized = options.int8 or any(n.op_type == "QuantizeLinear" for n in source.graph.node)
    halved = any(t.data_type == onnx.TensorProto.FLOAT16 for t in source.graph.initializer)
    limit = options.min_snr
    if limit is None:
        limit = 10 if quantized else 40 if halved else 60
    yield f"Against the source, on {'photos' if options.calibrate else 'random inputs'}:"
    for name, ours, theirs in _side_by_side(model, mod, source, checks):
        found = difference(name, ours, theirs, coarse=quantized)
        if found.snr < limit:
            raise Error(
                f"{name!r} is too far from the source's: {found.snr:.1f} dB of signal to noise, "
                f"where --min-snr is {limit:g}. Nothing was written. d2py.compare finds the first "
                "layer that differs."
            )
        yield f"  {name}: signal to noise {found.snr:.1f} dB, largest error {found.max_error:.2g}"


def _side_by_side(
    model: Model, mod: tvm.IRModule, source: onnx.ModelProto, checks: list[Feeds]
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Our values and the source's: for each layer that the model chooses from, and each output."""
    taps = choice_taps(mod, source)
    inner = [values for values, _ in run_module(mod, taps, checks)] if taps else [{}] * len(checks)
    try:
        runs = [run_source(source, ours, feeds) for ours, feeds in zip(inner, checks, strict=True)]
    except UnsupportedError as error:
        raise Error(f"{error} d2py.build, in Python, builds without this check.") from error
    their_inner, their_outputs = zip(*runs, strict=True)
    for tap in taps:
        layer, _ = tap
        yield layer, _stack(inner, tap), _stack(their_inner, tap)
    outputs = [model(**feeds) for feeds in checks]
    for index, spec in enumerate(model.outputs):
        yield spec.name, _stack(outputs, index), _stack(their_outputs, index)


def _stack(runs: Iterable[Any], key: Any) -> np.ndarray:
    return np.stack([run[key] for run in runs])
