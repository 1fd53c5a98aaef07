"""Eager indexing by integers and slices, which NumPy does itself on an array in this process.

These shortcuts give what `indexing` would, in a microsecond or two.
"""

from typing import Any

import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.standard.index_keys import entries_of, pick
from gradmesh.api.views.steps import Regroup, Step
from gradmesh.api.views.view import MOST_UNMERGED_STEPS, View, can_write_in_place, is_in_memory
from gradmesh.ir import BOOL, FLOAT64, ArrayType, Constant, NDArray, Shape, Value, current_builder
from gradmesh.layout import NO_MESH, UNPLACED, Layout, Mesh

_BOUNDS = frozenset([int, type(None), np.int64])
_OTHERS = frozenset([*_BOUNDS, type(...)])


def is_plain(key: Any) -> bool:
    """Whether a key is made of fixed integers, slices of them, `...` and `None`."""
    for entry in key if type(key) is tuple else (key,):
        if type(entry) is slice:
            if not {type(entry.start), type(entry.stop), type(entry.step)} <= _BOUNDS:
                return False
        elif type(entry) not in _OTHERS:
            return False
    return True


def has_ellipsis(key: Any) -> bool:
    return key is ... or (type(key) is tuple and any(entry is ... for entry in key))


class Key(Step):
    """A plain key that is not yet worked out."""

    runs_on_host = True

    def __init__(self, key: Any, source: Shape) -> None:
        self.key = key
        self.source = source

    def plain(self) -> Step:
        return pick(entries_of(self.key, self.source))

    def on_host(self, x: NDArray) -> NDArray:
        part: NDArray = x[self.key]
        return part


def on_host(x: Any, mesh: Mesh = NO_MESH) -> NDArray | None:
    """The memory of an eager array on this mesh or on none, or NumPy's own view of that."""
    value = x._value
    steps: tuple[Step, ...] = ()
    if type(value) is View:
        if not value.runs_on_host:
            return None
        steps, value = value.steps, value.cell._value
    if type(value) is not Constant or (
        (own := value.layout.mesh) is not NO_MESH and own is not mesh
    ):
        return None
    part: NDArray = value.whole()
    for step in steps:
        if type(step) is Key:
            part = part[step.key]
        elif type(step) is Regroup and not value.whole().flags.c_contiguous:
            return None
        else:
            part = step.on_host(part)
    return part


def mesh_in_memory(cell: Any) -> Mesh:
    """The mesh of an eager cell, if this process holds its arrays whole."""
    mesh: Mesh = cell._value.layout.mesh
    return mesh if mesh is NO_MESH or is_in_memory(mesh) else NO_MESH


def renew(cell: Any) -> None:
    """After a write to a cell's memory, since whatever was read from the old value is stale."""
    old = cell._value
    cell._value = Constant(old.type, old.layout, old._whole)


def read_on_host(x: Array, key: Any) -> Array | None:
    """`x[key]` for a plain key, or None where the general way is needed."""
    own = x._value
    if current_builder() is not None or not own.type.shape:
        return None
    mesh = NO_MESH
    if (whole := on_host(x)) is None and type(x._cell._value) is Constant:
        whole = on_host(x, mesh := mesh_in_memory(x._cell))
    if whole is None:
        return None
    try:
        part = whole[key]
    except IndexError:
        return None
    if type(part) is not np.ndarray:
        layout = UNPLACED if mesh is NO_MESH else Layout([], mesh)
        return Array(Constant(ArrayType((), part.dtype), layout, np.asarray(part)))
    kind, step = tuple.__new__(ArrayType, (part.shape, part.dtype, None)), Key(key, own.type.shape)
    if type(own) is not View:
        return Array(View(kind, x, (step,), True))
    if len(own.steps) >= MOST_UNMERGED_STEPS:
        return None
    return Array(View(kind, own.cell, (*own.steps, step), True, own.cell_strides))


def write_on_host(x: Array, key: Any, update: Any) -> bool:
    """`x[key] = update` for a plain key, unless the general way is needed."""
    cell, dtype = x._cell, x._value.type.dtype
    if type(update) is Array:
        given = update._value
        if type(given) is View and given.cell is cell and _is_read_by(given, x, key):
            # The end of `x[key] += y`, which has already written.
            return given.runs_on_host
        if given.type.dtype is not dtype:
            return False
        del given
    elif type(update) is not float or dtype is not FLOAT64:
        return False
    # Before the update is read, since that may be part of the same memory.
    if not can_write_in_place(cell) or (place := on_host(x, mesh := mesh_in_memory(cell))) is None:
        return False
    new = on_host(update, mesh) if type(update) is Array else update
    try:
        # NumPy's versions differ on a sequence of one element in place of a scalar.
        if new is None or (type(new) is np.ndarray and new.size == 1 and new.ndim):
            return False
        # NumPy misses an overlap of vectors whose strides differ.
        overlaps = type(new) is np.ndarray and new.ndim == 1 and update._cell is cell
        place[key] = new.copy() if overlaps else new
    except IndexError, ValueError, TypeError:
        # The general way words the error.
        return False
    renew(cell)
    return True


def read_by_mask(x: Array, mask: Any) -> Array | None:
    """`x[mask]` for an eager mask of the first axes, unless the general way is needed."""
    if (found := _with_mask(x, mask)) is None:
        return None
    whole, marks = found
    layout = x.layout
    layout = Layout([None, *layout.specs[marks.ndim :]], layout.mesh) if layout.specs else layout
    return Array(Constant.of(whole[marks], layout))


def write_by_mask(x: Array, mask: Any, update: Value) -> bool:
    """`x[mask] = update` likewise."""
    if type(update) is not Constant or not can_write_in_place(cell := x._cell):
        return False
    if update.layout.mesh not in (NO_MESH, mesh_in_memory(cell)) or not (
        found := _with_mask(x, mask)
    ):
        return False
    whole, marks = found
    try:
        whole[marks] = update.whole()
    except ValueError, TypeError:
        return False
    renew(cell)
    return True


def _with_mask(x: Array, mask: Any) -> tuple[NDArray, NDArray] | None:
    if current_builder() is not None or type(x._cell._value) is not Constant:
        return None
    mesh = mesh_in_memory(x._cell)
    marks = on_host(mask, mesh) if type(mask) is Array else mask
    if type(marks) is not np.ndarray or marks.dtype != BOOL or not marks.ndim:
        return None
    whole = on_host(x, mesh)
    return None if whole is None or whole.shape[: marks.ndim] != marks.shape else (whole, marks)


def _is_read_by(view: View, x: Array, key: Any) -> bool:
    """Whether `view` is what `read_on_host(x, key)` gave."""
    own, last = x._value, view.steps[-1] if view.steps else None
    if type(last) is not Key or last.key != key:
        return False
    return view.steps[:-1] == (own.steps if type(own) is View else ())
