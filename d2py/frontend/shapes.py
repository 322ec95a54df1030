"""Checking the `shapes` argument, and fixing a graph's inputs with it."""

import operator
from collections.abc import Mapping
from typing import Any

import onnx

from d2py.errors import InputError, UnsupportedError

Shapes = Mapping[str, Any]  # each value is a shape, or an example array that has one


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


def fix_inputs(graph: onnx.GraphProto, shapes: Shapes) -> None:
    """Gives every input a static shape, and forgets the shapes that followed from the old ones."""
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    names = [value.name for value in inputs]
    if unknown := [name for name in shapes if name not in names]:
        raise InputError(f"The model has no input {unknown[0]!r}. In `shapes`, use {names}.")
    for value in inputs:
        if not value.type.HasField("tensor_type"):
            raise UnsupportedError(f"The input {value.name!r} is no tensor. Export it as tensors.")
        tensor = value.type.tensor_type
        declared = [
            d.dim_value if d.dim_value > 0 else d.dim_param or "?" for d in tensor.shape.dim
        ]
        if value.name in shapes:
            shape = as_shape(value.name, shapes[value.name])
            if tensor.HasField("shape") and len(shape) != len(declared):
                raise InputError(
                    f"The input {value.name!r} has {len(declared)} axes, {declared}, but `shapes` "
                    f"gives it {len(shape)}, {shape}. Give a size for each axis."
                )
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(tensor.elem_type, shape))
        elif not tensor.HasField("shape") or any(isinstance(size, str) for size in declared):
            sizes = ", ".join(f"<{s}>" if isinstance(s, str) else str(s) for s in declared) or "..."
            raise InputError(
                f"The input {value.name!r} has a dynamic axis, and d2py compiles for fixed sizes. "
                f"Pass shapes={{{value.name!r}: ({sizes})}} with a number for each open size."
            )
    del graph.input[:], graph.value_info[:]
    graph.input.extend(inputs)
    for value in graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
