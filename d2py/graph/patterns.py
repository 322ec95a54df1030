"""Recognizing layers, biases and activations, for the passes that need to find them."""

import numpy as np
from tvm import relax

from d2py.graph.ir import Dataflow, Graph, array_of, is_constant, op_name, scalar, shape_of
from d2py.graph.operators import CONVOLUTIONS, only_copies
from d2py.graph.windows import window_of


def channel_axis(call: relax.Expr) -> int | None:
    """The channel axis of a channels-first convolution or a dense layer; None for other calls."""
    op = op_name(call)
    if op == "matmul" and call.args[1].ty.ndim == 2:
        return int(call.ty.ndim) - 1
    if op in CONVOLUTIONS:
        space = "DHW"[5 - call.ty.ndim :]
        kernel = "IO" if op.endswith("transpose") else "OI"
        layouts = (call.attrs.data_layout, call.attrs.out_layout, call.attrs.kernel_layout)
        if layouts == ("NC" + space, "NC" + space, kernel + space):
            return 1
    return None


def is_depthwise(call: relax.Expr) -> bool:
    """Whether `call` is a 2-D convolution in which each channel has one filter to itself."""
    if op_name(call) != "nn.conv2d":
        return False
    return bool(1 < call.attrs.groups == shape_of(call)[1] == shape_of(call.args[0])[1])


def is_transposed(call: relax.Expr) -> bool:
    """Whether `call` is a 2-D transposed convolution that plain ones can compute."""
    is_2d = op_name(call) == "nn.conv2d_transpose" and channel_axis(call) == 1
    return is_2d and window_of(call).dilation == (1, 1)


def summing_in(dtype: str, layer: relax.Call, data: relax.Expr, weights: relax.Expr) -> relax.Call:
    """A matmul or a 2-D convolution like `layer`, on other operands and with sums of this type."""
    if op_name(layer) == "matmul":
        return relax.op.matmul(data, weights, out_dtype=dtype)
    options = {"groups": layer.attrs.groups, "out_dtype": dtype, **window_of(layer).options()}
    if op_name(layer) == "nn.conv2d":
        return relax.op.nn.conv2d(data, weights, **options)
    extra = layer.attrs.output_padding
    return relax.op.nn.conv2d_transpose(data, weights, output_padding=extra, **options)


def decodes(layer: relax.Var, flow: Dataflow) -> bool:
    """Whether a layer weighs probabilities, as YOLO's last does to find a box's edges."""
    *others, var = flow.data(layer)
    while only_copies(flow.value(var)):
        var = flow.data(var)[0]
    return not others and op_name(flow.value(var)) == "nn.softmax"


def per_channel(array: np.ndarray, shape: tuple[int, ...], axis: int) -> np.ndarray | None:
    """One number a channel, if `array`, broadcast to `shape`, varies along `axis` alone."""
    sizes = (1,) * (len(shape) - array.ndim) + array.shape
    if len(sizes) != len(shape) or sizes[axis] != array.size or array.size not in (1, shape[axis]):
        return None
    return np.broadcast_to(array.ravel(), shape[axis])


def bias_of(call: relax.Expr, graph: Graph) -> np.ndarray | None:
    """The bias as a vector, if `call` is `add(convolution or dense layer, constant a channel)`."""
    if op_name(call) != "add" or not is_constant(call.args[1]):
        return None
    axis = channel_axis(graph.value(call.args[0]))
    if axis is None:
        return None
    return per_channel(array_of(call.args[1]), shape_of(call.args[0]), axis)


def hardswish_input(call: relax.Expr, graph: Graph) -> relax.Expr | None:
    """x, if `call` is `x * clip(x * (1/6) + 0.5, 0, 1)`, the form that `optimize` gives HardSwish.

    Taught in :doc:`/doc/ops/hardswish`.
    """
    if op_name(call) != "multiply":
        return None
    x, inner = call.args
    for op, numbers in (("clip", [0, 1]), ("add", [0.5]), ("multiply", [1 / 6])):
        step = graph.value(inner)
        if op_name(step) != op:
            return None
        inner, *rest = step.args
        if not np.allclose(np.array([scalar(arg) for arg in rest], float), numbers, 1e-6, 0):
            return None
    return x if inner.same_as(x) else None


def bias_after(flow: Dataflow, layer: relax.Var) -> tuple[relax.Var, np.ndarray | None]:
    """The variable that holds a layer's biased result, and the bias; or `(layer, None)`."""
    users = flow.users[layer]
    alone = len(users) == 1 and layer not in flow.outputs
    bias = bias_of(flow.value(users[0]), flow) if alone else None
    return (layer, None) if bias is None else (users[0], bias)
