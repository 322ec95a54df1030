"""IRModule to IRModule: names, patterns, optimization and extraction."""

from d2py.graph.describe import card_of, describe
from d2py.graph.extract import extract
from d2py.graph.names import (
    input_names,
    layer_name,
    layers,
    output_names,
)
from d2py.graph.optimize import optimize
from d2py.graph.pixels import fold_input

__all__ = [
    "card_of",
    "describe",
    "extract",
    "fold_input",
    "input_names",
    "layer_name",
    "layers",
    "optimize",
    "output_names",
]
