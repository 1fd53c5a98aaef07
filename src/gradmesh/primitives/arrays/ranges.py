"""Runs of positions whose ends are known only at run time, within a fixed capacity.

    a[i:j]       ->   shift(a, axis, i, capacity), of which the first j - i elements count
    a[i:j] = v   ->   select_range(shift(v, axis, -i, len(a)), a, axis, i, j)

A selection is an ordinary `where` over a comparison of positions, so its derivative is exactly zero
outside the range. The native backend turns such comparisons into the bounds of its loops.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradmesh.ir import INDEX, ArrayType, Literal, NDArray, Shape, Value, Values
from gradmesh.ir.primitive import Batched, Example, Factors, Lane, Tangents
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import Pointwise, common_shape
from gradmesh.primitives.arrays.gather_scatter import Gather
from gradmesh.primitives.arrays.movement import Iota, iota, reshape
from gradmesh.primitives.arrays.window import Span, window
from gradmesh.primitives.base import LinearInFirst, sample


def in_range(shape: Shape, axis: int, start: Value | None, stop: Value | None) -> Value:
    """Where `start <= position < stop` along an axis. The result broadcasts to `shape`."""
    positions = iota(shape, axis)
    tests = [scalar.less_equal(start, positions)] if start else []
    tests += [scalar.less(positions, stop)] if stop else []
    return functools.reduce(scalar.bitwise_and, tests)


def select_range(
    inside: Value, outside: Value, axis: int, start: Value | None, stop: Value | None
) -> Value:
    """`inside` from `start` up to `stop` along an axis, and `outside` elsewhere.

    The two broadcast together. The ends are integer scalars of any value; one may be None.
    """
    shape = common_shape([inside.shape, outside.shape])
    return scalar.where(in_range(shape, axis, start, stop), inside, outside)


def shift(x: Value, axis: int, offset: Value, capacity: int) -> Value:
    return Shift(axis, capacity)(x, offset)


@dataclass(frozen=True)
class MaskDerivative(Pointwise):
    """`(x, holds)` to `x`, broadcast, with a derivative of exactly zero wherever `holds` is false.

    It goes when no more derivatives can be taken.
    """

    def infer(self, x: ArrayType, holds: ArrayType) -> Sequence[ArrayType]:
        return [x.with_shape(common_shape([x.shape, holds.shape]))]

    def evaluate(self, x: NDArray, holds: NDArray) -> Sequence[NDArray]:
        return [np.broadcast_to(x, common_shape([x.shape, holds.shape]))]

    def differentiable(self, count: int) -> Sequence[int]:
        return (0,)

    def jvp(self, operands: Values, results: Values, tangents: Tangents) -> Tangents:
        return [tangents[0] and scalar.where(operands[1], tangents[0], 0)]


@dataclass(frozen=True)
class OnlyWhere(Pointwise):
    """`(x, holds)` to `x` where `holds` is true, and to anything elsewhere, so as to save work."""

    def infer(self, x: ArrayType, holds: ArrayType) -> Sequence[ArrayType]:
        return [x.with_shape(common_shape([x.shape, holds.shape]))]

    def evaluate(self, x: NDArray, holds: NDArray) -> Sequence[NDArray]:
        return [np.where(holds, x, np.zeros((), x.dtype))]

    def differentiable(self, count: int) -> Sequence[int]:
        return (0,)

    def jvp(self, operands: Values, results: Values, tangents: Tangents) -> Tangents:
        return [tangents[0] and scalar.where(operands[1], tangents[0], 0)]

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls(), [sample(rng, 7, 19), np.ones((7, 1), bool)]


@dataclass(frozen=True)
class Shift(LinearInFirst):
    """`(x, offset)` to `capacity` positions of an axis from `offset` on, with zeros beyond `x`.

    Those zeros may have either sign.
    """

    axis: int
    capacity: int
    cheap = True

    def infer(self, x: ArrayType, offset: ArrayType) -> Sequence[ArrayType]:
        return [x.with_shape((*x.shape[: self.axis], self.capacity, *x.shape[self.axis + 1 :]))]

    def accepts(self, x: ArrayType, offset: ArrayType) -> bool:
        return offset == ArrayType((), INDEX)

    def _span(self, length: int, offset: int) -> Span:
        start, stop = max(offset, 0), min(offset + self.capacity, length)
        if stop <= start:
            return Span(0, 0, 0, self.capacity)
        return Span(start, stop - start, start - offset, self.capacity)

    def evaluate(self, x: NDArray, offset: NDArray) -> Sequence[NDArray]:
        span, front = self._span(x.shape[self.axis], int(offset)), [slice(None)] * self.axis
        result = np.zeros(
            (*x.shape[: self.axis], self.capacity, *x.shape[self.axis + 1 :]), x.dtype
        )
        result[*front, slice(*span.target)] = x[*front, slice(*span.source)]
        return [result]

    def rewrite(self, x: Value, offset: Value) -> Value | None:
        if not isinstance(offset, Literal):
            return None
        spans = [Span.of(0, length) for length in x.shape]
        spans[self.axis] = self._span(x.shape[self.axis], int(offset.whole()))
        return window(x, spans)

    def element_reads(self, x: ArrayType, made: int, wanted: int) -> int:
        return wanted * min(x.size, made) // made

    def vmap(self, size: int, x: Lane, offset: Lane) -> Batched:
        if not offset.batched:
            return [replace(self, axis=self.axis + 1)(x.value, offset.value)]
        positions = scalar.add(reshape(offset.value, (size, 1)), Iota(self.capacity)())
        return Gather(self.axis).vmap(size, x, Lane(positions, True))

    def factors(self, x: ArrayType, offset: ArrayType) -> Factors:
        labels = [None if axis == self.axis else axis for axis in range(x.ndim)]
        return Factors([labels, []], [labels])

    def transpose(self, cotangent: Value, operands: Values, position: int) -> Value:
        x, offset = operands
        return shift(cotangent, self.axis, scalar.negative(offset), x.shape[self.axis])

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls(0, 7), [sample(rng, 7, 19), np.array(3)]
        yield cls(1, 41), [sample(rng, 3, 37), np.array(-5)]
        yield cls(1, 9), [sample(rng, 4, 70, dtype=np.float32), np.array(65)]
        yield cls(0, 5), [sample(rng, 5), np.array(12)]
