"""PyTorch's two ONNX exporters."""

import copy
import inspect
import io
import logging
import re
import warnings
from ast import literal_eval
from collections.abc import Iterator
from contextlib import ContextDecorator, contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import onnx
import torch
from torch.overrides import TorchFunctionMode

from d2py.errors import UnsupportedError
from d2py.frontend.tidy import name_nodes
from d2py.frontend.torch_program import Program
from d2py.frontend.torch_script import SCOPE, flattened
from d2py.frontend.torch_translations import OPSET, for_capture, for_tracer
from d2py.frontend.torch_writes import loses_writes, tensors_in


@contextmanager
def quiet() -> Iterator[None]:
    """Hides PyTorch's logs and warnings."""
    disabled, log = logging.root.manager.disable, torch._C._jit_onnx_log
    logging.disable()
    # On a failure the tracer prints the whole graph, from C++, past Python's streams. PyTorch turns
    # that log on for each export, whatever `verbose` says, so only replacing the function stops it.
    torch._C._jit_onnx_log = lambda *_: None
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        torch._C._jit_onnx_log = log
        logging.disable(disabled)


def copy_of(module: torch.nn.Module) -> torch.nn.Module:
    """A copy on the CPU, since `forward` may change its module: YOLO's caches its anchors."""
    computed = {  # deepcopy refuses tensors with a gradient history, which such caches hold
        id(value): value.detach().clone()
        for part in module.modules()
        for value in tensors_in([v for v in vars(part).values() if not _is_empty(v)])
        if not value.is_leaf
    }
    return copy.deepcopy(module, computed).cpu()


def _is_empty(value: Any) -> bool:
    """Each module has a dozen empty tables of hooks, which are slow to search."""
    return isinstance(value, dict | set) and not value


def arguments(inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """Copies of the inputs, since `forward` may work in place."""
    return tuple(tensor.clone() for tensor in inputs.values())


class _Watched(torch.Tensor):
    """Marks what depends on the input. A trace would freeze any such value that reaches Python."""

    EXITS = re.compile(
        "__(array|bool|float|index|int)__|item|numpy|tolist|allclose|equal|is_nonzero"
    )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if cls.EXITS.fullmatch(getattr(func, "__name__", "")):
            caller = next(f for f in inspect.stack(0)[1:] if torch.__path__[0] not in f.filename)
            where = f"line {caller.lineno} of {Path(caller.filename).name}"
            raise UnsupportedError(f"Python code depends on a tensor's values, in {where}")
        return super().__torch_function__(func, types, args, kwargs)


@for_tracer()
def trace(module: torch.nn.Module, inputs: dict, outputs: list[str]) -> onnx.ModelProto:
    """The older exporter, which records one run."""
    with torch.no_grad():
        copy_of(module)(*(tensor.as_subclass(_Watched) for tensor in arguments(inputs)))
    if loses_writes(copy_of(module), arguments(inputs)):
        raise UnsupportedError("it would lose a write in place, to memory that two tensors share")
    is_script = isinstance(module, torch.jit.ScriptModule)
    file = io.BytesIO()
    torch.onnx.export(
        flattened(copy_of(module), arguments(inputs)) if is_script else copy_of(module),
        arguments(inputs),
        file,
        input_names=list(inputs),
        output_names=outputs,
        opset_version=OPSET,
        dynamo=False,
        training=torch.onnx.TrainingMode.PRESERVE,
        do_constant_folding=False,  # keeps each batch norm a layer of its own
    )
    model = onnx.load_from_string(file.getvalue())
    if is_script:
        for node in model.graph.node:
            node.name = node.name.removeprefix(f"/{SCOPE}")
    return model


def capture(module: torch.nn.Module, inputs: dict, outputs: list[str]) -> onnx.ModelProto:
    """The newer exporter, which goes through `torch.export`."""
    if isinstance(module, Program):
        program = module.program
    else:
        program = copy_of(module)
        program.forward = _DataAsDetach()(program.forward)
    options = {"input_names": list(inputs), "output_names": outputs, "opset_version": OPSET}
    exported = torch.onnx.export(
        program,
        arguments(inputs),
        verbose=False,
        custom_translation_table=for_capture(),
        optimize=False,  # keeps each batch norm a layer of its own
        **options,
    )
    model = exported.model_proto
    for node in model.graph.node:  # name each node after its module, as a trace does
        notes = {note.key: note.value for note in node.metadata_props}
        noted = literal_eval(notes.get("pkg.torch.onnx.name_scopes", "[]"))
        paths = [path for path in noted[:-1] if path]  # the last is the node's own name
        scopes = paths[-1:] if isinstance(module, Program) else map(_last_name, paths)
        node.name = "/".join(["", *scopes, node.op_type])
    name_nodes(model.graph)
    return model


class _DataAsDetach(TorchFunctionMode, ContextDecorator):
    """torch.export cannot follow `.data`, which without gradients is the same as `detach()`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.data.__get__:
            return args[0].detach()
        if func == torch.Tensor.data.__set__:
            return args[0].detach().copy_(args[1])
        return func(*args, **(kwargs or {}))


def _last_name(path: str) -> str:
    """What a trace calls a module: "features.0" for "backbone.features.0"."""
    return re.sub(r".*\.(?=[^.]*[^.\d])", "", path)
