"""Stages that map, filter, batch, repeat or cut short another stage."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from gradmesh.api import tree
from gradmesh.data.blocks import Block, Positions, as_indices, detached, joined, picked, stacked
from gradmesh.data.spec import Spec
from gradmesh.data.stage import Epoch, Rows, Stage, Transformation, skipping


class Map(Transformation):
    def __init__(self, parent: Stage, function: Callable[[Any], Any], threads: int) -> None:
        super().__init__(parent)
        self.is_plain, self.cost = False, math.inf
        self._function = function
        self._threads = threads
        # Its threads start on demand, and end when the stage is collected.
        self._pool = ThreadPoolExecutor(threads, "gradmesh-map")

    def _apply(self, element: Any) -> Any:
        return detached(self._function(element))

    def _results(self, elements: Iterator[Any]) -> Iterator[Any]:
        if self._threads == 1:
            for element in elements:
                yield self._apply(element)
            return
        pending: deque[Future[Any]] = deque()
        try:
            for future in self._submitted(elements):
                pending.append(future)
                if len(pending) >= 2 * self._threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()

    def _submitted(self, elements: Iterator[Any]) -> Iterator[Future[Any]]:
        try:
            for element in elements:
                yield self._pool.submit(self._apply, element)
        except Exception as error:
            # The source's error waits its turn behind the elements that came before it.
            failed: Future[Any] = Future()
            failed.set_exception(error)
            yield failed

    def read(self, epoch: Epoch, positions: Positions) -> Block:
        return list(self._results(iter(self.parent.read(epoch, positions))))

    def blocks(self, epoch: Epoch, start: int) -> Iterator[Block]:
        return ([result] for result in self._results(self.parent.elements(epoch, start)))

    def spec(self) -> Any:
        spec = Stage.spec(self)
        if not self.is_batched or all(None not in x.shape for x in tree.leaves(self.parent.spec())):
            return spec
        return tree.map(lambda x: Spec((None, *x.shape[1:]), x.dtype) if x.shape else x, spec)


class Filter(Transformation):
    def __init__(self, parent: Stage, predicate: Callable[[Any], Any]) -> None:
        super().__init__(parent)
        self.size = 0 if parent.size == 0 else None
        self.is_indexed, self.is_plain, self.cost = False, False, math.inf
        self._predicate = predicate

    def over(self, parent: Stage) -> Filter:
        return Filter(parent, self._predicate)

    def indexed(self) -> None:
        return None

    def blocks(self, epoch: Epoch, start: int) -> Iterator[Block]:
        kept = ([x] for x in self.parent.elements(epoch, 0) if self._predicate(x))
        return itertools.islice(kept, start, None)

    def outline(self) -> str:
        return f"{self.parent.outline()}.filter()"


class Batch(Transformation):
    def __init__(self, parent: Stage, length: int, drop_remainder: bool) -> None:
        super().__init__(parent)
        if isinstance(parent.size, int):
            self.size = parent.size // length if drop_remainder else -(-parent.size // length)
        self.is_batched, self.cost = True, parent.cost * length
        self._length = length
        self._drop_remainder = drop_remainder

    def _span(self, position: int) -> range:
        start = position * self._length
        return range(start, int(min(start + self._length, self.parent.size or 0)))

    def rows_of(self, epoch: Epoch, position: int) -> Rows | None:
        return Rows(self.parent, epoch, self._span(position)) if self.is_indexed else None

    def read(self, epoch: Epoch, positions: Positions) -> Block:
        return [stacked(self.parent.read(epoch, self._span(int(p)))) for p in positions]

    def blocks(self, epoch: Epoch, start: int) -> Iterator[Block]:
        if not self.is_indexed:
            return self._gathered(self.parent.blocks(epoch, start * self._length))
        positions = (
            range(start, self.size) if isinstance(self.size, int) else itertools.count(start)
        )
        return ([stacked(self.parent.read(epoch, self._span(p)))] for p in positions)

    def _gathered(self, blocks: Iterator[Block]) -> Iterator[Block]:
        parts: list[Block] = []
        missing = self._length
        for block in blocks:
            used, count = 0, len(block)
            while count - used >= missing:
                yield [stacked(joined([*parts, block[used : used + missing]]))]
                parts, used, missing = [], used + missing, self._length
            if used < count:
                parts.append(block[used:])
                missing -= count - used
        if parts and not self._drop_remainder:
            yield [stacked(joined(parts))]

    def spec(self) -> Any:
        length = self._length if self._drop_remainder else None
        return tree.map(lambda x: Spec((length, *x.shape), x.dtype), self.parent.spec())

    def outline(self) -> str:
        return f"{self.parent.outline()}.batch({self._length})"


class Repeat(Transformation):
    def __init__(self, parent: Stage, count: int | None) -> None:
        super().__init__(parent)
        if parent.size == 0 or count == 0:
            self.size = 0
        elif count is None:
            self.size = math.inf
        elif parent.size is not None:
            self.size = parent.size * count
        self.count = count

    def _inner(self, epoch: Epoch, turn: int) -> Epoch:
        """Each turn is an epoch of the parent that no other epoch of this stage uses."""
        return Epoch(epoch.number * (self.count or 1 << 64) + turn, epoch.salt)

    def _locate(self, position: int) -> tuple[int, int]:
        """The turn, and the position within it."""
        size = self.parent.size
        return divmod(position, size) if isinstance(size, int) and size else (0, position)

    def rows_of(self, epoch: Epoch, position: int) -> Rows | None:
        turn, position = self._locate(position)
        return self.parent.rows_of(self._inner(epoch, turn), position)

    def read(self, epoch: Epoch, positions: Positions) -> Block:
        size = self.parent.size
        if not isinstance(size, int) or not len(positions):
            return self.parent.read(self._inner(epoch, 0), positions)
        if isinstance(positions, range):
            turn, start = divmod(positions.start, size)
            if (stop := start + len(positions)) <= size:
                return self.parent.read(self._inner(epoch, turn), range(start, stop))
        turns, within = np.divmod(as_indices(positions), size)
        parts = [
            self.parent.read(self._inner(epoch, turn), within[turns == turn])
            for turn in np.unique(turns).tolist()
        ]
        return picked(joined(parts), np.argsort(np.argsort(turns, kind="stable")))

    def blocks(self, epoch: Epoch, start: int) -> Iterator[Block]:
        if self.parent.size is None:
            return skipping(self._turns(epoch, 0, 0), start)
        return self._turns(epoch, *self._locate(start))

    def _turns(self, epoch: Epoch, first: int, start: int) -> Iterator[Block]:
        for turn in itertools.count(first) if self.count is None else range(first, self.count):
            is_empty = not start
            for block in self.parent.blocks(self._inner(epoch, turn), start):
                is_empty = False
                yield block
            if is_empty and self.count is None:
                return
            start = 0


class Take(Transformation):
    def __init__(self, parent: Stage, count: int) -> None:
        super().__init__(parent)
        if parent.size is not None or not count:
            self.size = int(min(count, parent.size or 0))
        self._count = count

    def rows_of(self, epoch: Epoch, position: int) -> Rows | None:
        return self.parent.rows_of(epoch, position)

    def read(self, epoch: Epoch, positions: Positions) -> Block:
        return self.parent.read(epoch, positions)

    def blocks(self, epoch: Epoch, start: int) -> Iterator[Block]:
        left = self._count - start
        if left <= 0:
            return
        for block in self.parent.blocks(epoch, start):
            yield block[:left]
            left -= len(block)
            if left <= 0:
                return
