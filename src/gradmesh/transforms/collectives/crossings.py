"""One device's part in a collective that spans processes: before, in and after the transfer.

    s = AllReduce(x)   ->   t = AllReduce(x) in the process; u = AllReduce(t) among the leaders
                            s = Exchange(u) in the process

Data crosses between two processes once: one device of each, its leader, sends what its team has
combined, and passes on what comes.
"""

import functools
import itertools
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace

from gradmesh.ir import Value, Values, bind
from gradmesh.layout.groups import teams_of
from gradmesh.primitives.arrays.window import concatenate, crop_axis
from gradmesh.primitives.communication.collectives import (
    AllGather,
    AllReduce,
    Collective,
    Exchange,
    ReduceScatter,
)

# It emits what comes before the transfer, yields that, gets its results, and emits the rest.
type Crossing = Generator[tuple[Collective, Values] | None, Values, Values]


@functools.lru_cache(maxsize=256)
def _leaders(group: tuple[int, ...], share: int) -> tuple[int, ...]:
    return tuple(team[0] for team in teams_of(group, share).values())


def crosses(op: object, share: int) -> bool:
    return isinstance(op, Collective) and len(teams_of(op.group, share)) > 1


def _reordered(x: Value, axis: int, lengths: dict[int, int], order: Sequence[int]) -> Value:
    """An array of one piece for each member, with the pieces in another order."""
    if list(lengths) == list(order):
        return x
    spans = dict(zip(lengths, _spans(list(lengths.values())), strict=True))
    return concatenate([crop_axis(x, axis, *spans[member]) for member in order], axis)


def _spans(lengths: Sequence[int]) -> Iterator[tuple[int, int]]:
    return itertools.pairwise(itertools.accumulate(lengths, initial=0))


class Member:
    """One device's part in a collective. Every device emits as many local collectives."""

    def __init__(self, op: Collective, device: int, share: int) -> None:
        self.op, self.device, self.share = op, device, share
        self.teams, self.leaders = teams_of(op.group, share), _leaders(op.group, share)
        self.team = self.teams[device // share]
        self.sends = device == self.team[0] and len(self.teams) > 1

    def local(self, op: Collective, x: Value) -> Value:
        return replace(op, group=self.team)(x) if self.share > 1 else x

    def _exchange(self, sent: Sequence[tuple[int, Value]], wanted: dict[int, Value]) -> Values:
        """`wanted` holds anything of the right type, by source."""
        targets, types = tuple(t for t, _ in sent), tuple(x.type for x in wanted.values())
        op = Exchange(self.op.dims, self.team, targets, (*wanted,), types, timeout=self.op.timeout)
        return bind(op, *(x for _, x in sent)) if self.share > 1 else []

    def handed_out(
        self, leader: int, x: Value, like: Value, axis: int = 0, lengths: Sequence[int] = ()
    ) -> Value:
        """The leader's `x`, or with `lengths` this device's piece of it."""
        if self.device != leader:
            return self._exchange([], {leader: like})[0]
        shares = [crop_axis(x, axis, *span) for span in _spans(lengths)] or [x] * len(self.team)
        pairs = dict(zip(self.team, shares, strict=True))
        self._exchange([(mate, x) for mate, x in pairs.items() if mate != leader], {})
        return pairs[leader]

    def _team_lengths(self, lengths: dict[int, int]) -> tuple[int, ...]:
        return tuple(sum(lengths[member] for member in team) for team in self.teams.values())

    def all_reduce(self, op: AllReduce, x: Value) -> Crossing:
        x = self.local(op, x)
        (x,) = (yield (replace(op, group=self.leaders), [x]) if self.sends else None) or [x]
        return [self.handed_out(self.team[0], x, x)]

    def reduce_scatter(self, op: ReduceScatter, x: Value, result: Value) -> Crossing:
        lengths = dict(zip(op.group, op.lengths, strict=True))
        x = self.local(AllReduce(op.dims, op.group, op.op, timeout=op.timeout), x)
        across = None
        if self.sends:
            x = _reordered(x, op.axis, lengths, [*itertools.chain(*self.teams.values())])
            totals, rank = self._team_lengths(lengths), self.leaders.index(self.device)
            across = replace(op, group=self.leaders, lengths=totals, rank=rank), [x]
        (x,) = (yield across) or [x]
        pieces = [lengths[mate] for mate in self.team]
        return [self.handed_out(self.team[0], x, result, op.axis, pieces)]

    def all_gather(self, op: AllGather, x: Value, result: Value) -> Crossing:
        lengths = dict(zip(op.group, op.lengths, strict=True))
        x = self.local(replace(op, lengths=tuple(lengths[mate] for mate in self.team)), x)
        if self.sends:
            (x,) = yield replace(op, group=self.leaders, lengths=self._team_lengths(lengths)), [x]
            by_team = {member: lengths[member] for team in self.teams.values() for member in team}
            x = _reordered(x, op.axis, by_team, op.group)
        else:
            yield None
        return [self.handed_out(self.team[0], x, result)]

    def broadcast(self, op: Exchange, root: int, operands: Values, results: Values) -> Crossing:
        if len(op.group) == 1:
            yield None
            return self._exchange([], {})
        x, leader = [*operands, *results][0], root if root in self.team else self.team[0]
        home = root // self.share
        group = tuple(root if other // self.share == home else other for other in self.leaders)
        across = replace(op, group=group, targets=()), operands[:1]
        (x,) = (yield across if self.device == leader and len(group) > 1 else None) or [x]
        return [self.handed_out(leader, x, x)][: len(results)]

    def exchange(self, op: Exchange, operands: Values, results: Values) -> Crossing:
        sent = list(zip(op.targets, operands, strict=True))
        wanted = dict(zip(op.sources, results, strict=True))
        near = {source: x for source, x in wanted.items() if source in self.team}
        local = self._exchange([(t, x) for t, x in sent if t in self.team], near)
        sent = [(target, x) for target, x in sent if target not in self.team]
        far = {source: x.type for source, x in wanted.items() if source not in near}
        targets = tuple(target for target, _ in sent)
        across = replace(op, targets=targets, sources=(*far,), received=(*far.values(),))
        remote = yield (across, [x for _, x in sent]) if sent or far else None
        arrived = dict(zip([*near, *far], [*local, *remote], strict=True))
        return [arrived[source] for source in op.sources]

    def crossing(self, operands: Values, results: Values) -> Crossing:
        """`results` are those of the original equation, and give only their types."""
        match op := self.op:
            case AllReduce():
                return self.all_reduce(op, *operands)
            case ReduceScatter():
                return self.reduce_scatter(op, *operands, *results)
            case AllGather():
                return self.all_gather(op, *operands, *results)
        assert isinstance(op, Exchange)
        if op.root is None:
            return self.exchange(op, operands, results)
        return self.broadcast(op, op.root, operands, results)
