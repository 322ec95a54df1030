"""PyTorch to ONNX. Both of PyTorch's exporters have faults, so each result is run and checked."""

import copy
import inspect
import io
import json
import logging
import pickle
import warnings
import zipfile
from ast import literal_eval
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import torch
from torch.export import ExportedProgram
from torch.onnx._internal.torchscript_exporter.registration import registry
from torch.utils import _pytree as pytree

from d2py.errors import InputError, UnsupportedError
from d2py.frontend.reference import run_onnx, summary
from d2py.frontend.tidy import Shapes, as_shape, dynamic_axis_error, name_nodes

OPSET = 20
TRAINING = "is in training mode, where batch norm and dropout differ. Call model.eval() first."


def read(path: Path, scripted: bool) -> torch.jit.ScriptModule | ExportedProgram:
    """The model in a TorchScript or `.pt2` file."""
    try:
        with _quiet(), path.open("rb") as file:
            if scripted:
                return torch.jit.load(file, "cpu")
            if _holds_only_tensors(path):
                return torch.export.load(file)
    except Exception as error:
        raise InputError(
            f"PyTorch cannot read {path}: {summary(error)}. Export it again, with this version."
        ) from error
    raise InputError(
        f"{path} holds pickled objects or compiled code, which d2py never opens. "
        "If you trust it, pass torch.export.load(path)."
    )


def _holds_only_tensors(path: Path) -> bool:
    """Whether a `.pt2` file loads without the unpickling that PyTorch falls back on."""
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if "/data/sample_inputs/" in name:
                try:
                    if data := archive.read(name):
                        torch.load(io.BytesIO(data), weights_only=True)
                except pickle.UnpicklingError:
                    return False
            elif name.endswith("_config.json"):
                for entry in json.loads(archive.read(name))["config"].values():
                    if entry["use_pickle"] or "_obj_" in entry["path_name"]:
                        return False
            elif name.endswith(".pt") or "/aotinductor/" in name:
                return False
    return True


def export(source: torch.nn.Module | ExportedProgram, shapes: Shapes) -> onnx.ModelProto:
    """An ONNX model that computes what `source` does."""
    if isinstance(source, ExportedProgram):
        module = _Program(source)
        shapes = module.examples(shapes)
    else:
        module = source
        for name, part in module.named_modules():
            if getattr(part, "training", False):  # a frozen ScriptModule has no mode
                raise InputError(f"The module {name or type(part).__name__!r} {TRAINING}")
    if not shapes:
        raise InputError(
            "A PyTorch module does not record its inputs. Name them in argument order, "
            "as in shapes={'images': (1, 3, 224, 224)}."
        )
    failures = []
    with _quiet(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        traced, checked = _inputs(module, shapes), _inputs(module, shapes)
        outputs = _call(module, checked)
        nudged = {n: x * (1 + 1e-6) if x.is_floating_point() else x for n, x in checked.items()}
        nearby = _call(module, nudged)  # shows how far the model magnifies rounding errors
        for exporter in (_trace, _capture):  # the first is ten times faster, the second knows more
            try:
                model = exporter(module, traced, list(outputs))
                _check(model, checked, outputs, nearby)
                return model
            except Exception as error:
                failures.append(summary(error.__cause__ or error))
    raise UnsupportedError(
        f"Neither of PyTorch's exporters translates {type(source).__name__} faithfully. Tracing: "
        f"{failures[0]}. torch.export: {failures[1]}. Rewrite that step, or leave it out."
    )


@contextmanager
def _quiet() -> Iterator[None]:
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


def _copy(module: torch.nn.Module) -> torch.nn.Module:
    """A copy on the CPU, since `forward` may change its module: YOLO's caches its anchors."""
    computed = {  # deepcopy refuses tensors with a gradient history, which such caches hold
        id(value): value.detach().clone()
        for part in module.modules()
        for value in pytree.tree_leaves(vars(part))
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    return copy.deepcopy(module, computed).cpu()


def _inputs(module: torch.nn.Module, shapes: Shapes) -> dict[str, torch.Tensor]:
    """Random inputs. An example of integers is kept, because its values may be indices."""
    usual = next((p.dtype for p in module.parameters() if p.is_floating_point()), torch.float32)
    inputs = {}
    for name, given in shapes.items():
        shape = as_shape(name, given)
        example = torch.as_tensor(given) if hasattr(given, "dtype") else torch.ones(1, dtype=usual)
        is_float = example.is_floating_point()
        inputs[name] = torch.randn(shape).to(example.dtype) if is_float else example.cpu()
    return inputs


def _arguments(inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
    return tuple(tensor.clone() for tensor in inputs.values())  # forward may work in place


def _call(module: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> dict[str, np.ndarray]:
    """The module's outputs, flattened. Those of a dictionary keep their keys."""
    try:
        with torch.no_grad():
            result = _copy(module)(*_arguments(inputs))
        tensors = [t.numpy(force=True) for t in pytree.tree_leaves(result) if torch.is_tensor(t)]
    except Exception as error:
        shapes = {name: tuple(tensor.shape) for name, tensor in inputs.items()}
        raise InputError(
            f"The module does not run on inputs of the shapes {shapes}: {summary(error)}. "
            "Give `shapes` one entry for each argument, in order."
        ) from error
    if not tensors:
        raise InputError("The module must return a tensor, or a tuple, list or dict of tensors.")
    keyed = isinstance(result, dict) and len(result) == len(tensors)
    names = list(map(str, result)) if keyed else [f"output{i}" for i in range(len(tensors))]
    return {f"{n}_out" if n in inputs else n: t for n, t in zip(names, tensors, strict=True)}


class _Watched(torch.Tensor):
    """Marks what depends on the input. A trace would freeze any such value that reaches Python."""

    EXITS = (
        "__array__",
        "__bool__",
        "__float__",
        "__index__",
        "__int__",
        "item",
        "numpy",
        "tolist",
    )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in (*cls.EXITS, "allclose", "equal", "is_nonzero"):
            caller = next(f for f in inspect.stack(0)[1:] if torch.__path__[0] not in f.filename)
            where = f"line {caller.lineno} of {Path(caller.filename).name}"
            raise UnsupportedError(f"Python code depends on a tensor's values, in {where}")
        return super().__torch_function__(func, types, args, kwargs)


@contextmanager
def _divisor_override(rank: int) -> Iterator[None]:
    """Mends average pooling for one export. Both exporters drop its `divisor_override`."""
    name = f"aten::avg_pool{rank}d"
    pool = registry.get_function_group(name).get(OPSET)

    def symbolic(graph: Any, x: Any, kernel: Any, *options: Any) -> Any:
        *window, include_pad, divisor = options
        if divisor.node().mustBeNone():
            return pool(graph, x, kernel, *window, include_pad)
        sizes, divisor = (value.node().t("value") for value in (kernel, divisor))
        factor = graph.op("Constant", value_t=sizes.expand(rank).prod() / divisor)
        return graph.op("Mul", pool(graph, x, kernel, *window, 1), factor)

    torch.onnx.register_custom_op_symbolic(name, symbolic, OPSET)
    try:
        yield
    finally:
        torch.onnx.unregister_custom_op_symbolic(name, OPSET)


@_divisor_override(2)
@_divisor_override(3)
def _trace(module: torch.nn.Module, inputs: dict, outputs: list[str]) -> onnx.ModelProto:
    with torch.no_grad():
        _copy(module)(*(tensor.as_subclass(_Watched) for tensor in _arguments(inputs)))
    torch.onnx.export(
        _copy(module),
        _arguments(inputs),
        file := io.BytesIO(),
        input_names=list(inputs),
        output_names=outputs,
        opset_version=OPSET,
        dynamo=False,
        training=torch.onnx.TrainingMode.PRESERVE,
        do_constant_folding=False,  # keeps each batch norm a layer of its own
    )
    return onnx.load_from_string(file.getvalue())


def _capture(module: torch.nn.Module, inputs: dict, outputs: list[str]) -> onnx.ModelProto:
    if isinstance(module, torch.jit.ScriptModule):
        raise UnsupportedError("it takes no TorchScript; pass the original nn.Module")
    program = module.program if isinstance(module, _Program) else _copy(module)
    options = {"input_names": list(inputs), "output_names": outputs, "opset_version": OPSET}
    model = torch.onnx.export(program, _arguments(inputs), verbose=False, **options).model_proto
    for node in model.graph.node:  # name each node after its module, as a trace does
        notes = {note.key: note.value for note in node.metadata_props}
        scopes = literal_eval(notes.get("pkg.torch.onnx.name_scopes", "[]"))
        node.name = "/".join(["", *filter(None, scopes[-2:-1]), node.op_type])
    name_nodes(model.graph)
    return model


def _check(model: onnx.ModelProto, inputs: dict, outputs: dict, nearby: dict) -> None:
    """Raises unless ONNX Runtime gets from `model` what PyTorch got from the module."""
    for name, tensor in inputs.items():  # a trace drops the inputs that it did not use
        if name not in (value.name for value in model.graph.input):
            element = onnx.helper.np_dtype_to_tensor_dtype(tensor.numpy().dtype)
            value = onnx.helper.make_tensor_value_info(name, element, tensor.shape)
            model.graph.input.insert(list(inputs).index(name), value)
    if any(node.domain for node in model.graph.node) and not model.functions:
        return  # an operator of the user's own, which only their converter knows
    operators = {node.op_type for node in model.graph.node}
    # A rounding error can change a choice, and after a ranking or a quantization, any value.
    share = 0.0 if operators & {"TopK", "QuantizeLinear"} else 1.0
    share *= 0.98 if operators & {"ArgMax", "ArgMin", "Greater", "Less", "Round"} else 1.0
    results = run_onnx(model, {name: tensor.numpy() for name, tensor in inputs.items()})
    for (name, wanted), got in zip(outputs.items(), results, strict=True):
        tolerance = 3e-2 if wanted.dtype == "float16" else 1e-3
        finite = np.isfinite(wanted) & np.isfinite(nearby[name])
        values = wanted[finite].astype(float)
        noise = np.abs(values - nearby[name][finite]).sum()
        margin = (tolerance * np.abs(values).sum() + 50 * noise) / max(values.size, 1) + 1e-7
        if got.shape != wanted.shape or (
            np.isclose(got, wanted, tolerance, margin, equal_nan=True).sum() < share * wanted.size
        ):
            raise UnsupportedError(f"the exported {name!r} differs from PyTorch's")


class _Program(torch.nn.Module):
    """An ExportedProgram as a module that takes its tensors in order, and can be traced."""

    def __init__(self, program: ExportedProgram) -> None:
        super().__init__()
        self.program, self.inner = program, program.module(check_guards=False)
        for node in program.graph.nodes:
            declared = getattr(getattr(node.target, "_schema", None), "arguments", [])
            given = dict(zip([argument.name for argument in declared], node.args))
            if given.get("train") or (given.get("training") and given.get("running_mean")):
                raise InputError(f"The program's node {node.name!r} {TRAINING} Then export again.")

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

    def __deepcopy__(self, memo: dict) -> "_Program":
        result = copy.copy(self)
        result._modules = copy.deepcopy(self._modules, memo)
        return result


def _is_tensor(node: torch.fx.Node) -> bool:
    return torch.is_tensor(node.meta.get("val"))


class _Scoped(torch.fx.Interpreter):
    """Runs a graph, and tells the tracer which module each of its nodes came from."""

    def run_node(self, node: torch.fx.Node) -> Any:
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
        if not (paths and (tracer := torch._C._get_tracing_state())):
            return super().run_node(node)
        tracer.push_scope(f"Module::{paths[-1]}")
        try:
            return super().run_node(node)
        finally:
            tracer.pop_scope()
