"""Sparse matrices whose rows are split over a mesh."""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
lazy from scipy.sparse import csr_array

from gradmesh.api import tree
from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import as_dtype
from gradmesh.api.operands import as_array, as_axis, as_shape, promoted, value_of, viewed
from gradmesh.api.scope import concrete, keep_derivative
from gradmesh.api.sharding.sparse_entries import Entries, added_at, in_slots, taken
from gradmesh.api.sharding.sparse_pattern import (
    Pattern,
    on_every_host,
    product,
    require_rows,
    shard_rows,
)
from gradmesh.backends.transfer import move
from gradmesh.errors import TraceError
from gradmesh.ir import INDEX, ArrayType, Constant, DType, NDArray, Shape, Value
from gradmesh.layout import UNPLACED, Layout, box_shape
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.gather_scatter import Gather
from gradmesh.primitives.arrays.layout_constraints import Relayout
from gradmesh.primitives.arrays.movement import full, reshape
from gradmesh.primitives.arrays.window import Concatenate
from gradmesh.primitives.precision import working


def is_sparse(x: Any) -> bool:
    scipy = sys.modules.get("scipy.sparse")
    return isinstance(x, SparseArray) or (scipy is not None and bool(scipy.issparse(x)))


def canonical(x: Any) -> Any:
    """A copy as SciPy's `csr_array`, with distinct entries in order."""
    matrix = csr_array(x, copy=True)
    matrix.check_format()
    matrix.sum_duplicates()
    return matrix


def _coordinates(coords: Any, shape: Any, count: Shape) -> tuple[Shape, NDArray, NDArray]:
    try:
        rows, columns = hosts = [np.asarray(x) for x in coords]
    except TraceError:
        raise TraceError(
            "the rows and columns of a SparseArray must be known while compiling; read them from "
            "outside the function, or pass a SparseArray in and call its with_data"
        ) from None
    if any(
        x.shape != count or len(count) != 1 or (x.size and x.dtype.kind not in "iu") for x in hosts
    ):
        raise ValueError(
            f"SparseArray needs a vector of values and two of as many integers, got shape {count} "
            f"and {[f'{x.dtype}{list(x.shape)}' for x in hosts]}"
        )
    lengths = as_shape([int(x.max()) + 1 for x in hosts] if shape is None else shape)
    for x, length in zip(hosts, lengths, strict=False):
        if (outside := x[(x < 0) | (x >= length)]).size:
            raise IndexError(f"index {outside[0]} is out of bounds for a matrix of shape {lengths}")
    if math.prod(lengths) >= 2**63:
        raise ValueError(f"a sparse matrix needs fewer than 2**63 places, got shape {lengths}")
    return lengths, rows.astype(INDEX), columns.astype(INDEX)


class SparseArray:
    """A matrix with entries in fixed places, and the operators of SciPy's sparse arrays.

    Its values may be traced and differentiated, and are its one leaf as a tree. A gradient has the
    same places.

    Args:
        entries: `(values, (rows, columns))`, of which repeated places are summed; or a matrix that
            SciPy takes.
        shape: By default, just large enough.
        layout: How to split the rows.

    Attributes:
        values: One row of entries for each shard, followed by padding that nothing reads.
    """

    # NumPy's operators defer to ours.
    __array_ufunc__ = None
    ndim = 2
    values: Array
    _pattern: Pattern
    _is_transposed = False

    def __init__(
        self, entries: Any, shape: Sequence[int] | None = None, layout: Layout = UNPLACED
    ) -> None:
        if not isinstance(entries, tuple):
            whole = canonical(entries if shape is None else csr_array(entries, shape))
            require_rows("SparseArray", whole.shape, layout)
            _require_agreement(layout, whole.data, whole.indices, whole.indptr)
            spans = [layout.box(whole.shape, device)[0] for device in layout.mesh.local_device_ids]
            blocks = [whole[start:stop] for start, stop in spans]
            vars(self).update(vars(self._from_blocks(blocks, whole.shape, layout)))
            return
        data = value_of(entries[0])
        lengths, rows, columns = _coordinates(entries[1], shape, data.shape)
        require_rows("SparseArray", lengths, layout)
        _require_agreement(layout, rows, columns)
        self._pattern, slots = Pattern.of(lengths, layout, rows, columns)
        self.values = Array(in_slots(self._pattern, data, slots))

    @staticmethod
    def _of(pattern: Pattern, is_transposed: bool, values: Any) -> SparseArray:
        matrix = object.__new__(SparseArray)
        matrix._pattern, matrix._is_transposed, matrix.values = pattern, is_transposed, values
        return matrix

    @staticmethod
    def _from_blocks(blocks: Sequence[Any], shape: Shape, layout: Layout) -> SparseArray:
        """From the rows of each local device, which are `canonical`."""
        pattern = Pattern(shape, layout, [block.tocoo().coords for block in blocks])
        values = pattern.padded([x.data.astype(as_dtype(x.dtype)) for x in blocks], 0)
        return SparseArray._of(pattern, False, Array(values))

    def _holding(self, values: Array) -> SparseArray:
        return self._of(self._pattern, self._is_transposed, values)

    def _checked_values(self) -> Value:
        """`tree.map` may have put anything there."""
        if (values := value_of(self.values)).shape != self._pattern.rows.shape:
            raise ValueError(
                f"this sparse matrix needs values of shape {self._pattern.rows.shape}, got "
                f"{values.shape}; use gm.vmap for a batch of them"
            )
        return values

    @property
    def shape(self) -> Shape:
        return self._pattern.shape[:: -1 if self._is_transposed else 1]

    @property
    def layout(self) -> Layout:
        own = self._pattern.layout
        return Layout([None, *own.specs[:1]], own.mesh) if self._is_transposed else own

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    @property
    def nnz(self) -> int:
        """The number of entries."""
        return len(self._pattern.entries[0])

    @property
    def coords(self) -> tuple[NDArray, NDArray]:
        """The row and the column of each entry, as NumPy arrays."""
        rows, columns = (x.copy() for x in self._pattern.entries[1:])
        return (columns, rows) if self._is_transposed else (rows, columns)

    @property
    def data(self) -> Array:
        """A view of the entries, in the order of `coords`."""
        self._checked_values()
        return viewed(self.values, Entries(self._pattern))

    @data.setter
    def data(self, data: ArrayLike) -> None:
        self.values[...] = self.with_data(data).values

    def with_data(self, data: ArrayLike) -> SparseArray:
        """The matrix with other values in the same places, given in the order of `data`."""
        if np.shape(data) != (self.nnz,):
            raise ValueError(f"with_data needs {self.nnz} values, got shape {np.shape(data)}")
        return self._holding(
            Array(in_slots(self._pattern, value_of(data), self._pattern.entries[0]))
        )

    def __repr__(self) -> str:
        dtype = getattr(self.values, "dtype", None)
        return f"SparseArray(shape={self.shape}, dtype={dtype}, layout={self.layout})"

    def transpose(self) -> SparseArray:
        """It moves no data, so its columns are split."""
        return self._of(self._pattern, not self._is_transposed, self.values)

    T = mT = property(transpose)

    def astype(self, dtype: Any) -> SparseArray:
        return self._holding(self.values.astype(dtype))

    def conj(self) -> SparseArray:
        return self._holding(self.values.conj().copy())

    def copy(self) -> SparseArray:
        return self._holding(self.values.copy())

    tocoo = tocsc = tocsr = copy

    def __neg__(self) -> SparseArray:
        return self._holding(-self.values)

    def __abs__(self) -> SparseArray:
        return self._holding(abs(self.values))

    def __pow__(self, exponent: float) -> SparseArray:
        if not exponent > 0:
            raise ValueError(f"a sparse matrix needs a positive exponent, got {exponent}")
        # A root's infinite slope at the zeros of the padding must not reach a gradient.
        is_entry = scalar.less_equal(0, self._pattern.rows)
        return self._holding(Array(scalar.where(is_entry, self._checked_values(), 1)) ** exponent)

    def _scaled(self, scale: Callable[[Any, Any], Any], dense: ArrayLike) -> SparseArray:
        factor = as_array(dense)
        if np.broadcast_shapes(factor.shape, self.shape) != self.shape:
            raise ValueError(f"a sparse matrix of shape {self.shape} cannot grow to {factor.shape}")
        if factor.size == 1:
            return self._holding(scale(self.values, factor.reshape(()) if factor.ndim else factor))
        places = self._pattern.places[:: -1 if self._is_transposed else 1]
        varying = [x for x, n in zip(places, (1, *factor.shape)[-2:], strict=True) if n != 1]
        picked = Gather(0)(value_of(factor.squeeze()), *varying)
        is_entry = scalar.less_equal(0, self._pattern.rows)
        return self._holding(scale(self.values, Array(scalar.where(is_entry, picked, 1))))

    def _alike(self, other: Any) -> SparseArray:
        matrix = other if isinstance(other, SparseArray) else SparseArray(other)
        if matrix.shape != self.shape:
            raise ValueError(f"sparse matrices need one shape, got {self.shape} and {matrix.shape}")
        return matrix

    def _has_places_of(self, other: SparseArray) -> bool:
        return (self._pattern, self._is_transposed) == (other._pattern, other._is_transposed)

    def _assembled(self, other: SparseArray, data: Array, coords: Any, shape: Shape) -> SparseArray:
        own = self._pattern.layout
        return SparseArray((data, coords), shape, other._pattern.layout if own == UNPLACED else own)

    def __mul__(self, other: Any) -> SparseArray:
        """Element by element, with a number, a dense array that broadcasts, or a sparse one."""
        if not is_sparse(other):
            return self._scaled(operator.mul, other)
        if self._has_places_of(other := self._alike(other)):
            return self._holding(self.values * other.values)
        own, theirs = (np.ravel_multi_index(x.coords, self.shape) for x in (self, other))
        shared, first, second = np.intersect1d(own, theirs, assume_unique=True, return_indices=True)
        data = self.data[first] * other.data[second]
        return self._assembled(other, data, np.unravel_index(shared, self.shape), self.shape)

    __rmul__ = multiply = __mul__

    def __truediv__(self, dense: ArrayLike) -> SparseArray:
        return self._scaled(operator.truediv, dense)

    def _scale(self, scale: Callable[[Any, Any], Any], factor: Any) -> Any:
        """As in SciPy, only a number scales a matrix in place."""
        if is_sparse(factor) or np.ndim(factor):
            return NotImplemented
        scale(self.values, factor)
        return self

    def __imul__(self, factor: Any) -> Any:
        return self._scale(operator.imul, factor)

    def __itruediv__(self, divisor: Any) -> Any:
        return self._scale(operator.itruediv, divisor)

    def __add__(self, other: Any) -> Any:
        """With a dense array, the sum is dense."""
        if type(other) is int and not other:
            return self.copy()
        if not is_sparse(other):
            return self.toarray() + other
        if self._has_places_of(other := self._alike(other)):
            return self._holding(self.values + other.values)
        data = Array(Concatenate(0)(*promoted(self.data, other.data)))
        return self._assembled(other, data, np.hstack([self.coords, other.coords]), self.shape)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __matmul__(self, other: Any) -> Any:
        if is_sparse(other):
            return self._times_sparse(
                other if isinstance(other, SparseArray) else SparseArray(other)
            )
        values, x = promoted(Array(self._checked_values()), other)
        if x.ndim not in (1, 2) or x.shape[0] != self.shape[1]:
            raise ValueError(
                f"a sparse matrix of shape {self.shape} needs a vector or matrix of "
                f"{self.shape[1]} rows, got shape {x.shape}"
            )
        wide, columns = working(x.dtype), reshape(x, (x.shape[0], math.prod(x.shape[1:])))
        found = product(
            self._pattern, self._is_transposed, *(convert(v, wide) for v in (values, columns))
        )
        return Array(convert(reshape(found, (self.shape[0], *x.shape[1:])), x.dtype))

    dot = __matmul__

    def __rmatmul__(self, other: Any) -> Any:
        if is_sparse(other):
            return SparseArray(other) @ self
        x = as_array(other)
        if x.shape[-1:] != self.shape[:1]:
            raise ValueError(
                f"shape {x.shape} cannot multiply a sparse matrix of shape {self.shape}"
            )
        rows = x.reshape(math.prod(x.shape[:-1]), self.shape[0])
        return (self.T @ rows.T).T.reshape(*x.shape[:-1], self.shape[1])

    def _times_sparse(self, other: SparseArray) -> SparseArray:
        if self.shape[1] != other.shape[0]:
            raise ValueError(f"sparse shapes {self.shape} and {other.shape} cannot be multiplied")
        (rows, inner), (lines, columns) = self.coords, other.coords
        # Each entry meets the run of the other's entries that lie in one row.
        order = np.argsort(lines, stable=True)
        starts, stops = (np.searchsorted(lines[order], inner + n) for n in (0, 1))
        first = np.repeat(np.arange(len(rows)), stops - starts)
        second = order[np.arange(len(first)) + (stops - np.cumsum(stops - starts))[first]]
        data, shape = self.data[first] * other.data[second], (self.shape[0], other.shape[1])
        return self._assembled(other, data, (rows[first], columns[second]), shape)

    def sum(self, axis: int | None = None, dtype: Any = None, out: None = None) -> Array:
        """The sum of all entries, or along an axis."""
        if out is not None:
            raise TypeError("the sum of a sparse matrix takes no out=")
        dtype = np.zeros(0, self.dtype).sum(dtype=dtype).dtype
        along = 1 if axis is None else as_axis(axis, 2)
        ones = Array(full(ArrayType((self.shape[along],), dtype), 1))
        sums: Array = (self if along else self.T).astype(dtype) @ ones
        return sums.sum() if axis is None else sums

    def mean(self, axis: int | None = None, dtype: Any = None, out: None = None) -> Array:
        """The mean, in which zeros count."""
        count = math.prod(self.shape) if axis is None else self.shape[as_axis(axis, 2)]
        return self.sum(axis, dtype, out) / count

    def diagonal(self, k: int = 0) -> Array:
        """The main diagonal, or for a positive `k` one above it."""
        length = max(0, min(self.shape[0] + min(k, 0), self.shape[1] - max(k, 0)))
        slots, places = self._pattern.diagonal(-k if self._is_transposed else k)
        return Array(
            added_at((length,), taken(self._pattern, self._checked_values(), slots), places)
        )

    def trace(self, offset: int = 0) -> Array:
        return self.diagonal(offset).sum()

    def toarray(self) -> Array:
        """The dense matrix, in the same layout."""
        dense = added_at(self.shape, value_of(self.data), *self.coords)
        return Array(dense if self._pattern.layout == UNPLACED else Relayout(self.layout)(dense))

    todense = toarray

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "this needs a dense array, got a SparseArray; use .toarray() or .to_scipy()"
        )

    __array__ = __getitem__ = _refuse

    def to_scipy(self) -> Any:
        """The whole matrix as a `csr_array`. Like `np.asarray`, it needs every shard to be here."""
        data = np.asarray(self.values).reshape(-1)[self._pattern.entries[0]]
        return csr_array((data, self.coords), self.shape)

    def _components(self) -> list[Any]:
        pattern, values = self._pattern, self._checked_values()
        keep_derivative(values, "unpack")

        def block(device: int, data: Any, rows: Any, columns: Any) -> Any:
            real, shape = rows >= 0, box_shape(pattern.layout.box(pattern.shape, device))
            matrix = csr_array((data[real], (rows[real], columns[real])), shape)
            return matrix.T.tocsr() if self._is_transposed else matrix

        shards = [x.shards() for x in (concrete(values), pattern.rows, pattern.columns)]
        return list(map(block, pattern.layout.mesh.local_device_ids, *shards))

    def _stored(self) -> list[Array]:
        """What a checkpoint holds: the values, rows and columns of each shard."""
        pattern = self._pattern
        return [self.values, *(Array(x).astype(INDEX) for x in (pattern.rows, pattern.columns))]

    def _restored(self, *stored: ArrayLike) -> SparseArray:
        """The matrix that was stored from one of this shape and layout."""
        values, rows, columns = (on_every_host(concrete(value_of(x))) for x in stored)
        shape, layout, real = self._pattern.shape, self._pattern.layout, rows >= 0
        coords = (rows + np.array(shard_rows(shape[0], layout))[:, :1])[real], columns[real]
        matrix = SparseArray((values[real], coords), shape, layout)
        return matrix.T if self._is_transposed else matrix


tree.register(
    SparseArray,
    lambda x: ((x.values,), (x._pattern, x._is_transposed)),
    lambda static, children: SparseArray._of(*static, *children),
)


def _require_agreement(layout: Layout, *hosts: NDArray) -> None:
    """This refuses arrays that differ between processes."""
    for host in () if layout.mesh.is_local else hosts:
        move(Constant.of(host), Layout([], layout.mesh))
