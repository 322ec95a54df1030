"""What `d2py compile` does: load, quantize, build, save, and check the saved file."""

import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import tvm
from google.protobuf.message import DecodeError

import d2py
from d2py.cli.checking import Source, check, score
from d2py.cli.description import UNKNOWN_INPUT, is_channels_last, stated_entries, stated_spec
from d2py.cpu.build import signature_of
from d2py.cpu.isa import instruction_sets
from d2py.data import Dataset, InputSpec, Photo, photo_files, read_dataset, spread
from d2py.data.class_names import are_unnamed
from d2py.errors import InputError
from d2py.frontend import read_onnx
from d2py.frontend.tidy import fed_inputs
from d2py.graph import card_of, describe, fold_input
from d2py.quant import report
from d2py.quant.generated import generate_image
from d2py.runtime import Model, TensorSpec
from d2py.runtime.host import host_cpu
from d2py.runtime.linker import find_compiler
from d2py.runtime.threads import check_threads
from d2py.taps import Feeds
from d2py.utils.file import atomic_write

CHECKS = 4  # how many inputs the result is checked on


def compile_file(options: Namespace, progress: Callable[[str], None]) -> str:
    """Writes `options.output`, only if it passes the check. Returns the report."""
    precision, output = "bf16" if options.bf16 else "fp32", options.output
    isas = instruction_sets(options.target or [None], options.bf16)
    check_threads(options.threads)
    find_compiler(isas[0].cpu)
    if output.is_dir() or (
        output.exists() and options.model.exists() and output.samefile(options.model)
    ):
        raise InputError(f"-o {output} is a folder, or the model itself. Name a new file.")
    dataset = read_dataset(options.data, "val") if options.data else None
    photos = _calibration_photos(options, dataset)

    with atomic_write(output) as draft:
        progress(f"Importing {options.model}")
        sources = [read_onnx(options.model, s) for s in _shape_sets(options.model, options.shape)]
        floats = mods = [d2py.load(source) for source in sources]
        spec = stated_spec(options, card_of(mods[0]).spec, _inputs(mods[0]))
        if not spec and (photos or options.int8 or options.pixels):
            raise InputError(UNKNOWN_INPUT)
        mods = [_described(mod, spec, dataset, options) for mod in mods]
        if dataset:  # a mistake in the labels should not wait for the build
            dataset.labels(card_of(mods[0]).task or "detect", card_of(mods[0]).names)
        if options.int8:
            mods = _quantized(mods, spec, spread(photos, options.count), progress)
        targets = ", ".join(isa.name for isa in isas)
        progress(f"Building for {targets}")
        d2py.build(mods, options.target, options.threads, precision=precision).save(draft)

        runnable = [isa.name for isa in isas if not host_cpu().lacks(isa.cpu)]
        progress("Checking" if runnable else "Building for this CPU too, to check")
        models = [Model.load(draft, target=name) for name in runnable]
        models = models or [d2py.build(mods, None, options.threads, precision=precision)]
        samples, kind = _samples(photos, spec, options)
        lines = []
        for model in models:
            for mod, original, source in zip(mods, floats, sources, strict=True):
                feeds = list(zip(*(_feeds(_inputs(m), spec, samples) for m in (mod, original))))
                shapes = " and ".join(str(tensor.shape) for tensor in _inputs(original))
                lines.append(f"Against the source, on {kind}, for {shapes} on {model.target}:")
                lines += check(model, mod, source, feeds, options)
                if runnable:
                    lines.append(_timing(model, feeds[0][0]))
        if others := ", ".join(isa.name for isa in isas if isa.name not in runnable):
            lines.append(f"This CPU cannot run the {others} code. Check and time it on its own.")
        if dataset:
            progress(f"Scoring on {len(dataset.photos)} photos")
            reference = Source(sources, list(map(_inputs, floats)))
            lines += score(models[-1], reference, dataset, "int8" if options.int8 else precision)
    size = output.stat().st_size / 1e6
    return "\n".join([f"Wrote {output} ({size:.3g} MB, for {targets})", f"  {models[-1]}", *lines])


def _calibration_photos(options: Namespace, dataset: Dataset | None) -> list[Path]:
    """They also feed the check against the source."""
    if options.calibrate:
        return photo_files(options.calibrate)
    if not (dataset and options.int8):
        return dataset.photos if dataset else []
    try:
        return read_dataset(options.data, "train").photos
    except InputError as error:  # a machine that deploys often has only the validation photos
        warnings.warn(f"Calibrating on the photos that are scored. {error}", stacklevel=1)
        return dataset.photos


def _shape_sets(path: Path, shapes: list[tuple[str | None, tuple]]) -> list[dict[str, tuple]]:
    """The inputs' shapes for each module. Those without a name go to the inputs in turn."""
    names = [f"input{index}" for index in range(len(shapes))]  # PyTorch takes any names
    if not all(name for name, _ in shapes):
        try:
            graph = onnx.load(path, format="protobuf", load_external_data=False).graph
            names = [value.name for value in fed_inputs(graph)] or names
        except (DecodeError, OSError):
            pass  # not ONNX; read_onnx says what else it is
    given: dict[str, list[tuple]] = {}
    for index, (name, shape) in enumerate(shapes):
        given.setdefault(name or names[index % len(names)], []).append(shape)
    count = max(map(len, given.values()), default=1)
    if any(len(each) not in (1, count) for each in given.values()):
        raise InputError(f"Give each input one --shape, or {count} like the others.")
    sets = [{name: each[i % len(each)] for name, each in given.items()} for i in range(count)]
    return [each for index, each in enumerate(sets) if each not in sets[:index]]


def _inputs(mod: tvm.IRModule) -> tuple[TensorSpec, ...]:
    return signature_of(mod).inputs


def _described(
    mod: tvm.IRModule, spec: InputSpec | None, dataset: Dataset | None, options: Namespace
) -> tvm.IRModule:
    """The module with all that the options and the data set say of it."""
    card, entries, image = card_of(mod), stated_entries(options), _inputs(mod)[0]
    if dataset:
        scores = signature_of(mod).outputs[0].shape
        if len(scores) == 2 and not card.task:
            entries.setdefault("task", "classify")
        names_all = dataset.source.is_file() or len(dataset.names) == scores[1]
        if names_all and dataset.names and are_unnamed(card.names):
            entries.setdefault("names", dataset.names)
    # A card knows float inputs with the channels first, and pixels with the channels last.
    if spec and (dataset or is_channels_last(image) == (image.dtype == "uint8")):
        entries["spec"] = spec
    mod = describe(mod, **entries)
    if options.pixels and spec:
        return fold_input(mod, spec.sized_for(*image))
    return mod


def _quantized(
    mods: list[tvm.IRModule],
    spec: InputSpec | None,
    photos: list[Path],
    progress: Callable[[str], None],
) -> list[tvm.IRModule]:
    if photos:
        progress(f"Quantizing, with {len(photos)} photos")
        mods = d2py.quantize(mods, _feeds(_inputs(mods[0]), spec, photos))
    else:
        progress("Quantizing, with generated images; --data or --calibrate gives it your photos")
        mods = d2py.quantize(mods, spec)
    progress(f"{report(mods[0]).int8_share:.0%} of the multiply-adds run in int8")
    return mods


def _samples(
    photos: list[Path], spec: InputSpec | None, options: Namespace
) -> tuple[Sequence[Photo], str]:
    """The images to check on, and what to call them. Without any, it is random inputs."""
    if photos:
        return spread(photos[::-1], CHECKS), "photos"  # calibration starts at the other end
    if spec and (options.int8 or options.bf16 or options.pixels):
        seeds = range(1000, 1000 + CHECKS)  # not those that calibrate
        return [generate_image(spec.height, spec.width, seed) for seed in seeds], "generated images"
    return [], "random inputs"


def _feeds(
    inputs: tuple[TensorSpec, ...], spec: InputSpec | None, photos: Sequence[Photo]
) -> Iterator[Feeds]:
    """The photos, in batches of the input's size and with its order of axes."""
    if not (spec and photos):
        yield from _noise(inputs)
        return
    ((name, shape, dtype),), channels_last = inputs, is_channels_last(inputs[0])
    height, width = shape[1:3] if channels_last else shape[2:]
    spec = replace(spec, name=name, height=height, width=width)
    if channels_last and dtype == "uint8":
        spec = replace(spec, mean=0, std=1)
    for feeds in spec.batches(photos, batch=shape[0]):
        batch = np.moveaxis(feeds[name], 1, 3) if channels_last else feeds[name]
        yield {name: batch.astype(dtype, copy=False)}


def _noise(inputs: tuple[TensorSpec, ...]) -> Iterator[Feeds]:
    """Floats from 0 to 1, any bytes, and other integers that are 0 or 1, as they may be indices."""
    rng = np.random.default_rng(0)
    highs = {"uint8": 256, "int8": 128, "bool": 2, "int32": 2, "int64": 2}
    for _ in range(CHECKS):
        feeds = {}
        for name, shape, dtype in inputs:
            x = rng.random(shape)
            feeds[name] = np.array(np.floor(highs[dtype] * x) if dtype in highs else x, dtype)
        yield feeds


def _timing(model: Model, feeds: Feeds) -> str:
    low, median, high = 1e3 * np.percentile(model.time(**feeds), [10, 50, 90])
    return f"  {median:.3g} ms a call ({low:.3g} to {high:.3g}), threads: {model.threads}"
