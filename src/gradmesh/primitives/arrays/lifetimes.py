"""Operations that passes add to keep large arrays from living long."""

from dataclasses import dataclass

from gradmesh.primitives.arrays.elementwise import Convert
from gradmesh.primitives.arrays.layout_constraints import Constraint


@dataclass(frozen=True)
class Widen(Convert):
    """A conversion from 16 bits for one reader, after any move between devices that this needs."""

    is_unique = True


@dataclass(frozen=True)
class Stored(Constraint):
    """The operand, computed now, so that the larger arrays behind it can go."""

    cheap = hoists = is_identity = False
