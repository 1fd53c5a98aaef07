"""Running sums, products, maxima and minima."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradmesh.ir import ArrayType, NDArray, Value, Values
from gradmesh.ir.primitive import Example, Factors, Primitive, Site, Tangents
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import SCALAR_OPS
from gradmesh.primitives.arrays.gather_scatter import NOTHING
from gradmesh.primitives.arrays.movement import full, iota, reshape
from gradmesh.primitives.arrays.reduction import identity, kept_shape, reduce
from gradmesh.primitives.arrays.window import Span, crop_axis, window
from gradmesh.primitives.base import sample


@dataclass(frozen=True)
class Cumulative(Primitive):
    """Running totals by one of `Reduce`'s operations along an axis; with `reverse`, from its end.

    On a split axis each device runs through its shard, and only the shards' totals move.
    """

    op: str
    axis: int
    reverse: bool = False
    eager_work = 1

    def infer(self, x: ArrayType) -> Sequence[ArrayType]:
        return [x]

    def evaluate(self, x: NDArray) -> Sequence[NDArray]:
        order = (*[slice(None)] * self.axis, slice(None, None, -1 if self.reverse else 1))
        return [getattr(np, self.op).accumulate(x[order], self.axis, x.dtype)[order]]

    def factors(self, x: ArrayType) -> Factors:
        return Factors([range(x.ndim)], [range(x.ndim)], shifted=frozenset([self.axis]))

    def additive(self, x: ArrayType) -> Sequence[int]:
        return (0,) if self.op == "add" else ()

    def localize(self, site: Site, *shards: Value) -> Values:
        split, running = site.operand_splits[0][self.axis], self(*shards)
        count, length = len(split.cuts(0)), running.shape[self.axis]
        if count == 1:
            return [running]
        slab = kept_shape(running.shape, [self.axis])
        if length:
            last = 0 if self.reverse else length - 1
            total = crop_axis(running, self.axis, last, last + 1)
        else:
            total = full(running.type.with_shape(slab), identity(self.op, running.dtype))
        have = [(piece, piece + 1) for piece in range(count)]
        totals = split.fetch(total, self.axis, have, [(0, count)] * count)
        sides = iota(totals.shape, self.axis), split.number(range(count))
        is_earlier = scalar.less(*sides[:: -1 if self.reverse else 1])
        neutral = NOTHING if self.op == "add" else identity(self.op, totals.dtype)
        nothing = full(totals.type.with_shape(()), neutral)
        earlier = scalar.where(is_earlier, totals, nothing)
        return [SCALAR_OPS[self.op](reshape(reduce(self.op, earlier, [self.axis]), slab), running)]

    def jvp(self, operands: Values, results: Values, tangents: Tangents) -> Tangents:
        (total,), (tangent,) = operands, tangents
        assert tangent is not None
        if self.op == "add":
            return [self(tangent)]
        # Its own rule over runs of doubling length divides by nothing, so zeros are safe.
        combine, length, reach = SCALAR_OPS[self.op], total.shape[self.axis], 1
        position = iota(total.shape, self.axis)
        behind = scalar.subtract(length - 1, position) if self.reverse else position
        while reach < length:
            is_first = scalar.less(behind, reach)
            before = scalar.where(is_first, 1, self._delayed(total, reach))
            new = combine(total, before)
            (moved,) = combine.jvp([total, before], [new], [tangent, self._delayed(tangent, reach)])
            assert moved is not None
            tangent = scalar.where(is_first, tangent, moved)
            total, reach = scalar.where(is_first, total, new), 2 * reach
        return [tangent]

    def _delayed(self, x: Value, steps: int) -> Value:
        spans, length = [Span.of(0, n) for n in x.shape], x.shape[self.axis]
        start, offset = (steps, 0) if self.reverse else (0, steps)
        spans[self.axis] = Span(start, length - steps, offset, length)
        return window(x, spans)

    def transpose(self, cotangent: Value, operands: Values, position: int) -> Value:
        return replace(self, reverse=not self.reverse)(cotangent)

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls("add", 0), [sample(rng, 7, 19)]
        yield cls("add", 1, reverse=True), [sample(rng, 2, 2, 3)]
        yield cls("add", 1), [sample(rng, 3, 37, dtype=np.int32)]
        yield cls("multiply", 1), [sample(rng, 3, 7) * (np.arange(7) != 4)]
        yield cls("maximum", 1), [sample(rng, 3, 37)]
        yield cls("minimum", 0, reverse=True), [sample(rng, 9, 2)]
        yield cls("multiply", 0, reverse=True), [sample(rng, 5)]
