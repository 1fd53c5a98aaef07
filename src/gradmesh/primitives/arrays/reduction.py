"""Reductions over axes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradmesh.ir import ArrayType, DType, NDArray, Shape, Value, Values
from gradmesh.ir.primitive import Example, Factors, Primitive, Tangents
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.movement import broadcast_labels, broadcast_to, reshape
from gradmesh.primitives.base import sample
from gradmesh.primitives.long_sums import is_long, shortened
from gradmesh.primitives.precision import working


def identity(op: str, dtype: DType) -> Any:
    """The value that `op` ignores, which is the result of reducing nothing."""
    if op in ("add", "multiply"):
        return int(op == "multiply")
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if op == "maximum" else np.iinfo(dtype).max
    if dtype.kind == "b":
        return op == "minimum"
    return -np.inf if op == "maximum" else np.inf


def reduce(op: str, x: Value, axes: Sequence[int]) -> Value:
    return Reduce(op, tuple(sorted(axes)))(x) if axes else x


def sum_to(x: Value, shape: Shape) -> Value:
    """Undo broadcasting from `shape` by summing."""
    kept = broadcast_labels(shape, x.shape)
    return reshape(reduce("add", x, [axis for axis in range(x.ndim) if axis not in kept]), shape)


def kept_shape(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else length for axis, length in enumerate(shape))


@dataclass(frozen=True)
class Reduce(Primitive):
    """Combine along `axes` with `add`, `multiply`, `maximum` or `minimum`, keeping the dtype.

    With `replicated`, the order of summation may depend on the shape alone.
    """

    op: str
    axes: tuple[int, ...]
    replicated: bool = False
    eager_work, hoists = 1, True

    def _kept(self, ndim: int) -> list[int]:
        return [axis for axis in range(ndim) if axis not in self.axes]

    def infer(self, x: ArrayType) -> Sequence[ArrayType]:
        return [x.with_shape(tuple(x.shape[axis] for axis in self._kept(x.ndim)))]

    def evaluate(self, x: NDArray) -> Sequence[NDArray]:
        ufunc = getattr(np, self.op)
        dtype = working(x.dtype)
        if self.op == "add" and is_long(x.size, x.dtype):
            x = shortened(x, self.axes)
        result = ufunc.reduce(x, self.axes, dtype, initial=identity(self.op, dtype))
        return [result if dtype is x.dtype else result.astype(x.dtype)]

    def factors(self, x: ArrayType) -> Factors:
        return Factors([range(x.ndim)], [self._kept(x.ndim)], self.op)

    def additive(self, x: ArrayType) -> Sequence[int]:
        return (0,) if self.op == "add" else ()

    def for_replicas(self) -> Primitive:
        return replace(self, replicated=True)

    def jvp(self, operands: Values, results: Values, tangents: Tangents) -> Tangents:
        (x,), (tangent,) = operands, tangents
        assert tangent is not None
        if self.op == "add":
            return [self(tangent)]
        total = Reduce("add", self.axes)
        if self.op == "multiply":
            return [total(scalar.multiply(tangent, self._product_of_others(x)))]
        # Ties share the derivative.
        chosen = scalar.equal(x, reshape(results[0], kept_shape(x.shape, self.axes)))
        count = total(scalar.indicator(chosen, x))
        return [scalar.divide(total(scalar.where(chosen, tangent, 0)), count)]

    def _product_of_others(self, x: Value) -> Value:
        """Each element's cofactor. Zeros are set aside, so that nothing is divided by them."""

        def spread(op: str, values: Value) -> Value:
            return reshape(reduce(op, values, self.axes), kept_shape(x.shape, self.axes))

        is_zero = scalar.equal(x, 0)
        nonzero, zeros = scalar.where(is_zero, 1, x), scalar.where(is_zero, x, 0)
        count = scalar.indicator(is_zero, x)
        other_count = scalar.subtract(spread("add", count), count)
        # One other zero stays a variable, which keeps the second derivative right.
        other_zero = scalar.subtract(spread("add", zeros), zeros)
        factor = scalar.where(scalar.equal(other_count, 1), other_zero, 0)
        factor = scalar.where(scalar.equal(other_count, 0), 1, factor)
        return scalar.multiply(scalar.divide(spread("multiply", nonzero), nonzero), factor)

    def transpose(self, cotangent: Value, operands: Values, position: int) -> Value:
        shape = operands[0].shape
        return broadcast_to(reshape(cotangent, kept_shape(shape, self.axes)), shape)

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        for op in ("add", "multiply", "maximum", "minimum"):
            yield cls(op, (0,)), [sample(rng, 5, 37)]
            yield cls(op, (1,)), [sample(rng, 5, 37, dtype=np.float32)]
            yield cls(op, (0, 2)), [sample(rng, 2, 3, 7)]
            yield cls(op, (1,)), [sample(rng, 21, 3, dtype=np.int32)]
            yield cls(op, (0, 1)), [sample(rng, 2, 19) > 1]
        yield cls("add", (0,)), [sample(rng, 0, 4)]
        yield cls("add", (0, 1)), [np.abs(sample(rng, 301, 150, dtype=np.float32))]
