"""Regions: the functions that `main` calls once a module has been partitioned."""

from collections.abc import Callable
from difflib import get_close_matches

import tvm
from tvm import relax

from d2py.errors import InputError
from d2py.graph.ir import bindings
from d2py.graph.names import layer_names
from d2py.graph.rewrite import Rewriter

Partitioner = Callable[[tvm.IRModule], tvm.IRModule]

# A pattern table holds Python functions, and a module that held one could not be saved as JSON. So
# `main` holds a key, and PARTITIONERS has one entry for each different table that was used.
PARTITIONED_BY = "d2py.partitioned_by"
PARTITIONERS: dict[str, Partitioner] = {}
STAYED = "d2py.stayed"  # the module's record of why each other operator was not offloaded


def regions(mod: tvm.IRModule) -> dict[str, relax.Function]:
    """Every Relax function of the module but `main`, by name.

    Taught in :doc:`/doc/accelerators/partition`.
    """
    named = ((str(var.name_hint), func) for var, func in mod.functions.items())
    return {name: f for name, f in named if isinstance(f, relax.Function) and name != "main"}


def inline_regions(mod: tvm.IRModule, compiler: str | None = None) -> tvm.IRModule:
    """`mod` with each call of a Relax function replaced by that function's lines.

    This undoes `partition` and TVM's own pattern passes, for one `compiler` or for all. A module
    without such functions is returned as it is. Taught in :doc:`/doc/accelerators/partition`.
    """
    main = mod["main"]
    chosen = {n: f for n, f in regions(mod).items() if compiler in (None, f.attrs.get("Codegen"))}
    if not chosen and "Codegen" not in main.attrs:  # a region may itself have been made `main`
        return mod
    functions = {mod.get_global_var(name): func for name, func in chosen.items()}
    functions |= {var: value for var, value in bindings(main) if isinstance(value, relax.Function)}

    def inline(call: relax.Call, rewriter: Rewriter) -> relax.Expr | None:
        if (func := functions.get(call.op)) is None:
            return None
        for param, argument in zip(func.params, call.args, strict=True):
            rewriter.replace(param, argument)
        for var, value in bindings(func):
            if isinstance(value, relax.Function):  # a composite, defined inside its region
                functions[var] = value
                continue
            line = rewriter.new(value)
            result = inline(line, rewriter) if isinstance(line, relax.Call) else None
            if result is None:
                result = rewriter.emit(line, *layer_names(value))
            rewriter.replace(var, result)
        return rewriter.new(func.body.body)

    with Rewriter(mod).function() as rewriter:
        rewriter.copy(inline)
    result = rewriter.mod
    for name in regions(result).keys() & chosen:
        del result[name]
    result["main"] = result["main"].without_attr("Codegen").with_attr("global_symbol", "main")
    if compiler is None:
        result["main"] = result["main"].without_attr(PARTITIONED_BY)
        result = result.without_attr(STAYED)
    return result


def region(mod: tvm.IRModule, name: str) -> tvm.IRModule:
    """One function of a partitioned module as a module of its own, ready for `d2py.build`.

    Taught in :doc:`/doc/accelerators/partition`.
    """
    known = regions(mod)
    if name not in known:
        nearest = get_close_matches(str(name), known, cutoff=0)
        raise InputError(f"The module has no region {name!r}. The nearest names are {nearest}.")
    kernels = {var: f for var, f in mod.functions.items() if not isinstance(f, relax.Function)}
    return inline_regions(tvm.IRModule({**kernels, "main": known[name]}))


def partition_like(mod: tvm.IRModule, original: tvm.IRModule) -> tvm.IRModule:
    """`mod`, partitioned with the tables that `original` was partitioned with, if any.

    A step that changes every layer, as quantizing does, inlines the regions first and ends with
    this, so that it does not matter whether `partition` came before or after it.
    """
    for key in original["main"].attrs.get(PARTITIONED_BY) or []:
        if str(key) not in PARTITIONERS:
            raise InputError(
                f"The module was partitioned for {str(key)!r} in another process, whose pattern "
                "table is not known here. Call d2py.partition on it again first."
            )
        mod = PARTITIONERS[str(key)](mod)
    return mod
