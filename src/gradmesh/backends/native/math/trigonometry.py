"""Trigonometric functions and their inverses, as code for float vectors."""

import math
from decimal import Decimal

import numpy as np

from gradmesh.backends.native.llvm.writer import Register
from gradmesh.backends.native.math.floats import (
    PI,
    PRECISE,
    Polynomial,
    bits,
    copysign,
    exact_fma,
    fma,
    nearest_multiple,
    parts,
    series,
    signbit,
    sqrt,
    unless_rare,
)
from gradmesh.ir import FLOAT32

_HALF_PI = PRECISE.divide(PI, 2)


def _sin_over_x(z: Decimal) -> Decimal:
    return series(-z, lambda k: (1, 2 * k * (2 * k + 1)))


def _cos(z: Decimal) -> Decimal:
    return series(-z, lambda k: (1, 2 * k * (2 * k - 1)))


def _atan_over_x(z: Decimal) -> Decimal:
    # Euler's series, which unlike Taylor's converges quickly at 1.
    return series(z / (1 + z), lambda k: (2 * k, 2 * k + 1)) / (1 + z)


def _asin_over_x(z: Decimal) -> Decimal:
    return series(z, lambda k: ((2 * k - 1) ** 2, 2 * k * (2 * k + 1)))


# Each is what follows the first term of the function's series, over z = x**2.
_SIN = Polynomial(lambda z: (_sin_over_x(z) - 1) / z, (0, 0.63), (3, 6))
_COS = Polynomial(lambda z: (_cos(z) - 1) / z, (0, 0.63), (4, 7))
_TAN = Polynomial(lambda z: (_sin_over_x(z) / _cos(z) - 1) / z, (0, 0.63), (7, 15))
_ATAN = Polynomial(lambda z: (_atan_over_x(z) - 1) / z, (0, 1), (9, 21))
_ASIN = Polynomial(lambda z: (_asin_over_x(z) - 1) / z, (0, 0.25), (5, 13))


def _odd(x: Register, tail: Polynomial) -> Register:
    z = x * x
    return fma(x, z * tail(z), x)


def _is_huge(x: Register) -> Register:
    """Whether three floats hold too few digits of pi to reduce `x`."""
    return abs(x) > (2.0**17 if x.dtype == FLOAT32 else 2.0**40)


def _quadrant(x: Register) -> tuple[Register, Register]:
    """An integer `n` and a small `r` with `x = n pi / 2 + r`."""
    whole, n = nearest_multiple(x, math.pi / 2)
    for part in parts(_HALF_PI, x.dtype, 3):
        x = exact_fma(whole, -part, x)
    return n, x


def _flipped(x: Register, sign: Register) -> Register:
    """Negate `x` where the highest bit of `sign` is set."""
    return (bits(x) ^ (sign & bits(x.like(-0.0)))).cast("bitcast", x.dtype)


def _sine(n: Register, r: Register) -> Register:
    z = r * r
    value = (n & 1).equals(0).select(_odd(r, _SIN), fma(z, _COS(z), 1))
    return _flipped(value, n << (8 * r.dtype.itemsize - 2))


def sin(x: Register) -> Register:
    return unless_rare(_flipped(_sine(*_quadrant(abs(x))), bits(x)), _is_huge(x), "sin", x)


def cos(x: Register) -> Register:
    n, r = _quadrant(abs(x))
    return unless_rare(_sine(n + 1, r), _is_huge(x), "cos", x)


def tan(x: Register) -> Register:
    n, r = _quadrant(abs(x))
    value = _odd(r, _TAN)
    value = _flipped((n & 1).equals(0).select(value, -1 / value), bits(x))
    return unless_rare(value, _is_huge(x), "tan", x)


def _less_than_turns(quarters: int, angle: Register) -> Register:
    """`quarters * pi / 2 - angle`."""
    high, low = parts(_HALF_PI, angle.dtype)
    return quarters * high - (angle - quarters * low)


def _folded_asin(x: Register) -> tuple[Register, Register]:
    """Where `|x|` is small, and there `asin(|x|)`, but elsewhere `acos(|x|)`."""
    size = abs(x)
    is_small = size <= 0.5
    z = is_small.select(x * x, fma(size, -0.5, 0.5))
    s = is_small.select(size, sqrt(z) * 2)
    return is_small, fma(s, z * _ASIN(z), s)


def asin(x: Register) -> Register:
    is_small, angle = _folded_asin(x)
    return copysign(is_small.select(angle, _less_than_turns(1, angle)), x)


def acos(x: Register) -> Register:
    is_small, angle = _folded_asin(x)
    far = (x < 0).select(_less_than_turns(2, angle), angle)
    return is_small.select(_less_than_turns(1, copysign(angle, x)), far)


def _first_quadrant(y: Register, x: Register) -> Register:
    """The angle of a point with no negative coordinate."""
    is_steep = y > x
    slope = is_steep.select(x, y) / is_steep.select(y, x)
    # Two zeros and two infinities have no quotient.
    angle = _odd(x.equals(y).select(y.equals(0).select(y, 1), slope), _ATAN)
    return is_steep.select(_less_than_turns(1, angle), angle)


def atan(x: Register) -> Register:
    return copysign(_first_quadrant(abs(x), x.like(1)), x)


def atan2(y: Register, x: Register) -> Register:
    angle = _first_quadrant(abs(y), abs(x))
    return copysign(signbit(x).select(_less_than_turns(2, angle), angle), y)


def hypot(x: Register, y: Register) -> Register:
    x, y, exponents = abs(x), abs(y), np.finfo(x.dtype).maxexp
    # Squares must neither overflow nor lose digits.
    edge, step = 2.0 ** (exponents * 3 // 8), 2.0 ** (exponents * 3 // 4)
    is_large, is_small = x + y > edge, x + y < 1 / edge

    def scale(large: float) -> Register:
        return is_large.select(large, is_small.select(1 / large, x.like(1)))

    factor = scale(1 / step)
    u, v = x * factor, y * factor
    length = sqrt(fma(u, u, v * v)) * scale(step)
    return (x.equals(math.inf) | y.equals(math.inf)).select(math.inf, length)
