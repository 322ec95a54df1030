"""PyTorch's two ONNX exporters, with their known faults mended."""

import copy
import inspect
import io
import logging
import re
import warnings
from ast import literal_eval
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any
from unittest import mock

import onnx
import torch
from torch.onnx._internal.torchscript_exporter import symbolic_opset10
from torch.onnx._internal.torchscript_exporter.registration import registry
from torch.utils import _pytree as pytree

from d2py.errors import UnsupportedError
from d2py.frontend.tidy import name_nodes
from d2py.frontend.torch_program import Program

OPSET = 20


@contextmanager
def quiet() -> Iterator[None]:
    """Hides PyTorch's logs and warnings."""
    disabled = logging.root.manager.disable
    logging.disable()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stderr(io.StringIO()),
            mock.patch.object(torch._C, "_jit_onnx_log"),  # prints the whole graph on a failure
        ):
            yield
    finally:
        logging.disable(disabled)


def copy_of(module: torch.nn.Module) -> torch.nn.Module:
    """A copy on the CPU, since `forward` may change its module: YOLO's caches its anchors."""
    computed = {  # deepcopy refuses tensors with a gradient history, which such caches hold
        id(value): value.detach().clone()
        for part in module.modules()
        for value in pytree.tree_leaves(vars(part))
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    return copy.deepcopy(module, computed).cpu()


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


def _average_pool(rank: int) -> Callable[..., Any]:
    """Both exporters drop `divisor_override`."""
    pool = registry.get_function_group(f"aten::avg_pool{rank}d").get(OPSET)

    def symbolic(graph: Any, x: Any, kernel: Any, *options: Any) -> Any:
        *window, include_pad, divisor = options
        if divisor.node().mustBeNone():
            return pool(graph, x, kernel, *window, include_pad)
        sizes, divisor = (value.node().t("value") for value in (kernel, divisor))
        factor = graph.op("Constant", value_t=sizes.expand(rank).prod() / divisor)
        return graph.op("Mul", pool(graph, x, kernel, *window, 1), factor)

    return symbolic


@contextmanager
def _mended() -> Iterator[None]:
    """Replaces the tracer's faulty translations, for one export."""
    mends = {
        "aten::avg_pool2d": _average_pool(2),
        "aten::avg_pool3d": _average_pool(3),
        # The tracer's own `//` rounds towards zero.
        "aten::floor_divide": symbolic_opset10._floor_divide,
        "aten::floordiv": symbolic_opset10._floor_divide,
    }
    for name, symbolic in mends.items():
        torch.onnx.register_custom_op_symbolic(name, symbolic, OPSET)
    try:
        yield
    finally:
        for name in mends:
            torch.onnx.unregister_custom_op_symbolic(name, OPSET)


@_mended()
def trace(module: torch.nn.Module, inputs: dict, outputs: list[str]) -> onnx.ModelProto:
    """The older exporter, which records one run."""
    with torch.no_grad():
        copy_of(module)(*(tensor.as_subclass(_Watched) for tensor in arguments(inputs)))
    torch.onnx.export(
        copy_of(module),
        arguments(inputs),
        file := io.BytesIO(),
        input_names=list(inputs),
        output_names=outputs,
        opset_version=OPSET,
        dynamo=False,
        training=torch.onnx.TrainingMode.PRESERVE,
        do_constant_folding=False,  # keeps each batch norm a layer of its own
    )
    return onnx.load_from_string(file.getvalue())


def capture(module: torch.nn.Module, inputs: dict, outputs: list[str]) -> onnx.ModelProto:
    """The newer exporter, which goes through `torch.export`."""
    if isinstance(module, torch.jit.ScriptModule):
        raise UnsupportedError("it takes no TorchScript; pass the original nn.Module")
    program = module.program if isinstance(module, Program) else copy_of(module)
    options = {"input_names": list(inputs), "output_names": outputs, "opset_version": OPSET}
    model = torch.onnx.export(program, arguments(inputs), verbose=False, **options).model_proto
    for node in model.graph.node:  # name each node after its module, as a trace does
        notes = {note.key: note.value for note in node.metadata_props}
        scopes = literal_eval(notes.get("pkg.torch.onnx.name_scopes", "[]"))
        node.name = "/".join(["", *filter(None, scopes[-2:-1]), node.op_type])
    name_nodes(model.graph)
    return model
