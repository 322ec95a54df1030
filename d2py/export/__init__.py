"""IRModule to PyTorch and ONNX. Taught in :doc:`/doc/accelerators/export`."""

from d2py.export.onnx import to_onnx
from d2py.export.operators import OPERATORS
from d2py.export.pytorch import to_torch
from d2py.export.source import save_source

__all__ = ["OPERATORS", "save_source", "to_onnx", "to_torch"]
