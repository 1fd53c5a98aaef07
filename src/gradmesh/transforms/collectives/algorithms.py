"""Each collective as steps in which devices hand arrays to each other.

Data crosses between two processes once: devices of one process combine it before, or pass it on
after. Sums are taken in one order everywhere, so all replicas get the same bits.

Each process groups its collectives into rounds on its own. So that messages keep their order
however that goes, every collective crosses in its second step, and only `crosses_twice` again.
"""

import functools
import itertools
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


class _Member:
    """A device's view of its group. `share` is the number of devices in a process."""

    def __init__(self, group: Sequence[int], device: int, share: int) -> None:
        self.group, self.device = group, device
        teams: dict[int, list[int]] = {}
        for member in group:
            teams.setdefault(member // share, []).append(member)
        self.teams = list(teams.values())
        self.team = teams[device // share]
        self.mates = [member for member in self.team if member != device]
        self._seats = {member: seat for team in self.teams for seat, member in enumerate(team)}

    def delegate(self, member: int, team: Sequence[int]) -> int:
        """The device of a team that deals with a member. In its own team that is itself."""
        return team[self._seats[member] % len(team)]

    @functools.cached_property
    def clients(self) -> list[int]:
        """The devices of other processes that this one deals with."""
        served = (m for m in self.group if self.delegate(m, self.team) == self.device)
        return [member for member in served if member != self.device]

    @functools.cached_property
    def agents(self) -> list[int]:
        """The devices of other processes that deal with this one."""
        return [self.delegate(self.device, team) for team in self.teams if team is not self.team]


def _trade(
    sent: Sequence[tuple[int, Value]], wanted: dict[int, ArrayType]
) -> Steps[dict[int, Value]]:
    return dict(zip(wanted, (yield Trade(sent, list(wanted.items()))), strict=True))


def _combine(op: str, terms: Values) -> Value:
    wide = [convert(term, working(term.dtype)) for term in terms]
    return convert(functools.reduce(SCALAR_OPS[op], wide), terms[0].dtype)


def _all_gather(x: Value, own: _Member, axis: int, lengths: Sequence[int]) -> Steps[Value]:
    types = {member: resized(x.type, axis, n) for member, n in zip(own.group, lengths, strict=True)}
    parts = {own.device: x}
    if own.agents:
        yield Trade()
        parts |= yield from _trade([(a, x) for a in own.agents], {c: types[c] for c in own.clients})
    held = [parts[member] for member in own.group if member in parts]
    lacking = [member for member in own.group if member not in parts]
    arrived = yield Trade(
        list(itertools.product(own.mates, held)),
        [(own.delegate(member, own.team), types[member]) for member in lacking],
    )
    parts.update(zip(lacking, arrived, strict=True))
    return concatenate([parts[member] for member in own.group], axis)


def _reduce_scatter(
    x: Value, own: _Member, op: str, axis: int, lengths: Sequence[int]
) -> Steps[Value]:
    ends = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    spans = dict(zip(own.group, ends, strict=True))
    terms = yield from _trade([(mate, x) for mate in own.mates], dict.fromkeys(own.mates, x.type))
    terms[own.device] = x

    def subtotal(member: int) -> Value:
        return _combine(op, [crop_axis(terms[mate], axis, *spans[member]) for mate in own.team])

    part = subtotal(own.device)
    if not own.agents:
        return part
    sent = [(client, subtotal(client)) for client in own.clients]
    parts = {own.device: part} | (yield from _trade(sent, dict.fromkeys(own.agents, part.type)))
    return _combine(op, [parts[own.delegate(own.device, team)] for team in own.teams])


def _reduce_among(x: Value, device: int, members: Sequence[int], op: str) -> Steps[Value]:
    others = [member for member in members if member != device]
    terms = yield from _trade([(other, x) for other in others], dict.fromkeys(others, x.type))
    return _combine(op, [terms.get(member, x) for member in members])


def _spans(group: Sequence[int], share: int) -> bool:
    return min(group) // share != max(group) // share


def crosses_twice(op: Collective, types: Sequence[ArrayType], share: int) -> bool:
    if not isinstance(op, AllReduce) or not _spans(op.group, share):
        return False
    return divides(types[0].nbytes, op.algorithm, len(op.group), "processes")


def _all_reduce(x: Value, own: _Member, op: AllReduce, is_divided: bool) -> Steps[Value]:
    if is_divided:
        lengths = box_shape(cuts(x.type.size, (len(own.group),)))
        part = yield from _reduce_scatter(reshape(x, (x.type.size,)), own, op.op, 0, lengths)
        return reshape((yield from _all_gather(part, own, 0, lengths)), x.shape)
    x = yield from _reduce_among(x, own.device, own.team, op.op)
    if not own.agents:
        return x
    if own.device == own.team[0]:
        x = yield from _reduce_among(x, own.device, [team[0] for team in own.teams], op.op)
        yield Trade([(mate, x) for mate in own.mates])
        return x
    yield Trade()
    return (yield Trade(wanted=[(own.team[0], x.type)]))[0]


def steps(op: Collective, operands: Values, device: int, share: int) -> Steps[list[Value]]:
    """One device's part in a collective, where each process has `share` consecutive devices."""
    if isinstance(op, Exchange):
        if _spans(op.group, share):
            yield Trade()
        sent = list(zip(op.targets, operands, strict=True))
        return list((yield Trade(sent, list(zip(op.sources, op.received, strict=True)))))
    own, (x,) = _Member(op.group, device, share), operands
    if isinstance(op, AllGather):
        return [(yield from _all_gather(x, own, op.axis, op.lengths))]
    if isinstance(op, ReduceScatter):
        return [(yield from _reduce_scatter(x, own, op.op, op.axis, op.lengths))]
    assert isinstance(op, AllReduce)
    is_divided = divides(
        x.type.nbytes, op.algorithm, len(op.group), "processes" if own.agents else "threads"
    )
    return [(yield from _all_reduce(x, own, op, is_divided))]
