"""Letting Ctrl-C, and the failures of other threads, end long work."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gradmesh.backends.native.emit.support import Request
from gradmesh.backends.native.ir.statements import Block, While
from gradmesh.backends.native.llvm.writer import POINTER, Function, Module, Register, Variable
from gradmesh.ir import BOOL, INDEX

# Code looks at the clock after about this many instructions, which makes the look cost nothing.
POLL_WORK = 1 << 20
# A kernel or product with less work ends within half a second, even if each load misses the cache.
LONG_WORK = 1 << 25


def most_work(block: Block) -> int:
    """A bound on the instructions of one run. A loop of unknown length makes it vast."""
    return sum(
        statement.work
        + max(map(most_work, statement.blocks), default=0)
        * (statement.most_trips if isinstance(statement, While) else 1)
        for statement in block.statements
    )


class Poller:
    """Counts the work of a function that returns whether it failed."""

    def __init__(self, context: Register) -> None:
        self._context = context
        self._budget = Variable(context.code, INDEX)
        self._budget.set(POLL_WORK)

    def spend(self, work: int | Register) -> None:
        code, budget = self._context.code, self._budget
        budget.set(budget.get() - (min(work, POLL_WORK + 1) if isinstance(work, int) else work))
        with code.when(budget.get() < 0, rarely=True):
            budget.set(POLL_WORK)
            code.fail_if(code.call("gm_poll", [self._context, int(Request.POLL), 0, 0], BOOL))


class Routine(NamedTuple):
    """A kernel's or product's function. One that `polls` takes the context first, and can fail."""

    name: str
    polls: bool

    def call(self, context: Register, arguments: Sequence[Any]) -> None:
        code = context.code
        if self.polls:
            code.fail_if(code.call(self.name, [context, *arguments], BOOL))
        else:
            code.run(self.name, *arguments)


class RoutineWriter:
    """The function of a routine with this much work, while it is being written."""

    def __init__(self, module: Module, work: int) -> None:
        is_long = work >= LONG_WORK
        self.code = Function(module, result=BOOL if is_long else None)
        self.poller = Poller(self.code.parameter(POINTER)) if is_long else None

    def finish(self) -> Routine:
        if self.poller:
            self.code.succeed()
        return Routine(self.code.finish(), bool(self.poller))
