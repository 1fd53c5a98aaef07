"""The few largest or smallest elements along an axis."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradmesh.ir import INDEX, ArrayType, NDArray
from gradmesh.ir.primitive import Example, Factors, Primitive
from gradmesh.primitives.base import sample


@dataclass(frozen=True)
class TopK(Primitive):
    """The positions of the `count` best along the last axis: best first, and NaN last.

    Equal elements keep their order.
    """

    count: int
    largest: bool = True

    def infer(self, x: ArrayType) -> Sequence[ArrayType]:
        return [ArrayType((*x.shape[:-1], self.count), INDEX)]

    def arithmetic(self, x: ArrayType) -> int:
        # NumPy takes as long over an element as over hundreds of a product's terms.
        return 256 * x.size

    def ranks(self, xp: Any, x: Any) -> Any:
        """Signed integers that are larger for better elements, in NumPy or a library like it."""
        signed = np.iinfo(f"i{x.dtype.itemsize}")
        ranks = x.view(signed.dtype)
        if x.dtype.kind == "f":
            ranks = xp.where(ranks < 0, -(ranks & signed.max), ranks)
        elif x.dtype.kind == "u":
            ranks = ranks ^ signed.min
        return xp.where(x != x, signed.min, ranks if self.largest else ~ranks)

    def evaluate(self, x: NDArray) -> Sequence[NDArray]:
        shape = (*x.shape[:-1], self.count)
        if not self.count:
            return [np.zeros(shape, INDEX)]
        costs = ~self.ranks(np, x)
        worst = np.partition(costs, self.count - 1)[..., self.count - 1, None]
        better, tied = costs < worst, costs == worst
        room = self.count - better.sum(-1, keepdims=True)
        positions = np.nonzero(better | (tied & (tied.cumsum(-1) <= room)))[-1].reshape(shape)
        order = np.argsort(np.take_along_axis(costs, positions, -1), stable=True)
        return [np.take_along_axis(positions, order, -1)]

    def factors(self, x: ArrayType) -> Factors:
        labels = [*range(x.ndim - 1), None]
        return Factors([labels], [labels])

    def differentiable(self, count: int) -> Sequence[int]:
        return ()

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        special = [np.nan, -np.inf, 0.0, np.inf, -0.0, 0.0, np.nan, -1.0]
        for largest in (True, False):
            yield cls(5, largest), [sample(rng, 4, 203, dtype=np.float32)]
            yield cls(7, largest), [np.array(special)]
            yield cls(30, largest), [sample(rng, 2, 3, 70, dtype=np.int32)]
        yield cls(3), [rng.integers(256, size=(3, 90), dtype=np.uint8)]
