"""Operators that move values and compute nothing."""

import math
from collections.abc import Sequence

import numpy as np
from tvm import relax
from tvm.relax import op

from d2py.frontend.converters.table import converts
from d2py.frontend.node import Node, Value, as_tensor
from d2py.graph.ir import const, dtype_of, shape_of


def reshape(value: Value, shape: Sequence[int]) -> Value:
    """A known array stays known, and a tensor that has the shape stays as it is."""
    if isinstance(value, np.ndarray):
        return value.reshape(shape)
    return value if shape_of(value) == tuple(shape) else op.reshape(value, tuple(shape))


def take(x: relax.Expr, indices: np.ndarray, axis: int) -> relax.Expr:
    """The elements at known indices along one axis."""
    return op.take(x, const(indices, "int64"), axis, "clip")  # TVM warns of its default mode


def pad_constant(
    x: relax.Expr, before: Sequence[int], after: Sequence[int], value: float = 0
) -> relax.Expr:
    """`x` with a border of one value."""
    widths = [int(width) for pair in zip(before, after, strict=True) for width in pair]
    return op.nn.pad(x, widths, "constant", float(value)) if any(widths) else x


@converts("Identity")
def _identity(node: Node) -> Value:
    return node.value(0)


@converts("Shape")
def _shape(node: Node) -> np.ndarray:
    return np.array(node.shape(0)[node.attribute("start") : node.attribute("end")], "int64")


@converts("Size")
def _size(node: Node) -> np.ndarray:
    return np.array(math.prod(node.shape(0)), "int64")


def _inferred_shape(node: Node) -> tuple[int, ...]:
    """The result's shape as ONNX infers it from the attributes and the second input."""
    node.setting("shape", 1)
    node.ignore("allowzero", "axes", "axis")
    if node.output_shape is None:
        node.refuse("the shape of its result is unknown")
    return node.output_shape


@converts("Flatten", "Reshape", "Squeeze", "Unsqueeze")
def _reshape(node: Node) -> Value:
    shape = _inferred_shape(node)
    if math.prod(shape) != math.prod(node.shape(0)):
        node.refuse(f"it reshapes {node.shape(0)} to {shape}, a size that the export has fixed")
    return reshape(node.value(0), shape)


@converts("Expand")
def _expand(node: Node) -> relax.Expr:
    shape = _inferred_shape(node)
    return node.tensor(0) if shape == node.shape(0) else op.broadcast_to(node.tensor(0), shape)


@converts("Tile")
def _tile(node: Node) -> relax.Expr:
    return op.tile(node.tensor(0), node.setting("repeats", 1))


@converts("Concat")
def _concat(node: Node) -> relax.Expr:
    parts, axis = [x for x in node.tensors() if 0 not in shape_of(x)], node.attribute("axis")
    return op.concat(parts, axis % len(node.shape(0))) if len(parts) > 1 else parts[0]


def split(node: Node, x: relax.Expr, sections: int | list[int], axis: int = -1) -> list[relax.Expr]:
    """`x` in so many equal parts, or cut at these positions. Relax refuses to make only one."""
    x = node.emit(x)
    if sections in (1, []):
        return [x]
    parts = node.emit(op.split(x, sections, axis % x.ty.ndim))
    return [node.emit(parts[index]) for index in range(len(parts.ty.fields))]


def _split(node: Node, sizes: Sequence[int]) -> list[Value]:
    x, shape = node.value(0), node.shape(0)
    axis, ends = node.attribute("axis") % len(shape), np.cumsum(sizes).tolist()
    if ends[-1] != shape[axis] or min(sizes) < 0:
        node.refuse(f"it splits {shape[axis]} elements into {list(sizes)}")
    if isinstance(x, np.ndarray):
        return list(np.split(x, ends[:-1], axis))
    parts = iter(split(node, x, sorted(set(ends) - {0, shape[axis]}), axis))
    empty = np.zeros((*shape[:axis], 0, *shape[axis + 1 :]), dtype_of(x))
    return [next(parts) if size else empty for size in sizes]


@converts("Split")
def _split_outputs(node: Node) -> tuple[Value, ...]:
    length = node.shape(0)[node.attribute("axis")]
    count = node.attribute("num_outputs", len(node.proto.output))
    size = math.ceil(length / count)
    even = [size] * (count - 1) + [length - size * (count - 1)]
    return tuple(_split(node, node.setting("split", 1) or even))


@converts("SplitToSequence")
def _split_to_sequence(node: Node) -> list[Value]:
    shape, sizes = list(node.shape(0)), node.setting("split", 1)
    length, keepdims = shape.pop(node.attribute("axis")), node.attribute("keepdims")
    if sizes is None and not keepdims:
        parts = [reshape(part, shape) for part in _split(node, [1] * length)]
        return [part if isinstance(part, np.ndarray) else node.emit(part) for part in parts]
    if not isinstance(sizes, list):
        sizes = [min(sizes or 1, length - start) for start in range(0, length, sizes or 1)]
    return _split(node, sizes)


@converts("SequenceAt")
def _sequence_at(node: Node) -> Value:
    return node.value(0)[node.number("position", 1)]


@converts("SequenceConstruct")
def _sequence(node: Node) -> list[Value]:
    return [node.value(index) for index in range(len(node.inputs))]


@converts("ConcatFromSequence")
def _concat_sequence(node: Node) -> relax.Expr:
    join = op.stack if node.attribute("new_axis") else op.concat
    return join([as_tensor(part) for part in node.value(0)], node.attribute("axis"))


@converts("Slice")
def _slice(node: Node) -> Value:
    x, shape = node.value(0), node.shape(0)
    starts, ends = node.setting("starts", 1), node.setting("ends", 2)
    axes = node.setting("axes", 3, range(len(starts)))
    steps = node.setting("steps", 4, [1] * len(starts))
    kept = [range(size) for size in shape]
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        endless = end in (2**31 - 1, 2**63 - 1)  # to ONNX Runtime, also with a negative step
        kept[axis] = kept[axis][max(start, -shape[axis]) : None if endless else end : step]
    if isinstance(x, np.ndarray):
        return x[np.ix_(*kept)]
    if not all(kept):
        return np.zeros([len(indices) for indices in kept], node.output_dtype)
    forward = []
    for axis, indices in enumerate(kept):
        if indices.step < 0:
            x = take(x, np.array(indices), axis)
        elif len(indices) < shape[axis]:
            forward.append((axis, indices.start, indices.stop, min(indices.step, shape[axis])))
    if not forward:
        return x
    axes, starts, ends, steps = map(list, zip(*forward, strict=True))
    return op.strided_slice(x, axes, starts, ends, steps)


@converts("Pad")
def _pad(node: Node) -> relax.Expr:
    x, shape, mode = node.tensor(0), node.shape(0), node.attribute("mode")
    widths = np.zeros((2, len(shape)), int)
    axes = node.setting("axes", 3, list(range(len(shape))))
    widths[:, axes] = np.reshape(node.setting("pads", 1), (2, -1))
    value = next(iter(np.ravel(node.setting("value", 2, 0))), 0)
    if mode == "constant":  # a negative width crops
        before, after = widths.clip(min=0).tolist()
        x = pad_constant(x, before, after, value)
    for axis, size in enumerate(shape):
        added, cropped = widths[:, axis].clip(min=0), (-widths[:, axis]).clip(min=0)
        if mode != "constant" and added.any():
            x = take(x, np.pad(np.arange(cropped[0], size - cropped[1]), added, mode), axis)
        elif cropped.any():
            stop = size + added.sum() - cropped[1]
            x = op.strided_slice(x, [axis], [int(cropped[0])], [int(stop)])
    return x


def _indices(node: Node, sizes: int | Sequence[int]) -> Value:
    """The second input, in which ONNX counts negative indices from the end and TVM does not."""
    indices = node.value(1)
    if isinstance(indices, np.ndarray):
        if np.any((indices >= sizes) | (indices < np.negative(sizes))):
            node.refuse(f"its indices are out of range for the size {sizes}")
        return np.asarray(indices % sizes, "int64")
    # The remainder also keeps an index that is out of range from reaching foreign memory.
    indices = indices if dtype_of(indices) == "int64" else op.astype(indices, "int64")
    return node.emit(op.floor_mod(indices, const(sizes, "int64")))


@converts("Gather", "GatherElements")
def _gather(node: Node) -> relax.Expr:
    axis = node.attribute("axis") % len(node.shape(0))
    x, indices = node.tensor(0), as_tensor(_indices(node, node.shape(0)[axis]))
    if node.proto.op_type == "Gather":
        return op.take(x, indices, axis, "clip")
    return op.gather_elements(x, indices, axis)


@converts("GatherND")
def _gather_nd(node: Node) -> relax.Expr:
    batch = node.attribute("batch_dims", 0)
    shape, depth = node.shape(0), node.shape(1)[-1]
    indices = _indices(node, shape[batch : batch + depth])
    if batch or not isinstance(indices, np.ndarray):
        return op.gather_nd(node.tensor(0), as_tensor(indices), batch)
    rows = np.ravel_multi_index(tuple(np.moveaxis(indices, -1, 0)), shape[:depth])
    return take(reshape(node.tensor(0), (math.prod(shape[:depth]), *shape[depth:])), rows, 0)


def scatter(
    x: relax.Expr, places: Value, updates: relax.Expr, reduction: str = "none"
) -> relax.Expr:
    """`x` with `updates` at `places`, which count through all of its elements."""
    shape, flat_x, flat_updates = shape_of(x), op.reshape(x, (-1,)), op.reshape(updates, (-1,))
    if isinstance(places, np.ndarray) and reduction == "none":  # as in `x[..., :2] = y`
        sources = np.arange(math.prod(shape))
        sources[places.ravel()] = sources.size + np.arange(places.size)
        return op.reshape(take(op.concat([flat_x, flat_updates]), sources, 0), shape)
    how = "update" if reduction == "none" else reduction
    places = op.reshape(as_tensor(places), (math.prod(shape_of(updates)),))
    return op.reshape(op.scatter_elements(flat_x, places, flat_updates, 0, how), shape)


@converts("Scatter", "ScatterElements", "ScatterND")
def _scatter(node: Node) -> relax.Expr:
    shape, reduction = node.shape(0), node.attribute("reduction", "none")
    if reduction not in ("none", "add", "mul", "min", "max"):
        node.refuse(f"reduction={reduction!r} is not supported")
    if 0 in node.shape(2):
        node.ignore(1, "axis")
        return node.tensor(0)
    strides = np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
    if node.proto.op_type == "ScatterND":
        depth = node.shape(1)[-1]
        indices, steps = _indices(node, shape[:depth]), strides[:depth]
        offsets = np.arange(strides[depth - 1])
    else:
        axis, grid = node.attribute("axis") % len(shape), np.indices((*node.shape(1), 1))[:-1]
        grid[axis] = 0
        indices, steps = _indices(node, shape[axis]), strides[axis]
        indices = reshape(indices, (*node.shape(1), 1))
        offsets = np.ravel_multi_index(tuple(grid), shape)
    if isinstance(indices, np.ndarray):
        places = (indices * steps).sum(-1, keepdims=True) + offsets
    else:
        places = op.sum(indices * const(steps), -1, keepdims=True) + const(offsets)
    return scatter(node.tensor(0), places, node.tensor(2), reduction)


@converts("SpaceToDepth")
def _space_to_depth(node: Node) -> relax.Expr:
    (n, c, h, w), block = node.shape(0), node.attribute("blocksize")
    order = {"DCR": [0, 3, 5, 1, 2, 4], "CRD": [0, 1, 3, 5, 2, 4]}[node.attribute("mode", "DCR")]
    blocks = op.reshape(node.tensor(0), (n, c, h // block, block, w // block, block))
    return op.reshape(op.permute_dims(blocks, order), (n, c * block**2, h // block, w // block))
