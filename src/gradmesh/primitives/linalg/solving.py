"""Solving batches of linear systems."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
lazy from scipy.linalg import get_lapack_funcs

from gradmesh.ir import (
    BOOL,
    ArrayType,
    Batched,
    Example,
    Factors,
    Lane,
    NDArray,
    Tangents,
    Value,
    Values,
    bind,
    is_eager,
)
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.movement import move_axis, reshape
from gradmesh.primitives.base import sample
from gradmesh.primitives.linalg.library import Fallible, Library, positive_sample
from gradmesh.primitives.linalg.matrix import Matrix
from gradmesh.primitives.long_sums import doubled

# Up to this many unknowns and right-hand sides, factorising again costs less than storing factors.
MOST_REFACTORED = 8
PIVOT = np.dtype(np.int32)


def solve(a: Value, b: Value, gives_nan: bool = False) -> Value:
    """In a program the factors are a value of their own, for derivatives and loops to reuse."""
    if is_eager() or max(b.shape[-2:]) <= MOST_REFACTORED or not b.type.size:
        return Solve(gives_nan=gives_nan)(a, b)
    return FactoredSolve(gives_nan=gives_nan)(a, b, *bind(Lu(gives_nan), a))


def as_columns(b: Value, count: int) -> Value:
    """Move the first `count` axes of right-hand sides in among their columns."""
    lanes = math.prod(b.shape[:count])
    moved = move_axis(reshape(b, (lanes, *b.shape[count:])), 0, b.ndim - count - 1)
    return reshape(moved, (*b.shape[count:-1], lanes * b.shape[-1]))


def from_columns(x: Value, shape: tuple[int, ...], count: int) -> Value:
    """The inverse of `as_columns`, for an operand of this shape."""
    parted = reshape(x, (*x.shape[:-1], math.prod(shape[:count]), shape[-1]))
    return reshape(move_axis(parted, parted.ndim - 2, 0), (*shape[:-2], x.shape[-2], shape[-1]))


class _System(Fallible):
    """`(a, b, ...)` to the `x` that some matrix made from `a` maps to `b`."""

    def matrix(self, a: Matrix) -> Matrix:
        """The tangent of that matrix, given the tangent of `a`."""
        return a

    def infer(self, a: ArrayType, b: ArrayType, *others: ArrayType) -> Sequence[ArrayType]:
        return [b]

    def differentiable(self, count: int) -> Sequence[int]:
        return (0, 1)

    def jvp(self, operands: Values, results: Values, tangents: Tangents) -> Tangents:
        da, db = tangents[:2]
        if da:
            moved = (self.matrix(Matrix(da)) @ Matrix(results[0])).value
            db = scalar.subtract(db, moved) if db else scalar.negative(moved)
        return [db and self(operands[0], db, *operands[2:])]

    def vmap(self, size: int, a: Lane, b: Lane, *others: Lane) -> Batched:
        if any(x.batched for x in (a, *others)):
            return None
        x = self._for_columns(a.value, as_columns(b.value, 1), *(x.value for x in others))
        return [from_columns(x, b.value.shape, 1)]

    def _for_columns(self, *operands: Value) -> Value:
        return self(*operands)


class _Substitution(_System):
    """One that has no factorising to do, so that devices can each take some of the columns."""

    def factors(self, *types: ArrayType) -> Factors:
        a, b, *others = super().factors(*types).operands
        columns = [*b[:-1], len(b)]
        return Factors([a, columns, *others], [columns])


@dataclass(frozen=True)
class Solve(_System):
    """`(a, b)` to the `x` with `a @ x == b`."""

    def compute(self, a: NDArray, b: NDArray) -> Sequence[NDArray]:
        return [np.linalg.solve(a, b)]

    def transpose(self, cotangent: Value, operands: Values, position: int) -> Value:
        return self(Matrix(operands[0]).T.value, cotangent)

    def _for_columns(self, *operands: Value) -> Value:
        return solve(operands[0], operands[1], self.gives_nan)

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls(), [positive_sample(rng, 5) + sample(rng, 4, 4), sample(rng, 5, 4, 2)]


@dataclass(frozen=True)
class Lu(Library):
    """What `FactoredSolve` needs: LAPACK's factors transposed, its pivots, and whether the matrix
    may be singular, or with `exactly`, is so. The factors are in double precision, as NumPy's."""

    exactly: bool = False
    hoists = True

    def infer(self, a: ArrayType) -> Sequence[ArrayType]:
        batch = a.shape[:-2]
        return [
            ArrayType(a.shape, doubled(a.dtype)),
            ArrayType(a.shape[:-1], PIVOT),
            ArrayType(batch, BOOL),
        ]

    def evaluate(self, a: NDArray) -> Sequence[NDArray]:
        results = [np.empty(x.shape, x.dtype) for x in self.infer(ArrayType(a.shape, a.dtype))]
        factors, pivots, singular = results
        getrf = get_lapack_funcs("getrf", dtype=factors.dtype)
        for index in np.ndindex(a.shape[:-2]):
            both, rows, info = getrf(a[index])
            factors[index], pivots[index], singular[index] = both.T, rows + 1, info != 0
        return results

    def differentiable(self, count: int) -> Sequence[int]:
        return ()

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls(), [sample(rng, 5, 9, 9)]


@dataclass(frozen=True)
class FactoredSolve(_Substitution):
    """`(a, b, *Lu(a))` to the solution for `a`, or for its transpose."""

    transposed: bool = False

    def matrix(self, a: Matrix) -> Matrix:
        return a.T if self.transposed else a

    def compute(self, a: NDArray, b: NDArray, *factors: NDArray) -> Sequence[NDArray]:
        return [np.linalg.solve(a.mT if self.transposed else a, b)]

    def transpose(self, cotangent: Value, operands: Values, position: int) -> Value:
        return replace(self, transposed=not self.transposed)(operands[0], cotangent, *operands[2:])


@dataclass(frozen=True)
class TriangularSolve(_Substitution):
    """`(a, b)` to the solution for one triangle of `a`, with ones on a `unit` diagonal."""

    lower: bool
    unit: bool = False

    def matrix(self, a: Matrix) -> Matrix:
        return a.below(1 - self.unit) if self.lower else a.T.below(1 - self.unit).T

    def compute(self, a: NDArray, b: NDArray) -> Sequence[NDArray]:
        if not self.unit and not a.diagonal(0, -2, -1).all():
            raise np.linalg.LinAlgError("Singular matrix")
        x, order = b.astype(doubled(b.dtype)), a.shape[-1]
        if math.prod(a.shape[:-2]) > order or not x.size:
            # Python's loop is shorter over the rows than over the batch.
            for k in range(order) if self.lower else reversed(range(order)):
                done = slice(k) if self.lower else slice(k + 1, None)
                x[..., k, :] -= np.einsum("...i,...ij->...j", a[..., k, done], x[..., done, :])
                x[..., k, :] /= 1 if self.unit else a[..., k, k, None]
        else:
            trtrs = get_lapack_funcs("trtrs", dtype=x.dtype)
            for index in np.ndindex(a.shape[:-2]):
                # LAPACK reads the transpose of a row-major matrix without a copy.
                x[index] = trtrs(a[index].T, x[index], not self.lower, 1, self.unit)[0]
        return [x.astype(b.dtype, copy=False)]

    def transpose(self, cotangent: Value, operands: Values, position: int) -> Value:
        return replace(self, lower=not self.lower)(Matrix(operands[0]).T.value, cotangent)

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls(lower=True), [positive_sample(rng, 5), sample(rng, 5, 4, 2)]
        yield cls(lower=False, unit=True), [sample(rng, 6, 6), sample(rng, 6, 19)]
