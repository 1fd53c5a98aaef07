"""Sparse matrices whose rows are split over a mesh."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
lazy from scipy.sparse import csr_array, vstack

from gradmesh.api import tree
from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import as_dtype
from gradmesh.api.operands import promoted, value_of
from gradmesh.api.scope import concrete, keep_derivative
from gradmesh.backends.packing import from_components
from gradmesh.backends.transfer import move
from gradmesh.errors import LayoutError
from gradmesh.ir import INDEX, ArrayType, Constant, DType, Shape, Value, trace
from gradmesh.layout import Layout, box_shape
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.gather_scatter import Gather, Scatter
from gradmesh.primitives.arrays.movement import full, reshape
from gradmesh.primitives.communication.shard_arrangement import arrange
from gradmesh.primitives.precision import working
from gradmesh.runtime.messenger import gather
from gradmesh.transforms.sharding.per_device import bind_per_device


class SparseArray:
    """A sparse matrix, from `relayout` or `pack` of SciPy's. `sparse @ dense` is its operation.

    Attributes:
        values: One row of entries for each shard, padded with zeros.
    """

    # NumPy's operators defer to ours.
    __array_ufunc__ = None

    def __init__(
        self, shape: Shape, layout: Layout, values: Array, rows: Array, columns: Array
    ) -> None:
        self.shape, self.layout, self.values = shape, layout, values
        # Rows count from the shard's first. Padding is in row -1, where writes are dropped.
        self._rows, self._columns = rows, columns

    ndim = 2

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    def __repr__(self) -> str:
        return f"SparseArray(shape={self.shape}, dtype={self.dtype}, layout={self.layout})"

    def __matmul__(self, dense: ArrayLike) -> Array:
        values, x = promoted(self.values, dense)
        if x.ndim not in (1, 2) or x.shape[0] != self.shape[1]:
            raise ValueError(
                f"a sparse matrix of shape {self.shape} needs a vector or matrix of "
                f"{self.shape[1]} rows, got shape {x.shape}"
            )
        if self._rows.dtype != INDEX:
            raise TypeError(
                "arithmetic on a SparseArray's leaves has changed its indices; compute with .values"
            )
        layout, mesh = self.layout, self.layout.mesh
        heights = [box_shape(layout.box(self.shape, device))[0] for device in range(mesh.size)]
        operands = [values, value_of(self._rows), value_of(self._columns), x]
        types = [*(own.type.with_shape((1, own.shape[1])) for own in operands[:3]), x.type]
        distinct = list(dict.fromkeys(heights))
        traced = [trace(partial(_product, height), types) for height in distinct]
        inputs = [layout, layout, layout, Layout([], mesh)]
        return Array(
            bind_per_device(traced, list(map(distinct.index, heights)), operands, inputs, [layout])[
                0
            ]
        )

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "a SparseArray mixes with dense arrays only as sparse @ dense; else use .to_scipy()"
        )

    __array__ = __rmatmul__ = __add__ = __radd__ = __sub__ = __rsub__ = _refuse
    __mul__ = __rmul__ = __truediv__ = __getitem__ = _refuse

    def to_scipy(self) -> Any:
        """The whole matrix as a `csr_array`. Like `np.asarray`, it needs every shard to be here."""
        arrays = [np.asarray(x) for x in (self.values, self._rows, self._columns)]
        holders = self.layout.mesh.group(0, self.layout.axes(2)[0])
        return vstack(list(map(self._block, holders, *arrays)), format="csr")

    def _block(self, device: int, values: Any, rows: Any, columns: Any) -> Any:
        real, shape = rows >= 0, box_shape(self.layout.box(self.shape, device))
        return csr_array((values[real], (rows[real], columns[real])), shape)

    def _components(self) -> list[Any]:
        keep_derivative(value_of(self.values), "unpack")
        shards = [concrete(value_of(x)).shards() for x in (self.values, self._rows, self._columns)]
        return list(map(self._block, self.layout.mesh.local_device_ids, *shards))


tree.register(
    SparseArray,
    lambda x: ((x.values, x._rows, x._columns), (x.shape, x.layout)),
    lambda static, children: SparseArray(*static, *children),
)


def pattern_leaves(structure: tree.Structure) -> list[int]:
    """The positions of the leaves that hold the rows and columns of a tree's sparse matrices."""
    matrices = tree.nodes_of_type(structure.unflatten(range(structure.num_leaves)), SparseArray)
    return [position for x in matrices for position in (x._rows, x._columns)]


def _product(height: int, values: Value, rows: Value, columns: Value, x: Value) -> list[Value]:
    count, wide = values.shape[1], working(x.dtype)
    weights = reshape(convert(values, wide), (count, *[1] * (x.ndim - 1)))
    terms = scalar.multiply(weights, convert(Gather(0)(x, reshape(columns, (count,))), wide))
    start = full(ArrayType((height, *x.shape[1:]), wide), 0)
    return [convert(Scatter(0, 0, "add")(start, terms, reshape(rows, (count,))), x.dtype)]


def is_sparse(x: Any) -> bool:
    scipy = sys.modules.get("scipy.sparse")
    return isinstance(x, SparseArray) or (scipy is not None and bool(scipy.issparse(x)))


def _require_rows(what: str, x: Any, layout: Layout) -> None:
    if x.ndim != 2 or layout.axes(2)[1]:
        raise LayoutError(
            f"{what} splits a sparse matrix by rows only, got shape {x.shape} and {layout}"
        )


def _from_blocks(blocks: Sequence[Any], shape: Shape, layout: Layout) -> SparseArray:
    """From the rows of each local device."""
    entries = [block.tocoo() for block in blocks]
    width = max(own.nnz for own in entries)
    if not layout.mesh.is_local:
        width = max(gather("placing a sparse matrix", width, layout.mesh.timeout))

    def packed(arrays: Sequence[Any], dtype: DType, padding: int) -> Array:
        rows = [
            np.pad(x.astype(dtype), (0, width - len(x)), constant_values=padding) for x in arrays
        ]
        return Array(from_components([row[None] for row in rows], layout))

    return SparseArray(
        shape,
        layout,
        packed([own.data for own in entries], as_dtype(entries[0].dtype), 0),
        packed([own.row for own in entries], INDEX, -1),
        packed([own.col for own in entries], INDEX, -1),
    )


def placed(x: Any, layout: Layout) -> SparseArray:
    """`relayout` of a sparse matrix."""
    _require_rows("relayout", x, layout)
    if isinstance(x, SparseArray) and x.layout == layout:
        return x
    if isinstance(x, SparseArray):
        x = tree.map(_replicated, x).to_scipy()
    whole = x.tocsr()
    if not layout.mesh.is_local:
        # This refuses a matrix that differs between processes.
        for part in (whole.data, whole.indices, whole.indptr):
            move(Constant.of(part), Layout([], layout.mesh))
    spans = [layout.box(whole.shape, device)[0] for device in layout.mesh.local_device_ids]
    return _from_blocks([whole[start:stop] for start, stop in spans], whole.shape, layout)


def _replicated(x: Array) -> Array:
    keep_derivative(value_of(x), "relayout of a sparse matrix")
    return Array(move(concrete(value_of(x)), Layout([], x.layout.mesh)))


def packed(components: Sequence[Any], layout: Layout) -> SparseArray:
    """`pack` of sparse matrices."""
    mesh, types = layout.mesh, [[list(x.shape), x.dtype.name] for x in components]
    for component in components:
        _require_rows("pack", component, layout)
    if not mesh.is_local:
        types = [own for process in gather("pack", types, mesh.timeout) for own in process]
    whole, boxes = arrange("pack", [ArrayType(tuple(s), np.dtype(d)) for s, d in types], layout)
    blocks = [x.tocsr() for x in components]
    if boxes == [layout.box(whole.shape, device) for device in range(mesh.size)]:
        return _from_blocks(blocks, whole.shape, layout)
    # Rows must move. Each block is given its place in the whole, and then the whole is cut anew.
    uneven = tree.map(_replicated, _from_blocks(blocks, whole.shape, layout))
    values, rows, columns = map(np.asarray, tree.leaves(uneven))
    firsts = np.array([boxes[device][0][0] for device in mesh.group(0, layout.axes(2)[0])])
    real = rows >= 0
    places = (rows + firsts[:, None])[real], columns[real]
    return placed(csr_array((values[real], places), whole.shape), layout)
