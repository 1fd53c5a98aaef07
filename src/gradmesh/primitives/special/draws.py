"""Drawing by rejection. Each element has a stream of its own, seeded by its word of Threefry.

The streams are SplitMix64 (Steele, Lea and Flood, 2014), which costs a tenth of Threefry a word.
"""

import math
from typing import Any

import numpy as np

from gradmesh.primitives.special.arithmetic import Math, Real
from gradmesh.primitives.special.gamma import LOG_ROOT_TWO_PI, lgamma, stirling_rest

_INCREMENT, _FIRST, _SECOND = map(
    np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
_BITS_OF_ONE = np.float64(1).view(np.uint64)
# Hörmann's method needs at least this mean. Below it, a search takes about as many steps.
_LARGE_MEAN = 10
# Rounding could keep that search from ending, long after any count that has a chance.
_MOST_STEPS = 100


def _uniforms(m: Math, seed: Any, count: int) -> list[Any]:
    """The next seed, and values strictly between 0 and 1."""
    values = []
    for _ in range(count):
        seed = seed + _INCREMENT
        z = (seed ^ (seed >> 30)) * _FIRST
        z = (z ^ (z >> 27)) * _SECOND
        values.append(m.from_bits((z ^ (z >> 31)) >> 12 | _BITS_OF_ONE) - (1 - 2.0**-53))
    return [seed, *values]


def gamma(m: Math, seed: Any, a: Real) -> Real:
    """For shapes from 1 up, by the method of Marsaglia and Tsang (2000)."""

    def attempt(seed: Any, _: Real, d: Real, c: Real) -> list[Any]:
        seed, radius, turn, height = _uniforms(m, seed, 3)
        x = m.sqrt(m.log(radius) * -2) * m.cos(turn * math.pi)
        root = m.fma(c, x, 1)
        v = root * root * root
        fails = (root <= 0) | (m.log(height) >= x * x * 0.5 + d * (1 - v + m.log(v)))
        return [~fails, seed, d * v]

    d = a - 1 / 3
    return m.repeat(attempt, a >= 1, [seed, a], [d, 1 / m.sqrt(d * 9)])[1]


def poisson(m: Math, seed: Any, mean: Real) -> Real:
    """By inversion, or by Hörmann's transformed rejection (1993)."""

    def search(k: Real, rest: Real, chance: Real, mean: Real) -> list[Real]:
        goes_on, after = (rest > chance) & (k < _MOST_STEPS), k + 1
        return [~goes_on, m.where(goes_on, after, k), rest - chance, chance * (mean / after)]

    def attempt(seed: Any, _: Real, mean: Real, b: Real) -> list[Any]:
        seed, u, v = _uniforms(m, seed, 2)
        a, edge = b * 0.02483 - 0.059, 0.5 - abs(u - 0.5)
        k = m.floor((a * 2 / edge + b) * (u - 0.5) + mean + 0.43)
        height = m.log(v * (1.1328 / (b - 3.4) + 1.1239) / (a / (edge * edge) + b))
        return [~((k < 0) | (height > _log_chance(m, k, mean))), seed, k]

    zero, is_large = m.full_like(mean, 0), mean >= _LARGE_MEAN

    def small() -> Real:
        state = [zero, _uniforms(m, seed, 1)[1], m.exp(-mean)]
        return m.repeat(search, ~is_large, state, [mean])[0]

    def large() -> Real:
        return m.repeat(attempt, is_large, [seed, zero], [mean, m.sqrt(mean) * 2.53 + 0.931])[1]

    return m.choose(is_large, large, small)


def _log_chance(m: Math, k: Real, mean: Real) -> Real:
    def large() -> Real:
        """The plain form would cancel all its digits."""
        rest = m.log(k) * 0.5 + LOG_ROOT_TWO_PI + stirling_rest(m, k)
        return k - mean - k * m.log1p((k - mean) / mean) - rest

    return m.choose(k < 8, lambda: k * m.log(mean) - mean - lgamma(m, abs(k) + 1), large)
