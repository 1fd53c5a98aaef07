"""Where Python's arithmetic and `math` raise, and NumPy's would give NaN or an infinity."""

import math
from collections.abc import Callable
from typing import Any

from gradmesh.api.array import Array
from gradmesh.api.lengths.integers import integer
from gradmesh.api.lengths.symbolic import high, low
from gradmesh.api.operands import value_of
from gradmesh.api.python.handlers import required
from gradmesh.api.standard import elementwise
from gradmesh.ir import INDEX, Literal, Value, Var
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import Convert

# A distance is a few operations.
_DEEPEST = 12


def _is_at_least_zero(x: Value, strictly: bool = False, depth: int = _DEEPEST) -> bool:
    """Whether that, or NaN, follows from how it is made. A check would slow its loop."""
    if isinstance(x, Literal):
        return x.dtype.kind != "c" and bool(x.whole() > 0 if strictly else x.whole() >= 0)
    if x.dtype.kind != "f":
        return x.dtype == INDEX and low(integer(x)) >= strictly
    if not depth or not isinstance(x, Var) or x.equation is None:
        return False
    op, operands = x.equation.op, x.equation.operands

    def each(strictly: bool) -> list[bool]:
        return [_is_at_least_zero(own, strictly, depth - 1) for own in operands]

    if op is scalar.add:
        return all(each(False)) and (not strictly or any(each(True)))
    if op is scalar.maximum:
        return any(each(strictly))
    if op is scalar.sqrt or (isinstance(op, Convert) and x.dtype.itemsize == 8):
        return all(each(strictly))
    if strictly:
        # A product may round to zero.
        return False
    if op is scalar.multiply:
        return operands[0] is operands[1] or all(each(False))
    return op is scalar.absolute


def _is_not_zero(x: Any) -> bool:
    value = value_of(x)
    is_negative = value.dtype == INDEX and high(integer(value)) < 0
    is_fixed = isinstance(value, Literal) and bool(value.whole())
    return is_fixed or is_negative or _is_at_least_zero(value, strictly=True)


def of_operator(name: str, x: Any, y: Any, result: Array) -> Array:
    """The result of an operator on Python numbers, unless Python would raise."""
    if name in ("truediv", "floordiv", "mod") and not _is_not_zero(y):
        return required(result, _traced(y) != 0, ZeroDivisionError, "division by zero")
    if name != "pow" or result.dtype.kind != "f":
        return result
    if not _is_not_zero(x) and not _is_at_least_zero(value_of(y)):
        holds = ~((_traced(x) == 0) & (y < 0))
        result = required(result, holds, ZeroDivisionError, "zero to a negative power")
    is_whole = value_of(y).dtype.kind != "f" or (type(y) is float and y.is_integer())
    if is_whole or _is_at_least_zero(value_of(x)):
        return result
    holds = ~((_traced(x) < 0) & (elementwise.floor(y) < y) & (x > -math.inf))
    message = "a negative number to a fractional power is complex; convert it with complex() first"
    return required(result, holds, ValueError, message)


def _traced(x: Any) -> Array:
    return x if isinstance(x, Array) else Array(value_of(x), weak=True)


def _is_infinite(x: Array) -> Array:
    return abs(x) == math.inf


def _is_pole(x: Array) -> Array:
    return (x <= 0) & (elementwise.floor(x) == x)


# Where each function raises `ValueError`. None does for NaN.
_OUTSIDE: dict[str, Callable[..., Array]] = {
    "sqrt": lambda x: x < 0,
    **dict.fromkeys(["log", "log2", "log10"], lambda x: x <= 0),
    "log1p": lambda x: x <= -1,
    **dict.fromkeys(["asin", "acos"], lambda x: abs(x) > 1),
    "acosh": lambda x: x < 1,
    "atanh": lambda x: abs(x) >= 1,
    **dict.fromkeys(["sin", "cos", "tan"], _is_infinite),
    "gamma": _is_pole,
    "lgamma": lambda x: _is_pole(x) & (x > -math.inf),
    "fmod": lambda x, y: (_is_infinite(x) | (y == 0)) & (x == x) & (y == y),
    "pow": lambda x, y: (
        (((x == 0) & (y < 0)) | ((x < 0) & (elementwise.floor(y) < y)))
        & (x > -math.inf)
        & (y > -math.inf)
    ),
}
_MAY_OVERFLOW = frozenset(["exp", "exp2", "expm1", "sinh", "cosh", "gamma", "pow"])


def of_function(name: str, arguments: list[Array], result: Array) -> Array:
    """The result of one of `math`'s functions, unless it would raise."""
    is_root = name == "sqrt"
    is_inside = (is_root or name.startswith("log")) and _is_at_least_zero(
        arguments[0]._read(), strictly=not is_root
    )
    if name in _OUTSIDE and not is_inside:
        result = required(result, ~_OUTSIDE[name](*arguments), ValueError, "math domain error")
    if name == "lgamma":
        result = elementwise.where(_is_infinite(arguments[0]), math.inf, result)
    if name in _MAY_OVERFLOW:
        overflows = _is_infinite(result)
        for x in arguments:
            overflows = overflows & (abs(x) < math.inf)
        result = required(result, ~overflows, OverflowError, "math range error")
    return result
