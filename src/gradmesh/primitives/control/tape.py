"""Tapes: sequences of arrays that grow as a loop runs.

An unwritten entry is zero, so writing and reading are linear maps and each other's transpose.
That is all that higher derivatives need. A tape is written by one chain of operations and only
then read, so backends update it in place.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradmesh.ir import ArrayType, NDArray, Value, Values
from gradmesh.ir.primitive import Contribution, Factors, Primitive, Site, Tangents
from gradmesh.ir.types import TapeFamily
from gradmesh.primitives.arrays.gather_scatter import Mode
from gradmesh.primitives.arrays.movement import full
from gradmesh.primitives.base import LinearInFirst

_families = itertools.count(1)


def tape_of(entry: ArrayType, spills: bool = False) -> ArrayType:
    """The type of a new family of tapes."""
    return ArrayType(entry.shape, entry.dtype, TapeFamily(next(_families), spills))


def zeros(type: ArrayType) -> Value:
    """An array of zeros, or an empty tape."""
    return NewTape(type)() if type.tape else full(type, 0)


class Entries(NamedTuple):
    """A tape in NumPy: the first `length` items of a list that later versions may extend."""

    items: list[NDArray | None]
    length: int
    zero: NDArray


@dataclass(frozen=True, eq=False)
class NewTape(Primitive):
    """An empty tape, with storage of its own."""

    type: ArrayType
    is_unique = True

    def infer(self) -> Sequence[ArrayType]:
        return [self.type]

    def evaluate(self) -> Sequence[Entries]:
        return [Entries([], 0, np.broadcast_to(np.zeros((), self.type.dtype), self.type.shape))]

    def factors(self) -> Factors:
        return Factors([], [range(self.type.ndim)])

    def localize(self, site: Site, *shards: Value) -> Values:
        return [NewTape(self.type.with_shape(site.result_shapes[0]))()]


@dataclass(frozen=True)
class WriteTape(Primitive):
    """`(tape, entry, position)` to the tape with `entry` added. "fresh" writes at the end."""

    mode: Mode

    def infer(self, tape: ArrayType, entry: ArrayType, position: ArrayType) -> Sequence[ArrayType]:
        return [tape]

    def evaluate(self, tape: Entries, entry: NDArray, position: NDArray) -> Sequence[Entries]:
        index = int(position)
        appends = len(tape.items) == tape.length <= index
        items = tape.items if appends else tape.items[: tape.length]
        items.extend([None] * (index + 1 - len(items)))
        previous = items[index]
        items[index] = entry if previous is None else previous + entry
        return [Entries(items, len(items), tape.zero)]

    def factors(self, tape: ArrayType, entry: ArrayType, position: ArrayType) -> Factors:
        return Factors([range(tape.ndim), range(tape.ndim), []], [range(tape.ndim)])

    def jvp(self, operands: Values, results: Values, tangents: Tangents) -> Tangents:
        tape = tangents[0] or zeros(operands[0].type)
        return [self(tape, tangents[1], operands[2]) if tangents[1] else tape]

    def transpose(self, cotangent: Value, operands: Values, position: int) -> Value:
        return ReadTape()(cotangent, operands[2]) if position else cotangent


@dataclass(frozen=True)
class ReadTape(LinearInFirst):
    """`(tape, position)` to that entry. It is not `cheap`, so no tape is ever put on a tape."""

    def infer(self, tape: ArrayType, position: ArrayType) -> Sequence[ArrayType]:
        return [ArrayType(tape.shape, tape.dtype)]

    def evaluate(self, tape: Entries, position: NDArray) -> Sequence[NDArray]:
        entry = tape.items[int(position)] if position < tape.length else None
        return [tape.zero if entry is None else entry]

    def factors(self, tape: ArrayType, position: ArrayType) -> Factors:
        return Factors([range(tape.ndim), []], [range(tape.ndim)])

    def transpose(self, cotangent: Value, operands: Values, position: int) -> Contribution:
        return lambda total: WriteTape("add")(total, cotangent, operands[1])
