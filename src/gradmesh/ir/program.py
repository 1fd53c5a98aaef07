"""Equations and programs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from gradmesh.ir.source_lines import replayed_source
from gradmesh.ir.types import ArrayType
from gradmesh.ir.values import Value, Values, Var

if TYPE_CHECKING:
    from gradmesh.ir.primitive import Primitive


@dataclass(eq=False, slots=True)
class Equation:
    """`results = op(*operands)`, from the user's line `source`."""

    op: Primitive
    operands: Values
    results: Sequence[Var]
    source: str


@dataclass(eq=False, repr=False)
class Program:
    """A closed, straight-line function: it reads only its inputs and literals."""

    inputs: Sequence[Var]
    equations: Sequence[Equation]
    outputs: Values

    @property
    def input_types(self) -> list[ArrayType]:
        return [var.type for var in self.inputs]

    @property
    def output_types(self) -> list[ArrayType]:
        return [value.type for value in self.outputs]

    @cached_property
    def has_effects(self) -> bool:
        return any(equation.op.has_effects for equation in self.equations)

    @cached_property
    def last_uses(self) -> list[list[Value]]:
        """For each equation, the variables that nothing needs after it."""
        needed = set(self.outputs)
        dying: list[list[Value]] = []
        for equation in reversed(self.equations):
            mentioned = dict.fromkeys([*equation.operands, *equation.results])
            dying.append([v for v in mentioned if isinstance(v, Var) and v not in needed])
            needed.update(mentioned)
        return dying[::-1]

    def walk(self) -> Iterator[Equation]:
        """Every equation, those of nested programs included."""
        for equation in self.equations:
            yield equation
            for body in equation.op.bodies:
                yield from body.walk()


def with_sources(equations: Iterable[Equation]) -> Iterator[Equation]:
    """The equations, such that whatever is emitted for one keeps its source line.

    One with no line, in a body that many lines share, takes that of the operation around it.
    """
    outer = replayed_source.get()
    try:
        for equation in equations:
            replayed_source.set(equation.source or outer)
            yield equation
    finally:
        replayed_source.set(outer)
