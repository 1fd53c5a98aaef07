"""Batches as sharded arrays."""

from collections.abc import Iterator
from typing import Any

from gradmesh.api import tree
from gradmesh.api.sharding.placement import relayout
from gradmesh.data.dataset import Dataset


class Distributed:
    def __init__(self, dataset: Dataset, layout: Any) -> None:
        self._dataset = dataset
        self._layout = layout
        self.cardinality = dataset.cardinality

    def __iter__(self) -> Iterator[Any]:
        for batch in self._dataset:
            leaves, structure = tree.flatten(batch)
            yield structure.unflatten(
                map(relayout, leaves, tree.spread(self._layout, structure, "layout"))
            )


def distribute(dataset: Dataset, layout: Any) -> Distributed:
    """Each batch of a dataset, with one layout or a tree of them."""
    return Distributed(dataset, layout)
