"""Distinct values, and operations on sets. Each is a sort, and then one selection by a mask."""

import math
from typing import Any, NamedTuple

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.numpy.arguments import arrayed, flat, fresh, typed
from gradmesh.api.numpy.direct import direct
from gradmesh.api.numpy.selection import flatnonzero
from gradmesh.api.numpy.sorting import argsort, lexsort, sort
from gradmesh.api.operands import as_axis, common_dtype
from gradmesh.api.standard import creation, indexing, manipulation, searching, statistics
from gradmesh.api.standard.compile_when_large import fused
from gradmesh.ir import BOOL, INDEX

__all__ = [
    "intersect1d", "isin", "setdiff1d", "setxor1d", "union1d", "unique", "unique_all",
    "unique_counts", "unique_inverse", "unique_values",
]  # fmt: skip


@direct
def isin(
    element: ArrayLike,
    test_elements: ArrayLike,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: str | None = None,
) -> Array:
    """Whether each element is among the test elements."""
    return searching.isin(element, test_elements, invert=invert)


@fused
def _starts(ordered: Array, equal_nan: bool = True) -> Array:
    """Whether each row differs from the one before."""
    earlier, later = ordered[:-1], ordered[1:]
    differs = earlier != later
    if equal_nan:
        differs &= (earlier == earlier) | (later == later)
    differs = statistics.any(differs, range(1, differs.ndim))
    return manipulation.concat([creation.ones(min(1, len(ordered)), BOOL), differs])


def _row_order(rows: Array) -> Array:
    if rows.ndim == 1:
        return argsort(rows)
    columns = rows.reshape(len(rows), math.prod(rows.shape[1:])).T
    return lexsort(columns[::-1]) if len(columns) else creation.arange(len(rows))


@direct
def unique(
    ar: ArrayLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """The distinct values, or slices along an axis, in order.

    If asked, also where each first occurs, which of them each element is, and their counts.
    """
    x = arrayed(ar)
    rows = flat(x) if axis is None else manipulation.moveaxis(x, as_axis(axis, x.ndim), 0)
    if return_index or return_inverse or rows.ndim > 1:
        order = _row_order(rows)
        ordered = indexing.take(rows, order, 0)
    else:
        ordered = sort(rows)
    starts = _starts(ordered, equal_nan and rows.ndim == 1)
    values = ordered[starts]
    found = [values if rows.ndim == 1 else fresh(manipulation.moveaxis(values, 0, axis or 0))]
    if return_index:
        found.append(order[starts])
    if return_inverse:
        inverse = creation.zeros_like(order)
        inverse[order] = statistics.cumulative_sum(starts, dtype=INDEX) - 1
        found.append(fresh(inverse.reshape(x.shape)) if axis is None else inverse)
    if return_counts:
        found.append(flatnonzero(manipulation.roll(starts, -1)) + 1 - flatnonzero(starts))
    return tuple(found) if len(found) > 1 else found[0]


class UniqueAll(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCounts(NamedTuple):
    values: Array
    counts: Array


class UniqueInverse(NamedTuple):
    values: Array
    inverse_indices: Array


def unique_all(x: ArrayLike) -> UniqueAll:
    """The distinct values in order, where each first occurs, which each element is, and counts."""
    return UniqueAll(*unique(x, True, True, True, equal_nan=False))


def unique_counts(x: ArrayLike) -> UniqueCounts:
    """The distinct values in order, and how often each occurs."""
    return UniqueCounts(*unique(x, return_counts=True, equal_nan=False))


def unique_inverse(x: ArrayLike) -> UniqueInverse:
    """The distinct values in order, and which of them each element is."""
    return UniqueInverse(*unique(x, return_inverse=True, equal_nan=False))


def unique_values(x: ArrayLike) -> Array:
    """The distinct values, in order. Each NaN is distinct."""
    values: Array = unique(x, equal_nan=False)
    return values


def union1d(ar1: ArrayLike, ar2: ArrayLike) -> Array:
    """The distinct values that are in either array, in order."""
    values: Array = unique(manipulation.concat([ar1, ar2], None))
    return values


def _alike(ar1: ArrayLike, ar2: ArrayLike) -> list[Array]:
    dtype = common_dtype(arrayed(ar1), arrayed(ar2))
    return [flat(typed(x, dtype)) for x in (ar1, ar2)]


@direct
def intersect1d(
    ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False, return_indices: bool = False
) -> Any:
    """The distinct values that are in both arrays, in order; if asked, where each first occurs."""
    x, y = _alike(ar1, ar2)
    ordered = sort(x)
    is_kept = _starts(ordered) & isin(ordered, y)
    if not return_indices:
        return ordered[is_kept]
    order = argsort(y)
    # The extra position is for values beyond all of `y`, which are not kept.
    in_y = manipulation.pad(order, (0, 1))[searching.searchsorted(y[order], ordered)]
    return ordered[is_kept], argsort(x)[is_kept], in_y[is_kept]


def _apart(x: Array, y: ArrayLike) -> tuple[Array, Array]:
    """`x` in order, and which of its elements are the first of a value that `y` lacks."""
    ordered = sort(x)
    return ordered, _starts(ordered) & isin(ordered, y, invert=True)


@direct
def setdiff1d(ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False) -> Array:
    """The distinct values of the first array that the second lacks."""
    x, y = flat(ar1), arrayed(ar2)
    values, is_kept = (x, isin(x, y, invert=True)) if assume_unique else _apart(x, y)
    return values[is_kept]


@direct
def setxor1d(ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False) -> Array:
    """The distinct values that are in just one of the arrays, in order."""
    x, y = _alike(ar1, ar2)
    values, is_kept = map(manipulation.concat, zip(_apart(x, y), _apart(y, x), strict=True))
    order = argsort(values)
    return values[order][is_kept[order]]
