"""Distinct values, and operations on sets. They sort, and then select by a mask."""

import math
from typing import Any, NamedTuple

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.numpy.arguments import arrayed, flat, fresh, typed
from gradmesh.api.numpy.direct import SMALL, direct
from gradmesh.api.numpy.selection import flatnonzero
from gradmesh.api.numpy.sorting import argsort, lexsort, sort
from gradmesh.api.operands import as_axis, common_dtype
from gradmesh.api.standard import creation, indexing, manipulation, searching, statistics
from gradmesh.api.standard.compile_when_large import fused
from gradmesh.api.standard.index_keys import replicated_beside
from gradmesh.api.views.view import is_in_memory
from gradmesh.ir import BOOL, INDEX, current_builder, is_inexact
from gradmesh.ir.types import HALVES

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
    x, members = (
        arrayed(own) if is_inexact(common_dtype(own)) else own for own in (element, test_elements)
    )
    return searching.isin(x, members, invert=invert)


@fused
def _starts(ordered: Array, equal_nan: bool = True) -> Array:
    """Whether each row differs from the one before."""
    earlier, later = ordered[:-1], ordered[1:]
    differs = earlier != later
    if equal_nan:
        differs &= (earlier == earlier) | (later == later)
    differs = statistics.any(differs, range(1, differs.ndim))
    return manipulation.concat([creation.ones(ordered[:1].shape[0], BOOL), differs])


def _ends(starts: Array) -> Array:
    return manipulation.concat([starts[1:], starts[:1]])


def _row_order(rows: Array) -> Array:
    if rows.ndim == 1:
        return argsort(rows)
    columns = rows.reshape(len(rows), math.prod(rows.shape[1:])).T
    return lexsort(columns[::-1]) if len(columns) else creation.arange(len(rows))


def _is_small_and_split(x: Array) -> bool:
    if current_builder() is not None or not x.ndim or x.size >= SMALL or x.dtype in HALVES:
        return False
    mesh = x.layout.mesh
    return bool(mesh.dims) and is_in_memory(mesh)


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
    if _is_small_and_split(x):
        wanted: Any = return_index, return_inverse, return_counts
        parts = np.unique(np.asarray(x), *wanted, axis=axis, equal_nan=equal_nan)  # type: ignore[arg-type]
        own = [replicated_beside(x, part) for part in (parts if any(wanted) else [parts])]
        return tuple(own) if any(wanted) else own[0]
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
        found.append(flatnonzero(_ends(starts)) + 1 - flatnonzero(starts))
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
    if not return_indices:
        values = unique(x)
        return values[isin(values, y)]
    (values, in_x), (others, in_y) = unique(x, True), unique(y, True)
    is_common = isin(values, others)
    return values[is_common], in_x[is_common], in_y[isin(others, values)]


@direct
def setdiff1d(ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False) -> Array:
    """The distinct values of the first array that the second lacks."""
    x, y = flat(ar1), arrayed(ar2)
    values: Array = x if assume_unique else unique(x)
    return values[isin(values, y, invert=True)]


@direct
def setxor1d(ar1: ArrayLike, ar2: ArrayLike, assume_unique: bool = False) -> Array:
    """The distinct values that are in just one of the arrays, in order."""
    both = sort(manipulation.concat([unique(x) for x in _alike(ar1, ar2)]))
    starts = _starts(both, equal_nan=False)
    return both[starts & _ends(starts)]
