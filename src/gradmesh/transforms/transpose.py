"""Running a linear program backwards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gradmesh.ir import ArrayType, Builder, Equation, Primitive, Tangent, Value
from gradmesh.ir.builder import PartialBuilder
from gradmesh.ir.primitive import Contribution
from gradmesh.ir.program import replay
from gradmesh.primitives.reduction import sum_to
from gradmesh.primitives.scalar import add
from gradmesh.primitives.tape import zeros

# (cotangents of the results, running totals for the operands) -> the new totals
Pullback = Callable[[Sequence[Tangent], Sequence[Tangent]], Sequence[Tangent]]


@dataclass(frozen=True, eq=False)
class Transposed(Primitive):
    """A linear map of which only the transpose is known, such as a loop's derivative."""

    pullback: Pullback
    result_types: Sequence[ArrayType]

    def infer(self, *types: ArrayType) -> Sequence[ArrayType]:
        return self.result_types


class LinearBuilder(PartialBuilder):
    """Records what depends on tangents. Its equations refer to other values directly."""

    def lift(self, value: Value) -> Value:
        return value


class Totals(dict[Value, Value]):
    """The cotangent collected so far for each linear variable."""

    def contribute(self, var: Value, term: Contribution | None) -> None:
        if term is None:
            return
        total = self.get(var)
        if not isinstance(term, Value):
            self[var] = term(total or zeros(var.type))
        else:
            term = sum_to(term, var.shape)
            self[var] = add(total, term) if total else term


def transpose(linear: Builder, totals: Totals) -> None:
    """Carry cotangents from the results of the recorded equations to their inputs."""
    for equation in replay(linear.equations[::-1]):
        cotangents = [totals.pop(result, None) for result in equation.results]
        if isinstance(equation.op, Transposed):
            if any(cotangents):
                _pull_back(equation, equation.op.pullback, cotangents, totals)
        elif cotangent := cotangents[0]:
            # Last first: a write's transpose reads the slice before it overwrites it in place.
            for position, operand in reversed(list(enumerate(equation.operands))):
                if linear.owns(operand):
                    term = equation.op.transpose(cotangent, equation.operands, position)
                    totals.contribute(operand, term)


def _pull_back(
    equation: Equation, pullback: Pullback, cotangents: Sequence[Tangent], totals: Totals
) -> None:
    running = [totals.pop(operand, None) for operand in equation.operands]
    for operand, total in zip(equation.operands, pullback(cotangents, running), strict=True):
        totals.contribute(operand, total)
