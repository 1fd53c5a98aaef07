"""Elementwise functions."""

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import floating, working
from gradmesh.api.operands import as_array, cast, common_dtype, is_weak, value_of
from gradmesh.ir import BOOL, DType
from gradmesh.ir.types import FLOAT64, is_inexact, kind
from gradmesh.primitives import scalar
from gradmesh.primitives.elementwise import Elementwise, convert

__all__ = [
    "abs",
    "add",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "ceil",
    "clip",
    "cos",
    "divide",
    "equal",
    "erf",
    "exp",
    "expm1",
    "floor",
    "floor_divide",
    "greater",
    "greater_equal",
    "isnan",
    "less",
    "less_equal",
    "log",
    "log1p",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "not_equal",
    "pow",
    "remainder",
    "round",
    "sigmoid",
    "sign",
    "sin",
    "sqrt",
    "square",
    "subtract",
    "tanh",
    "trunc",
    "where",
]


def apply(op: Elementwise, dtype: DType, *operands: ArrayLike) -> Array:
    """Apply a scalar operation to operands that are first given this dtype."""
    if kind(dtype).replace("u", "i") not in op.kinds:
        raise TypeError(f"{op.name} does not take arrays of {dtype}")
    wide = working(dtype)
    result = op(*[convert(cast(x, dtype), wide) for x in operands])
    if op.result is None or result.dtype == wide != BOOL:
        result = convert(result, dtype)
    return Array(result, all(map(is_weak, operands)))


def _promoting(op: Elementwise, *operands: ArrayLike) -> Array:
    return apply(op, common_dtype(*operands), *operands)


def _floating(op: Elementwise, *operands: ArrayLike) -> Array:
    return apply(op, floating(common_dtype(*operands)), *operands)


def _rounding(op: Elementwise, x: ArrayLike) -> Array:
    return _promoting(op, x) if is_inexact(common_dtype(x)) else as_array(x)


def add(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 + x2`."""
    return _promoting(scalar.add, x1, x2)


def subtract(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 - x2`."""
    return _promoting(scalar.subtract, x1, x2)


def multiply(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 * x2`."""
    return _promoting(scalar.multiply, x1, x2)


def floor_divide(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 // x2`. An integer divided by zero gives 0."""
    return _promoting(scalar.floor_divide, x1, x2)


def remainder(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 % x2`, with the sign of `x2`."""
    return _promoting(scalar.remainder, x1, x2)


def maximum(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The larger of two elements, or NaN if either is."""
    return _promoting(scalar.maximum, x1, x2)


def minimum(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The smaller of two elements, or NaN if either is."""
    return _promoting(scalar.minimum, x1, x2)


def equal(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 == x2`."""
    return _promoting(scalar.equal, x1, x2)


def not_equal(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 != x2`."""
    return _promoting(scalar.not_equal, x1, x2)


def less(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 < x2`."""
    return _promoting(scalar.less, x1, x2)


def less_equal(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 <= x2`."""
    return _promoting(scalar.less_equal, x1, x2)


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
    return _promoting(scalar.left_shift, x1, x2)


def bitwise_right_shift(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 >> x2`."""
    return _promoting(scalar.right_shift, x1, x2)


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
    """-1, 0 or 1."""
    return _promoting(scalar.sign, x)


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


def sqrt(x: ArrayLike, /) -> Array:
    """The square root."""
    return _floating(scalar.sqrt, x)


def exp(x: ArrayLike, /) -> Array:
    """The exponential."""
    return _floating(scalar.exp, x)


def expm1(x: ArrayLike, /) -> Array:
    """`exp(x) - 1`, accurate near zero."""
    return _floating(scalar.expm1, x)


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


def square(x: ArrayLike, /) -> Array:
    """`x * x`."""
    return multiply(x, x)


def isnan(x: ArrayLike, /) -> Array:
    """Whether each element is NaN."""
    return not_equal(x, x)


def divide(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 / x2`."""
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
    return apply(scalar.power, dtype, x1, x2)


def where(condition: ArrayLike, x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1` where the condition holds, and `x2` elsewhere."""
    dtype = common_dtype(x1, x2)
    chosen = scalar.where(convert(value_of(condition), BOOL), cast(x1, dtype), cast(x2, dtype))
    return Array(chosen, all(map(is_weak, (condition, x1, x2))))


def clip(x: ArrayLike, /, min: ArrayLike = None, max: ArrayLike = None) -> Array:
    """Limit each element to an interval. A bound of `None` is open."""
    raised = as_array(x) if min is None else maximum(x, min)
    return raised if max is None else minimum(raised, max)
