"""Eager indexing that NumPy does itself on an array in this process.

These shortcuts give what `indexing` would, in a microsecond or two.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, cast
from weakref import getweakrefcount

import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.standard.index_keys import entries_of, is_mask, pick
from gradmesh.api.views.steps import Regroup, Step
from gradmesh.api.views.view import (
    MOST_UNMERGED_STEPS,
    View,
    can_write_in_place,
    has_its_order,
    is_in_memory,
)
from gradmesh.backends.eager.by_device import THREADED_BYTES
from gradmesh.backends.plan_cache import Cache
from gradmesh.ir import BOOL, FLOAT64, ArrayType, Constant, NDArray, Shape, Value, current_builder
from gradmesh.layout import NO_MESH, UNPLACED, Layout, Mesh

_INTEGERS = frozenset([int, np.int64])
_BOUNDS = frozenset([*_INTEGERS, type(None)])
_OTHERS = frozenset([*_BOUNDS, type(...)])
# From this many elements, `where` fills a mask sooner than NumPy's assignment does.
_WHERE_IS_FASTER = 1 << 14
# A run costs a mispredicted branch, in which time about this many positions are followed.
_SHORT_RUN = 6
# The layouts of what index arrays have selected.
_layouts: Cache[Hashable, Layout] = Cache(limit=1024)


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

    __slots__ = ("key", "source")
    runs_on_host, may_permute = True, False

    def __init__(self, key: Any, source: Shape) -> None:
        self.key = key
        self.source = source

    def __eq__(self, other: object) -> bool:
        return type(other) is Key and (self.key, self.source) == (other.key, other.source)

    def __hash__(self) -> int:
        return hash((self.key, self.source))

    @property
    def outline(self) -> Any:
        entries = self.key if type(self.key) is tuple else (self.key,)
        return self.source, *[(x.step,) if type(x) is slice else type(x) for x in entries]

    def plain(self) -> Step:
        return pick(entries_of(self.key, self.source))

    def on_host(self, x: NDArray) -> NDArray:
        part: NDArray = x[self.key]
        return part


def _is_on(layout: Layout, mesh: Mesh) -> bool:
    return layout.mesh is mesh or layout.mesh is NO_MESH


def on_host(x: Any, mesh: Mesh = NO_MESH) -> NDArray | None:
    """The memory of an eager array on this mesh or on none, or NumPy's own view of that."""
    value = x._value
    if type(value) is Constant:
        if (layout := value.layout) is not UNPLACED and not _is_on(layout, mesh):
            return None
        return value._whole if value._shards is None else value.whole()
    if type(value) is not View or not value.runs_on_host:
        return None
    source = value.cell._value
    if type(source) is not Constant:
        return None
    if (layout := source.layout) is not UNPLACED and not _is_on(layout, mesh):
        return None
    part: NDArray = source._whole if source._shards is None else source.whole()
    for step in value.steps:
        if type(step) is Key:
            part = part[step.key]
        elif type(step) is Regroup and not has_its_order(value.cell):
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
    # The cell has the only strong reference.
    if getweakrefcount(old := cell._value):
        cell._value = Constant(old.type, old.layout, old._whole)


@functools.lru_cache(maxsize=256)
def _row_type(type: ArrayType) -> ArrayType:
    return type.with_shape(type.shape[1:])


def read_on_host(x: Array, key: Any) -> Array | None:
    """`x[key]` for a plain key, or None where the general way is needed."""
    own = x._value
    shape, dtype = own.type.shape, own.type.dtype
    if not shape or current_builder() is not None:
        return None
    is_row = type(key) is int and len(shape) > 1 and -shape[0] <= key < shape[0]
    if is_row and type(own) is Constant and own.layout is UNPLACED:
        return Array(View(_row_type(own.type), x, (Key(key, shape),), True, None), False)
    mesh = NO_MESH
    if (whole := on_host(x, mesh)) is None and type(x._cell._value) is Constant:
        whole = on_host(x, mesh := mesh_in_memory(x._cell))
    if whole is None:
        return None
    try:
        part = whole[key]
    except IndexError:
        return None
    if type(part) is not np.ndarray:
        layout = UNPLACED if mesh is NO_MESH else Layout([], mesh)
        return Array(Constant(ArrayType((), dtype), layout, np.asarray(part), None), False)
    kind, step = tuple.__new__(ArrayType, (part.shape, dtype, None)), Key(key, shape)
    if type(own) is not View:
        return Array(View(kind, x, (step,), True, None), False)
    if len(own.steps) >= MOST_UNMERGED_STEPS:
        return None
    return Array(View(kind, own.cell, (*own.steps, step), True, own.cell_strides), False)


def write_on_host(x: Array, cell: Any, key: Any, update: Any) -> bool:
    """`x[key] = update` for a plain key, unless the general way is needed."""
    dtype, is_own_part = x._value.type.dtype, False
    if type(update) is Array:
        given = update._value
        is_own_part = update is cell or (type(given) is View and given.cell is cell)
        if is_own_part and type(given) is View and _is_read_by(given, x, key):
            # The end of `x[key] += y`, which has already written.
            return given.runs_on_host
        if given.type.dtype is not dtype:
            return False
        del given
    elif type(update) not in (float, int) or dtype is not FLOAT64:
        return False
    # Before the update is read, since that may be part of the same memory.
    if not can_write_in_place(cell):
        return False
    is_unplaced = cell._value.layout is UNPLACED
    mesh = NO_MESH if is_unplaced else mesh_in_memory(cell)
    place: Any = cell._value._whole if x is cell and is_unplaced else None  # type: ignore[attr-defined]
    if place is None and (place := on_host(x, mesh)) is None:
        return False
    new: Any = on_host(update, mesh) if type(update) is Array else update
    # NumPy's versions differ on a sequence of one element in place of a scalar.
    if new is None or (type(new) is np.ndarray and new.size == 1 and new.ndim):
        return False
    try:
        # NumPy misses an overlap of vectors whose strides differ.
        place[key] = new.copy() if is_own_part and new.ndim == 1 else new
    except IndexError, OverflowError, ValueError, TypeError:
        # The general way words the error.
        return False
    renew(cell)
    return True


def read_by_arrays(
    x: Array, key: tuple[Any, ...], general: Callable[[Array, Any], Array]
) -> Array | None:
    """`x[key]` for an eager key with a mask or index array, or None if NumPy cannot do that.

    On a mesh, the first such read goes the `general` way, which shows the result's layout.
    """
    if (found := _with_arrays(x, key)) is None:
        return None
    whole, entries = found
    layout: Any = x.layout if mesh_in_memory(x._cell).dims else UNPLACED
    if layout.mesh.dims and _is_lone_mask(entries):
        layout = (
            Layout([None, *layout.specs[entries[0].ndim :]], layout.mesh)
            if layout.specs
            else layout
        )
    elif layout.mesh.dims:
        if whole.nbytes >= THREADED_BYTES or any(map(is_mask, entries)):
            return None
        outline = (x._value.type, layout.key, *map(_outline, key, entries))
        if (layout := _layouts.get(outline)) is None:
            result = general(x, key)
            _layouts.put(outline, result.layout)
            return result
    try:
        return Array(Constant.of(_selected(whole, entries), layout))
    except IndexError, ValueError:
        return None


def _selected(whole: NDArray, entries: tuple[Any, ...]) -> NDArray:
    """NumPy copies a mask's runs one by one, so where they are short, positions are faster."""
    if whole.size >= _WHERE_IS_FASTER and _is_lone_mask(entries) and whole.flags.c_contiguous:
        (mask,), sample = entries, entries[0].flat[:_WHERE_IS_FASTER]
        runs = np.count_nonzero(sample[1:] != sample[:-1])
        if mask.shape == whole.shape and runs * _SHORT_RUN > sample.size:
            return whole.reshape(-1).take(np.flatnonzero(mask))
    return cast(NDArray, whole[entries])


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


def _outline(given: Any, entry: Any) -> Any:
    if type(entry) is not np.ndarray:
        return entry if type(entry) is slice else type(entry)
    return entry.shape, given.layout.key if type(given) is Array else None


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
