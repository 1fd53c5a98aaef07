"""Reading and writing parts of arrays."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.lengths.bounded import as_shape, broadcast_shapes
from gradmesh.api.lengths.integers import has_symbols
from gradmesh.api.lengths.masks import read_where, write_where
from gradmesh.api.lengths.runs import Run, read_runs, write_runs
from gradmesh.api.lengths.symbolic import capacity, low
from gradmesh.api.operands import as_axis, as_lengths, cast, common_dtype, value_of
from gradmesh.api.ownership import write_lock
from gradmesh.api.scope import current_scope
from gradmesh.api.standard.compile_when_large import fused
from gradmesh.api.standard.host_keys import (
    has_ellipsis,
    is_plain,
    read_by_arrays,
    read_on_host,
    write_by_arrays,
    write_on_host,
)
from gradmesh.api.standard.index_keys import (
    Entries,
    Selection,
    entries_of,
    is_basic,
    is_mask,
    is_traced_mask,
    pick,
    position,
    positions,
    select,
    with_stepped_positions,
)
from gradmesh.api.standard.manipulation import flat
from gradmesh.api.standard.result_order import as_indexed, in_order, order_of
from gradmesh.api.views.foreign_code import swaps
from gradmesh.api.views.steps import Pick, merged
from gradmesh.api.views.view import View, can_write_in_place, require_writable, write_in_place
from gradmesh.ir import BOOL, Constant, DType, Shape, Value
from gradmesh.ir.types import kind
from gradmesh.ir.values import Spoiled
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.gather_scatter import Gather, Mode, Scatter, gather_along
from gradmesh.primitives.arrays.layout_constraints import LayoutLike
from gradmesh.primitives.arrays.movement import broadcast_to, reshape, transpose
from gradmesh.primitives.precision import working

__all__ = ["add_at", "dynamic_slice", "dynamic_update_slice", "take", "take_along_axis"]


def _order(selection: Selection) -> list[int]:
    """The order of axes in which those with index arrays are neighbours."""
    axes = range(len(selection.source))
    return sorted(axes, key=lambda axis: selection.in_front and axis not in selection.arrays)


def read(x: Array, key: Any) -> Array:
    """`x[key]`: a view for a basic key, but a scalar for one element."""
    if (type(key) is int or is_plain(key)) and (found := read_on_host(x, key)) is not None:
        return found
    given = key if isinstance(key, tuple) else (key,)
    if (found := read_by_arrays(x, given, _by_primitives)) is None:
        if is_basic(entries := entries_of(key, x._value.shape)):
            return _picked(x, pick(entries), given)
        found = _gathered(x, entries)
    return as_indexed(found, x, given)


def _by_primitives(x: Array, key: Any) -> Array:
    return _gathered(x, entries_of(key, x._value.shape))


def _picked(x: Array, step: Pick, key: tuple[Any, ...]) -> Array:
    if x.weak:
        return Array(step.read(value_of(x)), weak=True)
    is_array = bool(step.axes) or has_ellipsis(key)
    if is_array and not any(map(_is_boxed, key)):
        return x._viewed(step)._boxed()
    view = Array(x._as_view().followed_by(step))
    copy = Array(view._detached())
    return in_order(copy._boxed(), order_of(view)) if is_array else copy


def _is_boxed(entry: Any) -> bool:
    """An array with no axes selects a copy, where a scalar selects a view."""
    return not entry._is_scalar() if isinstance(entry, Array) else isinstance(entry, np.ndarray)


def _gathered(x: Array, entries: Entries) -> Array:
    if (lone := _lone_mask(entries)) and is_traced_mask(*entries[lone[0]]):
        return Array(read_where(value_of(x), value_of(entries[lone[0]][0]), lone[1]))
    selection = select(entries)
    part = read_runs(reshape(value_of(x), selection.source), selection.runs)
    if selection.arrays:
        order = _order(selection)
        gather = Gather(order.index(min(selection.arrays)))
        part = gather(transpose(part, order), *selection.arrays.values())
    return Array(reshape(part, selection.shape), x.weak)


def _fitted(update: Value, shape: Shape) -> Value:
    extra = max(0, update.ndim - len(shape))
    if all(n == 1 or has_symbols(n) for n in update.shape[:extra]):
        update = reshape(update, update.shape[extra:])
    return broadcast_to(update, shape)


def _updated(x: Value, entries: Entries, update: Value, mode: Mode) -> Value:
    # Adding at a position on a split axis is local, whereas reading it first is not.
    selection = select(entries, scatters=mode == "add")
    source, runs = reshape(x, selection.source), selection.runs
    part = _fitted(update, selection.shape)
    if selection.arrays:
        order = _order(selection)
        scatter = Scatter(order.index(min(selection.arrays)), 0, mode)
        part = scatter(transpose(read_runs(source, runs), order), part, *selection.arrays.values())
        part = transpose(part, np.argsort(order).tolist())
    else:
        part = reshape(part, as_shape(run.size for run in runs))
        part = scalar.add(read_runs(source, runs), part) if mode == "add" else part
    return reshape(write_runs(source, runs, part), x.shape)


def _lone_mask(entries: Entries) -> tuple[int, int] | None:
    """The number of a mask, and its first axis, if the key takes all of the other axes."""
    masks = [number for number, (entry, own) in enumerate(entries) if is_mask(entry) and own]
    whole = [e is ... or (isinstance(e, slice) and _is_colon(e)) for e, _ in entries]
    if len(masks) != 1 or sum(whole) != len(entries) - 1:
        return None
    return masks[0], sum(len(own) for _, own in entries[: masks[0]])


def _is_colon(entry: slice) -> bool:
    return entry.start is None and entry.stop is None and entry.step is None


def _masked(x: Value, entries: Entries, update: Value) -> Value | None:
    """`x[mask] = v` as a `where`, which needs no positions."""
    if (lone := _lone_mask(entries)) is None:
        return None
    (entry, lengths), first = entries[lone[0]], lone[1]
    mask, after = value_of(entry), x.ndim - first - len(lengths)
    if mask.shape == lengths and set(update.shape[: max(0, update.ndim - after)]) <= {1}:
        update = _fitted(update, x.shape[x.ndim - after :])
        return scalar.where(reshape(mask, (*lengths, *[1] * after)), update, x)
    if not is_traced_mask(entry, lengths):
        return None
    return write_where(x, mask, first, _fitted(update, read_where(x, mask, first).shape))


def write(x: Array, key: Any, update: ArrayLike) -> None:
    """`x[key] = update`."""
    if x.weak:
        raise TypeError("a number cannot be written to; make it an array with gm.asarray")
    cell: Any = x._value.cell if type(x._value) is View else x
    may_swap = type(key) is int and type(update) is Array and type(update._value) is View
    if may_swap and swaps.is_under_way(sys._getframe(1)) and update._cell is cell and x.ndim > 1:
        swaps.write(x[key], update)
        return
    with write_lock(cell):
        if not ((type(key) is int or is_plain(key)) and write_on_host(x, cell, key, update)):
            _write(x, key, update)


def _write(x: Array, key: Any, update: ArrayLike) -> None:
    entries = with_stepped_positions(entries_of(key, x._value.shape))
    if is_basic(entries):
        _write_view(x._as_view().followed_by(pick(entries)), update, has_ellipsis(key))
        return
    require_writable(x._as_view())
    new = _assigned(update, x.dtype)
    if write_by_arrays(x, key, new):
        return
    old = value_of(x)
    changed = _masked(old, entries, new) or _updated(old, entries, new, "set")
    x._write(LayoutLike(optional=True)(changed, old))


def _write_view(view: View, update: ArrayLike, takes_sequence: bool) -> None:
    require_writable(view)
    given, cell = update._value if isinstance(update, Array) else None, view.cell
    if isinstance(given, View) and given.cell is cell and merged(given.steps) == view.steps:
        return
    del given
    # Before the update is read, since that may be part of the same memory.
    in_place = view.runs_on_host and can_write_in_place(cell)
    new = _assigned(update, view.dtype)
    if new.ndim and not view.ndim and not takes_sequence:
        raise ValueError(
            "setting an array element with a sequence: one element needs a scalar, "
            f"got shape {new.shape}"
        )
    new = _fitted(new, view.shape)
    if in_place and write_in_place(cell, view.steps, new):
        return
    lost = cell._value
    if type(lost) is Spoiled and current_scope() is None and view.type.size == lost.type.size:
        zeros = np.broadcast_to(np.zeros((), lost.dtype), lost.shape)
        cell._write(Constant(lost.type, lost.layout, zeros))
    view.write(new)


def _assigned(update: ArrayLike, dtype: DType) -> Value:
    if common_dtype(update).kind == "c" and dtype.kind not in "cb":
        raise TypeError(f"cannot write complex numbers to an array of {dtype}; take gm.real first")
    return cast(update, dtype)


def overwrite(x: Array, result: Array) -> Array:
    """Make `result` the value of `x`, which keeps its shape, dtype and layout."""
    shape, found = x._value.shape, result._value.shape
    if found != shape and not has_symbols((found, shape)):
        raise ValueError(f"cannot write a result of shape {found} to shape {shape}")
    if "buifc".index(kind(result.dtype)) > "buifc".index(kind(x.dtype)):
        raise TypeError(f"cannot write a result of {result.dtype} to an array of {x.dtype}")
    new = broadcast_to(cast(result, x.dtype), shape)
    x._write(new if type(x._value) is View else LayoutLike(optional=True)(new, value_of(x)))
    return x


def add_at(x: ArrayLike, indices: Any, values: ArrayLike, /) -> Array:
    """A copy of `x` with `values` added to `x[indices]`. Duplicate indices accumulate."""
    old = value_of(x)
    wide = working(old.dtype)
    total = _updated(
        convert(old, wide),
        entries_of(indices, old.shape),
        convert(_assigned(values, old.dtype), wide),
        "add",
    )
    return Array(LayoutLike(optional=True)(convert(total, old.dtype), old))


@fused
def take(x: ArrayLike, indices: ArrayLike, /, axis: int | None = None) -> Array:
    """The slices at `indices` along an axis; with none, the elements in row-major order."""
    value = flat(value_of(x)) if axis is None else value_of(x)
    axis = as_axis(axis or 0, value.ndim)
    if common_dtype(indices) == BOOL:
        raise IndexError("take needs integers, got a mask; use x[mask]")
    return Array(Gather(axis)(value, positions(indices, value.shape[axis])))


@fused
def take_along_axis(x: ArrayLike, indices: ArrayLike, /, axis: int | None = -1) -> Array:
    """For each position on the other axes, the elements at `indices` along `axis`."""
    value = flat(value_of(x)) if axis is None else value_of(x)
    axis = as_axis(axis or 0, value.ndim)
    index = positions(indices, value.shape[axis])
    if index.ndim != value.ndim:
        raise ValueError(
            f"take_along_axis needs indices with {value.ndim} axes, got shape {index.shape}"
        )
    shapes = [(*v.shape[:axis], 1, *v.shape[axis + 1 :]) for v in (value, index)]
    if shapes[0] != shapes[1]:
        others = broadcast_shapes(*shapes)
        value, index = (
            broadcast_to(v, (*others[:axis], v.shape[axis], *others[axis + 1 :]))
            for v in (value, index)
        )
    return Array(gather_along(value, index, axis))


def _box(what: str, x: Value, starts: Any, sizes: Shape) -> list[Run]:
    given = list(starts) if isinstance(starts, Sequence) or np.ndim(starts) else [starts]
    if not len(given) == len(sizes) == x.ndim or any(np.ndim(start) for start in given):
        raise ValueError(
            f"{what} needs one start and one size for each of {x.ndim} axes, "
            f"got {len(given)} and {sizes}"
        )
    if any(low(size) > capacity(length) for size, length in zip(sizes, x.shape, strict=True)):
        raise IndexError(f"{what} needs a box that fits in shape {x.shape}, got {sizes}")
    given = [start if isinstance(start, Array) else _fixed_start(start) for start in given]
    return list(map(Run, map(position, given, x.shape, sizes), sizes))


def _fixed_start(start: Any) -> int:
    if np.asarray(start).dtype.kind not in "iu":
        raise IndexError(f"indices must be integers, got {start!r}")
    return int(start)


def dynamic_slice(x: ArrayLike, starts: Any, sizes: int | Sequence[int]) -> Array:
    """A box of fixed `sizes` at `starts`, which may be traced. One that overhangs raises."""
    value = value_of(x)
    return Array(
        read_runs(value, _box("dynamic_slice", value, starts, as_lengths("dynamic_slice", sizes)))
    )


def dynamic_update_slice(x: ArrayLike, update: ArrayLike, starts: Any) -> Array:
    """A copy of `x` with `update` at `starts`, which may be traced. One that overhangs raises."""
    old = value_of(x)
    new = _assigned(update, old.dtype)
    result = write_runs(old, _box("dynamic_update_slice", old, starts, new.shape), new)
    return Array(LayoutLike(optional=True)(result, old))
