"""How the source's names travel in an IRModule.

Input and output names and the metadata are attributes of `main`. A layer's name is the span (the
"source location") of each call that the layer became; the last such call yields the layer's value.
`Rewriter.emit` is the one place that puts names on calls, so every pass built on it keeps them.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import relax

from d2py.graph.ir import Dataflow

INPUT_NAMES, OUTPUT_NAMES = "d2py.input_names", "d2py.output_names"
METADATA = "d2py.metadata"


def named(call: relax.Call, *names: str) -> relax.Call:
    """`call` as a part of the layer `names[0]`, into which any further layers were folded."""
    spans = [tvm.ir.Span(tvm.ir.SourceName(n), 0, 0, 0, 0) for n in dict.fromkeys(names) if n]
    if not spans:
        return call
    span = spans[0] if len(spans) == 1 else tvm.ir.SequentialSpan(spans)
    return relax.Call(call.op, call.args, call.attrs, call.ty_args, span)


def layer_names(expr: relax.Expr) -> tuple[str, ...]:
    """The layer that a call belongs to, then those folded into it. Its value is the last one's."""
    span = expr.span if isinstance(expr, relax.Call) else None
    if span is None:
        return ()
    spans = span.spans if isinstance(span, tvm.ir.SequentialSpan) else [span]
    return tuple(str(part.source_name.name) for part in spans)


def layer_name(expr: relax.Expr) -> str:
    """The source layer that a call belongs to, or "" if it has none.

    Taught in :doc:`/doc/graph/looking-inside`.
    """
    return next(iter(layer_names(expr)), "")


def layers(mod: tvm.IRModule) -> dict[str, relax.Var]:
    """The variable of `main` that holds each source layer's result, by the layer's name.

    Taught in :doc:`/doc/graph/looking-inside`.
    """
    values = Dataflow(mod["main"]).values
    return {name: var for var, value in values.items() for name in layer_names(value)}


def input_names(mod: tvm.IRModule) -> list[str]:
    """The source's names for the inputs; the parameters' own if the module records none.

    Taught in :doc:`/doc/frontends/onnx`.
    """
    main = mod["main"]
    return [str(name) for name in main.attrs.get(INPUT_NAMES) or [p.name for p in main.params]]


def output_names(mod: tvm.IRModule) -> list[str]:
    """The source's names for the outputs; output0, output1... if the module records none.

    Taught in :doc:`/doc/frontends/onnx`.
    """
    main = mod["main"]
    if recorded := main.attrs.get(OUTPUT_NAMES):
        return [str(name) for name in recorded]
    return [f"output{index}" for index in range(len(Dataflow(main).outputs))]


def with_names(mod: tvm.IRModule, inputs: Sequence[str], outputs: Sequence[str]) -> tvm.IRModule:
    """A copy of `mod` that records these names for its inputs and outputs."""
    result = mod.clone()
    result["main"] = mod["main"].with_attrs(
        {INPUT_NAMES: list(inputs), OUTPUT_NAMES: list(outputs)}
    )
    return result


def metadata_of(mod: tvm.IRModule) -> dict[str, Any]:
    """What the module says of itself, as plain values. It becomes `Model.metadata`."""
    return json.loads(str(mod["main"].attrs.get(METADATA) or "{}"))


def with_metadata(mod: tvm.IRModule, metadata: Mapping[str, Any]) -> tvm.IRModule:
    """A copy of `mod` that records this metadata, which is anything that JSON can hold."""
    result = mod.clone()
    result["main"] = mod["main"].with_attr(METADATA, json.dumps(metadata))
    return result
