"""The rows of several files as one stage."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gradmesh.data.blocks import Block, Positions, as_indices, joined, picked
from gradmesh.data.files.arrays import ArrayFile
from gradmesh.data.files.base import File
from gradmesh.data.files.spool import Spool
from gradmesh.data.order import Permutation
from gradmesh.data.stage import Epoch, Stage, spec_of_rows


class Files(Stage):
    def __init__(self, files: Sequence[File]) -> None:
        self._files = files
        self._starts = np.cumsum([0, *(file.rows for file in files)])
        self._arrays = [file for file in files if isinstance(file, ArrayFile) and file.is_indexed]
        self._spool: Spool | None = None
        self._spooling = threading.Lock()
        self.size = int(self._starts[-1])
        self.is_indexed = len(self._arrays) == len(files)
        self.is_plain = not any(leaf.dtype.hasobject for leaf in files[0].empty().leaves)

    def blocks(self, epoch: Epoch, start: int) -> Iterator[Block]:
        for file, first in zip(self._files, self._starts.tolist(), strict=False):
            if start < first + file.rows:
                yield from file.blocks(max(0, start - first))

    def read(self, epoch: Epoch, positions: Positions) -> Block:
        rows = as_indices(positions)
        if not self.is_indexed:
            return self._spooled().read(rows)
        if len(self._arrays) == 1 or not len(rows):
            return self._arrays[0].read(rows)
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        parts = [
            self._arrays[owner].read(rows[owners == owner] - self._starts[owner])
            for owner in np.unique(owners)
        ]
        return picked(joined(parts), np.argsort(np.argsort(owners, kind="stable")))

    def _spooled(self) -> Spool:
        with self._spooling:
            if self._spool is None:
                blocks = (block for file in self._files for block in file.blocks(0))
                self._spool = Spool(self._files[0].empty(), blocks)
            return self._spool

    def indexed(self) -> Stage:
        return self if self.is_indexed else _Spooled(self)

    def reordered(self, key: int) -> Files:
        """The same files in a random order."""
        count = len(self._files)
        return Files([self._files[number] for number in Permutation(count, key)[range(count)]])

    def spec(self) -> Any:
        if self.is_plain or not self.size:
            return spec_of_rows(self._files[0].empty())
        return super().spec()


class _Spooled(Stage):
    """Files that can only be streamed, read in any order through their temporary copy."""

    is_indexed = True

    def __init__(self, files: Files) -> None:
        self.size, self.is_plain = files.size, files.is_plain
        self._files = files

    def read(self, epoch: Epoch, positions: Positions) -> Block:
        return self._files.read(epoch, positions)

    def spec(self) -> Any:
        return self._files.spec()
