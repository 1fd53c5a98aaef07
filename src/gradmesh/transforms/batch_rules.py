"""How each straight-line primitive takes a batch. One without a rule runs for each lane in turn."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gradmesh.ir import Primitive, Value, bind
from gradmesh.layout import Layout
from gradmesh.primitives.boxes import DynamicSlice, DynamicUpdate, Overwrite, positions
from gradmesh.primitives.calls import Insist
from gradmesh.primitives.dot import Dot
from gradmesh.primitives.elementwise import Pointwise
from gradmesh.primitives.groups import Copies, GroupOp
from gradmesh.primitives.indexing import Gather, Scatter
from gradmesh.primitives.library import Library
from gradmesh.primitives.movement import (
    Broadcast,
    Flip,
    Reshape,
    Transpose,
    broadcast_to,
    move_axis,
    reshape,
)
from gradmesh.primitives.ordering import Cumulative, Search, Sort
from gradmesh.primitives.placement import LayoutLike, Relayout
from gradmesh.primitives.reduction import Reduce
from gradmesh.primitives.window import Concatenate, Span, Stride, Window


class Lane(NamedTuple):
    """A value, and whether it has the batch axis."""

    value: Value
    batched: bool


Results = Sequence[Lane | Value] | None


def spread_over(x: Lane, size: int) -> Value:
    return x.value if x.batched else broadcast_to(x.value, (size, *x.value.shape))


def _aligned(x: Lane, ndim: int) -> Value:
    """The value with `ndim` axes after the batch, ready to broadcast."""
    if not x.batched:
        return x.value
    size, *shape = x.value.shape
    return reshape(x.value, (size, *[1] * (ndim - len(shape)), *shape))


@functools.singledispatch
def batch_rule(op: Primitive, size: int, *operands: Any) -> Results:
    """The results, which are batched unless they are lanes that say otherwise."""
    return None


@batch_rule.register
def _pointwise(op: Pointwise, size: int, *operands: Lane) -> Results:
    ndim = max(x.value.ndim - x.batched for x in operands)
    return [op(*(_aligned(x, ndim) for x in operands))]


@batch_rule.register
def _broadcast(op: Broadcast, size: int, x: Lane) -> Results:
    return [broadcast_to(_aligned(x, len(op.shape)), (size, *op.shape))]


@batch_rule.register
def _reshape(op: Reshape, size: int, x: Lane) -> Results:
    return [reshape(x.value, (size, *op.shape))]


@batch_rule.register
def _transpose(op: Transpose, size: int, x: Lane) -> Results:
    return [Transpose((0, *(axis + 1 for axis in op.order)))(x.value)]


@batch_rule.register
def _window(op: Window, size: int, x: Lane) -> Results:
    return [Window((Span.of(0, size), *op.spans))(x.value)]


@batch_rule.register
def _reduce(op: Reduce, size: int, x: Lane) -> Results:
    return [replace(op, axes=tuple(axis + 1 for axis in op.axes))(x.value)]


@batch_rule.register
def _along_axis(
    op: Flip | Stride | Cumulative | Sort | Concatenate, size: int, *operands: Lane
) -> Results:
    return [replace(op, axis=op.axis + 1)(*(spread_over(x, size) for x in operands))]


@batch_rule.register
def _library(op: Library, size: int, *operands: Lane) -> Results:
    return bind(op, *(spread_over(x, size) for x in operands))


@batch_rule.register
def _dot(op: Dot, size: int, x: Lane, y: Lane) -> Results:
    lane = (max((*op.left, *op.right), default=0) + 1,)
    left, right = lane * x.batched + op.left, lane * y.batched + op.right
    return [Dot(left, right, lane + op.result, op.replicated)(x.value, y.value)]


@batch_rule.register
def _relayout(op: Relayout, size: int, x: Lane) -> Results:
    return [Relayout(Layout([None, *op.layout.specs], op.layout.mesh))(x.value)]


@batch_rule.register
def _layout_like(op: LayoutLike, size: int, x: Lane, model: Lane) -> Results:
    return [op(x.value, model.value)] if x.batched and model.batched else [x]


@batch_rule.register
def _group(op: GroupOp, size: int, x: Lane) -> Results:
    return [op.batched(size)(x.value)]


@batch_rule.register
def _copies(op: Copies, size: int, *operands: Lane) -> Results:
    return [Lane(op(*(x.value for x in operands)), operands[0].batched)]


@batch_rule.register
def _gather(op: Gather, size: int, x: Lane, *indices: Lane) -> Results:
    if not op.batch and not any(index.batched for index in indices):
        return [Gather(op.axis + 1)(x.value, *(index.value for index in indices))]
    places = [spread_over(index, size) for index in indices]
    if not op.batch and not x.batched:
        return [move_axis(op(x.value, *places), op.axis, 0)]
    return [Gather(op.axis + 1, op.batch + 1)(spread_over(x, size), *places)]


@batch_rule.register
def _scatter(op: Scatter, size: int, x: Lane, updates: Lane, *indices: Lane) -> Results:
    arrays = spread_over(x, size), spread_over(updates, size)
    if not op.batch and not any(index.batched for index in indices):
        return [replace(op, axis=op.axis + 1)(*arrays, *(index.value for index in indices))]
    places = [spread_over(index, size) for index in indices]
    return [Scatter(op.axis + 1, op.batch + 1, op.mode)(*arrays, *places)]


@batch_rule.register
def _dynamic_slice(op: DynamicSlice, size: int, x: Lane, *starts: Lane) -> Results:
    values = [start.value for start in starts]
    if any(start.batched for start in starts):
        indices = positions(op.axes, op.shape(x.value.shape[x.batched :]), values)
        return _gather(Gather(op.axes[0]), size, x, *(Lane(index, True) for index in indices))
    return [replace(op, axes=tuple(axis + 1 for axis in op.axes))(x.value, *values)]


@batch_rule.register
def _dynamic_update(op: DynamicUpdate, size: int, x: Lane, update: Lane, *starts: Lane) -> Results:
    values = [start.value for start in starts]
    if any(start.batched for start in starts):
        indices = positions(op.axes, update.value.shape[update.batched :], values)
        scatter = Scatter(op.axes[0], 0, op.mode)
        return _scatter(scatter, size, x, update, *(Lane(index, True) for index in indices))
    arrays = spread_over(x, size), spread_over(update, size)
    return [replace(op, axes=tuple(axis + 1 for axis in op.axes))(*arrays, *values)]


@batch_rule.register
def _overwrite(op: Overwrite, size: int, x: Lane, update: Lane) -> Results:
    return [Overwrite(((0, size), *op.box))(spread_over(x, size), spread_over(update, size))]


@batch_rule.register
def _search(op: Search, size: int, ordered: Lane, x: Lane) -> Results:
    return None if ordered.batched else [op(ordered.value, x.value)]


@batch_rule.register
def _insist(op: Insist, size: int, holds: Lane, x: Lane) -> Results:
    return [Lane(op(holds.value, x.value), x.batched)]
