"""IRModule to IRModule: names, patterns, optimization and extraction."""

from d2py.graph.extract import extract
from d2py.graph.names import input_names, layer_name, layers, output_names

__all__ = ["extract", "input_names", "layer_name", "layers", "output_names"]
