"""Transcendental functions on whole vectors. TVM's own call the C library once for each lane."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from tvm import tirx
from tvm.tirx import Expr

from d2py.cpu.kernels.builder import Kernel, bits_as, cast, joined, lanes_of, like, pieces

# A float32 this large has no fraction: adding it rounds, and leaves an integer in the low bits.
ROUNDER = 1.5 * 2**23


def clamp(x: Expr, low: float, high: float) -> Expr:
    """In this order of operands a NaN stays a NaN."""
    return tirx.Min(like(x, high), tirx.Max(like(x, low), x))


def maximum(a: Expr, b: Expr) -> Expr:
    """A NaN wins. TIR's own Max and Min return their second operand if either is a NaN.

    Its NE is false for a NaN too, so only EQ can find one.
    """
    return tirx.Select(tirx.EQ(a, a), tirx.Max(a, b), a)


def minimum(a: Expr, b: Expr) -> Expr:
    return tirx.Select(tirx.EQ(a, a), tirx.Min(a, b), a)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Horner's rule, from the constant term up."""
    result = like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + like(x, coefficient)
    return result


@cache
def _series(base: float, degree: int, low: float, high: float) -> list[float]:
    """A polynomial with a small relative error for base**x, that is exactly 1 at 0."""
    x = low + (high - low) * (1 + np.cos(np.pi * (np.arange(64) + 0.5) / 64)) / 2
    powers = x[:, None] ** np.arange(1, degree + 1) / base ** x[:, None]
    return [1.0, *np.linalg.lstsq(powers, 1 - base**-x)[0]]


_EXP = _series(math.e, 5, -math.log(2) / 2, math.log(2) / 2)  # within 1e-7


def exp(k: Kernel, x: Expr) -> Expr:
    """exp(x) = 2**n * exp(r), with n whole and r small. Results under 3e-38 become 0."""
    x = k.let(clamp(x, -87.5, 89))
    rounded = k.let(x * like(x, 1 / math.log(2)) + like(x, ROUNDER + 126))
    n = k.let(rounded - like(x, ROUNDER + 126))
    high = 0.693359375  # ln 2 in two parts, the first so short that its product with n is exact
    r = k.let(n * like(x, high - math.log(2)) + (n * like(x, -high) + x))
    exponent = bits_as(rounded, "int32")
    half_power = bits_as(exponent << like(exponent, 23), "float32")  # 2**128 would not fit
    return polynomial(r, [2 * c for c in _EXP]) * half_power


def log(k: Kernel, x: Expr) -> Expr:
    """log(x) = n ln 2 + 2 atanh((m - 1) / (m + 1)), for x = 2**n * m with n whole and m near 1."""
    is_denormal = x < like(x, 2.0**-126)
    bits = k.let(bits_as(tirx.Select(is_denormal, x * like(x, 2.0**23), x), "int32"))
    root_of_a_half = like(bits, int(np.float32(math.sqrt(0.5)).view("int32")))
    exponent = k.let((bits - root_of_a_half) >> like(bits, 23))
    m = k.let(bits_as(bits - (exponent << like(bits, 23)), "float32"))
    n = cast(exponent, "float32") - tirx.Select(is_denormal, like(x, 23), like(x, 0))
    s = k.let((m - like(x, 1)) / (m + like(x, 1)))
    series = s * polynomial(k.let(s * s), [2 / odd for odd in (1, 3, 5, 7, 9)])
    positive = tirx.Select(x < like(x, math.inf), n * like(x, math.log(2)) + series, x)
    otherwise = tirx.Select(tirx.EQ(x, like(x, 0)), like(x, -math.inf), like(x, math.nan))
    return tirx.Select(x > like(x, 0), positive, otherwise)


def log1p(k: Kernel, x: Expr) -> Expr:
    """log(1 + x) = 2 atanh(x / (2 + x)), for x from 0 to 1."""
    s = k.let(x / (x + like(x, 2)))
    return s * polynomial(k.let(s * s), [2 / odd for odd in range(1, 14, 2)])


def over_one_plus_exp(k: Kernel, numerator: Expr, x: Expr, rough: bool) -> Expr:
    """numerator / (1 + exp(-x)), the heart of sigmoid, SiLU and GELU.

    A `rough` sigmoid is within 7e-4, a fifth of the step of an 8-bit result.
    """
    if not rough:
        return numerator / (exp(k, x * like(x, -1)) + like(x, 1))
    total = k.let(rough_exp2(k, x * like(x, -1 / math.log(2))) + like(x, 1))
    if _has_avx512(k, x):
        return numerator * _avx512(k, "rcp14.ps", total, rounding=False)
    return numerator / total


def rough_exp2(k: Kernel, t: Expr) -> Expr:
    """2**t, within 0.3%. That would show in bf16, so a model in bf16 gets it within 0.02%."""
    return _exp2(k, t, 3 if k.isa.bf16 else 2)


def _exp2(k: Kernel, t: Expr, degree: int) -> Expr:
    """2**t = 2**n * 2**fraction, with n whole and a polynomial for the fraction."""
    if _has_avx512(k, t):  # it splits off a fraction, and scales by 2**n, in one step each
        t = k.let(t)
        fraction = _avx512(k, "mask.reduce.ps", t, tirx.const(9), rounding=True)  # t - floor(t)
        series = k.let(polynomial(fraction, _series(2.0, degree, 0, 1)))
        return _avx512(k, "mask.scalef.ps", series, t, rounding=True)
    t = k.let(clamp(t, -127, 100))  # an exponent of -127 makes the power 0
    rounded = k.let(t + like(t, ROUNDER + 127))
    fraction = k.let(t - (rounded - like(t, ROUNDER + 127)))
    exponent = bits_as(rounded, "int32")
    power = bits_as(exponent << like(exponent, 23), "float32")
    return polynomial(fraction, _series(2.0, degree, -0.5, 0.5)) * power


def gelu(k: Kernel, x: Expr, rough: bool) -> Expr:
    """max(x, 0) - |x| * tail(|x|), where the normal distribution's tail has a smooth logarithm.

    It needs no division, and is within 2e-7, or if `rough` within 6e-4.
    """
    size = k.let(tirx.Min(like(x, 12), tirx.abs(x)))
    tail = _exp2(k, polynomial(size, _log_tail(3 if rough else 6)), 2 if rough else 5)
    return k.let(size * like(x, -1)) * k.let(tail) + tirx.Max(like(x, 0), x)


@cache
def _log_tail(degree: int) -> list[float]:
    """A polynomial for log2 of the tail, that is best where an error would show most in GELU."""
    x = np.linspace(0, 6, 200)
    tail = np.array([math.erfc(point / math.sqrt(2)) / 2 for point in x])
    powers, weights = x[:, None] ** np.arange(1, degree + 1), tail * (x + 0.1)
    return [-1.0, *np.linalg.lstsq(powers * weights[:, None], (np.log2(tail) + 1) * weights)[0]]


def _has_avx512(k: Kernel, x: Expr) -> bool:
    return "avx512f" in k.isa.features and lanes_of(x) % k.isa.lanes == 0


def _avx512(k: Kernel, name: str, x: Expr, *more: Expr, rounding: bool) -> Expr:
    """An instruction, on each register of its operands."""
    name, results = f"llvm.x86.avx512.{name}.512", []
    for i, register in enumerate(pieces(x, 16)):
        operands = [pieces(other, 16)[i] if lanes_of(other) > 1 else other for other in more]
        operands += [register, tirx.const(0xFFFF, "uint16")]  # every lane
        if rounding:
            operands.append(tirx.const(4))  # the current rounding mode
        results.append(k.let(tirx.call_llvm_pure_intrin("float32x16", name, register, *operands)))
    return k.let(joined(results))


def tanh(k: Kernel, x: Expr) -> Expr:
    """2 sigmoid(2x) - 1, but Taylor's series near 0, where that difference would cancel."""
    square = k.let(x * x)
    near = x * polynomial(square, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    far = over_one_plus_exp(k, like(x, 2), x + x, rough=False) - like(x, 1)
    return tirx.Select(square < like(x, 0.09), near, far)


def erf(k: Kernel, x: Expr) -> Expr:
    """Abramowitz and Stegun's formula 7.1.26, within 2e-7; Taylor's series near 0."""
    square = k.let(x * x)
    t = k.let(like(x, 1) / (tirx.abs(x) * like(x, 0.3275911) + like(x, 1)))
    series = [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]
    far = k.let(like(x, 1) - polynomial(t, series) * exp(k, square * like(x, -1)))
    near = x * polynomial(square, [2 / math.sqrt(math.pi) / n for n in (1, -3, 10, -42)])
    signed = tirx.Select(x < like(x, 0), far * like(x, -1), far)
    return tirx.Select(square < like(x, 0.06), near, signed)
