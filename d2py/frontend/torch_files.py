"""Reading TorchScript and `.pt2` files, without unpickling anything."""

import io
import json
import pickle
import zipfile
from pathlib import Path

import torch
from torch.export import ExportedProgram

from d2py.errors import InputError
from d2py.frontend.reference import summary
from d2py.frontend.resizing import REMEDY
from d2py.frontend.tidy import Shapes, as_shape
from d2py.frontend.torch_exporters import quiet


def read(path: Path, scripted: bool) -> torch.jit.ScriptModule | ExportedProgram:
    """The model in a TorchScript or `.pt2` file."""
    try:
        with quiet(), path.open("rb") as file:
            if scripted:
                return torch.jit.load(file, "cpu")
            if _holds_only_tensors(path):
                return torch.export.load(file)
    except Exception as error:
        raise InputError(
            f"PyTorch cannot read {path}: {summary(error)}. Export it again, with this version."
        ) from error
    raise InputError(
        f"{path} holds pickled objects or compiled code, which d2py never opens. "
        "If you trust it, pass torch.export.load(path)."
    )


def check_size(path: Path, metadata: dict[str, str], shapes: Shapes) -> None:
    """Ultralytics' TorchScript runs on any size with as many anchors, but holds those of one."""
    size, is_dynamic = metadata.get("imgsz"), "'dynamic': True" in metadata.get("args", "")
    if size is None or is_dynamic or metadata.get("task") in ("classify", None):
        return
    for name, given in shapes.items():
        if str(list(as_shape(name, given)[2:])) != size:
            raise InputError(
                f"{path} holds the anchors of a {size} input, and would give wrong "
                f"boxes at {as_shape(name, given)}. {REMEDY}"
            )


def _holds_only_tensors(path: Path) -> bool:
    """Whether a `.pt2` file loads without the unpickling that PyTorch falls back on."""
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if "/data/sample_inputs/" in name:
                try:
                    if data := archive.read(name):
                        torch.load(io.BytesIO(data), weights_only=True)
                except pickle.UnpicklingError:
                    return False
            elif name.endswith("_config.json"):
                for entry in json.loads(archive.read(name))["config"].values():
                    if entry["use_pickle"] or "_obj_" in entry["path_name"]:
                        return False
            elif name.endswith(".pt") or "/aotinductor/" in name:
                return False
    return True
