"""Collectives that span processes, as transfers with local collectives before and after them.

    s = AllReduce(x); y = Dot(a, b); z = s * y
    ->   t = AllReduce(x) in the process; ticket = Remote(t); y = Dot(a, b); s = Remote(ticket)
         s = Exchange(s) in the process; z = s * y

A transfer starts where its collective stood, and is awaited when costly work needs it; cheap work
that needs it is put off. Small transfers with no work to overlap share one call of the runtime. All
local devices start and await theirs in the same order.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gradmesh.ir import Builder, Environment, Equation, Program, Value, Values, bind, building
from gradmesh.ir.source_lines import source_line
from gradmesh.primitives.communication.collectives import Collective
from gradmesh.primitives.communication.messages import Part, Remote
from gradmesh.transforms.collectives.crossings import Crossing, Member, crosses
from gradmesh.transforms.collectives.halos_last import halos_last

# Cheap work on fewer elements takes less time than a second call of the runtime.
OVERLAPPED_SIZE = 1 << 15
# A transfer of this size is awaited on its own, so that work which needs only it need not wait.
SEPARATE_BYTES = 1 << 16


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


class Device:
    def __init__(self, program: Program, id: int, share: int) -> None:
        self.program, self.id, self.share = program, id, share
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

    def member(self, op: Collective) -> Member:
        return Member(op, self.id, self.share)

    def begin(self, equation: Equation) -> None:
        assert isinstance(equation.op, Collective)
        member = self.member(equation.op)
        crossing = member.crossing(self.values.read(equation.operands), equation.results)
        with source_line(equation.source):
            op, operands = next(crossing) or (None, [])
        types = tuple(op.infer(*(x.type for x in operands))) if op else ()
        part = Part(self.id, op, len(operands), types) if op else None
        if not self.holds_a_batch:
            self._batches.append(_Batch([]))
        self._batches[-1].members.append(_Begun(equation, crossing, part, operands))
        self._needs.update(dict.fromkeys(equation.results, self.begun))

    def call(self, op: Remote, operands: Values) -> Values:
        """A device that takes no part still marks the place, where threads run several."""
        if op.parts:
            return bind(op, *operands)
        return bind(Remote(())) if self.share > 1 else []

    def _call(self, batch: _Batch, op: Remote, operands: Values) -> Values:
        with source_line(batch.members[0].equation.source):
            return self.call(op, operands)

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


def split_at_processes(
    programs: Sequence[Program],
    ids: Sequence[int],
    owners: Sequence[int] = (),
    kind: Callable[[Program, int, int], Device] = Device,
) -> Sequence[Program]:
    """One process's programs, whose collectives then stay within it. Nested ones are unchanged.

    They are those of its devices `ids`, or only of the `owners` among them.
    """
    share = len(ids)
    if not any(crosses(e.op, share) for program in programs for e in program.equations):
        return programs
    programs = [halos_last(program, lambda device: device not in ids) for program in programs]
    devices = [kind(own, id, share) for own, id in zip(programs, owners or ids, strict=True)]
    is_large = False
    for stretch in zip(*map(_stretches, programs), strict=True):
        work, common = zip(*stretch, strict=True)
        is_crossing = any(equation and crosses(equation.op, share) for equation in common)
        was_large, is_large = is_large, is_crossing and any(map(_is_large, common))
        starts = devices[0].holds_a_batch and (
            devices[0].begun > devices[0].finished + 1
            or ((was_large or is_large) and not any(map(Device.is_awaited, devices, work, common)))
            or any(map(Device.has_work_to_overlap, devices, work))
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
