"""Reading and writing parts of arrays."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.operands import as_axis, as_lengths, cast, common_dtype, value_of
from gradmesh.api.ownership import is_private
from gradmesh.api.scope import concrete, current_scope, untraced
from gradmesh.api.standard.compile_when_large import fused
from gradmesh.api.standard.index_keys import Run, Selection, entries_of, is_mask, positions, select
from gradmesh.api.standard.manipulation import flat
from gradmesh.ir import BOOL, INDEX, Constant, DType, Shape, Value, current_builder, literal
from gradmesh.ir.types import kind
from gradmesh.ir.values import Spoiled
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.boxes import DynamicSlice, DynamicUpdate, Overwrite
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.gather_scatter import Gather, Mode, Scatter, gather_along
from gradmesh.primitives.arrays.layout_constraints import LayoutLike
from gradmesh.primitives.arrays.movement import Flip, broadcast_to, iota, reshape, transpose
from gradmesh.primitives.arrays.window import Stride, crop, dilate
from gradmesh.primitives.precision import working

__all__ = ["add_at", "dynamic_slice", "dynamic_update_slice", "take", "take_along_axis"]


def _hull(run: Run) -> Run:
    """The consecutive positions from the lowest of a run to its highest."""
    if run.step == 1 or isinstance(run.start, Value):
        return run
    reach = (run.size - 1) * run.step
    return Run(run.start + min(0, reach), abs(reach) + 1)


def _read_runs(x: Value, runs: Sequence[Run]) -> Value:
    hulls = list(map(_hull, runs))
    if moving := {a: run.start for a, run in enumerate(runs) if isinstance(run.start, Value)}:
        x = DynamicSlice(tuple(moving), tuple(runs[axis].size for axis in moving))(
            x, *moving.values()
        )
    starts = [0 if isinstance(run.start, Value) else run.start for run in hulls]
    x = crop(x, tuple((start, start + run.size) for start, run in zip(starts, hulls, strict=True)))
    for axis, run in enumerate(runs):
        x = Stride(axis, abs(run.step))(x) if abs(run.step) > 1 else x
        x = Flip(axis)(x) if run.step < 0 else x
    return x


def _write_runs(x: Value, runs: Sequence[Run], update: Value) -> Value:
    hulls = list(map(_hull, runs))
    hits = []
    for axis, (run, hull) in enumerate(zip(runs, hulls, strict=True)):
        update = Flip(axis)(update) if run.step < 0 else update
        if abs(run.step) > 1:
            update = dilate(update, axis, abs(run.step), hull.size)
            offsets = iota(update.shape, axis)
            hits.append(scalar.equal(scalar.remainder(offsets, abs(run.step)), 0))
    if hits:
        # What lies between the positions is written back as it was.
        update = scalar.where(
            functools.reduce(scalar.bitwise_and, hits), update, _read_runs(x, hulls)
        )
    fixed = [(run.start, run.start + run.size) for run in hulls if isinstance(run.start, int)]
    if len(fixed) == len(hulls):
        return update if update.shape == x.shape else Overwrite(tuple(fixed))(x, update)
    pairs = enumerate(zip(hulls, x.shape, strict=True))
    partial = {
        a: run.start for a, (run, n) in pairs if run.size < n or isinstance(run.start, Value)
    }
    starts = [s if isinstance(s, Value) else literal(s, INDEX) for s in partial.values()]
    return DynamicUpdate(tuple(partial))(x, update, *starts)


def _order(selection: Selection) -> list[int]:
    """The order of axes in which those with index arrays are neighbours."""
    axes = range(len(selection.source))
    return sorted(axes, key=lambda axis: selection.in_front and axis not in selection.arrays)


def read(x: Array, key: Any) -> Array:
    selection = select(key, x.shape)
    part = _read_runs(reshape(value_of(x), selection.source), selection.runs)
    if selection.arrays:
        order = _order(selection)
        gather = Gather(order.index(min(selection.arrays)))
        part = gather(transpose(part, order), *selection.arrays.values())
    return Array(reshape(part, selection.shape), x.weak)


def _fitted(update: Value, shape: Shape) -> Value:
    extra = max(0, update.ndim - len(shape))
    if set(update.shape[:extra]) <= {1}:
        update = reshape(update, update.shape[extra:])
    return broadcast_to(update, shape)


def _updated(x: Value, key: Any, update: Value, mode: Mode) -> Value:
    # Adding at a position on a split axis is local, whereas reading it first is not.
    selection = select(key, x.shape, scatters=mode == "add")
    source, runs = reshape(x, selection.source), selection.runs
    part = _fitted(update, selection.shape)
    if selection.arrays:
        order = _order(selection)
        scatter = Scatter(order.index(min(selection.arrays)), 0, mode)
        part = scatter(transpose(_read_runs(source, runs), order), part, *selection.arrays.values())
        part = transpose(part, np.argsort(order).tolist())
    else:
        part = reshape(part, tuple(run.size for run in runs))
        part = scalar.add(_read_runs(source, runs), part) if mode == "add" else part
    return reshape(_write_runs(source, runs, part), x.shape)


def _masked(x: Value, key: Any, update: Value) -> Value | None:
    """`x[mask] = v` for one `v` at every position has a fixed shape, so it can be compiled."""
    entries = entries_of(key, x.shape)
    masks = [number for number, (entry, _) in enumerate(entries) if is_mask(entry)]
    whole = [e is ... or (isinstance(e, slice) and e == slice(None)) for e, _ in entries]
    if len(masks) != 1 or sum(whole) != len(entries) - 1:
        return None
    (mask, lengths), after = entries[masks[0]], sum(len(own) for _, own in entries[masks[0] + 1 :])
    if mask.shape != lengths or set(update.shape[: update.ndim - after]) - {1}:
        return None
    update = _fitted(update, x.shape[x.ndim - after :])
    return scalar.where(reshape(value_of(mask), (*lengths, *[1] * after)), update, x)


def _is_plain(key: Any) -> bool:
    entries = key if type(key) is tuple else (key,)
    return all(type(entry) in (int, slice) or entry is ... for entry in entries)


def _names_one_element(key: Any, ndim: int) -> bool:
    entries = key if type(key) is tuple else (key,)
    return len(entries) == ndim and all(
        type(entry) is int or (getattr(entry, "ndim", 1) == 0 and entry.dtype.kind in "iu")
        for entry in entries
    )


def _covers(key: Any, shape: Shape) -> bool:
    return _is_plain(key) and math.prod(select(key, shape).shape) == math.prod(shape)


def write(x: Array, key: Any, update: ArrayLike) -> None:
    if x.weak:
        raise TypeError("a number cannot be written to; make it an array with gm.asarray")
    new = _assigned(update, x.dtype)
    if new.ndim and _names_one_element(key, x.ndim):
        raise ValueError(
            "setting an array element with a sequence: one element needs a scalar, "
            f"got shape {new.shape}"
        )
    if type(x._value) is Spoiled and current_scope() is None and _covers(key, x.shape):
        zeros = np.broadcast_to(np.zeros((), x.dtype), x.shape)
        blank = Constant(x._value.type, x.layout, zeros)
        x._write(LayoutLike(optional=True)(_updated(blank, key, new, "set"), blank))
        return
    if current_builder() is None and current_scope() is None and _is_plain(key) and is_private(x):
        layout, source = x.layout, concrete(new)
        is_here = layout.mesh.is_local and layout.mesh.backend == "native"
        if is_here and (not source.layout.mesh.dims or source.layout.mesh == layout.mesh):
            # Nothing else can see this memory, so the write costs only what it changes.
            whole = concrete(x._value).whole()
            whole[key] = source.whole()
            x._value = Constant(x._value.type, layout, whole)
            return
    old = value_of(x)
    x._write(
        LayoutLike(optional=True)(_masked(old, key, new) or _updated(old, key, new, "set"), old)
    )


def _assigned(update: ArrayLike, dtype: DType) -> Value:
    if common_dtype(update).kind == "c" and dtype.kind not in "cb":
        raise TypeError(f"cannot write complex numbers to an array of {dtype}; take gm.real first")
    return cast(update, dtype)


def overwrite(x: Array, result: Array) -> Array:
    """Make `result` the value of `x`, which keeps its shape, dtype and layout."""
    if result.shape != x.shape:
        raise ValueError(f"cannot write a result of shape {result.shape} to shape {x.shape}")
    if "buifc".index(kind(result.dtype)) > "buifc".index(kind(x.dtype)):
        raise TypeError(f"cannot write a result of {result.dtype} to an array of {x.dtype}")
    x._write(LayoutLike(optional=True)(cast(result, x.dtype), value_of(x)))
    return x


def add_at(x: ArrayLike, indices: Any, values: ArrayLike, /) -> Array:
    """A copy of `x` with `values` added to `x[indices]`. Duplicate indices accumulate."""
    old = value_of(x)
    wide = working(old.dtype)
    total = _updated(
        convert(old, wide), indices, convert(_assigned(values, old.dtype), wide), "add"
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
    others = np.broadcast_shapes(
        *((*v.shape[:axis], 1, *v.shape[axis + 1 :]) for v in (value, index))
    )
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
    if any(size > length for size, length in zip(sizes, x.shape, strict=True)):
        raise IndexError(f"{what} needs a box that fits in shape {x.shape}, got {sizes}")
    runs = []
    for start, size, length in zip(given, sizes, x.shape, strict=True):
        if isinstance(start, Array):
            runs.append(Run(positions(start, length, size), size))
        else:
            with untraced():
                runs.append(Run(int(concrete(positions(start, length, size)).whole()), size))
    return runs


def dynamic_slice(x: ArrayLike, starts: Any, sizes: int | Sequence[int]) -> Array:
    """A box of fixed `sizes` at `starts`, which may be traced. One that overhangs raises."""
    value = value_of(x)
    return Array(
        _read_runs(value, _box("dynamic_slice", value, starts, as_lengths("dynamic_slice", sizes)))
    )


def dynamic_update_slice(x: ArrayLike, update: ArrayLike, starts: Any) -> Array:
    """A copy of `x` with `update` at `starts`, which may be traced. One that overhangs raises."""
    old = value_of(x)
    new = _assigned(update, old.dtype)
    result = _write_runs(old, _box("dynamic_update_slice", old, starts, new.shape), new)
    return Array(LayoutLike(optional=True)(result, old))
