"""Reading and writing at run-time positions.

Positions have already passed `CheckIndex`. On a split axis each device subtracts its offset, reads
zeros and drops writes outside its shard, and a read leaves a pending sum.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
lazy from scipy.sparse import csc_array

from gradmesh.ir import INDEX, ArrayType, NDArray, Shape, Value, Values
from gradmesh.ir.primitive import (
    Batched,
    Contribution,
    Example,
    Factors,
    Lane,
    Primitive,
    Site,
    Tangents,
)
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.movement import (
    Iota,
    broadcast_to,
    filled,
    full,
    move_axis,
    reshape,
    spread_over,
)
from gradmesh.primitives.base import LinearInFirst, is_literal, sample
from gradmesh.primitives.precision import working

# "fresh" writes to a place known to hold zeros: it runs as "set" and differentiates as "add".
Mode = Literal["set", "add", "fresh"]
# Adding negative zero changes nothing, not even the sign of a zero.
NOTHING = -0.0


def _local_indices(site: Site, axis: int, indices: Values) -> list[Value]:
    starts = [site.operand_start(0, axis + number) for number in range(len(indices))]
    return [
        i if is_literal(s, 0) else scalar.subtract(i, s)
        for i, s in zip(indices, starts, strict=True)
    ]


@dataclass(frozen=True)
class Indexed(Primitive):
    """Index arrays of one shape that select along consecutive axes, from `axis` on.

    The first `batch` axes of the array and of the indices go together. With an array of shape
    (B, L, J, R) and indices (B, I), batch=1 and axis=2 select (B, L, I, R).
    """

    axis: int
    batch: int = 0

    def selected_shape(self, shape: Shape, index_shape: Shape, count: int) -> Shape:
        return (*shape[: self.axis], *index_shape[self.batch :], *shape[self.axis + count :])

    def _labels(self, ndim: int, index_ndim: int, count: int) -> tuple[Shape, Shape]:
        """The factors of the indices and of the selection; the array's are its axis numbers."""
        indices = (*range(self.batch), *range(ndim, ndim + index_ndim - self.batch))
        return indices, self.selected_shape(tuple(range(ndim)), indices, count)

    def _locate(self, shape: Shape, indices: Sequence[NDArray]) -> tuple[Any, NDArray | None]:
        """A NumPy key for the selection, and which index positions are inside, unless all are."""
        own = indices[0].ndim - self.batch
        spread = (*[slice(None)] * self.batch, *[None] * (self.axis - self.batch), ...)
        inside: Any = True
        for index, length in zip(indices, shape[self.axis :], strict=False):
            inside = inside & (index >= 0) & (index < length)
        if not self.batch:
            key = [*[slice(None)] * self.axis, *indices]
        else:
            grid = np.indices(shape[: self.axis], sparse=True)
            key = [*(g[(..., *[None] * own)] for g in grid), *(index[spread] for index in indices)]
        return tuple(key), None if inside.all() else np.asarray(inside)[spread]

    def _inside_only(
        self, shape: Shape, indices: Sequence[NDArray], inside: NDArray
    ) -> tuple[Any, NDArray]:
        """A key for the positions that are inside, and their mask over the selection's front."""
        front = (*shape[: self.axis], *indices[0].shape[self.batch :])
        mask = np.broadcast_to(inside, front)
        grid = np.indices(front, sparse=True)[: self.axis]
        spread = [index.reshape(inside.shape) for index in indices]
        return tuple(np.broadcast_to(k, front)[mask] for k in (*grid, *spread)), mask


@dataclass(frozen=True)
class Gather(Indexed, LinearInFirst):
    """`(array, *indices)` to the selected elements."""

    eager_work, reads_table = 1, True

    def infer(self, x: ArrayType, *indices: ArrayType) -> Sequence[ArrayType]:
        return [x.with_shape(self.selected_shape(x.shape, indices[0].shape, len(indices)))]

    def evaluate(self, x: NDArray, *indices: NDArray) -> Sequence[NDArray]:
        key, inside = self._locate(x.shape, indices)
        if inside is None:
            return [x[key]]
        key, mask = self._inside_only(x.shape, indices, inside)
        shape = self.selected_shape(x.shape, indices[0].shape, len(indices))
        result = np.full(shape, NOTHING).astype(x.dtype)
        result[mask] = x[key]
        return [result]

    def vmap(self, size: int, x: Lane, *indices: Lane) -> Batched:
        if not self.batch and not any(index.batched for index in indices):
            return [Gather(self.axis + 1)(x.value, *(index.value for index in indices))]
        places = [spread_over(index, size) for index in indices]
        if not self.batch and not x.batched:
            return [move_axis(self(x.value, *places), self.axis, 0)]
        return [Gather(self.axis + 1, self.batch + 1)(spread_over(x, size), *places)]

    def factors(self, x: ArrayType, *indices: ArrayType) -> Factors:
        index, selection = self._labels(x.ndim, indices[0].ndim, len(indices))
        return Factors([range(x.ndim), *[index] * len(indices)], [selection])

    def localize(self, site: Site, *shards: Value) -> Values:
        return [self(shards[0], *_local_indices(site, self.axis, shards[1:]))]

    def transpose(self, cotangent: Value, operands: Values, position: int) -> Contribution:
        return lambda total: Scatter(self.axis, self.batch, "add")(total, cotangent, *operands[1:])

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        for axis, batch, shape, indices in _index_examples(rng):
            yield cls(axis, batch), [sample(rng, *shape), *indices]


@dataclass(frozen=True)
class Scatter(Indexed):
    """`(array, updates, *indices)` to the updated array. Of duplicates that set, the last wins."""

    mode: Mode = "set"
    updates_in_place = True

    def infer(self, x: ArrayType, updates: ArrayType, *indices: ArrayType) -> Sequence[ArrayType]:
        return [x]

    def evaluate(self, x: NDArray, updates: NDArray, *indices: NDArray) -> Sequence[NDArray]:
        key, inside = self._locate(x.shape, indices)
        if inside is not None:
            key, mask = self._inside_only(x.shape, indices, inside)
            updates = updates[mask]
        if self.mode == "add":
            if len(indices) == 1 and not self.axis and x.ndim > 1 and _suits_sparse(updates):
                return [_add_rows(x, key[0].reshape(-1), updates)]
            total = x.astype(working(x.dtype))
            np.add.at(total, key, updates.astype(total.dtype, copy=False))
            return [total.astype(x.dtype, copy=False)]
        result = x.copy()
        result[key] = updates
        return [result]

    def factors(self, x: ArrayType, updates: ArrayType, *indices: ArrayType) -> Factors:
        index: Sequence[int | None]
        selection: Sequence[int | None]
        index, selection = self._labels(x.ndim, indices[0].ndim, len(indices))
        if self.mode != "add":
            # Devices cannot each set some of the elements and then combine their results.
            index, selection = (
                [f if f is not None and f < x.ndim else None for f in labels]
                for labels in (index, selection)
            )
        return Factors([range(x.ndim), selection, *[index] * len(indices)], [range(x.ndim)])

    def vmap(self, size: int, x: Lane, updates: Lane, *indices: Lane) -> Batched:
        arrays = spread_over(x, size), spread_over(updates, size)
        if not self.batch and not any(index.batched for index in indices):
            return [replace(self, axis=self.axis + 1)(*arrays, *(x.value for x in indices))]
        places = [spread_over(index, size) for index in indices]
        return [Scatter(self.axis + 1, self.batch + 1, self.mode)(*arrays, *places)]

    def additive(self, *types: ArrayType) -> Sequence[int]:
        return (0, 1) if self.mode == "add" else ()

    def localize(self, site: Site, *shards: Value) -> Values:
        return [self(*shards[:2], *_local_indices(site, self.axis, shards[2:]))]

    def jvp(self, operands: Values, results: Values, tangents: Tangents) -> Tangents:
        return [self(*filled(tangents[:2], operands[:2]), *operands[2:])]

    def transpose(self, cotangent: Value, operands: Values, position: int) -> Value:
        updates, indices = operands[1].type, operands[2:]
        if position == 0:
            return self(cotangent, full(updates, 0), *indices) if self.mode == "set" else cotangent
        picked = Gather(self.axis, self.batch)(cotangent, *indices)
        if self.mode != "set" or math.prod(indices[0].shape[self.batch :]) == 1:
            return picked
        won = self._winners(cotangent.shape, indices)
        lead, own = won.shape[: self.batch], won.shape[self.batch :]
        rest = cotangent.ndim - self.axis - len(indices)
        spread = (*lead, *[1] * (self.axis - self.batch), *own, *[1] * rest)
        return scalar.where(reshape(won, spread), picked, 0)

    def _winners(self, shape: Shape, indices: Values) -> Value:
        """Which index positions no later duplicate overwrites."""
        own = indices[0].shape[self.batch :]
        numbers = broadcast_to(reshape(Iota(math.prod(own))(), own), indices[0].shape)
        places = (*shape[: self.batch], *shape[self.axis : self.axis + len(indices)])
        last = replace(self, axis=self.batch)(full(ArrayType(places, INDEX), 0), numbers, *indices)
        return scalar.equal(Gather(self.batch, self.batch)(last, *indices), numbers)

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        for axis, batch, shape, indices in _index_examples(rng):
            for op in (cls(axis, batch, "set"), cls(axis, batch, "add")):
                updates = sample(rng, *op.selected_shape(shape, indices[0].shape, len(indices)))
                yield op, [sample(rng, *shape), updates, *indices]


def _suits_sparse(updates: NDArray) -> bool:
    return updates.size > 4096 and updates.dtype.char in "fd"


def _add_rows(x: NDArray, rows: NDArray, updates: NDArray) -> NDArray:
    """A sparse product adds whole rows many times faster than `np.add.at`."""
    count = len(rows)
    chosen = csc_array((np.ones(count, x.dtype), rows, np.arange(count + 1)), (len(x), count))
    return np.asarray(x + (chosen @ updates.reshape(count, -1)).reshape(x.shape))


def gather_along(x: Value, indices: Value, axis: int) -> Value:
    """NumPy's `take_along_axis`, for operands that agree on the other axes."""
    last = x.ndim - 1
    picked = Gather(last, last)(move_axis(x, axis, last), move_axis(indices, axis, last))
    return move_axis(picked, last, axis)


def _index_examples(rng: np.random.Generator) -> Iterator[tuple[int, int, Shape, list[NDArray]]]:
    yield 0, 0, (7, 19), [rng.integers(7, size=(2, 5))]
    yield 1, 0, (3, 5, 4), [rng.integers(5, size=21), rng.integers(4, size=21)]
    yield 1, 1, (21, 5), [rng.integers(5, size=(21, 1))]
    yield 2, 1, (4, 3, 5, 2), [rng.integers(5, size=(4, 7))]
    yield 0, 0, (2, 5), [np.array(1), np.array(3)]
