"""A simulated accelerator: its instruction set, its program format, and the loop that runs them.

It computes on integers only, with NumPy, and knows nothing of TVM. It models an accelerator's
results, not its speed. Taught in :doc:`/doc/accelerators/backend`.
"""

import base64
import io
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

Pair = Sequence[int]


def _taps(x: np.ndarray, size: Pair, strides: Pair, dilation: Pair) -> Iterator[np.ndarray]:
    """For each position in a sliding window, the pixels that it passes over."""
    reach = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, reach, axis=(2, 3))
    for row, column in np.ndindex(*size):
        yield windows[:, :, :: strides[0], :: strides[1], row * dilation[0], column * dilation[1]]


def conv(x: np.ndarray, weights: np.ndarray, strides: Pair, dilation: Pair, groups: int) -> Any:
    """A convolution without padding, summed in 32 bits, one window position at a time."""
    outputs, inputs, *size = weights.shape
    by_tap = weights.astype("int32").reshape(groups, outputs // groups, inputs, -1)
    total: Any = 0
    for tap, pixels in enumerate(_taps(x, size, strides, dilation)):
        columns = pixels.astype("int32", order="C").reshape(len(x), groups, inputs, -1)
        total += np.einsum("goi,ngip->ngop", by_tap[..., tap], columns)
    return total.reshape(len(x), outputs, *pixels.shape[2:])


INSTRUCTIONS: dict[str, Callable[..., Any]] = {
    "conv": conv,
    "matmul": lambda a, b: a.astype("int32") @ b.astype("int32"),
    "max_pool": lambda x, **window: np.max(list(_taps(x, **window)), axis=0),
    "sum": lambda x, axes, keepdims: x.sum(tuple(axes), keepdims=keepdims),
    "max": lambda x, axes, keepdims: x.max(tuple(axes), keepdims=keepdims),
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "floor_divide": np.floor_divide,
    "right_shift": np.right_shift,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "clip": lambda x, low, high: x.clip(low, high),
    "astype": lambda x: x,  # every result is cast to its instruction's type
    "take": np.take,
    "pad": lambda x, widths, value: np.pad(x, widths, constant_values=value),
    "concat": lambda *parts, axis: np.concatenate(parts, axis),
    "slice": lambda x, cuts: x[tuple(slice(*cut) for cut in cuts)],
    "reshape": lambda x, shape: x.reshape(shape),
    "permute_dims": lambda x, axes: x.transpose(axes),
}


class Instruction(NamedTuple):
    """`target = opcode(*sources, **options)`, where the target and the sources name tensors."""

    target: str
    dtype: str
    opcode: str
    sources: Sequence[str]
    options: dict[str, Any]

    def __str__(self) -> str:
        arguments = [*self.sources, *(f"{key}={value}" for key, value in self.options.items())]
        return f"{self.target}: {self.dtype} = {self.opcode}({', '.join(arguments)})"


@dataclass
class Program:
    """All that the simulator needs to run one region. Prints as a listing."""

    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    constants: dict[str, np.ndarray] = field(default_factory=dict)

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """Runs the program."""
        memory = self.constants | dict(zip(self.inputs, inputs, strict=True))
        last_reader = {name: step for step in self.instructions for name in step.sources}
        for step in self.instructions:
            result = INSTRUCTIONS[step.opcode](*(memory[n] for n in step.sources), **step.options)
            memory[step.target] = np.asarray(result).astype(step.dtype, copy=False)
            for name in set(step.sources).difference(self.outputs):
                if last_reader[name] is step:
                    del memory[name]
        return [memory[name] for name in self.outputs]

    def __str__(self) -> str:
        listing = map(str, self.instructions)
        return "\n".join([*listing, f"return {', '.join(self.outputs)}"])

    def dumps(self) -> str:
        """The program and its weights as one string."""
        code = json.dumps([self.inputs, self.outputs, self.instructions])
        file = io.BytesIO()
        np.savez(file, code=code.encode(), allow_pickle=False, **self.constants)
        return base64.b64encode(file.getvalue()).decode()

    @classmethod
    def loads(cls, text: str) -> "Program":
        """The program that `dumps` wrote."""
        arrays = dict(np.load(io.BytesIO(base64.b64decode(text))))
        inputs, outputs, steps = json.loads(arrays.pop("code").item())
        return cls(inputs, outputs, [Instruction(*step) for step in steps], arrays)
