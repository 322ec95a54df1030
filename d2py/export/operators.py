"""The PyTorch code for each Relax operator that has no function of its own in PyTorch."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from d2py.export import quantized
from d2py.export.tracer import Tracer
from d2py.graph import operators
from d2py.graph.ir import along, array_of, ints, is_constant, op_name, shape_of
from d2py.graph.operators import CONVOLUTIONS, Operator
from d2py.graph.patterns import channel_axis, hardswish_input
from d2py.graph.sampling import nearest_indices, resize_positions, slices, split_sizes
from d2py.graph.windows import covering_window, window_of

Row = Callable[[Tracer], Any]

# By the number of spatial axes.
CONV_MODULES = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
CONV = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
CONV_TRANSPOSE = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}


def _by_name(name: str, row: Operator) -> Row:
    """The code for an operator whose row names a PyTorch function."""
    function = getattr(torch, name, None) or getattr(F, name)

    def call(op: Tracer) -> Any:
        settings = [getattr(op.attrs, attribute) for attribute in row.attributes]
        return function(*map(op.value, op.call.args), *settings)

    return call


def first(function: Callable[[Tracer, Any], Any]) -> Row:
    """The row that calls `function` with the tracer and the operator's first argument."""
    return lambda op: function(op, op.value(op.call.args[0]))


def _infix(function: Callable[[Any, Any], Any]) -> Row:
    return lambda op: function(op.operand(0), op.operand(1))


def _pad(x: Any, before: Any, after: Any, **options: Any) -> Any:
    """Pads the last axes. PyTorch lists them from the back."""
    widths = [width for pair in zip(before[::-1], after[::-1], strict=True) for width in pair]
    return F.pad(x, widths, **options) if any(widths) else x


def _convolution(op: Tracer, x: Any) -> Any:
    op.require(channel_axis(op.call) == 1, "in a layout that is not channels-first")
    op.require(op.dtype.is_floating_point, "on integers (quantize with integer_only=False)")
    rank, window = len(op.shape) - 2, window_of(op.call)
    before, after, weight, bias = window.before, window.after, op.call.args[1], op.take_bias()
    stride, dilation, groups = window.strides, window.dilation, op.attrs.groups
    transposed = op_name(op.call).endswith("transpose")
    if before != after and not transposed:
        x, before = _pad(x, before, after), (0,) * rank
    if is_constant(weight) and not transposed:
        outputs, inputs, *kernel = shape_of(weight)
        settings = inputs * groups, outputs, kernel, stride, before, dilation, groups
        layer = CONV_MODULES[rank](*settings, device="meta")
        return op.submodule(layer, x, weight=array_of(weight), bias=bias)
    tensors = x, op.weight(1), None if bias is None else op.member(bias, "bias", trained=True)
    if not transposed:
        return CONV[rank](*tensors, stride, before, dilation, groups)
    # A transposed convolution's padding crops its result; PyTorch crops both ends alike.
    crop, extra = tuple(map(min, before, after)), ints(op.attrs.output_padding)
    y = CONV_TRANSPOSE[rank](*tensors, stride, crop, extra, groups, dilation)
    return _pad(y, np.subtract(crop, before).tolist(), np.subtract(crop, after).tolist())


def _matmul(op: Tracer, x: Any) -> Any:
    op.require(op.dtype.is_floating_point, "on integers (quantize with integer_only=False)")
    weight, bias = op.call.args[1], op.take_bias()
    if is_constant(weight) and weight.ty.ndim == 2:
        layer = nn.Linear(*shape_of(weight), device="meta")
        return op.submodule(layer, x, weight=array_of(weight).T.copy(), bias=bias)
    y = x @ op.weight(1)
    return y if bias is None else y + op.member(bias, "bias", trained=True)


def _pool(op: Tracer, x: Any) -> Any:
    name, attrs = op_name(op.call).removeprefix("nn."), op.attrs
    op.require(attrs.layout.startswith("NC"), "in a layout that is not channels-first")
    pool = getattr(F, name)
    if name.startswith("adaptive"):
        return pool(x, op.shape[2:])
    window = window_of(op.call)
    size, stride, dilation = window.size, window.strides, window.dilation
    before, after = window.before, window.after
    beyond = np.subtract(covering_window(op.call).after, after)
    native = before == after and not beyond.any() and all(2 * np.array(before) <= size)
    if name.startswith("max"):
        if native:
            return pool(x, size, stride, before, dilation)
        padded = _pad(x, before, (after + beyond).tolist(), value=torch.finfo(op.dtype).min)
        return pool(padded, size, stride, 0, dilation)
    op.require(set(dilation) == {1}, "with dilation")
    if native:
        return pool(x, size, stride, before, False, bool(attrs.count_include_pad))
    share = window.divisors(op.shape[2:], bool(attrs.count_include_pad)) / math.prod(size)
    means = pool(_pad(x, before, (after + beyond).tolist()), size, stride)
    return means / op.member(share.astype("float32"), "share")


def _resize(op: Tracer, x: Any) -> Any:
    op.require(op.attrs.layout == "NCHW", "in a layout that is not channels-first")
    method, mode = op.attrs.method, op.attrs.coordinate_transformation_mode
    op.require(mode != "tf_crop_and_resize", "with cropping")
    old, new = shape_of(op.call.args[0])[2:], op.shape[2:]
    if method == "nearest_neighbor":
        picks = nearest_indices(op.call)
        repeats = (np.repeat(range(a), b // a) for a, b in zip(old, new, strict=True))
        if all(map(np.array_equal, picks, repeats)):
            return F.interpolate(x, new)
        rows, columns = (op.member(indices, "indices") for indices in picks)
        return x.index_select(2, rows).index_select(3, columns)
    usual = method == "linear" or (op.attrs.cubic_alpha == -0.75 and not op.attrs.cubic_exclude)
    if usual and mode in ("half_pixel", "align_corners"):
        name = "bilinear" if method == "linear" else "bicubic"
        return F.interpolate(x, new, mode=name, align_corners=mode == "align_corners")
    op.require(method == "linear", "with other cubic weights or coordinates than PyTorch's")
    for axis, position in enumerate(resize_positions(op.call), start=2):
        low = x.index_select(axis, op.member(np.floor(position).astype("int64"), "indices"))
        high = x.index_select(axis, op.member(np.ceil(position).astype("int64"), "indices"))
        blend = (position % 1).reshape(along(axis, 4)[axis:])
        x = low + (high - low) * op.member(blend, "blend")
    return x


def _grid_sample(op: Tracer, x: Any) -> Any:
    op.require(op.attrs.layout.startswith("NC"), "in a layout that is not channels-first")
    grid = op.value(op.call.args[1]).permute(0, *range(2, len(op.shape)), 1)
    method, padding = str(op.attrs.method), str(op.attrs.padding_mode)
    return F.grid_sample(x, grid, method, padding, bool(op.attrs.align_corners))


def _padding(op: Tracer, x: Any) -> Any:
    widths, mode = ints(op.attrs.pad_width), op.attrs.pad_mode
    if mode == "constant":
        return _pad(x, widths[0::2], widths[1::2], value=op.attrs.pad_value)
    op.require(not any(widths[:4]), f"in {mode} mode along the batch or the channels")
    return _pad(x, widths[4::2], widths[5::2], mode=mode)


def _affine(op: Tracer) -> tuple[Any, Any, float]:
    """A normalization's weight, bias and epsilon."""
    weight = op.weight(1) if op.attrs.scale else None
    bias = op.weight(2, "bias") if op.attrs.center else None
    return weight, bias, op.attrs.epsilon


def _layer_norm(op: Tracer, x: Any) -> Any:
    axes = [axis % len(op.shape) for axis in ints(op.attrs.axes)]
    sizes = [op.shape[axis] for axis in axes]
    last = list(range(len(op.shape) - len(axes), len(op.shape)))
    if axes == last:
        return F.layer_norm(x, sizes, *_affine(op))
    return F.layer_norm(x.movedim(axes, last), sizes, *_affine(op)).movedim(last, axes)


def _group_norm(op: Tracer, x: Any) -> Any:
    axes = sorted(axis % len(op.shape) for axis in ints(op.attrs.axes))
    usual = op.attrs.channel_axis == 1 and axes == list(range(2, len(op.shape)))
    op.require(usual, "over other axes than the spatial ones")
    return F.group_norm(x, getattr(op.attrs, "num_groups", op.shape[1]), *_affine(op))


def _reduction(method: str, **options: Any) -> Row:
    def row(op: Tracer, x: Any) -> Any:
        axes = range(op.call.args[0].ty.ndim) if op.attrs.axis is None else op.attrs.axis
        return getattr(x, method)(ints(axes), keepdim=bool(op.attrs.keepdims), **options)

    return first(row)


def _take(op: Tracer, x: Any) -> Any:
    op.require(op.attrs.axis is not None, "without an axis")
    indices, size = op.call.args[1], shape_of(op.call.args[0])[op.attrs.axis]
    if is_constant(indices):
        mode: Any = "clip" if op.attrs.mode == "clip" else "wrap"
        flat = op.member(np.arange(size).take(array_of(indices).ravel(), mode=mode), "indices")
    else:
        flat = op.value(indices).flatten().long()
        flat = flat.clamp(0, size - 1) if op.attrs.mode == "clip" else flat % size
    y = x.index_select(op.attrs.axis, flat)
    return y if indices.ty.ndim == 1 else y.reshape(op.shape)


def _slice(op: Tracer, x: Any) -> Any:
    cuts = list(slices(op.call))
    for axis, (cut, size) in enumerate(zip(cuts, shape_of(op.call.args[0]), strict=True)):
        if (cut.step or 1) < 0:  # PyTorch has no negative steps
            start, stop, step = cut.indices(size)
            x = x.flip(axis)
            cuts[axis] = slice(size - 1 - start, size - 1 - stop, -step)
    return x[tuple(cuts)]


def _reshape(op: Tracer, x: Any) -> Any:
    old = shape_of(op.call.args[0])
    flattens = len(old) > 2 and op.shape == (old[0], math.prod(old[1:]))
    return x.flatten(1) if flattens else x.reshape(op.shape)


def _multiply(op: Tracer) -> Any:
    x = hardswish_input(op.call, op.flow)
    return op.operand(0) * op.operand(1) if x is None else F.hardswish(op.value(x))


def _divide(op: Tracer) -> Any:
    x, y = op.operand(0), op.operand(1)
    return x / y if op.dtype.is_floating_point else torch.div(x, y, rounding_mode="trunc")


def _prelu(op: Tracer, x: Any) -> Any:
    axis = op.attrs.axis % len(op.shape)
    if axis == 1:
        return F.prelu(x, op.weight(1))
    return torch.where(x > 0, x, x * op.weight(1).reshape(along(axis, len(op.shape))[axis:]))


def _top(op: Tracer, x: Any) -> Any:
    top = torch.topk(x, op.attrs.k, op.attrs.axis, bool(op.attrs.largest))
    values, indices = top[0], top[1].to(getattr(torch, str(op.attrs.dtype)))
    return {"both": [values, indices], "values": values, "indices": indices}[op.attrs.ret_type]


def _cumsum(op: Tracer, x: Any) -> Any:
    op.require(op.attrs.axis is not None, "without an axis")
    total = x.cumsum(op.attrs.axis, dtype=op.dtype)
    return total - x if op.attrs.exclusive else total


def _index_of(function: Callable[..., Any]) -> Row:
    return first(lambda op, x: function(x, op.attrs.axis, bool(op.attrs.keepdims)).to(op.dtype))


INFIX = {
    **{"add": "add", "subtract": "sub", "power": "pow", "floor_divide": "floordiv"},
    **{"floor_mod": "mod", "equal": "eq", "not_equal": "ne", "less": "lt", "less_equal": "le"},
    **{"greater": "gt", "greater_equal": "ge"},
}
POOLS = [f"nn.{kind}_pool{n}d" for kind in ("max", "avg", "adaptive_avg") for n in (1, 2, 3)]

OPERATORS: dict[str, Row] = {
    **{name: _by_name(row.torch, row) for name, row in operators.OPERATORS.items() if row.torch},
    **{name: _infix(getattr(operator, python)) for name, python in INFIX.items()},
    **dict.fromkeys(CONVOLUTIONS, first(_convolution)),
    **dict.fromkeys(POOLS, first(_pool)),
    "matmul": first(_matmul),
    "einsum": first(lambda op, parts: torch.einsum(str(op.attrs.subscripts), *parts)),
    "multiply": _multiply,
    "divide": _divide,
    "astype": first(lambda op, x: x.to(op.dtype)),
    "quantize": quantized.fake_quantize,
    "dequantize": quantized.fake_dequantize,
    # Activations and normalizations
    "nn.gelu_tanh": first(lambda _, x: F.gelu(x, approximate="tanh")),
    "nn.prelu": first(_prelu),
    "nn.softmax": first(lambda op, x: x.softmax(op.attrs.axis)),
    "nn.log_softmax": first(lambda op, x: x.log_softmax(op.attrs.axis)),
    "nn.layer_norm": first(_layer_norm),
    "nn.group_norm": first(_group_norm),
    "nn.instance_norm": first(_group_norm),
    # Reductions
    "mean": _reduction("mean"),
    "sum": _reduction("sum"),
    "max": _reduction("amax"),
    "min": _reduction("amin"),
    "variance": _reduction("var", correction=0),
    "std": _reduction("std", correction=0),
    "cumsum": first(_cumsum),
    "argmax": _index_of(torch.argmax),
    "argmin": _index_of(torch.argmin),
    "topk": first(_top),
    # Moving data
    "reshape": first(_reshape),
    "permute_dims": first(lambda op, x: x.permute(ints(op.attrs.axes))),
    "broadcast_to": first(lambda op, x: x.expand(op.shape)),
    "concat": first(lambda op, parts: torch.cat(parts, op.attrs.axis)),
    "stack": first(lambda op, parts: torch.stack(parts, op.attrs.axis)),
    "split": first(lambda op, x: x.split(split_sizes(op.call), op.attrs.axis)),
    "strided_slice": first(_slice),
    "flip": first(lambda op, x: x.flip(op.attrs.axis)),
    "tile": first(lambda op, x: x.tile(ints(op.attrs.repeats))),
    "take": first(_take),
    "gather_elements": first(lambda op, x: x.gather(op.attrs.axis, op.operand(1).long())),
    "nn.pad": first(_padding),
    "image.resize2d": first(_resize),
    "image.grid_sample": first(_grid_sample),
}
