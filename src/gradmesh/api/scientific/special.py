"""Special functions of real numbers, by SciPy's names. SciPy's own take gradmesh's arrays too."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradmesh.api import dispatch
from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import floating
from gradmesh.api.numpy.ufuncs import Ufunc, universal
from gradmesh.api.operands import cast, common_dtype, value_of
from gradmesh.api.scope import known
from gradmesh.api.standard import elementary, elementwise, statistics
from gradmesh.api.standard.compile_when_large import fused
from gradmesh.api.standard.elementwise import apply, where
from gradmesh.ir import FLOAT64
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import Elementwise
from gradmesh.primitives.control.calls import require
from gradmesh.primitives.special import functions

__all__ = [
    "beta", "betainc", "betaln", "digamma", "entr", "erf", "erfc", "erfcinv", "erfcx", "erfinv",
    "exp1", "expi", "expit", "gamma", "gammainc", "gammaincc", "gammaln", "i0", "i0e", "i1", "i1e",
    "iv", "ive", "j0", "j1", "jn", "jv", "k0", "k0e", "k1", "k1e", "kn", "kv", "kve", "lgamma",
    "log_expit", "log_ndtr", "logit", "logsumexp", "multigammaln", "ndtr", "ndtri", "polygamma",
    "psi", "softmax", "xlog1py", "xlogy", "y0", "y1", "yn", "yv",
]  # fmt: skip

# Up to this order, a recurrence is short to compile, and several times as fast as `yv`.
_LONGEST_RECURRENCE = 16


def _real(what: str, *operands: ArrayLike) -> np.dtype[Any]:
    dtype = floating(common_dtype(*operands))
    if dtype.kind == "c":
        raise dispatch.Unsupported(f"{what} needs real numbers, got {dtype}")
    return dtype


def _function(op: Elementwise, meaning: str, name: str = "") -> Ufunc:
    def function(*operands: ArrayLike) -> Array:
        return apply(op, _real(function.__name__, *operands), *operands)

    function.__name__, function.__doc__ = name or op.label, meaning
    return universal(function, len(op.partials))


def _composed(count: int) -> Callable[[Callable[..., Array]], Ufunc]:
    def decorate(compose: Callable[..., Array]) -> Ufunc:
        def function(*operands: ArrayLike) -> Array:
            dtype = _real(compose.__name__, *operands)
            return compose(*(Array(cast(x, dtype)) for x in operands))

        function.__name__, function.__doc__ = compose.__name__, compose.__doc__
        return universal(function, count)

    return decorate


gamma = _function(functions.gamma, "The gamma function.")
gammaln = lgamma = _function(functions.lgamma, "`log(abs(gamma(x)))`.", "lgamma")
psi = digamma = _function(functions.digamma, "The derivative of `lgamma`.", "digamma")
beta = _function(functions.beta, "`gamma(a) * gamma(b) / gamma(a + b)`.")
betaln = _function(functions.betaln, "`log(abs(beta(a, b)))`.")
gammainc = _function(functions.gammainc, "Of `(a, x)`, the gamma distribution function.")
gammaincc = _function(functions.gammaincc, "`1 - gammainc(a, x)`.")
exp1 = _function(functions.exp1, "The exponential integral E1.")
expi = _function(functions.expi, "The exponential integral Ei.")

erf = _function(scalar.erf, "The error function.")
erfc = _function(functions.erfc, "`1 - erf(x)`, accurate for large `x`.")
erfcx = _function(functions.erfcx, "`exp(x**2) * erfc(x)`.")
erfinv = _function(functions.erfinv, "The inverse of `erf`.")
erfcinv = _function(functions.erfcinv, "The inverse of `erfc`.")
ndtr = _function(functions.ndtr, "The standard normal distribution function.")
ndtri = _function(functions.ndtri, "The inverse of `ndtr`.")
log_ndtr = _function(functions.log_ndtr, "`log(ndtr(x))`, accurate in both tails.")
expit = _function(scalar.sigmoid, "`1 / (1 + exp(-x))`.", "expit")

j0 = _function(functions.j0, "The Bessel function of the first kind and order 0.")
j1 = _function(functions.j1, "The Bessel function of the first kind and order 1.")
jn = jv = _function(functions.jv, "Of `(order, x)`, the Bessel function of the first kind.")
y0 = _function(functions.y0, "The Bessel function of the second kind and order 0.")
y1 = _function(functions.y1, "The Bessel function of the second kind and order 1.")
yv = _function(functions.yv, "Of `(order, x)`, the Bessel function of the second kind.")
i0 = _function(functions.i0, "The modified Bessel function of the first kind and order 0.")
i1 = _function(functions.i1, "The modified Bessel function of the first kind and order 1.")
iv = _function(functions.iv, "Of `(order, x)`, the modified Bessel function of the first kind.")
k0 = _function(functions.k0, "The modified Bessel function of the second kind and order 0.")
k1 = _function(functions.k1, "The modified Bessel function of the second kind and order 1.")
kv = _function(functions.kv, "Of `(order, x)`, the modified Bessel function of the second kind.")
i0e = _function(functions.i0e, "`i0(x) * exp(-abs(x))`.")
i1e = _function(functions.i1e, "`i1(x) * exp(-abs(x))`.")
ive = _function(functions.ive, "`iv(order, x) * exp(-abs(x))`.")
k0e = _function(functions.k0e, "`k0(x) * exp(x)`.")
k1e = _function(functions.k1e, "`k1(x) * exp(x)`.")
kve = _function(functions.kve, "`kv(order, x) * exp(x)`.")


@_composed(2)
def yn(n: Array, x: Array) -> Array:
    """`yv` for a whole order."""
    order = None if n.ndim or (given := known(value_of(n))) is None else given.whole().item()
    if order is None or not 0 <= order <= _LONGEST_RECURRENCE:
        return apply(functions.yv, x.dtype, elementwise.trunc(n), x)
    return _by_recurrence(int(order), x)


@fused
def _by_recurrence(order: int, x: Array) -> Array:
    """`Y(k + 1) = 2 k Y(k) / x - Y(k - 1)` is stable upwards."""
    wide = Array(cast(x, FLOAT64))
    lower, upper = y0(wide), y1(wide)
    for k in range(1, order):
        lower, upper = upper, where(upper == -math.inf, upper, 2 * k * upper / wide - lower)
    return Array(cast(upper if order else lower, x.dtype))


@_composed(2)
def kn(n: Array, x: Array) -> Array:
    """`kv` for a whole order."""
    return apply(functions.kv, x.dtype, elementwise.trunc(n), x)


@_composed(1)
def logit(p: Array) -> Array:
    """`log(p / (1 - p))`, the inverse of `expit`."""
    return where(p < 0.25, elementary.log(p / (1 - p)), 2 * elementary.atanh(2 * p - 1))


@_composed(1)
def log_expit(x: Array) -> Array:
    """`log(expit(x))`, without overflow."""
    return -elementary.logaddexp(-x, 0)


@_composed(2)
def xlogy(x: Array, y: Array) -> Array:
    """`x * log(y)`, but 0 where `x` is."""
    return x * elementary.log(where((x == 0) & ((y <= 0) | (y == math.inf)), 1, y))


@_composed(2)
def xlog1py(x: Array, y: Array) -> Array:
    """`x * log1p(y)`, but 0 where `x` is."""
    return x * elementary.log1p(where((x == 0) & ((y <= -1) | (y == math.inf)), 0, y))


@_composed(1)
def entr(x: Array) -> Array:
    """`-x * log(x)`, which is 0 at 0 and minus infinity below."""
    return where(x < 0, -math.inf, 0 - xlogy(x, x))


def betainc(a: ArrayLike, b: ArrayLike, x: ArrayLike, /) -> Array:
    """The beta distribution function."""
    return apply(functions.betainc, _real("betainc", a, b, x), a, b, x)


def polygamma(n: ArrayLike, x: ArrayLike) -> Array:
    """The derivative of `digamma` of the whole order `n`."""
    dtype, is_known = _real("polygamma", x), isinstance(n, int | np.integer)
    if is_known and n >= 0:
        return (
            apply(functions.polygamma, dtype, int(n), x)
            if n
            else apply(functions.digamma, dtype, x)
        )
    order = Array(cast(n, dtype))
    is_valid = value_of((order >= 0) & (order == elementwise.floor(order)))
    order = Array(require(is_valid, value_of(order), "polygamma needs whole orders from 0 up"))
    higher = apply(functions.polygamma, dtype, elementwise.maximum(order, 1), x)
    return where(order == 0, digamma(x), higher)


def multigammaln(a: ArrayLike, d: int) -> Array:
    """The logarithm of the multivariate gamma function of dimension `d`."""
    terms = lgamma(elementwise.add(a, 0.0)[..., None] - np.arange(d, dtype=_real("lgamma", a)) / 2)
    return statistics.sum(terms, -1) + d * (d - 1) / 4 * math.log(math.pi)


def logsumexp(
    a: ArrayLike,
    axis: Any = None,
    b: ArrayLike = None,
    keepdims: bool = False,
    return_sign: bool = False,
) -> Array:
    """`log(sum(exp(a)))`, without overflow."""
    if b is not None or return_sign:
        raise dispatch.Unsupported("logsumexp takes neither b= nor return_sign=")
    return statistics.logsumexp(a, axis, keepdims=keepdims)


def softmax(x: ArrayLike, axis: Any = None) -> Array:
    """`exp(x) / sum(exp(x))`. Unlike `gm.softmax`, it sums over all axes by default."""
    return statistics.softmax(x, axis)


dispatch.register("scipy.special", {name: globals()[name] for name in __all__})
dispatch.register("numpy", {"i0": i0})
