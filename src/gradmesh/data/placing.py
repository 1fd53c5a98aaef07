"""From batches on the host to sharded arrays."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from gradmesh.api import tree
from gradmesh.api.array import Array
from gradmesh.api.dtypes import SUPPORTED, unmasked
from gradmesh.data.blocks import objects
from gradmesh.data.spec import Spec
from gradmesh.errors import LayoutError
from gradmesh.ir import ArrayType, Constant, DType, NDArray, Shape
from gradmesh.layout import Box, Interval, Layout, box_slices
from gradmesh.transforms.sharding.propagate import common_mesh


def is_numeric(dtype: DType) -> bool:
    return dtype in SUPPORTED or dtype.newbyteorder("=") in SUPPORTED


def host_array(leaf: Any) -> NDArray:
    is_text = isinstance(leaf, str | bytes)
    array = objects([leaf]).reshape(()) if is_text else unmasked(leaf)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


class Placer:
    """Knows the layout of each leaf of a batch."""

    def __init__(self, what: str, layout: Any) -> None:
        self.what, self._layout = what, layout
        self.all: list[Layout] = tree.leaves(layout)
        if not self.all or not all(isinstance(own, Layout) for own in self.all):
            raise TypeError(
                f"{what} needs a Layout, or a tree of them, such as gm.Layout(['batch'], mesh), "
                f"got {layout!r}"
            )
        self.mesh = common_mesh(self.all, what)
        self.mesh.require_own()
        self._known: dict[tree.Structure, Sequence[Layout | None]] = {}
        self._by_row = {Layout(own.specs[:1], self.mesh) for own in self.all}

    def layouts(self, structure: tree.Structure) -> Sequence[Layout | None]:
        if structure not in self._known:
            self._known[structure] = tree.spread(self._layout, structure, f"{self.what}'s layout")
        return self._known[structure]

    def own_rows(self, length: int) -> Interval:
        """The span of a batch's rows that holds all that this process needs."""
        spans = [box[0] for layout in self._by_row for box in _local_boxes(layout, (length,))]
        return min(start for start, _ in spans), max(stop for _, stop in spans)

    def place(self, batch: Any, length: int | None = None, first: int = 0) -> Any:
        """The batch on the mesh. With `length`, the leaves hold only its rows from `first` on.

        Nothing else may refer to the leaves' memory.
        """
        leaves, structure = tree.flatten(batch)
        placed: list[Any] = []
        for position, layout in enumerate(self.layouts(structure)):
            host = host_array(leaves[position])
            if layout is None or not is_numeric(host.dtype):
                placed.append(host)
                continue
            if len(layout.specs) > host.ndim:
                raise LayoutError(
                    f"{self.what} cannot give {tree.paths(structure, 'batch')[position]}, of shape "
                    f"{host.shape}, the layout {layout.specs}; pass a tree with a layout for each "
                    "field"
                )
            placed.append(Array(_sharded(host, layout, length, first)))
        return structure.unflatten(placed)

    def spec(self, spec: Any) -> Any:
        leaves, structure = tree.flatten(spec)
        pairs = zip(leaves, self.layouts(structure), strict=True)
        return structure.unflatten(
            Spec(x.shape, x.dtype, own if is_numeric(x.dtype) else None) for x, own in pairs
        )


@lru_cache(maxsize=256)
def _local_boxes(layout: Layout, shape: Shape) -> list[Box]:
    return [layout.box(shape, device) for device in layout.mesh.local_device_ids]


def _sharded(host: NDArray, layout: Layout, length: int | None, first: int) -> Constant:
    if layout.mesh.is_local:
        return Constant(ArrayType(host.shape, host.dtype), layout, host)
    shape = host.shape if length is None else (length, *host.shape[1:])
    shards = []
    for box in map(list, _local_boxes(layout, shape)):
        box[:1] = [(start - first, stop - first) for start, stop in box[:1]]
        shards.append(np.asarray(host[box_slices(tuple(box))]))
    return Constant(ArrayType(shape, host.dtype), layout, shards=shards)
