"""One block of memory for all of a model's packed weights.

Kernels find their weights by offset, so the block may lie anywhere: in a tensor while the model is
in the process that built it, and in the file itself once it is saved.
"""

import hashlib

import numpy as np
import tvm
from tvm import relax
from tvm_ffi import structural_map

from d2py.graph.ir import const
from d2py.lower.arena import LINE
from d2py.runtime.library import WEIGHTS


class Weights:
    """The arrays so far. Equal ones share their place, whichever shapes or targets they serve."""

    def __init__(self) -> None:
        self._parts = [np.zeros(LINE, np.uint8)]  # so that the block is never empty
        self._size = LINE
        self._offsets: dict[bytes, int] = {}

    def add(self, array: np.ndarray) -> int:
        """The offset of these elements in the block."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        key = hashlib.sha256(data.data).digest()
        if key not in self._offsets:
            padding = np.zeros(-data.size % LINE, np.uint8)
            self._offsets[key] = self._size
            self._parts += [data, padding]
            self._size += data.size + padding.size
        return self._offsets[key]

    def block(self) -> relax.Expr:
        return const(np.concatenate(self._parts))


def find_weights() -> relax.Call:
    """The call with which a saved model finds the block in its own file."""
    block = relax.TensorType(ndim=1, dtype="uint8")
    return relax.Call(relax.ExternFunc(WEIGHTS), [], ty_args=[block])


def with_weights(mod: tvm.IRModule, block: relax.Expr) -> tvm.IRModule:
    """A copy of `mod` that holds the block as a constant, in place of each `find_weights`."""

    def bound(call: relax.Call) -> relax.Expr:
        if isinstance(call.op, relax.ExternFunc) and call.op.global_symbol == WEIGHTS:
            # This copies only the reference, into a register, which the bytecode later clears.
            return relax.Call(relax.ExternFunc("vm.builtin.copy"), [block], ty_args=call.ty_args)
        return call

    result = mod.clone()
    for gv, func in mod.functions_items():
        if isinstance(func, relax.Function):
            result[gv] = structural_map(func, (relax.Call, bound))
    return result
