"""`x ** y` for vectors of floats and of integers."""

import math
from collections.abc import Callable

from gradmesh.backends.native.llvm.writer import Register, Variable
from gradmesh.backends.native.math.exponentials import (
    EXP_TAIL,
    exponent_range,
    ln2,
    split_logarithm,
)
from gradmesh.backends.native.math.floats import (
    PRECISE,
    Polynomial,
    at_most,
    exact_fma,
    exact_product,
    exact_sum,
    fma,
    nearest_multiple,
    parts,
    power_of_two,
    series,
    signbit,
    sqrt,
)

# (2 atanh(s) - 2 s - 2 s**3 / 3) / s**5, where z = s**2
_LOG_TAIL = Polynomial(
    lambda z: series(z, lambda k: (2 * k + 3, 2 * k + 5)) * 2 / 5, (0, 0.0295), (4, 8)
)


def _root(x: Register) -> Register:
    """`x ** 0.5`, which differs from `sqrt` at -0 and at minus infinity."""
    return x.equals(-math.inf).select(math.inf, sqrt(x + 0.0))


# Constant exponents for which a few operations are accurate over the whole range.
_SHORTCUTS: dict[float, Callable[[Register], Register]] = {
    -2: lambda x: 1 / x / x,
    -1.5: lambda x: 1 / _root(x) / abs(x),
    -1: lambda x: 1 / x,
    -0.5: lambda x: 1 / _root(x),
    0.5: sqrt,
    1: lambda x: x,
    1.5: lambda x: _root(x) * abs(x),
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}


def _long_log(x: Register) -> tuple[Register, Register]:
    """`log(x)` as a sum of two floats, since a power magnifies its error up to 745 times."""
    n, f = split_logarithm(x)
    divisor, divisor_error = exact_sum(f.like(2), f)
    inverse = 1 / divisor
    s = f * inverse
    s_error = fma(-s, divisor_error, exact_fma(-s, divisor, f)) * inverse
    z, z_error = exact_product(s, s)
    cube, cube_error = exact_product(z, s)
    two_thirds, two_thirds_error = parts(PRECISE.divide(2, 3), x.dtype)
    cubic, rest = exact_product(cube, two_thirds)
    rest = fma(fma(z_error, s, cube_error), two_thirds, rest)
    rest = fma(cube, fma(z, _LOG_TAIL(z), two_thirds_error), rest)
    rest = fma(s_error, fma(z, 2, 2), rest)
    high, low = ln2(x.dtype)
    total, first_error = exact_sum(n * high, s + s)
    total, second_error = exact_sum(total, cubic)
    return exact_sum(total, fma(n, low, rest) + (first_error + second_error))


def _long_exp(x: Register, error: Register) -> Register:
    """`exp(x + error)`, so nearly correctly rounded that powers such as `10 ** 2` are exact."""
    lowest, highest = exponent_range(x.dtype)
    vanishes = x < lowest
    error = (abs(x) < -lowest).select(error, 0)
    x = at_most(vanishes.select(0, x), highest)
    whole, n = nearest_multiple(x, math.log(2))
    high, low = ln2(x.dtype)
    r, r_error = exact_sum(fma(whole, -high, x), fma(whole, -low, error))
    head, rest = exact_sum(x.like(1), r)
    value = head + fma(r * r, EXP_TAIL(r), fma(r_error, head, rest))
    half = n >> 1
    return vanishes.select(0, value * power_of_two(half, x.dtype) * power_of_two(n - half, x.dtype))


def _float_power(x: Register, y: Register) -> Register:
    size = abs(x)
    log, log_error = _long_log(size)
    log = size.equals(0).select(-math.inf, (size < math.inf).select(log, size))
    exponent, error = exact_product(y, log)
    result = _long_exp(exponent, fma(y, log_error, error))
    result = (size.equals(1) | y.equals(0)).select(1, result)
    is_whole, half = y.intrinsic("trunc").equals(y), y * 0.5
    is_odd = is_whole & half.intrinsic("trunc").differs(half)
    result = (is_odd & signbit(x)).select(-result, result)
    return ((x < 0) & (x > -math.inf) & ~is_whole).select(math.nan, result)


def _integer_power(x: Register, y: Register) -> Register:
    """By squaring. It wraps round as NumPy's does. The caller refuses negative exponents."""
    if y.number is not None:
        product = x.like(1)
        for digit in f"{max(0, int(y.number)):b}":
            product = product * product * x if digit == "1" else product * product
        return product
    code = x.code
    result, base, remaining = (Variable(code, x.dtype, x.lanes) for _ in range(3))
    result.set(1)
    base.set(x)
    remaining.set(y)
    with code.forever() as leave:
        x, y = base.get(), remaining.get()
        with code.when(~(y > 0).any()):
            code.leave(leave)
        result.set(result.get() * (y & 1).equals(0).select(1, x))
        base.set(x * x)
        remaining.set(y >> 1)
    return result.get()


def power_by_scalar(x: Register, y: Register) -> Register:
    """NumPy takes a square root where one exponent of a half serves all elements."""
    return power(x, y) if y.number is not None else y.equals(0.5).select(sqrt(x), power(x, y))


def power(x: Register, y: Register) -> Register:
    if x.dtype.kind != "f":
        return _integer_power(x, y)
    shortcut = None if y.number is None else _SHORTCUTS.get(float(y.number))
    return shortcut(x) if shortcut else _float_power(x, y)
