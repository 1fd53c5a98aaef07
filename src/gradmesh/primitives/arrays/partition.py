"""A partial sort, which takes linear time."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gradmesh.ir import INDEX, ArrayType, NDArray, Values
from gradmesh.ir.primitive import Example, Factors, Primitive, Tangents
from gradmesh.primitives.arrays.gather_scatter import gather_along
from gradmesh.primitives.arrays.sorting import Sort
from gradmesh.primitives.base import sample


@dataclass(frozen=True)
class Partition(Primitive):
    """The values or `positions` along the last axis, with those of some `ranks` as if sorted.

    The others lie on the right sides of those, in any order. NaN counts as the largest.
    """

    ranks: tuple[int, ...]
    positions: bool = False
    eager_work = 1

    def infer(self, x: ArrayType) -> Sequence[ArrayType]:
        return [ArrayType(x.shape, INDEX) if self.positions else x]

    def evaluate(self, x: NDArray) -> Sequence[NDArray]:
        if self.positions:
            return [np.argpartition(x, self.ranks)]
        result = np.array(x, order="C")
        _bisect(result, self.ranks, 0, x.shape[-1])
        return [result]

    def factors(self, x: ArrayType) -> Factors:
        labels = [*range(x.ndim - 1), None]
        return Factors([labels], [labels])

    def jvp(self, operands: Values, results: Values, tangents: Tangents) -> Tangents:
        # Each result came from the element of the same rank, however they were arranged.
        axis = results[0].ndim - 1
        order = Sort(axis, positions=True)
        sources = gather_along(order(*operands), order(order(*results)), axis)
        return [tangents[0] and gather_along(tangents[0], sources, axis)]

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        # With every other rank given, no order is left open.
        yield cls((1, 3, 5)), [sample(rng, 4, 7)]
        yield cls((1, 3), positions=True), [sample(rng, 6, 5)]


def _bisect(x: NDArray, ranks: Sequence[int], start: int, stop: int) -> None:
    """NumPy selects one rank with vector instructions, and several without."""
    if not ranks:
        return
    place = min(bisect_left(ranks, (start + stop) // 2), len(ranks) - 1)
    rank = ranks[place]
    x[..., start:stop].partition(rank - start)
    _bisect(x, ranks[:place], start, rank)
    _bisect(x, ranks[place + 1 :], rank + 1, stop)
