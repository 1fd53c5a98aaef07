"""Counting values into bins."""

import math
import operator
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.numpy.arguments import (
    arrayed,
    constant,
    differ,
    flat,
    fresh,
    inexact,
    insisted,
    is_empty,
    is_known,
    lined_up,
    typed,
)
from gradmesh.api.numpy.direct import direct
from gradmesh.api.numpy.ranges import spaced
from gradmesh.api.numpy.reductions import minmax
from gradmesh.api.numpy.sorting import searchsorted
from gradmesh.api.operands import as_array, as_lengths, common_dtype, value_of
from gradmesh.api.scope import demanded
from gradmesh.api.sharding.relayout import on_host
from gradmesh.api.standard import creation, elementary, indexing, statistics
from gradmesh.api.standard.compile_when_large import fused
from gradmesh.api.standard.elementwise import clip, where
from gradmesh.errors import TraceError
from gradmesh.ir import FLOAT64, INDEX, is_inexact

__all__ = [
    "bincount", "digitize", "histogram", "histogram2d", "histogram_bin_edges", "histogramdd",
]  # fmt: skip


@fused
def _totals(bins: Array, weights: Array | None, count: int) -> Array:
    """Floats are added in double precision, since a bin may hold millions."""
    if weights is None:
        return indexing.add_at(creation.zeros(count, INDEX), bins, 1)
    dtype = common_dtype(weights, np.float64(0)) if is_inexact(weights.dtype) else INDEX
    return indexing.add_at(creation.zeros(count, dtype), bins, typed(weights, dtype))


def _largest(x: ArrayLike) -> Any:
    """Inside a trace, of integers that come from outside it."""
    return on_host("bincount", x).astype(INDEX).max(initial=-1)


@direct
def bincount(x: ArrayLike, /, weights: ArrayLike = None, minlength: int = 0) -> Array:
    """How often each integer from 0 occurs, or the sum of its weights.

    For traced integers, `minlength` is the length, and one beyond it raises `ValueError`.
    """
    bins, (count,) = arrayed(x), as_lengths("bincount", minlength)
    if bins.ndim != 1 or (weights is not None and differ(weights, bins)):
        raise ValueError(
            f"bincount needs a vector, and a weight for each element, got {bins.shape}"
        )
    if bins.dtype.kind not in "biu" and not is_empty(bins):
        raise TypeError(f"bincount needs integers, got {bins.dtype}")
    bins = typed(bins, INDEX)
    least, most = minmax(bins, initial=(0, -1))
    if is_known(x):
        count = max(count, int(most if is_known(most) else _largest(x)) + 1)
    elif not count:
        if (largest := demanded(value_of(most))) is None:
            raise TraceError("bincount of traced integers needs its length as minlength=")
        count = int(largest.whole()) + 1
    message = f"bincount needs integers from 0 below {count}; if traced, minlength= is its length"
    bins = insisted((least >= 0) & (most < count), bins, message)
    return _totals(bins, None if weights is None else typed(weights, FLOAT64), count)


@direct
def digitize(x: ArrayLike, bins: ArrayLike, right: bool = False) -> Array:
    """The bin of each element, given edges that rise or fall."""
    edges = arrayed(bins)
    if edges.ndim != 1 or common_dtype(x).kind == "c":
        raise TypeError(f"digitize needs real numbers and a vector of edges, got {edges.shape}")
    rises = ~statistics.any(edges[1:] < edges[:-1])
    is_ordered = rises | ~statistics.any(edges[1:] > edges[:-1])
    edges = insisted(is_ordered, edges, "bins must be monotonically increasing or decreasing")
    side: Any = "left" if right else "right"
    passed = searchsorted(where(rises, edges, edges[::-1]), arrayed(x), side)
    if is_known(rises):
        return passed if rises else len(edges) - passed
    return where(rises, passed, len(edges) - passed)


def _span(x: Array, range: Any) -> tuple[Array, Array]:
    if range is None:
        range = (0, 1) if is_empty(x) else minmax(x)
    low, high = map(as_array, range)
    is_usable = (low <= high) & elementary.isfinite(low) & elementary.isfinite(high)
    checked = insisted(is_usable, low, "a histogram needs a finite range, from low to high")
    checked.weak, margin = low.weak, where(low == high, 0.5, 0.0)
    margin.weak = True
    return checked - margin, high + margin


def _edges(x: Array, bins: Any, range: Any, dtype: Any = None) -> Array:
    if isinstance(bins, str):
        return arrayed(np.histogram_bin_edges(on_host(f"bins={bins!r}", x), bins, range))
    if np.ndim(bins):
        edges = fresh(bins)
        if edges.ndim != 1:
            raise ValueError(f"bins needs a number or a vector of edges, got shape {edges.shape}")
        return insisted(edges[:-1] <= edges[1:], edges, "bins must increase monotonically")
    if (count := operator.index(bins)) < 1:
        raise ValueError(f"a histogram needs at least one bin, got {count}")
    low, high = _span(x, range)
    edges = spaced(low, high, count + 1, count)
    edges = typed(edges, edges.dtype if dtype is None else inexact(low, high, np.empty(0, dtype)))
    return insisted(edges[:-1] < edges[1:], edges, f"the range is too narrow for {count} bins")


def _numbers(a: ArrayLike) -> Array:
    x = flat(a)
    return typed(x, np.uint8) if x.dtype.kind == "b" else x


@direct
def histogram_bin_edges(
    a: ArrayLike, bins: Any = 10, range: Any = None, weights: ArrayLike = None
) -> Array:
    """The edges of the bins that `histogram` uses."""
    x = _numbers(a)
    if isinstance(bins, str) and weights is not None:
        raise TypeError("the number of bins cannot be estimated for weighted data")
    return _edges(x, bins, range, x.dtype)


@fused
def _even_bins(x: Array, edges: Array) -> Array:
    """Arithmetic finds the bin but for rounding, which the edges beside it settle."""
    count, x = len(edges) - 1, typed(x, edges.dtype)
    is_inside = (x >= edges[0]) & (x <= edges[-1])
    share = (where(is_inside, x, edges[0]) - edges[0]) / (edges[-1] - edges[0])
    guess = clip(typed(typed(share, FLOAT64) * count, INDEX), 0, count - 1)
    is_below = x < indexing.take(edges, guess)
    is_above = (x >= indexing.take(edges, guess + 1)) & (guess < count - 1)
    return where(is_inside, guess - typed(is_below, INDEX) + is_above, count)


def _bins(x: Array, edges: Array, bins: Any) -> Array:
    """The bin of each value. Those outside get the one after the last."""
    x, edges, count = constant(x), constant(edges), len(edges) - 1
    if isinstance(bins, str) or not np.ndim(bins):
        return _even_bins(x, edges)
    passed = searchsorted(edges, x, "right")
    return where(x == edges[-1], count - 1, where(passed == 0, count, passed - 1))


def _flat_weights(weights: ArrayLike, x: ArrayLike) -> Array | None:
    if weights is not None and differ(weights, x):
        raise ValueError(
            f"a histogram needs weights of shape {np.shape(x)}, got {np.shape(weights)}"
        )
    return None if weights is None else flat(weights)


@direct
def histogram(
    a: ArrayLike,
    bins: Any = 10,
    range: Any = None,
    density: bool | None = None,
    weights: ArrayLike = None,
) -> tuple[Array, Array]:
    """How many values, or how much weight, each bin holds; and the bins' edges."""
    edges, shares = (
        histogram_bin_edges(a, bins, range, weights),
        _flat_weights(weights, a),
    )
    totals = _totals(_bins(_numbers(a), edges, bins), shares, len(edges))[:-1]
    totals = typed(totals, INDEX if shares is None else shares.dtype)
    if density:
        totals = totals / typed(statistics.diff(edges), FLOAT64) / statistics.sum(totals)
    return totals, edges


@direct
def histogramdd(
    sample: ArrayLike,
    bins: Any = 10,
    range: Any = None,
    density: bool | None = None,
    weights: ArrayLike = None,
) -> tuple[Array, list[Array]]:
    """A histogram of the rows of a matrix, or of a list of coordinates; and each axis's edges."""
    points = arrayed(sample)
    is_by_rows = points.ndim == 2 and not isinstance(sample, list | tuple)
    axes = list(points.T if is_by_rows else points if points.ndim > 1 else [points])
    bins = bins if isinstance(bins, list | tuple) or np.ndim(bins) else [bins] * len(axes)
    spans = [None] * len(axes) if range is None else range
    if not len(bins) == len(spans) == len(axes):
        raise ValueError(f"histogramdd needs bins and a range for each of {len(axes)} axes")
    edges = [_edges(*axis) for axis in zip(axes, bins, spans, strict=True)]
    shape, cells = list(map(len, edges)), arrayed(0)
    for x, own, given in zip(axes, edges, bins, strict=True):
        wide = inexact(x, own)
        cells = cells * len(own) + _bins(typed(x, wide), typed(own, wide), given)
    totals = _totals(cells, _flat_weights(weights, axes[0]), math.prod(shape))
    totals = typed(totals.reshape(shape)[(slice(-1),) * len(shape)], FLOAT64)
    if density:
        totals = totals / statistics.sum(totals)
        for axis, own in enumerate(edges):
            totals = totals / lined_up(statistics.diff(own), axis, totals.ndim)
    return totals, edges


@direct
def histogram2d(
    x: ArrayLike,
    y: ArrayLike,
    bins: Any = 10,
    range: Any = None,
    density: bool | None = None,
    weights: ArrayLike = None,
) -> tuple[Array, Array, Array]:
    """A histogram of points in the plane, and the edges along each axis."""
    is_edges = (isinstance(bins, list | tuple) or np.ndim(bins)) and len(bins) > 2
    totals, edges = histogramdd([x, y], [bins] * 2 if is_edges else bins, range, density, weights)
    return totals, edges[0], edges[1]
