"""Where a tensor's elements lie in memory.

The graph keeps its logical NCHW shapes. A layout, a transpose, a slice or a place inside a concat
is only a set of strides, and costs nothing until a kernel reads it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.lib.stride_tricks import as_strided

CHANNELS_LAST = (0, 2, 3, 1)
Halo = tuple[int, ...]  # spare pixels at the top, left, bottom and right of an image
NO_HALO: Halo = (0, 0, 0, 0)


@dataclass(eq=False)
class Storage:
    """One block of memory: a constant, a part of the arena, or a tensor of its own."""

    shape: tuple[int, ...]
    dtype: str
    data: np.ndarray | None = None
    in_arena: bool = False

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


@dataclass(frozen=True)
class View:
    """Element `index` lies at `offset + sum(index * strides)` of the storage."""

    storage: Storage
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    halo: Halo = NO_HALO
    # The steps down and right in the halo. An image one pixel high or wide has none of its own.
    pitch: tuple[int, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        # An axis of one element never steps. Agreeing on 0 makes equal views compare equal.
        steps = zip(self.shape, self.strides, strict=True)
        object.__setattr__(self, "strides", tuple(0 if n == 1 else step for n, step in steps))

    @staticmethod
    def whole(storage: Storage) -> "View":
        """All of a storage, in row-major order."""
        shape = storage.shape
        return View(storage, shape, tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))))

    @staticmethod
    def of(array: np.ndarray) -> "View":
        """A constant."""
        return View.whole(Storage(array.shape, str(array.dtype), np.asarray(array, order="C")))

    @staticmethod
    def allocate(
        shape: Sequence[int], dtype: str, order: Sequence[int], halo: Halo = NO_HALO
    ) -> "View":
        """A new tensor in the arena, whose axes lie in `order`, outermost first."""
        if halo != NO_HALO:
            (n, c, h, w), (top, left, bottom, right) = shape, halo
            padded = View.allocate((n, c, top + h + bottom, left + w + right), dtype, order)
            inside = padded.slice(2, top, h).slice(3, left, w)
            return replace(inside, halo=halo, pitch=padded.strides[2:])
        storage = Storage(tuple(shape[axis] for axis in order), dtype, in_arena=True)
        return View.whole(storage).permute(inverse(order))

    @property
    def dtype(self) -> str:
        return self.storage.dtype

    @property
    def is_constant(self) -> bool:
        return self.storage.data is not None

    @property
    def is_integer(self) -> bool:
        return bool(np.issubdtype(self.dtype, np.integer))

    @property
    def is_narrow(self) -> bool:
        """Whether several elements share the 32-bit word that a dot product takes."""
        return self.storage.itemsize < 4

    @property
    def size(self) -> int:
        """How many different elements it has."""
        return math.prod(n for n, step in zip(self.shape, self.strides, strict=True) if step)

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from outermost to innermost in memory."""
        steps = [abs(step) or math.inf for step in self.strides]
        return tuple(sorted(range(len(steps)), key=lambda axis: -steps[axis]))

    def is_contiguous(self, axis: int) -> bool:
        """Whether one vector load reads neighbours along `axis`."""
        return self.strides[axis] == 1 or self.shape[axis] == 1

    def holds(self, halo: Halo) -> bool:
        """Whether a convolution finds this much room for its padding."""
        return all(have >= need for have, need in zip(self.halo, halo, strict=True))

    def padded(self, padding: Halo) -> "View":
        """The image together with this much of its halo."""
        if not any(padding):
            return self
        (n, c, h, w), (top, left, bottom, right) = self.shape, padding
        shape = n, c, top + h + bottom, left + w + right
        offset = self.offset - top * self.pitch[0] - left * self.pitch[1]
        return View(self.storage, shape, (*self.strides[:2], *self.pitch), offset)

    def array(self) -> np.ndarray:
        """A constant's values, with each broadcast axis cut to one element."""
        assert self.storage.data is not None
        data = self.storage.data.reshape(-1)[self.offset :]
        shape = [n if step else 1 for n, step in zip(self.shape, self.strides, strict=True)]
        return as_strided(data, shape, [step * data.itemsize for step in self.strides])

    def permute(self, axes: Sequence[int]) -> "View":
        shape, strides = (tuple(of[axis] for axis in axes) for of in (self.shape, self.strides))
        return View(self.storage, shape, strides, self.offset)

    def slice(self, axis: int, start: int, size: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        offset = self.offset + start * strides[axis]
        shape[axis], strides[axis] = size, strides[axis] * step
        halo = self.halo if axis < 2 and step == 1 else NO_HALO
        return View(self.storage, tuple(shape), tuple(strides), offset, halo, self.pitch)

    def broadcast(self, shape: Sequence[int]) -> "View":
        strides = (0,) * (len(shape) - len(self.shape)) + self.strides
        return View(self.storage, tuple(shape), strides, self.offset)

    def try_reshape(self, shape: Sequence[int]) -> "View | None":
        """The same elements in another shape, or None if that takes a copy."""
        phantom = as_strided(np.empty(1, "uint8"), self.shape, self.strides)  # never read
        try:
            phantom = np.reshape(phantom, shape, copy=False)
        except ValueError:
            return None
        return View(self.storage, phantom.shape, phantom.strides, self.offset)

    def reshape(self, shape: Sequence[int]) -> "View":
        """The same elements in a shape that is known to need no copy."""
        view = self.try_reshape(shape)
        assert view is not None, (self, shape)
        return view


def inverse(order: Sequence[int]) -> list[int]:
    """The permutation that undoes `order`."""
    return sorted(range(len(order)), key=lambda axis: order[axis])


def merged(views: Sequence[View], axes: Sequence[int]) -> list[int]:
    """The sizes of `axes` once the neighbours that every view walks as one are joined."""
    sizes: list[int] = []
    previous = None
    for axis in axes:
        size = views[0].shape[axis]
        if size == 1:
            continue
        if previous is not None and all(
            view.strides[previous] == view.strides[axis] * size for view in views
        ):
            sizes[-1] *= size
        else:
            sizes.append(size)
        previous = axis
    return sizes or [1]
