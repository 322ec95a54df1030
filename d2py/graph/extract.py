"""Cutting a module off at a layer."""

from difflib import get_close_matches

import tvm
from tvm import relax

from d2py.data import Card
from d2py.errors import InputError
from d2py.graph.checks import check_module
from d2py.graph.describe import card_of, with_card
from d2py.graph.names import input_names, layers, with_names
from d2py.graph.regions import inline_regions
from d2py.graph.rewrite import Rewriter


def extract(mod: tvm.IRModule, layer: str, *more: str) -> tvm.IRModule:
    """The part of `mod` that computes `layer`, and any `more` layers, from the same inputs.

    Layers go by their names in the source model. One that has several results, as a split does,
    gives several outputs. Taught in :doc:`/doc/graph/looking-inside`.
    """
    check_module(mod)
    mod = inline_regions(mod)
    known = layers(mod)
    outputs: list[tuple[str, relax.Expr]] = []
    with Rewriter(mod).function() as rewriter:
        rewriter.copy()
        for name in (layer, *more):
            if name not in known:
                nearest = get_close_matches(str(name), known, cutoff=0)
                raise InputError(
                    f"The module has no layer {name!r}. The nearest names are {nearest}; "
                    "d2py.graph.layers(mod) lists them all."
                )
            result = rewriter.new(known[name])
            if isinstance(result.ty, relax.TupleType):
                parts = range(len(result.ty.fields))
                outputs += [(f"{name}:{i}", rewriter.emit(result[i])) for i in parts]
            else:
                outputs.append((name, result))
        rewriter.returns([result for _, result in outputs])
    part = with_card(rewriter.mod, Card(spec=card_of(mod).spec))  # only the input is as it was
    return with_names(part, input_names(mod), [name for name, _ in outputs])
