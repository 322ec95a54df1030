"""Dense layers and normalizations."""

import numpy as np
from tvm import relax
from tvm.relax import op

from d2py.frontend.converters.movement import pad_constant, reshape
from d2py.frontend.converters.table import converts
from d2py.frontend.node import Node, Value, as_tensor
from d2py.graph.ir import const, dtype_of, shape_of


def _matrix(node: Node, index: int, flag: str) -> relax.Expr:
    x = node.value(index)
    if not node.attribute(flag):
        return as_tensor(x)
    return as_tensor(x.T) if isinstance(x, np.ndarray) else op.permute_dims(x)


@converts("Gemm")
def _gemm(node: Node) -> relax.Expr:
    y = node.emit(op.matmul(_matrix(node, 0, "transA"), _matrix(node, 1, "transB")))
    bias, dtype = node.tensor(2), dtype_of(y)
    alpha, beta = node.attribute("alpha"), node.attribute("beta")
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
    if node.setting("training_mode", 2) and node.setting("ratio", 1) != 0:
        node.refuse("it is in training mode; call model.eval() before exporting")
    return node.value(0), np.broadcast_to(True, node.shape(0))


@converts("BatchNormalization")
def _batch_norm(node: Node) -> tuple[Value, ...]:
    node.ignore("momentum")
    if node.attribute("training_mode") or any(node.proto.output[1:]):
        node.refuse(
            "it is in training mode; call model.eval() before exporting, on a model whose batch "
            "norms track running statistics"
        )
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


@converts("GroupNormalization", "InstanceNormalization")
def _group_norm(node: Node) -> relax.Expr:
    # Not nn.group_norm, whose variance is a difference of squares and loses digits.
    x, shape = node.tensor(0), node.shape(0)
    groups = node.emit(reshape(x, (shape[0], node.attribute("num_groups", shape[1]), -1)))
    centred = node.emit(groups - op.mean(groups, 2, keepdims=True))
    epsilon = const(node.attribute("epsilon"), dtype_of(x))
    y = centred * op.rsqrt(op.mean(centred * centred, 2, keepdims=True) + epsilon)
    each, target = [-1] + [1] * len(shape[2:]), shape
    if node.shape(1) != shape[1:2]:  # until opset 21, the scale was for each group
        each, target = [-1, 1], shape_of(groups)
    scale, bias = (as_tensor(reshape(node.value(index), each)) for index in (1, 2))
    return reshape(node.emit(op.reshape(y, target) * scale + bias), shape)


@converts("LpNormalization")
def _lp_norm(node: Node) -> relax.Expr:
    x, axis = node.tensor(0), node.attribute("axis")
    norms = {1: op.sum(op.abs(x), axis, True), 2: op.sqrt(op.sum(x * x, axis, True))}
    tiny = const(np.finfo(dtype_of(x)).tiny, dtype_of(x))  # a vector of zeros stays one
    return x / op.maximum(norms[node.attribute("p")], tiny)


@converts("RoiAlign")
def _roi_align(node: Node) -> relax.Expr:
    x, boxes, photos = node.tensors()
    aligned = node.attribute("coordinate_transformation_mode") == "half_pixel"
    scale, dtype = node.attribute("spatial_scale"), dtype_of(boxes)
    shift = 0.5 / scale if aligned else 0  # TVM's `aligned` does not shift the boxes
    boxes = boxes - const(shift, dtype)
    boxes = op.concat([op.astype(op.reshape(photos, (-1, 1)), dtype), boxes], 1)
    size = (node.attribute("output_height"), node.attribute("output_width"))
    return op.vision.roi_align(x, boxes, size, scale, node.attribute("sampling_ratio"), aligned)


@converts("LRN")
def _local_response_norm(node: Node) -> relax.Expr:
    x, shape, size = node.tensor(0), node.shape(0), node.attribute("size")
    alpha, beta, bias = (const(node.attribute(n), dtype_of(x)) for n in ("alpha", "beta", "bias"))
    squares = node.emit(reshape(node.emit(x * x), (shape[0], 1, shape[1], int(np.prod(shape[2:])))))
    padded = pad_constant(squares, [0, 0, (size - 1) // 2, 0], [0, 0, size // 2, 0])
    return x / op.power(op.reshape(op.nn.avg_pool2d(padded, (size, 1)), shape) * alpha + bias, beta)
