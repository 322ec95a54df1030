"""bfloat16, which is the upper half of a float32, and AVX-512's instructions for it.

TVM's code generator has no such type. So kernels keep the bits in integers, and reach each
instruction through a shim in LLVM's own language. Taught in :doc:`/doc/quantization/bf16`.
"""

from tvm import tirx
from tvm.tirx import Expr

LANES = 16
SHIMS = """
define <16 x float> @bf16_dot(<16 x float> %total, <16 x i32> %pixels, <16 x i32> %weights) {
  %x = bitcast <16 x i32> %pixels to <32 x bfloat>
  %w = bitcast <16 x i32> %weights to <32 x bfloat>
  %sums = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
    <16 x float> %total, <32 x bfloat> %w, <32 x bfloat> %x)
  ret <16 x float> %sums
}
define <16 x i16> @bf16_round(<16 x float> %x) {
  %rounded = call <16 x bfloat> @llvm.x86.avx512bf16.cvtneps2bf16.512(<16 x float> %x)
  %bits = bitcast <16 x bfloat> %rounded to <16 x i16>
  ret <16 x i16> %bits
}
"""


def with_shims(body: tirx.Stmt) -> tirx.Stmt:
    """A function's body, with the shims in reach. LLVM inlines them."""
    return tirx.AttrStmt(0, "pragma_import_llvm", SHIMS, body)


def dot(total: Expr, pixels: Expr, weights: Expr) -> Expr:
    """Adds to each float32 lane the two products of that lane's halves in the operands."""
    return tirx.call_pure_extern(f"float32x{LANES}", "bf16_dot", total, pixels, weights)


def widened(bits: Expr) -> Expr:
    """The float32 that 16 bits stand for."""
    words = tirx.Cast(_type("uint32", bits), bits) << _words(16, bits)
    return tirx.reinterpret(_type("float32", bits), words)


def rounded(x: Expr, has_instruction: bool) -> Expr:
    """The bits of the nearest bfloat16, or in a tie of the even one. A NaN stays a NaN."""
    lanes = x.ty.dtype.lanes
    if has_instruction and lanes > 1:
        copies = [x] * -(-LANES // lanes) * 2  # the instruction takes only whole registers
        parts = [tirx.Shuffle(copies, list(range(i, i + LANES))) for i in range(0, lanes, LANES)]
        parts = [tirx.call_pure_extern(f"uint16x{LANES}", "bf16_round", part) for part in parts]
        return tirx.Shuffle(parts, list(range(lanes)))
    words = tirx.reinterpret(_type("uint32", x), x)
    is_odd = (words >> _words(16, x)) & _words(1, x)
    nearest = (words + _words(0x7FFF, x) + is_odd) >> _words(16, x)
    is_nan = (words & _words(0x7FFFFFFF, x)) > _words(0x7F800000, x)  # TVM may fold away x == x
    return tirx.Cast(_type("uint16", x), tirx.Select(is_nan, _words(0x7FC0, x), nearest))


def _type(element: str, like: Expr) -> str:
    lanes = like.ty.dtype.lanes
    return element if lanes == 1 else f"{element}x{lanes}"


def _words(number: int, like: Expr) -> Expr:
    word, lanes = tirx.const(number, "uint32"), like.ty.dtype.lanes
    return word if lanes == 1 else tirx.Broadcast(word, lanes)
