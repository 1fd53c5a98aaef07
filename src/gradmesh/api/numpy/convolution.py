"""Convolution and correlation of two vectors."""

import functools
import math
import operator

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.control.loops import scan
from gradmesh.api.numpy.arguments import arrayed, flat, insisted, is_empty, one_of, typed
from gradmesh.api.numpy.direct import direct
from gradmesh.api.numpy.shapes import atleast_1d
from gradmesh.api.operands import common_dtype
from gradmesh.api.standard import creation, elementwise, indexing, manipulation
from gradmesh.api.standard.compile_when_large import fused
from gradmesh.api.standard.elementwise import where
from gradmesh.primitives.precision import working

__all__ = ["convolve", "correlate"]

# So many shifted products are added in one kernel. A longer filter takes them in a loop.
_TAPS = 32


def _sums(span: Array, taps: Array, position: Array, length: int) -> Array:
    """`sum(span[n + k] * taps[k])` over `k`, where `span[n]` is at `position[n]` of the signal."""
    count = span.shape[0] - len(taps) + 1
    # Beyond the signal there are no terms: a zero there would turn an infinite tap into NaN.
    terms = (
        where((position >= -k) & (position < length - k), span[k : k + count] * tap, 0)
        for k, tap in enumerate(taps)
    )
    return typed(functools.reduce(operator.add, terms), span.dtype)


def _correlated(signal: Array, taps: Array, margin: tuple[int, int]) -> Array:
    padded, length = manipulation.pad(signal, margin), signal.shape[0]
    count = padded.shape[0] - len(taps) + 1
    position = creation.arange(count) - margin[0]
    looped = (len(taps) - 1) // _TAPS * _TAPS
    total = _sums(padded[looped:], taps[looped:], position + looped, length)
    if not looped:
        return total

    def add_group(state: tuple[Array, Array], group: Array) -> tuple[tuple[Array, Array], None]:
        total, start = state
        span = indexing.dynamic_slice(padded, start, count + _TAPS - 1)
        return (total + _sums(span, group, position + start, length), start + _TAPS), None

    found: Array = scan(add_group, (total, arrayed(0)), taps[:looped].reshape(-1, _TAPS))[0][0]
    return found


def _rank_by_length(x: Array) -> float:
    """A vector whose length is found at run time counts as the longer."""
    return math.inf if isinstance(x.shape[0], Array) else x.shape[0]


@fused
def _convolved(x: Array, y: Array, mode: str, leans_right: bool) -> Array:
    one_of("mode=", mode, "full", "same", "valid")
    if x.ndim != 1 or y.ndim != 1 or is_empty(x) or is_empty(y):
        raise ValueError(f"a convolution needs vectors with elements, got {x.shape} and {y.shape}")
    dtype = common_dtype(x, y)
    taps, signal = sorted((typed(own, working(dtype)) for own in (y, x)), key=_rank_by_length)
    if isinstance(length := signal.shape[0], Array):
        message = (
            "a signal whose length is found at run time must be at least as long as its filter"
        )
        signal = insisted(length >= (1 if mode == "full" else len(taps)), signal, message)
    reach = len(taps) - 1
    after = {"full": reach, "same": (reach + leans_right) // 2, "valid": 0}[mode]
    before = reach - after if mode == "same" else after
    return typed(_correlated(signal, taps[::-1], (before, after)), dtype)


@direct
def convolve(a: ArrayLike, v: ArrayLike, mode: str = "full") -> Array:
    """The sums of `a[i] * v[n - i]`: at every `n`, the middle ones, or those of full overlap."""
    return _convolved(atleast_1d(a), atleast_1d(v), mode, False)


@direct
def correlate(a: ArrayLike, v: ArrayLike, mode: str = "valid") -> Array:
    """The sums of `a[n + i] * conj(v[i])`, at the `n` that `convolve` takes."""
    x, y = arrayed(a), manipulation.flip(elementwise.conj(v))
    return _convolved(x, y, mode, _rank_by_length(flat(x)) < _rank_by_length(flat(y)))
