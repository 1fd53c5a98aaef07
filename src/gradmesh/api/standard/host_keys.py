"""Eager indexing that NumPy does itself on an array in this process.

These shortcuts give what `indexing` would, in a microsecond or two.
"""

from typing import Any

import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.standard.index_keys import entries_of, pick
from gradmesh.api.views.steps import Regroup, Step
from gradmesh.api.views.view import (
    MOST_UNMERGED_STEPS,
    View,
    can_write_in_place,
    has_its_order,
    is_in_memory,
)
from gradmesh.ir import BOOL, FLOAT64, ArrayType, Constant, NDArray, Shape, Value, current_builder
from gradmesh.layout import NO_MESH, UNPLACED, Layout, Mesh

_INTEGERS = frozenset([int, np.int64])
_BOUNDS = frozenset([*_INTEGERS, type(None)])
_OTHERS = frozenset([*_BOUNDS, type(...)])
# From this many elements, `where` fills a mask sooner than NumPy's assignment does.
_WHERE_IS_FASTER = 1 << 14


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

    runs_on_host, may_permute = True, False

    def __init__(self, key: Any, source: Shape) -> None:
        self.key = key
        self.source = source

    def __eq__(self, other: object) -> bool:
        return type(other) is Key and (self.key, self.source) == (other.key, other.source)

    def __hash__(self) -> int:
        return hash((self.key, self.source))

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
        elif type(step) is Regroup and not has_its_order(x._value.cell):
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


def read_by_arrays(x: Array, key: Any) -> Array | None:
    """`x[key]` for an eager key with a mask or index array, unless the general way is needed."""
    if (found := _with_arrays(x, key)) is None:
        return None
    (whole, entries), layout = found, UNPLACED
    if x._cell._value.layout.mesh is not NO_MESH:  # type: ignore[attr-defined]
        # Only a mask of the first axes leaves no choice of the layout.
        if not _is_lone_mask(entries):
            return None
        layout = x.layout
        layout = (
            Layout([None, *layout.specs[entries[0].ndim :]], layout.mesh)
            if layout.specs
            else layout
        )
    try:
        return Array(Constant.of(whole[entries], layout))
    except IndexError, ValueError:
        return None


def write_by_arrays(x: Array, key: Any, update: Value) -> bool:
    """`x[key] = update` likewise."""
    if not isinstance(update, Constant) or not can_write_in_place(cell := x._cell):
        return False
    if update.layout.mesh not in (NO_MESH, mesh_in_memory(cell)):
        return False
    if (found := _with_arrays(x, key)) is None:
        return False
    whole, entries = found
    if not update.ndim and whole.size >= _WHERE_IS_FASTER and _is_lone_mask(entries):
        return False
    try:
        whole[entries] = update.whole()
    except IndexError, ValueError, TypeError:
        return False
    renew(cell)
    return True


def _is_lone_mask(entries: tuple[Any, ...]) -> bool:
    return len(entries) == 1 and entries[0].dtype == BOOL


def _with_arrays(x: Array, key: Any) -> tuple[NDArray, tuple[Any, ...]] | None:
    """The memory of `x`, and a key for NumPy that has an array with at least one axis."""
    if current_builder() is not None or type((cell := x._cell)._value) is not Constant:
        return None
    mesh, entries, has_array = mesh_in_memory(cell), [], False
    for entry in key if type(key) is tuple else (key,):
        if type(entry) is Array:
            # Positions that a write changes could go out of bounds halfway.
            entry = None if entry._cell is cell else on_host(entry, mesh)
            if entry is None:
                return None
        elif type(entry) is list and entry and _INTEGERS.issuperset(map(type, entry)):
            entry = np.array(entry)
        # NumPy would wrap the largest unsigned integers round to negative ones.
        if type(entry) is np.ndarray and entry.dtype.kind in "biu" and entry.dtype != np.uint64:
            has_array = has_array or entry.ndim > 0
        elif type(entry) is tuple or not is_plain(entry):
            return None
        entries.append(entry)
    whole = on_host(x, mesh) if has_array else None
    return None if whole is None else (whole, tuple(entries))


def _is_read_by(view: View, x: Array, key: Any) -> bool:
    """Whether `view` is what `read_on_host(x, key)` gave."""
    own, last = x._value, view.steps[-1] if view.steps else None
    if type(last) is not Key or last.key != key:
        return False
    return view.steps[:-1] == (own.steps if type(own) is View else ())
