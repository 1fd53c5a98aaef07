"""Eigenvalues and singular values of small matrices, by Jacobi's rotations.

A rotation that a lane does not need leaves it exactly as it is, so its result does not depend on
the other lanes. See Golub and Van Loan, "Matrix Computations", 8.5 and 8.6.
"""

from collections.abc import Callable
from typing import Any

from gradmesh.backends.native.llvm.writer import Register, Variable
from gradmesh.backends.native.math.floats import copysign, sqrt
from gradmesh.backends.native.math.numbers import Number
from gradmesh.backends.native.routines.linalg.generated import Generated
from gradmesh.backends.native.routines.linalg.workspace import Stored
from gradmesh.ir import FLOAT64, INDEX

# Convergence is quadratic, and takes fewer than ten.
_MOST_SWEEPS = 30
# The square of the unit of rounding.
_ROUNDING = 2.0**-106
# Between these, a matrix's fourth powers neither overflow nor lose digits that count.
_LEAST_SQUARE, _MOST_SQUARE = 2.0**-300, 2.0**400


class Jacobi(Generated):
    def _squared_norm(self, a: Stored) -> Register:
        total, sizes = self.variable(self.constant(0)), self.variable(self.constant(0))
        for index in self.each(a.shape):
            total.set(total.get() + a[index].square())
            sizes.set(sizes.get() + a[index].size())
        square = total.get()
        self.fail_if(~((square > _LEAST_SQUARE) & (square < _MOST_SQUARE)) & sizes.get().differs(0))
        return square

    def _sweep(self, order: int, rotate: Callable[[Any, Any], Register]) -> None:
        """Visit all pairs of columns, again and again, until no lane has `rotate`d any."""
        code, count = self.code, Variable(self.code, INDEX)
        count.set(0)
        with code.forever() as leave:
            changed = self.variable(self.failed.like(False))
            for p in self.span(0, order - 1):
                for q in self.span(p + 1, order):
                    changed.set(changed.get() | rotate(p, q))
            count.set(count.get() + 1)
            with code.when(~(changed.get() & ~self.failed).any() | (count.get() >= _MOST_SWEEPS)):
                self.fail_if(changed.get())
                code.leave(leave)

    def _rotate(
        self, matrices: list[Stored], p: Any, q: Any, gap: Register, off: Number, needed: Register
    ) -> Register:
        """Turn two columns so as to clear `off`. Returns how far the diagonal's elements move."""
        half, square = gap * 0.5, off.square()
        ratio = needed.select(1 / (half + copysign(sqrt(half * half + square), half)), 0)
        cosine = 1 / sqrt(ratio * square * ratio + 1)
        sine = off * (ratio * cosine)
        for x in matrices:
            for i in self.span(0, x.shape[0]):
                first, second = x[i, p], x[i, q]
                x[i, p] = (first * cosine).plus_product(second, -sine.conj())
                x[i, q] = (second * cosine).plus_product(first, sine)
        return ratio * square

    def _sort(self, values: Stored, vectors: list[Stored], descending: bool) -> None:
        for p in self.span(0, values.shape[0] - 1):
            for q in self.span(p + 1, values.shape[0]):
                first, second = values[p, 0].real, values[q, 0].real
                swaps = second > first if descending else second < first
                for x in (values.T, *vectors):
                    for i in self.span(0, x.shape[0]):
                        left, right = x[i, p], x[i, q]
                        x[i, p], x[i, q] = left.unless(swaps, right), right.unless(swaps, left)

    def eigh(self, a: Stored, with_vectors: bool, triangle: str) -> tuple[Any, ...]:
        order, full = a.shape[0], self.reserve(a.shape[0], a.shape[1])
        for j in self.span(0, order):
            full[j, j] = self.number(a[j, j].real)
            for i in self.span(j + 1, order):
                full[i, j] = element = a[i, j] if triangle == "L" else a[j, i].conj()
                full[j, i] = element.conj()
        least = self._squared_norm(full) * (_ROUNDING / 16)
        vectors = [self.identity(order, order)] if with_vectors else []

        def rotate(p: Any, q: Any) -> Register:
            first, second, off = full[p, p].real, full[q, q].real, full[p, q]
            needed: Register = off.square() > least
            with self.where_any(needed):
                shift = self._rotate([full, *vectors], p, q, second - first, off, needed)
                full[p, p], full[q, q] = self.number(first - shift), self.number(second + shift)
                full[p, q] = off.unless(needed, 0)
                full[q, p] = full[p, q].conj()
                for i in self.span(0, order):
                    full[p, i], full[q, i] = full[i, p].conj(), full[i, q].conj()
            return needed

        self._sweep(order, rotate)
        values = self.matrix(order, 1, FLOAT64)
        for k in self.span(0, order):
            values[k, 0] = Number(full[k, k].real + 0.0)
        self._sort(values, vectors, descending=False)
        # Adding zero settles the signs of zeros, which the other lanes' rotations could flip.
        return values, lambda i, j: vectors[0][i, j] + self.number(0)

    def svd(self, a: Stored, mode: str) -> tuple[None, Stored, None]:
        """The values alone, as the lengths of the columns once those are orthogonal."""
        tall = self.copy(a if a.shape[0] >= a.shape[1] else a.T)
        (rows, order), least = tall.shape, self._squared_norm(tall) * _ROUNDING

        def product(p: Any, q: Any) -> Number:
            total = self.matrix(1)
            total[0, 0] = self.number(0)
            for i in self.span(0, rows):
                total[0, 0] = total[0, 0].plus_product(tall[i, p].conj(), tall[i, q])
            found: Number = total[0, 0]
            return found

        def rotate(p: Any, q: Any) -> Register:
            first, second, off = product(p, p).real, product(q, q).real, product(p, q)
            needed: Register = (
                off.square() > first * second * (16 * rows * _ROUNDING) + least * least
            )
            with self.where_any(needed):
                self._rotate([tall], p, q, second - first, off, needed)
            return needed

        self._sweep(order, rotate)
        values = self.matrix(order, 1, FLOAT64)
        for k in self.span(0, order):
            values[k, 0] = Number(sqrt(product(k, k).real))
        self._sort(values, [], descending=True)
        return None, values, None
