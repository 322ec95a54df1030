"""Tidying an ONNX graph: inputs of fixed shapes, and live nodes in order under unique names."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import onnx

from d2py.errors import InputError, UnsupportedError
from d2py.frontend.resizing import note_exported

Shapes = Mapping[str, Any]  # each value is a shape, or an example array that has one
ONNX_DOMAINS = ("", "ai.onnx")  # two names for that of ONNX's own operators


def as_shape(name: str, given: Any) -> tuple[int, ...]:
    """One entry of `shapes` as whole, positive numbers."""
    try:
        shape = tuple(operator.index(size) for size in getattr(given, "shape", given))
        if all(size > 0 for size in shape):
            return shape
    except TypeError:
        pass
    raise InputError(
        f"The shape of {name!r} is {given!r}. Give a tuple of positive whole numbers, "
        "such as (1, 3, 224, 224)."
    )


def dynamic_axis_error(name: str, declared: list[int | str]) -> InputError:
    """The error for an input in which the sizes that have names are still open."""
    sizes = ", ".join(f"<{s}>" if isinstance(s, str) else str(s) for s in declared) or "..."
    return InputError(
        f"The input {name!r} has a dynamic axis, and d2py compiles for fixed sizes. "
        f"Pass shapes={{{name!r}: ({sizes})}} with a number for each open size."
    )


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that a caller feeds. Older files list their weights as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def fix_inputs(graph: onnx.GraphProto, shapes: Shapes) -> None:
    """Gives every input a static shape, and forgets the shapes that followed from the old ones."""
    inputs = fed_inputs(graph)
    names = [value.name for value in inputs]
    if unknown := [name for name in shapes if name not in names]:
        raise InputError(f"The model has no input {unknown[0]!r}. In `shapes`, use {names}.")
    for value in inputs:
        if not value.type.tensor_type.elem_type:
            raise UnsupportedError(f"The input {value.name!r} is no tensor. Export it as tensors.")
        tensor = value.type.tensor_type
        declared = [
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or "?"
            for d in tensor.shape.dim
        ]
        if value.name in shapes:
            shape = as_shape(value.name, shapes[value.name])
            if tensor.HasField("shape") and len(shape) != len(declared):
                raise InputError(
                    f"The input {value.name!r} has {len(declared)} axes, {declared}, but `shapes` "
                    f"gives it {len(shape)}, {shape}. Give a size for each axis."
                )
            fixed = [n if isinstance(n, int) and n else new for n, new in zip(declared, shape)]
            if fixed and tuple(fixed) != shape:
                note_exported(value, fixed)
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(tensor.elem_type, shape))
        elif not tensor.HasField("shape") or any(isinstance(size, str) for size in declared):
            raise dynamic_axis_error(value.name, declared)
        elif len(declared) == 4 and declared[0] == 0:  # some tools write 0 for an open batch size
            raise dynamic_axis_error(value.name, ["batch", *declared[1:]])
    del graph.input[:], graph.value_info[:]
    graph.input.extend(inputs)
    for value in graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """The tensors that a node reads, those that its branches take from outside included."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from reads(inner)
        yield from (value.name for value in attribute.g.output)


def varying(graph: onnx.GraphProto, inputs: Iterable[str]) -> set[str]:
    """These tensors, and all that depend on their values and not only on their shapes."""
    found = set(inputs)
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and found.intersection(reads(node)):
            found.update(node.output)
    return found


def order_nodes(graph: onnx.GraphProto) -> None:
    """Drops the nodes that no output needs. Editing tools also leave nodes out of order."""
    nodes = list(graph.node)
    producers = {name: index for index, node in enumerate(nodes) for name in node.output}

    def ancestors(roots: list[int]) -> list[int]:
        order, seen, stack = [], set(), [(root, False) for root in reversed(roots)]
        while stack:
            index, finished = stack.pop()
            if finished:
                order.append(index)
            elif index not in seen:
                seen.add(index)
                stack.append((index, True))
                stack += [(producers[n], False) for n in reads(nodes[index]) if n in producers]
        return order

    live = ancestors([producers[value.name] for value in graph.output if value.name in producers])
    order = ancestors(sorted(live))
    if order != list(range(len(nodes))):
        del graph.node[:]
        graph.node.extend(nodes[index] for index in order)


def name_nodes(graph: onnx.GraphProto) -> None:
    """A node without a name goes by its output's, and a repeated name gets a number."""
    given = {node.name for node in graph.node}
    counts: dict[str, int] = {}
    for node in graph.node:
        name = stem = node.name or node.output[0]
        while name in counts or (name != node.name and name in given):
            counts[stem] = counts.get(stem, 0) + 1
            name = f"{stem}_{counts[stem]}"
        node.name = name
        counts[name] = 0
