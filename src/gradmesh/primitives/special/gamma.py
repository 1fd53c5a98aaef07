"""The gamma function and its relatives. The expansions are in the DLMF, chapters 5, 8 and 25."""

import math
from fractions import Fraction

import numpy as np
lazy import scipy.special

from gradmesh.ir import NDArray
from gradmesh.primitives.special.arithmetic import Fit, Math, Real, polynomial

# The Bernoulli numbers of even index, from the second on.
_NUMBERS = "1/6 -1/30 1/42 -1/30 5/66 -691/2730 7/6 -3617/510 43867/798 -174611/330"
_BERNOULLI = [float(Fraction(text)) for text in _NUMBERS.split()]
_STIRLING = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
# From here on, those series are exact in double precision.
_LARGE = 8
# Up to here, factorials are exact in double precision, and so is a product that makes one.
_EXACT = 23
# The positive zero of digamma, less 1.
_ROOT = Fraction("0.461632144968362341262659542325721328")
LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


def _from_root(fraction: Real) -> Real:
    high = float(fraction.dtype.type(_ROOT))
    return fraction - high - float(_ROOT - Fraction(high))


def _log_gamma_ratio(f: NDArray) -> NDArray:
    """`lgamma(2 + f) / f` by its series, since SciPy's loses digits just below 2."""
    k = np.arange(2, 40)
    weights = [1 - np.euler_gamma, *-scipy.special.zetac(k) / k]
    return np.asarray(np.polynomial.polynomial.polyval(-f, weights))


_LOG_GAMMA = Fit(_log_gamma_ratio, -0.5, 0.5)
_DIGAMMA = Fit(lambda f: scipy.special.psi(f + 1) / _from_root(f + 1 - 1), 0, 1)


def _terms(x: Real, coefficients: list[float]) -> list[float]:
    return coefficients[: 3 if x.dtype == np.float32 else 9]


def stirling_rest(m: Math, x: Real) -> Real:
    """What `lgamma` has beyond Stirling's formula."""
    inverse = 1 / x
    return polynomial(m, inverse * inverse, _terms(x, _STIRLING)) * inverse


def _reduced(m: Math, x: Real, top: int) -> tuple[Real, Real]:
    """The logarithm of gamma near 2, and the factor that leads from there to `x`. Below 1.5, it
    is a divisor."""
    whole = m.floor(x + 0.5)
    f = x - whole
    product = m.where(whole < 1, x * (x + 1), m.where(whole < 2, x, 1))
    for k in range(2, top):
        product = product * m.where(whole > k, f + k, 1)
    return f * _LOG_GAMMA(m, f), product


def _sine(m: Math, x: Real) -> Real:
    """The size of `sin(pi * x)`."""
    return m.sin(abs(x - m.rint(x)) * math.pi)


def lgamma(m: Math, x: Real) -> Real:
    size = abs(x)

    def small() -> Real:
        near, product = _reduced(m, size, _LARGE)
        return m.fma(m.log(product), m.where(size < 1.5, -1, m.full_like(x, 1)), near)

    def large() -> Real:
        rest = stirling_rest(m, size) + (LOG_ROOT_TWO_PI - 0.5)
        return m.fma(size - 0.5, m.log(size) - 1, rest)

    def reflected() -> Real:
        found = -(m.log(_sine(m, x) / math.pi) + m.log(size)) - positive
        return m.where(size < math.inf, found, x)

    positive = m.choose(size < _LARGE, small, large)
    return m.choose(x < 0, reflected, lambda: positive)


def gamma(m: Math, x: Real) -> Real:
    size = abs(x)

    def small() -> Real:
        near, product = _reduced(m, size, _EXACT)
        return m.where(size < 1.5, m.exp(near) / product, m.exp(near) * product)

    def large() -> Real:
        own = m.where(size > 200, 200, size)
        # The whole power would overflow before the result does.
        root = m.power(own, own * 0.5 - 0.25)
        found = root * m.exp(-own) * m.exp(stirling_rest(m, own) + LOG_ROOT_TWO_PI) * root
        return m.where(root < math.inf, found, root)

    def reflected() -> Real:
        found = math.pi / (_sine(m, x) * size * m.where(size < 1e-10, 1, positive))
        found = m.where(size < 1e-10, positive, found)
        is_even = m.equal(m.floor(x), m.floor(x * 0.5) * 2)
        return m.where(m.equal(x, m.floor(x)), math.nan, m.where(is_even, found, -found))

    positive = m.choose(size < _EXACT + 0.5, small, large)
    return m.choose(x < 0, reflected, lambda: m.copysign(positive, x))


def digamma(m: Math, x: Real) -> Real:
    y = m.where(x < 0, 1 - x, x)

    def small() -> Real:
        whole = m.floor(y)
        f = y - whole
        # The sum of 1 / (f + k), as one fraction.
        above, below = m.where(whole < 1, -1, m.full_like(x, 0)), m.where(whole < 1, y, 1)
        for k in range(1, _LARGE - 1):
            above = m.where(whole > k, m.fma(above, f + k, below), above)
            below = m.where(whole > k, below * (f + k), below)
        return m.fma(_from_root(f), _DIGAMMA(m, f), above / below)

    def large() -> Real:
        inverse = 1 / y
        weights = _terms(x, [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)])
        series = polynomial(m, inverse * inverse, weights)
        return m.log(y) - m.fma(series, inverse, 0.5) * inverse

    def reflected() -> Real:
        rest = x - m.rint(x)
        return m.where(m.equal(rest, 0), math.nan, positive - math.pi / m.tan(rest * math.pi))

    positive = m.choose(y < _LARGE, small, large)
    return m.choose(x < 0, reflected, lambda: positive)


def _zeta(m: Math, s: Real, order: float | None, x: Real) -> Real:
    """Hurwitz's function, by the formula of Euler and Maclaurin. `s` is `order + 1`."""

    def term(y: Real) -> Real:
        if order is None or not 1 <= order <= 12:
            return m.power(y, -s)
        return math.prod([inverse := 1 / y] * int(order), start=inverse)

    count = 5 if x.dtype == np.float32 else 10
    end = x + count
    square, rising, series = 1 / (end * end), s / end, end / (s - 1) + 0.5
    for k, b in enumerate(_BERNOULLI[:count], 1):
        series = m.fma(rising, b / math.factorial(2 * k), series)
        rising = rising * ((s + (2 * k - 1)) * (s + 2 * k) * square)
    total = m.where(end < math.inf, series * term(end), 1 / end)
    if order == 1:
        # The square alone would underflow too soon.
        total = m.where(end < math.inf, series / end / end, total)
    return sum((term(x + k) for k in reversed(range(count))), total)


def polygamma(m: Math, n: Real, x: Real) -> Real:
    """For orders from 1 up."""
    order, s = m.constant(n), m.floor(n) + 1
    sign = m.where(m.equal(s, m.floor(s * 0.5) * 2), 1, m.full_like(x, -1))
    far = _zeta(m, s, order, m.where(x < 0, 1 - x, x))

    def reflected() -> Real:
        # The terms at negative places are all but a tail of those at their mirror images.
        f = x - m.floor(x)
        return _zeta(m, s, order, f) + sign * (_zeta(m, s, order, 1 - f) - far)

    is_small = order is not None and 0 <= order < _EXACT
    factorial = float(math.factorial(int(order or 0))) if is_small else gamma(m, s)
    return sign * factorial * m.choose(x < 0, reflected, lambda: far)


def betaln(m: Math, x: Real, y: Real) -> Real:
    a, b = m.where(x < y, x, y), m.where(x < y, y, x)

    def large() -> Real:
        """`lgamma(b) - lgamma(a + b)` with nothing left to cancel."""
        rest = stirling_rest(m, b) - stirling_rest(m, a + b)
        return a - (b - 0.5) * m.log1p(a / b) - a * m.log(a + b) + rest

    is_large = (b >= _LARGE) & (a + b >= _LARGE) & (b < math.inf)
    return lgamma(m, a) + m.choose(is_large, large, lambda: lgamma(m, b) - lgamma(m, a + b))


# Beyond this shape an expansion has nine digits, and the loops would take thousands of trips.
_HUGE_SHAPE = 1e5
_SETTLED = 1e-15
_MOST_TRIPS = 5000


def quantile_slope(m: Math, a: Real, x: Real) -> Real:
    """How fast the quantile `x` of a gamma distribution moves with the shape `a`.

    That is `-dP/da` over the density, where `P` is the distribution function. Its series and its
    continued fraction are differentiated term by term (Moore, algorithm AS 187, 1982).
    """
    zero, one = m.full_like(x, 0), m.full_like(x, 1)
    is_usual = (a > 0) & (a < _HUGE_SHAPE) & (x > 0) & (x < math.inf)
    is_low, lead = x < a + 1, m.log(x) - digamma(m, a + 1)

    def add_term(k: Real, term: Real, weight: Real, total: Real, a: Real, x: Real) -> list[Real]:
        inverse = 1 / (a + k)
        term, weight = term * x * inverse, weight - inverse
        return [~(term > _SETTLED / 16), k + 1, term, weight, m.fma(term, weight, total)]

    def deepen(k: Real, h: Real, growth: Real, *rest: Real) -> list[Real]:
        """Lentz's method. `growth` is that of `log(h)`, and `e` is the inverse of his `C`."""
        d, dd, e, de, a, x = rest
        top, b = k * (a - k), x - a + (k + k + 1)
        below, above = k * d + top * dd - 1, k * e + top * de - 1
        d, e = 1 / m.fma(top, d, b), 1 / m.fma(top, e, b)
        change = above * e - below * d
        goes_on = (abs(d / e - 1) + abs(change) > _SETTLED) & (k < _MOST_TRIPS)
        return [~goes_on, k + 1, h * d / e, growth + change, d, -below * d * d, e, -above * e * e]

    total = m.repeat(add_term, is_usual & is_low, [one, one, lead, lead], [a, x])[3]
    d = 1 / (x - a + 1)
    state = [one, d, d, d, d * d, zero, zero]
    _, h, growth, *_ = m.repeat(deepen, is_usual & ~is_low, state, [a, x])
    huge = m.where(m.equal(x / a, 1), 1, m.log(x / a) / (x / a - 1)) * (x / a) + 1 / (a * 6)
    usual = m.where(is_low, -x / a * total, x * h * (lead + 1 / a + growth))
    return m.where(m.equal(x, 0), 0, m.where(a < _HUGE_SHAPE, usual, huge))
