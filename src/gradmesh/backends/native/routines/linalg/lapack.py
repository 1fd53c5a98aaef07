"""The steps of the routines as calls to SciPy's LAPACK, on one matrix at a time."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
lazy from scipy.linalg import get_lapack_funcs

from gradmesh.backends.native.llvm import libraries
from gradmesh.backends.native.llvm.writer import INT32, Register
from gradmesh.backends.native.math.numbers import Number
from gradmesh.backends.native.routines.linalg.workspace import Stored, Workspace
from gradmesh.ir import FLOAT64

# The widest panel of LAPACK's blocked algorithms, for which they want work space.
_PANEL = 64
# In these routines' names, complex numbers have letters of their own.
_COMPLEX_NAMES = {"orgqr": "ungqr", "syevd": "heevd"}


class Lapack(Workspace):
    library: ClassVar[libraries.Library] = "lapack"

    def _name(self, routine: str) -> str:
        return _COMPLEX_NAMES.get(routine, routine) if self.dtype.kind == "c" else routine

    def _passed(self, argument: Any) -> list[Register]:
        """Fortran takes each argument by its address. A list is a matrix and its stride."""
        if isinstance(argument, list):
            (matrix,) = argument
            return [matrix.pointer, *self._passed(max(matrix.strides[1], matrix.shape[0]))]
        if isinstance(argument, Stored):
            return [argument.pointer]
        dtype: Any = {str: "S1", int: INT32}.get(type(argument), self.dtype)
        return [self.code.table(np.array(argument, dtype))]

    def _run(self, library: libraries.Library, routine: str, *arguments: Any) -> None:
        name = ("z" if self.dtype.kind == "c" else "d") + self._name(routine)
        pointers = [pointer for argument in arguments for pointer in self._passed(argument)]
        self.code.run(libraries.symbol(library, name), *pointers)

    def call(self, routine: str, *arguments: Any) -> Register:
        """Returns whether the routine reported a failure."""
        status = self.reserve(1, 1, INT32)
        self._run(self.library, routine, *arguments, status)
        return status.pointer.load(INT32).differs(0)

    def _iterate(self, routine: str, *arguments: Any) -> None:
        with self.code.when(~self.failed):
            self.fail_if(self.call(routine, *arguments))

    def _work(self, length: int, dtype: Any = None) -> tuple[Stored, int]:
        return self.reserve(length, 1, dtype), length

    def _lengths(self, routine: str, *arguments: Any, **options: Any) -> list[int]:
        """The work space that a routine asks for."""
        query = get_lapack_funcs(f"{self._name(routine)}_lwork", dtype=self.dtype)
        return [max(1, int(length.real)) for length in query(*arguments, **options)[:-1]]

    def _real_work(self, length: int) -> Sequence[Stored]:
        return [self.reserve(length, 1, FLOAT64)] if self.dtype.kind == "c" else []

    def _readable(self, a: Stored, dtype: Any = None) -> Stored:
        """The matrix as LAPACK takes it, copied only if it must be."""
        rows, columns = a.shape
        fits = a.strides[0] == 1 and (columns == 1 or rows <= a.strides[1] < 2**31)
        return a if fits and a.dtype == (dtype or self.dtype) else self.copy(a, None, dtype)

    def finite_copy(self, a: Stored) -> Stored:
        """The iterations might never end on other numbers, so such a matrix fails at once."""
        copy = self.reserve(a.shape[0], a.shape[1])
        for index in self.each(a.shape, a, copy):
            copy[index] = element = a[index]
            for part in element.parts:
                self.fail_if(~(abs(part) < math.inf))
        return copy

    def cholesky(self, given: Stored) -> Stored:
        # The upper factor of the transpose spares row-major matrices two transposing copies.
        a: Stored = self.copy(given.T)
        self.fail_if(self.call("potrf", "U", a.shape[0], [a]))
        for k in self.span(0, a.shape[0]):
            self.fail_if(~(a[k, k].real > 0))
        return a.T

    def lu(self, a: Stored) -> Stored:
        pivots = self.reserve(a.shape[0], 1, INT32)
        self.call("getrf", *a.shape, [a], pivots)
        return pivots

    def is_singular(self, factors: Stored, exactly: bool) -> Register:
        return self.has_zero_diagonal(factors)

    def substitute(
        self, factors: Stored, pivots: Stored, b: Stored, transposed: bool = False
    ) -> None:
        factors, pivots = self._readable(factors), self._readable(pivots, INT32)
        self.call("getrs", "NT"[transposed], *b.shape, [factors], pivots, [b])

    def triangular(
        self, a: Stored, b: Stored, lower: bool, unit: bool, transposed: bool = False
    ) -> None:
        if a.strides[1] == 1:
            a, lower, transposed = a.T, not lower, not transposed
        options = "UL"[lower], "NT"[transposed], "NU"[unit]
        self.call("trtrs", *options, *b.shape, [self._readable(a)], [b])

    def qr(self, a: Stored, q: Stored, r: Stored) -> None:
        (rows, columns), count = a.shape, min(a.shape)
        both, weights = self.copy(a, (rows, max(columns, q.shape[1]))), self.reserve(count)
        work = self._work(_PANEL * both.shape[1])
        self.call("geqrf", rows, columns, [both], weights, *work)
        self.give_triangle(r, both, lower=False)
        self.call("orgqr", *q.shape, count, [both], weights, *work)
        self.give(q, both)

    def eigh(self, a: Stored, with_vectors: bool, triangle: str) -> tuple[Stored, Stored]:
        order = a.shape[0]
        vectors, values = self.reserve(order, order), self.reserve(order, 1, FLOAT64)
        for i, j in self.each(a.shape, a, vectors):
            vectors[i, j] = element = a[i, j]
            self.fail_if(~(element.size() < math.inf) & (i >= j if triangle == "L" else i <= j))
        length, integers, *reals = self._lengths("syevd", order, compute_v=with_vectors, lower=1)
        real_work = [x for n in reals for x in self._work(n, FLOAT64)]
        work = *self._work(length + _PANEL * order), *real_work, *self._work(integers, INT32)
        self._iterate("syevd", "NV"[with_vectors], triangle, order, [vectors], values, *work)
        return values, vectors

    def eig(self, a: Stored, with_vectors: bool) -> tuple[Any, Any]:
        order, copy = a.shape[0], self.finite_copy(a)
        parts = [self.reserve(order) for _ in range(1 if self.dtype.kind == "c" else 2)]
        vectors = self.reserve(order, order if with_vectors else 1)
        (length,) = self._lengths("geev", order, compute_vl=0, compute_vr=with_vectors)
        work = *self._work(length), *self._real_work(2 * order)
        self._iterate(
            "geev", "N", "NV"[with_vectors], order, [copy], *parts, [vectors], [vectors], *work
        )
        if self.dtype.kind == "c":
            return parts[0], vectors

        def vector(i: Register, j: Register) -> Number:
            # A conjugate pair shares two columns, for its real and its imaginary part.
            turn = parts[1][j, 0].real
            first = ((turn < 0) & (j > 0)).select(j - 1, j)
            other = vectors[i, (first + 1).intrinsic("smin", order - 1)].real
            imaginary = (turn > 0).select(other, (turn < 0).select(-other, 0))
            return Number(vectors[i, first].real, imaginary)

        return (lambda i, j: Number(*(part[i, 0].real for part in parts))), vector

    def svd(self, a: Stored, mode: str) -> tuple[Stored, Stored, Stored]:
        (rows, columns), count, copy = a.shape, min(a.shape), self.finite_copy(a)
        shapes = {
            "values": [(1, 1), (1, 1)],
            "reduced": [(rows, count), (count, columns)],
            "complete": [(rows, rows), (columns, columns)],
        }[mode]
        left, right = (self.reserve(*shape) for shape in shapes)
        values = self.reserve(count, 1, FLOAT64)
        options = {"compute_uv": mode != "values", "full_matrices": mode == "complete"}
        (length,) = self._lengths("gesdd", rows, columns, **options)
        reals = count * (7 if mode == "values" else max(5 * count + 7, 2 * (rows + columns) + 1))
        work = *self._work(length), *self._real_work(reals), self.reserve(8 * count, 1, INT32)
        job = {"values": "N", "reduced": "S", "complete": "A"}[mode]
        self._iterate("gesdd", job, rows, columns, [copy], values, [left], [right], *work)
        return left, values, right

    def adjoint_product(self, x: Stored, y: Stored) -> Stored:
        """`x.H @ y.H`."""
        product = self.reserve(x.shape[1], y.shape[0])
        arguments = *product.shape, x.shape[0], 1.0, [x], [y], 0.0, [product]
        self._run("blas", "gemm", "C", "C", *arguments)
        return product

    def least_squares(self, a: Stored, b: Stored, tolerance: Stored) -> tuple[Stored, Stored]:
        (rows, columns), width, copy = a.shape, b.shape[1], self.finite_copy(a)
        x = self.copy(b, (max(rows, columns), max(1, width)))
        values, rank = self.reserve(min(a.shape), 1, FLOAT64), self.reserve(1, 1, INT32)
        length, *reals, integers = self._lengths("gelsd", rows, columns, width)
        work = *self._work(length), *self._real_work(sum(reals)), self.reserve(integers, 1, INT32)
        limit = self.copy(tolerance, None, FLOAT64)
        self._iterate("gelsd", rows, columns, width, [copy], [x], values, limit, rank, *work)
        return x, values


class BatchedLapack(Lapack):
    library = "batched"
