"""Statements that find a device's own data, in code that many devices share."""

from dataclasses import dataclass
from enum import Enum, auto

from gradmesh.backends.native.ir.expressions import Buffer
from gradmesh.backends.native.ir.statements import Statement


class Origin(Enum):
    """What a table's entries are offsets from."""

    # None: the pointer is that of the entry itself.
    TABLE = auto()
    # None: the entry is a position among the call's arrays.
    ARRAYS = auto()
    # The pools of the barrier just passed, and of the coming one. Barriers use two in turn.
    LAST_POOLS = auto()
    NEXT_POOLS = auto()
    # Where the pointer points so far. For a negative entry, `~entry` is an offset into memory that
    # nobody else reads, for a replica whose copy of a result is not wanted.
    ITSELF = auto()


@dataclass(eq=False)
class Point(Statement):
    """Set a pointer by the running device's entry of a table."""

    pointer: Buffer
    origin: Origin
    table: tuple[int, ...]
