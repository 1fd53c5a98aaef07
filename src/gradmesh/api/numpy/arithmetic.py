"""The universal functions that NumPy has beyond the array API, as plain functions."""

import math

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.control.loops import while_loop
from gradmesh.api.dtypes import floating
from gradmesh.api.numpy.arguments import constant, typed
from gradmesh.api.numpy.bits import bitcast
from gradmesh.api.numpy.direct import direct
from gradmesh.api.operands import as_array, cast, common_dtype, is_weak
from gradmesh.api.standard import elementary, elementwise, manipulation, statistics
from gradmesh.api.standard.compile_when_large import fused
from gradmesh.api.standard.elementwise import where
from gradmesh.ir import BOOL, FLOAT64, DType, is_inexact
from gradmesh.ir.types import kind
from gradmesh.primitives.precision import working


def _reals(what: str, *operands: ArrayLike) -> tuple[DType, list[Array]]:
    """The dtype of a real function's result, and its operands as they are computed on."""
    dtype = floating(common_dtype(*operands))
    if dtype.kind == "c":
        raise TypeError(f"{what} does not take arrays of {dtype}")
    return dtype, [typed(typed(x, dtype), working(dtype)) for x in operands]


def _integers(what: str, *operands: ArrayLike) -> list[Array]:
    dtype = common_dtype(*operands)
    if dtype.kind not in "iu":
        raise TypeError(f"{what} does not take arrays of {dtype}")
    return [typed(x, dtype) for x in operands]


def _power_of_two(exponent: Array, dtype: DType) -> Array:
    """Exactly, for the exponents of normal numbers."""
    info = np.finfo(dtype)
    biased = typed(exponent, f"i{dtype.itemsize}") + (info.maxexp - 1)
    return bitcast(biased << info.nmant, dtype)


def fabs(x: ArrayLike, /) -> Array:
    """The absolute value, as a float."""
    dtype, (wide,) = _reals("fabs", x)
    return typed(elementwise.abs(wide), dtype)


def rint(x: ArrayLike, /) -> Array:
    """Round to the nearest integer, ties to even, as a float."""
    return elementwise.round(Array(cast(x, floating(common_dtype(x))), is_weak(x)))


def reciprocal(x: ArrayLike, /) -> Array:
    """`1 / x`, in the dtype of `x`."""
    if is_inexact(common_dtype(x)):
        return elementwise.reciprocal(x)
    whole = typed(x, np.int8 if common_dtype(x) == BOOL else common_dtype(x))
    return where(elementwise.abs(whole) == 1, whole, 0)


def deg2rad(x: ArrayLike, /) -> Array:
    """Degrees as radians."""
    dtype, (wide,) = _reals("deg2rad", x)
    return typed(wide * (math.pi / 180), dtype)


def rad2deg(x: ArrayLike, /) -> Array:
    """Radians as degrees."""
    dtype, (wide,) = _reals("rad2deg", x)
    return typed(wide * (180 / math.pi), dtype)


@direct
@fused
def exp2(x: ArrayLike, /) -> Array:
    """`2 ** x`."""
    dtype = floating(common_dtype(x))
    if dtype.kind == "c":
        return elementwise.pow(2, x)
    wide = typed(x, working(dtype))
    # Beyond twice the largest exponent, the result is zero or infinite anyway.
    reach = 2 * np.finfo(wide.dtype).maxexp - 4
    bounded = elementwise.clip(wide, -reach, reach)
    whole = elementwise.round(bounded)
    half = elementwise.floor(whole * 0.5)
    rest = elementary.exp((bounded - whole) * math.log(2))
    scales = [
        _power_of_two(where(part == part, part, 0), wide.dtype) for part in (half, whole - half)
    ]
    return typed(rest * scales[0] * scales[1], dtype)


@direct
@fused
def cbrt(x: ArrayLike, /) -> Array:
    """The real cube root."""
    dtype, (wide,) = _reals("cbrt", x)
    is_usual = elementary.isfinite(wide) & (wide != 0)
    size = where(is_usual, elementwise.abs(wide), 1)
    guess = elementary.exp(elementary.log(size) * (1 / 3))
    # A step of Newton's method squares the error of the logarithm.
    root = guess - (guess - size / (guess * guess)) * (1 / 3)
    return typed(where(is_usual, elementary.copysign(root, wide), wide), dtype)


def float_power(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 ** x2`, in double precision."""
    dtype = np.result_type(working(common_dtype(x1, x2)), FLOAT64)
    return elementwise.pow(typed(x1, dtype), x2 if type(x2) in (int, float) else typed(x2, dtype))


@direct
@fused
def fmax(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The larger of two elements, ignoring NaN."""
    return elementwise.maximum(*_without_nan(x1, x2))


@direct
@fused
def fmin(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The smaller of two elements, ignoring NaN."""
    return elementwise.minimum(*_without_nan(x1, x2))


def _without_nan(x1: ArrayLike, x2: ArrayLike) -> tuple[Array, Array]:
    return where(elementwise.isnan(x1), x2, x1), where(elementwise.isnan(x2), x1, x2)


@direct
@fused
def fmod(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The remainder with the sign of `x1`, as in C."""
    dtype = common_dtype(x1, x2)
    x, y = (typed(own, np.int8 if dtype == BOOL else dtype) for own in (x1, x2))
    if kind(dtype) == "f":
        flips = where(elementary.signbit(x), -1, np.ones((), dtype))
        return elementwise.remainder(x * flips, elementwise.abs(y)) * flips
    rest = elementwise.remainder(x, y)
    return where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)


def divmod(x1: ArrayLike, x2: ArrayLike, /) -> tuple[Array, Array]:
    """`x1 // x2` and `x1 % x2`."""
    return elementwise.floor_divide(x1, x2), elementwise.remainder(x1, x2)


@direct
def modf(x: ArrayLike, /) -> tuple[Array, Array]:
    """The fractional and the whole part, each with the sign of `x`."""
    return _fraction(x), elementwise.trunc(typed(x, floating(common_dtype(x))))


@fused
def _fraction(x: ArrayLike) -> Array:
    dtype, (wide,) = _reals("modf", x)
    rest = where(elementary.isinf(wide), 0, wide - elementwise.trunc(wide))
    # Adding a zero sets the sign of a zero, and keeps the slope of 1 at whole numbers.
    zero = elementary.copysign(0, constant(wide))
    return typed(where(elementary.signbit(wide), -(0 - rest), rest + zero), dtype)


@direct
@fused
def heaviside(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """0 for negative `x1`, 1 for positive, and `x2` at zero."""
    dtype, (x, at_zero) = _reals("heaviside", x1, x2)
    step = where(elementwise.isnan(x), x, typed(x > 0, x.dtype))
    return typed(where(x == 0, at_zero, step), dtype)


@direct
@fused
def logaddexp2(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`log2(2**x1 + 2**x2)`, without overflow."""
    dtype, (x, y) = _reals("logaddexp2", x1, x2)
    peak = constant(elementwise.maximum(x, y))
    peak = where(elementary.isfinite(peak), peak, 0)
    rest = elementary.logaddexp((x - peak) * math.log(2), (y - peak) * math.log(2))
    return typed(peak + rest * (1 / math.log(2)), dtype)


@direct
@fused
def ldexp(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 * 2**x2`."""
    if common_dtype(x2).kind not in "biu":
        raise TypeError(f"ldexp needs integers as exponents, got {common_dtype(x2)}")
    dtype, (x,) = _reals("ldexp", x1)
    info = np.finfo(x.dtype)
    # Three factors reach from the smallest number to the largest. Those that shrink stop short of
    # the subnormal numbers until the last, so that the result is rounded once.
    most, least = info.maxexp - 1, info.minexp + info.nmant + 1
    left = elementwise.clip(typed(x2, np.int64), 2 * least + info.minexp, 3 * most)
    for _ in range(2):
        step = where(left > most, most, where(left < info.minexp, least, 0))
        x, left = x * _power_of_two(step, x.dtype), left - step
    return typed(x * _power_of_two(left, x.dtype), dtype)


@fused
def _exponent(x: Array) -> Array:
    info = np.finfo(x.dtype)
    is_tiny = elementwise.abs(x) < info.smallest_normal
    scaled = constant(where(is_tiny, x * 2.0**info.nmant, x))
    biased = (bitcast(scaled, f"i{x.dtype.itemsize}") >> info.nmant) & (2 * info.maxexp - 1)
    exponent = typed(biased, np.int32) - where(is_tiny, np.int32(info.nmant), 0) - (info.maxexp - 2)
    return where(elementary.isfinite(x) & (x != 0), exponent, 0)


@direct
def frexp(x: ArrayLike, /) -> tuple[Array, Array]:
    """A mantissa of size from 0.5 below 1, and the power of two that it is multiplied by."""
    dtype, (wide,) = _reals("frexp", x)
    exponent = _exponent(wide)
    return typed(ldexp(wide, -exponent), dtype), exponent


@direct
@fused
def spacing(x: ArrayLike, /) -> Array:
    """The distance to the next float away from zero."""
    own = constant(typed(x, _reals("spacing", x)[0]))
    # NumPy's float16 always steps upwards.
    is_down = own < (-math.inf if own.dtype == np.float16 else 0)
    return elementwise.nextafter(own, typed(where(is_down, -math.inf, math.inf), own.dtype)) - own


@direct
@fused
def bitwise_count(x: ArrayLike, /) -> Array:
    """How many bits of the absolute value are 1."""
    (whole,) = _integers("bitwise_count", typed(x, np.uint8) if common_dtype(x) == BOOL else x)
    size = whole.dtype.itemsize
    bits = typed(elementwise.abs(whole), f"u{size}")

    def each_byte(byte: int) -> int:
        return int.from_bytes(bytes([byte] * size))

    # Sum pairs of bits, then pairs of those, and last all the bytes by one product.
    bits = bits - ((bits >> 1) & each_byte(0x55))
    bits = (bits & each_byte(0x33)) + ((bits >> 2) & each_byte(0x33))
    bits = (bits + (bits >> 4)) & each_byte(0x0F)
    return typed((bits * each_byte(1)) >> (8 * size - 8), np.uint8)


@direct
@fused
def gcd(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The greatest common divisor."""
    x, y = _integers("gcd", x1, x2)
    sizes = [typed(elementwise.abs(own), f"u{x.dtype.itemsize}") for own in (x, y)]

    def step(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        larger, smaller = pair
        return where(smaller == 0, larger, smaller), larger % smaller

    start = tuple(map(as_array, manipulation.broadcast_arrays(*sizes)))
    return typed(while_loop(lambda pair: statistics.any(pair[1]), step, start)[0], x.dtype)


@direct
@fused
def lcm(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The least common multiple."""
    x, y = _integers("lcm", x1, x2)
    return elementwise.abs(x) // gcd(x, y) * elementwise.abs(y)
