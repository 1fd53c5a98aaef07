"""What the reverse-mode rules of loops, branches and calls share."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradmesh.ir import Program, Tangent, Tangents, Value, Values
from gradmesh.primitives.arrays.scalar import add
from gradmesh.primitives.control.tape import zeros

# (cotangents of the results, running totals for the operands) -> the new totals
Pullback = Callable[[Tangents, Tangents], Tangents]
Reversed = tuple[Values, Pullback]
# (program, inputs, the positions of the varied inputs, those of the wanted outputs)
Linearize = Callable[[Program, Values, Sequence[int], Sequence[int]], Reversed]


class Use(NamedTuple):
    """An operation's use under reverse mode.

    Attributes:
        given: The positions of the operands that need cotangents.
        active: The positions of the results that get cotangents.
        known: The results, if the operation has already run.
    """

    operands: Values
    given: Sequence[int]
    active: Sequence[int]
    known: Values | None


def dense(tangents: Tangents, like: Values) -> list[Value]:
    """Tangents with arrays or tapes of zeros in place of None."""
    return [t or zeros(x.type) for t, x in zip(tangents, like, strict=True)]


def summed(first: Tangents, second: Tangents) -> list[Tangent]:
    return [add(x, y) if x and y else x or y for x, y in zip(first, second, strict=True)]


def loop_pullback(use: Use, carried: int, backward: Callable[[Values], Values]) -> Pullback:
    """`backward` carries the active state's cotangents, then the given constants' totals."""

    def pullback(cotangents: Tangents, running: Tangents) -> list[Tangent]:
        before = dict(zip(use.given, running, strict=True))
        state = dict(zip(use.active, cotangents, strict=True))
        state.update((p, before.pop(p)) for p in use.given if p >= carried)
        values = backward(dense(list(state.values()), [use.operands[p] for p in state]))
        after = dict(zip(state, values, strict=True))
        return summed([before.get(p) for p in use.given], [after[p] for p in use.given])

    return pullback
