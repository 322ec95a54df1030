"""Import, inspect, quantize and compile vision models with Apache TVM."""

from contextlib import nullcontext
from importlib import import_module
from typing import TYPE_CHECKING, Any

from d2py.errors import Error, needs_full_install
from d2py.utils.imports import without_torch

if TYPE_CHECKING:
    from d2py.accel import partition
    from d2py.comparison import compare
    from d2py.cpu import build
    from d2py.export import to_onnx, to_torch
    from d2py.frontend import load
    from d2py.graph import extract, optimize
    from d2py.quant import quantize
    from d2py.runtime import Model

# Each step is imported on first use, so that running a saved model needs neither onnx nor torch.
_HOMES = {
    "Model": "runtime",
    "build": "cpu",
    "compare": "comparison",
    "extract": "graph",
    "load": "frontend",
    "optimize": "graph",
    "partition": "accel",
    "quantize": "quant",
    "to_onnx": "export",
    "to_torch": "export",
}
__all__ = [
    "Error",
    "Model",
    "build",
    "compare",
    "extract",
    "load",
    "optimize",
    "partition",
    "quantize",
    "to_onnx",
    "to_torch",
]


def __getattr__(name: str) -> Any:
    if name in ("data", "vision", *_HOMES.values()):
        return import_module(f"d2py.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'd2py' has no attribute {name!r}")
    imports = nullcontext() if _HOMES[name] == "export" else without_torch()
    with needs_full_install(f"d2py.{name}"), imports:
        step = getattr(import_module(f"d2py.{_HOMES[name]}"), name)
    globals()[name] = step  # PyTorch must not be hidden again, when other threads may import it
    return step


def __dir__() -> list[str]:
    return __all__
