"""IRModule to torch.nn.Module, by running the operator table on torch.fx proxies."""

from collections.abc import Mapping

import tvm
from torch import fx
from tvm import relax

from d2py.export.operators import OPERATORS, Row
from d2py.export.tracer import Tracer, identifier
from d2py.graph.checks import check_module
from d2py.graph.ir import op_name
from d2py.graph.names import input_names
from d2py.graph.optimize import optimize
from d2py.graph.regions import inline_regions


def to_torch(mod: tvm.IRModule) -> fx.GraphModule:
    """A PyTorch module that computes what `mod` does, from copies of its weights.

    It takes the inputs in order, and returns a tensor, or a tuple if there are several outputs.
    Weights and biases are parameters. A quantized module comes back fake-quantized, with gradients
    that pass straight through the rounding. Taught in :doc:`/doc/accelerators/export`.
    """
    return trace(mod, OPERATORS)


def trace(mod: tvm.IRModule, table: Mapping[str, Row]) -> fx.GraphModule:
    """Converts each line of `mod` with its operator's row of `table`."""
    check_module(mod)
    mod = optimize(inline_regions(mod))
    tracer = Tracer(mod["main"])
    for param, name in zip(mod["main"].params, input_names(mod), strict=True):
        node = tracer.graph.placeholder(tracer.unique(identifier(name)))
        tracer.values[param] = tracer.proxy(node)
    for var, value in tracer.flow.values.items():
        if var in tracer.values:  # a bias, which its layer has already added
            continue
        if not isinstance(value, relax.Call):
            tracer.values[var] = tracer.value(value)
            continue
        tracer.start(var, value)
        row = table.get(op_name(value))
        if row is None:
            raise tracer.refusal(_why_not(value))
        result = row(tracer)
        tracer.values[tracer.var] = result
    return tracer.finish()


def _why_not(call: relax.Call) -> str:
    if op_name(call) == "call_tir":
        return f"(the kernel {call.args[0].name_hint}), since a kernel is not PyTorch code"
    return "(the table has no row for it)"
