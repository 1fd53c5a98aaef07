"""Primitives that work on each element alone, with NumPy's broadcasting."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradmesh.ir import BOOL, INDEX, ArrayType, DType, NDArray, Shape, Value, Values, bind, literal
from gradmesh.ir.primitive import Batched, Contribution, Example, Factors, Lane, Primitive, Tangents
from gradmesh.ir.types import BFLOAT16
from gradmesh.primitives.arrays.movement import (
    Broadcast,
    aligned_lane,
    broadcast_labels,
    broadcast_to,
)
from gradmesh.primitives.base import Linear, defined_by, is_literal, sample

# (tangent, result, *operands) -> that operand's term of the result's tangent.
Partial = Callable[..., Value]

OUT_OF_BOUNDS = "index {} is out of bounds for an axis of length {}"
SCALAR_OPS: dict[str, Elementwise] = {}
_EXAMPLE_DTYPES: dict[str, list[Any]] = {
    "b": [np.bool_],
    "i": [np.int32, np.uint8],
    "f": [np.float64, np.float32],
}


def common_shape(shapes: Sequence[Shape]) -> Shape:
    distinct = {shape for shape in shapes if shape}
    return np.broadcast_shapes(*distinct) if len(distinct) > 1 else next(iter(distinct), ())


class Pointwise(Primitive):
    """An operation whose result element depends on the matching operand elements alone."""

    cheap = is_elementwise = passes_masks = True

    def may_hoist(self, *types: ArrayType) -> bool:
        return common_shape([type.shape for type in types]) in [type.shape for type in types]

    def vmap(self, size: int, *operands: Lane) -> Batched:
        ndim = max(x.value.ndim - x.batched for x in operands)
        return [self(*(aligned_lane(x, ndim) for x in operands))]

    def factors(self, *types: ArrayType) -> Factors:
        shape = common_shape([type.shape for type in types])
        return Factors([broadcast_labels(t.shape, shape) for t in types], [range(len(shape))])

    def rewrite(self, *operands: Value) -> Value | None:
        """Broadcast after the operation rather than before it."""
        inner = [defined_by(operand, Broadcast) for operand in operands]
        if not any(inner):
            return None
        small = [found[1] if found else x for found, x in zip(inner, operands, strict=True)]
        return broadcast_to(self(*small), common_shape([operand.shape for operand in operands]))


@dataclass(frozen=True, eq=False)
class Elementwise(Pointwise):
    """One entry of the table of scalar operations. Operands share a dtype, bar a condition.

    Attributes:
        label: Its name, which is the array API's where that has one.
        function: Its meaning in NumPy.
        partials: The derivative for each operand, or None where it is zero.
        kinds: The dtype kinds that it takes: bool, integer, float, complex.
        result: The result's dtype given the last operand's, if they differ.
        sums: The operands through which pending sums pass.
        identity: The operand value that leaves the other operand unchanged.
        domain: An interval of valid inputs, for its examples.
        adjoint: The transpose of a linear operation that is not its own.
    """

    label: str = field(repr=False)
    function: Callable[..., Any] = field(repr=False)
    partials: Sequence[Partial | None] = field(repr=False)
    kinds: str = field(default="fc", repr=False)
    result: Callable[[DType], DType] | None = field(default=None, repr=False)
    sums: Sequence[int] = field(default=(), repr=False)
    identity: float | None = field(default=None, repr=False)
    domain: tuple[float, float] = field(default=(-3, 3), repr=False)
    adjoint: Callable[[Value], Value] | None = field(default=None, repr=False)

    eager_work = 1

    def __post_init__(self) -> None:
        SCALAR_OPS[self.label] = self

    @property
    def name(self) -> str:
        return self.label

    @property
    def ufunc(self) -> np.ufunc | None:
        return self.function if isinstance(self.function, np.ufunc) else None

    @property
    def selects(self) -> bool:
        return self.label == "where"

    @property
    def keeps_zeros(self) -> bool:
        return self.label == "negative"

    def is_view(self, *types: ArrayType) -> bool:
        return self.label == "imag"

    def may_hoist(self, *types: ArrayType) -> bool:
        can_fail = self.label == "pow" and types[0].dtype.kind == "i"
        return not can_fail and super().may_hoist(*types)

    def __call__(self, *operands: Value | complex) -> Value:
        """Apply the operation. Python numbers take the dtype of the last array operand."""
        dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Value))
        return bind(self, *(x if isinstance(x, Value) else literal(x, dtype) for x in operands))[0]

    def infer(self, *types: ArrayType) -> Sequence[ArrayType]:
        dtype = types[-1].dtype
        shape = common_shape([type.shape for type in types])
        return [ArrayType(shape, self.result(dtype) if self.result else dtype)]

    def accepts(self, *types: ArrayType) -> bool:
        dtypes = {type.dtype for type in types[self.selects :]}
        return len(types) == len(self.partials) and len(dtypes) == 1

    def evaluate(self, *arrays: NDArray) -> Sequence[NDArray]:
        return [self.function(*arrays)]

    def rewrite(self, *operands: Value) -> Value | None:
        if self.identity is not None and operands[0].dtype.kind != "c":
            for kept, other in (operands, operands[::-1]):
                if is_literal(other, self.identity):
                    return kept
        return super().rewrite(*operands)

    def additive(self, *types: ArrayType) -> Sequence[int]:
        return self.sums

    def differentiable(self, count: int) -> Sequence[int]:
        return [position for position, partial in enumerate(self.partials) if partial]

    def jvp(self, operands: Values, results: Values, tangents: Tangents) -> Tangents:
        terms = [
            partial(tangent, results[0], *operands)
            for partial, tangent in zip(self.partials, tangents, strict=True)
            if partial and tangent
        ]
        return [broadcast_to(functools.reduce(SCALAR_OPS["add"], terms), results[0].shape)]

    def transpose(self, cotangent: Value, operands: Values, position: int) -> Contribution:
        if self.adjoint:
            return self.adjoint(cotangent)
        # A linear elementwise map is diagonal, and so is its own transpose.
        partial = self.partials[position]
        if partial is None:
            return super().transpose(cotangent, operands, position)
        return partial(cotangent, None, *operands)

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        for op in SCALAR_OPS.values():
            shapes = [(5, 19), (19,), (5, 1)][: len(op.partials)]
            for dtype in (d for kind in op.kinds for d in _EXAMPLE_DTYPES.get(kind, [])):
                arrays = [_draw(rng, op.domain, shape, dtype) for shape in shapes]
                if op.selects:
                    arrays[0] = _draw(rng, op.domain, shapes[0], np.bool_)
                yield op, arrays


def _draw(
    rng: np.random.Generator, domain: tuple[float, float], shape: Shape, dtype: Any
) -> NDArray:
    values = rng.uniform(*domain, shape)
    if dtype is np.bool_:
        return values > np.mean(domain)
    return values.astype(dtype if np.dtype(dtype).kind == "f" else INDEX).astype(dtype)


def convert(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else Convert(dtype)(x)


@dataclass(frozen=True)
class Convert(Pointwise, Linear):
    """NumPy's `astype`."""

    dtype: DType
    eager_work, keeps_zeros = 1, True

    def is_view(self, x: ArrayType) -> bool:
        return x.dtype.kind == "c" and self.dtype == np.finfo(x.dtype).dtype

    def infer(self, x: ArrayType) -> Sequence[ArrayType]:
        return [ArrayType(x.shape, self.dtype)]

    def evaluate(self, x: NDArray) -> Sequence[NDArray]:
        if x.dtype.kind == "c" and self.dtype.kind not in "cb":
            x = x.real
        return [x.astype(self.dtype, copy=False)]

    def adjoint(self, cotangent: Value, x: ArrayType) -> Value:
        return convert(cotangent, x.dtype)

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        dtypes = [BOOL, BFLOAT16, *map(np.dtype, ("i1", "u4", "i8", "f2", "f4", "f8"))]
        for source in dtypes:
            for target in dtypes:
                if source != target:
                    yield cls(target), [rng.uniform(0, 100, (3, 7)).astype(source)]


@dataclass(frozen=True)
class Bitcast(Pointwise):
    """The same bits, read as another integer or float dtype of the same size."""

    dtype: DType

    def infer(self, x: ArrayType) -> Sequence[ArrayType]:
        if x.dtype.itemsize != self.dtype.itemsize:
            raise TypeError(f"a bitcast needs dtypes of one size, got {x.dtype} and {self.dtype}")
        return [ArrayType(x.shape, self.dtype)]

    def evaluate(self, x: NDArray) -> Sequence[NDArray]:
        return [x.view(self.dtype)]

    def differentiable(self, count: int) -> Sequence[int]:
        return ()

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls(np.dtype(np.uint32)), [sample(rng, 5, 19, dtype=np.float32)]
        yield cls(np.dtype(np.float64)), [sample(rng, 37).view(np.uint64)]


def out_of_bounds(index: int, length: int) -> IndexError:
    return IndexError(OUT_OF_BOUNDS.format(index, length))


@dataclass(frozen=True)
class CheckIndex(Pointwise):
    """Count negative indices from the end, and raise unless `size` elements fit from there."""

    length: int
    size: int = 1
    checks_values = True

    def may_hoist(self, *types: ArrayType) -> bool:
        return self.size <= self.length

    def hoisted(self, starts: Value, *operands: Value) -> Values:
        return [self(SCALAR_OPS["where"](starts, operands[0], 0))]

    def infer(self, index: ArrayType) -> Sequence[ArrayType]:
        return [index]

    def evaluate(self, index: NDArray) -> Sequence[NDArray]:
        wrapped = np.where(index < 0, index + self.length, index)
        bad = (wrapped < 0) | (wrapped > self.length - self.size)
        if bad.any():
            raise out_of_bounds(int(index[bad].flat[0]), self.length)
        return [wrapped]

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls(500), [sample(rng, 5, 7, dtype=INDEX)]


@dataclass(frozen=True)
class StopGradient(Pointwise):
    """The identity, with a derivative of zero."""

    def infer(self, x: ArrayType) -> Sequence[ArrayType]:
        return [x]

    def evaluate(self, x: NDArray) -> Sequence[NDArray]:
        return [x]

    def additive(self, x: ArrayType) -> Sequence[int]:
        return (0,)

    def localize(self, site: object, *shards: Value) -> Values:
        return shards

    def differentiable(self, count: int) -> Sequence[int]:
        return ()
