"""How long each family of tapes is.

XLA cannot grow a buffer, so a tape has a fixed capacity. Where the trip counts do not give it, a
read beyond it stops the run, which is repeated with a larger one. The backward pass starts at the
end of its tapes, so one such run finds the length that is needed.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

from gradmesh.ir import ArrayType, Program, Value
from gradmesh.ir.types import TapeFamily
from gradmesh.primitives.control.loop_switch import Loop
from gradmesh.primitives.control.tape import NewTape, ReadTape, WriteTape

Family = TapeFamily | None

# The first guess gives the tapes of a program this much memory, or this many entries.
FIRST_BYTES = 1 << 24
FIRST_ENTRIES = 256


class Capacities:
    def __init__(self, program: Program) -> None:
        self._exact = {f: int(n) for f, n in _appends(program).items() if math.isfinite(n)}
        entries = [e.op.type for e in program.walk() if isinstance(e.op, NewTape)]
        growing = [entry for entry in entries if not self.is_exact(entry)]
        guess = min(FIRST_ENTRIES, FIRST_BYTES // (1 + sum(entry.nbytes for entry in growing)))
        self._guesses = {entry.tape: max(guess, 4) for entry in growing}
        self._companions = _read_together(program)

    @property
    def may_grow(self) -> bool:
        return bool(self._guesses)

    def is_exact(self, tape: ArrayType) -> bool:
        return tape.tape in self._exact

    def capacity(self, tape: ArrayType) -> int:
        return (self._exact if self.is_exact(tape) else self._guesses)[tape.tape]

    def length(self, tape: ArrayType) -> int:
        """The entries to allocate. One more than the capacity takes the writes beyond it."""
        return max(1, self.capacity(tape) + (not self.is_exact(tape)))

    def code(self, tape: ArrayType) -> int:
        """The status for a read beyond the capacity. It is the same in every process."""
        return -1 - list(self._guesses).index(tape.tape)

    def grow(self, code: int, position: int) -> None:
        """Make room for a position, and for a run that is somewhat longer."""
        family = list(self._guesses)[-1 - code]
        for other in self._companions[family] & self._guesses.keys():
            self._guesses[other] = max(self._guesses[other], position + position // 2 + 1)


def _families(values: Iterable[Value]) -> set[Family]:
    return {value.type.tape for value in values if value.type.tape}


def _appends(program: Program) -> dict[Family, float]:
    """For each family, the most entries that one run of the program appends to one tape."""
    # Several versions of a tape may be written in turn, or a tape and its tangent side by side.
    added: dict[Value, float] = defaultdict(float)
    most: dict[Family, float] = {}
    for equation in program.equations:
        op, inner = equation.op, dict[Family, float]()
        for body in op.bodies:
            for family, count in _appends(body).items():
                inner[family] = max(count, inner.get(family, 0))
        if isinstance(op, WriteTape) and op.mode == "fresh":
            inner[equation.results[0].type.tape] = 1
        for family, count in inner.items():
            if isinstance(op, Loop) and family in _families(equation.results):
                count *= math.inf if op.trips is None else max(op.trips, 1)
            count += max((added[x] for x in equation.operands if x.type.tape == family), default=0)
            added.update({x: count for x in equation.results if x.type.tape == family})
            most[family] = max(count, most.get(family, 0))
    return most


def _read_together(program: Program) -> dict[Family, set[Family]]:
    """For each family, those that are read at the same positions."""
    by_position: dict[Value, set[Family]] = defaultdict(set)
    for equation in program.walk():
        if isinstance(equation.op, ReadTape):
            by_position[equation.operands[1]].add(equation.operands[0].type.tape)
    companions: dict[Family, set[Family]] = defaultdict(set)
    for families in by_position.values():
        for family in families:
            companions[family] |= families
    return companions
