"""The converters from ONNX operators to Relax: TVM's own where they are right, and ours."""

from d2py.frontend.converters import (  # noqa: F401 - importing a module registers its converters
    arithmetic,
    layers,
    movement,
    quantized,
    recurrent,
    resize,
    windows,
)
from d2py.frontend.converters.table import ADVICE, CONVERTERS, EXPANDED, FOLDED, OWN_SHAPE, stock

__all__ = ["ADVICE", "CONVERTERS", "EXPANDED", "FOLDED", "OWN_SHAPE", "stock"]
