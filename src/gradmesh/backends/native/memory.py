"""Placing a device's buffers in one arena, so that those never alive together share memory."""

import bisect
from collections import defaultdict

from gradmesh.backends.native.expressions import Buffer
from gradmesh.backends.native.statements import Block, kept_by

ALIGNMENT = 64


class Arena:
    def __init__(self, block: Block) -> None:
        self.offsets: dict[Buffer, int] = {}
        self.nbytes = 0
        self._gaps: list[tuple[int, int]] = []
        self._plan(block)

    def _plan(self, block: Block) -> None:
        used = [
            # Sets have no order, and equal programs should get equal plans.
            sorted(kept_by(s.reads | s.writes) & block.buffers, key=lambda buffer: buffer.number)
            for s in block.statements
        ]
        dying = defaultdict(list)
        for buffer, last in {b: number for number, own in enumerate(used) for b in own}.items():
            dying[last].append(buffer)
        for number, statement in enumerate(block.statements):
            for buffer in used[number]:
                if buffer not in self.offsets:
                    self.offsets[buffer] = self._take(_padded(buffer))
            for inner in statement.blocks:
                self._plan(inner)
            for buffer in dying[number]:
                self._release(self.offsets[buffer], self.offsets[buffer] + _padded(buffer))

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


def _padded(buffer: Buffer) -> int:
    return max(1, -(-(buffer.nbytes or 0) // ALIGNMENT)) * ALIGNMENT
