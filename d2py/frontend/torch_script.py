"""TorchScript in the forms that PyTorch's exporters take."""

import io
from collections.abc import Callable
from typing import Any

import torch

from d2py.frontend.torch_attention import UNFUSED
from d2py.frontend.torch_program import Program
from d2py.frontend.torch_writes import tensors_in

aten = torch.ops.aten
SCOPE = "script"  # which `flattened` puts before the name of each layer


class _Flat(torch.nn.Module):
    """Returns a tuple of tensors, whatever they were nested in."""

    def __init__(self, script: Callable[..., Any]) -> None:
        super().__init__()
        self.script = script
        self.training = False

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(tensors_in(self.script(*tensors)))


def flattened(script: torch.jit.ScriptModule, tensors: tuple) -> torch.jit.ScriptModule:
    """The same TorchScript with a flat result, since the older exporter knows no dictionaries."""
    return torch.jit.trace(_Flat(script), tensors, check_trace=False)


def as_program(script: torch.jit.ScriptModule, tensors: tuple) -> Program:
    """The operators of one run, in which all shapes, branches and loops are settled."""
    # A deepcopy would share its graph with the original.
    script = torch.jit.load(io.BytesIO(script.save_to_buffer()), "cpu")
    _make_followable(script.graph)
    # In a function, since torch.export refuses a ScriptModule but records what one runs.
    program = torch.export.export(_Flat(lambda *x: script(*x)), tensors, strict=False)

    # The run does not say which module an operator belongs to, but its weights do.
    owners = {t.data_ptr(): name.split(".")[:-1] for name, t in script.state_dict().items()}
    paths = {
        node: "/".join(owners.get(program.constants[name].data_ptr(), []))
        for node, name in program.graph_signature.inputs_to_lifted_tensor_constants.items()
    }
    for node in program.graph.nodes:
        path = next(filter(None, (paths.get(x.name) for x in node.all_input_nodes)), "")
        node.meta["nn_module_stack"] = {path: (path, "Module")}
        if node.target is aten._convolution.default:  # which only the older exporter knows
            node.target, node.args = aten.convolution.default, node.args[:9]
    program.graph.eliminate_dead_code()  # the script's arithmetic on shapes
    program.graph_module.recompile()
    if any(node.target in UNFUSED for node in program.graph.nodes):
        program = program.run_decompositions(dict(UNFUSED))
    return Program(program)


def _make_followable(graph: torch.Graph) -> None:
    """Rewrites the two things that reach a tensor's memory without an operator."""
    torch._C._jit_pass_inline(graph)
    for node in graph.findAllNodes("prim::data"):
        _replace(graph, node, "x", "x.detach()")
    for node in graph.findAllNodes("aten::tensor") + graph.findAllNodes("aten::as_tensor"):
        kind = node.inputsAt(0).type().annotation_str
        if depth := kind.count("List["):
            result = f"torch.full([], x{depth}, dtype=dtype)"
            for level in reversed(range(depth)):
                result = f"torch.stack([{result} for x{level + 1} in x{level}])"
            _replace(graph, node, f"x0: {kind}, dtype: Optional[int]", result)


def _replace(graph: torch.Graph, node: torch.Node, parameters: str, result: str) -> None:
    """Puts a TorchScript expression of a node's first inputs in its place."""
    body = torch.jit.CompilationUnit(f"def f({parameters}):\n  return {result}\n").f.graph
    with graph.insert_point_guard(node):
        (value,) = graph.insertGraph(body, list(node.inputs())[: len(list(body.inputs()))])
    node.output().replaceAllUsesWith(value)
    node.destroy()
