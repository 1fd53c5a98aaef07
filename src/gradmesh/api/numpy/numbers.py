"""Elementwise functions and tests that are not universal functions in NumPy."""

import math
import operator
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import Unsupported
from gradmesh.api.numpy.arguments import arrayed, decided, fresh, inexact, typed
from gradmesh.api.numpy.direct import direct
from gradmesh.api.numpy.outputs import stored
from gradmesh.api.numpy.ufuncs import with_options
from gradmesh.api.operands import as_array, common_dtype, value_of
from gradmesh.api.sharding.relayout import on_host
from gradmesh.api.standard import elementary, elementwise, statistics
from gradmesh.api.standard.compile_when_large import fused
from gradmesh.api.standard.datatypes import finfo
from gradmesh.api.standard.elementwise import where
from gradmesh.api.standard.result_order import follows_order
from gradmesh.ir import FLOAT64, is_inexact
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.precision import working

__all__ = [
    "allclose", "angle", "around", "array_equal", "array_equiv", "clip", "fix", "isclose",
    "iscomplex", "isneginf", "isposinf", "isreal", "nan_to_num", "real_if_close", "round", "sinc",
]  # fmt: skip

# Below this size of `pi * x`, the derivatives of `sin(y) / y` cancel, and four terms of its
# series are exact in double precision.
_SMALL_ANGLE = 0.03


@follows_order
def clip(
    a: ArrayLike,
    min: ArrayLike = None,
    max: ArrayLike = None,
    out: Any = None,
    *,
    a_min: ArrayLike = None,
    a_max: ArrayLike = None,
    **kwargs: Any,
) -> Array:
    """Limit each element to an interval. A bound of `None` is open."""
    if (min is not None or max is not None) and (a_min is not None or a_max is not None):
        raise ValueError("clip takes a_min and a_max, or min and max, but not both")
    low, high = a_min if min is None else min, a_max if max is None else max
    if out is None and not kwargs:
        return elementwise.clip(a, low, high)
    clipped: Array = with_options(lambda x: elementwise.clip(x, low, high), a, out=out, **kwargs)
    return clipped


def _complex(real: Array, imaginary: Array) -> Array:
    return Array(scalar.make_complex(value_of(real), value_of(imaginary)))


@fused
def _rounded(x: Array, decimals: int) -> Array:
    if x.dtype.kind == "c":
        return _complex(_rounded(x.real, decimals), _rounded(x.imag, decimals))
    if not is_inexact(x.dtype):
        return fresh(x) if decimals > 0 else typed(_rounded(typed(x, FLOAT64), decimals), x.dtype)
    scale = 10.0 ** abs(decimals) if abs(decimals) <= 308 else math.inf
    if decimals > 0:
        return elementwise.round(x * scale) / scale
    return elementwise.round(x / scale) * scale


@follows_order
def round(a: ArrayLike, decimals: int = 0, out: Any = None) -> Array:
    """Round to so many decimal places, ties to even."""
    places = operator.index(decimals)
    return stored(_rounded(arrayed(a), places) if places else elementwise.round(a), out)


around = round


@follows_order
def fix(x: ArrayLike, out: Any = None) -> Array:
    """Round towards zero."""
    return stored(elementwise.trunc(x), out)


@follows_order
@fused
def angle(z: ArrayLike, deg: bool = False) -> Array:
    """The argument of complex numbers, in radians or degrees."""
    x = arrayed(z)
    radians = elementary.atan2(x.imag if x.dtype.kind == "c" else 0, x.real)
    return radians * (180 / math.pi) if deg else radians


@follows_order
@direct
@fused
def sinc(x: ArrayLike) -> Array:
    """`sin(pi * x) / (pi * x)`, and 1 at zero."""
    dtype = inexact(x)
    y = typed(x, working(dtype)) * math.pi
    is_small = abs(y) < _SMALL_ANGLE
    large, square = where(is_small, 1, y), where(is_small, y, 0) ** 2
    series = 1 + square * (-1 / 6 + square * (1 / 120 - square * (1 / 5040)))
    return typed(where(is_small, series, elementary.sin(large) / large), dtype)


@fused
def _finite(x: Array, nan: ArrayLike, posinf: ArrayLike, neginf: ArrayLike) -> Array:
    if x.dtype.kind == "c":
        return _complex(_finite(x.real, nan, posinf, neginf), _finite(x.imag, nan, posinf, neginf))
    if not is_inexact(x.dtype):
        return fresh(x)
    most = finfo(x.dtype).max
    highest = typed(most if posinf is None else posinf, x.dtype)
    lowest = typed(-most if neginf is None else neginf, x.dtype)
    bounded = where(x == math.inf, highest, where(x == -math.inf, lowest, x))
    return where(x == x, bounded, typed(nan, x.dtype))


@follows_order
def nan_to_num(
    x: ArrayLike,
    copy: bool | None = True,
    nan: ArrayLike = 0.0,
    posinf: ArrayLike = None,
    neginf: ArrayLike = None,
) -> Array:
    """Replace NaN, and infinities by default with the largest floats; without `copy`, in place."""
    if not copy and isinstance(x, np.ndarray):
        raise Unsupported("nan_to_num writes to a gradmesh array, got a NumPy array")
    result = _finite(arrayed(x), nan, posinf, neginf)
    return stored(result, x if not copy and isinstance(x, Array) and x.ndim else None)


def _is_infinity(x: ArrayLike, infinity: float, out: Any) -> Array:
    if common_dtype(x).kind == "c":
        raise TypeError("the sign of a complex infinity is ambiguous")
    return stored(elementwise.equal(x, infinity), out)


@follows_order
def isposinf(x: ArrayLike, out: Any = None) -> Array:
    """Whether each element is positive infinity."""
    return _is_infinity(x, math.inf, out)


@follows_order
def isneginf(x: ArrayLike, out: Any = None) -> Array:
    """Whether each element is negative infinity."""
    return _is_infinity(x, -math.inf, out)


@follows_order
def iscomplex(x: ArrayLike) -> Array:
    """Whether each element's imaginary part is not zero."""
    return elementwise.not_equal(elementwise.imag(x), 0)


@follows_order
def isreal(x: ArrayLike) -> Array:
    """Whether each element's imaginary part is zero."""
    return elementwise.equal(elementwise.imag(x), 0)


def real_if_close(a: ArrayLike, tol: float = 100) -> Array:
    """The real part, if every imaginary part is below `tol`; above 1, that counts roundings."""
    x = arrayed(a)
    if x.dtype.kind != "c":
        return x
    bound = tol * finfo(x.dtype).eps if tol > 1 else tol
    return x.real if on_host("real_if_close", statistics.all(abs(x.imag) < bound)) else x


@follows_order
@direct
@fused
def isclose(
    a: ArrayLike,
    b: ArrayLike,
    rtol: ArrayLike = 1e-05,
    atol: ArrayLike = 1e-08,
    equal_nan: bool = False,
) -> Array:
    """Whether each `a` is within `atol + rtol * abs(b)` of `b`."""
    x, y = as_array(a), as_array(b) * 1.0 if not is_inexact(common_dtype(b)) else as_array(b)
    is_near = (abs(x - y) <= abs(y) * rtol + atol) & elementary.isfinite(y)
    is_close = is_near | (x == y)
    return fresh(is_close | ((x != x) & (y != y)) if equal_nan else is_close)


@fused
def _all_close(a: ArrayLike, b: ArrayLike, *options: Any) -> Array:
    return statistics.all(isclose(a, b, *options))


@direct
def allclose(
    a: ArrayLike,
    b: ArrayLike,
    rtol: ArrayLike = 1e-05,
    atol: ArrayLike = 1e-08,
    equal_nan: bool = False,
) -> Any:
    """Whether `isclose` holds everywhere."""
    return decided(_all_close(a, b, rtol, atol, equal_nan))


@fused
def _all_equal(x: Array, y: Array, equal_nan: bool) -> Array:
    return statistics.all((x == y) | ((x != x) & (y != y)) if equal_nan else x == y)


@direct
def array_equal(a1: ArrayLike, a2: ArrayLike, equal_nan: bool = False) -> Any:
    """Whether two arrays have the same shape and elements."""
    x, y = arrayed(a1), arrayed(a2)
    return x.shape == y.shape and decided(_all_equal(x, y, equal_nan))


@direct
def array_equiv(a1: ArrayLike, a2: ArrayLike) -> Any:
    """Whether two arrays broadcast together, and then have the same elements."""
    x, y = arrayed(a1), arrayed(a2)
    fits = all(m == n or 1 in (m, n) for m, n in zip(x.shape[::-1], y.shape[::-1], strict=False))
    return fits and decided(_all_equal(x, y, False))
