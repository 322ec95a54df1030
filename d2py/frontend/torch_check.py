"""The check that an exported ONNX model computes what its PyTorch module does."""

from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np
import onnx
import torch

from d2py.agreement import difference
from d2py.errors import UnsupportedError
from d2py.frontend.reference import choice_inputs, run_onnx
from d2py.frontend.tidy import ONNX_DOMAINS, order_nodes, reads
from d2py.frontend.torch_choices import SharedChoices
from d2py.frontend.torch_exporters import arguments, copy_of
from d2py.frontend.torch_writes import tensors_in

Tensors = dict[str, torch.Tensor]
Arrays = dict[str, np.ndarray]
# The least signal to noise, in dB. In 8 bits, one rounding that falls the other way upsets more.
LIMIT, HALF_LIMIT, QUANTIZED_LIMIT = 60, 30, 20
NUDGE = 8  # rounding errors, by which an input is changed to see how far the model magnifies them
MARGIN = 30  # dB, by which the export may be farther off than that


def check(model: onnx.ModelProto, module: torch.nn.Module, examples: Tensors) -> None:
    """Raises unless ONNX Runtime gets from `model` what PyTorch gets from the module."""
    names = [value.name for value in model.graph.output]
    model = _runnable_part(model)
    if not model.graph.output:
        return
    judged = [_judge(model, names, module, inputs, kind) for kind, inputs in _trials(examples)]
    if not any(judged):
        raise UnsupportedError("it cannot be checked, since it gives only NaN for random inputs")


def _trials(examples: Tensors) -> Iterator[tuple[str, Tensors]]:
    """Inputs of the usual sizes, since a limit that pixels reach lies far beyond unit noise."""
    draws = {
        "unit noise": torch.randn,
        "values from 0 to 1": torch.rand,
        "values from 0 to 255": lambda shape: torch.rand(shape) * 255,
    }
    for kind, draw in draws.items():
        inputs = dict(examples)  # integers are kept, because they may be indices
        for name, x in examples.items():
            if x.is_floating_point() or (x.dtype == torch.uint8 and "255" in kind):
                inputs[name] = draw(x.shape).to(x.dtype)
        yield kind, inputs


def _judge(
    model: onnx.ModelProto, names: list[str], module: torch.nn.Module, inputs: Tensors, kind: str
) -> bool:
    """Raises if the two differ. Returns False if the module has no answer for such inputs."""
    outputs, operands = [value.name for value in model.graph.output], choice_inputs(model)
    try:
        results = run_onnx(model, {name: x.numpy() for name, x in inputs.items()}, operands)
        got = dict(zip([*outputs, *operands], results, strict=True))
        choose_from = {name: got[name] for name in operands}
        wanted, ranked_nan = _run_torch(module, inputs, names, choose_from)
    except Exception:
        if _refuses(module, inputs):
            return False
        raise
    if ranked_nan:
        return False
    quantized = any(node.op_type == "QuantizeLinear" for node in model.graph.node)
    halved = any(x.dtype == torch.float16 for x in [*inputs.values(), *module.parameters()])
    limit = QUANTIZED_LIMIT if quantized else HALF_LIMIT if halved else LIMIT
    nearby = None
    for name in (known for known in wanted if known in got):
        snr = _snr(got[name], wanted[name], quantized)
        if snr >= limit:
            continue
        nearby = nearby or _run_torch(module, _nudged(inputs), names, choose_from)[0]
        own_noise = _snr(nearby.get(name, wanted[name]), wanted[name], quantized)
        if snr < own_noise - MARGIN or got[name].shape != wanted[name].shape:
            raise UnsupportedError(f"the exported {name!r} differs from PyTorch's, for {kind}")
    return not all(wanted[name].size and np.isnan(wanted[name]).all() for name in names)


def _run_torch(
    module: torch.nn.Module, inputs: Tensors, names: list[str], choose_from: Arrays
) -> tuple[Arrays, bool]:
    """Runs a copy of the module, which ranks, compares and rounds the arrays of `choose_from`.

    Returns its own values for those and for the outputs, and whether it ranked a NaN.
    """
    choices, module = SharedChoices(choose_from), copy_of(module)
    with torch.no_grad(), choices if choose_from else nullcontext():
        result = module(*arguments(inputs))
    outputs = [tensor.numpy(force=True) for tensor in tensors_in(result)]
    return choices.own | dict(zip(names, outputs, strict=True)), choices.ranked_nan


def _refuses(module: torch.nn.Module, inputs: Tensors) -> bool:
    """Whether the module itself fails on these inputs, as where it asserts their range."""
    try:
        with torch.no_grad():
            copy_of(module)(*arguments(inputs))
    except Exception:
        return True
    return False


def _snr(got: np.ndarray, wanted: np.ndarray, coarse: bool) -> float:
    """Where PyTorch gives NaN, the input is outside the model's domain, and any value will do."""
    if got.shape == wanted.shape:
        got = np.where(np.isnan(wanted), wanted, got)
    return difference("", got, wanted, coarse).snr


def _nudged(inputs: Tensors) -> Tensors:
    nudged = dict(inputs)
    for name, x in inputs.items():
        if x.is_floating_point():
            nudged[name] = x * (1 + NUDGE * torch.finfo(x.dtype).eps * torch.randn_like(x))
    return nudged


def _runnable_part(model: onnx.ModelProto) -> onnx.ModelProto:
    """Without what follows an operator of the user's own, which only their converter knows."""
    defined = {*ONNX_DOMAINS, *(function.domain for function in model.functions)}
    unknown: set[str] = set()
    for node in model.graph.node:
        if node.domain not in defined or unknown.intersection(reads(node)):
            unknown.update(node.output)
    if not unknown:
        return model
    part = onnx.ModelProto()
    part.CopyFrom(model)
    del part.graph.output[:]
    part.graph.output.extend(value for value in model.graph.output if value.name not in unknown)
    order_nodes(part.graph)
    return part
