"""Finding loops whose trips can run in any order, whatever loops and branches they hold.

    While(t): While(u): ...; y[t] = ...; s = s + ...   ->   independent, with the total s

Two trips are compared by giving the second its own copy of each symbol that the loop defines.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradmesh.backends.native.ir.expressions import Affine, Buffer, Moved, Node, Symbol, reachable
from gradmesh.backends.native.ir.statements import (
    Block,
    Check,
    Choice,
    Kernel,
    Let,
    Product,
    Statement,
    Total,
    While,
)
from gradmesh.backends.native.ir.tensors import View
from gradmesh.backends.native.lower.overlap import Access
from gradmesh.backends.native.lower.totals import as_total

# Comparing more accesses than this in pairs would slow compiling.
MOST_ACCESSES = 24


class _Use(NamedTuple):
    """`combiner` names the operation, if the access only adds to a total."""

    access: Access
    writes: bool = False
    combiner: str = ""


class _Unsuited(Exception):
    """The loop does something that cannot be compared between trips."""


def independent_totals(loop: While, state: Sequence[View], may_reorder: bool) -> list[Total] | None:
    """What of a counted loop's state the trips add to, if they share nothing else."""
    if loop.rotation:
        return None
    nest = _Nest(loop)
    try:
        uses = list(nest.uses(loop.body))
    except _Unsuited:
        return None
    by_memory: dict[Buffer, dict[_Use, None]] = defaultdict(dict)
    for use in uses:
        buffer = nest.memory(use.access.buffer)
        by_memory[buffer.root][use._replace(access=use.access._replace(buffer=buffer))] = None
    totals, views = [], {x.buffer: x for x in state}
    for root, own in by_memory.items():
        if root in nest.private or not nest.has_conflicts(list(own)):
            continue
        combiners = {use.combiner for use in own}
        if len(combiners) > 1 or not all(combiners) or root not in views:
            return None
        if views[root].dtype.kind in "fc" and not may_reorder:
            return None
        totals.append(Total(views[root], *combiners))
    return totals


def _reading(nodes: Sequence[Node], statement: Statement) -> Iterator[_Use]:
    where = (*statement.facts, *(statement.domain if isinstance(statement, Kernel) else ()))
    return (_Use(Access.of(x, where)) for x in reachable(nodes) if x.op == "load")


class _Nest:
    def __init__(self, loop: While) -> None:
        self._trip = loop.trip
        self._pointers = loop.initial | loop.aliases
        self._twins = {loop.trip: _twin(loop.trip)}
        self.private: set[Buffer] = set()

    def memory(self, buffer: Buffer) -> Buffer:
        while buffer in self._pointers:
            buffer = self._pointers[buffer]
        return buffer

    def uses(self, block: Block) -> Iterator[_Use]:
        self.private |= block.buffers
        for statement in block.statements:
            yield from self._own_uses(statement)
            # What a failure reads no longer matters.
            for inner in () if isinstance(statement, Check) else statement.blocks:
                yield from self.uses(inner)

    def _own_uses(self, statement: Statement) -> Iterator[_Use]:
        match statement:
            case Kernel():
                yield from self._kernel_uses(statement)
            case Let(symbol=symbol) if symbol.definition:
                self._twins[symbol] = _twin(symbol)
                yield from _reading([symbol.definition], statement)
            case Check():
                yield from _reading([statement.holds], statement)
            case Choice():
                yield from _reading([statement.index.at(())], statement)
            case While():
                self._twins |= {x: _twin(x) for x in (statement.trip, statement.total)}
                self._pointers |= statement.initial | statement.aliases
                if not self.private.issuperset(map(self.memory, statement.rotation)):
                    raise _Unsuited
                yield from _reading([statement.condition], statement)
            case Product():
                for x in (statement.result, statement.left, statement.right):
                    yield _Use(Access(x.buffer.root, None, ()), x is statement.result)
            case _:
                raise _Unsuited

    def _kernel_uses(self, kernel: Kernel) -> Iterator[_Use]:
        needed: list[Node] = []
        for store in (x for x in kernel.stores if x.buffer not in kernel.unstored):
            total = as_total(store)
            combiner = store.reduction if store.dynamic else total[0] if total else ""
            yield _Use(Access.of(store, (*kernel.facts, *kernel.domain)), True, combiner)
            needed += [total[1] if total else store.value, *store.dynamic]
        if any(isinstance(x, Moved) for x in (*kernel.writes, *(y.detail for y in kernel.loads))):
            raise _Unsuited
        yield from _reading(needed, kernel)

    def has_conflicts(self, uses: Sequence[_Use]) -> bool:
        """Whether one trip may touch an element that another writes."""
        if not any(use.writes for use in uses) or len(uses) > MOST_ACCESSES:
            return any(use.writes for use in uses)
        later = (Affine.of(self._trip).minus(self._twins[self._trip]).shifted(-1),)
        return any(
            x.access.meets(self._in_other_trip(y.access), only=later)
            for x, y in itertools.product(uses, repeat=2)
            if x.writes or y.writes
        )

    def _in_other_trip(self, x: Access) -> Access:
        where = tuple(bound.substituted(self._twins) for bound in x.where)
        return Access(x.buffer, x.position and x.position.substituted(self._twins), where)


def _twin(symbol: Symbol) -> Affine:
    return Affine.of(Symbol(symbol.low, symbol.high))
