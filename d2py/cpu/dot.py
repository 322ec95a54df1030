"""8-bit dot products. Each adds, to every 32-bit lane of `total`, the four products of that lane's
bytes in `pixels` and in `weights`, exactly. Taught in :doc:`/doc/kernels/integer-dot`.
"""

from collections.abc import Callable

from tvm import tirx
from tvm.tirx import Expr

Dot = Callable[[Expr, Expr, Expr], Expr]


def _as(element: str, bits: int, words: Expr) -> Expr:
    return tirx.reinterpret(f"{element}{bits}x{words.ty.dtype.lanes * 32 // bits}", words)


def instruction(name: str) -> Dot:
    """The dot product of a CPU that has an instruction for it."""

    def dot(total: Expr, pixels: Expr, weights: Expr) -> Expr:
        operands = _as("int", 8, pixels), _as("int", 8, weights)
        return tirx.call_llvm_pure_intrin(str(total.ty.dtype), name, total, *operands)

    return dot


def widening(sum_pairs: Callable[[str, Expr, Expr], Expr]) -> Dot:
    """The dot product from 16-bit arithmetic: first the even bytes, then the odd ones.

    x86's `pmaddubsw` would take the bytes as they are, but its sums saturate at 16 bits.
    """

    def dot(total: Expr, pixels: Expr, weights: Expr) -> Expr:
        x, w = _as("uint", 16, pixels), _as("int", 16, weights)
        byte = tirx.Broadcast(tirx.const(8, "int16"), w.ty.dtype.lanes)
        unsigned_byte = byte.astype(str(x.ty.dtype))
        for x_half, w_half in ((x << unsigned_byte, w << byte), (x, w)):
            widened = tirx.reinterpret(str(w.ty.dtype), x_half >> unsigned_byte)
            total = total + sum_pairs(str(total.ty.dtype), widened, w_half >> byte)
        return total

    return dot


def x86_pairs(name: str) -> Callable[[str, Expr, Expr], Expr]:
    """`pmaddwd` multiplies 16-bit lanes and adds neighbours."""
    return lambda dtype, x, w: tirx.call_llvm_pure_intrin(dtype, name, x, w)


def neon_pairs(dtype: str, x: Expr, w: Expr) -> Expr:
    """`saddlp` adds neighbours. A product of two bytes fits 16 bits."""
    return tirx.call_llvm_pure_intrin(dtype, "llvm.aarch64.neon.saddlp", x * w)


def plain_pairs(dtype: str, x: Expr, w: Expr) -> Expr:
    """Shifts take the two 16-bit products out of each 32-bit lane."""
    products = tirx.reinterpret(dtype, x * w)
    half = tirx.Broadcast(16, products.ty.dtype.lanes)
    return ((products << half) >> half) + (products >> half)
