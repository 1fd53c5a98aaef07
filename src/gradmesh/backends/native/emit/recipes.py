"""Emitting the function that runs a range of a recipe's tasks."""

from collections.abc import Callable
from typing import Any

from gradmesh.backends.native.emit.polling import Routine, RoutineWriter
from gradmesh.backends.native.ir.expressions import Buffer
from gradmesh.backends.native.ir.recipes import Recipe
from gradmesh.backends.native.ir.statements import Tasks
from gradmesh.backends.native.llvm.writer import POINTER, Module, Register
from gradmesh.ir import INDEX


def call_tasks(
    context: Register,
    statement: Tasks,
    pointer: Callable[[Buffer], Register],
    helpers: dict[Any, Any],
) -> None:
    if (recipe := statement.recipe) not in helpers:
        helpers[recipe] = _emit(context.code.module, recipe, len(statement.arrays))
    arrays = [pointer(x.buffer).at(x.offset, x.dtype) for x in statement.arrays]
    helpers[recipe].call(context, [*statement.range, pointer(statement.scratch), *arrays])


def _emit(module: Module, recipe: Recipe, arrays: int) -> Routine:
    writer = RoutineWriter(module, recipe.work)
    code = writer.code
    start, stop = code.parameter(INDEX), code.parameter(INDEX)
    pointers = [code.parameter(POINTER) for _ in range(1 + arrays)]
    with code.count(0, stop - start) as number:
        recipe.write(code, start + number, *pointers)
        if writer.poller:
            writer.poller.spend(recipe.work // recipe.tasks)
    return writer.finish()
