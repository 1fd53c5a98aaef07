"""What the routines share."""

from collections.abc import Iterator, Sequence
from typing import Any

from gradmesh.backends.native.ir.recipes import Recipe
from gradmesh.backends.native.ir.statements import Tasks, roots
from gradmesh.backends.native.ir.tensors import View
from gradmesh.backends.native.llvm.writer import Register
from gradmesh.backends.native.lower.frame import Frame


def add_routine(
    frame: Frame, recipe: Recipe, operands: Sequence[View], results: Sequence[View]
) -> None:
    """Run all of a recipe's tasks. An array that is updated in place is in both lists."""
    if recipe.tasks:
        arrays, whole = [*operands, *results], (0, recipe.tasks)
        frame.add(Tasks(recipe, arrays, whole, reads=roots(operands), writes=roots(results)))


def unravel(number: Register, lengths: Sequence[int]) -> list[Any]:
    """The index, in an array of these lengths, of the element with this row-major number."""

    def digits(rest: Register) -> Iterator[Register]:
        for length in lengths[:0:-1]:
            yield rest % length
            rest = rest / length
        yield rest

    return list(digits(number))[::-1][: len(lengths)]
