"""Convolution and its two gradients, which are one sum with a different array left out."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradmesh.ir import ArrayType, NDArray, Value, Values
from gradmesh.ir.primitive import Batched, Example, Factors, Lane, Primitive, Tangents
from gradmesh.primitives.arrays.movement import move_axis, reshape
from gradmesh.primitives.arrays.scalar import add
from gradmesh.primitives.base import sample
from gradmesh.primitives.neural.sliding import (
    Side,
    Sliding,
    example_slides,
    folded,
    lengths_of,
    unfolded,
)
from gradmesh.primitives.precision import working

BATCH, GROUP, INPUT, OUTPUT = range(4)
# The axes of each array, before those along which the windows slide.
LEADING: dict[Side, tuple[int, int, int]] = {
    "image": (BATCH, GROUP, INPUT),
    "windows": (BATCH, GROUP, OUTPUT),
    "taps": (GROUP, OUTPUT, INPUT),
}


@dataclass(frozen=True)
class Convolution(Sliding):
    """The derivative of `sum(y[n, g, o, p] * x[n, g, i, tap k of p] * w[g, o, i, k])` by one array.

    `makes` names that array: "windows" is `y`, the convolution itself, "image" is `x`, and "taps"
    is `w`. The operands are the other two, in the order `x`, `y`, `w`.

    With `replicated`, the order of summation may depend on the shapes alone.
    """

    makes: Side = "windows"
    replicated: bool = False
    reads_halves = True

    @property
    def sides(self) -> Sequence[Side]:
        return [*(side for side in LEADING if side != self.makes), self.makes]

    def lengths(self, *shapes: Sequence[int]) -> dict[int, int]:
        """The length of each leading axis."""
        pairs = zip(self.sides, shapes, strict=False)
        return {a: n for side, shape in pairs for a, n in zip(LEADING[side], shape, strict=False)}

    def infer(self, a: ArrayType, b: ArrayType) -> Sequence[ArrayType]:
        leading = map(self.lengths(a.shape, b.shape).__getitem__, LEADING[self.makes])
        return [ArrayType((*leading, *lengths_of(self.slides, self.makes)), working(a.dtype))]

    def accepts(self, a: ArrayType, b: ArrayType) -> bool:
        pairs = zip((a, b), self.sides, strict=False)
        return all(x.shape[3:] == lengths_of(self.slides, side) for x, side in pairs)

    def arithmetic(self, a: ArrayType, b: ArrayType) -> int:
        each = math.prod(slide.size * slide.count for slide in self.slides)
        return each * math.prod(self.lengths(a.shape, b.shape).values())

    def evaluate(self, a: NDArray, b: NDArray) -> Sequence[NDArray]:
        a, b = (x.astype(working(x.dtype), copy=False) for x in (a, b))
        n, g, i, o = map(self.lengths(a.shape, b.shape).__getitem__, range(4))
        taps, windows = (lengths_of(self.slides, side) for side in ("taps", "windows"))
        depth, count = i * math.prod(taps), math.prod(windows)
        if self.makes == "image":
            terms = b.reshape(g, o, depth).mT @ a.reshape(n, g, o, count)
            return [folded(terms.reshape(n, g, i, *taps, *windows), self.slides)]
        columns = unfolded(a, self.slides).reshape(n, g, depth, count)
        if self.makes == "windows":
            return [(b.reshape(g, o, depth) @ columns).reshape(n, g, o, *windows)]
        products = b.reshape(n, g, o, count) @ columns.mT
        return [products.sum(0, products.dtype).reshape(g, o, i, *taps)]

    def factors(self, a: ArrayType, b: ArrayType) -> Factors:
        *operands, result = ([*LEADING[side], *self.spatial_labels(side, 4)] for side in self.sides)
        return Factors(operands, [result], shifted=frozenset(range(4, 4 + len(self.slides))))

    def for_replicas(self) -> Primitive:
        return replace(self, replicated=True)

    def vmap(self, size: int, *operands: Lane) -> Batched:
        # The lanes join the axis that the result shares with the batched operands alone.
        flags = [*(x.batched for x in operands), True]
        label = next(a for a in range(4) if [a in LEADING[side] for side in self.sides] == flags)
        joined = []
        for (x, batched), side in zip(operands, self.sides, strict=False):
            if batched:
                axis = LEADING[side].index(label)
                x = move_axis(x, 0, axis)
                length = x.shape[axis + 1]
                x = reshape(x, (*x.shape[:axis], size * length, *x.shape[axis + 2 :]))
            joined.append(x)
        y, axis = self(*joined), LEADING[self.makes].index(label)
        y = reshape(y, (*y.shape[:axis], size, length, *y.shape[axis + 1 :]))
        return [move_axis(y, axis, 0)]

    def jvp(self, operands: Values, results: Values, tangents: Tangents) -> Tangents:
        (a, b), (da, db) = operands, tangents
        first, second = da and self(da, b), db and self(a, db)
        return [add(first, second) if first and second else first or second]

    def transpose(self, cotangent: Value, operands: Values, position: int) -> Value:
        arrays = dict(zip(self.sides, [*operands, cotangent], strict=True))
        op = replace(self, makes=self.sides[position])
        return op(*(arrays[side] for side in op.sides[:2]))

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        leading = [(2, 1, 3, 7), (3, 2, 5, 4), (2, 3, 1, 1), (1, 1, 4, 5)]
        dtypes = [np.float32, np.float64, np.float64, np.float64]
        for slides, lengths, dtype in zip(example_slides(), leading, dtypes, strict=True):
            for makes in LEADING:
                op = cls(slides, makes)
                shapes = [
                    (*(lengths[a] for a in LEADING[side]), *lengths_of(slides, side))
                    for side in op.sides[:2]
                ]
                yield op, [sample(rng, *shape, dtype=dtype) for shape in shapes]
