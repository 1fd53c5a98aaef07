"""Running a linear program backwards.

    dy = dx * c; dz = Reduce(add, dy)   ->   ct_y = Broadcast(ct_z); ct_x = ct_y * c

The transpose of `where` does not zero a cotangent at once. It attaches a mask, which follows the
cotangent through elementwise operations and is applied after them. So the side that was not
selected gives exactly zero even if its derivative is NaN, and any other NaN is left to be seen.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradmesh.ir import ArrayType, Builder, Equation, Shape, Value, Values, Var
from gradmesh.ir.builder import PartialBuilder
from gradmesh.ir.primitive import Contribution, Primitive, Tangent
from gradmesh.ir.program import with_sources
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.movement import broadcast_labels, broadcast_to, reshape
from gradmesh.primitives.arrays.reduction import reduce, sum_to
from gradmesh.primitives.control.tape import zeros
from gradmesh.transforms.autodiff.pullbacks import Pullback

# The elements at which each condition has the paired truth value.
Mask = tuple[tuple[Value, bool], ...]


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


class Term(NamedTuple):
    """A cotangent that is zero outside `mask`, once the `pending` part of that is applied."""

    value: Value
    mask: Mask = ()
    pending: Mask = ()

    def settled(self) -> Value:
        value = self.value
        for condition, holds in self.pending:
            value = scalar.where(condition, *((value, 0) if holds else (0, value)))
        return value


class Totals:
    """The cotangent collected so far for each linear variable, as one term for each mask."""

    def __init__(self) -> None:
        self._terms: dict[Value, dict[Mask, Term]] = {}

    def contribute(self, var: Value, term: Contribution | None) -> None:
        if isinstance(term, Value):
            self.add(var, Term(term))
        elif term is not None:
            self._terms[var] = {(): Term(term(self.take(var) or zeros(var.type)))}

    def add(self, var: Value, term: Term) -> None:
        if term.value.shape != var.shape:
            passes_on = isinstance(var, Var) and var.equation and var.equation.op.passes_masks
            mask = _shrunk(term.mask, term.value.shape, var.shape) if passes_on else ()
            term = Term(sum_to(term.settled(), var.shape), mask)
        terms = self._terms.setdefault(var, {})
        if earlier := terms.get(term.mask):
            pending = tuple(dict.fromkeys(earlier.pending + term.pending))
            term = Term(scalar.add(earlier.value, term.value), term.mask, pending)
        terms[term.mask] = term

    def take(self, var: Value) -> Tangent:
        """Remove a variable's total, and return it with its masks applied."""
        terms = self._terms.pop(var, None)
        return functools.reduce(scalar.add, map(Term.settled, terms.values())) if terms else None

    def take_masked(self, var: Value) -> Term | None:
        terms = self._terms.get(var, {})
        if len(terms) == 1:
            return self._terms.pop(var).popitem()[1]
        total = self.take(var)
        return Term(total, _either(list(terms))) if total else None


def _as_condition(mask: Mask) -> Value:
    conditions = [x if holds else scalar.bitwise_invert(x) for x, holds in mask]
    return functools.reduce(scalar.bitwise_and, conditions)


def _either(masks: Sequence[Mask]) -> Mask:
    """The union of masks."""
    common = tuple(test for test in masks[0] if all(test in mask for mask in masks))
    rests = [tuple(test for test in mask if test not in common) for mask in masks]
    singles = {rest[0] for rest in rests if len(rest) == 1}
    if not all(rests) or any((condition, not holds) in singles for condition, holds in singles):
        return common
    return (*common, (functools.reduce(scalar.bitwise_or, map(_as_condition, rests)), True))


def _shrunk(mask: Mask, shape: Shape, smaller: Shape) -> Mask:
    """The mask of a cotangent that is summed to a smaller shape."""
    if not any(condition.shape for condition, _ in mask):
        return mask
    kept = broadcast_labels(smaller, shape)
    whole = broadcast_to(_as_condition(mask), shape)
    anywhere = reduce("maximum", whole, [axis for axis in range(len(shape)) if axis not in kept])
    return ((reshape(anywhere, smaller), True),)


def transpose(linear: Builder, totals: Totals) -> None:
    """Carry cotangents from the results of the recorded equations to their inputs."""
    for equation in with_sources(linear.equations[::-1]):
        op, operands = equation.op, equation.operands
        if isinstance(op, Transposed):
            _pull_back(equation, op.pullback, totals)
            continue
        # Last first: a write's transpose reads the slice before it overwrites it in place.
        owned = [p for p in reversed(range(len(operands))) if linear.owns(operands[p])]
        if op.passes_masks:
            if term := totals.take_masked(equation.results[0]):
                for position in owned:
                    totals.add(operands[position], _through(op, term, operands, position))
        elif cotangent := totals.take(equation.results[0]):
            for position in owned:
                totals.contribute(operands[position], op.transpose(cotangent, operands, position))


def _through(op: Primitive, term: Term, operands: Values, position: int) -> Term:
    """A term after the transpose of an elementwise operation."""
    if op.selects:
        test = (operands[0], position == 1)
        if test in term.mask:
            return term
        return Term(term.value, (*term.mask, test), (*term.pending, test))
    value = op.transpose(term.value, operands, position)
    assert isinstance(value, Value)
    keeps_zeros = not term.mask or value is term.value or op.keeps_zeros
    return Term(value, term.mask, term.pending if keeps_zeros else term.mask)


def _pull_back(equation: Equation, pullback: Pullback, totals: Totals) -> None:
    cotangents = [totals.take(result) for result in equation.results]
    if any(cotangents):
        running = [totals.take(operand) for operand in equation.operands]
        for operand, total in zip(equation.operands, pullback(cotangents, running), strict=True):
            totals.contribute(operand, total)
