"""The product of a sparse matrix and a dense one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

lazy from scipy.sparse import csr_array

from gradmesh.ir import (
    INDEX,
    ArrayType,
    Batched,
    Factors,
    Lane,
    NDArray,
    Primitive,
    Tangents,
    Value,
    Values,
)
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.gather_scatter import Gather
from gradmesh.primitives.arrays.reduction import reduce
from gradmesh.primitives.linalg.solving import as_columns, from_columns


@dataclass(frozen=True)
class SparseProduct(Primitive):
    """`(values, dense, starts, rows, columns)` to the matrix, or its transpose, times `dense`.

    The entries are in the order of their rows, and row `i` has those from `starts[i]` up to
    `starts[i + 1]`. Any after the last row are padding, whose row is -1. No index is checked.
    """

    shape: tuple[int, int]
    transposed: bool = False

    def infer(self, values: ArrayType, x: ArrayType, *pattern: ArrayType) -> Sequence[ArrayType]:
        return [x.with_shape((self.shape[self.transposed], x.shape[1]))]

    def evaluate(self, values: NDArray, x: NDArray, *pattern: NDArray) -> Sequence[NDArray]:
        starts, columns = pattern[0][: self.shape[0] + 1], pattern[2]
        matrix = csr_array((values[: starts[-1]], columns[: starts[-1]], starts), self.shape)
        return [((matrix.T if self.transposed else matrix) @ x).astype(x.dtype, copy=False)]

    def factors(self, values: ArrayType, x: ArrayType, *pattern: ArrayType) -> Factors:
        return Factors([[None], [None, 0], *[[None]] * 3], [[None, 0]])

    def vmap(self, size: int, values: Lane, x: Lane, *pattern: Lane) -> Batched:
        if any(own.batched for own in (values, *pattern)):
            return None
        found = self(values.value, as_columns(x.value, 1), *(own.value for own in pattern))
        return [from_columns(found, x.value.shape, 1)]

    def jvp(self, operands: Values, results: Values, tangents: Tangents) -> Tangents:
        (values, x, *pattern), (dv, dx) = operands, tangents[:2]
        first, second = dv and self(dv, x, *pattern), dx and self(values, dx, *pattern)
        return [scalar.add(first, second) if first and second else first or second]

    def transpose(self, cotangent: Value, operands: Values, position: int) -> Value:
        values, x, *pattern = operands
        if position == 1:
            return replace(self, transposed=not self.transposed)(values, cotangent, *pattern)
        sides = (x, cotangent) if self.transposed else (cotangent, x)
        picked = map(Gather(0), sides, (convert(index, INDEX) for index in pattern[1:]))
        return reduce("add", scalar.multiply(*picked), [1])
