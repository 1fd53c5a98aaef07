"""Convolution and correlation of two vectors."""

import functools
import operator

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.control.loops import scan
from gradmesh.api.numpy.arguments import arrayed, fresh, one_of, typed
from gradmesh.api.numpy.direct import direct
from gradmesh.api.numpy.shapes import atleast_1d
from gradmesh.api.operands import common_dtype
from gradmesh.api.standard import creation, elementwise, indexing, manipulation
from gradmesh.api.standard.compile_when_large import fused
from gradmesh.primitives.precision import working

__all__ = ["convolve", "correlate"]

# So many shifted products are added in one kernel. A longer filter takes them in a loop.
_TAPS = 32


def _full(signal: Array, taps: Array) -> Array:
    """The products are padded, and not the signal, since zero times an infinite tap is NaN."""
    last = len(taps) - 1
    terms = (manipulation.pad(signal * tap, (n, last - n)) for n, tap in enumerate(taps))
    return functools.reduce(operator.add, terms)


def _in_groups(signal: Array, taps: Array) -> Array:
    whole = len(taps) // _TAPS * _TAPS

    def add_group(state: tuple[Array, Array], group: Array) -> tuple[tuple[Array, Array], None]:
        total, start = state
        part = _full(signal, group)
        part += indexing.dynamic_slice(total, start, part.shape)
        return (indexing.dynamic_update_slice(total, part, start), start + _TAPS), None

    total = creation.zeros(len(signal) + len(taps) - 1, signal.dtype)
    if whole < len(taps):
        total[whole:] = _full(signal, taps[whole:])
    found: Array = scan(add_group, (total, arrayed(0)), taps[:whole].reshape(-1, _TAPS))[0][0]
    return found


@fused
def _convolved(x: Array, y: Array, mode: str, leans_right: bool) -> Array:
    one_of("mode=", mode, "full", "same", "valid")
    if x.ndim != 1 or y.ndim != 1 or not x.size or not y.size:
        raise ValueError(f"a convolution needs vectors with elements, got {x.shape} and {y.shape}")
    dtype = common_dtype(x, y)
    taps, signal = sorted((typed(own, working(dtype)) for own in (y, x)), key=len)
    full = _full(signal, taps) if len(taps) <= _TAPS else _in_groups(signal, taps)
    reach = len(taps) - 1
    start = {"full": 0, "same": (reach + leans_right) // 2, "valid": reach}[mode]
    count = {"full": len(full), "same": len(signal), "valid": len(signal) - reach}[mode]
    return fresh(typed(full[start : start + count], dtype))


@direct
def convolve(a: ArrayLike, v: ArrayLike, mode: str = "full") -> Array:
    """The sums of `a[i] * v[n - i]`: at every `n`, the middle ones, or those of full overlap."""
    return _convolved(atleast_1d(a), atleast_1d(v), mode, False)


@direct
def correlate(a: ArrayLike, v: ArrayLike, mode: str = "valid") -> Array:
    """The sums of `a[n + i] * conj(v[i])`, at the `n` that `convolve` takes."""
    x, y = arrayed(a), manipulation.flip(elementwise.conj(v))
    return _convolved(x, y, mode, x.size < y.size)
