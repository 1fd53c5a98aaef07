"""A team with one XLA device for each member, under `shard_map`.

XLA runs one program on all devices, but the members' programs differ where shards are uneven or lie
at an edge. What they have in common is emitted once. For the rest each device picks its own branch,
and only what leaves that branch is padded to a common shape.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array

from gradmesh.backends.xla.collectives import Groups, Wires
from gradmesh.backends.xla.emitter import Emitter
from gradmesh.backends.xla.lockstep import Arrays, Packing, Rows, Team
from gradmesh.backends.xla.shapes import enclosing, fit
from gradmesh.backends.xla.status import Status
from gradmesh.ir import ArrayType, Equation, Primitive, Program, Value, Var
from gradmesh.primitives.control.loop_switch import Loop, Switch
from gradmesh.primitives.control.tape import NewTape
from gradmesh.transforms.collectives.rounds import into_rounds


class _Slots:
    """Padded arrays, each of which holds one value of every member, or nothing for some.

    A value takes the first free slot with its dtype, rank and `kinship`.
    """

    def __init__(
        self,
        emitter: Emitter,
        wires: Wires,
        types: Sequence[Sequence[ArrayType]],
        kinship: Sequence[Sequence[Hashable]] | None = None,
    ) -> None:
        self._wires = wires
        slots: dict[Hashable, int] = {}
        held: dict[int, list[ArrayType]] = {}
        self._places: list[list[int]] = []
        for member, own in enumerate(types):
            seen, places = Counter[Hashable](), []
            for position, type in enumerate(own):
                kind = (type.dtype, type.ndim, type.tape, kinship and kinship[member][position])
                seen[kind] += 1
                places.append(slots.setdefault((kind, seen[kind]), len(slots)))
                held.setdefault(places[-1], []).append(type)
            self._places.append(places)
        self._types = [
            ArrayType(enclosing(map(emitter.shape, own)), own[0].dtype) for own in held.values()
        ]

    def fill(self, member: int, arrays: Sequence[Array]) -> list[Array]:
        """The slots as one member leaves them."""
        own = dict(zip(self._places[member], arrays, strict=True))
        return [
            fit(own[slot], type.shape) if slot in own else jnp.zeros(type.shape, type.dtype)
            for slot, type in enumerate(self._types)
        ]

    def pack(self, rows: Rows) -> list[Array]:
        by_slot = [dict(zip(*own, strict=True)) for own in zip(self._places, rows, strict=True)]
        return [
            self._wires.own([arrays.get(slot) for arrays in by_slot], type.shape)
            for slot, type in enumerate(self._types)
        ]

    def unpack(self, arrays: Sequence[Array]) -> Rows:
        return [[arrays[slot] for slot in places] for places in self._places]


class Spread(Team):
    """`circles` are the groups of devices that share their failures."""

    def __init__(self, emitter: Emitter, wires: Wires, circles: Groups) -> None:
        super().__init__(emitter)
        self._circles = circles
        self._wires = wires
        self._readers: dict[Program, dict[Value, list[Equation | int]]] = {}

    def schedule(self, programs: Sequence[Program]) -> Sequence[Sequence[Equation]]:
        return [[e for stage in stages for e in stage] for stages in into_rounds(programs)]

    def communicate(self, equations: Sequence[Equation], operands: Rows) -> Rows:
        return self._wires.communicate(equations, operands)

    def agree(self) -> None:
        statuses = self._wires.stacked(jnp.stack(self.emitter.status), self._circles)
        # A full tape comes first, since it may have caused the errors.
        codes = statuses[:, 0]
        self.emitter.status = Status(*statuses[jnp.argmax((codes != 0) * 1 + (codes < 0))])

    def hazards(self) -> int:
        # Looking takes a collective, so other failures wait for the loop's next poll.
        return self.emitter.host_calls

    def packing(self, types: Sequence[Sequence[ArrayType]]) -> Packing:
        return _Slots(self.emitter, self._wires, types)

    def common(self, replicas: Sequence[Array]) -> Array:
        return self._wires.own(replicas, ())

    def compute(
        self,
        programs: Sequence[Program],
        members: Sequence[Arrays],
        stages: Sequence[Sequence[Equation]],
    ) -> None:
        numbering = _Numbering()
        numbered = [
            list(zip(numbering.of(stage, own), stage, strict=True))
            for own, stage in zip(members, stages, strict=True)
        ]
        # Emitting shared work once also gives its replicas the same bits.
        shared = set.intersection(*({number for number, _ in own} for own in numbered))
        first = {number: equation for number, equation in numbered[0] if number in shared}
        self.emit(members[0], [equation for number, equation in numbered[0] if number in shared])
        for arrays, own in zip(members, numbered, strict=True):
            for number, equation in own:
                if number in shared:
                    arrays.write(equation.results, members[0].read(first[number].results))
        rest = [{e: number for number, e in own if number not in shared} for own in numbered]
        if any(rest):
            self._compute_apart(programs, members, rest)

    def _compute_apart(
        self,
        programs: Sequence[Program],
        members: Sequence[Arrays],
        stages: Sequence[dict[Equation, int]],
    ) -> None:
        leaving = list(map(self._leaving, programs, stages))
        slots = _Slots(
            self.emitter,
            self._wires,
            [[var.type for var in own] for own in leaving],
            [list(own.values()) for own in leaving],
        )

        def branch(member: int) -> list[Array]:
            arrays = Arrays(members[member])
            self.emit(arrays, list(stages[member]))
            return slots.fill(member, arrays.read(list(leaving[member])))

        keys = [
            (*stage.values(), *(live.get(var) for e in stage for var in e.results))
            for stage, live in zip(stages, leaving, strict=True)
        ]
        index, leaders = self._wires.classify(keys)
        results = slots.unpack(self.emitter.choose(index, [partial(branch, m) for m in leaders]))
        for arrays, own, values in zip(members, leaving, results, strict=True):
            arrays.write(list(own), values)

    def _leaving(self, program: Program, stage: dict[Equation, int]) -> dict[Var, Hashable]:
        """The results that are read after a stage, each with a hint of the others' counterparts."""
        if program not in self._readers:
            self._readers[program] = _readers(program)
        readers = self._readers[program]
        leaving: dict[Var, Hashable] = {}
        for equation in stage:
            for var in equation.results:
                if later := [reader for reader in readers.get(var, []) if reader not in stage]:
                    last = later[-1]
                    leaving[var] = (
                        last if isinstance(last, int) else (equation.source, last.op.has_effects)
                    )
        return leaving


def _readers(program: Program) -> dict[Value, list[Equation | int]]:
    """The equations that read each value, then its positions among the outputs."""
    readers: dict[Value, list[Equation | int]] = {}
    for equation in program.equations:
        for value in equation.operands:
            readers.setdefault(value, []).append(equation)
    for position, value in enumerate(program.outputs):
        readers.setdefault(value, []).append(position)
    return readers


class _Numbering:
    """Gives two equations the same number if they do the same to the same arrays."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def of(self, equations: Iterable[Equation], arrays: Arrays) -> list[int]:
        return self._walk(equations, {}, arrays)

    def _walk(
        self, equations: Iterable[Equation], names: dict[Value, Hashable], arrays: Arrays
    ) -> list[int]:
        numbers = []
        for equation in equations:
            operands = [
                (id(arrays[x]), x.type) if x in arrays else names.get(x, x)
                for x in equation.operands
            ]
            key = (self._operation(equation.op), *operands)
            numbers.append(self._numbers.setdefault(key, len(self._numbers)))
            names.update({var: (numbers[-1], p) for p, var in enumerate(equation.results)})
        return numbers

    def _operation(self, op: Primitive) -> Hashable:
        if isinstance(op, Loop | Switch):
            return (op.name, *map(self._program, op.bodies))
        return op.type if isinstance(op, NewTape) else op

    def _program(self, program: Program) -> Hashable:
        names: dict[Value, Hashable] = {
            var: ("input", position, var.type) for position, var in enumerate(program.inputs)
        }
        numbers = self._walk(program.equations, names, Arrays())
        return (len(program.inputs), *numbers, *(names.get(x, x) for x in program.outputs))
