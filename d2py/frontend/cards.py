"""The card in an ONNX model's metadata: as `to_onnx` writes it, or from Ultralytics' entries."""

import ast
import json
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import tvm

from d2py.data import Card, InputSpec
from d2py.frontend.tidy import fed_inputs
from d2py.graph.describe import describe
from d2py.graph.names import with_metadata

METADATA_KEY = "d2py"
_LONGEST = 1_000_000  # characters; the names of 21,000 classes take 600,000
# What text that is not as expected can raise. d2py's InputError is a ValueError.
_ODD = (ValueError, TypeError, LookupError, SyntaxError, RecursionError, MemoryError)


def described(mod: tvm.IRModule, source: onnx.ModelProto) -> tvm.IRModule:
    """`mod` with the first reading of its source's metadata that fits it, if any does."""
    entries = {entry.key: entry.value for entry in source.metadata_props}
    with suppress(*_ODD):
        for metadata in _readings(entries):
            with suppress(*_ODD):
                return describe(with_metadata(mod, metadata))
    return mod


def usual_shapes(source: onnx.ModelProto) -> dict[str, tuple[int, ...]]:
    """For an input whose sizes Ultralytics left open: one photo of the size that it was given."""
    entries = {entry.key: entry.value for entry in source.metadata_props}
    with suppress(*_ODD):
        (image,), (height, width) = fed_inputs(source.graph), _literal(entries, "imgsz")
        sizes = zip(image.type.tensor_type.shape.dim, (1, 3, height, width), strict=True)
        if entries["author"] == "Ultralytics":
            return {image.name: tuple(size.dim_value or int(usual) for size, usual in sizes)}
    return {}


def script_metadata(path: Path) -> dict[str, str]:
    """The entries that Ultralytics keeps in a TorchScript file, as it writes them into ONNX."""
    with suppress(*_ODD, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/extra/config.txt"))
        with archive.open(name) as file:
            entries = dict(json.loads(file.read(_LONGEST)))
        if entries["author"] == "Ultralytics":
            return {key: str(value) for key, value in entries.items()}
    return {}


def _readings(entries: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    if METADATA_KEY in entries:
        yield dict(json.loads(entries[METADATA_KEY]))
    if entries.get("author") != "Ultralytics":
        return
    spec = InputSpec(mode="L" if entries.get("channels") == "1" else "RGB")
    card = Card(
        entries["task"],
        _literal(entries, "names") or (),
        spec,
        None,
        _literal(entries, "kpt_shape"),
    )
    if card.task == "classify":
        height, width = _literal(entries, "imgsz")
        crop = 1.0 if height == width else None
        spec = replace(spec, crop=crop, stretch=crop is None, resample="bilinear")
        yield replace(card, spec=spec, layout="probabilities").to_dict()
        return
    for layout in _likely_layouts(entries):
        fitted = replace(spec, stretch=layout.startswith("detr"))
        yield replace(card, spec=fitted, layout=layout).to_dict()


def _likely_layouts(entries: Mapping[str, str]) -> list[str]:
    """Best first. Older exports name neither their head nor whether it is end to end."""
    if entries.get("head") == "RTDETRDecoder":
        return ["detr", "detr-scores"]
    if "head" not in entries and re.search("rt-?detr", entries.get("description", ""), re.I):
        return ["detr-scores", "detr"]
    if entries.get("end2end") == "True" or "'nms': True" in entries.get("args", ""):
        return ["nms-free"]
    return ["anchor-free", "nms-free", "detr-scores"]


def _literal(entries: Mapping[str, str], key: str) -> Any:
    """A list, map or number as Python prints it. No code is run."""
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(entries.get(key, "None")[:_LONGEST])
