"""Sorting, and searching what is sorted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gradmesh.ir import INDEX, ArrayType, NDArray, Values
from gradmesh.ir.primitive import Batched, Example, Factors, Lane, Primitive, Tangents
from gradmesh.primitives.arrays.gather_scatter import gather_along
from gradmesh.primitives.base import sample


@dataclass(frozen=True)
class Sort(Primitive):
    """Ascending order along an axis, NaN last: the values, or with `positions` their indices.

    Equal elements keep their order.
    """

    axis: int
    positions: bool = False
    eager_work = 1

    def infer(self, x: ArrayType) -> Sequence[ArrayType]:
        return [ArrayType(x.shape, INDEX) if self.positions else x]

    def evaluate(self, x: NDArray) -> Sequence[NDArray]:
        return [np.argsort(x, self.axis, stable=True) if self.positions else np.sort(x, self.axis)]

    def arithmetic(self, x: ArrayType) -> int:
        # NumPy's stable sort of positions is ten times as slow as its sort of values.
        return x.size * 32 * self.positions

    def factors(self, x: ArrayType) -> Factors:
        labels = [None if axis == self.axis else axis for axis in range(x.ndim)]
        return Factors([labels], [labels])

    def jvp(self, operands: Values, results: Values, tangents: Tangents) -> Tangents:
        order = Sort(self.axis, positions=True)(*operands)
        return [tangents[0] and gather_along(tangents[0], order, self.axis)]

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls(0), [sample(rng, 7, 5)]
        yield cls(1, positions=True), [sample(rng, 4, 37, dtype=np.int32)]


@dataclass(frozen=True)
class Search(Primitive):
    """`(sorted, values)` to where each value would go: NumPy's `searchsorted`."""

    side: Literal["left", "right"]

    def infer(self, ordered: ArrayType, x: ArrayType) -> Sequence[ArrayType]:
        return [ArrayType(x.shape, INDEX)]

    def evaluate(self, ordered: NDArray, x: NDArray) -> Sequence[NDArray]:
        return [np.searchsorted(ordered, x, self.side)]

    def vmap(self, size: int, ordered: Lane, x: Lane) -> Batched:
        return None if ordered.batched else [self(ordered.value, x.value)]

    def factors(self, ordered: ArrayType, x: ArrayType) -> Factors:
        return Factors([[None], range(x.ndim)], [range(x.ndim)])

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls("left"), [np.sort(sample(rng, 9)), sample(rng, 4, 7)]
        yield cls("right"), [np.arange(5), np.arange(-1, 7)]
