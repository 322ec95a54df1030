"""PyTorch to ONNX."""

import io
import warnings
from pathlib import Path

import onnx
import torch

from d2py.errors import InputError
from d2py.frontend.shapes import Shapes, as_shape


def read(path: Path, scripted: bool):
    return torch.jit.load(path, "cpu") if scripted else torch.export.load(path)


def export(source, shapes: Shapes) -> onnx.ModelProto:
    if any(module.training for module in source.modules()):
        raise InputError("The module is in training mode. Call model.eval() first.")
    args = tuple(torch.randn(as_shape(name, shape)) for name, shape in shapes.items())
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            source, args, file, input_names=list(shapes), dynamo=False, do_constant_folding=False
        )
    return onnx.load_from_string(file.getvalue())
