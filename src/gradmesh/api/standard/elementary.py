"""Elementwise functions that compute in floating point, whatever they are given."""

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import floating
from gradmesh.api.operands import common_dtype, value_of
from gradmesh.api.standard.elementwise import (
    apply,
    flat_where_zero,
    not_equal,
    where,
    without_promotion,
)
from gradmesh.api.standard.sums_of_squares import is_sum_of_squares
from gradmesh.ir import current_builder
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import Elementwise


def _floating(op: Elementwise, *operands: ArrayLike) -> Array:
    result = without_promotion(op, *operands)
    return apply(op, floating(common_dtype(*operands)), *operands) if result is None else result


def sqrt(x: ArrayLike, /) -> Array:
    """The square root."""
    root = _floating(scalar.sqrt, x)
    if isinstance(x, Array) and current_builder() and is_sum_of_squares(value_of(x)):
        return flat_where_zero(x, root)
    return root


def exp(x: ArrayLike, /) -> Array:
    """The exponential."""
    return _floating(scalar.exp, x)


def expm1(x: ArrayLike, /) -> Array:
    """`exp(x) - 1`, accurate near zero."""
    result = _floating(scalar.expm1, x)
    if result.dtype.kind != "c":
        return result
    # NumPy's complex `exp` has the standard's special cases, and its `expm1` has not.
    return where(isfinite(x) & not_equal(x, 0), result, exp(x) - 1)


def log(x: ArrayLike, /) -> Array:
    """The natural logarithm."""
    return _floating(scalar.log, x)


def log1p(x: ArrayLike, /) -> Array:
    """`log(1 + x)`, accurate near zero."""
    return _floating(scalar.log1p, x)


def sin(x: ArrayLike, /) -> Array:
    """The sine."""
    return _floating(scalar.sin, x)


def cos(x: ArrayLike, /) -> Array:
    """The cosine."""
    return _floating(scalar.cos, x)


def tanh(x: ArrayLike, /) -> Array:
    """The hyperbolic tangent."""
    return _floating(scalar.tanh, x)


def sigmoid(x: ArrayLike, /) -> Array:
    """`1 / (1 + exp(-x))`."""
    return _floating(scalar.sigmoid, x)


def erf(x: ArrayLike, /) -> Array:
    """The error function."""
    return _floating(scalar.erf, x)


def acos(x: ArrayLike, /) -> Array:
    """The inverse cosine."""
    return _floating(scalar.acos, x)


def acosh(x: ArrayLike, /) -> Array:
    """The inverse hyperbolic cosine."""
    return _floating(scalar.acosh, x)


def asin(x: ArrayLike, /) -> Array:
    """The inverse sine."""
    return _floating(scalar.asin, x)


def asinh(x: ArrayLike, /) -> Array:
    """The inverse hyperbolic sine."""
    return _floating(scalar.asinh, x)


def atan(x: ArrayLike, /) -> Array:
    """The inverse tangent."""
    return _floating(scalar.atan, x)


def atanh(x: ArrayLike, /) -> Array:
    """The inverse hyperbolic tangent."""
    return _floating(scalar.atanh, x)


def cosh(x: ArrayLike, /) -> Array:
    """The hyperbolic cosine."""
    return _floating(scalar.cosh, x)


def sinh(x: ArrayLike, /) -> Array:
    """The hyperbolic sine."""
    return _floating(scalar.sinh, x)


def tan(x: ArrayLike, /) -> Array:
    """The tangent."""
    return _floating(scalar.tan, x)


def log2(x: ArrayLike, /) -> Array:
    """The logarithm to base 2."""
    return _floating(scalar.log2, x)


def log10(x: ArrayLike, /) -> Array:
    """The logarithm to base 10."""
    return _floating(scalar.log10, x)


def isinf(x: ArrayLike, /) -> Array:
    """Whether each element is infinite."""
    return _floating(scalar.isinf, x)


def isfinite(x: ArrayLike, /) -> Array:
    """Whether each element is neither infinite nor NaN."""
    return _floating(scalar.isfinite, x)


def signbit(x: ArrayLike, /) -> Array:
    """Whether each element's sign is negative, as that of -0 is."""
    return _floating(scalar.signbit, x)


def atan2(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The angle of the point `(x2, x1)`."""
    return _floating(scalar.atan2, x1, x2)


def copysign(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The size of `x1` with the sign of `x2`."""
    return _floating(scalar.copysign, x1, x2)


def hypot(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`sqrt(x1**2 + x2**2)`, without overflow."""
    return _floating(scalar.hypot, x1, x2)


def logaddexp(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`log(exp(x1) + exp(x2))`, without overflow."""
    return _floating(scalar.logaddexp, x1, x2)
