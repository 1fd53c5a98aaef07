"""Reading and writing where a traced mask is true.

x[m] = 2 * y[m]   ->   x = where(m, 2 * y, x)
"""

import math

from gradmesh.api.lengths.bounded import (
    Axis,
    aligned,
    as_shape,
    axes_of,
    bounded,
    data_of,
    guarded,
    masked,
    ranks,
)
from gradmesh.api.lengths.integers import assume
from gradmesh.api.lengths.symbolic import capacity
from gradmesh.ir import INDEX, Value
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.gather_scatter import Gather
from gradmesh.primitives.arrays.movement import broadcast_to, iota, reshape
from gradmesh.primitives.arrays.reduction import reduce


def _with_mask(x: Value, mask: Value, first: int) -> tuple[Value, Value]:
    """`x` held as the mask is, and the mask's data, which is false in the padding."""
    labels = [range(x.ndim), range(first, first + mask.ndim)]
    (x, mask), _ = aligned([x, mask], labels)
    return x, masked(mask, False)


def _selection(x: Value, marks: Value, first: int) -> Value:
    data, axes, stop = data_of(x), axes_of(x), first + marks.ndim
    count = reduce("add", convert(marks, INDEX), range(marks.ndim))
    most = math.prod(map(capacity, x.shape[first:stop]))
    axes[first:stop] = [Axis(assume(count, 0, most), reshape(marks, (marks.type.size,)))]
    data = reshape(data, (*data.shape[:first], marks.type.size, *data.shape[stop:]))
    return guarded(bounded(data, axes), [first])


def read_where(x: Value, mask: Value, first: int) -> Value:
    """`x[mask]`, for a mask of the axes from `first` on."""
    return _selection(*_with_mask(x, mask, first), first)


def write_where(x: Value, mask: Value, first: int, update: Value) -> Value:
    """`x` after `x[mask] = update`."""
    x, marks = _with_mask(x, mask, first)
    old = _selection(x, marks, first)
    update = broadcast_to(update, old.shape)
    chosen = axes_of(old)[first].chosen
    assert chosen is not None
    # Each other axis is held as in `x`, which packs both where they differ.
    own: list[int | None] = [a if a < first else a + mask.ndim - 1 for a in range(update.ndim)]
    is_in_place = axes_of(update)[first] == axes_of(old)[first]
    own[first] = -1 if is_in_place else None
    (x, update), _ = aligned([x, update], [range(x.ndim), own])
    new = data_of(update) if is_in_place else Gather(first)(data_of(update), ranks(chosen))
    data = data_of(x)
    marks = reshape(marks, (*marks.shape, *[1] * (x.ndim - first - mask.ndim)))
    return bounded(scalar.where(marks, reshape(new, data.shape), data), axes_of(x))


def positions_where(mask: Value) -> list[Value]:
    """NumPy's `nonzero`."""
    shape = as_shape(mask.shape)
    return [read_where(broadcast_to(iota(shape, a), shape), mask, 0) for a in range(mask.ndim)]
