"""Products that sum over shared axes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gradmesh.ir import ArrayType, NDArray, Value, Values
from gradmesh.ir.primitive import Batched, Example, Factors, Lane, Primitive, Tangents
from gradmesh.ir.types import HALVES
from gradmesh.primitives.arrays.scalar import add
from gradmesh.primitives.base import sample
from gradmesh.primitives.precision import working

Labels = tuple[int, ...]

# With more columns, copying a product's left operand and fetching its right one ahead pay.
WIDE_PRODUCT = 256


class Roles(NamedTuple):
    """A dot's labels, grouped as in a batch of matrix products."""

    batch: Labels
    rows: Labels
    inner: Labels
    columns: Labels


@dataclass(frozen=True)
class Dot(Primitive):
    """An einsum of two operands, in which every label appears in two or three of the arrays.

    With `replicated`, the order of summation may depend on the shapes alone.
    """

    left: Labels
    right: Labels
    result: Labels
    replicated: bool = False
    hoists = reads_halves = True

    @cached_property
    def roles(self) -> Roles:
        return Roles(
            tuple(label for label in self.result if label in self.left and label in self.right),
            tuple(label for label in self.result if label not in self.right),
            tuple(label for label in self.left if label not in self.result),
            tuple(label for label in self.result if label not in self.left),
        )

    def lengths(self, x: Sequence[int], y: Sequence[int]) -> dict[int, int]:
        """The length of each label, for operands of these shapes."""
        lengths = dict(zip(self.left, x, strict=True))
        for label, length in zip(self.right, y, strict=True):
            if lengths.setdefault(label, length) != length:
                raise ValueError(
                    f"a product of shapes {x} and {y} needs equal lengths on their shared axes, "
                    f"got {lengths[label]} and {length}"
                )
        return lengths

    def infer(self, x: ArrayType, y: ArrayType) -> Sequence[ArrayType]:
        lengths = self.lengths(x.shape, y.shape)
        return [ArrayType(tuple(lengths[label] for label in self.result), working(x.dtype))]

    def arithmetic(self, x: ArrayType, y: ArrayType) -> int:
        # BLAS is as fast, but NumPy takes as long to widen an element as for dozens of terms.
        return 64 * sum(z.size for z in (x, y) if z.dtype in HALVES)

    def evaluate(self, x: NDArray, y: NDArray) -> Sequence[NDArray]:
        batch, rows, inner, columns = self.roles
        if x.dtype in HALVES or y.dtype in HALVES:
            x, y = (z.astype(working(z.dtype), copy=False) for z in (x, y))
        if (self.left, self.right, self.result) == ((0, 1), (1, 2), (0, 2)):
            return [x @ y]
        lengths = self.lengths(x.shape, y.shape)

        def matrices(array: NDArray, labels: Labels, *groups: Labels) -> NDArray:
            ordered = array.transpose([labels.index(a) for a in (*batch, *groups[0], *groups[1])])
            sizes = [math.prod(lengths[label] for label in group) for group in groups]
            return ordered.reshape((*ordered.shape[: len(batch)], *sizes))

        product = matrices(x, self.left, rows, inner) @ matrices(y, self.right, inner, columns)
        labels = batch + rows + columns
        product = product.reshape([lengths[label] for label in labels])
        return [product.transpose([labels.index(label) for label in self.result])]

    def factors(self, x: ArrayType, y: ArrayType) -> Factors:
        return Factors([self.left, self.right], [self.result])

    def for_replicas(self) -> Primitive:
        return replace(self, replicated=True)

    def vmap(self, size: int, x: Lane, y: Lane) -> Batched:
        lane = (max((*self.left, *self.right), default=0) + 1,)
        left, right = lane * x.batched + self.left, lane * y.batched + self.right
        return [Dot(left, right, lane + self.result, self.replicated)(x.value, y.value)]

    def jvp(self, operands: Values, results: Values, tangents: Tangents) -> Tangents:
        (x, y), (dx, dy) = operands, tangents
        first, second = dx and self(dx, y), dy and self(x, dy)
        return [add(first, second) if first and second else first or second]

    def transpose(self, cotangent: Value, operands: Values, position: int) -> Value:
        if position == 0:
            return Dot(self.result, self.right, self.left)(cotangent, operands[1])
        return Dot(self.left, self.result, self.right)(operands[0], cotangent)

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        for left, right, result, lengths, dtype in [
            ((0, 1), (1, 2), (0, 2), (13, 21, 70), np.float32),
            ((0, 1), (2, 1), (0, 2), (9, 35, 19), np.float64),
            ((1, 0), (1, 2), (2, 0), (17, 600, 5), np.float64),
            ((0, 1), (1, 2), (0, 2), (7, 5, 6), np.int32),
            ((0, 1), (1, 2), (0, 2), (3, 0, 4), np.float64),
            ((0, 1), (1, 2), (0, 2), (40, 2, 3), np.float64),
            ((0, 1), (1,), (0,), (7, 33), np.float64),
            ((0,), (0,), (), (45,), np.float64),
            ((1, 0, 2), (3, 0, 2), (0, 1, 3), (3, 7, 9, 11), np.float64),
            ((0, 1, 2), (2, 1, 3), (3, 0), (6, 3, 5, 18), np.float32),
        ]:
            shapes = [[lengths[label] for label in labels] for labels in (left, right)]
            yield cls(left, right, result), [sample(rng, *shape, dtype=dtype) for shape in shapes]
