"""Running several devices on one thread, where a process has more devices than cores.

    device 0: a = f(x); b = Share(a)     ->   one thread: a = f(x); c = f(y); b = c; d = a
    device 1: c = f(y); d = Share(c)

Devices reach their barriers in lockstep, so one program can do each device's work up to a barrier
in turn. That saves a context switch for each device at each barrier.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial

from gradmesh.ir import Environment, Equation, Program, Value, Values, bind, trace
from gradmesh.ir.source_lines import source_line
from gradmesh.ir.stages import after
from gradmesh.layout import cuts
from gradmesh.primitives.communication.messages import Remote, Share
from gradmesh.primitives.control.loop_switch import Loop, loop, switch

Rows = list[Values]
# A post: the position of the device's program, and the slot.
Posted = tuple[int, int]


def teams(devices: int, threads: int) -> list[range]:
    """The positions of the devices that each thread runs."""
    return [range(*interval) for interval in cuts(devices, (min(devices, threads),))]


def multiplex(programs: Sequence[Program], threads: int) -> list[Program]:
    """One program for each team, whose inputs and outputs are its devices', one after another."""
    if len(programs) <= threads:
        return list(programs)
    interleaver = _Interleaver(programs, teams(len(programs), threads))
    return [
        interleaver.program(team, [programs[device] for device in team])
        for team in interleaver.teams
    ]


def _flat(rows: Rows) -> list[Value]:
    return [value for row in rows for value in row]


def _rows(values: Values, lengths: Sequence[int]) -> Rows:
    ends = itertools.accumulate(lengths, initial=0)
    return [values[start:stop] for start, stop in itertools.pairwise(ends)]


def _meets(equation: Equation) -> bool:
    nested = (inner for body in equation.op.bodies for inner in body.walk())
    return any(isinstance(own.op, Share | Remote) for own in (equation, *nested))


def _until_meeting(equations: Iterator[Equation], values: Environment[Value]) -> Equation | None:
    """Emit one device's work up to its next barrier, or loop or branch around one."""
    for equation in equations:
        if _meets(equation):
            return equation
        values.replay([equation])
    return None


class _Interleaver:
    def __init__(self, programs: Sequence[Program], teams: Sequence[range]) -> None:
        self.teams = teams
        self._thread = [thread for thread, team in enumerate(teams) for _ in team]
        # For each barrier: the new slot of each post that another thread reads, and the sizes.
        self._mail: dict[Equation, tuple[dict[Posted, int], tuple[int, ...]]] = {}
        barriers = ([e for e in program.walk() if isinstance(e.op, Share)] for program in programs)
        for equations in zip(*barriers, strict=True):
            self._mail.update(dict.fromkeys(equations, self._plan_mail(equations)))

    def _plan_mail(
        self, equations: Sequence[Equation]
    ) -> tuple[dict[Posted, int], tuple[int, ...]]:
        sent: list[dict[Posted, int]] = [{} for _ in self.teams]
        for reader, equation in enumerate(equations):
            assert isinstance(equation.op, Share)
            for device, slot, type in equation.op.reads:
                if self._thread[device] != self._thread[reader]:
                    sent[self._thread[device]][device, slot] = type.nbytes
        sizes = itertools.zip_longest(*(own.values() for own in sent), fillvalue=0)
        return {post: n for own in sent for n, post in enumerate(own)}, tuple(map(max, sizes))

    def program(self, team: range, programs: Sequence[Program]) -> Program:
        lengths = [len(program.inputs) for program in programs]
        types = [type for program in programs for type in program.input_types]
        interleaved, _ = trace(
            lambda *x: self._interleave(team, programs, _rows(x, lengths)), types
        )
        return after("multiplex", interleaved)

    def _interleave(self, team: range, programs: Sequence[Program], inputs: Rows) -> list[Value]:
        scopes = [
            Environment(program.inputs, row) for program, row in zip(programs, inputs, strict=True)
        ]
        remaining = [iter(program.equations) for program in programs]
        while equations := list(filter(None, map(_until_meeting, remaining, scopes))):
            operands: Rows = [s.read(e.operands) for s, e in zip(scopes, equations, strict=True)]
            with source_line(equations[0].source):
                results = self._together(team, equations, operands)
            rows = _rows(results, [len(equation.results) for equation in equations])
            for scope, equation, row in zip(scopes, equations, rows, strict=True):
                scope.write(equation.results, row)
        return _flat([s.read(p.outputs) for s, p in zip(scopes, programs, strict=True)])

    def _together(self, team: range, equations: Sequence[Equation], operands: Rows) -> Values:
        op = equations[0].op
        if isinstance(op, Share):
            return self._share(team, equations, operands)
        if isinstance(op, Remote):
            # One device's wait must not hold back what the next has to send.
            ops = [equation.op for equation in equations if isinstance(equation.op, Remote)]
            if all(own.phase == "whole" for own in ops):
                return bind(Remote(tuple(x for own in ops for x in own.parts)), *_flat(operands))
            return _flat([bind(own, *row) for own, row in zip(ops, operands, strict=True)])
        bodies = list(zip(*(equation.op.bodies for equation in equations), strict=True))
        if not isinstance(op, Loop):
            inputs = [row[1:] for row in operands]
            return switch(
                operands[0][0], [partial(self._interleave, team, b, inputs) for b in bodies]
            )
        carried = [len(equation.results) for equation in equations]

        def step(*state: Value) -> list[Value]:
            pairs = zip(_rows(state, carried), operands, strict=True)
            return self._interleave(
                team, bodies[0], [[*own, *row[len(own) :]] for own, row in pairs]
            )

        first = [row[:count] for row, count in zip(operands, carried, strict=True)]
        return loop(step, _flat(first), op.trips)

    def _share(self, team: range, equations: Sequence[Equation], operands: Rows) -> list[Value]:
        slots, sizes = self._mail[equations[0]]
        ops = [equation.op for equation in equations if isinstance(equation.op, Share)]
        posts = {
            (device, slot): value
            for device, op, row in zip(team, ops, operands, strict=True)
            for slot, value in zip(op.slots, row, strict=True)
        }
        sent = [post for post in posts if post in slots]
        remote = {(d, slot): type for op in ops for d, slot, type in op.reads if d not in team}
        reads = tuple((self._thread[post[0]], slots[post], type) for post, type in remote.items())
        if sizes:
            share = Share(tuple(slots[post] for post in sent), reads, sizes, timeout=ops[0].timeout)
            posts.update(zip(remote, bind(share, *(posts[post] for post in sent)), strict=True))
        return [posts[device, slot] for op in ops for device, slot, _ in op.reads]
