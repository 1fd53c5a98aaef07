"""What a NumPy-style key selects."""

import operator
from typing import Any, NamedTuple

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import unmasked
from gradmesh.api.lengths import masks
from gradmesh.api.lengths.bounded import as_shape, broadcast_shapes, with_length
from gradmesh.api.lengths.integers import has_symbols, integer
from gradmesh.api.lengths.runs import Run
from gradmesh.api.lengths.symbolic import (
    Integer,
    capacity,
    floor_divide,
    is_within,
    low,
    minimum,
    value as value_for,
    variable,
)
from gradmesh.api.operands import as_array, as_integer, cast, shape_of, value_of
from gradmesh.api.scope import known
from gradmesh.api.sharding.relayout import on_host
from gradmesh.api.standard.manipulation import stack
from gradmesh.api.views.steps import Pick
from gradmesh.ir import BOOL, INDEX, Constant, Literal, NDArray, Shape, Value, current_builder
from gradmesh.layout import Layout
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import CheckIndex, convert, out_of_bounds
from gradmesh.primitives.arrays.movement import broadcast_to, iota

# Each entry of a key, with the lengths of the axes that it covers.
Entries = list[tuple[Any, Shape]]


class Selection(NamedTuple):
    """A key as steps: reshape to `source`, take a run of each axis, then index some by arrays.

    Attributes:
        arrays: Index arrays of one shape, by axis.
        in_front: Whether their axes come first in the result, since slices lie between them.
        shape: That of the result.
    """

    source: Shape
    runs: list[Run]
    arrays: dict[int, Value]
    in_front: bool
    shape: Shape


def positions(index: ArrayLike, length: int, size: int = 1) -> Value:
    """Checked indices that count from the start."""
    value = value_of(index)
    if value.dtype.kind not in "iu" and value.type.size != 0:
        raise IndexError(f"indices must be integers, got {value.dtype}")
    if value.dtype == np.uint64:
        value = scalar.minimum(value, np.iinfo(INDEX).max)
    return CheckIndex(length, size)(convert(value, INDEX))


def _is_plain_integer(x: Array) -> bool:
    """Whether it is one integer that eager code can read at no cost, and so write in place at."""
    value = x._value
    if current_builder() is not None or value.shape or value.dtype.kind not in "iu":
        return False
    return isinstance(value, Constant) and not value.layout.mesh.dims


def _entry(entry: Any) -> Any:
    """A slice, `None`, `...`, an `int` or an array."""
    if isinstance(entry, Array):
        return int(entry) if _is_plain_integer(entry) else entry
    if entry is None or entry is ... or isinstance(entry, slice):
        return entry
    if isinstance(entry, list | tuple) and any(isinstance(x, Array) for x in entry):
        return stack(entry)
    if isinstance(entry, int | np.integer) and not isinstance(entry, bool):
        return int(entry)
    host = unmasked(entry)
    if host.dtype.kind not in "biu" and host.size:
        if hasattr(entry, "__index__") and not host.ndim and host.dtype == object:
            return operator.index(entry)
        raise IndexError(
            f"an index must be an integer, a slice, ..., None or an array, got {entry!r}"
        )
    return host


def is_mask(entry: Any) -> bool:
    return isinstance(entry, Array | np.ndarray) and entry.dtype == BOOL


def entries_of(key: Any, shape: Shape) -> Entries:
    """The entries of a key, of which one is `...`."""
    entries = list(map(_entry, key if isinstance(key, tuple) else [key]))
    ellipses = sum(entry is ... for entry in entries)
    if ellipses > 1:
        raise IndexError("a key can have only one ellipsis")
    entries += [...] * (not ellipses)
    counts = [x.ndim if is_mask(x) else int(x is not None and x is not ...) for x in entries]
    if sum(counts) > len(shape):
        raise IndexError(f"too many indices for an array of {len(shape)} axes: got {sum(counts)}")
    covered, axis = [], 0
    for entry, count in zip(entries, counts, strict=True):
        lengths = shape[axis : axis + (len(shape) - sum(counts) if entry is ... else count)]
        if is_mask(entry) and any(
            n not in (0, own) and not has_symbols((n, own))
            for n, own in zip(shape_of(entry), lengths, strict=True)
        ):
            raise IndexError(
                f"a mask of shape {shape_of(entry)} does not match axes of lengths {lengths}"
            )
        covered.append((entry, lengths))
        axis += len(lengths)
    return covered


def position(entry: Any, length: int, size: int = 1) -> Integer:
    """One checked index that counts from the start."""
    last = capacity(length) - max(0, int(low(size)))
    if isinstance(entry, int):
        if not -capacity(length) <= entry <= last or (entry < 0 < entry + low(size)):
            raise out_of_bounds(entry, length)
        if not has_symbols((length, size)):
            return entry % length if entry else 0
    elif last < 0:
        raise out_of_bounds(0, 0)
    index = value_of(entry)
    if index.dtype.kind in "iu" and is_within(found := integer(index), 0, length - size):
        return found
    start = positions(entry, length, size)
    return int(start.whole()) if isinstance(start, Literal) else variable(start, 0, last)


def _slice_run(entry: slice, length: int) -> Run:
    first, last = (x if x is None else as_integer(x) for x in (entry.start, entry.stop))
    return Run.sliced(first, last, 1 if entry.step is None else operator.index(entry.step), length)


def with_stepped_positions(entries: Entries) -> Entries:
    """For a write by slices alone: an index array in place of one with a traced, positive step."""
    if not all(isinstance(entry, slice) or entry is ... for entry, _ in entries):
        return entries
    for number, (entry, lengths) in enumerate(entries):
        step = as_integer(entry.step) if entry is not ... and isinstance(entry.step, Array) else 0
        if has_symbols(step) and low(step) > 0:
            run = _slice_run(slice(entry.start, entry.stop), lengths[0])
            count = minimum(floor_divide(run.size + step - 1, step), capacity(run.size))
            steps = scalar.multiply(iota(as_shape([count]), 0), value_for(step))
            places = Array(scalar.add(steps, value_for(run.start)))
            return [*entries[:number], (places, lengths), *entries[number + 1 :]]
    return entries


def is_traced_mask(entry: Any, lengths: Shape) -> bool:
    """Whether a mask selects a number of elements that is found at run time."""
    return is_mask(entry) and (
        has_symbols(lengths) or (isinstance(entry, Array) and known(value_of(entry)) is None)
    )


def _mask_positions(entry: Any, lengths: Shape) -> list[Value]:
    if not is_traced_mask(entry, lengths):
        return list(map(value_of, np.nonzero(np.atleast_1d(on_host("x[mask]", entry)))))
    mask = value_of(entry) if entry.ndim else broadcast_to(value_of(entry), (1,))
    for axis, length in enumerate(lengths):
        mask = with_length(mask, axis, length)
    return masks.positions_where(mask)


def is_basic(entries: Entries) -> bool:
    """Whether a key selects a view, since it has no mask or index array."""
    return not any(is_mask(entry) or getattr(entry, "ndim", 0) for entry, _ in entries)


def pick(entries: Entries) -> Pick:
    """The view that a basic key selects."""
    runs: list[Run] = []
    axes: list[int | None] = []
    for entry, lengths in entries:
        if entry is None:
            axes.append(None)
        elif entry is ...:
            axes += range(len(runs), len(runs) + len(lengths))
            runs += [Run(0, length) for length in lengths]
        elif isinstance(entry, slice):
            axes.append(len(runs))
            runs.append(_slice_run(entry, lengths[0]))
        else:
            runs.append(Run(position(entry, lengths[0]), 1))
    return Pick(tuple(runs), tuple(axes))


def select(entries: Entries, scatters: bool = False) -> Selection:
    """The steps for a key. With `scatters`, single positions count as index arrays too."""
    is_advanced = scatters or not is_basic(entries)
    source: list[int] = []
    runs: list[Run] = []
    arrays: dict[int, Value] = {}
    kept: list[int] = []
    advanced, place = [], 0
    for number, (entry, lengths) in enumerate(entries):
        lengths = lengths or (1,) * (entry is not ...)
        own = [Run(0, length) for length in lengths]
        if isinstance(entry, slice):
            own = [_slice_run(entry, lengths[0])]
        if entry is None or entry is ... or isinstance(entry, slice):
            kept += as_shape(run.size for run in own)
        elif not is_advanced:
            own = [Run(position(entry, lengths[0]), 1)]
        else:
            advanced.append(number)
            place = len(kept)
            if is_mask(entry):
                found = _mask_positions(entry, lengths)
            elif isinstance(entry, int):
                found = [value_for(position(entry, lengths[0]))]
            else:
                found = [positions(entry, lengths[0])]
            arrays.update(enumerate(found, len(source)))
        source += lengths
        runs += own
    in_front = bool(advanced) and advanced[-1] - advanced[0] >= len(advanced)
    try:
        block = broadcast_shapes(*(index.shape for index in arrays.values()))
    except ValueError:
        shapes = [index.shape for index in arrays.values()]
        raise IndexError(f"index arrays must broadcast together, got shapes {shapes}") from None
    place = 0 if in_front else place
    arrays = {axis: broadcast_to(index, block) for axis, index in arrays.items()}
    return Selection(tuple(source), runs, arrays, in_front, (*kept[:place], *block, *kept[place:]))


def replicated_beside(x: Array, found: NDArray) -> Array:
    """A result that each process worked out alike, replicated over the mesh of `x`."""
    return Array(Constant.of(found, Layout([], x.layout.mesh)))


def nonzero(x: ArrayLike, /) -> tuple[Array, ...]:
    """For each axis, the positions of the elements that are not zero."""
    x = as_array(x)
    if x.ndim and known(value_of(x)) is None:
        return tuple(map(Array, masks.positions_where(cast(x, BOOL))))
    return tuple(
        replicated_beside(x, own) for own in np.nonzero(on_host("nonzero", Array(cast(x, BOOL))))
    )
