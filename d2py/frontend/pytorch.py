"""PyTorch to ONNX. Both of PyTorch's exporters have faults, so each result is run and checked."""

import numpy as np
import onnx
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from d2py.errors import InputError, UnsupportedError
from d2py.frontend.reference import run_onnx, summary
from d2py.frontend.tidy import Shapes, as_shape, reads
from d2py.frontend.torch_exporters import arguments, capture, copy_of, quiet, trace
from d2py.frontend.torch_program import TRAINING, Program

# The share of values that must agree after these operators. A rounding error can change a choice,
# and after a ranking or a quantization, any value.
AGREEMENT = {"TopK": 0.0, "QuantizeLinear": 0.0} | dict.fromkeys(
    ("ArgMax", "ArgMin", "Greater", "Less", "Round"), 0.98
)


def export(source: torch.nn.Module | ExportedProgram, shapes: Shapes) -> onnx.ModelProto:
    """An ONNX model that computes what `source` does."""
    if isinstance(source, ExportedProgram):
        module = Program(source)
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
    with quiet(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        traced, checked = _inputs(module, shapes), _inputs(module, shapes)
        outputs = _call(module, checked)
        nudged = {n: x * (1 + 1e-6) if x.is_floating_point() else x for n, x in checked.items()}
        nearby = _call(module, nudged)  # shows how far the model magnifies rounding errors
        for exporter in (trace, capture):  # the first is ten times faster, the second knows more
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


def _call(module: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> dict[str, np.ndarray]:
    """The module's outputs, flattened. Those of a dictionary keep their keys."""
    try:
        with torch.no_grad():
            result = copy_of(module)(*arguments(inputs))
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


def _check(model: onnx.ModelProto, inputs: dict, outputs: dict, nearby: dict) -> None:
    """Raises unless ONNX Runtime gets from `model` what PyTorch got from the module."""
    for name, tensor in inputs.items():  # a trace drops the inputs that it did not use
        if name not in (value.name for value in model.graph.input):
            element = onnx.helper.np_dtype_to_tensor_dtype(tensor.numpy().dtype)
            value = onnx.helper.make_tensor_value_info(name, element, tensor.shape)
            model.graph.input.insert(list(inputs).index(name), value)
    if any(node.domain for node in model.graph.node) and not model.functions:
        return  # an operator of the user's own, which only their converter knows
    shares: dict[str, float] = {}
    for node in model.graph.node:
        inherited = (shares.get(name, 1.0) for name in reads(node))
        shares |= dict.fromkeys(node.output, min([AGREEMENT.get(node.op_type, 1.0), *inherited]))
    results = run_onnx(model, {name: tensor.numpy() for name, tensor in inputs.items()})
    for (name, wanted), got, end in zip(outputs.items(), results, model.graph.output, strict=True):
        share = shares.get(end.name, 1.0)
        tolerance = 3e-2 if wanted.dtype == "float16" else 1e-3
        finite = np.isfinite(wanted) & np.isfinite(nearby[name])
        values = wanted[finite].astype(float)
        noise = np.abs(values - nearby[name][finite]).sum()
        margin = (tolerance * np.abs(values).sum() + 50 * noise) / max(values.size, 1) + 1e-7
        if got.shape != wanted.shape or (
            np.isclose(got, wanted, tolerance, margin, equal_nan=True).sum() < share * wanted.size
        ):
            raise UnsupportedError(f"the exported {name!r} differs from PyTorch's")
