"""Learning rates as functions of the number of steps already taken.

Each rises in a straight line from 0 to `peak` over `warmup` steps, and then decays.
"""

import math
from collections.abc import Callable

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.operands import cast
from gradmesh.api.standard.elementary import cos
from gradmesh.api.standard.elementwise import clip, maximum, pow, where
from gradmesh.ir import FLOAT64

type Schedule = Callable[[ArrayLike], Array]


def _warmed_up(peak: float, warmup: int, decay: Callable[[Array], Array]) -> Schedule:
    def rate(step: ArrayLike) -> Array:
        taken = Array(cast(step, FLOAT64))
        later = decay(maximum(taken - warmup, 0))
        return where(taken < warmup, peak * taken / max(1, warmup), later)

    return rate


def _falling(
    what: str, peak: float, steps: int, warmup: int, end: float, shape: Callable[[Array], Array]
) -> Schedule:
    if not 0 <= warmup <= steps:
        raise ValueError(f"{what} needs a warmup from 0 to its {steps} steps, got {warmup}")
    span = max(1, steps - warmup)
    return _warmed_up(peak, warmup, lambda n: end + (peak - end) * shape(clip(n / span, 0, 1)))


def linear(peak: float, steps: int, *, warmup: int = 0, end: float = 0.0) -> Schedule:
    """A straight line down to `end`, which it reaches after `steps` in all."""
    return _falling("linear", peak, steps, warmup, end, lambda done: 1 - done)


def cosine(peak: float, steps: int, *, warmup: int = 0, end: float = 0.0) -> Schedule:
    """Half a cosine wave down to `end`, which it reaches after `steps` in all."""
    return _falling("cosine", peak, steps, warmup, end, lambda done: (1 + cos(math.pi * done)) / 2)


def exponential(peak: float, factor: float, *, every: int = 1, warmup: int = 0) -> Schedule:
    """The rate is multiplied by `factor` after each run of `every` steps."""
    if every < 1 or warmup < 0:
        raise ValueError(f"exponential needs every >= 1 and warmup >= 0, got {every} and {warmup}")
    return _warmed_up(peak, warmup, lambda n: peak * pow(factor, n // every))
