"""Reads and writes at run-time positions.

The array may be padded beyond its `shape`, and a write keeps that padding. Cropping it first would
copy the whole array on every trip of a loop.
"""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradmesh.backends.xla.shapes import fit
from gradmesh.ir import INDEX, Shape
from gradmesh.primitives.arrays.boxes import DynamicSlice, DynamicUpdate, Overwrite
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
        return write_box(x, dict(zip(op.axes, others[1:], strict=True)), others[0], op.mode)
    if isinstance(op, Overwrite):
        return write_box(x, dict(enumerate(start for start, _ in op.box)), others[0], "set")
    x = fit(x, shape[: op.batch] + x.shape[op.batch :])
    if isinstance(op, Gather):
        return _gather(op, shape, x, others)
    return _scatter(op, shape, x, others[0], others[1:])


def _corner(x: Array, starts: Starts) -> list[Array]:
    return [jnp.asarray(starts.get(axis, 0), INDEX) for axis in range(x.ndim)]


def read_box(x: Array, starts: Starts, shape: Shape) -> Array:
    return lax.dynamic_slice(x, _corner(x, starts), shape, allow_negative_indices=False)


def write_box(x: Array, starts: Starts, update: Array, mode: Mode) -> Array:
    if mode == "add":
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
    # XLA's CPU code writes in order. Elsewhere any one of several duplicates may win.
    if op.mode == "set" and jax.default_backend() != "cpu":
        indices = [jnp.where(overwritten(op.batch, indices), -1, index) for index in indices]
    numbers = lax.ScatterDimensionNumbers(*_dimensions(op, shape, indices))
    places = jnp.stack(indices, -1)
    if op.mode != "add":
        return lax.scatter(x, places, updates, numbers, mode="drop")
    add, wide = lax.scatter_max if x.dtype.kind == "b" else lax.scatter_add, working(x.dtype)
    return add(x.astype(wide), places, updates.astype(wide), numbers, mode="drop").astype(x.dtype)


def overwritten(batch: int, indices: Sequence[Array]) -> Array:
    """Which index positions have a later duplicate."""
    shape = indices[0].shape
    rows = [index.reshape(*shape[:batch], -1) for index in indices]
    numbers = lax.broadcasted_iota(INDEX, rows[0].shape, batch)
    *keys, order = lax.sort([*rows, numbers], num_keys=len(rows) + 1)
    repeats = jnp.stack([key[..., 1:] == key[..., :-1] for key in keys]).all(0)
    return lax.sort_key_val(order, fit(repeats, order.shape))[1].reshape(shape)
