"""Shuffling: a permutation of all positions where that is possible, else through a buffer."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradmesh.api import tree
from gradmesh.data.blocks import Block, Positions, detached
from gradmesh.data.files import Files
from gradmesh.data.order import Permutation, key_of, random_bits
from gradmesh.data.stage import Epoch, Rows, Stage, Transformation
from gradmesh.data.transformations import Filter, Map, Repeat

_BUFFER_ELEMENTS = 10_000
_BUFFER_BYTES = 64 << 20


def shuffled(stage: Stage, seed: int | None, buffer_size: int | None) -> Stage:
    if buffer_size is not None:
        return Buffered(stage, seed, buffer_size)
    indexed = stage.indexed() if isinstance(stage.size, int) else None
    # A shuffle commutes with these, and the nearer it is to the source, the more it can reach.
    # A seeded map is passed only where it must be, since its elements' indices then change.
    is_passed = isinstance(stage, Map) and (stage.seed is None or indexed is None)
    if (
        is_passed
        or isinstance(stage, Filter)
        or (isinstance(stage, Repeat) and stage.count is None)
    ):
        assert isinstance(stage, Transformation)
        return stage.over(shuffled(stage.parent, seed, None))
    return Buffered(stage, seed, None) if indexed is None else Permuted(indexed, seed)


class _Shuffle(Transformation):
    def __init__(self, parent: Stage, seed: int | None) -> None:
        super().__init__(parent)
        self._seed = seed

    def _key(self, epoch: Epoch) -> int:
        if self._seed is None:
            return key_of(epoch.salt, epoch.number, 0)
        return key_of(self._seed, epoch.number)


class Permuted(_Shuffle):
    def __init__(self, parent: Stage, seed: int | None) -> None:
        super().__init__(parent, seed)
        self._latest: tuple[Epoch, Permutation] | None = None

    def _order(self, epoch: Epoch) -> Permutation:
        latest = self._latest
        if latest is None or latest[0] != epoch:
            latest = self._latest = epoch, Permutation(int(self.size or 0), self._key(epoch))
        return latest[1]

    def read(self, epoch: Epoch, positions: Positions) -> Block:
        return self.parent.read(epoch, self._order(epoch)[positions])

    def rows_of(self, epoch: Epoch, position: int) -> Rows | None:
        return self.parent.rows_of(epoch, int(self._order(epoch)[range(position, position + 1)][0]))

    def outline(self) -> str:
        return f"{self.parent.outline()}.shuffle({self._seed})"


class Buffered(_Shuffle):
    """Each element enters a buffer, from which a random one leaves."""

    def __init__(self, parent: Stage, seed: int | None, capacity: int | None) -> None:
        super().__init__(parent, seed)
        self.is_indexed, self.cost = False, math.inf
        self._capacity = capacity

    def indexed(self) -> None:
        return None

    def blocks(self, epoch: Epoch, start: int) -> Iterator[Block]:
        return ([x] for x in itertools.islice(self._mixed(epoch), start, None))

    def _mixed(self, epoch: Epoch) -> Iterator[Any]:
        key, parent = self._key(epoch), self.parent
        if isinstance(parent, Files):
            parent = parent.reordered(key)
        draws, buffer, capacity = _draws(key), list[Any](), self._capacity

        def leaving() -> Any:
            slot = next(draws) % len(buffer)
            buffer[slot], buffer[-1] = buffer[-1], buffer[slot]
            return buffer.pop()

        for element in parent.elements(epoch, 0):
            # A row that is a view would keep its whole block alive.
            buffer.append(detached(element))
            capacity = capacity or _default_capacity(element)
            if len(buffer) >= capacity:
                yield leaving()
        while buffer:
            yield leaving()

    def outline(self) -> str:
        return f"{self.parent.outline()}.shuffle({self._seed}, buffer_size={self._capacity})"


def _default_capacity(element: Any) -> int:
    nbytes = sum(x.nbytes if isinstance(x, np.ndarray) else 8 for x in tree.leaves(element))
    return min(_BUFFER_ELEMENTS, max(16, _BUFFER_BYTES // max(nbytes, 1)))


def _draws(key: int) -> Iterator[int]:
    for start in itertools.count(0, 1024):
        yield from random_bits(key, np.arange(start, start + 1024, dtype=np.uint64)).tolist()
