"""Each collective within one process, as steps in which devices hand arrays to each other.

Sums are taken in rank order everywhere, so all replicas get the same bits.
"""

import functools
from collections.abc import Generator, Sequence
from typing import NamedTuple

from gradmesh.ir import ArrayType, Value, Values
from gradmesh.layout import box_shape, cuts
from gradmesh.primitives.arrays.elementwise import SCALAR_OPS, convert
from gradmesh.primitives.arrays.movement import reshape
from gradmesh.primitives.arrays.window import concatenate, crop_axis
from gradmesh.primitives.communication.collectives import (
    AllGather,
    AllReduce,
    Collective,
    Exchange,
    ReduceScatter,
    divides,
    resized,
)
from gradmesh.primitives.precision import working


class Trade(NamedTuple):
    """What a device sends and wants, by peer. Between two devices, arrays pair up in order."""

    sent: Sequence[tuple[int, Value]] = ()
    wanted: Sequence[tuple[int, ArrayType]] = ()


# All members of a group take the same number of steps. Each step gets the arrays that it wanted.
type Steps[T] = Generator[Trade, Values, T]


def _from_all(x: Value, device: int, types: dict[int, ArrayType]) -> Steps[list[Value]]:
    """Each member's array, in rank order."""
    wanted = {member: type for member, type in types.items() if member != device}
    arrived = yield Trade([(member, x) for member in wanted], list(wanted.items()))
    theirs = dict(zip(wanted, arrived, strict=True))
    return [theirs.get(member, x) for member in types]


def _combine(op: str, terms: Values) -> Value:
    wide = [convert(term, working(term.dtype)) for term in terms]
    return convert(functools.reduce(SCALAR_OPS[op], wide), terms[0].dtype)


def _all_gather(
    x: Value, device: int, group: Sequence[int], axis: int, lengths: Sequence[int]
) -> Steps[Value]:
    types = {member: resized(x.type, axis, n) for member, n in zip(group, lengths, strict=True)}
    return concatenate((yield from _from_all(x, device, types)), axis)


def _reduce_scatter(
    x: Value, device: int, group: Sequence[int], op: str, axis: int, lengths: Sequence[int]
) -> Steps[Value]:
    rank = group.index(device)
    start = sum(lengths[:rank])
    terms = yield from _from_all(x, device, dict.fromkeys(group, x.type))
    return _combine(op, [crop_axis(term, axis, start, start + lengths[rank]) for term in terms])


def _all_reduce(x: Value, device: int, op: AllReduce) -> Steps[Value]:
    group = op.group
    if len(group) == 1 or not divides(x.type.nbytes, op.algorithm, len(group), "threads"):
        return _combine(op.op, (yield from _from_all(x, device, dict.fromkeys(group, x.type))))
    lengths = box_shape(cuts(x.type.size, (len(group),)))
    part = yield from _reduce_scatter(reshape(x, (x.type.size,)), device, group, op.op, 0, lengths)
    return reshape((yield from _all_gather(part, device, group, 0, lengths)), x.shape)


def steps(op: Collective, operands: Values, device: int) -> Steps[list[Value]]:
    """One device's part in a collective."""
    if isinstance(op, Exchange):
        sent = list(zip(op.targets, operands, strict=True))
        return list((yield Trade(sent, list(zip(op.sources, op.received, strict=True)))))
    (x,) = operands
    if isinstance(op, AllGather):
        return [(yield from _all_gather(x, device, op.group, op.axis, op.lengths))]
    if isinstance(op, ReduceScatter):
        return [(yield from _reduce_scatter(x, device, op.group, op.op, op.axis, op.lengths))]
    assert isinstance(op, AllReduce)
    return [(yield from _all_reduce(x, device, op))]
