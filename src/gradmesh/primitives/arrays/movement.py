"""Primitives that change an array's axes without looking at its values."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradmesh.ir import INDEX, ArrayType, Literal, NDArray, Shape, Value, Values, literal
from gradmesh.ir.primitive import Batched, Example, Factors, Lane, Primitive, Site, Tangents
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.base import Linear, Rearrangement, defined_by, sample


def full(type: ArrayType, number: Any) -> Value:
    return broadcast_to(literal(number, type.dtype), type.shape)


def broadcast_to(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else Broadcast(shape)(x)


def reshape(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else Reshape(shape)(x)


def transpose(x: Value, order: Sequence[int]) -> Value:
    return x if list(order) == sorted(order) else Transpose(tuple(order))(x)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(destination, source)
    return transpose(x, order)


def filled(tangents: Tangents, like: Values) -> list[Value]:
    """Tangents with real zeros in place of None."""
    return [t or full(x.type, 0) for t, x in zip(tangents, like, strict=True)]


def spread_over(x: Lane, size: int) -> Value:
    """The value with a batch axis."""
    return x.value if x.batched else broadcast_to(x.value, (size, *x.value.shape))


def aligned_lane(x: Lane, ndim: int) -> Value:
    """The value with `ndim` axes after the batch, ready to broadcast."""
    shape = x.value.shape
    return (
        reshape(x.value, (shape[0], *[1] * (ndim + 1 - len(shape)), *shape[1:]))
        if x.batched
        else x.value
    )


def iota(shape: Shape, axis: int) -> Value:
    """Each element's index along `axis`, with length 1 on the other axes."""
    return reshape(Iota(shape[axis])(), tuple(n if a == axis else 1 for a, n in enumerate(shape)))


def broadcast_labels(shape: Shape, result: Shape) -> list[int | None]:
    """For each axis of `shape`, the axis of `result` that it follows, or None if it is repeated."""
    lead = len(result) - len(shape)
    return [lead + a if n == result[lead + a] else None for a, n in enumerate(shape)]


@dataclass(frozen=True)
class Iota(Primitive):
    """`start`, `start + 1`, and so on."""

    length: int
    start: int = 0
    cheap = True

    def infer(self) -> Sequence[ArrayType]:
        return [ArrayType((self.length,), INDEX)]

    def evaluate(self) -> Sequence[NDArray]:
        return [np.arange(self.start, self.start + self.length, dtype=INDEX)]

    def factors(self) -> Factors:
        return Factors([], [[0]])

    def localize(self, site: Site, *shards: Value) -> Values:
        split = site.result_splits[0][0]
        start, length = (
            split.number([a for a, _ in split.cuts(self.length)]),
            site.result_shapes[0][0],
        )
        if isinstance(start, Literal):
            return [Iota(length, self.start + int(start.whole()))()]
        return [scalar.add(Iota(length, self.start)(), start)]

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls(37, 3), []


@dataclass(frozen=True)
class Broadcast(Linear):
    """NumPy's `broadcast_to`."""

    shape: Shape
    passes_masks = True

    def infer(self, x: ArrayType) -> Sequence[ArrayType]:
        if np.broadcast_shapes(x.shape, self.shape) != self.shape:
            raise ValueError(f"cannot broadcast shape {x.shape} to {self.shape}")
        return [x.with_shape(self.shape)]

    def evaluate(self, x: NDArray) -> Sequence[NDArray]:
        return [np.broadcast_to(x, self.shape)]

    def rewrite(self, x: Value) -> Value | None:
        inner = defined_by(x, Broadcast)
        return self(inner[1]) if inner else None

    def element_reads(self, x: ArrayType, made: int, wanted: int) -> int:
        return wanted

    def vmap(self, size: int, x: Lane) -> Batched:
        return [broadcast_to(aligned_lane(x, len(self.shape)), (size, *self.shape))]

    def factors(self, x: ArrayType) -> Factors:
        return Factors([broadcast_labels(x.shape, self.shape)], [range(len(self.shape))])

    def localize(self, site: Site, *shards: Value) -> Values:
        return [broadcast_to(shards[0], site.result_shapes[0])]

    def adjoint(self, cotangent: Value, x: ArrayType) -> Value:
        return cotangent

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls((2, 5, 19)), [sample(rng, 5, 1)]
        yield cls((4, 0)), [sample(rng)]


@dataclass(frozen=True)
class Transpose(Rearrangement):
    """Result axis `a` is operand axis `order[a]`."""

    order: tuple[int, ...]
    hoists = True

    def infer(self, x: ArrayType) -> Sequence[ArrayType]:
        return [x.with_shape(tuple(x.shape[axis] for axis in self.order))]

    def evaluate(self, x: NDArray) -> Sequence[NDArray]:
        return [x.transpose(self.order)]

    def rewrite(self, x: Value) -> Value | None:
        if inner := defined_by(x, Transpose):
            return transpose(inner[1], [inner[0].order[axis] for axis in self.order])
        return _uniform(x, self)

    def vmap(self, size: int, x: Lane) -> Batched:
        return [Transpose((0, *(axis + 1 for axis in self.order)))(x.value)]

    def factors(self, x: ArrayType) -> Factors:
        return Factors([range(x.ndim)], [self.order])

    def adjoint(self, cotangent: Value, x: ArrayType) -> Value:
        return transpose(cotangent, [self.order.index(axis) for axis in range(x.ndim)])

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls((2, 0, 1)), [sample(rng, 4, 5, 7)]
        yield cls((1, 0)), [sample(rng, 35, 18, dtype=np.float32)]


def reshape_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """Pair up the smallest runs of axes that hold the same elements, leaving out lengths of 1.

    (6, 1, 20) and (2, 3, 20) give ([0], [0, 1]) and ([2], [2]).
    """
    if 0 in old:
        return []
    sources = [axis for axis, length in enumerate(old) if length != 1]
    targets = [axis for axis, length in enumerate(new) if length != 1]
    groups = []
    while sources:
        source, target = [sources.pop(0)], [targets.pop(0)]
        while gap := math.prod(old[a] for a in source) - math.prod(new[a] for a in target):
            if gap < 0:
                source.append(sources.pop(0))
            else:
                target.append(targets.pop(0))
        groups.append((source, target))
    return groups


@dataclass(frozen=True)
class Reshape(Rearrangement):
    """The same elements in row-major order."""

    shape: Shape
    hoists = True

    def infer(self, x: ArrayType) -> Sequence[ArrayType]:
        if x.size != math.prod(self.shape):
            raise ValueError(f"cannot reshape an array of shape {x.shape} to {self.shape}")
        return [x.with_shape(self.shape)]

    def evaluate(self, x: NDArray) -> Sequence[NDArray]:
        return [x.reshape(self.shape)]

    def rewrite(self, x: Value) -> Value | None:
        # A detour through another shape can lose a split, so skipping it only helps.
        inner = defined_by(x, Reshape)
        return reshape(inner[1], self.shape) if inner else _uniform(x, self)

    def vmap(self, size: int, x: Lane) -> Batched:
        return [reshape(x.value, (size, *self.shape))]

    def _groups(self, old: Shape) -> list[tuple[list[int], list[int]]]:
        groups = reshape_groups(old, self.shape)
        # A batch of one row, or of none, keeps its split.
        if old and self.shape and old[0] == self.shape[0] <= 1:
            groups.insert(0, ([0], [0]))
        return groups

    def factors(self, x: ArrayType) -> Factors:
        old: list[int | None] = [None] * x.ndim
        new: list[int | None] = [None] * len(self.shape)
        shifted = set()
        for factor, (source, target) in enumerate(self._groups(x.shape)):
            old[source[0]] = new[target[0]] = factor
            if x.shape[source[0]] != self.shape[target[0]]:
                shifted.add(factor)
        return Factors([old], [new], shifted=frozenset(shifted))

    def localize(self, site: Site, *shards: Value) -> Values:
        old, shard = site.operand_types[0].shape, shards[0]
        # Last group first, so that flattening one leaves the others' axis numbers alone.
        for source, target in reversed(self._groups(old)):
            split, first, last = site.operand_splits[0][source[0]], source[0], source[-1] + 1
            old_row = math.prod(old[axis] for axis in source[1:])
            new_row = math.prod(self.shape[axis] for axis in target[1:])
            have = [(a * old_row, b * old_row) for a, b in split.cuts(old[first])]
            want = [(a * new_row, b * new_row) for a, b in split.cuts(self.shape[target[0]])]
            if have != want:
                length = math.prod(shard.shape[first:last])
                flat = reshape(shard, (*shard.shape[:first], length, *shard.shape[last:]))
                shard = split.fetch(flat, first, have, want)
        return [reshape(shard, site.result_shapes[0])]

    def adjoint(self, cotangent: Value, x: ArrayType) -> Value:
        return reshape(cotangent, x.shape)

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls((16, 6)), [sample(rng, 12, 8)]
        yield cls((5, 1, 2, 7)), [sample(rng, 5, 14)]
        yield cls((35, 2, 2)), [sample(rng, 5, 7, 4)]
        yield cls((1, 6)), [sample(rng, 1, 2, 3)]
        yield cls((3, 0)), [sample(rng, 0, 5)]


@dataclass(frozen=True)
class Flip(Rearrangement):
    """Reverse one axis."""

    axis: int

    def infer(self, x: ArrayType) -> Sequence[ArrayType]:
        return [x]

    def evaluate(self, x: NDArray) -> Sequence[NDArray]:
        return [np.flip(x, self.axis)]

    def factors(self, x: ArrayType) -> Factors:
        return Factors([range(x.ndim)], [range(x.ndim)], shifted=frozenset([self.axis]))

    def localize(self, site: Site, *shards: Value) -> Values:
        split, length = site.operand_splits[0][self.axis], site.operand_types[0].shape[self.axis]
        have = split.cuts(length)
        want = [(length - stop, length - start) for start, stop in have]
        return [self(split.fetch(shards[0], self.axis, have, want))]

    def adjoint(self, cotangent: Value, x: ArrayType) -> Value:
        return self(cotangent)

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls(0), [sample(rng, 7, 3)]
        yield cls(1), [sample(rng, 2, 37)]


def _uniform(x: Value, op: Primitive) -> Value | None:
    """`op` of an array that repeats one scalar, which only changes its shape."""
    inner = defined_by(x, Broadcast)
    if inner and not inner[1].shape:
        return broadcast_to(inner[1], op.infer(x.type)[0].shape)
    return None
