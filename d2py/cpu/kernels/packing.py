"""From floats to bytes in x86's fewest instructions. Taught in :doc:`/doc/kernels/integer-dot`."""

import numpy as np
from tvm import tirx
from tvm.tirx import Expr

from d2py.cpu.kernels.builder import Kernel, cast, lanes_of, like, pick, pieces, vector_type
from d2py.cpu.kernels.vector_math import clamp

_PACKS = {8: "llvm.x86.avx2.{}", 16: "llvm.x86.avx512.{}.512"}  # by a register's 32-bit lanes


def x86_bytes(k: Kernel, x: Expr, dtype: str) -> Expr:
    """`x`, rounded and saturated."""
    limits, lanes = np.iinfo(dtype), k.isa.lanes
    x = tirx.Min(like(x, limits.max), x)  # a float too large for 32 bits would turn negative
    whole = k.let(tirx.call_llvm_pure_intrin(vector_type("int32", lanes_of(x)), "llvm.lrint", x))
    if lanes not in _PACKS or lanes_of(x) != 4 * lanes:
        return cast(clamp(whole, limits.min, limits.max), dtype)

    def pack(name: str, element: str, a: Expr, b: Expr) -> Expr:
        """Saturates two registers into one, each 16 bytes of them on their own."""
        result = vector_type(element, 2 * lanes_of(a))
        return tirx.call_llvm_pure_intrin(result, _PACKS[lanes].format(name), a, b)

    a, b, c, d = pieces(whole, lanes)
    halves = pack("packssdw", "int16", a, b), pack("packssdw", "int16", c, d)
    packed = pack("packuswb" if dtype == "uint8" else "packsswb", dtype, *halves)
    words = k.let(tirx.reinterpret(vector_type("int32", lanes), packed))
    in_order = pick([words], np.arange(lanes).reshape(-1, 4).T.ravel().tolist())
    return tirx.reinterpret(vector_type(dtype, 4 * lanes), in_order)
