"""What a converter sees of one ONNX node. It notes what was read, so that nothing is ignored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeAlias

import numpy as np
import onnx
from tvm import relax

from d2py.errors import UnsupportedError
from d2py.graph.ir import HALVES, const, shape_of

# Known at import, known at run time, or a sequence of those.
Value: TypeAlias = np.ndarray | relax.Expr | list
Converter = Callable[["Node"], Any]  # returns a Value, or a tuple with one for each output
DTYPES = {"bool", "float32", "float64", "int8", "int16", "int32", "int64"}
DTYPES |= {"uint8", "uint16", "uint32", "uint64"}


def computed_as(dtype: np.dtype) -> str:
    """The type in which the module computes: a CPU is faster and more exact in fp32 than fp16."""
    if dtype.name not in DTYPES and dtype.name not in HALVES:
        raise UnsupportedError(f"the type {dtype.name} is not supported")
    return "float32" if dtype.name in HALVES else dtype.name


def as_tensor(value: Value) -> relax.Expr:
    """A value as a Relax expression."""
    return const(value, computed_as(value.dtype)) if isinstance(value, np.ndarray) else value


@dataclass
class Node:
    """One ONNX node with its inputs. Taught in :doc:`/doc/frontends/wrong-import`."""

    proto: onnx.NodeProto
    opset: int
    inputs: Sequence[Value | None]
    builder: relax.BlockBuilder
    schema: onnx.defs.OpSchema | None = None
    # What ONNX's own inference says of the first output.
    output_dtype: np.dtype = np.dtype("float32")  # noqa: RUF009
    output_shape: tuple[int, ...] | None = None
    _read: set[str | int] = field(default_factory=set)

    def attribute(self, name: str, default: Any = None) -> Any:
        """An attribute's value; if it is absent, the default of this opset, or else `default`."""
        self._read.add(name)
        found = next((a for a in self.proto.attribute if a.name == name), self._default(name))
        if found is None:
            return default
        value = onnx.helper.get_attribute_value(found)
        return value.decode() if isinstance(value, bytes) else value

    def value(self, index: int) -> Any:
        """An input as it is: an array if it is known at import, and None if it was left out."""
        self._read.add(index)
        return self.inputs[index] if index < len(self.inputs) else None

    def tensor(self, index: int) -> relax.Expr:
        """An input as a Relax expression, or None if it was left out."""
        return as_tensor(self.value(index))

    def tensors(self) -> list[relax.Expr]:
        """All inputs as Relax expressions."""
        return [self.tensor(index) for index in range(len(self.inputs))]

    def shape(self, index: int) -> tuple[int, ...]:
        """The shape of an input."""
        value = self.value(index)
        return value.shape if isinstance(value, np.ndarray) else shape_of(value)

    def setting(self, name: str, index: int, default: Any = None) -> Any:
        """Plain numbers that were an attribute in early opsets and are an input in later ones."""
        value = self.value(index)
        if isinstance(value, relax.Expr):
            self.refuse(f"its {name} ({self.proto.input[index]!r}) must not depend on the input")
        return self.attribute(name, default) if value is None else value.tolist()

    def number(self, name: str, index: int, default: Any = None) -> Any:
        """A `setting` of one number, which exporters write as a scalar or as a vector."""
        return np.ravel(self.setting(name, index, default))[0].item()

    def emit(self, expr: relax.Expr) -> relax.Expr:
        """Binds `expr` to a variable, which has a shape and can be read several times."""
        expr = self.builder.normalize(expr)
        if isinstance(expr, relax.Call | relax.TupleGetItem):
            return self.builder.emit(expr)
        return expr

    def ignore(self, *names: str | int) -> None:
        """Declares that these attributes, or inputs by position, cannot change the result."""
        self._read.update(names)

    def refuse(self, reason: str) -> NoReturn:
        """Gives up on this node. The importer adds its name to the message."""
        raise UnsupportedError(reason)

    def check_all_read(self) -> None:
        """Refuses the node if its converter overlooked an input, or an attribute that is set."""
        for index, value in enumerate(self.inputs):
            if value is not None and index not in self._read:
                self.refuse(f"its input {self.proto.input[index]!r} is not supported")
        for given in self.proto.attribute:
            if given.name in self._read:
                continue
            value, default = onnx.helper.get_attribute_value(given), self._default(given.name)
            if default is None or value != onnx.helper.get_attribute_value(default):
                self.refuse(f"{given.name}={self.attribute(given.name)!r} is not supported")

    def _default(self, name: str) -> onnx.AttributeProto | None:
        declared = self.schema.attributes.get(name) if self.schema else None
        return declared.default_value if declared and declared.default_value.type else None
