"""An ExportedProgram in the form of a module, which PyTorch's tracer can run."""

import copy
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from d2py.errors import InputError
from d2py.frontend.tidy import Shapes, as_shape, dynamic_axis_error

TRAINING = "is in training mode, where batch norm and dropout differ. Call model.eval() first."


class Program(torch.nn.Module):
    """An ExportedProgram as a module that takes its tensors in order, and can be traced."""

    def __init__(self, program: ExportedProgram) -> None:
        super().__init__()
        self.program, self.inner = program, program.module(check_guards=False)
        for node in program.graph.nodes:
            declared = getattr(getattr(node.target, "_schema", None), "arguments", [])
            given = dict(zip([argument.name for argument in declared], node.args))
            if given.get("train") or (given.get("training") and given.get("running_mean")):
                raise InputError(f"The program's node {node.name!r} {TRAINING} Then export again.")
            if declared and declared[0].is_write and _is_orphan(node, program):
                raise InputError(
                    f"The program has lost the tensor that its node {node.name!r} writes to, as "
                    "happens with `.data`. Pass the nn.Module, or use `detach()` and export again."
                )

    def examples(self, shapes: Shapes) -> Shapes:
        """An example of each input, under the name and in the shape that `shapes` may give it."""
        graph, names = self.program.graph, self.program.graph_signature.user_inputs
        nodes = [n for n in graph.find_nodes(op="placeholder") if n.name in names and _is_tensor(n)]
        if shapes and len(shapes) != len(nodes):
            raise InputError(f"In `shapes`, give all of the inputs {nodes}, in that order.")
        examples = {}
        for node, name in zip(nodes, shapes or [node.name for node in nodes], strict=True):
            value = node.meta["val"]
            sizes = [size if isinstance(size, int) else str(size) for size in value.shape]
            if not shapes and any(isinstance(size, str) for size in sizes):
                raise dynamic_axis_error(name, sizes)
            shape = as_shape(name, shapes.get(name, sizes))
            if len(shape) != len(sizes) or any(
                isinstance(old, int) and old != new for old, new in zip(sizes, shape)
            ):
                raise InputError(f"The program fixes {name!r} at {sizes}. Export it at {shape}.")
            examples[name] = torch.zeros(shape, dtype=value.dtype)
        return examples

    def forward(self, *tensors: torch.Tensor) -> Any:
        rest = iter(tensors)
        nodes = self.inner.graph.find_nodes(op="placeholder")
        known = {node: next(rest) if _is_tensor(node) else node.meta["val"] for node in nodes}
        flat = _Scoped(self.inner).run(initial_env=known, enable_io_processing=False)
        return pytree.tree_unflatten(flat, self.program.call_spec.out_spec)

    def __deepcopy__(self, memo: dict) -> "Program":
        result = copy.copy(self)
        result._modules = copy.deepcopy(self._modules, memo)
        return result


def _is_orphan(write: torch.fx.Node, program: ExportedProgram) -> bool:
    """Whether a node writes to a constant of the program, which nothing reads."""
    target, constants = write.args[0], program.graph_signature.inputs_to_lifted_tensor_constants
    if not isinstance(target, torch.fx.Node) or write.users:
        return False
    while len(target.users) == 1 and target.all_input_nodes:  # back through views
        target = target.all_input_nodes[0]
    return len(target.users) == 1 and constants.get(target.name, "").startswith("lifted_tensor")


def _is_tensor(node: torch.fx.Node) -> bool:
    return torch.is_tensor(node.meta.get("val"))


class _Scoped(torch.fx.Interpreter):
    """Runs a graph, and tells the tracer which module each of its nodes came from."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.aten.lift_fresh_copy.default:  # which the tracer does not know
            return args[0].clone()
        return super().call_function(target, args, kwargs)

    def run_node(self, node: torch.fx.Node) -> Any:
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
        if not (paths and (tracer := torch._C._get_tracing_state())):
            return super().run_node(node)
        tracer.push_scope(f"Module::{paths[-1]}")
        try:
            return super().run_node(node)
        finally:
            tracer.pop_scope()
