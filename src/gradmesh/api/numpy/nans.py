"""Reductions that ignore NaN."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.numpy import reductions
from gradmesh.api.numpy.arguments import arrayed, insisted
from gradmesh.api.numpy.direct import direct, direct_when_small
from gradmesh.api.numpy.outputs import stored
from gradmesh.api.standard import elementwise
from gradmesh.api.standard.compile_when_large import fused
from gradmesh.api.standard.result_order import follows_order
from gradmesh.api.standard.statistics import Axis
from gradmesh.ir import is_inexact

__all__ = [
    "nanargmax", "nanargmin", "nancumprod", "nancumsum", "nanmax", "nanmean", "nanmin", "nanprod",
    "nanstd", "nansum", "nanvar",
]  # fmt: skip


def _numbers(x: Array, where: ArrayLike = True) -> ArrayLike:
    """`where`, less the NaNs."""
    if not is_inexact(x.dtype):
        return where
    return x == x if where is True else (x == x) & where


@fused
def _replaced(x: Array, ignored: float) -> Array:
    return elementwise.where(x == x, x, ignored) if is_inexact(x.dtype) else x


@fused
def _of_numbers(
    x: Array, reduce: Callable[..., Array], *args: Any, where: ArrayLike, **options: Any
) -> Array:
    return reduce(x, *args, where=_numbers(x, where), **options)


@follows_order
@direct
def nansum(
    a: ArrayLike,
    axis: Axis = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: ArrayLike = None,
    where: ArrayLike = True,
) -> Array:
    """The sum, with NaN as 0."""
    options = {"keepdims": keepdims, "initial": initial, "where": where}
    return stored(_of_numbers(arrayed(a), reductions.sum, axis, dtype, **options), out, "unsafe")


@follows_order
@direct
def nanprod(
    a: ArrayLike,
    axis: Axis = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: ArrayLike = None,
    where: ArrayLike = True,
) -> Array:
    """The product, with NaN as 1."""
    options = {"keepdims": keepdims, "initial": initial, "where": where}
    return stored(_of_numbers(arrayed(a), reductions.prod, axis, dtype, **options), out, "unsafe")


@follows_order
@direct_when_small
def nancumsum(a: ArrayLike, axis: int | None = None, dtype: Any = None, out: Any = None) -> Array:
    """Running sums, with NaN as 0."""
    return reductions.cumsum(_replaced(arrayed(a), 0), axis, dtype, out)


@follows_order
@direct_when_small
def nancumprod(a: ArrayLike, axis: int | None = None, dtype: Any = None, out: Any = None) -> Array:
    """Running products, with NaN as 1."""
    return reductions.cumprod(_replaced(arrayed(a), 1), axis, dtype, out)


@follows_order
@direct
def nanmean(
    a: ArrayLike,
    axis: Axis = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
) -> Array:
    """The mean of the elements that are not NaN."""
    mean = _of_numbers(arrayed(a), reductions.mean, axis, dtype, keepdims=keepdims, where=where)
    return stored(mean, out, "unsafe")


def _spread(
    x: Array,
    axis: Axis,
    dtype: Any,
    lost: float,
    keepdims: bool,
    mean: ArrayLike,
    is_root: bool,
    where: ArrayLike,
) -> Array:
    spread = reductions.spread(x, axis, dtype, lost, keepdims, where, mean, is_root)
    if where is True:
        return spread
    counts = reductions.count_nonzero(np.broadcast_to(where, x.shape), axis, keepdims=keepdims)
    return elementwise.where(counts > lost, spread, math.nan)


@follows_order
@direct
def nanvar(
    a: ArrayLike,
    axis: Axis = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
    mean: ArrayLike = None,
    correction: float | None = None,
) -> Array:
    """The variance of the elements that are not NaN."""
    options = axis, dtype, reductions.degrees_lost(ddof, correction), keepdims, mean, False
    return stored(_of_numbers(arrayed(a), _spread, *options, where=where), out, "unsafe")


@follows_order
@direct
def nanstd(
    a: ArrayLike,
    axis: Axis = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
    mean: ArrayLike = None,
    correction: float | None = None,
) -> Array:
    """The square root of `nanvar`."""
    options = axis, dtype, reductions.degrees_lost(ddof, correction), keepdims, mean, True
    return stored(_of_numbers(arrayed(a), _spread, *options, where=where), out, "unsafe")


@fused
def _extreme(
    x: Array, worst: float, axis: Axis, keepdims: bool, initial: ArrayLike, where: ArrayLike
) -> Array:
    reduce = reductions.max if worst < 0 else reductions.min
    start = initial if initial is None else _replaced(arrayed(initial), worst)
    best = reduce(_replaced(x, worst), axis, None, keepdims, start, where)
    if not is_inexact(x.dtype):
        return best
    is_found = reductions.any(_numbers(x, where), axis, keepdims=keepdims)
    is_found = is_found if initial is None else is_found | (initial == initial)
    return elementwise.where(is_found, best, math.nan)


@follows_order
@direct
def nanmax(
    a: ArrayLike,
    axis: Axis = None,
    out: Any = None,
    keepdims: bool = False,
    initial: ArrayLike = None,
    where: ArrayLike = True,
) -> Array:
    """The largest element that is not NaN, or NaN if all are."""
    return stored(_extreme(arrayed(a), -math.inf, axis, keepdims, initial, where), out, "unsafe")


@follows_order
@direct
def nanmin(
    a: ArrayLike,
    axis: Axis = None,
    out: Any = None,
    keepdims: bool = False,
    initial: ArrayLike = None,
    where: ArrayLike = True,
) -> Array:
    """The smallest element that is not NaN, or NaN if all are."""
    return stored(_extreme(arrayed(a), math.inf, axis, keepdims, initial, where), out, "unsafe")


@fused
def _position(x: Array, worst: float, axis: int | None, keepdims: bool) -> Array:
    search = reductions.argmax if worst < 0 else reductions.argmin
    position = search(_replaced(x, worst), axis, keepdims=keepdims)
    return insisted(reductions.any(x == x, axis), position, "All-NaN slice encountered")


@direct
def nanargmax(
    a: ArrayLike, axis: int | None = None, out: Any = None, *, keepdims: bool = False
) -> Array:
    """The position of the first largest element that is not NaN."""
    return stored(_position(arrayed(a), -math.inf, axis, keepdims), out)


@direct
def nanargmin(
    a: ArrayLike, axis: int | None = None, out: Any = None, *, keepdims: bool = False
) -> Array:
    """The position of the first smallest element that is not NaN."""
    return stored(_position(arrayed(a), math.inf, axis, keepdims), out)
