"""Rules that compute now what does not depend on the inputs."""

import numpy as np
import tvm
from tvm import relax

from d2py.graph.ir import Dataflow, array_of, const, dtype_of, is_constant, op_name, operands
from d2py.graph.operators import row_of
from d2py.graph.rewrite import Rewriter
from d2py.graph.sampling import permutation, split_sizes


def fold_constant(call: relax.Call, graph: Rewriter) -> relax.Expr | None:
    """f(constants) = a constant. `dequantize` stays: it marks weights as integers."""
    op, inputs = op_name(call), operands(call)
    if not op or op == "dequantize" or not all(map(is_constant, inputs)):
        return None
    if op == "split":
        ends = np.cumsum(split_sizes(call))
        parts = np.split(array_of(inputs[0]), ends[:-1], call.attrs.axis)
        return relax.Tuple([const(part) for part in parts])
    if meaning := row_of(call).numpy:
        with np.errstate(all="ignore"):
            return const(meaning(call, *map(array_of, inputs)), dtype_of(call))
    # TVM can fold any operator, but it runs LLVM for each call.
    kernels = {call.args[0]: graph.mod[call.args[0]]} if op == "call_tir" else {}
    builder = relax.BlockBuilder(tvm.IRModule(kernels))
    with builder.function("main", []):
        with builder.dataflow():
            result = builder.emit_output(builder.emit(call))
        builder.emit_func_output(result)
    folded = relax.transform.FoldConstant()(builder.get())
    results = Dataflow(folded["main"]).outputs
    if not all(map(is_constant, results)):
        return None
    return relax.Tuple(results) if isinstance(call.ty, relax.TupleType) else results[0]


def permute_integers(call: relax.Call, graph: Rewriter) -> relax.Expr | None:
    """permute(dequantize(w)) = dequantize(permute(w)), so that weights sit beside their layer."""
    source = graph.value(call.args[0])
    if op_name(source) != "dequantize" or not is_constant(source.args[0]):
        return None
    integers, scale, zero = source.args
    axes = permutation(call)
    axis = axes.index(source.attrs.axis % len(axes))
    permuted = relax.op.permute_dims(integers, axes)
    return relax.op.dequantize(permuted, scale, zero, axis, dtype_of(source))
