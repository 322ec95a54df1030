"""Dense layers and normalizations."""

import numpy as np
from tvm import relax
from tvm.relax import op

from d2py.frontend.converters.movement import pad_constant, reshape
from d2py.frontend.converters.table import converts
from d2py.frontend.node import Node, Value, as_tensor
from d2py.graph.ir import const, dtype_of


@converts("Gemm")
def _gemm(node: Node) -> relax.Expr:
    a, b, bias = node.value(0), node.value(1), node.tensor(2)
    a, b = (
        (x.T if isinstance(x, np.ndarray) else op.permute_dims(x)) if node.attribute(flag) else x
        for x, flag in ((a, "transA"), (b, "transB"))
    )
    y = node.emit(op.matmul(as_tensor(a), as_tensor(b)))
    alpha, beta, dtype = node.attribute("alpha"), node.attribute("beta"), dtype_of(y)
    if "int" in dtype and (alpha % 1 or beta % 1):
        node.refuse("fractional factors on integers are not supported")
    y = y if alpha == 1 else y * const(alpha, dtype)
    if bias is None or beta == 0:
        return y
    return y + (bias if beta == 1 else bias * const(beta, dtype))


@converts("Einsum")
def _einsum(node: Node) -> relax.Expr:
    return op.einsum(node.tensors(), node.attribute("equation").replace(" ", ""))


@converts("Dropout")
def _dropout(node: Node) -> tuple[Value, ...]:
    node.ignore("ratio", 1, "seed")
    if node.setting("training_mode", 2):
        node.refuse("it is in training mode; call model.eval() before exporting")
    return node.value(0), np.broadcast_to(True, node.shape(0))


@converts("BatchNormalization")
def _batch_norm(node: Node) -> tuple[Value, ...]:
    node.ignore("momentum")
    if node.attribute("training_mode") or any(node.proto.output[1:]):
        node.refuse("it is in training mode; call model.eval() before exporting")
    epsilon = node.attribute("epsilon")
    return (node.emit(op.nn.batch_norm(*node.tensors(), 1, epsilon, training=False))[0],)


@converts("LayerNormalization")
def _layer_norm(node: Node) -> tuple[Value, ...]:
    x, shape, epsilon = node.tensor(0), node.shape(0), node.attribute("epsilon")
    axes = list(range(node.attribute("axis") % len(shape), len(shape)))
    inner, dtype = shape[axes[0] :], dtype_of(x)
    scale, bias = node.tensor(1), node.tensor(2)
    zeros = const(np.zeros(inner), dtype)
    if node.shape(1) == inner and (bias is None or node.shape(2) == inner):
        y = op.nn.layer_norm(x, scale, zeros if bias is None else bias, axes, epsilon)
    else:
        y = op.nn.layer_norm(x, const(np.ones(inner), dtype), zeros, axes, epsilon) * scale
        y = y if bias is None else y + bias
    spread = op.variance(x, axes, keepdims=True) + const(epsilon, dtype)
    return y, op.mean(x, axes, keepdims=True), op.rsqrt(spread)


@converts("LRN")
def _local_response_norm(node: Node) -> relax.Expr:
    x, shape, size = node.tensor(0), node.shape(0), node.attribute("size")
    alpha, beta, bias = (const(node.attribute(n), dtype_of(x)) for n in ("alpha", "beta", "bias"))
    squares = node.emit(reshape(node.emit(x * x), (shape[0], 1, shape[1], int(np.prod(shape[2:])))))
    padded = pad_constant(squares, [0, 0, (size - 1) // 2, 0], [0, 0, size // 2, 0])
    return x / op.power(op.reshape(op.nn.avg_pool2d(padded, (size, 1)), shape) * alpha + bias, beta)
