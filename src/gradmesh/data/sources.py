"""Sources of elements that are not files."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from types import GeneratorType
from typing import Any

import numpy as np

from gradmesh.api import tree
from gradmesh.api.dtypes import unmasked
from gradmesh.data.blocks import Block, Columns, Positions, as_arrays, as_indices, detached
from gradmesh.data.stage import Epoch, Stage, spec_of_rows


class Range(Stage):
    is_indexed = is_plain = True
    cost = 8

    def __init__(self, numbers: range) -> None:
        self.size = len(numbers)
        self._numbers = numbers
        self._structure = tree.flatten(0)[1]

    def read(self, epoch: Epoch, positions: Positions) -> Block:
        values = as_indices(positions) * self._numbers.step + self._numbers.start
        return Columns([values], self._structure)

    def spec(self) -> Any:
        return spec_of_rows(self.read(Epoch(0, 0), range(0)))


class Arrays(Stage):
    is_indexed = True

    def __init__(self, arrays: Any) -> None:
        self._columns = Columns.of(as_arrays(arrays, "arrays"))
        leaves = self._columns.leaves
        if not leaves:
            raise ValueError(f"from_arrays needs at least one array, got {arrays!r}")
        fields = tree.paths(self._columns.structure, "arrays")
        for leaf, field in zip(leaves, fields, strict=True):
            if not leaf.ndim:
                raise ValueError(f"from_arrays needs arrays of rows, but {field} is a scalar")
            if len(leaf) != len(leaves[0]):
                raise ValueError(
                    f"from_arrays needs arrays of one length, but {fields[0]} has "
                    f"{len(leaves[0])} rows and {field} has {len(leaf)}"
                )
        self.size = len(leaves[0])
        self.is_plain = not any(leaf.dtype.hasobject for leaf in leaves)
        if not any(isinstance(leaf, np.memmap) for leaf in leaves):
            self.cost = sum(leaf[:1].nbytes for leaf in leaves)
        self._columns.leaves = list(map(unmasked, leaves))

    def read(self, epoch: Epoch, positions: Positions) -> Block:
        return self._columns.copied(positions)

    def spec(self) -> Any:
        return spec_of_rows(self._columns[:1])


class Indexable(Stage):
    is_indexed = True

    def __init__(self, source: Any) -> None:
        self.size = len(source)
        self._source = source

    def read(self, epoch: Epoch, positions: Positions) -> Block:
        indices = as_indices(positions).tolist()
        # PyTorch's protocol for reading several rows at once, which Hugging Face follows.
        if read_many := getattr(self._source, "__getitems__", None):
            return [detached(row) for row in read_many(indices)]
        return [detached(self._source[index]) for index in indices]


class Generated(Stage):
    def __init__(self, function: Callable[[], Iterable[Any]], is_batched: bool) -> None:
        self.is_batched = is_batched
        self._function = function
        self._used: weakref.WeakSet[Iterator[Any]] = weakref.WeakSet()

    def blocks(self, epoch: Epoch, start: int) -> Iterator[Block]:
        elements = iter(self._function())
        if isinstance(elements, GeneratorType):
            if elements in self._used:
                raise ValueError(
                    "from_generator needs a function that starts a new generator at each call, "
                    "but it returned a used one; pass the generator function itself"
                )
            self._used.add(elements)
        for position, element in enumerate(elements):
            if position >= start:
                yield [detached(element)]
