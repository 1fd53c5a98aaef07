"""The largest element of each window, and its derivative, which follows the first such element."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gradmesh.ir import ArrayType, DType, NDArray, Value, Values
from gradmesh.ir.primitive import Example, Factors, Tangents
from gradmesh.primitives.arrays.reduction import identity
from gradmesh.primitives.base import LinearInFirst, sample
from gradmesh.primitives.neural.sliding import (
    Side,
    Sliding,
    example_slides,
    folded,
    lengths_of,
    unfolded,
)

# The number of a tap in its window, in row-major order.
TAP: DType = np.dtype(np.int32)


class Pooling(Sliding):
    """Each position of the leading axes is pooled alone."""

    @property
    def taps(self) -> int:
        return math.prod(lengths_of(self.slides, "taps"))

    def infer(self, x: ArrayType, *others: ArrayType) -> Sequence[ArrayType]:
        lead = x.shape[: -len(self.slides)]
        return [x.with_shape((*lead, *lengths_of(self.slides, self.sides[-1])))]

    def arithmetic(self, x: ArrayType, *others: ArrayType) -> int:
        # NumPy's strided passes are as slow as a product with many times the terms.
        return 16 * self.taps * min(x.size, self.infer(x)[0].size)

    def factors(self, *types: ArrayType) -> Factors:
        axes = range(types[0].ndim)
        return Factors([axes] * len(types), [axes], shifted=frozenset(axes[-len(self.slides) :]))

    def by_tap(self, x: NDArray, fill: object = 0) -> NDArray:
        """`(..., *image)` to `(taps, ..., *windows)`."""
        windows, lead = unfolded(x, self.slides, fill), x.ndim - len(self.slides)
        shape = (*x.shape[:lead], self.taps, *lengths_of(self.slides, "windows"))
        return np.moveaxis(windows.reshape(shape), lead, 0)

    @classmethod
    def _samples(cls, rng: np.random.Generator, side: Side) -> Iterator[Example]:
        for slides in example_slides():
            op, x = cls(slides), sample(rng, 2, 3, *lengths_of(slides, side))
            taps = rng.integers(op.taps, size=(2, 3, *lengths_of(slides, "windows")), dtype=TAP)
            yield op, [x, taps][: len(op.sides) - 1]


@dataclass(frozen=True)
class MaxPool(Pooling):
    """An image to each window's largest element, or NaN if it has one."""

    sides = ("image", "windows")

    def evaluate(self, x: NDArray) -> Sequence[NDArray]:
        return [self.by_tap(x, identity("maximum", x.dtype)).max(0)]

    def jvp(self, operands: Values, results: Values, tangents: Tangents) -> Tangents:
        (tangent,) = tangents
        return [tangent and ReadTaps(self.slides)(tangent, LargestTap(self.slides)(*operands))]

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        return cls._samples(rng, "image")


@dataclass(frozen=True)
class LargestTap(Pooling):
    """An image to each window's first tap inside it that holds the largest element, or NaN."""

    sides = ("image", "windows")

    def infer(self, x: ArrayType, *others: ArrayType) -> Sequence[ArrayType]:
        return [ArrayType(super().infer(x)[0].shape, TAP)]

    def evaluate(self, x: NDArray) -> Sequence[NDArray]:
        values = self.by_tap(x, identity("maximum", x.dtype))
        inside = self.by_tap(np.broadcast_to(True, x.shape), False)
        hits = ((values == values.max(0)) | (values != values)) & inside
        return [np.where(hits.any(0), hits.argmax(0), self.taps).astype(TAP)]

    def differentiable(self, count: int) -> Sequence[int]:
        return ()

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        for op, (x,) in cls._samples(rng, "image"):
            yield op, [np.where(x < 0.5, -np.inf, x.round()).astype(np.float32)]


@dataclass(frozen=True)
class ReadTaps(Pooling, LinearInFirst):
    """`(image, taps)` to the element under each window's tap."""

    sides = ("image", "windows", "windows")

    def evaluate(self, x: NDArray, taps: NDArray) -> Sequence[NDArray]:
        picked = np.take_along_axis(self.by_tap(x), np.minimum(taps, self.taps - 1)[None], 0)[0]
        return [np.where(taps < self.taps, picked, 0)]

    def transpose(self, cotangent: Value, operands: Values, position: int) -> Value:
        return AddToTaps(self.slides)(cotangent, operands[1])

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        return cls._samples(rng, "image")


@dataclass(frozen=True)
class AddToTaps(Pooling, LinearInFirst):
    """`(values, taps)` to an image of zeros, with each window's value added under its tap."""

    sides = ("windows", "windows", "image")

    def evaluate(self, y: NDArray, taps: NDArray) -> Sequence[NDArray]:
        count = len(self.slides)
        numbers = np.arange(self.taps).reshape(*lengths_of(self.slides, "taps"), *[1] * count)
        spread = (..., *[None] * count, *[slice(None)] * count)
        return [folded(np.where(taps[spread] == numbers, y[spread], 0), self.slides)]

    def transpose(self, cotangent: Value, operands: Values, position: int) -> Value:
        return ReadTaps(self.slides)(cotangent, operands[1])

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        return cls._samples(rng, "windows")
