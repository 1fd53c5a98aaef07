"""`distribute`: a dataset's batches as sharded arrays."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import count
from typing import Any

from gradmesh.api import tree
from gradmesh.data.blocks import stacked
from gradmesh.data.dataset import Dataset, count_of
from gradmesh.data.draws import Draws
from gradmesh.data.iterator import DataIterator, prefetched
from gradmesh.data.placing import Placer, host_array, is_numeric
from gradmesh.data.stage import Epoch, Size, Stage

# Below this, handing a batch between threads costs more than copying it from memory.
WORTH_PREFETCHING_BYTES = 1 << 20


class Distributed:
    """Each `iter()` starts an epoch. See `distribute`."""

    def __init__(self, dataset: Dataset, layout: Any, prefetch: int) -> None:
        if not isinstance(dataset, Dataset):
            raise TypeError(
                f"distribute needs a Dataset, got a {type(dataset).__name__}; wrap it with "
                "Dataset.from_arrays, from_source or from_generator"
            )
        self._dataset, self._stage = dataset, dataset._chain.stage
        if not self._stage.is_batched:
            raise ValueError(
                f"distribute needs a dataset of batches, got single elements of {dataset}; call "
                ".batch(n) first, or from_generator(..., batched=True) if they are batches already"
            )
        self._placer = Placer("distribute", layout)
        self._prefetch = count_of(prefetch, 0, "distribute", "prefetch")

    @property
    def cardinality(self) -> Size:
        """The number of batches in an epoch: an int, `math.inf`, or `None` for unknown."""
        return self._stage.size

    def __len__(self) -> int:
        if not isinstance(self.cardinality, int):
            raise TypeError(f"the dataset has no length; its cardinality is {self.cardinality}")
        return self.cardinality

    def __bool__(self) -> bool:
        return True

    @cached_property
    def element_spec(self) -> Any:
        """A batch's tree with a `Spec` for each leaf. This may read the first element."""
        return self._placer.spec(self._dataset.element_spec)

    def __iter__(self) -> DataIterator:
        return DataIterator(self._dataset._chain, self._open, self._placer.mesh)

    def _open(self, stage: Stage, epoch: Epoch, start: int) -> Iterator[Any]:
        placer = self._placer
        is_divisible = not placer.mesh.is_local and stage.is_indexed and stage.size
        reads_own = bool(is_divisible and stage.rows_of(epoch, 0))
        if reads_own:
            batches = self._own_rows(stage, epoch, start)
        else:
            batches = map(placer.place, stage.elements(epoch, start))
        if stage.cost < WORTH_PREFETCHING_BYTES or not self._prefetch:
            return batches
        return prefetched(batches, self._prefetch, starts_here=reads_own)

    def _own_rows(self, stage: Stage, epoch: Epoch, start: int) -> Iterator[Any]:
        size, needs_all, draws = stage.size, False, Draws(stage.code)
        for position in count(start) if size == math.inf else range(start, int(size or 0)):
            rows = stage.rows_of(epoch, position)
            assert rows is not None
            length = len(rows.positions)
            if not needs_all:
                first, stop = self._placer.own_rows(length)
                # With no rows of its own, a process needs one to learn the shapes.
                first, stop = (first, stop) if first < stop else (length - 1, length)
                with draws.apart(position, first):
                    batch = stacked(rows.stage.read(rows.epoch, rows.positions[first:stop]))
                needs_all = _stays_on_host(batch, self._placer)
            if needs_all:
                with draws.apart(position, 0):
                    first, batch = 0, stacked(rows.stage.read(rows.epoch, rows.positions))
            yield self._placer.place(batch, None if needs_all else length, first)


def _stays_on_host(batch: Any, placer: Placer) -> bool:
    """Whether some leaf is not sharded, and so is whole in every process."""
    leaves, structure = tree.flatten(batch)
    return None in placer.layouts(structure) or not all(
        is_numeric(host_array(x).dtype) for x in leaves
    )


def distribute(dataset: Dataset, layout: Any, *, prefetch: int = 2) -> Distributed:
    """Each batch of a dataset as sharded arrays, the same on any mesh. The last may be shorter.

    Text leaves stay whole NumPy arrays on the host. In a job, each process reads only its own rows
    if the source can be indexed and `batch` comes after `map`. All of them call `iter()` together,
    and take process 0's epoch and order.

    Args:
        dataset: A dataset of global batches.
        layout: One layout for all leaves, or a tree of them.
        prefetch: How many batches to prepare ahead, on another thread.
    """
    return Distributed(dataset, layout, prefetch)
