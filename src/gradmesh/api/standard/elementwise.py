"""Elementwise arithmetic, comparisons and rounding."""

import math
from typing import Any, overload

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import Unsupported, floating
from gradmesh.api.operands import as_array, cast, common_dtype, is_weak, value_of
from gradmesh.api.standard.compile_when_large import fused
from gradmesh.api.standard.index_keys import nonzero
from gradmesh.api.standard.sums_of_squares import is_sum_of_squares
from gradmesh.api.views.steps import Component
from gradmesh.ir import BOOL, FLOAT32, FLOAT64, INDEX, DType, bind, current_builder, is_inexact
from gradmesh.ir.types import HALVES, kind
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import Bitcast, Elementwise, convert
from gradmesh.primitives.arrays.layout_constraints import LayoutLike
from gradmesh.primitives.arrays.movement import full
from gradmesh.primitives.precision import real_dtype, working

_REAL, _IMAGINARY = Component(is_imaginary=False), Component(is_imaginary=True)


def apply(op: Elementwise, dtype: DType, *operands: ArrayLike) -> Array:
    """Apply a scalar operation to operands that are first given this dtype."""
    if kind(dtype).replace("u", "i") not in op.kinds:
        raise Unsupported(f"{op.name} does not take arrays of {dtype}")
    wide = working(dtype)
    result = op(*[convert(cast(x, dtype), wide) for x in operands])
    if wide is not dtype and result.dtype == wide:
        result = convert(result, dtype)
    return Array(result, all(map(is_weak, operands)))


def without_promotion(op: Elementwise, x1: ArrayLike, x2: ArrayLike = None) -> Array | None:
    """The usual case, with no promotion to think about: floats of one dtype, or a Python number."""
    if type(x1) is not Array or "f" not in op.kinds:
        return None
    x = x1._read()
    dtype = x.type.dtype
    if dtype is not FLOAT32 and dtype is not FLOAT64:
        return None
    if len(op.partials) == 1:
        return Array(bind(op, x)[0], x1.weak)
    if type(x2) is Array and (y := x2._read()).type.dtype is dtype:
        return Array(bind(op, x, y)[0], x1.weak and x2.weak)
    return Array(bind(op, x, cast(x2, dtype))[0], x1.weak) if type(x2) in (float, int) else None


def _promoting(op: Elementwise, *operands: ArrayLike) -> Array:
    result = without_promotion(op, *operands)
    return apply(op, common_dtype(*operands), *operands) if result is None else result


def _rounding(op: Elementwise, x: ArrayLike) -> Array:
    return _promoting(op, x) if is_inexact(common_dtype(x)) else as_array(x)


def _comparing(op: Elementwise, x1: ArrayLike, x2: ArrayLike) -> Array:
    """Integers compare exactly, also where no dtype holds both."""
    if (result := without_promotion(op, x1, x2)) is not None:
        return result
    dtype, kinds = common_dtype(x1, x2), [common_dtype(x).kind for x in (x1, x2)]
    if dtype.kind == "c" and "c" not in op.kinds:
        return _comparing_complex(op, Array(cast(x1, dtype)), Array(cast(x2, dtype)))
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        beyond = [type(x) is int and not limits.min <= x <= limits.max for x in (x1, x2)]
        if beyond[0] != beyond[1]:
            pairs = zip((x1, x2), beyond, strict=True)
            return apply(
                op, FLOAT64, *[math.inf * (-1) ** (x < 0) if far else x for x, far in pairs]
            )
        if dtype != INDEX and any(isinstance(x, Array) and x.weak for x in (x1, x2)):
            dtype = dtype if dtype == np.uint64 else INDEX
    elif sorted(kinds) == ["i", "u"]:
        is_negative = less((x1, x2)[kinds.index("i")], 0)
        return where(is_negative, apply(op, dtype, x1, x2), apply(op, np.dtype(np.uint64), x1, x2))
    return apply(op, dtype, x1, x2)


def _comparing_complex(op: Elementwise, x: Array, y: Array) -> Array:
    """NumPy orders them by their real parts, and then by their imaginary ones."""
    is_decided = (x.real < y.real) & (x.imag == x.imag) & (y.imag == y.imag)
    return is_decided | ((x.real == y.real) & _comparing(op, x.imag, y.imag))


def _extreme(op: Elementwise, x1: ArrayLike, x2: ArrayLike) -> Array:
    if (result := without_promotion(op, x1, x2)) is not None:
        return result
    if (dtype := common_dtype(x1, x2)).kind != "c":
        return apply(op, dtype, x1, x2)
    wins = less_equal(x2, x1) if op is scalar.maximum else less_equal(x1, x2)
    return where(wins | isnan(x1), x1, x2)


def add(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 + x2`."""
    return _promoting(scalar.add, x1, x2)


def subtract(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 - x2`."""
    return _promoting(scalar.subtract, x1, x2)


def multiply(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 * x2`."""
    return _promoting(scalar.multiply, x1, x2)


def _counting(op: Elementwise, x1: ArrayLike, x2: ArrayLike) -> Array:
    """For an operation that NumPy has no boolean form of, and does on the narrowest integers."""
    if (result := without_promotion(op, x1, x2)) is not None:
        return result
    dtype = common_dtype(x1, x2)
    return apply(op, np.dtype(np.int8) if dtype == BOOL else dtype, x1, x2)


def floor_divide(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 // x2`. An integer divided by zero gives 0."""
    quotient = _counting(scalar.floor_divide, x1, x2)
    if kind(quotient.dtype) != "f":
        return quotient
    # The standard prefers an infinite quotient of an infinity to NumPy's NaN.
    is_infinite = apply(scalar.isinf, quotient.dtype, x1)
    return where(is_infinite, floor(divide(x1, x2)), quotient)


def remainder(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 % x2`, with the sign of `x2`."""
    return _counting(scalar.remainder, x1, x2)


def maximum(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The larger of two elements, or NaN if either is."""
    return _extreme(scalar.maximum, x1, x2)


def minimum(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The smaller of two elements, or NaN if either is."""
    return _extreme(scalar.minimum, x1, x2)


def equal(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 == x2`."""
    return _comparing(scalar.equal, x1, x2)


def not_equal(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 != x2`."""
    return _comparing(scalar.not_equal, x1, x2)


def less(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 < x2`."""
    return _comparing(scalar.less, x1, x2)


def less_equal(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 <= x2`."""
    return _comparing(scalar.less_equal, x1, x2)


def bitwise_and(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 & x2`."""
    return _promoting(scalar.bitwise_and, x1, x2)


def bitwise_or(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 | x2`."""
    return _promoting(scalar.bitwise_or, x1, x2)


def bitwise_xor(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 ^ x2`."""
    return _promoting(scalar.bitwise_xor, x1, x2)


def bitwise_left_shift(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 << x2`."""
    return _counting(scalar.left_shift, x1, x2)


def bitwise_right_shift(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 >> x2`."""
    return _counting(scalar.right_shift, x1, x2)


def greater(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 > x2`."""
    return less(x2, x1)


def greater_equal(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 >= x2`."""
    return less_equal(x2, x1)


def logical_and(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The logical and of two elements."""
    return apply(scalar.bitwise_and, BOOL, x1, x2)


def logical_or(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The logical or of two elements."""
    return apply(scalar.bitwise_or, BOOL, x1, x2)


def logical_xor(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The logical xor of two elements."""
    return apply(scalar.bitwise_xor, BOOL, x1, x2)


def logical_not(x: ArrayLike, /) -> Array:
    """The logical negation of each element."""
    return apply(scalar.bitwise_invert, BOOL, x)


def negative(x: ArrayLike, /) -> Array:
    """`-x`."""
    return _promoting(scalar.negative, x)


def abs(x: ArrayLike, /) -> Array:
    """The absolute value."""
    return _promoting(scalar.absolute, x)


def sign(x: ArrayLike, /) -> Array:
    """-1, 0 or 1; for a complex number, `x / abs(x)`."""
    return _promoting(scalar.direction if common_dtype(x).kind == "c" else scalar.sign, x)


def bitwise_invert(x: ArrayLike, /) -> Array:
    """`~x`."""
    return _promoting(scalar.bitwise_invert, x)


def floor(x: ArrayLike, /) -> Array:
    """Round down."""
    return _rounding(scalar.floor, x)


def ceil(x: ArrayLike, /) -> Array:
    """Round up."""
    return _rounding(scalar.ceil, x)


def trunc(x: ArrayLike, /) -> Array:
    """Round towards zero."""
    return _rounding(scalar.trunc, x)


def round(x: ArrayLike, /) -> Array:
    """Round to the nearest integer, ties to even."""
    return _rounding(scalar.rint, x)


def square(x: ArrayLike, /) -> Array:
    """`x * x`."""
    return _counting(scalar.multiply, x, x)


def isnan(x: ArrayLike, /) -> Array:
    """Whether each element is NaN."""
    return not_equal(x, x)


def divide(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 / x2`."""
    if (result := without_promotion(scalar.divide, x1, x2)) is not None:
        return result
    dtype = common_dtype(x1, x2)
    return apply(scalar.divide, dtype if is_inexact(dtype) else FLOAT64, x1, x2)


def pow(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 ** x2`."""
    dtype = common_dtype(x1, x2)
    if type(x2) in (int, float) and x2 in (1, 2, 3, 4) and dtype.kind in "iuf":
        base = convert(cast(x1, dtype), working(dtype))
        power = base if x2 == 1 else scalar.multiply(base, base)
        if x2 > 2:
            power = scalar.multiply(power, base if x2 == 3 else power)
        return Array(convert(power, dtype), is_weak(x1))
    result = _counting(scalar.power, x1, x2)
    is_root = type(x2) is float and 0.5 <= x2 < 1 and isinstance(x1, Array)
    return flat_where_zero(x1, result) if is_root and is_sum_of_squares(value_of(x1)) else result


def flat_where_zero(total: Array, result: Array, at_zero: float = 0) -> Array:
    """A root or logarithm of a sum, with a derivative of zero where that sum is zero."""
    if current_builder() is None:
        return result
    return Array(value_of(where(total == 0, at_zero, result)), result.weak)


@overload
def where(condition: ArrayLike, /) -> tuple[Array, ...]: ...
@overload
def where(condition: ArrayLike, x1: ArrayLike, x2: ArrayLike, /) -> Array: ...
def where(condition: ArrayLike, x1: ArrayLike = None, x2: ArrayLike = None, /) -> Any:
    """`x1` where the condition holds, and `x2` elsewhere. With neither, `nonzero`, as in NumPy."""
    if x1 is None and x2 is None:
        return nonzero(condition)
    dtype = common_dtype(x1, x2)
    chosen = scalar.where(convert(value_of(condition), BOOL), cast(x1, dtype), cast(x2, dtype))
    return Array(chosen, all(map(is_weak, (condition, x1, x2))))


def _is_traced_integer(x: ArrayLike) -> bool:
    return isinstance(x, Array) and x.weak and x.dtype == INDEX


@fused
def clip(x: ArrayLike, /, min: ArrayLike = None, max: ArrayLike = None) -> Array:
    """Limit each element to an interval. A bound of `None` is open."""
    dtype = common_dtype(x)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        min = None if type(min) is int and min <= limits.min else min
        max = None if type(max) is int and max >= limits.max else max
        # Traced Python integers may lie beyond the dtype too.
        if _is_traced_integer(min):
            min = maximum(min, limits.min)
        if _is_traced_integer(max) and dtype.itemsize < INDEX.itemsize:
            max = minimum(max, limits.max)
    raised = as_array(x) if min is None else maximum(x, min)
    return raised if max is None else minimum(raised, max)


def positive(x: ArrayLike, /) -> Array:
    """`+x`."""
    return as_array(x)


def reciprocal(x: ArrayLike, /) -> Array:
    """`1 / x`."""
    return divide(1, x)


def real(x: ArrayLike, /) -> Array:
    """The real part, as a view."""
    if isinstance(x, Array) and not x._is_scalar():
        return x._viewed(_REAL) if x.dtype.kind == "c" else x
    return Array(cast(x, real_dtype(common_dtype(x))), is_weak(x))


def imag(x: ArrayLike, /) -> Array:
    """The imaginary part, as a view if the array is complex."""
    if isinstance(x, Array) and x.dtype.kind == "c" and not x._is_scalar():
        return x._viewed(_IMAGINARY)
    value = value_of(x)
    is_complex = value.dtype.kind == "c"
    return Array(
        scalar.imag(value) if is_complex else LayoutLike()(full(value.type, 0), value), is_weak(x)
    )


def conj(x: ArrayLike, /) -> Array:
    """The complex conjugate."""
    return Array(scalar.conjugate(value_of(x)), is_weak(x))


def nextafter(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The next float after `x1` in the direction of `x2`."""
    dtype = floating(common_dtype(x1, x2))
    if dtype not in HALVES:
        return apply(scalar.nextafter, dtype, x1, x2)
    x, target = Array(cast(x1, dtype)), Array(cast(x2, dtype))
    bits: Any = Array(
        Bitcast(np.dtype(np.int16))(
            value_of(where(x == 0, apply(scalar.copysign, dtype, x, target), x))
        )
    )
    grows = ((x < target) ^ (x < 0)) | (x == 0)
    moved = Array(Bitcast(dtype)(value_of(where(grows, bits + 1, bits - 1))))
    return where(x == target, target, where(isnan(x) | isnan(target), math.nan, moved))
