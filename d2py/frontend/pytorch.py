"""PyTorch to ONNX. Both of PyTorch's exporters have faults, so each result is run and checked."""

from collections.abc import Callable, Iterator
from functools import cache

import onnx
import torch
from torch.export import ExportedProgram

from d2py.errors import InputError, UnsupportedError
from d2py.frontend.reference import summary
from d2py.frontend.tidy import Shapes, as_shape, varying
from d2py.frontend.torch_check import Tensors, check
from d2py.frontend.torch_exporters import arguments, capture, copy_of, quiet, trace
from d2py.frontend.torch_program import TRAINING, Program
from d2py.frontend.torch_script import as_program
from d2py.frontend.torch_writes import tensors_in

# The importer takes none of these, and another route may do without them.
OPEN = {"Loop", "Optional", "SequenceEmpty", "SequenceErase", "SequenceInsert", "SequenceLength"}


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
    failures, last_resort = {}, None
    with (
        quiet(),
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),  # in which tensors do not count their writes
        torch.jit.optimized_execution(False),  # which would fuse TorchScript's operators
    ):
        torch.default_generator.manual_seed(0)  # torch.manual_seed would reseed each GPU too
        inputs = _inputs(module, shapes)
        outputs = _output_names(module, inputs)
        for exporter, form in _routes(module, inputs):
            try:
                model = exporter(form(), inputs, outputs)
                _declare_unused(model, inputs)
                check(model, module, inputs)
            except Exception as error:
                failures[exporter] = summary(error.__cause__ or error)
                continue
            if not _has_open_shapes(model.graph, set(inputs)):
                return model
            last_resort = last_resort or model  # the importer will name the node
    if last_resort:
        return last_resort
    raise UnsupportedError(
        f"Neither of PyTorch's exporters translates {type(source).__name__} faithfully. Tracing: "
        f"{failures[trace]}. torch.export: {failures[capture]}. Rewrite that step, or leave it out."
    )


def _routes(module: torch.nn.Module, inputs: Tensors) -> Iterator[tuple[Callable, Callable]]:
    """Each exporter, and what makes the form to give it. A trace is ten times faster."""
    yield trace, lambda: module
    if isinstance(module, torch.jit.ScriptModule):
        program = cache(lambda: as_program(module, arguments(inputs)))
        yield trace, program
        yield capture, program
    else:
        yield capture, lambda: module


def _has_open_shapes(graph: onnx.GraphProto, inputs: set[str]) -> bool:
    """Whether the graph has a loop, a growing list, or a mask that depends on the `inputs`."""
    varies = varying(graph, inputs)
    for node in graph.node:
        if node.op_type in OPEN or (node.op_type == "NonZero" and node.input[0] in varies):
            return True
        if any(_has_open_shapes(a.g, varies) for a in node.attribute if a.HasField("g")):
            return True
    return False


def _inputs(module: torch.nn.Module, shapes: Shapes) -> Tensors:
    """Random inputs. An example of integers is kept, because its values may be indices."""
    usual = next((p.dtype for p in module.parameters() if p.is_floating_point()), torch.float32)
    inputs = {}
    for name, given in shapes.items():
        shape = as_shape(name, given)
        example = torch.as_tensor(given) if hasattr(given, "dtype") else torch.ones(1, dtype=usual)
        is_float = example.is_floating_point()
        inputs[name] = torch.randn(shape).to(example.dtype) if is_float else example.cpu()
    return inputs


def _output_names(module: torch.nn.Module, inputs: Tensors) -> list[str]:
    """A name for each tensor that the module returns. Those of a dictionary keep their keys."""
    try:
        with torch.no_grad():
            result = copy_of(module)(*arguments(inputs))
    except Exception as error:
        shapes = {name: tuple(tensor.shape) for name, tensor in inputs.items()}
        raise InputError(
            f"The module does not run on inputs of the shapes {shapes}: {summary(error)}. "
            "Give `shapes` one entry for each argument, in order."
        ) from error
    names = [f"output{i}" for i in range(len(tensors_in(result)))]
    if not names:
        raise InputError("The module must return a tensor, or a tuple, list or dict of tensors.")
    if isinstance(result, dict) and all(len(tensors_in(part)) == 1 for part in result.values()):
        names = list(map(str, result))
    return [f"{name}_out" if name in inputs else name for name in names]


def _declare_unused(model: onnx.ModelProto, inputs: Tensors) -> None:
    """A trace drops the inputs that it did not use."""
    for position, (name, tensor) in enumerate(inputs.items()):
        if name not in (value.name for value in model.graph.input):
            element = onnx.helper.np_dtype_to_tensor_dtype(tensor.numpy().dtype)
            value = onnx.helper.make_tensor_value_info(name, element, tensor.shape)
            model.graph.input.insert(position, value)
