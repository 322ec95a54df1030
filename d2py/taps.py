"""Running a module and its reference so that their inner values can be compared too.

A node that chooses, such as TopK or ArgMax, turns a rounding error into another answer. So the
tensor that it chooses from is compared, and then the reference chooses from our values.
Taught in :doc:`/doc/frontends/wrong-import`.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx
import tvm
from tvm import relax

from d2py.cpu import build
from d2py.errors import UnsupportedError
from d2py.frontend.reference import choice_inputs, run_onnx, summary
from d2py.graph.ir import Dataflow, const, dtype_of, op_name, with_operands
from d2py.graph.names import input_names, layer_names, layers, with_names
from d2py.graph.operators import COMPARISONS, Kind, named_for
from d2py.graph.rewrite import Rewriter

Tap = tuple[str, int]  # a layer of the source, and which of its results
Feeds = Mapping[str, np.ndarray]
Run = tuple[dict[Tap, np.ndarray], list[np.ndarray]]  # the tapped values, and the outputs

# Relax's names for the operators that choose; `reference.CHOICES` has ONNX's.
CHOICES = {*named_for(Kind.CHOICE), *COMPARISONS, "not_equal", "ceil", "floor", "round", "sign"}


def find_taps(mod: tvm.IRModule) -> dict[Tap, relax.Var]:
    """The variables that hold a value of the source, in the order of computation."""
    flow, known, taps = Dataflow(mod["main"]), layers(mod), {}
    for var, value in flow.values.items():
        whole, index = var, 0
        if isinstance(value, relax.TupleGetItem):
            whole, index = value.tuple_value, value.index
        names = layer_names(flow.value(whole))
        if names and known[names[-1]].same_as(whole) and isinstance(var.ty, relax.TensorType):
            taps[names[-1], index] = var
    return taps


def choice_taps(mod: tvm.IRModule, source: onnx.ModelProto) -> dict[Tap, relax.Var]:
    """The taps on float tensors from which a node of the source chooses."""
    tensors, chosen = _tensor_names(source), set(choice_inputs(source))
    if not chosen:
        return {}
    taps = find_taps(mod).items()
    return {
        tap: var for tap, var in taps if tensors.get(tap) in chosen and "float" in dtype_of(var)
    }


def run_module(
    mod: tvm.IRModule,
    taps: Mapping[Tap, relax.Var],
    inputs: Iterable[Feeds],
    ours: Mapping[Tap, np.ndarray] | None = None,
    **options: Any,
) -> list[Run]:
    """A run for each of the inputs, from one `build`. Given `ours`, it chooses from those."""
    given = {taps[tap]: array for tap, array in (ours or {}).items() if tap in taps}

    def choose_from_ours(call: relax.Call, rewriter: Rewriter) -> relax.Expr | None:
        rounds = op_name(call) == "astype" and "float" not in dtype_of(call)
        if not (rounds or op_name(call) in CHOICES):
            return None
        operands = list(call.args)
        for position, old in enumerate(rewriter.old.value(rewriter.var).args):
            if old in given and given[old].dtype.kind == "f":
                operands[position] = const(given[old], dtype_of(old))
        return with_operands(call, *operands)

    with Rewriter(mod).function() as rewriter:
        rewriter.copy(choose_from_ours)
        rewriter.returns([rewriter.new(var) for var in (*taps.values(), *rewriter.old.outputs)])
    model = build(with_names(rewriter.mod, input_names(mod), []), **options)
    results = (model(**feeds) for feeds in inputs)
    return [(dict(zip(taps, arrays)), list(arrays[len(taps) :])) for arrays in results]


def run_source(source: onnx.ModelProto, ours: Mapping[Tap, np.ndarray], feeds: Feeds) -> Run:
    """ONNX Runtime's values at the taps of `ours`, and its outputs. It chooses from our values."""
    tensors = {tap: name for tap, name in _tensor_names(source).items() if tap in ours}
    chosen, count = set(choice_inputs(source)), len(source.graph.output)

    def run(choose_from: Feeds) -> Run:
        try:
            results = run_onnx(source, feeds, list(tensors.values()), choose_from)
        except Exception as error:
            message = f"ONNX Runtime cannot run the reference: {summary(error)}."
            raise UnsupportedError(message) from error
        inner = zip(tensors, results[count:], strict=True)
        return {tap: x for tap, x in inner if isinstance(x, np.ndarray)}, results[:count]

    theirs, outputs = run({})  # this run tells the types, which may be fp16
    choose_from = {
        tensors[tap]: ours[tap].astype(x.dtype)
        for tap, x in theirs.items()
        if tensors[tap] in chosen and x.dtype.kind == "f" and x.shape == ours[tap].shape
    }
    return run(choose_from) if choose_from else (theirs, outputs)


def _tensor_names(source: onnx.ModelProto) -> dict[Tap, str]:
    nodes = source.graph.node
    return {(node.name, i): name for node in nodes for i, name in enumerate(node.output) if name}
