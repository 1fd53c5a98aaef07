"""Matrix products as register tiles, in the blocks that were planned.

The order in which an element is summed depends on the inner length alone, so neither the blocking
nor the division among cores changes its bits.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from gradmesh.backends.native.emit.polling import Routine, RoutineWriter
from gradmesh.backends.native.emit.tiles import multiply_tile, pieces, transposer
from gradmesh.backends.native.ir.statements import Product
from gradmesh.backends.native.ir.tensors import View
from gradmesh.backends.native.llvm.writer import POINTER, Module, Register
from gradmesh.backends.native.schedule.matmul_blocks import Blocking
from gradmesh.backends.native.target import current_target
from gradmesh.ir import DType
from gradmesh.primitives.long_sums import SUM_BLOCK


def _copy_rows(
    target: Register, stride: int, source: Register, step: int, shape: tuple[int, int], dtype: DType
) -> None:
    code, width = target.code, current_target().lanes(dtype)
    with code.count(0, shape[0]) as row:
        into, out_of = target.at(row * stride, dtype), source.at(row * step, dtype)
        for start in range(0, shape[1], width):
            mask = code.first_lanes(shape[1] - start, width)
            vector = out_of.at(start, dtype).load(dtype, width, mask)
            into.at(start, dtype).store(vector, shape[1] - start)


@contextmanager
def _batches(pointers: list[Register], product: Product) -> Iterator[list[Register]]:
    code, views = pointers[0].code, (product.result, product.left, product.right)
    with ExitStack() as loops:
        for axis, length in enumerate(product.result.shape[:-2]):
            index = loops.enter_context(code.count(0, length))
            pointers = [
                p.at(index * x.strides[axis], x.dtype) for p, x in zip(pointers, views, strict=True)
            ]
        yield pointers


class _ProductWriter(RoutineWriter):
    def __init__(self, module: Module, product: Product) -> None:
        super().__init__(module, product.work)
        *self._matrices, self._scratch = (self.code.parameter(POINTER) for _ in range(4))
        self.product = product
        self.dtype = product.result.dtype
        self.plan: Blocking = product.blocking

    def _at(self, pointer: Register, x: View, row: Any, column: Any) -> Register:
        return pointer.at(row * x.strides[-2] + column * x.strides[-1], self.dtype)

    def emit(self) -> Routine:
        code, plan, product = self.code, self.plan, self.product
        m, k = product.left.shape[-2:]
        with _batches(self._matrices, product) as (c, a, b):
            for inner, depth in pieces(code, k, plan.depth):
                for top, height in pieces(code, m, plan.height):
                    self._block(
                        self._at(c, product.result, top, 0),
                        self._at(a, product.left, top, inner),
                        self._at(b, product.right, inner, 0),
                        height,
                        depth,
                        adds=inner > 0,
                    )
        return self.finish()

    def _block(
        self, c: Register, a: Register, b: Register, height: int, depth: int, adds: Register
    ) -> None:
        code, plan, dtype, product = self.code, self.plan, self.dtype, self.product
        a_row, a_step = product.left.strides[-2:]
        tile_step = a_row
        if plan.packs_left:
            packed = self._scratch.at(plan.right_bytes)
            for top, rows in pieces(code, height, plan.rows):
                into = packed.at(top * depth, dtype)
                _copy_rows(into, plan.rows, a.at(top, dtype), a_step, (depth, rows), dtype)
            a, a_step, tile_step = packed, plan.rows, depth
        for left, columns in pieces(code, product.right.shape[-1], plan.columns):
            panel, b_step = self._panel(self._at(b, product.right, 0, left), depth, columns)
            for top, rows in pieces(code, height, plan.rows):
                tile = multiply_tile(code.module, dtype, rows, columns, plan.is_long)
                strides = product.result.strides[-2], a_row, a_step, b_step
                for first, terms in pieces(code, depth, SUM_BLOCK if plan.is_long else depth):
                    pointers = (
                        self._at(c, product.result, top, left),
                        a.at(top * tile_step + first * a_step, dtype),
                        panel.at(first * b_step, dtype),
                    )
                    code.run(tile, *pointers, *strides, terms, adds | (first > 0))
            if self.poller:
                self.poller.spend(height * depth * -(-columns // current_target().lanes(dtype)))

    def _panel(self, b: Register, depth: int, columns: int) -> tuple[Register, int]:
        """Some columns of the right operand with unit stride, and the step between their rows."""
        code, plan, dtype = self.code, self.plan, self.dtype
        packed, (row_step, column_step) = self._scratch, self.product.right.strides[-2:]
        if not plan.packs_right:
            return b, row_step
        if column_step == 1:
            _copy_rows(packed, plan.columns, b, row_step, (depth, columns), dtype)
            return packed, plan.columns
        for left, count in pieces(code, columns, current_target().lanes(dtype)):
            places = packed.at(left, dtype), b.at(left * column_step, dtype)
            code.run(
                transposer(code.module, dtype, depth), *places, plan.columns, column_step, count
            )
        return packed, plan.columns


def emit_product(module: Module, product: Product, helpers: dict[Any, str]) -> Routine:
    """A function of pointers to the result, the two operands and the scratch space."""
    return _ProductWriter(module, product).emit()
