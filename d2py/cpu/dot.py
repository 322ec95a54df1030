"""8-bit dot products. Each adds, to every 32-bit lane of `total`, the four products of that lane's
bytes in `pixels` and in `weights`, exactly. Taught in :doc:`/doc/kernels/integer-dot`.
"""

from collections.abc import Callable

from tvm import tirx
from tvm.tirx import Expr

Dot = Callable[..., Expr]  # of total, pixels and weights
Pairs = Callable[[str, Expr, Expr], Expr]  # sums of two products, of this type, from 16-bit lanes


def _as(element: str, bits: int, words: Expr) -> Expr:
    return tirx.reinterpret(f"{element}{bits}x{words.ty.dtype.lanes * 32 // bits}", words)


def _halves(pairs: Expr) -> list[Expr]:
    """The low byte of each 16-bit lane, and the high one."""
    eight = tirx.Broadcast(8, pairs.ty.dtype.lanes).astype(str(pairs.ty.dtype))
    return [(pairs << eight) >> eight, pairs >> eight]


def instruction(name: str) -> Dot:
    """The dot product of a CPU that has an instruction for it."""

    def dot(total: Expr, pixels: Expr, weights: Expr) -> Expr:
        operands = _as("int", 8, pixels), _as("int", 8, weights)
        return tirx.call_llvm_pure_intrin(str(total.ty.dtype), name, total, *operands)

    return dot


def widening(sum_pairs: Pairs) -> Dot:
    """The dot product from 16-bit arithmetic: first the even bytes, then the odd ones.

    x86's `pmaddubsw` would take the bytes as they are, but its sums saturate at 16 bits. Constant
    weights can come as two vectors, the even and the odd bytes, widened already.
    """

    def dot(total: Expr, pixels: Expr, *weights: Expr) -> Expr:
        halves = [_as("int", 16, words) for words in weights]
        halves = _halves(halves[0]) if len(halves) == 1 else halves
        for x, w in zip(_halves(_as("uint", 16, pixels)), halves, strict=True):
            total = total + sum_pairs(str(total.ty.dtype), tirx.reinterpret(str(w.ty.dtype), x), w)
        return total

    return dot


def x86_pairs(name: str) -> Pairs:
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
