"""What every source and transformation of a dataset provides."""

import copy
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

from gradmesh.api import tree
from gradmesh.data.blocks import Block, Positions, stacked
from gradmesh.data.spec import Spec

# A count, `math.inf`, or None for unknown.
Size = int | float | None
# About the size of the blocks in which sources are read.
BLOCK_BYTES = 1 << 18


class Epoch(NamedTuple):
    """One pass over a stage. `salt` stands in for the seed of a shuffle that was given none."""

    number: int
    salt: int
    # Under `distribute_from_function`, which pipeline reads it.
    pipeline: int = 0


class Rows(NamedTuple):
    """The elements of an indexed stage that make one batch."""

    stage: Stage
    epoch: Epoch
    positions: range


class Stage:
    """A sequence of elements for each epoch. It keeps no position, so readers can share it.

    An indexed stage defines `read`, and any other defines `blocks`.
    """

    size: Size = None
    is_indexed = False
    is_batched = False
    # No user code runs: every process gets the same values, dtypes and shapes.
    is_plain = False
    # The bytes of an element that is only copied from memory; otherwise infinite.
    cost: float = math.inf
    # The user's functions and sources that `read` calls.
    code: tuple[Any, ...] = ()

    def read(self, epoch: Epoch, positions: Positions) -> Block:
        """The elements at these positions, in memory that nothing else refers to."""
        raise TypeError(f"{type(self).__name__} can only be read in order")

    def blocks(self, epoch: Epoch, start: int) -> Iterator[Block]:
        """The elements from position `start` on."""
        assert self.size is not None
        step = max(1, int(BLOCK_BYTES / max(self.cost, 64)))
        while start < self.size:
            stop = int(min(start + step, self.size))
            yield self.read(epoch, range(start, stop))
            start = stop

    def elements(self, epoch: Epoch, start: int) -> Iterator[Any]:
        for block in self.blocks(epoch, start):
            yield from block

    def indexed(self) -> Stage | None:
        """A stage with the same elements that can be read in any order, if there is one."""
        return self if self.is_indexed else None

    def rows_of(self, epoch: Epoch, position: int) -> Rows | None:
        """Where a batch comes from, if its rows can be read apart from each other."""
        return None

    def spec(self) -> Any:
        for element in self.elements(Epoch(0, 0), 0):
            return spec_of_rows([element])
        raise ValueError("element_spec needs an element to look at, but the dataset is empty")

    def outline(self) -> str:
        """What decides the element at a position. Saved iterator states hold this text."""
        return f"source({'?' if self.size is None else self.size})"


class Transformation(Stage):
    """A stage that draws on another, and is like it unless it says otherwise."""

    def __init__(self, parent: Stage) -> None:
        self.parent = parent
        self.size = parent.size
        self.is_indexed = parent.is_indexed
        self.is_batched = parent.is_batched
        self.is_plain = parent.is_plain
        self.cost = parent.cost
        self.code = parent.code

    def over(self, parent: Stage) -> Self:
        """The same transformation, of the parent's elements in another form or order."""
        other = copy.copy(self)
        other.parent, other.is_indexed = parent, parent.is_indexed
        return other

    def indexed(self) -> Stage | None:
        parent = self.parent.indexed()
        return None if parent is None else self.over(parent)

    def spec(self) -> Any:
        return self.parent.spec()

    def outline(self) -> str:
        return self.parent.outline()


def spec_of_rows(block: Block) -> Any:
    return tree.map(lambda leaf: Spec(leaf.shape[1:], leaf.dtype), stacked(block))


def skipping(blocks: Iterable[Block], count: int) -> Iterator[Block]:
    """The blocks without their first `count` elements."""
    for block in blocks:
        if count < len(block):
            yield block[count:] if count else block
        count = max(0, count - len(block))
