"""Sources of elements that are not files."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from gradmesh.api import tree
from gradmesh.api.dtypes import unmasked
from gradmesh.data.blocks import Block, Columns, Positions, as_arrays, as_indices, detached
from gradmesh.data.order import key_of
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
        self.code = (source,)
        self._source = source

    def read(self, epoch: Epoch, positions: Positions) -> Block:
        indices = as_indices(positions).tolist()
        # PyTorch's protocol for reading several rows at once, which Hugging Face follows.
        if read_many := getattr(self._source, "__getitems__", None):
            return [detached(row) for row in read_many(indices)]
        return [detached(self._source[index]) for index in indices]


class Generated(Stage):
    def __init__(self, function: Callable[[Epoch], Iterable[Any]], is_batched: bool) -> None:
        self.is_batched = is_batched
        self._function = function
        self._latest: Iterator[Any] | None = None
        self._has_yielded = False

    def blocks(self, epoch: Epoch, start: int) -> Iterator[Block]:
        elements = iter(self._function(epoch))
        # Python's own iterators cannot start again. A class of the user's may, in its `__iter__`.
        if type(elements).__module__ in ("builtins", "itertools"):
            if elements is self._latest:
                raise _used_up("returned an iterator that was read before")
            self._latest = elements
        count = 0
        for count, element in enumerate(elements, 1):
            self._has_yielded = True
            if count > start:
                yield [detached(element)]
        if self._has_yielded and not count:
            raise _used_up("yields nothing now, as if it were used up")


def _used_up(cause: str) -> ValueError:
    return ValueError(
        f"a dataset needs a source that starts anew for each epoch, but this one {cause}; give "
        "from_generator a function that makes a new iterator at each call"
    )


def at_epoch(stream: Any, epoch: Epoch) -> Any:
    """A stream that takes its order from `set_epoch`, as Hugging Face's do."""
    # Streams add the number to a seed of 32 bits, and those of an endless `repeat` are larger.
    limit = 1 << 30
    stream.set_epoch(epoch.number if epoch.number < limit else key_of(epoch.number) % limit)
    return stream
