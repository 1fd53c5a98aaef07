"""Elementary functions of complex numbers, each from and to real and imaginary parts.

Vectors take the ordinary arguments. Infinities, NaN and the ends of the range go to the C library,
as all arguments do in NumPy.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradmesh.backends.native.llvm.writer import Register, Variable
from gradmesh.backends.native.math import exponentials
from gradmesh.backends.native.math.floats import (
    by_lane,
    copysign,
    exact_product,
    exact_sum,
    fma,
    sqrt,
)
from gradmesh.backends.native.math.trigonometry import atan2, cos, hypot, sin
from gradmesh.ir import FLOAT64

Parts = tuple[Register, Register]
# NumPy multiplies out whole exponents below this.
_MULTIPLIED = 100


def _in_library(name: str, a: Register, b: Register) -> Parts:
    """x86-64 and AArch64 pass and return a double complex as they do two doubles."""
    code, dtype = a.code, a.dtype
    code.module.declare(name, "{double, double}", ["double", "double"])

    def call(*own: Register) -> list[Register]:
        x, y = (part.cast("fpext", FLOAT64) for part in own)
        both = code.emit(f"call {{double, double}} @{name}({x}, {y})", FLOAT64)
        texts = (f"extractvalue {{double, double}} {both.text}, {number}" for number in (0, 1))
        return [code.emit(text, FLOAT64).cast("fptrunc", dtype) for text in texts]

    real, imaginary = by_lane(call, a, b)
    return real, imaginary


def _replaced(usual: Parts, where: Register, other: Callable[[], Parts]) -> Parts:
    """The other parts in some lanes, computed only if there are any."""
    chosen = [Variable(where.code, x.dtype, x.lanes) for x in usual]
    for variable, x in zip(chosen, usual, strict=True):
        variable.set(x)
    with where.code.when(where.any(), rarely=True):
        for variable, x, y in zip(chosen, usual, other(), strict=True):
            variable.set(where.select(y, x))
    return chosen[0].get(), chosen[1].get()


def _squares_are_safe(a: Register, b: Register) -> Register:
    size, edge = abs(a) + abs(b), 2.0 ** (np.finfo(a.dtype).maxexp * 3 // 8)
    return (size < edge) & (size > 1 / edge)


def multiply(a: Any, b: Any, c: Any, d: Any) -> Parts:
    return a * c - b * d, a * d + b * c


def divide(a: Any, b: Any, c: Any, d: Any) -> Parts:
    """Smith's method (CACM, 1962), which NumPy uses too."""
    is_wide = abs(c) >= abs(d)
    larger, smaller = is_wide.select(c, d), is_wide.select(d, c)
    ratio = smaller / larger
    scale = 1 / (larger + smaller * ratio)
    real = is_wide.select(a + b * ratio, a * ratio + b) * scale
    imaginary = is_wide.select(b - a * ratio, b * ratio - a) * scale
    is_zero = c.equals(0) & d.equals(0)
    return is_zero.select(a / abs(c), real), is_zero.select(b / abs(c), imaginary)


def _direction(a: Register, b: Register) -> Parts:
    size = hypot(a, b)
    is_infinite, is_zero = size.equals(math.inf), size.equals(0)
    has_no_limit = abs(a).equals(abs(b))

    def part(x: Register) -> Register:
        limit = abs(x).equals(math.inf).select(copysign(x.like(1), x), 0)
        limit = has_no_limit.select(math.nan, limit)
        return is_zero.select(0, is_infinite.select(limit, x / size))

    return part(a), part(b)


def _sqrt(a: Register, b: Register) -> Parts:
    larger = sqrt((sqrt(fma(a, a, b * b)) + abs(a)) * 0.5)
    smaller = abs(b) / (larger + larger)
    usual = (a < 0).select(smaller, larger), copysign((a < 0).select(larger, smaller), b)
    return _replaced(usual, ~_squares_are_safe(a, b), lambda: _in_library("csqrt", a, b))


def _exp(a: Register, b: Register) -> Parts:
    # Where the size alone would overflow, it is applied in two halves.
    is_large = a > 80
    size = exponentials.exp(is_large.select(a * 0.5, a))
    rest = is_large.select(size, 1)
    angle = (abs(b) < math.inf).select(b, a.equals(-math.inf).select(0, b))
    real = size * cos(angle) * rest
    real = (a.equals(math.inf) & real.differs(real)).select(a, real)
    return real, b.equals(0).select(b, size * sin(angle) * rest)


def _expm1(a: Register, b: Register) -> Parts:
    half = sin(b * 0.5)
    return exponentials.expm1(a) * cos(b) - half * half * 2, exponentials.exp(a) * sin(b)


def _log(a: Register, b: Register) -> Parts:
    # Near the unit circle, the digits that the squares lose are all of the answer.
    is_wide = abs(a) > abs(b)
    (x, x_error), (y, y_error) = (
        exact_product(own, own) for own in (is_wide.select(a, b), is_wide.select(b, a))
    )
    square, error = exact_sum(x, y)
    correction = (error + x_error + y_error) / square
    usual = (exponentials.log(square) + correction) * 0.5, atan2(b, a)
    return _replaced(usual, ~_squares_are_safe(a, b), lambda: _in_library("clog", a, b))


def _log1p(a: Register, b: Register) -> Parts:
    near = exponentials.log1p(fma(a, a + 2, b * b)) * 0.5
    far = exponentials.log(hypot(a + 1, b))
    return (abs(a) + abs(b) < 0.5).select(near, far), atan2(b, a + 1)


def _log_to(base: int) -> Callable[[Register, Register], Parts]:
    def logarithm(a: Register, b: Register) -> Parts:
        size, angle = _log(a, b)
        return size * (1 / math.log(base)), angle * (1 / math.log(base))

    return logarithm


def _hyperbolic(name: str, formula: Callable[..., Parts]) -> Callable[[Register, Register], Parts]:
    def function(a: Register, b: Register) -> Parts:
        usual = formula(exponentials.sinh(a), exponentials.cosh(a), sin(b), cos(b))
        is_ordinary = (abs(a) < np.finfo(a.dtype).maxexp * 0.3) & (abs(b) < math.inf)
        return _replaced(usual, ~is_ordinary, lambda: _in_library(name, a, b))

    return function


def _tangent(sinh: Register, cosh: Register, sine: Register, cosine: Register) -> Parts:
    divisor = fma(sinh, sinh, cosine * cosine)
    return sinh * cosh / divisor, sine * cosine / divisor


_sinh = _hyperbolic("csinh", lambda sinh, cosh, sine, cosine: (sinh * cosine, cosh * sine))
_cosh = _hyperbolic("ccosh", lambda sinh, cosh, sine, cosine: (cosh * cosine, sinh * sine))
_tanh = _hyperbolic("ctanh", _tangent)


def _circular(function: Callable[..., Parts]) -> Callable[[Register, Register], Parts]:
    """For an odd function, swapping the parts turns it from hyperbolic to circular."""
    return lambda a, b: function(b, a)[::-1]


def _choose(condition: Register, chosen: Any, other: Parts) -> Parts:
    return condition.select(chosen[0], other[0]), condition.select(chosen[1], other[1])


def _whole_power(a: Register, b: Register, exponent: Register) -> Parts:
    code, one = a.code, (a.like(1), a.like(0))
    state = [Variable(code, a.dtype, a.lanes) for _ in range(5)]
    for variable, x in zip(state, (*one, a, b, abs(exponent)), strict=True):
        variable.set(x)
    with code.forever() as leave:
        p, q, x, y, rest = (variable.get() for variable in state)
        with code.when(~(rest > 0).any()):
            code.leave(leave)
        half = (rest * 0.5).intrinsic("floor")
        product = _choose(p.equals(1) & q.equals(0), (x, y), multiply(p, q, x, y))
        after = *_choose(rest > half * 2, product, (p, q)), *multiply(x, y, x, y), half
        for variable, value in zip(state, after, strict=True):
            variable.set(value)
    power = state[0].get(), state[1].get()
    return _choose(exponent < 0, divide(*one, *power), power)


def _power(a: Register, b: Register, c: Register, d: Register) -> Parts:
    if d.number == 0 and c.number in range(1, _MULTIPLIED):
        power = a, b
        for digit in f"{int(c.number):b}"[1:]:
            power = multiply(*power, *power)
            power = multiply(*power, a, b) if digit == "1" else power
        return power
    is_whole = d.equals(0) & c.intrinsic("trunc").equals(c) & (abs(c) < _MULTIPLIED)
    power = _whole_power(a, b, is_whole.select(c, 0))
    power = _replaced(power, ~is_whole, lambda: _exp(*multiply(*_log(a, b), c, d)))
    of_zero = (c > 0).select(a.like(0), math.nan)
    is_settled = a.equals(0) & b.equals(0) & (c.differs(0) | d.differs(0))
    return _choose(is_settled, (of_zero, of_zero), power)


def _by_library(name: str) -> Callable[[Register, Register], Parts]:
    return lambda a, b: _in_library(f"c{name}", a, b)


FUNCTIONS: dict[str, Callable[..., Parts]] = {
    "multiply": multiply,
    "divide": divide,
    "direction": _direction,
    "sqrt": _sqrt,
    "pow": _power,
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "log2": _log_to(2),
    "log10": _log_to(10),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": _circular(_sinh),
    "cos": lambda a, b: _cosh(-b, a),
    "tan": _circular(_tanh),
    **{name: _by_library(name) for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")},
}
