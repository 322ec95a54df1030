"""How the window of a convolution or a pooling slides over its input."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from tvm import relax

from d2py.graph.ir import ints, op_name, shape_of


@dataclass(frozen=True)
class Window:
    """Each field has a number for each spatial axis. `padding` has all befores, then all afters."""

    extent: tuple[int, ...]  # of the input
    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]

    @property
    def before(self) -> tuple[int, ...]:
        return self.padding[: len(self.size)]

    @property
    def after(self) -> tuple[int, ...]:
        return self.padding[len(self.size) :]

    @property
    def reach(self) -> np.ndarray:
        """The window's extent, with the gaps of its dilation."""
        return (np.array(self.size) - 1) * self.dilation + 1

    @property
    def slack(self) -> np.ndarray:
        """How far the window can move within the padded input."""
        return np.add(self.before, self.extent) + self.after - self.reach

    @property
    def is_plain(self) -> bool:
        """Whether it takes neighbouring pixels, at every position."""
        return set(self.strides + self.dilation) == {1}

    def with_padding(self, before: np.typing.ArrayLike, after: np.typing.ArrayLike) -> "Window":
        return replace(self, padding=tuple(np.concatenate([before, after]).tolist()))

    def covering(self, counts: Sequence[int]) -> "Window":
        """With enough padding after the input for so many positions, as `ceil_mode` may ask for."""
        overhang = np.maximum((np.array(counts) - 1) * self.strides - self.slack, 0)
        return self.with_padding(self.before, overhang + self.after)

    def taps(self, axis: int, count: int) -> np.ndarray:
        """The input's positions under each of `count` windows along one axis, padding included."""
        starts = np.arange(count)[:, None] * self.strides[axis] - self.before[axis]
        return starts + np.arange(self.size[axis]) * self.dilation[axis]

    def counted(self, axis: int, count: int, with_padding: bool = False) -> np.ndarray:
        """Which of those taps fall on the input, or on the input and its padding."""
        taps = self.taps(axis, count)
        if with_padding:
            return taps < self.extent[axis] + self.after[axis]
        return (taps >= 0) & (taps < self.extent[axis])

    def divisors(self, counts: Sequence[int], with_padding: bool) -> np.ndarray:
        """What an average divides its sum by, at each position of a result of the size `counts`."""
        counted = (self.counted(axis, count, with_padding) for axis, count in enumerate(counts))
        return reduce(np.multiply.outer, (taps.sum(axis=1).clip(min=1) for taps in counted))

    def options(self) -> dict[str, tuple[int, ...]]:
        """The keyword arguments that Relax's convolutions and poolings have in common."""
        return {"strides": self.strides, "dilation": self.dilation, "padding": self.padding}


def window_of(call: relax.Call) -> Window:
    """The window of a channels-first convolution or pooling, as its attributes state it."""
    attrs = call.attrs
    size = ints(attrs.pool_size) if "pool" in op_name(call) else shape_of(call.args[1])[2:]
    extent = shape_of(call.args[0])[2:]
    return Window(extent, size, ints(attrs.strides), ints(attrs.dilation), ints(attrs.padding))


def covering_window(call: relax.Call) -> Window:
    """The same, with the padding that a pooling's `ceil_mode` adds."""
    return window_of(call).covering(shape_of(call)[2:])
