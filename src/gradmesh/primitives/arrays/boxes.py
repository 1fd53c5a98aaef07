"""Reading and writing a box of consecutive positions. Run-time starts have passed `CheckIndex`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradmesh.ir import ArrayType, NDArray, Shape, Value, Values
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
from gradmesh.layout import Box, box_slices, overlap
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.gather_scatter import Gather, Mode, Scatter
from gradmesh.primitives.arrays.movement import (
    broadcast_to,
    filled,
    full,
    iota,
    reshape,
    spread_over,
)
from gradmesh.primitives.arrays.window import Stride, crop
from gradmesh.primitives.base import LinearInFirst, sample

# For the axes along which a write skips positions, the distance between those that it takes.
type Steps = frozendict[int, int]


def hull(shape: Shape, steps: Steps) -> Shape:
    """The box that holds positions of this shape, which lie some steps apart."""
    return tuple(n and (n - 1) * steps.get(axis, 1) + 1 for axis, n in enumerate(shape))


def _thinned(x: Value, steps: Steps) -> Value:
    for axis, step in steps.items():
        x = Stride(axis, step)(x)
    return x


def _batched(steps: Steps) -> Steps:
    return frozendict({axis + 1: step for axis, step in steps.items()})


def _copy(x: NDArray) -> NDArray:
    """Repeated zeros become memory that costs nothing until it is written."""
    is_zero = x.size and not any(x.strides) and not any(x.flat[:1].tobytes())
    return np.zeros(x.shape, x.dtype) if is_zero else x.copy()


def _every(steps: Steps, ndim: int) -> tuple[slice, ...]:
    return tuple(slice(None, None, steps.get(axis)) for axis in range(ndim))


def positions(
    axes: Sequence[int], shape: Shape, starts: Values, steps: Steps = frozendict()
) -> list[Value]:
    """Index arrays for a box of `shape`, for every axis from the first of `axes` to the last.

    Starts that have a batch axis give indices that have it too.
    """
    lead = max((start.shape for start in starts), key=len)
    grid, offsets = shape[axes[0] : axes[-1] + 1], dict(zip(axes, starts, strict=True))
    indices = []
    for axis in range(len(grid)):
        index = iota(grid, axis)
        if axes[0] + axis in steps:
            index = scalar.multiply(index, steps[axes[0] + axis])
        if start := offsets.get(axes[0] + axis):
            index = scalar.add(reshape(start, (*start.shape, *[1] * len(grid))), index)
        indices.append(broadcast_to(index, (*lead, *grid)))
    return indices


def _in_shard(site: Site, axes: Sequence[int], starts: Values) -> list[Value] | None:
    """The starts from the corner of this device's shard, if one of the axes is split."""
    if all(len(site.operand_splits[0][axis].cuts(0)) == 1 for axis in axes):
        return None
    return [scalar.subtract(s, site.operand_start(0, a)) for a, s in zip(axes, starts, strict=True)]


def _key(axes: Sequence[int], starts: Sequence[NDArray], shape: Shape) -> tuple[slice, ...]:
    first = dict(zip(axes, map(int, starts), strict=True))
    return tuple(slice(first.get(a, 0), first.get(a, 0) + n) for a, n in enumerate(shape))


def _all_but(axes: Sequence[int], ndim: int) -> list[int | None]:
    return [None if axis in axes else axis for axis in range(ndim)]


@dataclass(frozen=True)
class DynamicSlice(LinearInFirst):
    """`(array, *starts)` to `sizes` consecutive positions along `axes`, which ascend."""

    axes: tuple[int, ...]
    sizes: tuple[int, ...]
    cheap = True

    def shape(self, whole: Shape) -> Shape:
        sizes = dict(zip(self.axes, self.sizes, strict=True))
        return tuple(sizes.get(axis, length) for axis, length in enumerate(whole))

    def infer(self, x: ArrayType, *starts: ArrayType) -> Sequence[ArrayType]:
        return [x.with_shape(self.shape(x.shape))]

    def evaluate(self, x: NDArray, *starts: NDArray) -> Sequence[NDArray]:
        return [x[_key(self.axes, starts, self.shape(x.shape))]]

    def vmap(self, size: int, x: Lane, *starts: Lane) -> Batched:
        values = [start.value for start in starts]
        if not any(start.batched for start in starts):
            return [replace(self, axes=tuple(axis + 1 for axis in self.axes))(x.value, *values)]
        indices = positions(self.axes, self.shape(x.value.shape[x.batched :]), values)
        return Gather(self.axes[0]).vmap(size, x, *(Lane(index, True) for index in indices))

    def factors(self, x: ArrayType, *starts: ArrayType) -> Factors:
        return Factors([range(x.ndim), *[[]] * len(starts)], [_all_but(self.axes, x.ndim)])

    def localize(self, site: Site, *shards: Value) -> Values:
        x, starts = shards[0], _in_shard(site, self.axes, shards[1:])
        if starts is None:
            return [self(*shards)]
        return [Gather(self.axes[0])(x, *positions(self.axes, self.shape(x.shape), starts))]

    def transpose(self, cotangent: Value, operands: Values, position: int) -> Contribution:
        return lambda total: DynamicUpdate(self.axes, "add")(total, cotangent, *operands[1:])

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls((0,), (1,)), [sample(rng, 7, 19), np.array(4)]
        yield cls((1,), (5,)), [sample(rng, 3, 11), np.array(2)]
        yield cls((0, 2), (2, 3)), [sample(rng, 5, 4, 7), np.array(2), np.array(3)]


@dataclass(frozen=True)
class DynamicUpdate(Primitive):
    """`(array, update, *starts)` to the array with evenly spaced positions of `axes` updated."""

    axes: tuple[int, ...]
    mode: Mode = "set"
    steps: Steps = frozendict()
    updates_in_place = True

    def infer(self, x: ArrayType, *others: ArrayType) -> Sequence[ArrayType]:
        return [x]

    def evaluate(self, x: NDArray, update: NDArray, *starts: NDArray) -> Sequence[NDArray]:
        result, every = _copy(x), _every(self.steps, x.ndim)
        box = result[_key(self.axes, starts, hull(update.shape, self.steps)) or ...]
        box[every] = box[every] + update if self.mode == "add" else update
        return [result]

    def factors(self, x: ArrayType, update: ArrayType, *starts: ArrayType) -> Factors:
        operands = [range(x.ndim), _all_but(self.axes, x.ndim), *[[]] * len(starts)]
        return Factors(operands, [range(x.ndim)])

    def vmap(self, size: int, x: Lane, update: Lane, *starts: Lane) -> Batched:
        values = [start.value for start in starts]
        if not any(start.batched for start in starts):
            arrays = spread_over(x, size), spread_over(update, size)
            axes = tuple(axis + 1 for axis in self.axes)
            return [DynamicUpdate(axes, self.mode, _batched(self.steps))(*arrays, *values)]
        indices = positions(self.axes, update.value.shape[update.batched :], values, self.steps)
        scatter = Scatter(self.axes[0], 0, self.mode)
        return scatter.vmap(size, x, update, *(Lane(index, True) for index in indices))

    def additive(self, *types: ArrayType) -> Sequence[int]:
        return (0, 1) if self.mode == "add" else ()

    def localize(self, site: Site, *shards: Value) -> Values:
        (x, update), starts = shards[:2], _in_shard(site, self.axes, shards[2:])
        if starts is None:
            return [self(*shards)]
        indices = positions(self.axes, update.shape, starts, self.steps)
        return [Scatter(self.axes[0], 0, self.mode)(x, update, *indices)]

    def jvp(self, operands: Values, results: Values, tangents: Tangents) -> Tangents:
        return [self(*filled(tangents[:2], operands[:2]), *operands[2:])]

    def transpose(self, cotangent: Value, operands: Values, position: int) -> Value:
        _, update, *starts = operands
        if position == 1:
            sizes = tuple(hull(update.shape, self.steps)[axis] for axis in self.axes)
            return _thinned(DynamicSlice(self.axes, sizes)(cotangent, *starts), self.steps)
        return self(cotangent, full(update.type, 0), *starts) if self.mode == "set" else cotangent

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        for op in (cls((0,), "set"), cls((0,), "add")):
            yield op, [sample(rng, 7, 19), sample(rng, 3, 19), np.array(2)]
        spaced = cls((0, 1), "add", frozendict({1: 3}))
        yield spaced, [sample(rng, 7, 19), sample(rng, 2, 5), np.array(4), np.array(2)]
        yield cls((1,)), [sample(rng, 20, 3), sample(rng, 20, 1), np.array(2)]
        yield cls((0, 2)), [sample(rng, 5, 4, 7), sample(rng, 2, 4, 3), np.array(1), np.array(4)]


def row(array: Value, position: Value) -> Value:
    return reshape(DynamicSlice((0,), (1,))(array, position), array.shape[1:])


def with_row(array: Value, position: Value, x: Value, mode: Mode = "set") -> Value:
    return DynamicUpdate((0,), mode)(array, reshape(x, (1, *x.shape)), position)


@dataclass(frozen=True)
class Overwrite(Primitive):
    """`(array, update)` to the array with a fixed box replaced. Only what crosses a cut moves."""

    box: Box
    steps: Steps = frozendict()

    def infer(self, x: ArrayType, update: ArrayType) -> Sequence[ArrayType]:
        return [x]

    def evaluate(self, x: NDArray, update: NDArray) -> Sequence[NDArray]:
        result = _copy(x)
        result[box_slices(self.box) or ...][_every(self.steps, x.ndim)] = update
        return [result]

    def vmap(self, size: int, x: Lane, update: Lane) -> Batched:
        op = Overwrite(((0, size), *self.box), _batched(self.steps))
        return [op(spread_over(x, size), spread_over(update, size))]

    def factors(self, x: ArrayType, update: ArrayType) -> Factors:
        shifted = frozenset(a for a, n in enumerate(update.shape) if n != x.shape[a])
        return Factors([range(x.ndim)] * 2, [range(x.ndim)], shifted=shifted)

    def localize(self, site: Site, *shards: Value) -> Values:
        (x, update), starts = shards, {}
        for axis, (split, (start, stop)) in enumerate(
            zip(site.result_splits[0], self.box, strict=True)
        ):
            pieces = split.cuts(site.operand_types[0].shape[axis])
            parts = [overlap((start, stop), piece) for piece in pieces]
            step, count = self.steps.get(axis, 1), site.operand_types[1].shape[axis]
            want = [(-((start - low) // step), -((start - high) // step)) for low, high in parts]
            update = split.fetch(update, axis, split.cuts(count), want)
            if update.shape[axis] < x.shape[axis]:
                pairs = zip(want, pieces, strict=True)
                firsts = [(start + a * step - first) * (a < b) for (a, b), (first, _) in pairs]
                starts[axis] = split.number(firsts)
        if not starts or not update.type.size:
            return [x if starts else update]
        steps = frozendict({axis: step for axis, step in self.steps.items() if axis in starts})
        return [DynamicUpdate(tuple(starts), "set", steps)(x, update, *starts.values())]

    def jvp(self, operands: Values, results: Values, tangents: Tangents) -> Tangents:
        return [self(*filled(tangents, operands))]

    def transpose(self, cotangent: Value, operands: Values, position: int) -> Value:
        if position:
            return _thinned(crop(cotangent, self.box), self.steps)
        return self(cotangent, full(operands[1].type, 0))

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls(((1, 6), (1, 18))), [sample(rng, 7, 19), sample(rng, 5, 17)]
        spaced = cls(((0, 7), (2, 18)), frozendict({0: 2, 1: 5}))
        yield spaced, [sample(rng, 7, 19), sample(rng, 4, 4)]
        yield cls(((6, 7), (0, 4))), [sample(rng, 7, 4), sample(rng, 1, 4)]
