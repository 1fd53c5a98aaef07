"""Reading and writing at positions that tensors give."""

from collections.abc import Sequence
from typing import Any

import gradmesh as gm
from gradmesh import Array
from gradmesh.interop.aten.reductions import norm
from gradmesh.interop.aten.table import define, rule
from gradmesh.interop.stand_ins import outline


def _strict(index: Array, length: int) -> Array:
    """Only subscripts count from the end. Elsewhere a negative index must raise."""
    return gm.where(index < 0, length, index)


def _is_mask(index: Array | None) -> bool:
    return index is not None and index.dtype in (gm.bool, gm.uint8)


def _key(indices: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(slice(None) if x is None else x != 0 if _is_mask(x) else x for x in indices)


def _coordinates(x: Array, axis: int, index: Array) -> tuple[Array, ...]:
    """The key for `index` along one axis, and each element's own position along the others."""
    grid = list(gm.indices(index.shape, sparse=True))
    grid[axis] = _strict(index, x.shape[axis])
    return tuple(grid)


@rule("index.Tensor _unsafe_index.Tensor", "unpredictable")
def _index(x: Array, indices: Sequence[Any]) -> Array:
    return x[_key(indices)]


@rule("index_put _unsafe_index_put _index_put_impl")
def _index_put(x: Array, indices: Sequence[Any], values: Array, adds: bool, *_: Any) -> Array:
    *skipped, last = indices
    if (
        _is_mask(last)
        and all(n == 1 for n in outline(values.shape))
        and all(own is None for own in skipped)
    ):
        # This needs no count of the mask's elements, so it also compiles.
        mask = (last != 0)[(..., *[None] * (x.ndim - len(skipped) - last.ndim))]
        return gm.where(mask, x + values.reshape(()) if adds else values.reshape(()), x)
    if adds:
        return gm.add_at(x, _key(indices), values)
    result = x.copy()
    result[_key(indices)] = values
    return result


@rule("index_select")
def _index_select(x: Array, axis: int, index: Array) -> Array:
    return gm.take(x, _strict(index.reshape(-1), x.shape[axis]), axis) if x.ndim else x


@rule("gather")
def _gather(x: Array, axis: int, index: Array, _: bool) -> Array:
    x, own = gm.atleast_1d(x), gm.atleast_1d(index)
    if 0 in outline(index.shape):
        return gm.zeros(index.shape)
    key = tuple(slice(None if k == axis % x.ndim else n) for k, n in enumerate(own.shape))
    return gm.take_along_axis(x[key], _strict(own, x.shape[axis]), axis).reshape(index.shape)


@rule("scatter_reduce")
def _scatter(
    x: Array, axis: int, index: Array, source: Any, how: str | None = None, keeps: bool = True
) -> Any:
    if 0 in outline(index.shape):
        return x
    result, index = gm.atleast_1d(x).copy(), gm.atleast_1d(index)
    key = _coordinates(result, axis, index)
    if isinstance(source, Array):
        source = gm.atleast_1d(source)[tuple(map(slice, index.shape))]
    source = gm.asarray(source).astype(x.dtype)
    if how is None:
        result[key] = source
    elif how in ("amax", "amin"):
        result = _scatter_extreme(result, key, source, how == "amax", keeps)
    elif how in ("prod", "multiply"):
        if not keeps:
            result[key] = 1
        gm.multiply.at(result, key, source)
    else:
        if not keeps:
            result[key] = 0
        result = gm.add_at(result, key, source)
    if how == "mean":
        counts = gm.maximum(gm.add_at(gm.full_like(result, keeps), key, 1), 1)
        result = result // counts if x.dtype.kind in "iu" else result / counts
    return result.reshape(x.shape)


@rule("index_reduce")
def _index_reduce(x: Array, axis: int, index: Array, source: Array, *options: Any) -> Any:
    column = index[(..., *[None] * (x.ndim - 1 - axis % x.ndim))]
    return _scatter(x, axis, gm.broadcast_to(column, source.shape), source, *options)


def _scatter_extreme(x: Array, key: Any, source: Array, is_largest: bool, keeps: bool) -> Any:
    best, values = gm.stop_gradient((x, source))
    if not keeps:
        best[key] = values
    (gm.maximum if is_largest else gm.minimum).at(best, key, values)
    if x.dtype.kind in "biu":
        return best
    # Equal winners share the derivative.
    is_hit = gm.add_at(gm.zeros(x.shape, int), key, 1) > 0
    stays, wins = (x == best) & (keeps | ~is_hit), source == best[key]
    changes = [
        gm.where(is_best & gm.isfinite(own), own - gm.stop_gradient(own), 0)
        for is_best, own in ((stays, x), (wins, source))
    ]
    counts = gm.add_at(stays.astype(x.dtype), key, wins.astype(x.dtype))
    return best + gm.add_at(changes[0], key, changes[1]) / gm.maximum(counts, 1)


@rule("masked_scatter")
def _masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    x, mask = gm.broadcast_arrays(x, mask)
    if 0 in outline(source.shape):
        return x
    ranks = gm.maximum(gm.cumsum(mask) - 1, 0).reshape(mask.shape)
    return gm.where(mask, source.reshape(-1)[ranks], x)


@rule("embedding")
def _embedding(table: Array, ids: Array, padding: int, by_frequency: bool, _: bool) -> Array:
    rows = gm.take(table, _strict(ids, len(table)), 0)
    if by_frequency:
        counts = gm.add_at(gm.zeros(len(table), rows.dtype), ids, 1)[ids]
        fixed = gm.stop_gradient(rows)
        rows = fixed + (rows - fixed) / counts[..., None]
    if padding < 0:
        return rows
    return gm.where((ids == padding)[..., None], gm.stop_gradient(rows), rows)


@rule("embedding_renorm")
def _renormalized(table: Array, ids: Array, most: float, order: float) -> Array:
    rows = table[ids]
    sizes = norm(rows, order, -1, True)
    result = table.copy()
    result[ids] = gm.where(sizes > most, rows * (most / (sizes + 1e-7)), rows).astype(table.dtype)
    return result


@rule("_embedding_bag _embedding_bag_forward_only", "unpredictable")
def _embedding_bag(
    table: Array,
    ids: Array,
    offsets: Array,
    by_frequency: bool,
    mode: int,
    _: bool,
    weights: Array | None,
    has_last_offset: bool,
    padding: int,
) -> Any:
    count = len(offsets) - has_last_offset
    bags = gm.searchsorted(offsets, gm.arange(len(ids)), side="right") - 1
    # What belongs to no bag goes into a spare one.
    places = gm.where(ids == padding, count, bags)
    rows = _embedding(table, ids, -1, by_frequency, False)
    rows = rows if weights is None else rows * weights[:, None]
    index = gm.broadcast_to(places[:, None], rows.shape)
    empty = gm.zeros((count + 1, table.shape[1]), table.dtype)
    sizes = gm.add_at(gm.zeros(count + 1, int), places, 1)[:count]
    found = _scatter(empty, 0, index, rows, ("sum", "mean", "amax")[mode], False)[:count]
    return found, bags, sizes, gm.zeros_like(sizes)


def _repeated_positions(counts: Array, total: int | None) -> Array:
    total = int(gm.sum(counts)) if total is None else total
    return gm.searchsorted(gm.cumsum(counts), gm.arange(total), side="right")


def _searchsorted(rows: Array, x: Any, _: bool, right: bool, side: Any, order: Any) -> Any:
    rows = rows if order is None else gm.take_along_axis(rows, order, -1)
    side = side or ("right" if right else "left")
    if rows.ndim == 1:
        return gm.searchsorted(rows, x, side=side)
    rows, x = rows[..., None, :], x[..., None]
    return gm.sum(rows <= x if side == "right" else rows < x, -1)


@rule("histc")
def _histogram(x: Array, bins: int, low: float, high: float) -> Any:
    start, end = (low, high) if low != high else (x.min(), x.max())
    start, end = gm.where(start == end, start - 1, start), gm.where(start == end, end + 1, end)
    places = gm.minimum(((x - start) * bins / (end - start)).astype(int), bins - 1)
    places = gm.where((x >= start) & (x <= end), places, bins)
    return gm.add_at(gm.zeros(bins + 1, int), places, 1)[:bins]


def _unique(x: Array, axis: int | None) -> Any:
    values, inverse, counts = gm.unique(x, return_inverse=True, return_counts=True, axis=axis)
    return values, inverse.reshape(x.shape if axis is None else -1), counts


def _unique_consecutive(x: Array, _: bool, wants_counts: bool, axis: int | None) -> Any:
    items = x.reshape(-1) if axis is None else gm.moveaxis(x, axis, 0)
    differs = gm.any(items[1:] != items[:-1], tuple(range(1, items.ndim)))
    is_first = gm.concat([gm.ones(items[:1].shape[:1], bool), differs])
    values, runs = items[is_first], gm.cumsum(is_first) - 1
    counts = gm.add_at(gm.zeros(values.shape[:1], int), runs, 1)
    if axis is None:
        return values, runs.reshape(x.shape), counts
    return gm.moveaxis(values, 0, axis), runs, counts


define(
    {
        "scatter": _scatter,
        "scatter_add": lambda x, axis, index, source: _scatter(x, axis, index, source, "sum"),
        "searchsorted": _searchsorted,
        "bucketize": lambda x, edges, _, right: _searchsorted(edges, x, False, right, None, None),
        "isin": lambda x, others, _, inverts: gm.isin(x, others, invert=inverts),
    }
)
define(
    {
        "nonzero": gm.argwhere,
        "masked_select": lambda x, mask: gm.extract(*gm.broadcast_arrays(mask, x)),
        "repeat_interleave.Tensor": _repeated_positions,
        "bincount": lambda x, weights, least: gm.bincount(x, weights, least).astype(
            int if weights is None else weights.dtype
        ),
        "_unique2": lambda x, *_: _unique(x, None),
        "unique_dim": lambda x, axis, *_: _unique(x, axis),
        "unique_consecutive": _unique_consecutive,
    },
    "unpredictable",
)
