"""Convolution and pooling. However the source spells its padding, it becomes explicit numbers."""

import numpy as np
from tvm import relax
from tvm.relax import op

from d2py.frontend.converters.movement import pad_constant, reshape, scatter, take
from d2py.frontend.converters.table import converts
from d2py.frontend.node import Node, as_tensor
from d2py.graph.ir import const, dtype_of
from d2py.graph.windows import Window

# By the number of spatial axes.
CONV = {1: op.nn.conv1d, 2: op.nn.conv2d, 3: op.nn.conv3d}
CONV_TRANSPOSE = {1: op.nn.conv1d_transpose, 2: op.nn.conv2d_transpose, 3: op.nn.conv3d_transpose}
MAX_POOL = {1: op.nn.max_pool1d, 2: op.nn.max_pool2d, 3: op.nn.max_pool3d}
AVERAGE_POOL = {1: op.nn.avg_pool1d, 2: op.nn.avg_pool2d, 3: op.nn.avg_pool3d}


def _window(node: Node, size: tuple[int, ...]) -> Window:
    extent = node.shape(0)[2:]
    rank = len(extent)
    if not 1 <= rank <= 3:
        node.refuse(f"{rank} spatial axes are not supported")
    if tuple(node.attribute("kernel_shape", size)) != size:
        node.refuse(f"its kernel_shape differs from that of its weights, {size}")
    strides = tuple(node.attribute("strides") or [1] * rank)
    dilation = tuple(node.attribute("dilations") or [1] * rank)
    pads = list(node.attribute("pads") or [0] * 2 * rank)
    window = Window(extent, size, strides, dilation, tuple(pads))
    mode = node.attribute("auto_pad") or "NOTSET"
    if mode != "NOTSET" and (mode not in ("VALID", "SAME_UPPER", "SAME_LOWER") or any(pads)):
        node.refuse(f"auto_pad={mode!r} with pads={pads} has no clear meaning")
    if mode.startswith("SAME"):
        last_start = (np.array(extent) - 1) // strides * strides
        return _padded(window, last_start - window.slack, mode)
    return window


def _padded(window: Window, total: np.ndarray, mode: str) -> Window:
    """Divides padding between the two ends. The mode says which end gets an odd one."""
    total = total.clip(min=0)
    before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    return window.with_padding(before, total - before)


def _add_bias(node: Node, y: relax.Expr) -> relax.Expr:
    if node.value(2) is None:
        return y
    return y + as_tensor(reshape(node.value(2), [1, -1] + [1] * (len(node.shape(0)) - 2)))


@converts("Conv")
def _conv(node: Node) -> relax.Expr:
    window = _window(node, node.shape(1)[2:])
    if window.slack.min() < 0:
        node.refuse(f"its input, {node.shape(0)}, is smaller than its kernel")
    conv, groups = CONV[len(window.size)], node.attribute("group")
    return _add_bias(node, conv(node.tensor(0), node.tensor(1), groups=groups, **window.options()))


@converts("ConvTranspose")
def _conv_transpose(node: Node) -> relax.Expr:
    window, mode = _window(node, node.shape(1)[2:]), node.attribute("auto_pad")
    rank, extra = len(window.size), np.array(node.attribute("output_padding", 0))
    full = (np.array(window.extent) - 1) * window.strides + window.reach + extra
    if wanted := node.attribute("output_shape"):
        window = _padded(window, full - wanted[-rank:], mode)
        extra = extra + (wanted[-rank:] - full).clip(min=0)
    elif mode.startswith("SAME"):
        window = _padded(window, full - np.multiply(window.extent, window.strides), mode)
    # Here padding crops the result. What output_padding adds beyond the crop is zeros.
    beyond = (extra - window.after).clip(min=0)
    window = window.with_padding(window.before, (window.after - extra).clip(min=0))
    inside = np.minimum(beyond, np.array(window.strides) - 1)
    y = CONV_TRANSPOSE[rank](
        node.tensor(0),
        node.tensor(1),
        output_padding=inside.tolist(),
        groups=node.attribute("group"),
        **window.options(),
    )
    return _add_bias(node, pad_constant(y, [0] * (rank + 2), [0, 0, *(beyond - inside)]))


@converts("AveragePool", "LpPool", "MaxPool")
def _pool(node: Node) -> relax.Expr | tuple[relax.Expr, ...]:
    x, kernel = node.tensor(0), tuple(node.attribute("kernel_shape"))
    stated, dtype = _window(node, kernel), dtype_of(x)
    steps = stated.slack / stated.strides
    counts = np.floor(steps).astype(int) + 1
    if node.attribute("ceil_mode"):
        # One more window may hang over the end, provided that it starts inside the input.
        counts = np.ceil(steps).astype(int) + 1
        starts_outside = (counts - 1) * stated.strides >= np.add(stated.before, stated.extent)
        counts[starts_outside] -= 1
    if counts.min() < 1:
        node.refuse(f"its input, {node.shape(0)}, is smaller than its kernel")
    window = stated.covering(counts.tolist())

    if node.proto.op_type == "MaxPool":
        node.ignore("storage_order")  # of the indices
        y = MAX_POOL[len(kernel)](x, kernel, **window.options())
        return (y, _peak_indices(node, window, counts)) if any(node.proto.output[1:]) else y
    average = AVERAGE_POOL[len(kernel)]
    if node.proto.op_type == "LpPool":
        p = node.attribute("p")
        powers = op.power(op.abs(x), const(p, dtype))
        mean = average(powers, kernel, count_include_pad=True, **window.options())
        return op.power(mean * const(np.prod(kernel), dtype), const(1 / p, dtype))
    with_pad = bool(node.attribute("count_include_pad"))
    if max(window.dilation) == 1 and not (with_pad and window != stated):
        return average(x, kernel, count_include_pad=with_pad, **window.options())
    if max(window.dilation) > 1 and with_pad and window != stated:
        node.refuse("runtimes disagree on ceil_mode together with count_include_pad and dilations")
    # TVM would count other elements than ONNX does: divide by them all, then correct each window.
    mean = average(x, kernel, count_include_pad=True, **window.options())
    return mean * const(np.prod(kernel) / stated.divisors(counts.tolist(), with_pad), dtype)


def _peak_indices(node: Node, window: Window, counts: np.ndarray) -> relax.Expr:
    """Where in the whole input each maximum lies."""
    (n, c, *size), rank = node.shape(0), len(counts)
    coordinates = []  # broadcast together, they have the shape (*counts, *kernel)
    for axis, count in enumerate(counts):
        taps, inside = window.taps(axis, count), window.counted(axis, count)
        taps = np.where(inside, taps, taps[np.arange(count), inside.argmax(1), None])
        coordinates.append(np.expand_dims(taps, [a for a in range(2 * rank) if a % rank != axis]))
    read, reported = (
        np.ravel_multi_index(coordinates, size, order=order).reshape(counts.prod(), -1)
        for order in ("C", "F" if node.attribute("storage_order") else "C")
    )
    peaks = op.argmax(take(op.reshape(node.tensor(0), (n * c, -1)), read, 1), -1)
    rows, planes = np.arange(0, read.size, read.shape[1]), np.arange(n * c)[:, None] * np.prod(size)
    indices = op.take(const(reported.ravel()), peaks + const(rows), 0, "clip") + const(planes)
    return op.reshape(indices, (n, c, *counts.tolist()))


@converts("MaxUnpool")
def _max_unpool(node: Node) -> relax.Expr:
    x, window = node.tensor(0), _window(node, tuple(node.attribute("kernel_shape")))
    size = (
        (np.array(window.extent) - 1) * window.strides + window.size - window.before - window.after
    )
    shape = [*node.shape(0)[:2], *size.tolist()]
    if node.setting("output_shape", 2, shape) != shape:
        node.refuse(f"runtimes disagree on an output_shape other than {shape}")
    places = op.floor_mod(node.tensor(1), const(np.prod(shape)))
    return scatter(node.emit(op.zeros(shape, dtype_of(x))), places, x)
