"""Exponentials, logarithms and their relatives, as straight-line code for float vectors.

Each reduces its argument exactly (Cody and Waite) and evaluates a polynomial.
"""

import math
from decimal import Decimal

import numpy as np

from gradmesh.backends.native.llvm.writer import Register
from gradmesh.backends.native.math.floats import (
    PI,
    PRECISE,
    Polynomial,
    at_most,
    bits,
    copysign,
    exact_sum,
    fma as fma,
    nearest_multiple,
    parts,
    power_of_two,
    series,
    sqrt,
)
from gradmesh.ir import FLOAT32, DType

_LN2 = PRECISE.ln(2)
# (exp(r) - 1 - r) / r**2
EXP_TAIL = Polynomial(lambda r: series(r, lambda k: (1, k + 2)) / 2, (-0.347, 0.347), (6, 11))
# (2 atanh(s) - 2 s) / s**3 and (sinh(s) - s) / s**3, where z = s**2
_LOG_TAIL = Polynomial(
    lambda z: series(z, lambda k: (2 * k + 1, 2 * k + 3)) * 2 / 3, (0, 0.0295), (3, 7)
)
_SINH_TAIL = Polynomial(
    lambda z: series(z, lambda k: (1, (2 * k + 2) * (2 * k + 3))) / 6, (0, 1), (3, 7)
)


def split_constant(number: Decimal, dtype: DType) -> list[float]:
    """Two parts, of which the first can be multiplied by any exponent without rounding."""
    return parts(number, dtype, spare_bits=np.finfo(dtype).nexp + 1)


def ln2(dtype: DType) -> list[float]:
    return split_constant(_LN2, dtype)


def _split_exponential(x: Register) -> tuple[Register, Register]:
    """An integer `n` and a small `q` with `exp(x) = 2**n * (1 + q)`."""
    whole, n = nearest_multiple(x, math.log(2))
    high, low = ln2(x.dtype)
    r = fma(whole, -low, fma(whole, -high, x))
    return n, fma(r * r, EXP_TAIL(r), r)


def exponent_range(dtype: DType) -> tuple[float, float]:
    """Beyond these, `exp` is zero or infinite with room to spare."""
    info = np.finfo(dtype)
    return (info.minexp - info.nmant - 2) * math.log(2), (info.maxexp + 2) * math.log(2)


def _scaled(n: Register, q: Register) -> Register:
    """`2**n * (1 + q)`, in two steps, which reach subnormals and infinity."""
    half = n >> 1
    scale = power_of_two(half, q.dtype)
    return fma(q, scale, scale) * power_of_two(n - half, q.dtype)


def exp(x: Register) -> Register:
    lowest, highest = exponent_range(x.dtype)
    # Arithmetic that underflows is slow, and masks of -inf are common, so those skip it.
    vanishes = x < lowest
    n, q = _split_exponential(at_most(vanishes.select(0, x), highest))
    return vanishes.select(0, _scaled(n, q))


def expm1(x: Register) -> Register:
    n, q = _split_exponential(at_most((x < -40).select(-40, x), exponent_range(x.dtype)[1]))
    # An eighth of the result, since 2**n alone may overflow.
    scale = power_of_two(n - 3, x.dtype)
    return (abs(x) < 1e-20).select(x, fma(q, scale, scale - 0.125) * 8)


def sigmoid(x: Register) -> Register:
    decay = exp(-abs(x))
    return (x < 0).select(decay, 1) / (decay + 1)


def _half_exp(x: Register) -> Register:
    n, q = _split_exponential(at_most(abs(x), exponent_range(x.dtype)[1]))
    return _scaled(n - 1, q)


def sinh(x: Register) -> Register:
    half, z = _half_exp(x), x * x
    return copysign((z < 1).select(fma(x * z, _SINH_TAIL(z), x), half - 0.25 / half), x)


def cosh(x: Register) -> Register:
    half = _half_exp(x)
    return half + 0.25 / half


def tanh(x: Register) -> Register:
    n, q = _split_exponential(at_most(abs(x), 20) * 2)
    scale = power_of_two(n, x.dtype)
    grown = fma(q, scale, scale - 1)
    return copysign(grown / (grown + 2), x)


def sech_squared(x: Register) -> Register:
    decay = exp(abs(x) * -2)
    return decay * 4 / ((decay + 1) * (decay + 1))


def _nearest_exponent(x: Register) -> Register:
    return (bits(x) - bits(x.like(math.sqrt(0.5)))) >> np.finfo(x.dtype).nmant


def _as_float(n: Register, dtype: DType) -> Register:
    # Only AVX-512 converts vectors of 64-bit integers.
    return n.cast("trunc", np.dtype(np.int32)).cast("sitofp", dtype)


def split_logarithm(x: Register) -> tuple[Register, Register]:
    """`n` and `f` with `x = 2**n * (1 + f)`, and `1 + f` between the square roots of 1/2 and 2."""
    info = np.finfo(x.dtype)
    subnormal = x < float(info.smallest_normal)
    x = subnormal.select(x * 2.0**info.nmant, x)
    n = _nearest_exponent(x)
    f = (bits(x) - (n << info.nmant)).cast("bitcast", x.dtype) - 1
    return _as_float(subnormal.select(n - info.nmant, n), x.dtype), f


def _logarithm(n: Register, f: Register, base: int | None = None) -> Register:
    """The logarithm of `2**n * (1 + f)`, by default the natural one."""
    # log(1 + f) = 2 atanh(s), and 2 s = f - s f.
    s = f / (f + 2)
    z = s * s
    rest = fma(z, _LOG_TAIL(z), -f)
    if base is None:
        high, low = ln2(f.dtype)
        return fma(n, high, f + fma(s, rest, n * low))
    high, low = split_constant(PRECISE.divide(_LN2, PRECISE.ln(base)), f.dtype)
    factor = 1 / math.log(base)
    return fma(n, high, fma(f, factor, fma(s * factor, rest, n * low)))


def _in_domain(x: Register, result: Register) -> Register:
    """The logarithm of `x`, given what it is where `x` is positive and finite."""
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def log(x: Register) -> Register:
    return _in_domain(x, _logarithm(*split_logarithm(x)))


def log2(x: Register) -> Register:
    return _in_domain(x, _logarithm(*split_logarithm(x), base=2))


def log10(x: Register) -> Register:
    return _in_domain(x, _logarithm(*split_logarithm(x), base=10))


def log1p(x: Register) -> Register:
    n = _nearest_exponent(x + 1)
    scale = power_of_two(2 - n, x.dtype) * 0.25
    result = _logarithm(_as_float(n, x.dtype), fma(x, scale, scale - 1))
    return copysign(_in_domain(x + 1, result), x)


def logaddexp(x: Register, y: Register) -> Register:
    larger, smaller = (x > y).select(x, y), (x > y).select(y, x)
    difference, error = exact_sum(smaller, -larger)
    # Equal infinities have no difference.
    decay = exp(x.equals(y).select(0, difference))
    matters = (decay > 0) & (smaller < -abs(larger))
    return larger + log1p(fma(decay, matters.select(error, 0), decay))


def _inverse_hyperbolic(t: Register, excess: Register) -> Register:
    """`log(1 + excess)`. For large `t` that is `log(2 + 2 t)`, and `excess` may have overflowed."""
    is_large = t > 1e9
    result = log1p(is_large.select(t, excess))
    return is_large.select(result + math.log(2), result)


def asinh(x: Register) -> Register:
    size, z = abs(x), x * x
    return copysign(_inverse_hyperbolic(size - 1, size + z / (sqrt(z + 1) + 1)), x)


def acosh(x: Register) -> Register:
    t = x - 1
    return (x < 1).select(math.nan, _inverse_hyperbolic(t, t + sqrt(fma(t, t, t + t))))


def atanh(x: Register) -> Register:
    size = abs(x)
    return copysign(log1p((size + size) / (1 - size)) * 0.5, x)


def _erf_over_x(z: Decimal) -> Decimal:
    return series(-z, lambda k: (2 * k - 1, k * (2 * k + 1))) * 2 / PI.sqrt()


def _scaled_erfc(t: Decimal) -> Decimal:
    x = (2 + 2 * t) / (1 - t)
    return (1 - x * _erf_over_x(x * x)) * (x * x).exp()


_ERF_NEAR = Polynomial(lambda z: _erf_over_x(z) - 1, (0, 1), (7, 12))
# exp(x**2) erfc(x) from 1 to 6, where t = (x - 2) / (x + 2)
_SCALED_ERFC = Polynomial(_scaled_erfc, (-1 / 3, 0.5), (7, 15))
# The eighth root of erfc(t + 2.5) has a short polynomial, which is exact enough for float32.
_ERFC_ROOT = Polynomial(
    lambda t: Decimal(math.erfc(float(t) + 2.5) ** (1 / 8)), (-1.5, 1.5), (11, 11)
)


def erf(x: Register) -> Register:
    size = at_most(abs(x), 4 if x.dtype == FLOAT32 else 6)
    z = size * size
    if x.dtype == FLOAT32:
        root = _ERFC_ROOT(size - 2.5)
        square = root * root
        fourth = square * square
        far = fma(-fourth, fourth, 1)
    else:
        n, q = _split_exponential(-z)
        scale = power_of_two(n, x.dtype)
        far = fma(-fma(q, scale, scale), _SCALED_ERFC((size - 2) / (size + 2)), 1)
    return copysign((size < 1).select(fma(size, _ERF_NEAR(z), size), far), x)
