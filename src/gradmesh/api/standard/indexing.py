"""Reading and writing parts of arrays."""

import operator
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.operands import as_axis, cast, value_of
from gradmesh.ir import INDEX, Value, literal
from gradmesh.primitives.elementwise import CheckIndex, convert, out_of_bounds
from gradmesh.primitives.indexing import DynamicSlice, DynamicUpdate, Gather
from gradmesh.primitives.movement import broadcast_to, reshape
from gradmesh.primitives.placement import LayoutLike
from gradmesh.primitives.window import crop_axis

__all__ = ["take_along_axis"]


def _entries(key: Any, ndim: int) -> list[Any]:
    """The key with one entry for each axis, beside any `None`."""
    entries = list(key) if isinstance(key, tuple) else [key]
    if not any(entry is ... for entry in entries):
        entries.append(...)
    missing = ndim - sum(entry is not None and entry is not ... for entry in entries)
    if missing < 0:
        raise IndexError(f"too many indices for an array of {ndim} axes")
    return [e for entry in entries for e in ([slice(None)] * missing if entry is ... else [entry])]


def positions(index: ArrayLike, length: int) -> Value:
    value = value_of(index)
    if value.dtype.kind not in "iu":
        raise IndexError(f"indices must be integers, got {value.dtype}")
    return CheckIndex(length)(convert(value, INDEX))


def _run(entry: Any, length: int) -> tuple[int | Value, int]:
    """The start and size of what a slice or scalar selects."""
    if isinstance(entry, slice):
        start, stop, step = entry.indices(length)
        if step != 1:
            raise IndexError(f"slices need a step of 1, got {step}")
        return start, max(0, stop - start)
    if isinstance(entry, Array):
        return positions(entry, length), 1
    if not -length <= operator.index(entry) < length:
        raise out_of_bounds(entry, length)
    return operator.index(entry) % length, 1


def _part(x: Value, axis: int, start: int | Value, size: int) -> Value:
    if isinstance(start, Value):
        return DynamicSlice(axis, size)(x, start)
    return crop_axis(x, axis, start, start + size)


def read(x: Array, key: Any) -> Array:
    value, axis = value_of(x), 0
    shape: list[int] = []
    for entry in _entries(key, x.ndim):
        if entry is None:
            shape.append(1)
        elif not isinstance(entry, slice) and np.ndim(entry):
            index = positions(entry, value.shape[axis])
            value, axis = Gather(axis)(value, index), axis + index.ndim
            shape += index.shape
        else:
            value = _part(value, axis, *_run(entry, value.shape[axis]))
            shape += [value.shape[axis]] * isinstance(entry, slice)
            axis += 1
    return Array(reshape(value, tuple(shape)))


def write(x: Array, key: Any, update: ArrayLike) -> None:
    entries = [entry for entry in _entries(key, x.ndim) if entry is not None]
    runs = list(map(_run, entries, x.shape))
    filled = broadcast_to(cast(update, x.dtype), read(x, key).shape)

    def updated(value: Value, axis: int) -> Value:
        if axis == x.ndim:
            return reshape(filled, value.shape)
        start, size = runs[axis]
        if size == value.shape[axis] and not isinstance(start, Value):
            return updated(value, axis + 1)
        inner = updated(_part(value, axis, start, size), axis + 1)
        return DynamicUpdate(axis)(
            value, inner, start if isinstance(start, Value) else literal(start, INDEX)
        )

    overwrite(x, Array(updated(value_of(x), 0)))


def overwrite(x: Array, result: Array) -> Array:
    """Make `result` the value of `x`, which keeps its shape, dtype and layout."""
    if result.shape != x.shape:
        raise ValueError(f"cannot write a result of shape {result.shape} to shape {x.shape}")
    if not np.can_cast(result.dtype, x.dtype, "same_kind"):
        raise TypeError(f"cannot write a result of {result.dtype} to an array of {x.dtype}")
    x._write(LayoutLike(optional=True)(cast(result, x.dtype), value_of(x)))
    return x


def take_along_axis(x: ArrayLike, indices: ArrayLike, /, *, axis: int = -1) -> Array:
    """For each position on the other axes, the elements at `indices` along `axis`."""
    value = value_of(x)
    axis = as_axis(axis, value.ndim)
    if axis != value.ndim - 1:
        raise ValueError("take_along_axis works along the last axis")
    return Array(Gather(axis, axis)(value, positions(indices, value.shape[axis])))
