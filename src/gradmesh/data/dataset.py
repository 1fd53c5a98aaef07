"""Datasets of rows held in arrays."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gradmesh.api import tree
from gradmesh.ir import NDArray


class Dataset:
    """A sequence of examples. Each `iter()` starts a new epoch."""

    def __init__(self, cardinality: int, read: Callable[[int, Any], Any]) -> None:
        self.cardinality = cardinality
        self._read = read
        self._epochs = itertools.count()

    @staticmethod
    def from_arrays(arrays: Any) -> Dataset:
        """The rows of a tree of arrays."""
        columns = tree.map(np.array, arrays)
        lengths = {len(column) for column in tree.leaves(columns)}
        if len(lengths) != 1:
            raise ValueError(f"from_arrays needs arrays of one length, got {sorted(lengths)}")
        return Dataset(lengths.pop(), lambda _, rows: tree.map(lambda x: x[rows], columns))

    def shuffle(self, seed: int = 0) -> Dataset:
        """The same examples, in a new order each epoch."""

        def order(epoch: int) -> NDArray:
            return np.random.default_rng([seed, epoch]).permutation(self.cardinality)

        return Dataset(self.cardinality, lambda epoch, rows: self._read(epoch, order(epoch)[rows]))

    def batch(self, size: int) -> Dataset:
        """Stack each `size` examples. The last batch may be shorter."""

        def read(epoch: int, number: int) -> Any:
            stop = min(self.cardinality, (number + 1) * size)
            return self._read(epoch, np.arange(number * size, stop))

        return Dataset(-(-self.cardinality // size), read)

    def __iter__(self) -> Iterator[Any]:
        epoch = next(self._epochs)
        return (self._read(epoch, position) for position in range(self.cardinality))
