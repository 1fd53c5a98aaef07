"""Elementary functions as straight-line code, for float32 and float64 vectors.

Each reduces its argument exactly (Cody and Waite) and sums a Taylor series.
"""

import math
from collections.abc import Sequence

import numpy as np

from gradmesh.backends.native.code import Register
from gradmesh.ir import DType

# ln 2 in two parts. The first is short enough that its multiples are exact.
_LN2 = {4: (0.693359375, -2.1219444005469057e-4), 8: (0.6931471803691238, 1.9082149292705877e-10)}


def _integers(x: Register) -> DType:
    return np.dtype(f"i{x.dtype.itemsize}")


def fma(x: Register, y: Register | float, z: Register | float) -> Register:
    return x.intrinsic("fmuladd", y, z)


def polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    """The coefficients start with the constant term."""
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = fma(total, x, coefficient)
    return total


def _clamp(x: Register, high: float) -> Register:
    """NaN passes through."""
    clamped: Register = (x > high).select(high, x)
    return clamped


def _split_exponential(x: Register) -> tuple[Register, Register]:
    """An integer `n` and a small `q` with `exp(x) = 2**n * (1 + q)`."""
    # Adding this leaves a rounded integer in the low bits.
    magic = x.like(1.5 * 2.0 ** np.finfo(x.dtype).nmant)
    shifted = fma(x, 1 / math.log(2), magic)
    high, low = _LN2[x.dtype.itemsize]
    whole = shifted - magic
    r = fma(whole, -low, fma(whole, -high, x))
    terms = [1 / math.factorial(k) for k in range(2, 8 if x.dtype.itemsize == 4 else 14)]
    n = shifted.cast("bitcast", _integers(x)) - magic.cast("bitcast", _integers(x))
    return n, fma(r * r, polynomial(r, terms), r)


def _power_of_two(n: Register, dtype: DType) -> Register:
    info = np.finfo(dtype)
    power: Register = ((n + (info.maxexp - 1)) << info.nmant).cast("bitcast", dtype)
    return power


def exp(x: Register) -> Register:
    info = np.finfo(x.dtype)
    lowest, highest = (info.minexp - info.nmant - 2) * math.log(2), (info.maxexp + 1) * math.log(2)
    # Arithmetic that underflows is slow, and masks of -inf are common, so those skip it.
    vanishes = x < lowest
    n, q = _split_exponential(_clamp(vanishes.select(0, x), highest))
    # Two steps reach subnormals and infinity.
    half = n >> 1
    scale = _power_of_two(half, x.dtype)
    result: Register = vanishes.select(0, fma(q, scale, scale) * _power_of_two(n - half, x.dtype))
    return result


def tanh(x: Register) -> Register:
    n, q = _split_exponential(_clamp(x.intrinsic("fabs"), 20) * 2)
    scale = _power_of_two(n, x.dtype)
    grown = fma(q, scale, scale - 1)
    result: Register = (grown / (grown + 2)).intrinsic("copysign", x)
    return result


def sigmoid(x: Register) -> Register:
    decay = exp(-x.intrinsic("fabs"))
    result: Register = (x < 0).select(decay, 1) / (decay + 1)
    return result


def log(x: Register) -> Register:
    info, integers = np.finfo(x.dtype), _integers(x)
    subnormal = x < float(info.smallest_normal)
    bits = subnormal.select(x * 2.0**info.nmant, x).cast("bitcast", integers)
    # x = 2**n * (1 + f), with 1 + f between the square roots of 1/2 and 2.
    n = (bits - x.like(math.sqrt(0.5)).cast("bitcast", integers)) >> info.nmant
    f = (bits - (n << info.nmant)).cast("bitcast", x.dtype) - 1
    whole = subnormal.select(n - info.nmant, n).cast("sitofp", x.dtype)
    # log(1 + f) = 2 atanh(s), and 2 s = f - s f.
    s = f / (f + 2)
    z = s * s
    series = z * polynomial(z, [2 / k for k in range(3, 11 if x.dtype.itemsize == 4 else 23, 2)])
    high, low = _LN2[x.dtype.itemsize]
    result = fma(whole, high, f + fma(s, series - f, whole * low))
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)  # type: ignore[no-any-return]
