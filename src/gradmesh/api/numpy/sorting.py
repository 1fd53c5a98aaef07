"""Sorting and searching. Every sort is stable."""

import operator
from typing import Any, Literal

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import Unsupported
from gradmesh.api.numpy.arguments import arrayed, differ, flat_unless, typed
from gradmesh.api.numpy.direct import direct, direct_when_small
from gradmesh.api.operands import as_axis, cast, value_of
from gradmesh.api.sharding.relayout import on_host
from gradmesh.api.standard import indexing, searching
from gradmesh.api.standard.compile_when_large import fused
from gradmesh.api.standard.result_order import follows_order
from gradmesh.api.standard.top_k import top_k
from gradmesh.ir import is_inexact
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.layout_constraints import LayoutLike
from gradmesh.primitives.arrays.movement import move_axis
from gradmesh.primitives.arrays.partition import Partition
from gradmesh.primitives.precision import working

__all__ = [
    "argpartition", "argsort", "lexsort", "partition", "searchsorted", "sort", "sort_complex",
    "top_k",
]  # fmt: skip

# A sort is a partition too. It is as fast on shorter axes, and for more ranks.
_LONG, _FEW_RANKS = 512, 16


def _keys(x: Array, order: Any, descending: bool | None) -> Array:
    """Elements whose ascending order is the one asked for, with NaN last. It is its own inverse."""
    if order is not None:
        raise Unsupported("order= names fields, which arrays do not have")
    return x if not descending else -x if is_inexact(x.dtype) else ~x


@follows_order
def sort(
    a: ArrayLike,
    axis: int | None = -1,
    kind: str | None = None,
    order: Any = None,
    *,
    stable: bool | None = True,
    descending: bool | None = False,
) -> Array:
    """The elements in order along an axis, with NaN last."""
    return _keys(searching.sort(_keys(arrayed(a), order, descending), axis), order, descending)


def argsort(
    a: ArrayLike,
    axis: int | None = -1,
    kind: str | None = None,
    order: Any = None,
    *,
    stable: bool | None = True,
    descending: bool | None = False,
) -> Array:
    """The positions that sort an axis. Equal elements always keep their order."""
    return searching.argsort(_keys(flat_unless(axis, a), order, descending), axis)


def _ranks(kth: ArrayLike, length: int) -> tuple[int, ...]:
    ranks = on_host("partition", kth).reshape(-1)
    if ranks.size and ranks.dtype.kind not in "iu":
        raise TypeError(f"a partition needs integers as ranks, got {ranks.dtype}")
    if length and ((ranks < -length) | (ranks >= length)).any():
        raise ValueError(f"kth({kth}) out of bounds ({length})")
    return tuple(np.unique(ranks % max(length, 1)).tolist())


def _partitioned(x: Array, kth: ArrayLike, axis: int | None, positions: bool) -> Array:
    axis = as_axis(axis or 0, x.ndim)
    ranks = _ranks(kth, operator.index(x.shape[axis]))
    if x.shape[axis] < _LONG or not 0 < len(ranks) <= _FEW_RANKS:
        return (searching.argsort if positions else searching.sort)(x, axis)
    rows = move_axis(cast(x, working(x.dtype)), axis, x.ndim - 1)
    found = move_axis(Partition(ranks, positions)(rows), x.ndim - 1, axis)
    return Array(LayoutLike()(found if positions else convert(found, x.dtype), value_of(x)))


def partition(
    a: ArrayLike,
    kth: ArrayLike,
    axis: int | None = -1,
    kind: str | None = None,
    order: Any = None,
    descending: bool | None = False,
) -> Array:
    """The elements, with those of rank `kth` in their sorted places and the rest on their sides."""
    keys = _keys(flat_unless(axis, a), order, descending)
    return _keys(_partitioned(keys, kth, axis, positions=False), order, descending)


def argpartition(
    a: ArrayLike,
    kth: ArrayLike,
    axis: int | None = -1,
    kind: str | None = None,
    order: Any = None,
    descending: bool | None = False,
) -> Array:
    """The positions that partition an axis."""
    return _partitioned(_keys(flat_unless(axis, a), order, descending), kth, axis, positions=True)


@follows_order
@direct_when_small
def sort_complex(a: ArrayLike) -> Array:
    """The elements in order of their real and then their imaginary parts, as complex numbers."""
    x = arrayed(a)
    return typed(sort(x), np.sort_complex(np.empty(0, x.dtype)).dtype)


@direct
def lexsort(keys: ArrayLike, axis: int = -1) -> Array:
    """The positions that sort by the last key, ties by the one before, and so on."""
    if not len(keys) or any(differ(key, keys[0]) for key in keys):
        raise ValueError("lexsort needs at least one key, and all of one shape")
    first, *others = keys
    order = argsort(first, axis)
    for key in others:
        refined = argsort(indexing.take_along_axis(key, order, axis), axis)
        order = indexing.take_along_axis(order, refined, axis)
    return order


@fused
def searchsorted(
    a: ArrayLike, v: ArrayLike, side: Literal["left", "right"] = "left", sorter: ArrayLike = None
) -> Array:
    """Where each element of `v` would go in the sorted vector `a`."""
    return searching.searchsorted(a, arrayed(v), side, sorter=sorter)
