"""From float32 to 16 bits, in whichever of the two 16-bit types a target multiplies.

Layers take 16-bit operands and return float32 sums. All other arithmetic stays in float32, between
casts that fuse into its kernel: the tensors in memory are narrow, and the registers are not.
Taught in :doc:`/doc/quantization/bf16`.
"""

import math

import tvm
from tvm import relax

from d2py.graph.attention import attention_at
from d2py.graph.ir import (
    Dataflow,
    array_of,
    const,
    dtype_of,
    is_constant,
    multiply_adds,
    op_name,
    operands,
    reachable,
    shape_of,
    with_operands,
)
from d2py.graph.operators import only_copies
from d2py.graph.patterns import channel_axis, decodes, is_depthwise, summing_in
from d2py.graph.rewrite import Rewriter, rewrite
from d2py.lower.integer import is_widening
from d2py.lower.transposed import is_in_place

# A shorter sum has little to gain, and is more often a change of coordinates than a trained layer.
LEAST_TERMS = 16


def to_half(mod: tvm.IRModule, dtype: str) -> tvm.IRModule:
    """A simplified module whose layers multiply in `dtype`, "bfloat16" or "float16".

    Only what leads to such a layer is rounded. So the last layers' results, and all that follows
    them, such as box decoding, stay in float32. Integer layers stay as they are.
    """
    flow = Dataflow(mod["main"])
    dense = {var for var in flow.values if _is_dense(var, flow)}
    inner = reachable(dense, flow.data)
    layers = dense | {var for var in inner if _is_depthwise(flow.value(var))}
    narrow = _narrow_tensors(flow, layers, inner)
    halves: dict[relax.Expr, relax.Expr] = {}

    def half(x: relax.Expr, rewriter: Rewriter) -> relax.Expr:
        """An operand of the old function, in 16 bits."""
        if isinstance(x, relax.Tuple):
            return relax.Tuple([half(field, rewriter) for field in x.fields])
        if is_constant(x):
            return const(array_of(x), dtype)
        if x not in halves:  # an input, or a part of a tuple
            halves[x] = rewriter.emit(relax.op.astype(rewriter.new(x), dtype))
        return halves[x]

    def widened(x: relax.Expr, rewriter: Rewriter) -> relax.Expr:
        """Reads the 16-bit tensor if there is one, so that the float32 one need not be stored."""
        if isinstance(x, relax.Tuple):
            return relax.Tuple([widened(field, rewriter) for field in x.fields])
        if x in halves and op_name(flow.value(x)) and not is_widening(flow.value(x)):
            return relax.op.astype(halves[x], "float32")
        return rewriter.new(x)

    def rule(call: relax.Call, rewriter: Rewriter) -> relax.Expr:
        var, old = rewriter.var, flow.value(rewriter.var)
        if var in narrow and _is_copy(old):
            copy = with_operands(call, half(old.args[0], rewriter), *call.args[1:])
            halves[var] = rewriter.emit(copy)
            return call  # dead code, unless the model's tail reads it
        if var in layers:
            # A depthwise layer's weights are too few to be worth rounding.
            weights = half(old.args[1], rewriter) if var in dense else old.args[1]
            call = summing_in("float32", call, half(old.args[0], rewriter), weights)
        elif var in inner:
            call = with_operands(call, *(widened(x, rewriter) for x in old.args))
        result = rewriter.emit(call)
        if var in narrow:
            halves[var] = rewriter.emit(relax.op.astype(result, dtype))
        return result

    return rewrite(mod, rule)


def _is_copy(call: relax.Expr) -> bool:
    """Whether `call` can as well work on 16-bit tensors, since it computes no new values.

    The forms that are left to TVM's own kernels do not count, as those lack some 16-bit operations.
    """
    if not only_copies(call) or op_name(call) == "image.resize2d":
        return False
    if op_name(call) == "nn.max_pool2d" and {call.attrs.layout, call.attrs.out_layout} != {"NCHW"}:
        return False
    tensors = (call, *operands(call))
    return all(isinstance(x.ty, relax.TensorType) and all(shape_of(x)) for x in tensors)


def _has_weights(call: relax.Expr) -> bool:
    """Whether `call` is a float32 convolution or dense layer, in the form that kernels take."""
    is_layer = op_name(call) in ("nn.conv2d", "matmul") or is_in_place(call)
    if not is_layer or channel_axis(call) is None:
        return False
    is_float = {dtype_of(x) for x in (call, *call.args)} == {"float32"}
    return is_float and is_constant(call.args[1]) and all(shape_of(call))


def _is_depthwise(call: relax.Expr) -> bool:
    return _has_weights(call) and is_depthwise(call)


def _is_dense(var: relax.Var, flow: Dataflow) -> bool:
    call = flow.value(var)
    if not _has_weights(call) or is_depthwise(call):
        return False
    terms = multiply_adds(call) / math.prod(shape_of(call))
    return terms >= LEAST_TERMS and not decodes(var, flow)


def _narrow_tensors(
    flow: Dataflow, layers: set[relax.Var], inner: set[relax.Var]
) -> set[relax.Var]:
    """What layers and attention read, all that it is copied from, and the other copies of that."""

    def sources(var: relax.Var) -> list[relax.Var]:
        return flow.data(var) if _is_copy(flow.value(var)) else []

    narrow = {data for layer in layers for data in flow.data(layer)}
    # Squeeze-excite pools a large image and then scales it, and so has to store it in between.
    pooled = [x for var in inner if op_name(flow.value(var)) == "mean" for x in flow.data(var)]
    images = [x for x in pooled if x.ty.ndim == 4 and dtype_of(x) == "float32"]
    narrow |= {x for x in images if len(flow.users[x]) > 1}
    attentions = filter(None, (attention_at(flow.value(var), flow) for var in inner))
    narrow |= {x for found in attentions for x in found.operands if not is_constant(x)}
    narrow |= reachable(narrow, sources)
    for var in flow.values:
        if var in inner and sources(var) and narrow.issuperset(sources(var)):
            narrow.add(var)
    return narrow
