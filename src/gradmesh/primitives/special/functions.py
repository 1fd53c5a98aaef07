"""The table of special functions. In a derivative, `t` is a tangent and `r` the result."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
lazy import scipy.special

from gradmesh.errors import TraceError
from gradmesh.ir import FLOAT64, ArrayType, Example, NDArray, Value, literal
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import Elementwise, Partial, convert
from gradmesh.primitives.arrays.scalar import (
    absolute,
    add,
    divide,
    equal,
    exp,
    less,
    multiply,
    negative,
    subtract,
    where,
)
from gradmesh.primitives.special import bessel, draws, error, gamma as gammas
from gradmesh.primitives.special.arithmetic import ArrayMath

SPECIAL_OPS: dict[str, Special] = {}
_ROOT_PI = math.sqrt(math.pi)


@dataclass(frozen=True, eq=False)
class Special(Elementwise):
    """A function of real numbers.

    Attributes:
        formula: Takes a `Math` and the operands. Without one, machine code calls SciPy's function
            of the same name for each element.
        eager_cost: The multiplications for an element, where NumPy has to follow the formula.
    """

    formula: Callable[..., Any] | None = field(default=None, repr=False)
    eager_cost: int = field(default=0, repr=False)

    def __post_init__(self) -> None:
        SPECIAL_OPS[self.label] = self

    def arithmetic(self, *types: ArrayType) -> int:
        return self.infer(*types)[0].size * self.eager_cost

    def accepts(self, *types: ArrayType) -> bool:
        return len(types) == len(self.partials)

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        # One that is fitted, one that loops, and one that is called. All are records alike.
        yield lgamma, [rng.uniform(0.1, 12, (5, 19))]
        yield gammainc, [rng.uniform(0.5, 9, (5, 19)), rng.uniform(0.5, 9, 19)]
        yield poisson_draw, [rng.integers(2**63, size=(5, 19), dtype="u8"), rng.uniform(0, 30, 19)]


def _record(
    label: str,
    formula: Callable[..., Any] | None,
    *slopes: Callable[..., Value] | None,
    function: Callable[..., Any] | None = None,
) -> Special:
    """A slope takes the result and the operands. The function is by default SciPy's."""

    def by_scipy(*arrays: NDArray) -> NDArray:
        found = getattr(scipy.special, label)(*arrays)
        return np.asarray(found, arrays[-1].dtype)

    def partial(slope: Callable[..., Value] | None) -> Partial | None:
        return slope and (lambda t, *values: multiply(t, slope(*values)))

    return Special(label, function or by_scipy, list(map(partial, slopes)), "f", formula=formula)


def _by_formula(
    label: str, formula: Callable[..., Any], *slopes: Callable[..., Value] | None
) -> Special:
    """For a function that SciPy lacks."""

    @np.errstate(all="ignore")
    def function(*arrays: NDArray) -> NDArray:
        spread = np.broadcast_arrays(*arrays)
        found = formula(ArrayMath(), *(x.reshape(-1) for x in spread))
        return np.asarray(found.reshape(spread[0].shape))

    return replace(_record(label, formula, *slopes, function=function), eager_cost=100)


def _unknown(what: str) -> Callable[..., Value]:
    def refuse(*_: Value) -> Value:
        raise TraceError(f"gradmesh has no derivative of {what}; use gm.stop_gradient on it")

    return refuse


def _exp_of_square(x: Value, factor: float, scale: float) -> Value:
    return multiply(exp(multiply(multiply(x, x), factor)), scale)


def _polygamma(n: NDArray, x: NDArray) -> NDArray:
    s = np.floor(n) + 1
    found = (-1) ** s * scipy.special.gamma(s) * scipy.special.zeta(s, x)
    return np.asarray(found, x.dtype)


def _digamma_gap(own: Value, a: Value, b: Value) -> Value:
    return subtract(digamma(own), digamma(add(a, b)))


lgamma: Special = _record("gammaln", gammas.lgamma, lambda r, x: digamma(x))
gamma = _record("gamma", gammas.gamma, lambda r, x: multiply(r, digamma(x)))
digamma: Special = _record("psi", gammas.digamma, lambda r, x: polygamma(1, x))
# The order is rounded down, and is at least 1.
polygamma: Special = _record(
    "polygamma",
    gammas.polygamma,
    None,
    lambda r, n, x: polygamma(add(n, 1), x),
    function=_polygamma,
)
betaln = _record(
    "betaln",
    gammas.betaln,
    lambda r, a, b: _digamma_gap(a, a, b),
    lambda r, a, b: _digamma_gap(b, a, b),
)
beta = _record(
    "beta",
    None,
    lambda r, a, b: multiply(r, _digamma_gap(a, a, b)),
    lambda r, a, b: multiply(r, _digamma_gap(b, a, b)),
)


def _log_power(x: Value, a: Value) -> Value:
    """`log(x ** (a - 1))`."""
    return multiply(
        subtract(a, 1), scalar.log(where(scalar.bitwise_and(equal(a, 1), equal(x, 0)), 1, x))
    )


def _gamma_density(a: Value, x: Value) -> Value:
    return exp(subtract(_log_power(x, a), add(x, lgamma(a))))


def _by_shape(a: Value, x: Value) -> Value:
    """The slope of the upper incomplete gamma function."""
    slope = convert(quantile_slope(convert(a, FLOAT64), convert(x, FLOAT64)), x.dtype)
    return where(equal(x, 0), 0, multiply(_gamma_density(a, x), slope))


def _beta_density(r: Value, a: Value, b: Value, x: Value) -> Value:
    return exp(subtract(add(_log_power(x, a), _log_power(subtract(1, x), b)), betaln(a, b)))


_SECOND = _unknown("a gamma distribution's shape, beyond the first")
quantile_slope = _by_formula("quantile_slope", gammas.quantile_slope, _SECOND, _SECOND)
gammainc = _record(
    "gammainc",
    None,
    lambda r, a, x: negative(_by_shape(a, x)),
    lambda r, a, x: _gamma_density(a, x),
)
gammaincc = _record(
    "gammaincc",
    None,
    lambda r, a, x: _by_shape(a, x),
    lambda r, a, x: negative(_gamma_density(a, x)),
)
betainc = _record("betainc", None, *[_unknown("betainc by its parameters")] * 2, _beta_density)
exp1 = _record("exp1", None, lambda r, x: negative(divide(exp(negative(x)), x)))
expi = _record("expi", None, lambda r, x: divide(exp(x), x))

# Each takes a uint64 seed and a float64. The derivative of a gamma draw holds its quantile fixed
# (Figurnov, Mohamed and Mnih, "Implicit reparameterization gradients", 2018).
gamma_draw = _by_formula("gamma_draw", draws.gamma, None, lambda r, _, a: quantile_slope(a, r))
poisson_draw = _by_formula("poisson_draw", draws.poisson, None, None)


def _hazard(r: Value, x: Value) -> Value:
    """The normal density over the distribution function, which far out both underflow."""
    far = divide(math.sqrt(2) / _ROOT_PI, erfcx(multiply(absolute(x), math.sqrt(0.5))))
    near = exp(subtract(multiply(multiply(x, x), -0.5), add(r, gammas.LOG_ROOT_TWO_PI)))
    return where(less(x, 0), far, near)


erfc = _record("erfc", error.erfc, lambda r, x: _exp_of_square(x, -1, -2 / _ROOT_PI))
erfcx: Special = _record(
    "erfcx", error.erfcx, lambda r, x: multiply(subtract(multiply(x, r), 1 / _ROOT_PI), 2)
)
erfinv = _record("erfinv", error.erfinv, lambda r, x: _exp_of_square(r, 1, _ROOT_PI / 2))
erfcinv = _record("erfcinv", error.erfcinv, lambda r, x: _exp_of_square(r, 1, -_ROOT_PI / 2))
ndtr = _record("ndtr", error.ndtr, lambda r, x: _exp_of_square(x, -0.5, math.tau**-0.5))
ndtri = _record("ndtri", error.ndtri, lambda r, x: _exp_of_square(r, 0.5, math.tau**0.5))
log_ndtr = _record("log_ndtr", error.log_ndtr, _hazard)


def _over(first: Value, x: Value, sign: int, is_scaled: bool = False) -> Value:
    """J1, or with a positive sign I1, over `x`. Near zero a series keeps all its derivatives."""
    is_near, square = less(absolute(x), 0.03), multiply(x, x)
    series: Value = literal(0, x.dtype)
    for k in reversed(range(4)):
        weight = sign**k / (math.factorial(k) * math.factorial(k + 1) << 2 * k + 1)
        series = add(multiply(series, square), weight)
    series = multiply(series, exp(negative(absolute(x)))) if is_scaled else series
    return where(is_near, series, divide(first, where(is_near, 1, x)))


def _unscaled(slope: Value, r: Value, x: Value) -> Value:
    """The slope of a function that is divided by `exp(abs(x))`."""
    return subtract(slope, multiply(scalar.sign(x), r))


j0: Special = _record("j0", bessel.ZERO.j, lambda r, x: negative(j1(x)))
j1: Special = _record("j1", bessel.ONE.j, lambda r, x: subtract(j0(x), _over(r, x, -1)))
y0: Special = _record("y0", bessel.ZERO.y, lambda r, x: negative(y1(x)))
y1: Special = _record("y1", bessel.ONE.y, lambda r, x: subtract(y0(x), divide(r, x)))
i0: Special = _record("i0", bessel.ZERO.i, lambda r, x: i1(x))
i1: Special = _record("i1", bessel.ONE.i, lambda r, x: subtract(i0(x), _over(r, x, 1)))
i0e: Special = _record("i0e", bessel.ZERO.ie, lambda r, x: _unscaled(i1e(x), r, x))
i1e: Special = _record(
    "i1e", bessel.ONE.ie, lambda r, x: _unscaled(subtract(i0e(x), _over(r, x, 1, True)), r, x)
)
k0: Special = _record("k0", bessel.ZERO.k, lambda r, x: negative(k1(x)))
k1: Special = _record("k1", bessel.ONE.k, lambda r, x: negative(add(k0(x), divide(r, x))))
k0e: Special = _record("k0e", bessel.ZERO.ke, lambda r, x: subtract(r, k1e(x)))
k1e: Special = _record("k1e", bessel.ONE.ke, lambda r, x: subtract(r, add(k0e(x), divide(r, x))))


def _any_order(
    label: str, weights: Sequence[float], rest: Callable[..., Value] = lambda slope, r, x: slope
) -> Special:
    """The slope weighs the functions of the orders below and above."""

    def slope(r: Value, v: Value, x: Value) -> Value:
        own = SPECIAL_OPS[label]
        below, above = (
            multiply(own(add(v, n), x), w) for n, w in zip((-1, 1), weights, strict=True)
        )
        return rest(add(below, above), r, x)

    return _record(label, None, _unknown(f"{label} by its order"), slope)


jv, yv = _any_order("jv", (0.5, -0.5)), _any_order("yv", (0.5, -0.5))
iv, kv = _any_order("iv", (0.5, 0.5)), _any_order("kv", (-0.5, -0.5))
ive = _any_order("ive", (0.5, 0.5), _unscaled)
kve = _any_order("kve", (-0.5, -0.5), lambda slope, r, x: add(slope, r))
