"""Bessel functions of order 0 and 1, in the forms of the DLMF, chapter 10.

Near zero each is an even function, and for the second kinds a logarithm's multiple of the first.
Far from zero each is its leading term, times a function of `1 / x`.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
lazy import scipy.special

from gradmesh.ir import NDArray
from gradmesh.primitives.special.arithmetic import Fit, Math, Real, polynomial

# Where the two forms meet, for J and Y, for I, and for K.
_WAVES, _GROWTH, _DECAY = 5.0, 8.0, 2.0


def _near(function: Callable[[NDArray], NDArray], edge: float) -> Fit:
    return Fit(lambda square: function(np.sqrt(square)), 0, edge**2)


def _far(function: Callable[[NDArray], NDArray], edge: float) -> Fit:
    return Fit(lambda inverse: function(1 / inverse) * np.sqrt(1 / inverse), 0, 1 / edge)


class Order:
    """The functions of one order. Those that end in `e` are scaled as SciPy's are."""

    def __init__(self, n: int) -> None:
        self._n = n

        def of(name: str, x: NDArray) -> NDArray:
            return np.asarray(getattr(scipy.special, name.format(n))(x))

        def wave(x: NDArray) -> NDArray:
            return np.asarray(scipy.special.hankel1e(n, x))

        def y_rest(x: NDArray) -> NDArray:
            return np.asarray((of("y{}", x) - 2 / np.pi * np.log(x) * of("j{}", x)) * x**n)

        def k_rest(x: NDArray) -> NDArray:
            return np.asarray((of("k{}", x) + (-1) ** n * np.log(x) * of("i{}", x)) * x**n)

        self._j = _near(lambda x: of("j{}", x) / x**n, _WAVES)
        self._y, self._k = _near(y_rest, _WAVES), _near(k_rest, _DECAY)
        self._wave = _far(lambda x: wave(x).real, _WAVES), _far(lambda x: wave(x).imag, _WAVES)
        self._far_i = _far(functools.partial(of, "i{}e"), _GROWTH)
        self._far_k = _far(functools.partial(of, "k{}e"), _DECAY)

    def _times_power(self, even: Real, x: Real) -> Real:
        return even * x if self._n else even

    def _oscillation(self, m: Math, x: Real, is_second: bool) -> Real:
        """The real or the imaginary part of Hankel's function."""
        p, q = (part(m, 1 / x) for part in self._wave)
        sine, cosine = m.sin(x), m.cos(x)
        return (p * sine + q * cosine if is_second else p * cosine - q * sine) / m.sqrt(x)

    def _near_j(self, m: Math, x: Real) -> Real:
        return self._times_power(m.where(abs(x) < 1e-9, 0.5**self._n, self._j(m, x * x)), x)

    def j(self, m: Math, x: Real) -> Real:
        def far() -> Real:
            found = self._oscillation(m, abs(x), False)
            return m.where(x < 0, -found, found) if self._n else found

        return m.choose(abs(x) < _WAVES, lambda: self._near_j(m, x), far)

    def _second_kind(self, m: Math, x: Real, rest: Real, multiple: Real) -> Real:
        logarithm = m.log(m.where(m.equal(x, 0), 1, x) if self._n else x)
        return m.fma(logarithm, multiple, rest / abs(x) if self._n else rest)

    def y(self, m: Math, x: Real) -> Real:
        return m.choose(
            x < _WAVES,
            lambda: self._second_kind(m, x, self._y(m, x * x), self._near_j(m, x) * (2 / math.pi)),
            lambda: self._oscillation(m, x, True),
        )

    def _near_i(self, m: Math, x: Real, edge: float) -> Real:
        """Taylor's series, whose terms are all positive."""
        n = self._n
        weights = [1 / (math.factorial(k) * math.factorial(k + n) << 2 * k + n) for k in range(30)]
        needed = [
            w for k, w in enumerate(weights) if w * edge ** (2 * k) > np.finfo(x.dtype).eps / 8
        ]
        return self._times_power(polynomial(m, x * x, needed), x)

    def _scaled_far_i(self, m: Math, x: Real) -> Real:
        found = self._far_i(m, 1 / abs(x)) / m.sqrt(abs(x))
        return m.copysign(found, x) if self._n else found

    def i(self, m: Math, x: Real) -> Real:
        def far() -> Real:
            half = m.exp(abs(x) * 0.5)
            return self._scaled_far_i(m, x) * half * half

        return m.choose(abs(x) < _GROWTH, lambda: self._near_i(m, x, _GROWTH), far)

    def ie(self, m: Math, x: Real) -> Real:
        return m.choose(
            abs(x) < _GROWTH,
            lambda: self._near_i(m, x, _GROWTH) * m.exp(-abs(x)),
            lambda: self._scaled_far_i(m, x),
        )

    def _near_k(self, m: Math, x: Real) -> Real:
        multiple = self._near_i(m, x, _DECAY)
        return self._second_kind(m, x, self._k(m, x * x), multiple if self._n else -multiple)

    def _scaled_far_k(self, m: Math, x: Real) -> Real:
        return self._far_k(m, 1 / x) / m.sqrt(x)

    def k(self, m: Math, x: Real) -> Real:
        return m.choose(
            x < _DECAY, lambda: self._near_k(m, x), lambda: self._scaled_far_k(m, x) * m.exp(-x)
        )

    def ke(self, m: Math, x: Real) -> Real:
        return m.choose(
            x < _DECAY, lambda: self._near_k(m, x) * m.exp(x), lambda: self._scaled_far_k(m, x)
        )


ZERO, ONE = Order(0), Order(1)
