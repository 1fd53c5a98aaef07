"""Where a sparse matrix has entries, and how its devices multiply by it."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gradmesh.backends.packing import from_components
from gradmesh.backends.transfer import move
from gradmesh.errors import LayoutError
from gradmesh.ir import INDEX, Constant, NDArray, Shape, Value, trace
from gradmesh.layout import Interval, Layout, box_shape
from gradmesh.primitives.arrays.movement import reshape
from gradmesh.primitives.arrays.reduction import reduce
from gradmesh.primitives.linalg.sparse import SparseProduct
from gradmesh.runtime.messenger import gather
from gradmesh.transforms.sharding.per_device import bind_per_device


def require_rows(what: str, shape: Shape, layout: Layout) -> None:
    if len(shape) != 2 or layout.axes(2)[1]:
        raise LayoutError(
            f"{what} splits a sparse matrix by rows only, got shape {shape} and {layout}"
        )


def on_every_host(x: Constant) -> NDArray:
    return (x if x.layout.mesh.is_local else move(x, Layout([], x.layout.mesh))).whole()


def shard_rows(height: int, layout: Layout) -> list[Interval]:
    """The rows of each distinct shard."""
    holders = layout.mesh.group(0, layout.axes(2)[0])
    return [layout.box((height, 1), device)[0] for device in holders]


class Pattern:
    """It never changes, and patterns with the same entries and layout are equal.

    Each array has a row for each shard. A shard's entries are distinct and in row-major order, and
    padding follows them. An entry's *slot* is its place in such an array, flattened.

    Attributes:
        rows: Counted from the shard's first. Padding is in row -1, where writes are dropped.
        starts: Where each of a shard's rows begins among its entries, and where the last ends.
    """

    def __init__(self, shape: Shape, layout: Layout, blocks: Sequence[Sequence[NDArray]]) -> None:
        """From the rows and columns of each local device's entries."""
        self.shape, self.layout, mesh = shape, layout, layout.mesh
        self.spans = shard_rows(shape[0], layout)
        digest = hashlib.sha256()
        for index in (index for block in blocks for index in block):
            digest.update(len(index).to_bytes(8))
            digest.update(np.ascontiguousarray(index, INDEX).data)
        own: Any = [max(len(rows) for rows, _ in blocks), digest.hexdigest()]
        found = [own] if mesh.is_local else gather("placing a sparse matrix", own, mesh.timeout)
        self.width: int = max(width for width, _ in found)
        self._diagonals: dict[int, tuple[NDArray, NDArray]] = {}
        self._key = (shape, layout.key, *(text for _, text in found))
        # Narrow indices save a quarter of a product's reads.
        dtype = np.int32 if max(*shape, self.width) < 2**31 else INDEX
        self.rows, self.columns = (
            self.padded([block[side].astype(dtype) for block in blocks], -1) for side in (0, 1)
        )
        lines = np.arange(max(stop - start for start, stop in self.spans) + 1)
        starts = [np.searchsorted(rows, lines).astype(dtype)[None] for rows, _ in blocks]
        self.starts = from_components(starts, layout)

    @staticmethod
    def of(
        shape: Shape, layout: Layout, rows: NDArray, columns: NDArray
    ) -> tuple[Pattern, NDArray]:
        """From entries in any order, of which some may be repeated. Also each one's slot."""
        distinct, numbers = np.unique(rows * shape[1] + columns, return_inverse=True)
        rows, columns = np.divmod(distinct, max(1, shape[1]))

        def block(span: Interval) -> tuple[NDArray, NDArray]:
            own = slice(*np.searchsorted(rows, span))
            return rows[own] - span[0], columns[own]

        devices = layout.mesh.local_device_ids
        pattern = Pattern(shape, layout, [block(layout.box(shape, d)[0]) for d in devices])
        counts = np.diff(np.searchsorted(rows, pattern.spans))
        return pattern, np.flatnonzero(np.arange(pattern.width) < counts)[numbers]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"Pattern({self.shape}, {self._key[2][:8]})"

    def padded(self, arrays: Sequence[NDArray], padding: int) -> Constant:
        """An array of the pattern, from each local device's entries."""
        rows = [np.pad(x, (0, self.width - len(x)), constant_values=padding) for x in arrays]
        return from_components([row[None] for row in rows], self.layout)

    @cached_property
    def places(self) -> list[Constant]:
        """Like `rows` and `columns`, but counted in the whole matrix."""
        devices, layout = self.layout.mesh.local_device_ids, self.layout
        firsts = [np.int64(layout.box(self.shape, device)[0][0]) for device in devices]
        rows = [
            np.where(x < 0, -1, x + first)
            for x, first in zip(self.rows.shards(), firsts, strict=True)
        ]
        columns = [x.astype(INDEX) for x in self.columns.shards()]
        return [from_components(own, layout) for own in (rows, columns)]

    def diagonal(self, k: int) -> tuple[NDArray, NDArray]:
        """The slots of the entries on a diagonal, and their places along it."""
        if k not in self._diagonals:
            slots, rows, columns = self.entries
            on = np.flatnonzero(columns - rows == k)
            self._diagonals = {k: (slots[on], np.minimum(rows[on], columns[on]))}
        return self._diagonals[k]

    @cached_property
    def entries(self) -> tuple[NDArray, NDArray, NDArray]:
        """The slot, row and column of each. In a job, every process gets all of them."""
        rows, columns = map(on_every_host, self.places)
        is_real = rows >= 0
        return np.flatnonzero(is_real), rows[is_real], columns[is_real]


def product(pattern: Pattern, transposed: bool, values: Value, x: Value) -> Value:
    """The matrix with these values, or its transpose, times a dense one."""
    layout, mesh = pattern.layout, pattern.layout.mesh
    operands = [values, pattern.starts, pattern.rows, pattern.columns]

    def on_shard(height: int, x: Value, *own: Value) -> Value:
        values, *indices = (reshape(row, row.shape[1:]) for row in own)
        return SparseProduct((height, pattern.shape[1]), transposed)(values, x, *indices)

    if len(pattern.spans) == 1:
        return on_shard(pattern.shape[0], x, *operands)

    def traced(height: int) -> Any:
        def run(*given: Value) -> list[Value]:
            found = on_shard(height, *given)
            return [reshape(found, (1, *found.shape)) if transposed else found]

        dense = x.type.with_shape((height, x.shape[1])) if transposed else x.type
        return trace(run, [dense, *(row.type.with_shape((1, row.shape[1])) for row in operands)])

    heights = [box_shape(layout.box(pattern.shape, device))[0] for device in range(mesh.size)]
    distinct = list(dict.fromkeys(heights))
    inputs = [layout if transposed else Layout([], mesh), *[layout] * len(operands)]
    classes, programs = list(map(distinct.index, heights)), list(map(traced, distinct))
    (found,) = bind_per_device(programs, classes, [x, *operands], inputs, [layout])
    # Each device has a term of the transposed product.
    return reduce("add", found, [0]) if transposed else found
