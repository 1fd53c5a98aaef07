"""The complementary error function, the normal distribution, and their inverses.

The variables are those of Shepherd and Laframboise (1981), and for the inverse, of Giles (2012).
"""

import math

import numpy as np
lazy import scipy.special

from gradmesh.ir import NDArray
from gradmesh.primitives.special.arithmetic import Fit, Math, Real

_ROOT_HALF = math.sqrt(0.5)


def _scaled_tail(t: NDArray) -> NDArray:
    x = 4 * (1 + t) / (1 - t)
    return np.asarray(scipy.special.erfcx(x) * (x + 0.5))


def _inverse_ratio(w: NDArray) -> NDArray:
    """`erfinv(x) / x`, where `w = -log(1 - x**2)`."""
    x = np.sqrt(-np.expm1(-w))
    far = -scipy.special.ndtri_exp(-w - np.log(2 + 2 * x)) * _ROOT_HALF
    return np.asarray(np.where(x < 0.7, scipy.special.erfinv(x), far) / x)


_SCALED_TAIL = Fit(_scaled_tail, -1, 1)
# Nearly all arguments are in the first piece, and the smallest float is in the last.
_CENTRE, _TAIL = 5.0, 36.0
_INVERSE = Fit(_inverse_ratio, 0, _CENTRE)
_INVERSE_TAILS = [
    Fit(lambda u: _inverse_ratio(np.exp(u)) / np.sqrt(np.exp(u)), math.log(low), math.log(high))
    for low, high in ((_CENTRE, _TAIL), (_TAIL, 746))
]


def _positive_erfcx(m: Math, x: Real) -> Real:
    return _SCALED_TAIL(m, 1 - 8 / (x + 4)) / (x + 0.5)


def _exp_of_square(m: Math, x: Real, factor: float) -> Real:
    size = m.where(abs(x) > 40, 40, x)
    return m.exp(size * size * factor) * (m.square_error(size) * factor + 1)


def erfc(m: Math, x: Real) -> Real:
    tail = _positive_erfcx(m, abs(x)) * _exp_of_square(m, x, -1)
    return m.where(x < 0, 2 - tail, m.where(m.equal(x, 0), 1, tail))


def erfcx(m: Math, x: Real) -> Real:
    positive = _positive_erfcx(m, abs(x))
    return m.choose(x < 0, lambda: _exp_of_square(m, x, 1) * 2 - positive, lambda: positive)


def _normal_tail(m: Math, x: Real) -> Real:
    """Times `exp(x**2 / 2)`."""
    return m.where(m.equal(x, 0), 0.5, _positive_erfcx(m, abs(x) * _ROOT_HALF) * 0.5)


def ndtr(m: Math, x: Real) -> Real:
    tail = _normal_tail(m, x) * _exp_of_square(m, x, -0.5)
    return m.where(x > 0, 1 - tail, tail)


def log_ndtr(m: Math, x: Real) -> Real:
    scaled = _normal_tail(m, x)
    return m.choose(
        x > 0,
        lambda: m.log1p(-scaled * _exp_of_square(m, x, -0.5)),
        lambda: m.log(scaled) - x * 0.5 * x,
    )


def _inverse(m: Math, x: Real, product: Real) -> Real:
    """`erfinv(x)`, given `1 - x**2`."""
    w = -m.log(product)

    def tail() -> Real:
        u, (near, far) = m.log(w), _INVERSE_TAILS
        ratio = m.choose(w < _TAIL, lambda: near(m, u), lambda: far(m, u))
        return m.where(w < math.inf, ratio * m.sqrt(w), w)

    return m.choose(w < _CENTRE, lambda: _INVERSE(m, w), tail) * x


def erfinv(m: Math, x: Real) -> Real:
    return _inverse(m, x, (1 - x) * (1 + x))


def erfcinv(m: Math, q: Real) -> Real:
    return _inverse(m, 1 - q, q * (2 - q))


def ndtri(m: Math, p: Real) -> Real:
    return _inverse(m, p * 2 - 1, p * 4 * (1 - p)) * math.sqrt(2)
