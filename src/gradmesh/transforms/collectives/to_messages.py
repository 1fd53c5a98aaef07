"""Collectives as barriers between threads, and messages between processes.

s = AllReduce(x), on the first of two threads   ->   theirs = Share(x); s = x + theirs
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from gradmesh.ir import Builder, Environment, Equation, Program, Value, Values, bind, building
from gradmesh.ir.program import with_sources
from gradmesh.ir.source_lines import source_line
from gradmesh.ir.stages import after
from gradmesh.primitives.communication.collectives import Collective
from gradmesh.primitives.communication.messages import Share
from gradmesh.primitives.control.loop_switch import Loop, Switch
from gradmesh.transforms.collectives import algorithms
from gradmesh.transforms.collectives.across_processes import split_at_processes
from gradmesh.transforms.collectives.algorithms import Steps, Trade
from gradmesh.transforms.collectives.rounds import into_rounds


def share_memory(programs: Sequence[Program], devices: Sequence[int]) -> list[Program]:
    """Replace the collectives in the programs of one process's devices by `Share` and `Remote`."""
    split = partial(split_at_processes, ids=devices)
    return in_rounds(programs, partial(_communicate, devices), split)


class Rewriter:
    """A program, and the one that is being made of it."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.builder = Builder()
        self.values = Environment[Value](
            program.inputs, list(map(self.builder.input, program.input_types))
        )

    def finish(self) -> Program:
        return self.builder.finish(self.values.read(self.program.outputs))[0]


def in_rounds(
    programs: Sequence[Program],
    communicate: Callable[[Sequence[Rewriter], Sequence[Sequence[Equation]]], None],
    prepare: Callable[[Sequence[Program]], Sequence[Program]] = list,
) -> list[Program]:
    """Have `communicate` emit each round of collectives of programs that run side by side."""
    if not any(program.has_effects for program in programs):
        return list(programs)
    programs = prepare(programs)
    rewriters = list(map(Rewriter, programs))
    for number, stage in enumerate(zip(*into_rounds(programs), strict=True)):
        if number % 2:
            communicate(rewriters, stage)
        else:
            _compute(rewriters, stage, partial(in_rounds, communicate=communicate, prepare=prepare))
    return [after("collectives", rewriter.finish()) for rewriter in rewriters]


class _Thread:
    def __init__(self, rewriter: Rewriter, device: int) -> None:
        self.device, self.builder, self.values = device, rewriter.builder, rewriter.values
        self.active: dict[Equation, Steps[list[Value]]] = {}
        # What has come from each peer, for the active collectives to take in turn.
        self.arrived: dict[int, deque[Value]] = defaultdict(deque)
        self._trades: dict[Equation, Trade] = {}

    def advance(self) -> Trade:
        """Take each active collective to its next step, and return those steps as one."""
        before, self._trades = self._trades, {}
        with building(self.builder):
            for equation in with_sources(list(self.active)):
                steps, trade = self.active[equation], before.get(equation)
                try:
                    given = trade and [self.arrived[peer].popleft() for peer, _ in trade.wanted]
                    self._trades[equation] = next(steps) if given is None else steps.send(given)
                except StopIteration as end:
                    self.values.write(equation.results, end.value)
                    del self.active[equation]
        trades = self._trades.values()
        return Trade([x for t in trades for x in t.sent], [x for t in trades for x in t.wanted])

    def emit(self, op: Share, operands: Values, peers: Sequence[int]) -> None:
        with building(self.builder):
            for peer, value in zip(peers, bind(op, *operands), strict=True):
                self.arrived[peer].append(value)


def _compute(
    threads: Sequence[Rewriter],
    stage: Sequence[Sequence[Equation]],
    lower: Callable[[Sequence[Program]], list[Program]],
) -> None:
    # Loops and branches that communicate are in every program, and are lowered together.
    lowered = {}
    nested = [[e for e in equations if e.op.bodies and e.op.has_effects] for equations in stage]
    for equations in zip(*nested, strict=True):
        bodies = list(map(lower, zip(*(e.op.bodies for e in equations), strict=True)))
        for equation, own in zip(equations, zip(*bodies, strict=True), strict=True):
            op = equation.op
            lowered[equation] = replace(op, body=own[0]) if isinstance(op, Loop) else Switch(own)
    for thread, own_equations in zip(threads, stage, strict=True):
        with building(thread.builder):
            thread.values.replay(own_equations, lambda e, given: bind(lowered.get(e, e.op), *given))


def _communicate(
    devices: Sequence[int], rewriters: Sequence[Rewriter], stage: Sequence[Sequence[Equation]]
) -> None:
    """Emit a round of independent collectives, whose steps share barriers."""
    threads, timeouts = list(map(_Thread, rewriters, devices)), []
    for thread, equations in zip(threads, stage, strict=True):
        for equation in equations:
            op, operands = equation.op, thread.values.read(equation.operands)
            assert isinstance(op, Collective)
            thread.active[equation] = algorithms.steps(op, operands, thread.device)
            timeouts += [op.timeout] if op.timeout else []
    while any(thread.active for thread in threads):
        trades = {thread.device: thread.advance() for thread in threads}
        with source_line(stage[0][-1].source):
            _between_threads(threads, trades, min(timeouts, default=None))


def _between_threads(
    threads: Sequence[_Thread], trades: dict[int, Trade], timeout: float | None
) -> None:
    # An array that several peers want is posted once.
    posts: dict[int, dict[Value, int]] = {device: {} for device in trades}
    slots: dict[tuple[int, int], deque[int]] = defaultdict(deque)
    for device, trade in trades.items():
        for peer, x in trade.sent:
            slots[device, peer].append(posts[device].setdefault(x, len(posts[device])))
    rows = ([x.type.nbytes for x in own] for own in posts.values())
    sizes = tuple(map(max, itertools.zip_longest(*rows, fillvalue=0)))
    positions = {device: position for position, device in enumerate(trades)}
    for thread in threads if sizes else ():
        own = thread.device
        wanted = trades[own].wanted
        reads = tuple((positions[peer], slots[peer, own].popleft(), type) for peer, type in wanted)
        op = Share(tuple(posts[own].values()), reads, sizes, timeout=timeout)
        thread.emit(op, list(posts[own]), [peer for peer, _ in wanted])
