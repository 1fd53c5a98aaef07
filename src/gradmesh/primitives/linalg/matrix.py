"""Batches of matrices with operators, in which the derivatives of decompositions are written."""

from gradmesh.ir import Value
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.movement import broadcast_to, iota, move_axis, reshape
from gradmesh.primitives.arrays.reduction import reduce
from gradmesh.primitives.arrays.window import concatenate, crop_axis
from gradmesh.primitives.linalg.dot import Dot


def above_diagonal(shape: tuple[int, ...]) -> Value:
    """Each element's column less its row."""
    return scalar.subtract(iota(shape[-2:], 1), iota(shape[-2:], 0))


class Matrix:
    """The last two axes of a value. `*` and `/` go element by element, and broadcast."""

    def __init__(self, value: Value) -> None:
        self.value = value

    @staticmethod
    def row(vector: Value, like: Matrix) -> Matrix:
        shape = (*vector.shape[:-1], 1, vector.shape[-1])
        return Matrix(convert(reshape(vector, shape), like.value.dtype))

    @staticmethod
    def number(x: Value) -> Matrix:
        return Matrix(reshape(x, (*x.shape, 1, 1)))

    def __add__(self, other: Matrix) -> Matrix:
        return Matrix(scalar.add(self.value, other.value))

    def __sub__(self, other: Matrix) -> Matrix:
        return Matrix(scalar.subtract(self.value, other.value))

    def __mul__(self, other: Matrix | float) -> Matrix:
        return Matrix(
            scalar.multiply(self.value, other.value if isinstance(other, Matrix) else other)
        )

    def __truediv__(self, other: Matrix) -> Matrix:
        return Matrix(scalar.divide(self.value, other.value))

    def __matmul__(self, other: Matrix) -> Matrix:
        *batch, i, j = range(self.value.ndim)
        op = Dot((*batch, i, j), (*batch, j, j + 1), (*batch, i, j + 1))
        return Matrix(op(self.value, other.value))

    @property
    def T(self) -> Matrix:
        return Matrix(move_axis(self.value, self.value.ndim - 1, self.value.ndim - 2))

    @property
    def H(self) -> Matrix:
        return Matrix(scalar.conjugate(self.T.value))

    @property
    def real(self) -> Matrix:
        return Matrix(convert(scalar.real(self.value), self.value.dtype))

    def _kept(self, mask: Value) -> Matrix:
        return Matrix(scalar.where(mask, self.value, 0))

    def below(self, diagonal: int) -> Matrix:
        """The elements under a diagonal, and zeros elsewhere."""
        return self._kept(scalar.less(above_diagonal(self.value.shape), diagonal))

    def on_diagonal(self) -> Matrix:
        return self._kept(scalar.equal(above_diagonal(self.value.shape), 0))

    def column_sums(self) -> Value:
        return reduce("add", self.value, [self.value.ndim - 2])

    def diagonal(self) -> Value:
        return self.on_diagonal().column_sums()

    def total(self) -> Value:
        return reduce("add", self.value, [self.value.ndim - 2, self.value.ndim - 1])

    def hermitian(self) -> Matrix:
        """The Hermitian matrix that its lower triangle stands for."""
        return self.below(0) + self.below(0).H + self.on_diagonal().real

    def identity(self) -> Matrix:
        ones = scalar.indicator(scalar.equal(above_diagonal(self.value.shape), 0), self.value)
        return Matrix(broadcast_to(ones, self.value.shape))

    def inverse_gaps(self) -> Matrix:
        """For a row `w`, `1 / (w[j] - w[i])`, with zeros on the diagonal."""
        gaps = self - self.T
        is_diagonal = scalar.equal(above_diagonal(gaps.value.shape), 0)
        inverse = scalar.divide(1, scalar.where(is_diagonal, 1, gaps.value))
        return Matrix(scalar.where(is_diagonal, 0, inverse))

    def columns(self, start: int, stop: int | None = None) -> Matrix:
        stop = self.value.shape[-1] if stop is None else stop
        return Matrix(crop_axis(self.value, self.value.ndim - 1, start, stop))

    def completed(self, basis: Matrix) -> Matrix:
        """This tangent of a basis's first columns, with the least turn of the other columns."""
        count = self.value.shape[-1]
        turn = basis.columns(0, count) @ (self.H @ basis.columns(count)) * -1
        return Matrix(concatenate([self.value, turn.value], self.value.ndim - 1))
