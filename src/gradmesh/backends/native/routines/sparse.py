"""Sparse products, row by row. The cores divide the rows, unless the matrix is transposed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gradmesh.backends.native.ir import tensors
from gradmesh.backends.native.ir.recipes import Recipe, Strided
from gradmesh.backends.native.ir.tensors import Tensor
from gradmesh.backends.native.llvm.writer import Function, Register, Variable
from gradmesh.backends.native.lower import rules
from gradmesh.backends.native.lower.frame import Frame
from gradmesh.backends.native.math.operations import convert, operate
from gradmesh.backends.native.routines.base import add_routine
from gradmesh.backends.native.routines.lanes import span
from gradmesh.backends.native.target import current_target
from gradmesh.backends.shard_memory import row_major
from gradmesh.ir import INDEX, Var
from gradmesh.primitives.linalg.sparse import SparseProduct

# A row's sums stay in this many registers, which hides the latency of their additions.
_VECTORS = 4


@dataclass(frozen=True)
class SparseRows(Recipe):
    """`arrays` are the values, the dense operand, the rows' starts, the columns and the result."""

    op: SparseProduct
    arrays: tuple[Strided, ...]

    @property
    def tasks(self) -> int:
        return 1 if self.op.transposed else self.op.shape[0]

    @property
    def work(self) -> int:
        values, x = self.arrays[:2]
        vectors = 1 + x.shape[1] // current_target().lanes(x.dtype)
        return (values.shape[0] + self.op.shape[0]) * (4 + 3 * vectors)

    def _pieces(self, code: Function) -> Iterator[tuple[Any, int]]:
        """A loop over the dense columns: where each piece begins, and its length."""
        x = self.arrays[1]
        most = _VECTORS * current_target().lanes(x.dtype)
        whole = x.shape[1] // most * most
        yield from ((start, most) for start in span(code, 0, whole, most))
        if whole < x.shape[1]:
            yield whole, x.shape[1] - whole

    def write(self, code: Function, task: Register, scratch: Register, *arrays: Register) -> None:
        dtype = self.arrays[0].dtype

        def at(number: int, *index: Any) -> Register:
            return self.arrays[number].at(arrays[number], *index)

        def position(number: int, index: Any) -> Register:
            return convert(at(number, index).load(self.arrays[number].dtype), INDEX)

        def added(total: Register, entry: Register, x: Register) -> Register:
            weight = at(0, entry).load(dtype).splat(x.lanes)
            return operate("add", total, operate("multiply", weight, x))

        for row in span(code, 0, self.op.shape[0]) if self.op.transposed else [task]:
            first, last = position(2, row), position(2, row + 1)
            for start, lanes in self._pieces(code):
                if self.op.transposed:
                    x = at(1, row, start).load(dtype, lanes)
                    for entry in span(code, first, last):
                        place = at(4, position(3, entry), start)
                        place.store(added(place.load(dtype, lanes), entry, x))
                    continue
                total = Variable(code, dtype, lanes)
                total.set(0)
                for entry in span(code, first, last):
                    x = at(1, position(3, entry), start).load(dtype, lanes)
                    total.set(added(total.get(), entry, x))
                at(4, row, start).store(total.get())


@rules.lower.register
def _product(op: SparseProduct, frame: Frame, result: Var, *given: Tensor) -> Tensor:
    zeros = tensors.filled(result.type, 0)
    if not all(x.size for x in given):
        return zeros
    values, x, starts, columns = (frame.view(given[n]) for n in (0, 1, 2, 4))
    x = x if x.strides[1] == (x.shape[1] > 1) else frame.copy(x, row_major(x.shape))
    wanted = frame.destinations.get(result)
    fits = wanted is not None and wanted.strides[1] == (x.shape[1] > 1)
    target = (
        frame.place_for(result) if fits else frame.allocate(result.type, row_major(result.shape))
    )
    operands = [values, x, starts, columns]
    recipe = SparseRows(op, tuple(map(Strided.of, [*operands, target])))
    if op.transposed:
        # It is updated in place, so it is both an operand and the result.
        operands.append(frame.store(zeros, target))
    add_routine(frame, recipe, operands, [target])
    return target
