"""Emitting the hand-over of a parallel statement's parts to a team of threads."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradmesh.backends.native.emit import matmul
from gradmesh.backends.native.emit.kernels import emit_kernel
from gradmesh.backends.native.emit.recipes import call_tasks
from gradmesh.backends.native.emit.support import WORDS, Context, word
from gradmesh.backends.native.emit.tiles import shared
from gradmesh.backends.native.ir.expressions import Buffer
from gradmesh.backends.native.ir.statements import Job, Kernel, Parallel, Product, Tasks
from gradmesh.backends.native.llvm.writer import POINTER, Function, Module, Register
from gradmesh.ir import BOOL, INDEX


def emit_parallel(
    context: Register,
    statement: Parallel,
    pointer: Callable[[Buffer], Register],
    helpers: dict[Any, str],
    write_job: Callable[[Register, Job, Callable[[Buffer], Register]], None],
) -> tuple[Register, str]:
    """Run the parts on the team, whose contexts follow this one.

    Returns whether that failed, and the name of the function that the team runs.
    """
    code = context.code
    task = Function(code.module, POINTER, result=BOOL)
    thread = word(task.parameters[0], Context.THREAD).load()
    table = word(task.parameters[0], Context.ARRAYS).load(POINTER)
    positions: dict[Buffer, int] = {}

    def argument(buffer: Buffer) -> Register:
        return word(table, positions.setdefault(buffer, len(positions))).load(POINTER)

    def own(numbers: Sequence[int]) -> Register:
        """The running part's entry. With tables, the code does not grow with the team."""
        return task.table(np.array(numbers, INDEX)).at(thread, INDEX).load()

    if products := [part for part in statement.parts if isinstance(part, Product)]:
        views = zip(*((part.result, part.left, part.right) for part in products), strict=True)
        addresses = [
            argument(x[0].buffer).at(own([y.offset for y in x]), x[0].dtype) for x in views
        ]
        scratch = own([positions.setdefault(part.scratch, len(positions)) for part in products])
        addresses.append(table.at(scratch, INDEX).load(POINTER))
        calls = [(matmul.emit_product(code.module, x, helpers), (*x.symbols,)) for x in products]
        chosen = own(list(map(calls.index, calls)))
        for call in dict.fromkeys(calls):
            with task.when(chosen.equals(calls.index(call))):
                call[0].call(task.parameters[0], [*addresses, *map(argument, call[1])])
    for number, part in enumerate(statement.parts):
        if isinstance(part, Tasks):
            with task.when(thread.equals(number)):
                call_tasks(task.parameters[0], part, argument, helpers)
        elif isinstance(part, Job):
            write_job(task.parameters[0], part, argument)
        elif isinstance(part, Kernel) and statement.split:
            axis, bounds = statement.split
            routine, buffers = emit_kernel(code.module, part, axis)
            addresses = [
                argument(x).at(thread * statement.strides[x])
                if x in statement.strides
                else argument(x)
                for x in buffers
            ]
            routine.call(task.parameters[0], [*map(own, zip(*bounds, strict=True)), *addresses])
    task.succeed()

    arguments = code.stack(f"[{len(positions)} x ptr]")
    for buffer, position in positions.items():
        word(arguments, position).store(pointer(buffer))
    name = task.finish()
    entry = Register(code, f"@{name}", POINTER)
    count = len(statement.split[1] if statement.split else statement.parts)
    count = statement.team if isinstance(statement.parts[0], Job) else count
    return code.call(_launcher(code.module, count), [context, entry, arguments], BOOL), name


@shared
def _launcher(module: Module, count: int) -> str:
    """It takes the context, the function for this many threads, and that function's arguments."""
    code = Function(module, POINTER, POINTER, POINTER, result=BOOL)
    context, entry, arguments = code.parameters
    team = word(context, WORDS)
    for field in (Context.THREADS, Context.RUNNERS):
        word(team, field).store(code.constant(count))
    with code.count(0, count) as member:
        word(team.at(member * WORDS, INDEX), Context.ENTRY).store(entry)
    workers = word(context, Context.WORKERS).load(POINTER)
    code.give(code.call("gm_launch", [team, workers, arguments], INDEX).differs(0))
    return code.finish()
