"""`relayout` and `pack` of sparse matrices."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.sharding.sparse import SparseArray, canonical
from gradmesh.api.sharding.sparse_pattern import on_every_host, require_rows
from gradmesh.backends.packing import from_components
from gradmesh.ir import ArrayType
from gradmesh.layout import Layout
from gradmesh.primitives.communication.shard_arrangement import arrange
from gradmesh.runtime.messenger import gather


def placed(x: Any, layout: Layout, relayout: Callable[[Array, Layout], Array]) -> SparseArray:
    require_rows("relayout", x.shape, layout)
    if not isinstance(x, SparseArray):
        return SparseArray(x, layout=layout)
    if x.layout == layout:
        return x
    data = x.data if x.layout.mesh == layout.mesh else relayout(x.data, Layout([], layout.mesh))
    return SparseArray((data, x.coords), x.shape, layout)


def packed(components: Sequence[Any], layout: Layout) -> SparseArray:
    mesh, types = layout.mesh, [[list(x.shape), x.dtype.name] for x in components]
    for component in components:
        require_rows("pack", component.shape, layout)
    if not mesh.is_local:
        types = [own for process in gather("pack", types, mesh.timeout) for own in process]
    whole, boxes = arrange("pack", [ArrayType(tuple(s), np.dtype(d)) for s, d in types], layout)
    blocks = list(map(canonical, components))
    if boxes == [layout.box(whole.shape, device) for device in range(mesh.size)]:
        return SparseArray._from_blocks(blocks, whole.shape, layout)
    # Rows must move. Each block is given its place in the whole, and then the whole is cut anew.
    entries = [block.tocoo() for block in blocks]
    rows = [
        x.row + np.int64(boxes[d][0][0])
        for x, d in zip(entries, mesh.local_device_ids, strict=True)
    ]
    data, *coords = (
        on_every_host(from_components(parts, layout))
        for parts in ([x.data for x in entries], rows, [x.col.astype(np.int64) for x in entries])
    )
    return SparseArray((data, coords), whole.shape, layout)
