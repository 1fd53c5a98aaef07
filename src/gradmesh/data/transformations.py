"""Stages that map, filter, repeat or cut short another stage."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from gradmesh.api import tree
from gradmesh.data.blocks import Block, Positions, as_indices, detached, joined, picked
from gradmesh.data.order import key_of
from gradmesh.data.spec import Spec
from gradmesh.data.stage import Epoch, Rows, Stage, Transformation, skipping


class Map(Transformation):
    def __init__(
        self, parent: Stage, function: Callable[..., Any], threads: int, seed: int | None
    ) -> None:
        super().__init__(parent)
        self.is_plain, self.cost, self.code = False, math.inf, (*parent.code, function)
        self.seed = seed
        self._function = function
        self._threads = threads
        # Its threads start on demand, and end when the stage is collected.
        self._pool = ThreadPoolExecutor(threads, "gradmesh-map")

    def _apply(self, epoch: Epoch, index: int, element: Any) -> Any:
        if self.seed is None:
            return detached(self._function(element))
        key = key_of(self.seed, epoch.number, epoch.pipeline, index)
        return detached(self._function(element, np.random.default_rng(key)))

    def _results(self, epoch: Epoch, elements: Iterable[tuple[int, Any]]) -> Iterator[Any]:
        if self._threads == 1:
            for index, element in elements:
                yield self._apply(epoch, index, element)
            return
        pending: deque[Future[Any]] = deque()
        try:
            for future in self._submitted(epoch, elements):
                pending.append(future)
                if len(pending) >= 2 * self._threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()

    def _submitted(
        self, epoch: Epoch, elements: Iterable[tuple[int, Any]]
    ) -> Iterator[Future[Any]]:
        try:
            for index, element in elements:
                yield self._pool.submit(self._apply, epoch, index, element)
        except Exception as error:
            # The source's error waits its turn behind the elements that came before it.
            failed: Future[Any] = Future()
            failed.set_exception(error)
            yield failed

    def read(self, epoch: Epoch, positions: Positions) -> Block:
        elements = zip(
            as_indices(positions).tolist(), self.parent.read(epoch, positions), strict=True
        )
        return list(self._results(epoch, elements))

    def blocks(self, epoch: Epoch, start: int) -> Iterator[Block]:
        elements = enumerate(self.parent.elements(epoch, start), start)
        return ([result] for result in self._results(epoch, elements))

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
        return epoch._replace(number=epoch.number * (self.count or 1 << 64) + turn)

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
