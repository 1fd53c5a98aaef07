"""What a compiled call would do: its layouts, its communication and its memory."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from gradmesh.backends.lowered import Lowered
from gradmesh.ir import ArrayType, Program, Value, Values
from gradmesh.layout import Layout, Mesh
from gradmesh.primitives.communication.collectives import Collective
from gradmesh.primitives.control.loop_switch import Loop
from gradmesh.primitives.control.tape import NewTape, WriteTape
from gradmesh.transforms.collectives.to_messages import share_memory
from gradmesh.transforms.in_place import updated_operands
from gradmesh.transforms.sharding.partition import partition
lazy from gradmesh.backends.native.footprint import footprint

# On a larger mesh, a few devices stand for all.
MOST_EXAMINED = 16


@dataclass(frozen=True)
class ReportedCollective:
    """One collective of a program.

    Attributes:
        kind: `all_reduce`, `reduce_scatter`, `all_gather` or `exchange`.
        dims: The mesh dimensions along which devices take part.
        nbytes: The most that one device puts in or gets out, each time it runs.
        source: The user's `file:line`.
        depth: The number of loops and branches around it.
    """

    kind: str
    dims: tuple[str, ...]
    nbytes: int
    source: str
    depth: int


def _collectives(program: Program, depth: int = 0) -> Iterator[ReportedCollective]:
    for equation in program.equations:
        op = equation.op
        if isinstance(op, Collective):
            nbytes = op.nbytes(*(value.type for value in equation.operands))
            yield ReportedCollective(op.kind, op.dims, nbytes, equation.source, depth)
        for body in op.bodies:
            yield from _collectives(body, depth + 1)


def _peak_bytes(program: Program, writable: Values = ()) -> int:
    """The most bytes of values alive at once, beyond the inputs, of which some may be updated."""
    alive: dict[Value, int] = dict.fromkeys(writable, 0)
    total = peak = 0
    for equation, dying in zip(program.equations, program.last_uses, strict=True):
        op, spent = equation.op, {x for x in dying if x in alive}
        for result, position in zip(equation.results, updated_operands(equation), strict=True):
            if position is not None and (old := equation.operands[position]) in spent:
                spent.remove(old)
                alive[result] = alive.pop(old)
            else:
                alive[result] = result.type.nbytes
                total += result.type.nbytes
        state = slice(op.carried if isinstance(op, Loop) else None)
        inner = max((_peak_bytes(body, body.inputs[state]) for body in op.bodies), default=0)
        peak = max(peak, total + inner)
        total -= sum(alive.pop(value, 0) for value in dying)
    return peak


def _tape_bytes(program: Program) -> tuple[Counter[object], int]:
    """What one run adds to each family of tapes from outside, and what its own tapes hold."""
    added, opened, inner = Counter[object](), set(), 0
    for equation in program.equations:
        op = equation.op
        if isinstance(op, NewTape):
            opened.add(op.type.tape)
        elif isinstance(op, WriteTape):
            added[equation.results[0].type.tape] += equation.results[0].type.nbytes
        for outer, own in map(_tape_bytes, op.bodies):
            trips = op.trips if isinstance(op, Loop) and op.trips is not None else 1
            added.update({family: trips * nbytes for family, nbytes in outer.items()})
            inner += own
    return added, inner + sum(added.pop(family, 0) for family in opened)


def _examined(mesh: Mesh, most: int = MOST_EXAMINED) -> list[int]:
    """Along each dimension the first has the longest shard, and the second has two neighbours."""
    if mesh.size <= most:
        return list(range(mesh.size))
    places = (0, 1, mesh.size)
    return [mesh.device_id([min(p, size - 1) for size in mesh.dims.values()]) for p in places]


class Report:
    """Print it, or read its attributes.

    Attributes:
        collectives: Every collective, in program order.
    """

    def __init__(self, lowered: Lowered) -> None:
        self._lowered = lowered
        plan, mesh = lowered.plan, lowered.mesh
        self._programs = {device: partition(plan, mesh, device) for device in _examined(mesh)}
        self.collectives = [
            max(versions, key=lambda collective: collective.nbytes)
            for versions in zip(*map(_collectives, self._programs.values()), strict=True)
        ]

    @cached_property
    def peak_bytes(self) -> int:
        """The most memory that a device needs: its shards of the inputs and outputs, its scratch
        memory and its tapes. A loop of unknown length counts as one trip.

        For XLA, whose compiler decides, it is what the values would need with no fusion.
        """
        lowered, needs = self._lowered, []
        # Threads read each other's arrays, where a process needs room for what it receives.
        mesh = lowered.mesh
        is_shared = mesh.is_local and mesh.backend == "native" and len(self._programs) == mesh.size
        threads = share_memory([*self._programs.values()], [*self._programs]) if is_shared else ()
        for device in dict.fromkeys(_examined(lowered.mesh, most=1)):
            program = self._programs[device]
            if lowered.mesh.backend == "native":
                talking = threads[device] if threads else share_memory([program], [device])[0]
                own = footprint(talking, lowered.in_place)
            else:
                own = _peak_bytes(program)
            inputs = sum(type.nbytes for type in program.input_types)
            needs.append(inputs + own + _tape_bytes(program)[1])
        return max(needs)

    def __repr__(self) -> str:
        lowered = self._lowered
        lines = [f"{lowered.what} on {lowered.mesh}"]
        lines += _arrays("inputs", lowered.program.input_types, lowered.input_layouts)
        lines += _arrays("outputs", lowered.program.output_types, lowered.output_layouts)
        lines.append("communication:" if self.collectives else "communication: none")
        lines += [
            f"  {c.kind} over {', '.join(c.dims)}: {c.nbytes:,} bytes"
            f"{' in a loop or branch' * bool(c.depth)}, from {os.path.basename(c.source)}"
            for c in self.collectives
        ]
        return "\n".join([*lines, f"peak memory per device: {self.peak_bytes:,} bytes"])


def _arrays(title: str, types: Sequence[ArrayType], layouts: Sequence[Layout]) -> list[str]:
    pairs = zip(types, layouts, strict=True)
    return [f"{title}:", *(f"  {t!s:20} {layout.specs or 'replicated'}" for t, layout in pairs)]
