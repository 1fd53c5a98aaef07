"""Arithmetic on traced Python numbers. Integers raise where 64 bits would wrap.

A check would slow index arithmetic, so there is none where the operands' bounds rule overflow out.
An integer with no recorded bounds is far from the limits, so small steps from it need none either.
"""

import operator
from typing import Any

import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.control.regions import ALL_INTEGERS, Bounds
from gradmesh.api.lengths.checks import checked
from gradmesh.api.operands import cast, is_weak
from gradmesh.api.python.session import current_session
from gradmesh.ir import BOOL, FLOAT64, INDEX, Value
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.base import is_literal

# With steps of this size, 64 bits last for a million seconds at a step a nanosecond.
_SMALL_STEP = 1 << 12
_MAY_OVERFLOW = frozenset(["add", "sub", "mul", "pow", "lshift"])
_BITWISE = frozenset(["and", "or", "xor"])
# Bounds as tight as this come from counters, which then do reach their negative end.
_FEW_EXPONENTS = 1024
_AS_FLOAT = "give the power a float as its base, such as 2.0"
OVERFLOW = "a traced Python integer does not fit in 64 bits; use a float, or name it in static="


def is_integer(x: Any) -> bool:
    if isinstance(x, Array):
        return x.weak and not x.ndim and x.dtype in (INDEX, BOOL)
    return type(x) in (int, bool)


def _bounds(x: Any) -> Bounds | None:
    if not isinstance(x, Array):
        return int(x), int(x)
    session = current_session()
    if x.dtype == BOOL:
        return 0, 1
    return None if session is None else session.bounds_of(x._read())


def _corners(name: str, x: Bounds, y: Bounds) -> Bounds | None:
    if name in ("pow", "lshift") and (y[0] < 0 or y[1] > 64 or (name == "pow" and x[0] < 0)):
        return None
    if (name in ("floordiv", "rshift") and y[0] <= 0) or (name == "rshift" and y[1] > 64):
        return None
    ends = [getattr(operator, name)(one, other) for one in x for other in y]
    return min(ends), max(ends)


def _result_bounds(name: str, x: Bounds | None, y: Bounds | None) -> Bounds | None:
    if name == "mod":
        return (0, y[1] - 1) if y and y[0] > 0 else y and ALL_INTEGERS
    if name in _BITWISE:
        tops = [own[1] for own in (x, y) if own and own[0] >= 0]
        if name == "and" and tops:
            return 0, min(tops)
        return (0, (1 << max(tops).bit_length()) - 1) if len(tops) == 2 else None
    return _corners(name, x, y) if x and y else None


def _fits(name: str, x: Value, y: Value, result: Value) -> Value:
    if name in ("add", "sub"):
        # The signs tell: a sum has wrapped if it differs from both of its terms.
        first, second = (x, y) if name == "add" else (result, y)
        total = result if name == "add" else x
        differs = [scalar.bitwise_xor(total, term) for term in (first, second)]
        return scalar.less_equal(0, scalar.bitwise_and(*differs))
    wide, other = convert(x, FLOAT64), convert(y, FLOAT64)
    if name == "pow":
        estimate = scalar.power(wide, other)
    elif name == "lshift":
        estimate = scalar.multiply(wide, scalar.power(2.0, scalar.minimum(other, 64)))
    else:
        estimate = scalar.multiply(wide, other)
    # A result that has wrapped is at least 2**63 away from the estimate.
    gap = scalar.absolute(scalar.subtract(estimate, convert(result, FLOAT64)))
    return scalar.less(gap, 2.0**62)


def _is_small_step(name: str, x: Bounds | None, y: Bounds | None) -> bool:
    step = (x or y) if None in (x, y) else None
    return name in ("add", "sub") and step is not None and max(map(abs, step)) <= _SMALL_STEP


def _is_negated(exponent: Any, bounds: Bounds | None) -> bool:
    """Whether a power is a float, as `2**-i` is for all but one `i`."""
    equation = getattr(exponent._read(), "equation", None) if isinstance(exponent, Array) else None
    if equation is not None and equation.op is scalar.subtract:
        return is_literal(equation.operands[0], 0)
    return bounds is not None and bounds[1] < 0


def _in_python(function: Any, x: Any, y: Any, use: str, way_out: str) -> Any:
    """By Python's own integers, for which a loop is unrolled or an argument made static."""
    return function(
        *(z._concrete(use, way_out).whole().item() if isinstance(z, Array) else z for z in (x, y))
    )


def binary(name: str, x: Any, y: Any) -> Any:
    """An operator on two numbers, of which one or both are traced."""
    function = getattr(operator, f"__{name}__")
    if not (is_integer(x) and is_integer(y)) or name in ("truediv", "matmul"):
        return function(x, y)
    if name in _BITWISE and all(
        np.result_type(getattr(z, "dtype", type(z))) == BOOL for z in (x, y)
    ):
        return function(x, y)
    ends = _bounds(x), _bounds(y)
    if name == "pow" and _is_negated(y, ends[1]):
        return Array(cast(x, FLOAT64), weak=True) ** y
    if any(type(z) is int and not ALL_INTEGERS[0] <= z <= ALL_INTEGERS[1] for z in (x, y)):
        way_out = "use np.uint64, whose arithmetic wraps, or a float"
        return _in_python(function, x, y, "an integer beyond 64 bits", way_out)
    if name == "pow" and isinstance(y, Array) and not (ends[1] and ends[1][0] >= 0):
        if type(x) is int and abs(x) == 1:
            return binary("sub", 1, binary("mul", binary("and", y, 1), 1 - x))
        if ends[1] and max(map(abs, ends[1])) <= _FEW_EXPONENTS:
            return _in_python(function, x, y, "a power that may be a fraction", _AS_FLOAT)
        message = f"a traced integer to a negative power would be a float; {_AS_FLOAT}"
        y = Array(checked(cast(y, INDEX), (y >= 0)._read(), ValueError, message, list), weak=True)
    x, y = (Array(cast(z, INDEX), weak=True) if isinstance(z, Array) else int(z) for z in (x, y))
    result, bounds = function(x, y)._read(), _result_bounds(name, *ends)
    is_safe = bounds is not None and ALL_INTEGERS[0] < bounds[0] and bounds[1] < ALL_INTEGERS[1]
    if name in _MAY_OVERFLOW and not is_safe and not _is_small_step(name, *ends):
        fits = _fits(name, cast(x, INDEX), cast(y, INDEX), result)
        result, bounds = checked(result, fits, OverflowError, OVERFLOW, list), ALL_INTEGERS
    elif bounds is None and name in _BITWISE and ALL_INTEGERS in ends:
        bounds = ALL_INTEGERS
    if bounds is not None and (session := current_session()) is not None:
        session.bounds.setdefault(result, bounds)
    return Array(result, weak=True)


def are_numbers(x: Any, y: Any) -> bool:
    return (isinstance(x, Array) or isinstance(y, Array)) and is_weak(x) and is_weak(y)


def truncated(x: Array) -> Array:
    """`int(x)`."""
    value = x._read()
    if value.dtype.kind not in "biu" or value.dtype == np.uint64:
        wide = convert(value, FLOAT64)
        fits = scalar.less(scalar.absolute(wide), 2.0**63)
        message = "cannot convert NaN, an infinity or a number beyond 64 bits to a traced integer"
        return Array(checked(convert(value, INDEX), fits, OverflowError, message, list), weak=True)
    result = convert(value, INDEX)
    if not x.weak and (session := current_session()) is not None:
        limits = np.iinfo(np.uint8 if value.dtype == BOOL else value.dtype)
        if value.dtype != INDEX:
            session.bounds.setdefault(result, (int(limits.min), int(limits.max)))
    return Array(result, weak=True)


def _bit_length(x: Array) -> Array:
    powers = np.uint64(1) << np.arange(64, dtype=np.uint64)
    return truncated((abs(x.astype(INDEX)).astype(np.uint64) >= powers).sum())


# Those of Python's numbers that arrays lack.
METHODS = {
    "bit_length": _bit_length,
    "bit_count": lambda x: truncated(np.bitwise_count(x.astype(INDEX))),
    "is_integer": lambda x: Array((x % 1 == 0)._read(), weak=True),
}
