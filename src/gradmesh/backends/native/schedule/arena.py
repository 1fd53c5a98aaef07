"""Placing a device's buffers in one arena, so that those never alive together share memory.

a = f(x); b = g(a); c = h(b)   ->   a at 0, b after it, and c at 0 again
"""

import bisect
from collections import defaultdict

from gradmesh.backends.native.ir.expressions import Buffer
from gradmesh.backends.native.ir.statements import (
    Barrier,
    Block,
    HostCall,
    Parallel,
    Product,
    Statement,
    Tasks,
    kept_by,
)
from gradmesh.ir.stages import is_checking

ALIGNMENT = 64
# The checked mode's guards are as wide as the widest store.
GUARD_BYTES = 256
SCALAR_BYTES = (1, 2, 4, 8, 16)


def _scalars(block: Block) -> set[Buffer]:
    """Those that no other thread or process sees, which can therefore live in registers."""
    blocks = [block, *(inner for statement in block.walk() for inner in statement.blocks)]
    small = {x for own in blocks for x in own.buffers if x.nbytes in SCALAR_BYTES}
    shared = [
        x for x in block.walk() if isinstance(x, Barrier | HostCall | Tasks | Product | Parallel)
    ]
    return small - kept_by(buffer for x in shared for buffer in (*x.reads, *x.writes))


class Arena:
    """`born` and `dying` list the buffers that each statement is the first or last to need.
    `scalars` get no place."""

    def __init__(self, block: Block, pads: bool = True) -> None:
        self.is_guarded = pads and is_checking()
        self._unit = ALIGNMENT if pads else 1
        self.offsets: dict[Buffer, int] = {}
        self.nbytes = 0
        self.born: dict[Statement, list[Buffer]] = defaultdict(list)
        self.dying: dict[Statement, list[Buffer]] = defaultdict(list)
        self._margin = GUARD_BYTES * self.is_guarded
        self.scalars = _scalars(block)
        self._gaps: list[tuple[int, int]] = []
        self._plan(block)

    def _plan(self, block: Block) -> None:
        last: dict[Buffer, Statement] = {}
        for statement in block.statements:
            used = (kept_by(statement.reads | statement.writes) & block.buffers) - self.scalars
            # Sets have no order, and equal programs should get equal plans.
            for buffer in sorted(used, key=lambda buffer: buffer.number):
                if buffer not in last:
                    self.born[statement].append(buffer)
                last[buffer] = statement
        for buffer, statement in last.items():
            self.dying[statement].append(buffer)
        for statement in block.statements:
            for buffer in self.born[statement]:
                self.offsets[buffer] = self._take(self._padded(buffer)) + self._margin
            for inner in statement.blocks:
                self._plan(inner)
            for buffer in self.dying[statement]:
                start = self.offsets[buffer] - self._margin
                self._release(start, start + self._padded(buffer))

    def _padded(self, buffer: Buffer) -> int:
        return max(1, -(-(buffer.nbytes or 0) // self._unit)) * self._unit + 2 * self._margin

    def _take(self, nbytes: int) -> int:
        fitting = [gap for gap in self._gaps if gap[1] - gap[0] >= nbytes]
        if not fitting:
            at_end = self._gaps and self._gaps[-1][1] == self.nbytes
            start = self._gaps.pop()[0] if at_end else self.nbytes
            self.nbytes = start + nbytes
            return start
        start, stop = min(fitting, key=lambda gap: gap[1] - gap[0])
        position = self._gaps.index((start, stop))
        self._gaps[position : position + 1] = [(start + nbytes, stop)] * (start + nbytes < stop)
        return start

    def _release(self, start: int, stop: int) -> None:
        gaps = self._gaps
        position = bisect.bisect(gaps, (start, stop))
        if position < len(gaps) and gaps[position][0] == stop:
            stop = gaps.pop(position)[1]
        if position and gaps[position - 1][1] == start:
            position -= 1
            start = gaps.pop(position)[0]
        gaps.insert(position, (start, stop))
