"""Emitting the programs of several devices in lockstep, with their loops and branches.

Operations with effects are in every program, in the same order, and are emitted for all members at
once. The stages between them are each member's own.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol

import jax.numpy as jnp
from jax import Array, lax

from gradmesh.backends.xla.emitter import Emitter
from gradmesh.backends.xla.indexing import Access, Read, Write
from gradmesh.backends.xla.shapes import fit
from gradmesh.ir import ArrayType, Equation, Literal, Program, Value, Values
from gradmesh.primitives.communication.collectives import Communication
from gradmesh.primitives.communication.messages import Share
from gradmesh.primitives.control.loop_switch import Loop, Switch
from gradmesh.primitives.control.tape import ReadTape, WriteTape

# A list of arrays for each member.
Rows = Sequence[Sequence[Array]]

# A loop looks for failures and Ctrl-C after about this many elements of work.
WORK_BETWEEN_POLLS = 1 << 27
# What an operation costs at least, and a collective, in elements.
OPERATION_WORK = 64
COLLECTIVE_WORK = 1 << 16


class Arrays(dict[Value, Array]):
    """What holds each value of one member's program."""

    def read(self, values: Values) -> list[Array]:
        return [jnp.asarray(x.whole()) if isinstance(x, Literal) else self[x] for x in values]

    def write(self, values: Values, arrays: Sequence[Array]) -> None:
        self.update(zip(values, arrays, strict=True))


class Packing(Protocol):
    """The members' arrays as the one list that an XLA loop or branch passes on."""

    def pack(self, rows: Rows) -> list[Array]: ...

    def unpack(self, arrays: Sequence[Array]) -> Rows: ...


class _SideBySide:
    def __init__(self, emitter: Emitter, types: Sequence[Sequence[ArrayType]]) -> None:
        self._shapes = [list(map(emitter.shape, own)) for own in types]

    def pack(self, rows: Rows) -> list[Array]:
        return list(map(fit, itertools.chain(*rows), itertools.chain(*self._shapes)))

    def unpack(self, arrays: Sequence[Array]) -> Rows:
        remaining = iter(arrays)
        return [[next(remaining) for _ in shapes] for shapes in self._shapes]


class Team:
    """Any number of members on one XLA device. Their collectives have been lowered to `Share`."""

    def __init__(self, emitter: Emitter) -> None:
        self.emitter = emitter

    def run(self, programs: Sequence[Program], inputs: Rows) -> Rows:
        members = [
            Arrays(zip(p.inputs, own, strict=True)) for p, own in zip(programs, inputs, strict=True)
        ]
        for pieces in zip(*map(_stages, self.schedule(programs)), strict=True):
            stages, joint = zip(*pieces, strict=True)
            self.compute(programs, members, stages)
            if joint[0] is None:
                break
            operands = [own.read(e.operands) for own, e in zip(members, joint, strict=True)]
            if isinstance(joint[0].op, Loop | Switch):
                results = self._nested(joint, operands)
            elif isinstance(joint[0].op, Communication):
                results = self.communicate(joint, operands)
            else:
                self.agree()
                self.compute(programs, members, [[equation] for equation in joint])
                continue
            for own, equation, arrays in zip(members, joint, results, strict=True):
                own.write(equation.results, arrays)
        return [own.read(p.outputs) for own, p in zip(members, programs, strict=True)]

    def schedule(self, programs: Sequence[Program]) -> Sequence[Sequence[Equation]]:
        """Each member's equations, in the order in which to emit them."""
        return [program.equations for program in programs]

    def compute(
        self,
        programs: Sequence[Program],
        members: Sequence[Arrays],
        stages: Sequence[Sequence[Equation]],
    ) -> None:
        """Emit each member's equations, none of which communicates."""
        for own, stage in zip(members, stages, strict=True):
            self.emit(own, stage)

    def emit(self, arrays: Arrays, equations: Sequence[Equation]) -> None:
        written = {e.operands[0] for e in equations if isinstance(e.op, Write)}
        for equation in equations:
            operands = arrays.read(equation.operands)
            if isinstance(equation.op, Loop | Switch):
                (results,) = Team(self.emitter)._nested([equation], [operands])
            elif isinstance(equation.op, Read) and equation.operands[0] in written:
                results = self.emitter.read_apart(equation, operands)
            else:
                results = self.emitter.apply(equation, operands)
            arrays.write(equation.results, results)

    def communicate(self, equations: Sequence[Equation], operands: Rows) -> Rows:
        shares = [equation.op for equation in equations if isinstance(equation.op, Share)]
        posts = [
            dict(zip(share.slots, own, strict=True))
            for share, own in zip(shares, operands, strict=True)
        ]
        return [[posts[member][slot] for member, slot, _ in share.reads] for share in shares]

    def agree(self) -> None:
        """Give all members the same status."""

    def hazards(self) -> int:
        """A count of the operations after which a loop looks at the status on every trip."""
        return self.emitter.checks

    def packing(self, types: Sequence[Sequence[ArrayType]]) -> Packing:
        return _SideBySide(self.emitter, types)

    def _repeat(
        self, goes_on: Callable[[Any], Array], step: Callable[[Any], Any], state: Any
    ) -> Any:
        state, self.emitter.status = lax.while_loop(
            lambda carry: goes_on(carry[0]),
            lambda carry: self.emitter.scoped(step)(carry[1], carry[0]),
            (state, self.emitter.status),
        )
        return state

    def _unless_failed(self, x: Array) -> Array:
        """Zero after a failure, when replicas may differ and must still take the same path."""
        self.agree()
        return jnp.where(self.emitter.status.is_fine, x, jnp.zeros_like(x))

    def _nested(self, equations: Sequence[Equation], operands: Rows) -> Rows:
        packing = self.packing([[result.type for result in e.results] for e in equations])
        bodies = list(zip(*(equation.op.bodies for equation in equations), strict=True))
        if isinstance(op := equations[0].op, Loop):
            return packing.unpack(self._loop(op.trips, bodies[0], packing, operands))

        def branch(programs: Sequence[Program]) -> list[Array]:
            return packing.pack(self.run(programs, [own[1:] for own in operands]))

        index = self.common([own[0] for own in operands])
        index = self._unless_failed(index) if self.emitter.host_calls else index
        return packing.unpack(self.emitter.choose(index, [partial(branch, own) for own in bodies]))

    def common(self, replicas: Sequence[Array]) -> Array:
        """A scalar that all members hold."""
        return replicas[0]

    def _loop(
        self, trips: int | None, bodies: Sequence[Program], packing: Packing, operands: Rows
    ) -> list[Array]:
        counts = [len(body.outputs) for body in bodies]
        constants = [own[count:] for own, count in zip(operands, counts, strict=True)]
        # The first member's predicate is the first of the packed arrays.
        state = packing.pack([own[:count] for own, count in zip(operands, counts, strict=True)])

        def checked(state: list[Array]) -> list[Array]:
            return [self._unless_failed(state[0]), *state[1:]]

        def step(state: list[Array]) -> list[Array]:
            before = self.hazards()
            inputs = [[*a, *b] for a, b in zip(packing.unpack(state), constants, strict=True)]
            state = packing.pack(self.run(bodies, inputs))
            return checked(state) if self.hazards() > before else state

        burst = max(2, WORK_BETWEEN_POLLS // max(map(_work, bodies)))
        if trips is not None and trips <= burst:
            state = checked(state) if self.emitter.host_calls else state
            return list(self._repeat(lambda state: state[0], step, state))

        def poll(goes_on: Array) -> Array:
            self.emitter.poll()
            return self._unless_failed(goes_on)

        def steps(state: list[Array]) -> list[Array]:
            _, (goes_on, *rest) = self._repeat(
                lambda counted: counted[1][0] & (counted[0] < burst),
                lambda counted: (counted[0] + 1, step(counted[1])),
                (0, state),
            )
            return [
                self.emitter.choose(goes_on.astype(int), [lambda: goes_on, partial(poll, goes_on)]),
                *rest,
            ]

        return list(self._repeat(lambda state: state[0], steps, checked(state)))


def _stages(equations: Sequence[Equation]) -> Iterator[tuple[list[Equation], Any]]:
    """Each run of equations without effects, and the equation that ends it, or None."""
    stage: list[Equation] = []
    for equation in equations:
        if equation.op.has_effects:
            yield stage, equation
            stage = []
        else:
            stage.append(equation)
    yield stage, None


def _work(program: Program) -> int:
    """A rough cost of one run, in elements. A loop of unknown length looks after itself."""
    total = OPERATION_WORK
    for equation in program.equations:
        op = equation.op
        if op.bodies:
            total += max(map(_work, op.bodies)) * ((isinstance(op, Loop) and op.trips) or 1)
        elif op.has_effects:
            total += COLLECTIVE_WORK
        else:
            # Indexing costs what it selects, however large the array is.
            skipped = isinstance(op, Access | ReadTape | WriteTape)
            total += OPERATION_WORK + sum(x.type.size for x in equation.operands[skipped:])
    return total
