"""Any source as one tidy ONNX model, and what to tell the user if it is none."""

import os
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Union

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from d2py.errors import InputError, UnsupportedError
from d2py.frontend.cards import script_metadata, usual_shapes
from d2py.frontend.tidy import ONNX_DOMAINS, Shapes, fix_inputs, name_nodes, order_nodes

if TYPE_CHECKING:
    import torch

Source = Union[str, os.PathLike, onnx.ModelProto, "torch.nn.Module", "torch.export.ExportedProgram"]
OLDEST_OPSET = 7


def read_onnx(source: Source, shapes: Shapes | None = None) -> onnx.ModelProto:
    """The ONNX model that `d2py.load` imports for these arguments. Its nodes are the layers.

    Taught in :doc:`/doc/frontends/onnx`.
    """
    shapes = {} if shapes is None else shapes
    if not isinstance(shapes, Mapping):
        raise InputError("`shapes` maps input names to shapes, as in {'x': (1, 3, 224, 224)}.")
    if isinstance(source, str | os.PathLike):
        model = _read_file(Path(source).expanduser(), shapes)
    elif isinstance(source, onnx.ModelProto):
        model = onnx.ModelProto()
        model.CopyFrom(source)
    elif (torch := sys.modules.get("torch")) and isinstance(
        source, torch.nn.Module | torch.export.ExportedProgram
    ):
        from d2py.frontend import pytorch

        model = pytorch.export(source, shapes)
    else:
        raise InputError(
            f"Cannot load a {type(source).__name__}. Pass a path, an onnx.ModelProto, an nn.Module "
            "(with its state dict loaded), an ExportedProgram or a ScriptModule."
        )
    if not model.graph.output:
        raise InputError("The ONNX model has no outputs. Export it again.")
    if any(map(onnx.external_data_helper.uses_external_data, model.graph.initializer)):
        raise InputError("The model's external data is not loaded. Pass the path of its file.")
    if not OLDEST_OPSET <= opset_of(model) <= onnx.defs.onnx_opset_version():
        raise UnsupportedError(
            f"The model uses opset {opset_of(model)}. Export or convert it to one from "
            f"{OLDEST_OPSET} to {onnx.defs.onnx_opset_version()}."
        )
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    fix_inputs(model.graph, shapes or usual_shapes(model))
    order_nodes(model.graph)
    name_nodes(model.graph)
    return model


def opset_of(model: onnx.ModelProto) -> int:
    """The version of ONNX's own operators that the model uses."""
    versions = (entry.version for entry in model.opset_import if entry.domain in ONNX_DOMAINS)
    return max(versions, default=OLDEST_OPSET)


def _read_file(path: Path, shapes: Shapes) -> onnx.ModelProto:
    """Tells the formats apart by content: `.pt` names both TorchScript and pickles."""
    try:
        with path.open("rb") as file:
            head = file.read(64)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer. Fetch the model with `git lfs pull`.")
    damaged = InputError(
        f"{path} is truncated, or is not an ONNX, .pt2 or TorchScript model. "
        "Download or export it again."
    )
    pickled = InputError(
        f"{path} is a pickled checkpoint, which d2py never opens, since a pickle can run any code. "
        "If you trust it, restore the model with its own library and pass the nn.Module, or export "
        "it with torch.onnx.export (for Ultralytics: YOLO(path).export(format='onnx'))."
    )
    if head.startswith(b"\x80"):
        raise pickled
    if head.startswith(b"PK"):
        try:
            with zipfile.ZipFile(path) as archive:
                members = {name.partition("/")[2] for name in archive.namelist()}
        except zipfile.BadZipFile:
            raise damaged from None
        if not members & {"constants.pkl", "archive_format"}:
            raise pickled if "data.pkl" in members else damaged
        from d2py.frontend import pytorch, torch_files

        metadata = script_metadata(path)
        torch_files.check_size(path, metadata, shapes)
        model = pytorch.export(torch_files.read(path, scripted="constants.pkl" in members), shapes)
        onnx.helper.set_model_props(model, metadata)
        return model
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        raise damaged from None
    if not (model.graph.output and model.opset_import):
        raise damaged
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(
            f"{path} keeps its weights in an external data file, which is missing or incomplete. "
            f"Copy it beside the model, under the name that it was exported with. ({error})"
        ) from None
    return model
