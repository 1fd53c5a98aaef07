"""What formulas are written in, so that one text serves registers, XLA's arrays and NumPy's."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
lazy import scipy.fft

from gradmesh.ir import DType, NDArray

# An array or a register of floats, with Python's operators other than `==` and `**`.
Real = Any
# From a loop's state and constants to whether that was the last step, and the next state.
Step = Callable[..., Sequence[Any]]
Function = Callable[..., Any]


class Math(Protocol):
    """The functions that a backend gives to a formula. Python numbers take the formula's dtype."""

    where: Function
    full_like: Function
    equal: Function
    copysign: Function
    floor: Function
    rint: Function
    sqrt: Function
    exp: Function
    log: Function
    log1p: Function
    power: Function
    sin: Function
    cos: Function
    tan: Function

    def fma(self, x: Real, y: Real, z: Real) -> Real:
        """`x * y + z`."""

    def square_error(self, x: Real) -> Real:
        """What rounding loses of `x * x`, or 0 if the backend cannot tell."""

    def from_bits(self, words: Any) -> Real:
        """uint64 as float64."""

    def constant(self, x: Real) -> float | None:
        """The value of all elements, if it is known while compiling."""

    def choose(self, condition: Any, chosen: Callable[[], Real], other: Callable[[], Real]) -> Real:
        """`where`, except that a side which no element takes may be skipped."""

    def repeat(
        self, step: Step, active: Any, state: Sequence[Any], constants: Sequence[Any]
    ) -> Sequence[Any]:
        """The state of each `active` element after its last step. All arrays have one shape."""


class ArrayMath:
    """`Math` on whole arrays of NumPy, or of a namespace like it."""

    def __init__(self, namespace: Any = np) -> None:
        self._namespace = namespace

    def __getattr__(self, name: str) -> Any:
        return getattr(self._namespace, name)

    def fma(self, x: Real, y: Real, z: Real) -> Real:
        return x * y + z

    def square_error(self, x: Real) -> Real:
        return 0

    def from_bits(self, words: Any) -> Real:
        return words.view(np.float64)

    def constant(self, x: Real) -> float | None:
        return None

    def choose(self, condition: Any, chosen: Callable[[], Real], other: Callable[[], Real]) -> Real:
        if self._namespace is np and (condition.all() or not condition.any()):
            return chosen() if condition.all() else other()
        return self.where(condition, chosen(), other())

    def repeat(
        self, step: Step, active: Any, state: Sequence[Any], constants: Sequence[Any]
    ) -> Sequence[Any]:
        results, places = [np.array(x) for x in state], np.flatnonzero(active)
        arrays = [x[places] for x in (*state, *constants)]
        while places.size:
            is_last, *arrays[: len(state)] = step(*arrays)
            for result, x in zip(results, arrays, strict=False):
                result[places] = x
            going = np.flatnonzero(~is_last)
            places, arrays = places[going], [x[going] for x in arrays]
        return results


def polynomial(m: Math, x: Real, coefficients: Sequence[float]) -> Real:
    """From the constant term up."""
    if len(coefficients) >= 12:
        # Two chains take half as long as one.
        odd, even = (_horner(m, x * x, coefficients[start::2]) for start in (1, 2))
        return m.fma(m.fma(even, x, odd), x, coefficients[0])
    return _horner(m, x, coefficients)


def _horner(m: Math, x: Real, coefficients: Sequence[float]) -> Real:
    total = m.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = m.fma(total, x, coefficient)
    return total


class Fit:
    """The polynomial that matches a function of size about 1 to the precision of its argument.

    The function is SciPy's own, in double precision. Its Chebyshev series is taken from so many
    points that their rounding errors average out. That happens on first use.
    """

    _POINTS = 1024

    def __init__(self, function: Callable[[NDArray], NDArray], low: float, high: float) -> None:
        self._function, self._middle, self._radius = function, (low + high) / 2, (high - low) / 2
        self._coefficients = functools.cache(self._work_out)

    def _work_out(self, dtype: DType) -> list[float]:
        steps = (np.arange(self._POINTS, dtype=np.longdouble) + 0.5) / self._POINTS
        nodes = self._middle + self._radius * np.cos(steps * np.arccos(np.longdouble(-1)))
        values = self._function(nodes.astype(np.float64)).astype(np.longdouble)
        series = scipy.fft.dct(values) / self._POINTS
        series[0] /= 2
        is_lost = np.abs(series) < np.finfo(dtype).eps / 8
        count = list(itertools.pairwise(is_lost)).index((True, True))
        return list(map(float, np.polynomial.chebyshev.cheb2poly(series[:count])))

    def __call__(self, m: Math, x: Real) -> Real:
        centred = m.fma(x, 1 / self._radius, -self._middle / self._radius)
        return polynomial(m, centred, self._coefficients(x.dtype))
