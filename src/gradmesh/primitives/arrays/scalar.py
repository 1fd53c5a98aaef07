"""The table of scalar operations. In a derivative, `t` is a tangent and `r` the result.

A complex cotangent `c` pairs with a tangent `t` as `real(c * t)`, as in JAX, so that multiplying
by a complex number is its own transpose.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
lazy from scipy.special import erf as scipy_erf

from gradmesh.ir import BOOL, FLOAT64, NDArray, Value
from gradmesh.primitives.arrays.elementwise import Elementwise, convert
from gradmesh.primitives.precision import complex_dtype, real_dtype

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


def _abs_slope(t: Value, r: Value, x: Value) -> Value:
    return real(multiply(t, conj(direction(x)))) if x.dtype.kind == "c" else multiply(t, sign(x))


def _direction_slope(t: Value, r: Value, x: Value) -> Value:
    """The part of the tangent that is at right angles to `x`, over the radius."""
    radial = multiply(r, convert(real(multiply(t, conj(r))), x.dtype))
    return divide(subtract(t, radial), convert(absolute(x), x.dtype))


def _leg(t: Value, r: Value, own: Value) -> Value:
    """The tangent of a hypotenuse, which at the origin is zero like that of `abs`."""
    return multiply(t, divide(own, where(equal(r, 0), 1, r)))


def _over_squares(own: Value, x: Value, y: Value) -> Value:
    radius = hypot(x, y)
    return divide(divide(own, radius), radius)


def _share(t: Value, own: Value, other: Value) -> Value:
    """The tangent of `logaddexp`. Equal operands share it, also when both are infinite."""
    tied_at_infinity = bitwise_and(equal(own, other), isinf(own))
    lead = where(tied_at_infinity, 0, subtract(own, other))
    # The smaller share keeps its digits, and so does its own derivative.
    smaller = sigmoid(where(less(0, lead), negative(lead), lead))
    return multiply(t, where(less(0, lead), subtract(1, smaller), smaller))


def _one_minus_square(x: Value) -> Value:
    return multiply(subtract(1, x), add(1, x))


def _from_real_parts(x: NDArray, y: NDArray) -> NDArray:
    result = np.empty(np.broadcast_shapes(x.shape, y.shape), x.dtype)
    result.real, result.imag = x.real, y.real
    return result


def _erf(x: NDArray) -> NDArray:
    return np.asarray(scipy_erf(x))


def _tanh_slope(t: Value, r: Value, x: Value) -> Value:
    """`1 - r**2` has no digits left once `r` rounds to 1, so float64 goes back to `x`.

    In float32 that would cost a recurrent network a fifth of its speed, for errors below 1e-7.
    """
    return multiply(t, sech_squared(x) if x.dtype == FLOAT64 else subtract(1, multiply(r, r)))


def _sigmoid_slope(t: Value, r: Value, x: Value) -> Value:
    """See `_tanh_slope`."""
    if x.dtype == FLOAT64:
        return multiply(t, multiply(sech_squared(multiply(x, 0.5)), 0.25))
    return multiply(t, multiply(r, subtract(1, r)))


def _sech_squared(x: NDArray) -> NDArray:
    decay = np.exp(-2 * np.abs(x))
    return np.asarray(4 * decay / np.square(1 + decay))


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

absolute: Elementwise = Elementwise("abs", np.abs, [_abs_slope], ANY, result=real_dtype)
copysign: Elementwise = Elementwise(
    "copysign",
    np.copysign,
    [lambda t, r, x, y: multiply(t, multiply(sign(x), copysign(1, y))), None],
    "f",
)
nextafter = Elementwise("nextafter", np.nextafter, [lambda t, r, x, y: t, None], "f")
sign: Elementwise = Elementwise("sign", np.sign, [None], REALS)
floor = Elementwise("floor", np.floor, [None], "f")
ceil = Elementwise("ceil", np.ceil, [None], "f")
trunc = Elementwise("trunc", np.trunc, [None], "f")
rint = Elementwise("round", np.rint, [None], "fc")

conj: Elementwise = Elementwise("conj", np.conj, [lambda t, r, x: conj(t)], "c")
direction: Elementwise = Elementwise("direction", np.sign, [_direction_slope], "c")
imag: Elementwise = Elementwise(
    "imag",
    np.imag,
    [lambda t, r, x: imag(t)],
    "c",
    result=real_dtype,
    adjoint=lambda c: multiply(convert(c, complex_dtype(c.dtype)), -1j),
)
# The real parts of two numbers as one. Multiplying by 1j would turn an infinity into NaN.
from_real_parts = Elementwise(
    "from_real_parts",
    _from_real_parts,
    [
        lambda t, r, x, y: convert(real(t), t.dtype),
        lambda t, r, x, y: multiply(convert(real(t), t.dtype), 1j),
    ],
    "c",
)

sqrt = Elementwise("sqrt", np.sqrt, [lambda t, r, x: multiply(t, divide(0.5, r))], domain=POSITIVE)
exp = Elementwise("exp", np.exp, [lambda t, r, x: multiply(t, r)])
expm1 = Elementwise("expm1", np.expm1, [lambda t, r, x: multiply(t, exp(x))])
log: Elementwise = Elementwise("log", np.log, [lambda t, r, x: divide(t, x)], domain=POSITIVE)
log1p = Elementwise("log1p", np.log1p, [lambda t, r, x: divide(t, add(x, 1))], domain=UNIT)
sin: Elementwise = Elementwise("sin", np.sin, [lambda t, r, x: multiply(t, cos(x))])
cos: Elementwise = Elementwise("cos", np.cos, [lambda t, r, x: multiply(t, negative(sin(x)))])
tanh: Elementwise = Elementwise("tanh", np.tanh, [_tanh_slope])
sech_squared: Elementwise = Elementwise(
    "sech_squared",
    _sech_squared,
    [lambda t, r, x: multiply(t, multiply(r, multiply(tanh(x), -2)))],
    "f",
)
log2 = Elementwise(
    "log2", np.log2, [lambda t, r, x: divide(t, multiply(x, math.log(2)))], domain=POSITIVE
)
log10 = Elementwise(
    "log10", np.log10, [lambda t, r, x: divide(t, multiply(x, math.log(10)))], domain=POSITIVE
)
tan = Elementwise("tan", np.tan, [lambda t, r, x: multiply(t, add(1, multiply(r, r)))], domain=UNIT)
sinh: Elementwise = Elementwise("sinh", np.sinh, [lambda t, r, x: multiply(t, cosh(x))])
cosh: Elementwise = Elementwise("cosh", np.cosh, [lambda t, r, x: multiply(t, sinh(x))])
asin = Elementwise(
    "asin", np.arcsin, [lambda t, r, x: divide(t, sqrt(_one_minus_square(x)))], domain=UNIT
)
acos = Elementwise(
    "acos",
    np.arccos,
    [lambda t, r, x: divide(t, negative(sqrt(_one_minus_square(x))))],
    domain=UNIT,
)
atan = Elementwise("atan", np.arctan, [lambda t, r, x: divide(t, add(1, multiply(x, x)))])
asinh = Elementwise("asinh", np.arcsinh, [lambda t, r, x: divide(t, cosh(r))])
acosh = Elementwise("acosh", np.arccosh, [lambda t, r, x: divide(t, sinh(r))], domain=(1.1, 4))
atanh = Elementwise(
    "atanh", np.arctanh, [lambda t, r, x: divide(t, _one_minus_square(x))], domain=UNIT
)
atan2 = Elementwise(
    "atan2",
    np.arctan2,
    [
        lambda t, r, y, x: multiply(t, _over_squares(x, x, y)),
        lambda t, r, y, x: multiply(t, negative(_over_squares(y, x, y))),
    ],
    "f",
)
hypot: Elementwise = Elementwise(
    "hypot", np.hypot, [lambda t, r, x, y: _leg(t, r, x), lambda t, r, x, y: _leg(t, r, y)], "f"
)
logaddexp = Elementwise(
    "logaddexp",
    np.logaddexp,
    [lambda t, r, x, y: _share(t, x, y), lambda t, r, x, y: _share(t, y, x)],
    "f",
)
sigmoid: Elementwise = Elementwise("sigmoid", _sigmoid, [_sigmoid_slope], "f")
erf = Elementwise(
    "erf",
    _erf,
    [lambda t, r, x: multiply(t, multiply(2 / math.sqrt(math.pi), exp(negative(multiply(x, x)))))],
    "f",
)

equal: Elementwise = _predicate("equal", np.equal, 2, ANY)
not_equal = _predicate("not_equal", np.not_equal, 2, ANY)
less: Elementwise = _predicate("less", np.less, 2, ORDERED)
less_equal = _predicate("less_equal", np.less_equal, 2, ORDERED)
isinf: Elementwise = _predicate("isinf", np.isinf, 1, "fc")
isfinite = _predicate("isfinite", np.isfinite, 1, "fc")
signbit = _predicate("signbit", np.signbit, 1, "f")

bitwise_and: Elementwise = Elementwise("bitwise_and", np.bitwise_and, [None, None], BITS)
bitwise_or = Elementwise("bitwise_or", np.bitwise_or, [None, None], BITS)
bitwise_xor = Elementwise("bitwise_xor", np.bitwise_xor, [None, None], BITS)
bitwise_invert = Elementwise("bitwise_invert", np.invert, [None], BITS)
left_shift = Elementwise("bitwise_left_shift", np.left_shift, [None, None], "i", domain=(0, 40))
right_shift = Elementwise("bitwise_right_shift", np.right_shift, [None, None], "i", domain=(0, 40))


def indicator(condition: Value, like: Value) -> Value:
    """1 where the condition holds and 0 elsewhere, in the dtype of `like`."""
    return convert(condition, like.dtype)


def real(x: Value) -> Value:
    return convert(x, real_dtype(x.dtype))


def make_complex(re: Value, im: Value) -> Value:
    return from_real_parts(*(convert(part, complex_dtype(part.dtype)) for part in (re, im)))


def conjugate(x: Value) -> Value:
    """The complex conjugate, which for real values is no operation."""
    return conj(x) if x.dtype.kind == "c" else x
