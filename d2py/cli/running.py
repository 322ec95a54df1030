"""What `d2py val` and `d2py predict` do. They need no compiler."""

import json
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace

from tqdm import tqdm

from d2py.cli.description import UNKNOWN_INPUT, stated_entries, stated_spec
from d2py.data import Card, Frame
from d2py.errors import InputError
from d2py.runtime import Model
from d2py.vision import Detections, Detector, evaluate, save_drawings, to_record
from d2py.vision.drawing import name_of
from d2py.vision.scores import printable
from d2py.vision.streaming import Result

_SOURCES = (".onnx", ".pt", ".pt2", ".pth", ".torchscript")


def validate(options: Namespace) -> None:
    scores = evaluate(_detector(options), options.data, options.split, sys.stderr.isatty())
    print(json.dumps(scores.as_dict()) if options.json else scores)


def predict(options: Namespace) -> None:
    detector = replace(_detector(options), confidence=options.confidence)
    with closing(detector.stream(options.sources, sys.stderr.isatty())) as results:
        printed = _printed(results, detector, options.json)
        if options.output:
            files = save_drawings(printed, options.output, detector.names)
            print(f"Drew {len(files)} file(s) into {options.output}", file=sys.stderr)
        else:
            for _ in printed:
                pass


def _detector(options: Namespace) -> Detector:
    if options.file.suffix.lower() in _SOURCES:
        raise InputError(
            f"{options.file} is named like a model that is not compiled yet. Pass the .so file "
            "that `d2py compile` makes of it."
        )
    model = Model.load(options.file, options.threads)
    card = Card.from_dict(model.metadata)
    if not (spec := stated_spec(options, card.spec, model.inputs)):
        raise InputError(f"{options.file}: {UNKNOWN_INPUT}")
    if card.spec and model.inputs[0].dtype == "uint8" and (options.mean or options.std):
        raise InputError(
            f"{options.file} takes pixels, so --mean and --std are built into it. To change them, "
            "compile it again."
        )
    return Detector(model, card.updated(spec=spec, **stated_entries(options)), iou=options.iou)


def _printed(results: Iterable[Result], detector: Detector, as_json: bool) -> Iterator[Result]:
    """Prints each result as it passes: a line for a frame in JSON, and otherwise for a file."""
    totals: Counter[str] = Counter()
    for frame, found in results:
        if as_json:
            _print(json.dumps(to_record(frame, found, detector.names)))
        else:
            totals.update(_names(found, detector))
            if frame.number is None or frame.last:
                _print(_summary(frame, totals))
                totals.clear()
        yield frame, found


def _names(found: Detections, detector: Detector) -> list[str]:
    classes = found.classes[:1] if found.whole_photo else found.classes
    return [name_of(index, detector.names) for index in classes.tolist()]


def _summary(frame: Frame, totals: Counter[str]) -> str:
    counts = ", ".join(f"{count} {name}" for name, count in totals.most_common()) or "nothing"
    frames = "" if frame.number is None else f", over {frame.number + 1} frames"
    return printable(f"{frame.source}: {counts}{frames}")


def _print(line: str) -> None:
    with tqdm.external_write_mode():  # above the progress bar
        print(line, flush=True)
