"""What a program needs when many devices of one process share it.

Whatever differs among those devices is in a table with an entry for each device of the process.
Their collectives go through a pool: memory that a group writes before a barrier and reads after it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gradmesh.ir import INDEX, ArrayType, Primitive, Shape
from gradmesh.layout.groups import Groups
from gradmesh.primitives.communication.collectives import Collective, Communication

type Table = tuple[int, ...]


@dataclass(frozen=True)
class OwnNumber(Primitive):
    """The running device's entry of a table."""

    table: Table
    cheap = hoists = needs_devices = True

    def infer(self) -> Sequence[ArrayType]:
        return [ArrayType((), INDEX)]


class Place(NamedTuple):
    """A strided array in a pool, and where it starts for each device. Strides count elements."""

    type: ArrayType
    strides: Shape
    byte_offsets: Table


@dataclass(frozen=True)
class Pooled(Collective):
    """A reduction or gather, as its first device does it, with every other device's group.

    Unless it crosses between processes, `groups` numbers the devices within this one.
    """

    collective: Collective
    groups: Groups = field(repr=False)

    def infer(self, *types: ArrayType) -> Sequence[ArrayType]:
        return self.collective.infer(*types)


@dataclass(frozen=True)
class Pass(Collective):
    """Write the operands to the group's pool, of `pool_bytes`, and read the results from it."""

    groups: Groups = field(repr=False)
    pool_bytes: int
    writes: tuple[Place, ...] = field(repr=False)
    reads: tuple[Place, ...] = field(repr=False)

    def infer(self, *types: ArrayType) -> Sequence[ArrayType]:
        return [place.type for place in self.reads]


@dataclass(frozen=True)
class Meet(Communication):
    """A barrier of all devices, with places in one memory of `nbytes` that holds all its pools."""

    nbytes: int
    writes: tuple[Place, ...] = field(repr=False)
    reads: tuple[Place, ...] = field(repr=False)

    def infer(self, *types: ArrayType) -> Sequence[ArrayType]:
        return [place.type for place in self.reads]
