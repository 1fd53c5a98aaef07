"""Medians and quantiles, by the methods of Hyndman and Fan (1996) and NumPy's four others."""

import math
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.numpy import reductions
from gradmesh.api.numpy.arguments import arrayed, inexact, insisted, is_empty, one_of, typed
from gradmesh.api.numpy.direct import direct
from gradmesh.api.numpy.outputs import stored
from gradmesh.api.numpy.sorting import partition
from gradmesh.api.operands import as_axes, common_dtype, holds_arrays, is_weak, shape_of
from gradmesh.api.standard import creation, indexing, manipulation, searching
from gradmesh.api.standard.elementwise import where
from gradmesh.api.standard.result_order import follows_order
from gradmesh.api.standard.statistics import Axis
from gradmesh.ir import INDEX, is_inexact
from gradmesh.primitives.arrays.reduction import kept_shape

__all__ = ["median", "nanmedian", "nanpercentile", "nanquantile", "percentile", "quantile"]

# The plotting positions (alpha, beta) of the continuous methods, other than the linear one.
_CONTINUOUS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (1 / 2, 1 / 2),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
# Each method's rank, counted from 0, among `n` sorted elements. A fraction interpolates.
_RANKS: dict[str, Any] = {
    "linear": lambda n, q: (n - 1) * q,
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
    "midpoint": lambda n, q: (np.floor((n - 1) * q) + np.ceil((n - 1) * q)) / 2,
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
    "averaged_inverted_cdf": lambda n, q: (np.ceil(n * q - 1) + np.floor(n * q)) / 2,
    "closest_observation": lambda n, q: np.rint(n * q) - 1,
} | {
    name: lambda n, q, a=alpha, b=beta: n * q + (a + q * (1 - a - b)) - 1
    for name, (alpha, beta) in _CONTINUOUS.items()
}
_DISCRETE = ("lower", "higher", "nearest", "inverted_cdf", "closest_observation")


def _rows(x: Array, axis: Axis) -> Array:
    """The array with the axes to reduce joined as its last."""
    axes = as_axes(axis, x.ndim)
    moved = manipulation.moveaxis(x, axes, range(-len(axes), 0))
    if len(axes) == 1:
        return moved
    return moved.reshape(*moved.shape[: x.ndim - len(axes)], math.prod(x.shape[a] for a in axes))


def _count(rows: Array, skips_nan: bool) -> Any:
    if skips_nan and is_inexact(rows.dtype):
        return reductions.count_nonzero(rows == rows, -1, keepdims=True)
    return rows.shape[-1]


def _neighbours(rows: Array, ranks: Any, skips_nan: bool) -> tuple[Array, Array]:
    """The elements just below and above each rank. Ranks that no array decides stay in NumPy."""
    last: Any = np.maximum(rows.shape[-1] - 1, 0)
    below, above = (rounded(ranks).astype(INDEX) for rounded in (np.floor, np.ceil))
    if isinstance(ranks, Array):
        ordered = searching.sort(rows)
        if isinstance(last, Array):
            # So that there is something to read if the length turns out to be zero.
            ordered = manipulation.pad(ordered, [(0, 0)] * (rows.ndim - 1) + [(0, 1)])
        below, above = (own[(None,) * (rows.ndim - own.ndim)] for own in (below, above))
        found = [indexing.take_along_axis(ordered, own) for own in (below, above)]
    else:
        ordered = partition(rows, np.unique([*below, *above, last]))
        found = [indexing.take(ordered, own, -1) for own in (below, above)]
    if is_inexact(rows.dtype) and not skips_nan:
        top = ordered[..., last, None]
        found = [where(top == top, own, top) for own in found]
    return found[0], found[1]


def _reduced_shape(x: Array, axis: Axis, keepdims: bool) -> tuple[int, ...]:
    axes = as_axes(axis, x.ndim)
    return kept_shape(x.shape, axes) if keepdims else _rows(x, axis).shape[:-1]


def _median(x: Array, axis: Axis, keepdims: bool, skips_nan: bool) -> Array:
    if is_empty(x):
        return reductions.mean(x, axis, keepdims=keepdims)
    rows = _rows(x, axis)
    count = np.atleast_1d(_count(rows, skips_nan))
    middle = np.maximum(count - 1, 0) / 2
    below, above = _neighbours(rows, middle, skips_nan)
    mean = reductions.mean(manipulation.concat([below, above], -1), -1, keepdims=True)
    median = where(middle % 1 == 0, typed(below, mean.dtype), mean)
    return where(count == 0, math.nan, median).reshape(_reduced_shape(x, axis, keepdims))


def _unweighted(rows: Array, q: Any, method: str, dtype: Any, skips_nan: bool) -> Array:
    count = _count(rows, skips_nan)
    ranks = np.maximum(np.minimum(_RANKS[method](count, q), count - 1), 0)
    below, above = _neighbours(rows, ranks, skips_nan)
    if method in _DISCRETE:
        return below
    share, below, above = (typed(own, dtype) for own in (ranks % 1, below, above))
    # From the nearer end, so that the result never passes either.
    gap = above - below
    return where(share < 0.5, below + gap * share, above - gap * (1 - share))


def _weighted(rows: Array, weights: Array, q: Any, skips_nan: bool) -> Array:
    weights = insisted(weights >= 0, typed(weights, float), "weights must not be negative")
    order = searching.argsort(rows)
    ordered, weights = (indexing.take_along_axis(own, order) for own in (rows, weights))
    totals = reductions.cumsum(where(ordered == ordered, weights, 0), -1)
    shares = (totals / totals[..., -1:])[..., None, :]
    passed = reductions.count_nonzero((shares < q[:, None]) | (shares == 0), -1)
    found = indexing.take_along_axis(ordered, passed)
    top = ordered[..., -1:]
    found = found if skips_nan else where(top == top, found, top)
    is_weighed = (totals[..., -1:] > 0) | (ordered[..., :1] != ordered[..., :1])
    return insisted(is_weighed, found, "weights must not all be zero")


def _quantile(
    a: ArrayLike,
    q: Any,
    whole: int,
    axis: Axis,
    method: str,
    keepdims: bool,
    weights: ArrayLike,
    skips_nan: bool,
) -> Array:
    one_of("method=", method, *_RANKS)
    x = arrayed(a)
    if x.dtype.kind == "c" or (x.dtype.kind == "b" and method not in _DISCRETE):
        raise TypeError(f"a quantile needs real numbers, got {x.dtype}")
    is_whole = whole == 1 and method == "linear" and common_dtype(q).kind in "biu"
    dtype = (
        x.dtype
        if is_whole
        else inexact(x)
        if is_weak(q)
        else common_dtype(x, np.empty((), inexact(q)))
    )
    shares = arrayed(q) if holds_arrays(q) else np.asarray(q)
    shape = (*shares.shape, *_reduced_shape(x, axis, keepdims))
    shares = shares.reshape(-1) / whole
    x = insisted((shares >= 0) & (shares <= 1), x, f"q must be in the range [0, {whole}]")
    rows = _rows(x, axis)
    if shape_of(rows)[-1] == 0:
        if not skips_nan:
            raise IndexError("a quantile needs at least one element")
        return creation.full(shape, math.nan, inexact(x))
    rows = insisted(rows.shape[-1] > 0, rows, "a quantile needs at least one element")
    if weights is None:
        found = _unweighted(rows, shares, method, dtype, skips_nan)
    else:
        one_of("method=, with weights,", method, "inverted_cdf")
        spread = manipulation.broadcast_to(reductions.aligned(weights, x, axis), x.shape)
        found = _weighted(rows, _rows(spread, axis), shares, skips_nan)
    return manipulation.moveaxis(found, -1, 0).reshape(shape)


@follows_order
@direct
def median(
    a: ArrayLike,
    axis: Axis = None,
    out: Any = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Array:
    """The middle element, or the mean of the middle two."""
    return stored(_median(arrayed(a), axis, keepdims, False), out)


@follows_order
@direct
def nanmedian(
    a: ArrayLike,
    axis: Axis = None,
    out: Any = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Array:
    """The median of the elements that are not NaN."""
    return stored(_median(arrayed(a), axis, keepdims, True), out)


def _quantiles(name: str, whole: int, skips_nan: bool, doc: str) -> Any:
    def function(
        a: ArrayLike,
        q: ArrayLike,
        axis: Axis = None,
        out: Any = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        *,
        weights: ArrayLike = None,
    ) -> Array:
        return stored(_quantile(a, q, whole, axis, method, keepdims, weights, skips_nan), out)

    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return direct(function)


quantile = _quantiles("quantile", 1, False, "The value below which a share `q` lies.")
percentile = _quantiles("percentile", 100, False, "The value below which `q` percent lie.")
nanquantile = _quantiles("nanquantile", 1, True, "`quantile`, ignoring NaN.")
nanpercentile = _quantiles("nanpercentile", 100, True, "`percentile`, ignoring NaN.")
