"""LAPACK's unblocked algorithms as generated code, with a matrix in each lane of the vectors.

They choose the pivots and signs that LAPACK does; see Golub and Van Loan, "Matrix Computations".
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from gradmesh.backends.native.llvm.writer import Register
from gradmesh.backends.native.math.floats import copysign, sqrt
from gradmesh.backends.native.math.numbers import Number
from gradmesh.backends.native.routines.linalg.workspace import Grid, Held, Stored, Workspace
from gradmesh.ir import BOOL, FLOAT64, DType, Shape

# A pivot this much smaller than the rest of its column may be zero in another order of rounding.
_ROUNDING = 2.0**-51
# Squares between these keep all their digits.
_LEAST_SQUARE, _MOST_SQUARE = 2.0**-960, 2.0**1000


class Generated(Workspace):
    def where_any(self, condition: Register) -> AbstractContextManager[None]:
        """Around code that changes only the lanes in which a condition holds."""
        return self.code.when(condition.any())

    def cholesky(self, given: Stored) -> Any:
        a, order = self.copy(given), given.shape[0]
        for k in self.span(0, order):
            square = a[k, k].real
            self.fail_if(~(square > 0))
            a[k, k] = self.number(root := sqrt(square))
            scale = 1 / root
            for i in self.span(k + 1, order):
                a[i, k] = a[i, k] * scale
            for j in self.span(k + 1, order):
                factor = -a[j, k].conj()
                for i in self.span(j, order):
                    a[i, j] = a[i, j].plus_product(a[i, k], factor)
        return a

    def lu(self, a: Grid) -> Any:
        order = a.shape[0]
        pivots = self.matrix(order, 1, FLOAT64)
        for k in self.span(0, order):
            largest, row = self.variable(a[k, k].size()), self.variable(self.constant(k + 1))
            for i in self.span(k + 1, order):
                size = a[i, k].size()
                wins = size > largest.get()
                largest.set(wins.select(size, largest.get()))
                row.set(wins.select(self.constant(i + 1), row.get()))
            pivots[k, 0] = Number(row.get())
            self._interchange(a, k, row.get())
            pivot = a[k, k].unless(largest.get().equals(0), 1)
            for i in self.span(k + 1, order):
                a[i, k] = a[i, k] / pivot
            for j in self.span(k + 1, order):
                factor = -a[k, j]
                for i in self.span(k + 1, order):
                    a[i, j] = a[i, j].plus_product(a[i, k], factor)
        return pivots

    def _interchange(self, a: Grid, k: Any, pivot: Register) -> None:
        for i in self.span(k + 1, a.shape[0]):
            swaps = pivot.equals(self.constant(i + 1))
            with self.where_any(swaps):
                for j in self.span(0, a.shape[1]):
                    upper, lower = a[k, j], a[i, j]
                    a[k, j], a[i, j] = upper.unless(swaps, lower), lower.unless(swaps, upper)

    def is_singular(self, factors: Grid, exactly: bool) -> Register:
        if exactly:
            return self.has_zero_diagonal(factors)
        found = self.variable(self.code.constant(False, BOOL, self.lanes))
        for k in self.span(0, factors.shape[0]):
            # These are the terms that cancelled to leave the pivot.
            total = self.variable(self.constant(0))
            for i in self.span(0, k):
                total.set(total.get() + factors[k, i].size() * factors[i, k].size())
            found.set(found.get() | (factors[k, k].size() <= total.get() * _ROUNDING))
        return found.get()

    def substitute(self, factors: Grid, pivots: Grid, b: Grid, transposed: bool = False) -> None:
        order = b.shape[0]
        for k in self.span(0, 0 if transposed else order - 1):
            self._interchange(b, k, pivots[k, 0].real)
        for lower in (not transposed, transposed):
            self.triangular(factors, b, lower, lower, transposed)
        for step in self.span(0, order - 1 if transposed else 0):
            k = order - 2 - step
            self._interchange(b, k, pivots[k, 0].real)

    def triangular(
        self, a: Grid, b: Grid, lower: bool, unit: bool, transposed: bool = False
    ) -> None:
        order, columns = b.shape

        def row(step: Any) -> Any:
            return step if lower != transposed else order - 1 - step

        for step in self.span(0, order):
            k = row(step)
            pivot = a[k, k]
            for j in self.span(0, 0 if unit else columns):
                b[k, j] = b[k, j] / pivot
            for i in map(row, self.span(step + 1, order)):
                factor = -a[(k, i) if transposed else (i, k)]
                for j in self.span(0, columns):
                    b[i, j] = b[i, j].plus_product(b[k, j], factor)

    def qr(self, a: Stored, q: Stored, r: Stored) -> None:
        both, count = self.copy(a), min(a.shape)
        weights, sums = self.matrix(count), self.matrix(max(a.shape[1], q.shape[1]))

        def reflect(target: Grid, k: Any, start: Any, weight: Number) -> None:
            rows, columns = target.shape
            for j in self.span(start, columns):
                sums[j, 0] = target[k, j]
            for i in self.span(k + 1, rows):
                factor = both[i, k].conj()
                for j in self.span(start, columns):
                    sums[j, 0] = sums[j, 0].plus_product(target[i, j], factor)
            for j in self.span(start, columns):
                factor = -(sums[j, 0] * weight)
                target[k, j] = target[k, j] + factor
                for i in self.span(k + 1, rows):
                    target[i, j] = target[i, j].plus_product(both[i, k], factor)

        for k in self.span(0, count):
            weights[k, 0] = weight = self._reflector(both, k)
            reflect(both, k, k + 1, weight.conj())
        basis = self.identity(*q.shape)
        for step in self.span(0, count):
            k = count - 1 - step
            reflect(basis, k, k, weights[k, 0])
        self.give(q, basis)
        self.give_triangle(r, both, lower=False)

    def _reflector(self, a: Grid, k: Any) -> Number:
        """Replace a column's end by the vector of its Householder reflection; give its weight."""
        head, rows = a[k, k], a.shape[0]
        square, rest = self.variable(head.square()), self.variable(abs(head.imag))
        for i in self.span(k + 1, rows):
            square.set(square.get() + a[i, k].square())
            rest.set(rest.get() + a[i, k].size())
        is_done, total = rest.get().equals(0), square.get()
        self.fail_if(~(is_done | ((total > _LEAST_SQUARE) & (total < _MOST_SQUARE))))
        length = self.number(-copysign(sqrt(total), head.real))
        scale = (self.number(1) / (head - length)).unless(is_done, 0)
        for i in self.span(k + 1, rows):
            a[i, k] = a[i, k] * scale
        a[k, k] = length.unless(is_done, head)
        return ((length - head) / length.real).unless(is_done, 0)


class Unrolled(Generated):
    """The same with no loops or branches, and the matrices in registers."""

    def span(self, start: Any, stop: Any) -> Iterator[Any]:
        return iter(range(start, stop))

    def matrix(self, rows: int, columns: int = 1, dtype: DType | None = None) -> Any:
        shape: Shape = (rows, columns)
        return Held(shape)

    def where_any(self, condition: Register) -> AbstractContextManager[None]:
        return nullcontext()
