"""Emitting the hand-over of a parallel statement's parts to a team of threads."""

from collections.abc import Callable
from typing import Any

from gradmesh.backends.native.emit import matmul
from gradmesh.backends.native.emit.kernels import emit_kernel
from gradmesh.backends.native.emit.recipes import call_tasks
from gradmesh.backends.native.emit.support import WORDS, Context, word
from gradmesh.backends.native.emit.tiles import shared
from gradmesh.backends.native.ir.expressions import Buffer
from gradmesh.backends.native.ir.statements import Job, Parallel, Product, Tasks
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

    for number, part in enumerate(statement.parts):
        if isinstance(part, Product):
            with task.when(thread.equals(number)):
                views = part.result, part.left, part.right
                addresses = [argument(x.buffer).at(x.offset, x.dtype) for x in views]
                routine = matmul.emit_product(code.module, part, helpers)
                routine.call(
                    task.parameters[0], [*addresses, *map(argument, [part.scratch, *part.symbols])]
                )
        elif isinstance(part, Tasks):
            with task.when(thread.equals(number)):
                call_tasks(task.parameters[0], part, argument, helpers)
        elif isinstance(part, Job):
            write_job(task.parameters[0], part, argument)
        elif statement.split:
            axis, bounds = statement.split
            routine, buffers = emit_kernel(code.module, part, axis)
            for own, interval in enumerate(bounds):
                with task.when(thread.equals(own)):
                    addresses = [argument(b).at(own * statement.strides.get(b, 0)) for b in buffers]
                    routine.call(task.parameters[0], [*interval, *addresses])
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
