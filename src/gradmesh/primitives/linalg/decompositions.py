"""Solving and decomposing batches of matrices, by LAPACK.

The derivatives follow Giles, "Collected matrix derivative results for forward and reverse mode
algorithmic differentiation" (2008), and for the pseudo-inverse Golub and Pereyra (1973).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gradmesh.ir import ArrayType, Example, NDArray, Tangents, Value, Values, bind
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.movement import filled
from gradmesh.primitives.arrays.reduction import reduce
from gradmesh.primitives.arrays.window import pad
from gradmesh.primitives.base import sample
from gradmesh.primitives.linalg.library import Library
from gradmesh.primitives.linalg.matrix import Matrix
from gradmesh.primitives.precision import complex_dtype, real_dtype


def _sized(x: ArrayType, *lengths: int, real: bool = False) -> ArrayType:
    return ArrayType((*x.shape[:-2], *lengths), real_dtype(x.dtype) if real else x.dtype)


def solve(a: Matrix, b: Matrix) -> Matrix:
    return Matrix(Solve()(a.value, b.value))


def _positive(rng: np.random.Generator, *batch: int) -> NDArray:
    root = sample(rng, *batch, 4, 4)
    return np.asarray(root @ root.mT + 3 * np.eye(4))


@dataclass(frozen=True)
class Solve(Library):
    """`(a, b)` to the `x` with `a @ x == b`."""

    def infer(self, a: ArrayType, b: ArrayType) -> Sequence[ArrayType]:
        return [b]

    def evaluate(self, a: NDArray, b: NDArray) -> Sequence[NDArray]:
        return [np.linalg.solve(a, b)]

    def jvp(self, operands: Values, results: Values, tangents: Tangents) -> Tangents:
        da, db = tangents
        if da:
            moved = (Matrix(da) @ Matrix(results[0])).value
            db = scalar.subtract(db, moved) if db else scalar.negative(moved)
        return [db and self(operands[0], db)]

    def transpose(self, cotangent: Value, operands: Values, position: int) -> Value:
        return solve(Matrix(operands[0]).T, Matrix(cotangent)).value

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls(), [_positive(rng, 5) + sample(rng, 4, 4), sample(rng, 5, 4, 2)]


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
class Cholesky(_OfMatrix):
    """The lower factor. It reads only the lower triangle."""

    def infer(self, a: ArrayType) -> Sequence[ArrayType]:
        return [a]

    def evaluate(self, a: NDArray) -> Sequence[NDArray]:
        return [np.linalg.cholesky(a)]

    def derivative(self, a: Matrix, da: Matrix, *results: Value) -> Sequence[Matrix]:
        factor = Matrix(results[0])
        inner = solve(factor, solve(factor, da.hermitian()).H)
        return [factor @ (inner.below(0) + inner.on_diagonal() * 0.5)]

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls(), [_positive(rng, 2, 3)]


@dataclass(frozen=True)
class Determinant(_OfMatrix):
    """The determinant; or with `logarithm`, its sign and the logarithm of its size."""

    logarithm: bool = False

    def infer(self, a: ArrayType) -> Sequence[ArrayType]:
        return [_sized(a), *[_sized(a, real=True)] * self.logarithm]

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
class Eigen(_OfMatrix):
    """The eigenvalues and maybe `vectors`. Of a `hermitian` matrix it reads the lower triangle."""

    hermitian: bool
    vectors: bool

    def infer(self, a: ArrayType) -> Sequence[ArrayType]:
        a = a if self.hermitian else ArrayType(a.shape, complex_dtype(a.dtype))
        return [_sized(a, a.shape[-1], real=self.hermitian), *[a] * self.vectors]

    def evaluate(self, a: NDArray) -> Sequence[NDArray]:
        if self.hermitian:
            return np.linalg.eigh(a) if self.vectors else [np.linalg.eigvalsh(a)]
        found = np.linalg.eig(a) if self.vectors else [np.linalg.eigvals(a)]
        return [x.astype(complex_dtype(a.dtype)) for x in found]

    def derivative(self, a: Matrix, da: Matrix, *results: Value) -> Sequence[Value | Matrix]:
        values, vectors = results if self.vectors else bind(Eigen(self.hermitian, True), a.value)
        v, da = Matrix(vectors), Matrix(convert(da.value, vectors.dtype))
        inner = v.H @ da.hermitian() @ v if self.hermitian else solve(v, da @ v)
        change = convert(inner.diagonal(), values.dtype)
        if not self.vectors:
            return [change]
        dv = v @ (Matrix.row(values, v).inverse_gaps() * inner)
        return [change, dv if self.hermitian else _normalized(v, dv)]

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls(hermitian=True, vectors=True), [_positive(rng, 5)]
        yield cls(hermitian=True, vectors=False), [sample(rng, 2, 3, 3)]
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
class Svd(_OfMatrix):
    """`(u, s, vh)` in the `mode` "reduced" or "complete", or only the "values" `s`."""

    mode: str

    def infer(self, a: ArrayType) -> Sequence[ArrayType]:
        m, n = a.shape[-2:]
        values = _sized(a, min(m, n), real=True)
        left, right = (m, n) if self.mode == "complete" else (min(m, n),) * 2
        return (
            [values] if self.mode == "values" else [_sized(a, m, left), values, _sized(a, right, n)]
        )

    def evaluate(self, a: NDArray) -> Sequence[NDArray]:
        if self.mode == "values":
            return [np.linalg.svdvals(a)]
        return np.linalg.svd(a, full_matrices=self.mode == "complete")

    def derivative(self, a: Matrix, da: Matrix, *results: Value) -> Sequence[Value | Matrix]:
        left, values, right = bind(Svd("reduced"), a.value) if self.mode == "values" else results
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
        return [_sized(a, m, count), _sized(a, count, n)]

    def evaluate(self, a: NDArray) -> Sequence[NDArray]:
        return np.linalg.qr(a, "complete" if self.complete else "reduced")

    def derivative(self, a: Matrix, da: Matrix, *results: Value) -> Sequence[Value | Matrix]:
        count = min(a.value.shape[-2:])
        q, r = Matrix(results[0]).columns(0, count), Matrix(results[1]).T.columns(0, count).T
        scaled = solve(r.columns(0, count).T, da.columns(0, count).T).T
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
class PseudoInverse(_OfMatrix):
    """`(a, relative tolerance of each matrix)` to the Moore-Penrose inverse."""

    def infer(self, a: ArrayType, tolerance: ArrayType) -> Sequence[ArrayType]:
        return [_sized(a, a.shape[-1], a.shape[-2])]

    def evaluate(self, a: NDArray, tolerance: NDArray) -> Sequence[NDArray]:
        return [np.linalg.pinv(a, tolerance)]

    def derivative(self, a: Matrix, da: Matrix, *results: Value) -> Sequence[Matrix]:
        p = Matrix(results[0])
        left, right = p @ p.H @ da.H, da.H @ (p.H @ p)
        return [left - left @ a @ p + right - p @ (a @ right) - p @ da @ p]

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls(), [sample(rng, 4, 5, 3), np.full(4, 1e-12)]
