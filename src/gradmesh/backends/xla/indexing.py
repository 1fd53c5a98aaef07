"""Reads and writes at run-time positions.

The array may be padded beyond its `shape`, and a write keeps that padding. Cropping it first would
copy the whole array on every trip of a loop.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradmesh.backends.xla.shapes import fit
from gradmesh.ir import INDEX, Shape
from gradmesh.primitives.arrays.boxes import DynamicSlice, DynamicUpdate, Overwrite, Steps, hull
from gradmesh.primitives.arrays.gather_scatter import NOTHING, Gather, Indexed, Mode, Scatter
from gradmesh.primitives.precision import working

Write = DynamicUpdate | Overwrite | Scatter
Read = DynamicSlice | Gather
Access = Read | Write
# Where a box starts along some axes. Along the others it starts at zero.
Starts = Mapping[int, Array | int]


def access(op: Access, shape: Shape, x: Array, *others: Array) -> Array:
    if isinstance(op, DynamicSlice):
        return read_box(x, dict(zip(op.axes, others, strict=True)), op.shape(shape))
    if isinstance(op, DynamicUpdate):
        return write_box(
            x, dict(zip(op.axes, others[1:], strict=True)), others[0], op.mode, op.steps
        )
    if isinstance(op, Overwrite):
        return write_box(
            x, dict(enumerate(start for start, _ in op.box)), others[0], "set", op.steps
        )
    x = fit(x, shape[: op.batch] + x.shape[op.batch :])
    if isinstance(op, Gather):
        return _gather(op, shape, x, others)
    return _scatter(op, shape, x, others[0], others[1:])


def _corner(x: Array, starts: Starts) -> list[Array]:
    return [jnp.asarray(starts.get(axis, 0), INDEX) for axis in range(x.ndim)]


def read_box(x: Array, starts: Starts, shape: Shape) -> Array:
    return lax.dynamic_slice(x, _corner(x, starts), shape, allow_negative_indices=False)


def write_box(
    x: Array, starts: Starts, update: Array, mode: Mode, steps: Steps = frozendict()
) -> Array:
    if steps:
        box = read_box(x, starts, hull(update.shape, steps))
        spaced = box.at[tuple(slice(None, None, steps.get(axis)) for axis in range(x.ndim))]
        update = spaced.add(update) if mode == "add" else spaced.set(update)
    elif mode == "add":
        update = read_box(x, starts, update.shape) + update
    return lax.dynamic_update_slice(x, update, _corner(x, starts), allow_negative_indices=False)


def _dimensions(
    op: Indexed, shape: Shape, indices: Sequence[Array]
) -> tuple[Shape, Shape, Shape, Shape, Shape]:
    """XLA's description of a selection, which is the same for reading and for writing."""
    own, indexed = indices[0].ndim - op.batch, tuple(range(op.axis, op.axis + len(indices)))
    after = range(op.axis + own, len(shape) + own - len(indices))
    batch = tuple(range(op.batch))
    return (*range(op.batch, op.axis), *after), indexed, indexed, batch, batch


def _inside(op: Indexed, shape: Shape, indices: Sequence[Array]) -> Array:
    inside = jnp.ones(indices[0].shape, bool)
    for index, length in zip(indices, shape[op.axis :], strict=False):
        inside &= (index >= 0) & (index < length)
    return inside


def _gather(op: Gather, shape: Shape, x: Array, indices: Sequence[Array]) -> Array:
    nothing = np.asarray(NOTHING).astype(x.dtype)
    if not math.prod(shape):
        return jnp.full(op.selected_shape(shape, indices[0].shape, len(indices)), nothing)
    numbers = lax.GatherDimensionNumbers(*_dimensions(op, shape, indices))
    single = numbers.collapsed_slice_dims + numbers.operand_batching_dims
    sizes = [1 if axis in single else length for axis, length in enumerate(shape)]
    picked = lax.gather(x, jnp.stack(indices, -1), numbers, sizes, mode="clip")
    return jnp.where(
        jnp.expand_dims(_inside(op, shape, indices), numbers.offset_dims), picked, nothing
    )


def _scatter(
    op: Scatter, shape: Shape, x: Array, updates: Array, indices: Sequence[Array]
) -> Array:
    if not updates.size:
        return x
    wide = working(x.dtype) if op.mode == "add" else x.dtype
    updates, places = updates.astype(wide), jnp.stack(indices, -1)
    # XLA's CPU code writes in order. On a GPU, its deterministic mode does so one element at a
    # time, unless the indices are unique or the sum is of integers (`IsScatterDeterministic`).
    is_exact = op.mode == "add" and wide.kind in "biu"
    merges = jax.default_backend() != "cpu" and not is_exact
    if merges:
        updates, places = _without_duplicates(op, updates, indices)
    write: Any = lax.scatter
    if op.mode == "add":
        write = lax.scatter_max if wide.kind == "b" else lax.scatter_add
    numbers = lax.ScatterDimensionNumbers(*_dimensions(op, shape, indices))
    result: Array = write(
        x.astype(wide), places, updates, numbers, mode="drop", unique_indices=merges
    )
    return result.astype(x.dtype)


def _without_duplicates(
    op: Scatter, updates: Array, indices: Sequence[Array]
) -> tuple[Array, Array]:
    """The updates and their places, sorted, with only the last of equal places left inside.

    Where updates add, that last one holds their sum, taken in one fixed order.
    """
    batch, own = indices[0].shape[: op.batch], indices[0].ndim - op.batch
    rows = [index.reshape(*batch, -1) for index in indices]
    numbers = lax.broadcasted_iota(INDEX, rows[0].shape, op.batch)
    *keys, order = lax.sort([*rows, numbers], num_keys=len(rows))
    repeats = jnp.stack([key[..., 1:] == key[..., :-1] for key in keys]).all(0)
    flat = updates.reshape(*updates.shape[: op.axis], -1, *updates.shape[op.axis + own :])
    others = [*range(op.batch, op.axis), *range(op.axis + 1, flat.ndim)]
    flat = jnp.take_along_axis(flat, jnp.expand_dims(order, others), op.axis)
    if op.mode == "add":
        continues = jnp.pad(repeats, [*[(0, 0)] * op.batch, (1, 0)])
        flat, _ = lax.associative_scan(
            _join_runs, (flat, jnp.expand_dims(continues, others)), axis=op.axis
        )
    places = jnp.stack([jnp.where(fit(repeats, order.shape), -1, key) for key in keys], -1)
    return flat.reshape(updates.shape), places.reshape(*indices[0].shape, len(indices))


def _join_runs(before: tuple[Array, Array], after: tuple[Array, Array]) -> tuple[Array, Array]:
    """Each is the sum of the last run of a stretch, and whether that run began before it."""
    return jnp.where(after[1], before[0] + after[0], after[0]), before[1] & after[1]
