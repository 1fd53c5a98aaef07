"""A conversion from 16 bits that belongs to its one reader."""

from dataclasses import dataclass

from gradmesh.primitives.arrays.elementwise import Convert


@dataclass(frozen=True)
class Widen(Convert):
    """It is never shared, and it follows any move between devices that its reader needs."""

    is_unique = True
