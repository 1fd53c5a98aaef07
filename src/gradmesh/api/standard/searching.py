"""Searching and sorting."""

from typing import Any, Literal

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.lengths.symbolic import capacity, value as value_for
from gradmesh.api.operands import as_axis, cast, common_dtype, promoted, shape_of, value_of
from gradmesh.api.scope import known
from gradmesh.api.sharding.relayout import relayout
from gradmesh.api.standard import statistics
from gradmesh.api.standard.compile_when_large import fused
from gradmesh.api.standard.creation import zeros_like
from gradmesh.api.standard.elementwise import minimum
from gradmesh.api.standard.indexing import dynamic_slice, take
from gradmesh.api.standard.manipulation import concat, flat
from gradmesh.backends.eager.execute import FUSED_SIZE
from gradmesh.ir import BOOL, INDEX, Value, current_builder
from gradmesh.layout import UNPLACED, Layout
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import StopGradient, convert
from gradmesh.primitives.arrays.gather_scatter import Gather
from gradmesh.primitives.arrays.layout_constraints import LayoutLike
from gradmesh.primitives.arrays.movement import Flip, iota
from gradmesh.primitives.arrays.sorting import Search, Sort
from gradmesh.primitives.precision import working

# A block that is read twice fits in the first cache.
_BLOCK = 4096
# A search costs as much as comparing with hundreds of members, but one kernel holds only about
# 700 operations, four for each member.
_FEW = 128


def _wide(x: ArrayLike) -> Value:
    return cast(x, working(common_dtype(x)))


def _first_extreme(extreme: Any, x: ArrayLike, axis: int | None, keepdims: bool) -> Array:
    value, constant = StopGradient()(_wide(x)), known(value_of(x))
    # Cutting a split axis into blocks would move its shards.
    is_whole = constant is not None and constant.layout.is_replicated
    is_flat = axis is None or (value.ndim == 1 and axis in (0, -1))
    if is_whole and is_flat and value.type.size >= 16 * _BLOCK:
        return _by_blocks(extreme, Array(flat(value))).reshape((1,) * value.ndim * keepdims)
    if axis is None:
        position = _first_extreme(extreme, Array(flat(value)), 0, False)
        return position.reshape((1,) * value.ndim * keepdims)
    axis = as_axis(axis, value.ndim)
    if not value.shape[axis]:
        raise ValueError(f"the position of an extreme needs elements, got shape {value.shape}")
    best = value_of(extreme(Array(value), axis, keepdims=True))
    hits = scalar.bitwise_or(scalar.equal(value, best), scalar.not_equal(value, value))
    # Narrow positions fit twice as many lanes in a vector.
    beyond = capacity(value.shape[axis])
    narrow = np.dtype(np.int32) if beyond < 2**31 else INDEX
    places = scalar.where(hits, convert(iota(value.shape, axis), narrow), beyond)
    return Array(cast(statistics.min(Array(places), axis, keepdims=keepdims), INDEX))


def _by_blocks(extreme: Any, x: Array) -> Array:
    """One pass finds the first block that holds the extreme, and only that is read again."""
    last = len(x) - _BLOCK
    blocks = x[: len(x) // _BLOCK * _BLOCK].reshape(-1, _BLOCK)
    peaks = concat([extreme(blocks, 1), extreme(x[last:], keepdims=True)])
    start = minimum(_first_extreme(extreme, peaks, 0, False) * _BLOCK, last)
    return start + _first_extreme(extreme, dynamic_slice(x, start, _BLOCK), 0, False)


def _search(extreme: Any, x: ArrayLike, axis: int | None, keepdims: bool) -> Array:
    axis = None if axis in (0, -1) and not np.ndim(x) else axis
    search = fused(lambda x: _first_extreme(extreme, x, axis, keepdims))
    if isinstance(x, Array) and current_builder() is None and (axis is None or x.ndim == 1):
        mesh = x.layout.mesh
        if mesh.is_local and mesh.backend == "native" and x.size >= FUSED_SIZE:
            # The threads of one process share the whole array, so this moves nothing.
            position: Array = relayout(search(relayout(x, UNPLACED)), Layout([], mesh))
            return position
    return search(x)


def argmax(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The position of the first largest element."""
    return _search(statistics.max, x, axis, keepdims)


def argmin(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The position of the first smallest element."""
    return _search(statistics.min, x, axis, keepdims)


def _sorted(x: ArrayLike, axis: int | None, descending: bool, positions: bool) -> Value:
    value = flat(_wide(x)) if axis is None else _wide(x)
    axis = as_axis(axis or 0, value.ndim)
    if not descending:
        return LayoutLike()(Sort(axis, positions)(value), value)
    # Sorting the reverse, and reversing that, keeps equal elements in their order.
    result = Flip(axis)(Sort(axis, positions)(Flip(axis)(value)))
    return LayoutLike()(
        scalar.subtract(value_for(value.shape[axis] - 1), result) if positions else result, value
    )


def sort(
    x: ArrayLike, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Array:
    """The elements in order along an axis. NaN counts as the largest."""
    return Array(convert(_sorted(x, axis, descending, positions=False), common_dtype(x)))


def argsort(
    x: ArrayLike, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Array:
    """The positions that sort an axis. Equal elements always keep their order."""
    return Array(_sorted(x, axis, descending, positions=True))


def searchsorted(
    x1: ArrayLike,
    x2: ArrayLike,
    /,
    side: Literal["left", "right"] = "left",
    *,
    sorter: ArrayLike = None,
) -> Array:
    """Where each element of `x2` would go in the sorted vector `x1`."""
    if side not in ("left", "right") or len(shape_of(x1)) != 1:
        raise ValueError(
            f"searchsorted needs a vector and 'left' or 'right', got {np.shape(x1)}, {side!r}"
        )
    ordered, values = promoted(x1 if sorter is None else take(x1, sorter), x2)
    return Array(Search(side)(_wide(Array(ordered)), _wide(Array(values))))


@fused
def isin(x1: ArrayLike, x2: ArrayLike, /, *, invert: bool = False) -> Array:
    """Whether each element of `x1` is among those of `x2`."""
    values, members = (_wide(Array(x)) for x in promoted(x1, x2))
    # Sorting also gathers split members at once, which else would come one at a time.
    ordered = Sort(0)(flat(members))
    if isinstance(members.type.size, int) and members.type.size <= _FEW:
        hits = [Array(values) == member for member in Array(ordered)]
        hits.append(zeros_like(Array(values), BOOL))
        # Pairs of pairs keep the expression shallow enough to be one kernel.
        while len(hits) > 1:
            hits = [*hits[2:], hits[0] | hits[1]]
        return hits[0] ^ invert
    places, last = Search("left")(ordered, values), value_for(ordered.shape[0] - 1)
    hit = scalar.equal(Gather(0)(ordered, scalar.minimum(places, last)), values)
    hit = scalar.bitwise_and(hit, scalar.less_equal(places, last))
    return Array(scalar.bitwise_invert(hit) if invert else hit)
