"""The converters from ONNX operators to Relax: TVM's own where they are right, and ours."""

from d2py.frontend.converters import (
    arithmetic,
    layers,
    movement,
    quantized,
    recurrent,
    resize,
    windows,
)
from d2py.frontend.converters.table import ADVICE, CONVERTERS, EXPANDED, FOLDED, OWN_SHAPE, stock

__all__ = [
    "ADVICE",
    "CONVERTERS",
    "EXPANDED",
    "FOLDED",
    "OWN_SHAPE",
    "arithmetic",
    "layers",
    "movement",
    "quantized",
    "recurrent",
    "resize",
    "stock",
    "windows",
]
