"""Reshaping an array whose lengths are found at run time.

[n, 3] -> [3 n]   moves nothing, since the padding stays behind all the elements
[3, n] -> [3 n]   leaves the padding between them, and marks which positions count
"""

import functools
import itertools
import math
from collections.abc import Sequence

from gradmesh.api.lengths.bounded import (
    Axis,
    as_shape,
    axes_of,
    bounded,
    data_of,
    guarded,
    packed,
    resized,
    with_length,
)
from gradmesh.api.lengths.integers import has_symbols
from gradmesh.api.lengths.symbolic import Integer, capacity, value
from gradmesh.ir import Shape, Value
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.gather_scatter import Gather
from gradmesh.primitives.arrays.movement import broadcast_to, full, iota, reshape, reshape_groups

type Groups = list[tuple[list[int], list[int]]]


def groups(old: Shape, new: Shape) -> Groups:
    """As `reshape_groups`. Axes that are not known to match make one group, in the middle."""
    if not has_symbols((old, new)):
        return reshape_groups(old, new)
    sources, targets = ([a for a, n in enumerate(shape) if n != 1] for shape in (old, new))

    def matched() -> Groups:
        for p, q in itertools.product(range(1, len(sources) + 1), range(1, len(targets) + 1)):
            if math.prod(old[a] for a in sources[:p]) == math.prod(new[a] for a in targets[:q]):
                group = sorted(sources[:p]), sorted(targets[:q])
                del sources[:p], targets[:q]
                return [group, *matched()]
        return []

    front = matched()
    sources.reverse()
    targets.reverse()
    back = matched()
    return [*front, *[(sources[::-1], targets[::-1])] * bool(sources or targets), *back[::-1]]


def _joined(axes: Sequence[Axis], room: Shape) -> Axis:
    if len(axes) == 1:
        return axes[0]
    length = math.prod(as_shape(axis.length for axis in axes))
    if not axes or (axes[0].chosen is None and all(axis.is_fixed for axis in axes[1:])):
        return Axis(length)
    counts = [axis.counts(room, a) for a, axis in enumerate(axes) if not axis.is_fixed]
    chosen = broadcast_to(functools.reduce(scalar.bitwise_and, counts), room)
    return Axis(length, reshape(chosen, (math.prod(room),)))


def _divided(x: Value, position: int, lengths: Shape) -> Value:
    """The array with several axes, or none, in place of one."""
    x = with_length(x, position, math.prod(lengths))
    if len(lengths) == 1:
        return x
    x = packed(x, [position])
    data, axes, room = data_of(x), axes_of(x), tuple(map(capacity, lengths))
    before, after = data.shape[:position], data.shape[position + 1 :]
    axes[position : position + 1] = map(Axis, lengths)
    if not has_symbols(lengths[1:]):
        data = resized(data, (*before, math.prod(room), *after))
        return bounded(reshape(data, (*before, *room, *after)), axes)
    strides: list[Integer] = [math.prod(lengths[axis + 1 :]) for axis in range(len(room))]
    terms = [scalar.multiply(iota(room, a), value(stride)) for a, stride in enumerate(strides)]
    return guarded(bounded(Gather(position)(data, functools.reduce(scalar.add, terms)), axes))


def reshaped(x: Value, shape: Shape) -> Value:
    if 0 in x.shape and 0 in shape:
        return full(x.type.with_shape(shape), 0)
    data, own, found = data_of(x), axes_of(x), groups(x.shape, shape)
    rooms = [tuple(data.shape[a] for a in sources) for sources, _ in found]
    joined = [
        _joined([own[a] for a in sources], room)
        for (sources, _), room in zip(found, rooms, strict=True)
    ]
    x = bounded(reshape(data, tuple(map(math.prod, rooms))), joined)
    for position, (_, targets) in reversed(list(enumerate(found))):
        x = _divided(x, position, tuple(shape[a] for a in targets))
    pairs = zip(axes_of(x), data_of(x).shape, strict=True)
    axes = [(Axis(1), 1) if length == 1 else next(pairs) for length in shape]
    return bounded(reshape(data_of(x), tuple(n for _, n in axes)), [axis for axis, _ in axes])
