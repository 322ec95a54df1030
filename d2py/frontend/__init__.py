"""ONNX and PyTorch to IRModule. Every source becomes ONNX, so there is one importer to trust."""

from collections.abc import Mapping

import tvm

from d2py.frontend.cards import described
from d2py.frontend.converters import CONVERTERS, stock
from d2py.frontend.importer import import_graph
from d2py.frontend.node import Converter, Node
from d2py.frontend.reference import run_onnx
from d2py.frontend.sources import Source, read_onnx
from d2py.frontend.tidy import Shapes

__all__ = ["CONVERTERS", "Node", "Source", "load", "read_onnx", "run_onnx", "stock"]


def load(
    source: Source,
    shapes: Shapes | None = None,
    *,
    converters: Mapping[str, Converter] | None = None,
) -> tvm.IRModule:
    """Imports a model with its weights and names, or raises a `d2py.Error` that says why not.

    `source` is the path of an ONNX, `.pt2` or TorchScript file, an `onnx.ModelProto`, an
    `nn.Module`, an `ExportedProgram` or a `ScriptModule`. `shapes` maps input names to shapes,
    where the source leaves them open or fixes others; a graph that depends on the sizes that it
    fixes is refused. For PyTorch it names the arguments in order, and an example array in place of
    a shape sets the dtype too. `converters` maps ONNX operator types to functions from a `Node` to
    a Relax expression, and takes precedence over d2py's own. What an export by Ultralytics or by
    `to_onnx` says about itself becomes the module's `Card`.

    Taught in :doc:`/doc/frontends/onnx` and :doc:`/doc/frontends/pytorch`.
    """
    model = read_onnx(source, shapes)
    return described(import_graph(model, converters or {}), model)
