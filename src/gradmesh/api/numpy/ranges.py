"""Evenly spaced values, and window functions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import as_dtype
from gradmesh.api.numpy.arguments import inexact, lined_up, typed
from gradmesh.api.numpy.direct import direct
from gradmesh.api.operands import as_lengths
from gradmesh.api.standard import creation, elementary, elementwise, manipulation
from gradmesh.api.standard.compile_when_large import made_together
from gradmesh.api.standard.creation import Device
from gradmesh.ir import FLOAT64
from gradmesh.primitives.special import functions

__all__ = [
    "arange", "bartlett", "blackman", "geomspace", "hamming", "hanning", "kaiser", "linspace",
    "logspace",
]  # fmt: skip


def arange(
    start: float | None = None,
    stop: float | None = None,
    step: float | None = 1,
    dtype: Any = None,
    *,
    device: Device = None,
    like: Any = None,
) -> Array:
    """Evenly spaced values from `start` up to, but not including, `stop`."""
    if start is None and stop is None:
        raise TypeError("arange needs a stop")
    first, gap = 0 if start is None else start, 1 if step is None else step
    return creation.arange(first, stop, gap, dtype, device=device)


def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Device = None,
) -> Any:
    """`num` evenly spaced values from `start` to `stop`, which may be traced, or arrays."""
    (count,) = as_lengths("linspace", num)
    intervals, own = count - bool(endpoint), inexact(start, stop, 0.0)
    if np.ndim(start) or np.ndim(stop):
        values = manipulation.moveaxis(spaced(start, stop, count, intervals), 0, axis)
        result = own if dtype is None else as_dtype(dtype)
        values = typed(elementwise.floor(values) if result.kind in "iu" else values, result)
        values = creation.asarray(values, device=device)
    else:
        values = creation.linspace(
            start, stop, count, dtype=dtype, device=device, endpoint=endpoint
        )
    if not retstep:
        return values
    # The step between plain numbers is one too, and so stays known inside compiled code.
    return values, np.subtract(stop, start, dtype=own) / intervals if intervals > 0 else math.nan


def spaced(start: ArrayLike, stop: ArrayLike, count: int, intervals: int) -> Array:
    """Values along a new first axis, rounded at each step as NumPy's are."""
    dtype, intervals = inexact(start, stop, 0.0), max(1, intervals)
    first, last = manipulation.broadcast_arrays(typed(start, dtype), typed(stop, dtype))
    steps = lined_up(creation.arange(count), 0, first.ndim + 1)
    values = typed(steps, dtype) * ((last - first) / intervals) + first
    return elementwise.where(steps == intervals, last, values)


def logspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    base: ArrayLike = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Array:
    """The powers of `base` with evenly spaced exponents."""
    if np.ndim(base):
        start, stop, base = manipulation.broadcast_arrays(start, stop, base)
        base = manipulation.expand_dims(base, axis)
    powers = elementwise.pow(base, linspace(start, stop, num, endpoint, axis=axis))
    return powers if dtype is None else typed(powers, dtype)


@direct
def geomspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    dtype: Any = None,
    axis: int = 0,
) -> Array:
    """`num` values from `start` to `stop`, each the same multiple of the one before."""
    if any(not isinstance(end, Array) and not np.all(end) for end in (start, stop)):
        raise ValueError("a geometric sequence cannot include zero")
    wide = np.result_type(inexact(start, stop, 0.0), FLOAT64)
    wide = wide if dtype is None else np.result_type(wide, as_dtype(dtype))
    first, last = manipulation.broadcast_arrays(typed(start, wide), typed(stop, wide))
    turn = elementwise.sign(first)
    low, high = (elementary.log10(end / turn) for end in (first, last))
    values = turn * logspace(low, high, num, endpoint)
    steps = lined_up(creation.arange(len(values)), 0, values.ndim)
    values = elementwise.where(steps == len(values) - 1, last, values) if endpoint else values
    values = manipulation.moveaxis(elementwise.where(steps == 0, first, values), 0, axis)
    return typed(values, wide if dtype is None else dtype)


def _window(count: int, height: Callable[[Array], Array]) -> Array:
    """A function of the position from -1 to 1."""
    if isinstance(count, Array):
        # One point lies in the middle, where each window is 1.
        return height((2 * arange(count) - (count - 1)) / elementwise.maximum(count - 1, 1))
    if count <= 1:
        return creation.ones(max(0, int(count)))
    return made_together(count, lambda: height(arange(1 - count, count, 2) / (count - 1)))


def _cosines(count: int, *weights: float) -> Array:
    def height(x: Array) -> Any:
        terms = (w * elementary.cos(n * math.pi * x) for n, w in enumerate(weights[1:], 1))
        return sum(terms, weights[0])

    return _window(count, height)


def bartlett(M: int) -> Array:
    """The triangular window of `M` points."""
    return _window(M, lambda x: 1 - abs(x))


def blackman(M: int) -> Array:
    """Blackman's window of `M` points."""
    return _cosines(M, 0.42, 0.5, 0.08)


def hamming(M: int) -> Array:
    """Hamming's window of `M` points."""
    return _cosines(M, 0.54, 0.46)


def hanning(M: int) -> Array:
    """Hann's window of `M` points."""
    return _cosines(M, 0.5, 0.5)


def kaiser(M: int, beta: ArrayLike) -> Array:
    """Kaiser's window of `M` points."""

    def i0(x: ArrayLike) -> Array:
        return elementwise.apply(functions.i0, FLOAT64, x)

    return _window(M, lambda x: i0(elementary.sqrt(1 - x * x) * beta) / i0(beta))
