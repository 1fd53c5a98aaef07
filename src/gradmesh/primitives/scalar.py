"""The table of scalar operations. In a derivative, `t` is a tangent and `r` the result."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradmesh.ir import BOOL, NDArray, Value
from gradmesh.primitives.elementwise import Elementwise, convert

ANY, NUMBERS, ORDERED, REALS, BITS = "bifc", "ifc", "bif", "if", "bi"
POSITIVE, UNIT = (0.1, 3.0), (-0.9, 0.9)


def _predicate(label: str, function: Callable[..., Any], arity: int, kinds: str) -> Elementwise:
    return Elementwise(label, function, [None] * arity, kinds, result=lambda _: BOOL)


def _winner(t: Value, r: Value, own: Value, other: Value) -> Value:
    """The tangent where `own` decided a maximum or minimum. A tie shares it."""
    return where(equal(own, r), where(equal(other, r), multiply(t, 0.5), t), 0)


def _power_base(t: Value, r: Value, x: Value, y: Value) -> Value:
    # x ** 0 is constant, also at x = 0 where x ** -1 is not finite.
    return multiply(t, multiply(y, power(x, where(equal(y, 0), y, subtract(y, 1)))))


def _erf(x: NDArray) -> NDArray:
    from scipy.special import erf as scipy_erf

    return np.asarray(scipy_erf(x))


def _sigmoid(x: NDArray) -> NDArray:
    decay = np.exp(-np.abs(x))
    return np.asarray(np.where(x < 0, decay, 1) / (1 + decay))


add: Elementwise = Elementwise(
    "add", np.add, [lambda t, r, x, y: t, lambda t, r, x, y: t], ANY, sums=(0, 1)
)
subtract: Elementwise = Elementwise(
    "subtract",
    np.subtract,
    [lambda t, r, x, y: t, lambda t, r, x, y: negative(t)],
    NUMBERS,
    sums=(0, 1),
)
negative: Elementwise = Elementwise(
    "negative", np.negative, [lambda t, r, x: negative(t)], NUMBERS, sums=(0,)
)
multiply: Elementwise = Elementwise(
    "multiply",
    np.multiply,
    [lambda t, r, x, y: multiply(t, y), lambda t, r, x, y: multiply(x, t)],
    ANY,
    identity=1,
)
divide: Elementwise = Elementwise(
    "divide",
    np.divide,
    [lambda t, r, x, y: divide(t, y), lambda t, r, x, y: multiply(t, negative(divide(r, y)))],
    domain=POSITIVE,
)
floor_divide = Elementwise("floor_divide", np.floor_divide, [None, None], REALS)
remainder = Elementwise(
    "remainder",
    np.remainder,
    [lambda t, r, x, y: t, lambda t, r, x, y: multiply(t, negative(floor_divide(x, y)))],
    REALS,
)
power: Elementwise = Elementwise(
    "pow",
    np.power,
    [_power_base, lambda t, r, x, y: multiply(t, multiply(r, log(where(equal(x, 0), 1, x))))],
    NUMBERS,
    domain=POSITIVE,
)
maximum = Elementwise(
    "maximum", np.maximum, [_winner, lambda t, r, x, y: _winner(t, r, y, x)], ORDERED
)
minimum = Elementwise(
    "minimum", np.minimum, [_winner, lambda t, r, x, y: _winner(t, r, y, x)], ORDERED
)
where: Elementwise = Elementwise(
    "where",
    np.where,
    [None, lambda t, r, c, x, y: where(c, t, 0), lambda t, r, c, x, y: where(c, 0, t)],
    ANY,
)

absolute = Elementwise("abs", np.abs, [lambda t, r, x: multiply(t, sign(x))], ORDERED)
sign: Elementwise = Elementwise("sign", np.sign, [None], REALS)
floor = Elementwise("floor", np.floor, [None], "f")
ceil = Elementwise("ceil", np.ceil, [None], "f")
trunc = Elementwise("trunc", np.trunc, [None], "f")
rint = Elementwise("round", np.rint, [None], "f")

sqrt = Elementwise("sqrt", np.sqrt, [lambda t, r, x: multiply(t, divide(0.5, r))], domain=POSITIVE)
exp = Elementwise("exp", np.exp, [lambda t, r, x: multiply(t, r)])
expm1 = Elementwise("expm1", np.expm1, [lambda t, r, x: multiply(t, exp(x))])
log: Elementwise = Elementwise("log", np.log, [lambda t, r, x: divide(t, x)], domain=POSITIVE)
log1p = Elementwise("log1p", np.log1p, [lambda t, r, x: divide(t, add(x, 1))], domain=UNIT)
sin: Elementwise = Elementwise("sin", np.sin, [lambda t, r, x: multiply(t, cos(x))])
cos: Elementwise = Elementwise("cos", np.cos, [lambda t, r, x: multiply(t, negative(sin(x)))])
tanh = Elementwise("tanh", np.tanh, [lambda t, r, x: multiply(t, subtract(1, multiply(r, r)))])
sigmoid = Elementwise(
    "sigmoid", _sigmoid, [lambda t, r, x: multiply(t, multiply(r, subtract(1, r)))], "f"
)
erf = Elementwise(
    "erf",
    _erf,
    [lambda t, r, x: multiply(t, multiply(2 / math.sqrt(math.pi), exp(negative(multiply(x, x)))))],
    "f",
)

equal: Elementwise = _predicate("equal", np.equal, 2, ANY)
not_equal = _predicate("not_equal", np.not_equal, 2, ANY)
less = _predicate("less", np.less, 2, ORDERED)
less_equal = _predicate("less_equal", np.less_equal, 2, ORDERED)

bitwise_and = Elementwise("bitwise_and", np.bitwise_and, [None, None], BITS)
bitwise_or = Elementwise("bitwise_or", np.bitwise_or, [None, None], BITS)
bitwise_xor = Elementwise("bitwise_xor", np.bitwise_xor, [None, None], BITS)
bitwise_invert = Elementwise("bitwise_invert", np.invert, [None], BITS)
left_shift = Elementwise("bitwise_left_shift", np.left_shift, [None, None], "i", domain=(0, 40))
right_shift = Elementwise("bitwise_right_shift", np.right_shift, [None, None], "i", domain=(0, 40))


def indicator(condition: Value, like: Value) -> Value:
    """1 where the condition holds and 0 elsewhere, in the dtype of `like`."""
    return convert(condition, like.dtype)
