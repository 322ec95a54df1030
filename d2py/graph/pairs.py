"""Reading and writing `quantize` and `dequantize`: which numbers the integers stand for."""

from dataclasses import dataclass, field, replace

import numpy as np
from tvm import relax

from d2py.graph.ir import Graph, along, array_of, const, dtype_of, is_constant, op_name, scalar

BYTES = ("uint8", "int8")


@dataclass(frozen=True, eq=False)
class Grid:
    """The 256 values that a tensor can take: `(integer - zero_point) * scale + offset`.

    Each of the three holds one number for each position along `axis`, or one for all. Relax's
    pairs have no offset, so the quantizer writes that as an addition. Taught in
    :doc:`/doc/quantization/arithmetic`.
    """

    scale: np.ndarray
    zero_point: np.ndarray
    offset: np.ndarray = field(default_factory=lambda: np.zeros(1, "float32"))
    axis: int = 1

    def values(self, integers: np.ndarray) -> np.ndarray:
        """What integers stand for, in an array of positions x channels."""
        return (integers.astype("float32") - self.zero_point) * self.scale + self.offset

    def snap(self, rows: np.ndarray) -> np.ndarray:
        """The nearest values on the grid, for an array of positions x channels."""
        limits = np.iinfo(self.zero_point.dtype)
        integers = np.rint((rows - self.offset) / self.scale) + self.zero_point
        return self.values(integers.clip(limits.min, limits.max))

    @property
    def is_uniform(self) -> bool:
        """Whether all positions have the same scale and zero point."""
        return not (np.ptp(self.scale) or np.ptp(self.zero_point))

    def equals(self, other: "Grid") -> bool:
        """Whether the scales and zero points are the same, position by position."""
        if self.axis != other.axis and not (self.is_uniform and other.is_uniform):
            return False
        ours, theirs = self.compact(), other.compact()
        same_scale = np.array_equal(ours.scale, theirs.scale)
        return same_scale and np.array_equal(ours.zero_point, theirs.zero_point)

    def select(self, positions: np.ndarray | slice) -> "Grid":
        """The grid of some positions along its axis."""
        vectors = self.scale, self.zero_point, self.offset
        scale, zero_point, offset = (v if v.size == 1 else v[positions] for v in vectors)
        return Grid(scale, zero_point, offset, self.axis)

    def compact(self) -> "Grid":
        """The same grid, with one number in place of a vector whose numbers are all equal."""
        scale, zero = (v if np.ptp(v) else v[:1] for v in (self.scale, self.zero_point))
        return replace(self, scale=scale, zero_point=zero)

    def spelled_out(self) -> "Grid":
        """The same grid, with as many scales as zero points."""
        scale, zero = np.broadcast_arrays(self.scale, self.zero_point)
        return replace(self, scale=scale, zero_point=zero)

    def shaped(self, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """The scale and the zero point, shaped to broadcast against a tensor of this rank."""
        shape = along(self.axis, rank)
        return self.scale.reshape(shape), self.zero_point.reshape(shape)


def grid_of(call: relax.Expr) -> Grid | None:
    """The grid of a `quantize` or a `dequantize`. None for other calls, or if it is computed."""
    if op_name(call) not in ("quantize", "dequantize") or not all(map(is_constant, call.args[1:])):
        return None
    scale, zero_point = (array_of(vector).ravel() for vector in call.args[1:])
    return Grid(scale, zero_point, axis=call.attrs.axis % max(call.args[0].ty.ndim, 1))


def integer_type(call: relax.Call) -> str:
    """The type of the integers that a `quantize` writes or a `dequantize` reads."""
    return dtype_of(call if op_name(call) == "quantize" else call.args[0])


def quantize(x: relax.Expr, grid: Grid, dtype: str) -> relax.Expr:
    return relax.op.quantize(x, *_arguments(grid), dtype)


def dequantize(integers: relax.Expr, grid: Grid, bits: int = 8) -> relax.Expr:
    """Relax has no type for fewer than 8 bits, so a `clip` of the bytes stands for those."""
    if bits < 8:
        integers = relax.op.clip(integers, 0, largest(bits))
    return relax.op.dequantize(integers, *_arguments(grid))


def bits_of(integers: relax.Expr, graph: Graph) -> tuple[relax.Expr, int]:
    """The stored bytes behind a `dequantize`'s operand, and how many of their bits it reads."""
    value = graph.value(integers)
    if op_name(value) == "clip" and dtype_of(value) == "uint8":
        bounds = [scalar(bound) for bound in value.args[1:]]
        for bits in range(1, 8):
            if bounds == [0, largest(bits)]:
                return value.args[0], bits
    return integers, 8


def largest(bits: int) -> int:
    """The largest unsigned integer of so many bits."""
    return (1 << bits) - 1


def quantized(call: relax.Call, x: np.ndarray, scale: np.ndarray, zero: np.ndarray) -> np.ndarray:
    """What a `quantize` computes."""
    shape, limits = along(call.attrs.axis, x.ndim), np.iinfo(dtype_of(call))
    return np.clip(np.rint(x / scale.reshape(shape)) + zero.reshape(shape), limits.min, limits.max)


def dequantized(call: relax.Call) -> np.ndarray:
    """The real numbers that a `dequantize` of constants stands for."""
    integers, scale, zero = map(array_of, call.args)
    shape = along(call.attrs.axis, integers.ndim)
    real = (integers.astype("float64") - zero.reshape(shape)) * scale.reshape(shape)
    return np.asarray(real, dtype_of(call))


def _arguments(grid: Grid) -> tuple[relax.Expr, relax.Expr, int]:
    if grid.is_uniform:
        return const(grid.scale[0]), const(grid.zero_point[0]), 0
    return const(grid.scale.squeeze()), const(grid.zero_point.squeeze()), grid.axis
