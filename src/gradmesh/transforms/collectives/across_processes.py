"""Collectives that span processes, as transfers with local collectives before and after them.

    s = AllReduce(x); y = Dot(a, b); z = s * y
    ->   t = AllReduce(x) in the process; ticket = Remote(t); y = Dot(a, b); s = Remote(ticket)
         s = Exchange(s) in the process; z = s * y

Data crosses between two processes once: one device of each, its leader, sends what its team has
combined, and passes on what comes. A transfer starts where its collective stood, and is awaited
when costly work needs it; cheap work that needs it is put off. Small transfers with no work to
overlap share one call of the runtime. All local devices start and await theirs in the same order.
"""

import functools
import itertools
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gradmesh.ir import Builder, Environment, Equation, Program, Value, Values, bind, building
from gradmesh.ir.source_lines import source_line
from gradmesh.primitives.arrays.window import concatenate, crop_axis
from gradmesh.primitives.communication.collectives import (
    AllGather,
    AllReduce,
    Collective,
    Exchange,
    ReduceScatter,
)
from gradmesh.primitives.communication.messages import Part, Remote
from gradmesh.transforms.collectives.halos_last import halos_last

# Cheap work on fewer elements takes less time than a second call of the runtime.
OVERLAPPED_SIZE = 1 << 15
# A transfer of this size is awaited on its own, so that work which needs only it need not wait.
SEPARATE_BYTES = 1 << 16

# It emits what comes before the transfer, yields that, gets its results, and emits the rest.
type Crossing = Generator[tuple[Collective, Values] | None, Values, Values]


@functools.lru_cache(maxsize=256)
def _teams(group: tuple[int, ...], share: int) -> dict[int, tuple[int, ...]]:
    """The members in each process, in the order of their first ranks."""
    teams: dict[int, list[int]] = {}
    for member in group:
        teams.setdefault(member // share, []).append(member)
    return {process: tuple(team) for process, team in teams.items()}


@functools.lru_cache(maxsize=256)
def _leaders(group: tuple[int, ...], share: int) -> tuple[int, ...]:
    return tuple(team[0] for team in _teams(group, share).values())


def crosses(op: object, share: int) -> bool:
    return isinstance(op, Collective) and len(_teams(op.group, share)) > 1


def _reordered(x: Value, axis: int, lengths: dict[int, int], order: Sequence[int]) -> Value:
    """An array of one piece for each member, with the pieces in another order."""
    if list(lengths) == list(order):
        return x
    spans = dict(zip(lengths, _spans(list(lengths.values())), strict=True))
    return concatenate([crop_axis(x, axis, *spans[member]) for member in order], axis)


def _spans(lengths: Sequence[int]) -> Iterator[tuple[int, int]]:
    return itertools.pairwise(itertools.accumulate(lengths, initial=0))


class _Member:
    """One device's part in a collective. Every device emits as many local collectives."""

    def __init__(self, op: Collective, device: int, share: int) -> None:
        self.op, self.device, self.share = op, device, share
        self.teams, self.leaders = _teams(op.group, share), _leaders(op.group, share)
        self.team = self.teams[device // share]
        self.sends = device == self.team[0] and len(self.teams) > 1

    def _local(self, op: Collective, x: Value) -> Value:
        return replace(op, group=self.team)(x) if self.share > 1 else x

    def _exchange(self, sent: Sequence[tuple[int, Value]], wanted: dict[int, Value]) -> Values:
        """`wanted` holds anything of the right type, by source."""
        targets, types = tuple(t for t, _ in sent), tuple(x.type for x in wanted.values())
        op = Exchange(self.op.dims, self.team, targets, (*wanted,), types, timeout=self.op.timeout)
        return bind(op, *(x for _, x in sent)) if self.share > 1 else []

    def _handed_out(self, leader: int, shares: Values, like: Value) -> Value:
        """The leader has an array for each of its team."""
        if self.device != leader:
            return self._exchange([], {leader: like})[0]
        pairs = dict(zip(self.team, shares, strict=True))
        self._exchange([(mate, x) for mate, x in pairs.items() if mate != leader], {})
        return pairs[leader]

    def _team_lengths(self, lengths: dict[int, int]) -> tuple[int, ...]:
        return tuple(sum(lengths[member] for member in team) for team in self.teams.values())

    def all_reduce(self, op: AllReduce, x: Value) -> Crossing:
        x = self._local(op, x)
        (x,) = (yield (replace(op, group=self.leaders), [x]) if self.sends else None) or [x]
        return [self._handed_out(self.team[0], [x] * len(self.team), x)]

    def reduce_scatter(self, op: ReduceScatter, x: Value, result: Value) -> Crossing:
        lengths = dict(zip(op.group, op.lengths, strict=True))
        x = self._local(AllReduce(op.dims, op.group, op.op, timeout=op.timeout), x)
        across = None
        if self.sends:
            x = _reordered(x, op.axis, lengths, [*itertools.chain(*self.teams.values())])
            totals, rank = self._team_lengths(lengths), self.leaders.index(self.device)
            across = replace(op, group=self.leaders, lengths=totals, rank=rank), [x]
        (x,) = (yield across) or [x]
        spans = _spans([lengths[mate] for mate in self.team] * (self.device == self.team[0]))
        return [self._handed_out(self.team[0], [crop_axis(x, op.axis, *s) for s in spans], result)]

    def all_gather(self, op: AllGather, x: Value, result: Value) -> Crossing:
        lengths = dict(zip(op.group, op.lengths, strict=True))
        x = self._local(replace(op, lengths=tuple(lengths[mate] for mate in self.team)), x)
        if self.sends:
            (x,) = yield replace(op, group=self.leaders, lengths=self._team_lengths(lengths)), [x]
            by_team = {member: lengths[member] for team in self.teams.values() for member in team}
            x = _reordered(x, op.axis, by_team, op.group)
        else:
            yield None
        return [self._handed_out(self.team[0], [x] * len(self.team), result)]

    def broadcast(self, op: Exchange, root: int, operands: Values, results: Values) -> Crossing:
        if len(op.group) == 1:
            yield None
            return self._exchange([], {})
        x, leader = [*operands, *results][0], root if root in self.team else self.team[0]
        home = root // self.share
        group = tuple(root if other // self.share == home else other for other in self.leaders)
        across = replace(op, group=group, targets=()), operands[:1]
        (x,) = (yield across if self.device == leader and len(group) > 1 else None) or [x]
        return [self._handed_out(leader, [x] * len(self.team), x)][: len(results)]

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


class _Begun(NamedTuple):
    equation: Equation
    crossing: Crossing
    part: Part | None
    operands: Values


@dataclass
class _Batch:
    """Transfers that share a call of the runtime. They have a ticket once they have started."""

    members: list[_Begun]
    ticket: Values | None = None


class _Device:
    def __init__(self, program: Program, id: int, share: int) -> None:
        self.program, self._id, self._share = program, id, share
        self.builder = Builder()
        inputs = list(map(self.builder.input, program.input_types))
        self.values = Environment[Value](program.inputs, inputs)
        self._batches: deque[_Batch] = deque()
        self.finished = 0
        # The number of batches that must have finished before each value exists.
        self._needs: dict[Value, int] = {}
        self._put_off: dict[int, list[Equation]] = {}

    @property
    def begun(self) -> int:
        return self.finished + len(self._batches)

    def need(self, equation: Equation) -> int:
        if equation.op.has_effects and not isinstance(equation.op, Collective):
            return self.begun
        return max([self._needs.get(x, 0) for x in equation.operands], default=0)

    def _before_waiting(self, equations: Sequence[Equation]) -> Iterator[Equation | None]:
        """The equations that run before the last batch is awaited, and then None if it is."""
        blocked: set[Value] = set()
        for equation in equations:
            if self.need(equation) < self.begun and blocked.isdisjoint(equation.operands):
                yield equation
            elif equation.op.cheap:
                blocked.update(equation.results)
            else:
                yield None
                return

    def is_awaited(self, work: Sequence[Equation], last: Equation | None) -> bool:
        return last is None or None in self._before_waiting([*work, last])

    def has_work_to_overlap(self, work: Sequence[Equation]) -> bool:
        return any(
            not op.is_view(*(x.type for x in equation.operands))
            and (not op.cheap or any(x.type.size >= OVERLAPPED_SIZE for x in equation.results))
            for equation in self._before_waiting(work)
            if equation and (op := equation.op)
        )

    @property
    def holds_a_batch(self) -> bool:
        return bool(self._batches) and self._batches[-1].ticket is None

    def compute(self, equations: Sequence[Equation]) -> None:
        for equation in equations:
            needed = self.need(equation)
            if needed > self.finished and equation.op.cheap and not equation.op.has_effects:
                self._needs.update(dict.fromkeys(equation.results, needed))
                self._put_off.setdefault(needed, []).append(equation)
            else:
                self.finish(needed)
                self.values.replay([equation])

    def begin(self, equation: Equation) -> None:
        assert isinstance(equation.op, Collective)
        member = _Member(equation.op, self._id, self._share)
        crossing = member.crossing(self.values.read(equation.operands), equation.results)
        with source_line(equation.source):
            op, operands = next(crossing) or (None, [])
        types = tuple(op.infer(*(x.type for x in operands))) if op else ()
        part = Part(self._id, op, len(operands), types) if op else None
        if not self.holds_a_batch:
            self._batches.append(_Batch([]))
        self._batches[-1].members.append(_Begun(equation, crossing, part, operands))
        self._needs.update(dict.fromkeys(equation.results, self.begun))

    def _call(self, batch: _Batch, op: Remote, operands: Values) -> Values:
        """A device that takes no part still marks the place, where threads run several."""
        if not op.parts and self._share == 1:
            return []
        with source_line(batch.members[0].equation.source):
            return bind(op if op.parts else Remote(()), *operands)

    def _remote(self, batch: _Batch) -> tuple[Remote, Values]:
        parts = tuple(member.part for member in batch.members if member.part)
        return Remote(parts), [x for member in batch.members for x in member.operands]

    def start(self) -> None:
        op, operands = self._remote(batch := self._batches[-1])
        batch.ticket = self._call(batch, replace(op, phase="start"), operands)

    def finish(self, count: int) -> None:
        while self.finished < count:
            op, operands = self._remote(batch := self._batches.popleft())
            if batch.ticket is not None:
                op, operands = replace(op, phase="finish"), batch.ticket
            arrived = iter(self._call(batch, op, operands))
            for equation, crossing, part, _ in batch.members:
                try:
                    with source_line(equation.source):
                        crossing.send([next(arrived) for _ in (part.results if part else ())])
                except StopIteration as end:
                    self.values.write(equation.results, end.value)
            self.finished += 1
            self.values.replay(self._put_off.pop(self.finished, []))


def _stretches(program: Program) -> Iterator[tuple[list[Equation], Equation | None]]:
    """Each run of a device's own work, and the equation after it that all devices have."""
    own: list[Equation] = []
    for equation in program.equations:
        op = equation.op
        if isinstance(op, Collective) or (op.bodies and op.has_effects):
            yield own, equation
            own = []
        else:
            own.append(equation)
    yield own, None


def _is_large(equation: Equation) -> bool:
    assert isinstance(equation.op, Collective)
    return equation.op.nbytes(*(x.type for x in equation.operands)) >= SEPARATE_BYTES


def split_at_processes(programs: Sequence[Program], ids: Sequence[int]) -> Sequence[Program]:
    """One process's programs, whose collectives then stay within it. Nested ones are unchanged."""
    share = len(ids)
    if not any(crosses(e.op, share) for program in programs for e in program.equations):
        return programs
    programs = [halos_last(program, lambda device: device not in ids) for program in programs]
    devices = [_Device(program, id, share) for program, id in zip(programs, ids, strict=True)]
    is_large = False
    for stretch in zip(*map(_stretches, programs), strict=True):
        work, common = zip(*stretch, strict=True)
        is_crossing = any(equation and crosses(equation.op, share) for equation in common)
        was_large, is_large = is_large, is_crossing and any(map(_is_large, common))
        starts = devices[0].holds_a_batch and (
            devices[0].begun > devices[0].finished + 1
            or ((was_large or is_large) and not any(map(_Device.is_awaited, devices, work, common)))
            or any(map(_Device.has_work_to_overlap, devices, work))
        )
        for device, own, equation in zip(devices, work, common, strict=True):
            with building(device.builder):
                if starts:
                    device.start()
                device.compute(own)
                device.finish(device.need(equation) if equation else device.begun)
        finished = max(device.finished for device in devices)
        for device, equation in zip(devices, common, strict=True):
            with building(device.builder):
                device.finish(finished)
                if equation:
                    device.begin(equation) if is_crossing else device.values.replay([equation])
    return [d.builder.finish(d.values.read(d.program.outputs))[0] for d in devices]
