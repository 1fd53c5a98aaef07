"""Decomposing batches of matrices.

The derivatives follow Giles, "Collected matrix derivative results for forward and reverse mode
algorithmic differentiation" (2008), and for the pseudo-inverse Golub and Pereyra (1973).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from gradmesh.ir import ArrayType, Example, NDArray, Tangents, Value, Values, bind
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.movement import filled
from gradmesh.primitives.arrays.reduction import reduce
from gradmesh.primitives.arrays.window import pad
from gradmesh.primitives.base import sample
from gradmesh.primitives.linalg import solving
from gradmesh.primitives.linalg.library import Fallible, Library, positive_sample, sized
from gradmesh.primitives.linalg.matrix import Matrix
from gradmesh.primitives.precision import complex_dtype


def solve(a: Matrix, b: Matrix, gives_nan: bool = False) -> Matrix:
    return Matrix(solving.solve(a.value, b.value, gives_nan))


def _substituted(lower: Matrix, b: Matrix) -> Matrix:
    return Matrix(solving.TriangularSolve(lower=True)(lower.value, b.value))


class _OfMatrix(Library):
    """A function of one matrix."""

    def derivative(self, a: Matrix, da: Matrix, *results: Value) -> Sequence[Value | Matrix | None]:
        raise TypeError(f"{self.name} has no derivative")

    def jvp(self, operands: Values, results: Values, tangents: Tangents) -> Tangents:
        (da,) = filled(tangents[:1], operands[:1])
        found = self.derivative(Matrix(operands[0]), Matrix(da), *results)
        return [x.value if isinstance(x, Matrix) else x for x in found]

    def differentiable(self, count: int) -> Sequence[int]:
        return (0,)


@dataclass(frozen=True)
class Cholesky(_OfMatrix, Fallible):
    """The lower factor. It reads only the lower triangle."""

    def infer(self, a: ArrayType) -> Sequence[ArrayType]:
        return [a]

    def compute(self, a: NDArray) -> Sequence[NDArray]:
        return [np.linalg.cholesky(a)]

    def derivative(self, a: Matrix, da: Matrix, *results: Value) -> Sequence[Matrix]:
        factor = Matrix(results[0])
        inner = _substituted(factor, _substituted(factor, da.hermitian()).H)
        return [factor @ (inner.below(0) + inner.on_diagonal() * 0.5)]

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls(), [positive_sample(rng, 2, 3)]


@dataclass(frozen=True)
class Determinant(_OfMatrix):
    """The determinant; or with `logarithm`, its sign and the logarithm of its size."""

    logarithm: bool = False

    def infer(self, a: ArrayType) -> Sequence[ArrayType]:
        return [sized(a), *[sized(a, real=True)] * self.logarithm]

    def evaluate(self, a: NDArray) -> Sequence[NDArray]:
        return np.linalg.slogdet(a) if self.logarithm else [np.linalg.det(a)]

    def derivative(self, a: Matrix, da: Matrix, *results: Value) -> Tangents:
        if not self.logarithm:
            return [(Matrix(Adjugate()(a.value)).T * da).total()]
        change = (solve(a, a.identity()).T * da).total()
        growth = scalar.real(change)
        if change.dtype.kind != "c":
            return [None, growth]
        return [
            scalar.multiply(results[0], scalar.subtract(change, convert(growth, change.dtype))),
            growth,
        ]

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls(), [sample(rng, 5, 3, 3)]
        yield cls(), [np.outer([1.0, 2], [3, 4])]
        yield cls(logarithm=True), [sample(rng, 4, 3, 3)]


@dataclass(frozen=True)
class Adjugate(_OfMatrix):
    """The determinant times the inverse, which exists for singular matrices too."""

    def infer(self, a: ArrayType) -> Sequence[ArrayType]:
        return [a]

    def evaluate(self, a: NDArray) -> Sequence[NDArray]:
        u, s, vh = np.linalg.svd(a)
        others = np.where(np.eye(s.shape[-1], dtype=bool), 1, s[..., None, :]).prod(axis=-1)
        weights = np.linalg.det(u @ vh)[..., None, None] * others[..., None, :]
        return [(vh.mT.conj() * weights) @ u.mT.conj()]

    def derivative(self, a: Matrix, da: Matrix, *results: Value) -> Sequence[Matrix]:
        adjugate, change = Matrix(results[0]), solve(a, da)
        return [adjugate * Matrix.number(change.on_diagonal().total()) - change @ adjugate]

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls(), [sample(rng, 4, 3, 3)]


@dataclass(frozen=True)
class Eigen(_OfMatrix, Fallible):
    """The eigenvalues and maybe `vectors`. Of a `hermitian` matrix it reads one `triangle`.

    With `any_signs`, the vectors need not have LAPACK's signs.
    """

    hermitian: bool
    vectors: bool
    triangle: Literal["L", "U"] = "L"
    any_signs: bool = False

    def infer(self, a: ArrayType) -> Sequence[ArrayType]:
        a = a if self.hermitian else ArrayType(a.shape, complex_dtype(a.dtype))
        return [sized(a, a.shape[-1], real=self.hermitian), *[a] * self.vectors]

    @property
    def is_generated(self) -> bool:
        return self.hermitian and (self.any_signs or not self.vectors)

    def compute(self, a: NDArray) -> Sequence[NDArray]:
        if self.hermitian:
            side = self.triangle
            return np.linalg.eigh(a, side) if self.vectors else [np.linalg.eigvalsh(a, side)]
        found = np.linalg.eig(a) if self.vectors else [np.linalg.eigvals(a)]
        return [x.astype(complex_dtype(a.dtype)) for x in found]

    def derivative(self, a: Matrix, da: Matrix, *results: Value) -> Sequence[Value | Matrix]:
        both = replace(self, vectors=True, any_signs=True)
        values, vectors = results if self.vectors else bind(both, a.value)
        v, da = Matrix(vectors), Matrix(convert(da.value, vectors.dtype))
        da = da.H if self.triangle == "U" else da
        inner = v.H @ da.hermitian() @ v if self.hermitian else solve(v, da @ v, self.gives_nan)
        change = convert(inner.diagonal(), values.dtype)
        if not self.vectors:
            return [change]
        dv = v @ (Matrix.row(values, v).inverse_gaps() * inner)
        return [change, dv if self.hermitian else _normalized(v, dv)]

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls(hermitian=True, vectors=True), [positive_sample(rng, 5)]
        yield cls(hermitian=True, vectors=False, triangle="U"), [sample(rng, 2, 3, 3)]
        yield cls(hermitian=False, vectors=True), [sample(rng, 4, 3, 3)]


def _normalized(v: Matrix, dv: Matrix) -> Matrix:
    """LAPACK gives each vector length 1, and makes its largest element real."""
    stretch = Matrix.row((v.H.T * dv).column_sums(), v).real
    size = scalar.absolute(v.value)
    largest = Matrix.row(reduce("maximum", size, [size.ndim - 2]), Matrix(size))
    is_largest = scalar.equal(size, largest.value)
    ratios = scalar.where(
        is_largest, scalar.divide(dv.value, scalar.where(is_largest, v.value, 1)), 0
    )
    turn = Matrix.row(Matrix(ratios).column_sums(), v)
    return dv - v * (stretch + turn - turn.real)


@dataclass(frozen=True)
class Svd(_OfMatrix, Fallible):
    """`(u, s, vh)` in the `mode` "reduced" or "complete", or only the "values" `s`."""

    mode: str

    def infer(self, a: ArrayType) -> Sequence[ArrayType]:
        m, n = a.shape[-2:]
        values = sized(a, min(m, n), real=True)
        left, right = (m, n) if self.mode == "complete" else (min(m, n),) * 2
        return (
            [values] if self.mode == "values" else [sized(a, m, left), values, sized(a, right, n)]
        )

    @property
    def is_generated(self) -> bool:
        return self.mode == "values"

    def compute(self, a: NDArray) -> Sequence[NDArray]:
        if self.mode == "values":
            return [np.linalg.svdvals(a)]
        return np.linalg.svd(a, full_matrices=self.mode == "complete")

    def derivative(self, a: Matrix, da: Matrix, *results: Value) -> Sequence[Value | Matrix]:
        reduced = replace(self, mode="reduced")
        left, values, right = bind(reduced, a.value) if self.mode == "values" else results
        (m, n), count = a.value.shape[-2:], values.shape[-1]
        u, v = Matrix(left).columns(0, count), Matrix(right).H.columns(0, count)
        inner, s = u.H @ da @ v, Matrix.row(values, a)
        change = scalar.real(inner.diagonal())
        if self.mode == "values":
            return [change]
        gaps, by_column, by_row = (s * s).inverse_gaps(), inner * s, inner * s.T
        turn = gaps * (by_column + by_column.H)
        if left.dtype.kind == "c":
            turn = turn + (inner - inner.real).on_diagonal() / s
        du, dv = u @ turn, v @ (gaps * (by_row + by_row.H))
        du = du + (da @ v - u @ inner) / s if m > n else du
        dv = dv + (da.H @ u - v @ inner.H) / s if n > m else dv
        return [du.completed(Matrix(left)), change, dv.completed(Matrix(right).H).H]

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls("reduced"), [sample(rng, 4, 5, 3)]
        yield cls("reduced"), [sample(rng, 2, 4)]
        yield cls("complete"), [sample(rng, 4, 3)]
        yield cls("values"), [sample(rng, 5, 3, 4)]


@dataclass(frozen=True)
class Qr(_OfMatrix):
    complete: bool = False

    def infer(self, a: ArrayType) -> Sequence[ArrayType]:
        m, n = a.shape[-2:]
        count = m if self.complete else min(m, n)
        return [sized(a, m, count), sized(a, count, n)]

    def evaluate(self, a: NDArray) -> Sequence[NDArray]:
        return np.linalg.qr(a, "complete" if self.complete else "reduced")

    def derivative(self, a: Matrix, da: Matrix, *results: Value) -> Sequence[Value | Matrix]:
        count = min(a.value.shape[-2:])
        q, r = Matrix(results[0]).columns(0, count), Matrix(results[1]).T.columns(0, count).T
        scaled = _substituted(r.columns(0, count).T, da.columns(0, count).T).T
        inner = q.H @ scaled
        turn = inner.below(0) - inner.below(0).H + (inner - inner.real).on_diagonal()
        dr = (q.H @ da - turn @ r).T.below(1).T.value
        widths = [(0, full - own) for full, own in zip(results[1].shape, dr.shape, strict=True)]
        return [(q @ (turn - inner) + scaled).completed(Matrix(results[0])), pad(dr, widths)]

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls(), [sample(rng, 4, 5, 3)]
        yield cls(), [sample(rng, 2, 4)]
        yield cls(complete=True), [sample(rng, 4, 3)]


@dataclass(frozen=True)
class PseudoInverse(_OfMatrix, Fallible):
    """`(a, relative tolerance of each matrix)` to the Moore-Penrose inverse."""

    def infer(self, a: ArrayType, tolerance: ArrayType) -> Sequence[ArrayType]:
        return [sized(a, a.shape[-1], a.shape[-2])]

    @property
    def is_generated(self) -> bool:
        return False

    def compute(self, a: NDArray, tolerance: NDArray) -> Sequence[NDArray]:
        return [np.linalg.pinv(a, tolerance)]

    def derivative(self, a: Matrix, da: Matrix, *results: Value) -> Sequence[Matrix]:
        p = Matrix(results[0])
        left, right = p @ p.H @ da.H, da.H @ (p.H @ p)
        return [left - left @ a @ p + right - p @ (a @ right) - p @ da @ p]

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls(), [sample(rng, 4, 5, 3), np.full(4, 1e-12)]


@dataclass(frozen=True)
class LeastSquares(Fallible):
    """`(a, b, relative tolerance)` to the shortest best solution, and `a`'s singular values."""

    def infer(self, a: ArrayType, b: ArrayType, tolerance: ArrayType) -> Sequence[ArrayType]:
        return [sized(a, a.shape[-1], b.shape[-1]), sized(a, min(a.shape[-2:]), real=True)]

    @property
    def is_generated(self) -> bool:
        return False

    def compute(self, a: NDArray, b: NDArray, tolerance: NDArray) -> Sequence[NDArray]:
        types = self.infer(*(ArrayType(x.shape, x.dtype) for x in (a, b, tolerance)))
        x, values = (np.empty(type.shape, type.dtype) for type in types)
        if not np.isfinite(a).all():
            # LAPACK would print a complaint, and for an infinity might never return.
            raise np.linalg.LinAlgError("SVD did not converge in Linear Least Squares")
        for at in np.ndindex(a.shape[:-2]):
            x[at], _, _, values[at] = np.linalg.lstsq(a[at], b[at], float(tolerance[at]))
        return [x, values]

    def differentiable(self, count: int) -> Sequence[int]:
        return (0, 1)

    def jvp(self, operands: Values, results: Values, tangents: Tangents) -> Tangents:
        a, b, x = map(Matrix, (*operands[:2], results[0]))
        p = Matrix(PseudoInverse(gives_nan=self.gives_nan)(a.value, operands[2]))
        if not tangents[0]:
            return [tangents[1] and (p @ Matrix(tangents[1])).value, None]
        da, db = map(Matrix, filled(tangents[:2], operands[:2]))
        free = da.H @ (p.H @ x)
        dx = p @ (db - da @ x + p.H @ (da.H @ (b - a @ x)) - a @ free) + free
        (change,) = Svd("values", gives_nan=self.gives_nan).jvp([a.value], [], [da.value])
        return [dx.value, change]

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls(), [sample(rng, 4, 5, 3), sample(rng, 4, 5, 2), np.full(4, 1e-12)]
        yield cls(), [sample(rng, 3, 6), sample(rng, 3, 1), np.array(1e-12)]
