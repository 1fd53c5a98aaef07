"""Matrix products as register tiles, in the blocks that were planned.

The order in which an element is summed depends on the inner length alone, so neither the blocking
nor the division among cores changes its bits.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from gradmesh.backends.native.emit.polling import Routine, RoutineWriter
from gradmesh.backends.native.ir.statements import Product
from gradmesh.backends.native.ir.tensors import View
from gradmesh.backends.native.llvm.writer import POINTER, Function, Module, Register, Variable
from gradmesh.backends.native.math.exponentials import fma
from gradmesh.backends.native.schedule.matmul_blocks import Blocking
from gradmesh.backends.native.target import current_target
from gradmesh.ir import BOOL, INDEX, DType
from gradmesh.primitives.long_sums import SUM_BLOCK


def _pieces(code: Function, total: int, size: int) -> Iterator[tuple[Any, int]]:
    """Emit a loop over the whole pieces, then the last one. Yields each start and size."""
    whole = total - total % size
    if whole:
        with code.count(0, whole, size) as start:
            yield start, size
    if whole < total:
        yield code.constant(whole), total - whole


def multiply_tile(module: Module, dtype: DType, rows: int, columns: int, restarts: bool) -> str:
    """`c = a @ b`, or `c += a @ b`, for one tile that stays in registers.

    One that `restarts` adds `c` after its own terms, and not before them.
    """
    code = Function(module, *[POINTER] * 3, *[INDEX] * 5, BOOL)
    c, a, b, c_row, a_row, a_step, b_step, depth, adds = code.parameters
    width = current_target().lanes(dtype)
    masks = {start: code.first_lanes(columns - start, width) for start in range(0, columns, width)}
    sums = {(row, start): Variable(code, dtype, width) for row in range(rows) for start in masks}

    def add_earlier() -> None:
        with code.when(adds):
            for (row, start), total in sums.items():
                before = c.at(c_row * row, dtype).at(start, dtype).load(dtype, width, masks[start])
                total.set(before + total.get() if restarts else before)

    for total in sums.values():
        total.set(0)
    if not restarts:
        add_earlier()
    offsets = [a_row * row for row in range(rows)]
    with code.count(0, depth) as k:
        left, right = a.at(k * a_step, dtype), b.at(k * b_step, dtype)
        vectors = {s: right.at(s, dtype).load(dtype, width, mask) for s, mask in masks.items()}
        for row, offset in enumerate(offsets):
            factor = left.at(offset, dtype).load(dtype).splat(width)
            for start, vector in vectors.items():
                sums[row, start].set(fma(factor, vector, sums[row, start].get()))
    if restarts:
        add_earlier()
    for (row, start), total in sums.items():
        c.at(c_row * row, dtype).at(start, dtype).store(total.get(), columns - start)
    return code.finish()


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


def transposer(module: Module, dtype: DType) -> str:
    """Copy a square of up to a vector each way, transposed. Rows beyond `count` repeat the last."""
    code = Function(module, POINTER, POINTER, *[INDEX] * 4)
    target, source, stride, step, count, length = code.parameters
    width = current_target().lanes(dtype)
    mask = code.vector(range(width), INDEX) < length.splat(width)
    rows = [
        source.at((count > row).select(row, count - 1) * step, dtype).load(dtype, width, mask)
        for row in range(width)
    ]
    # Interleaving the two halves, log2(width) times, transposes.
    half = width // 2
    for _ in range(width.bit_length() - 1):
        rows = [
            rows[row].shuffle(
                [base + n // 2 + n % 2 * width for n in range(width)], rows[row + half]
            )
            for row in range(half)
            for base in (0, half)
        ]
    for number, row_vector in enumerate(rows):
        with code.when(length > number):
            target.at(stride * number, dtype).store(row_vector)
    return code.finish()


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
    def __init__(self, module: Module, product: Product, tiles: dict[Any, str]) -> None:
        super().__init__(module, product.work)
        *self._matrices, self._scratch = (self.code.parameter(POINTER) for _ in range(4))
        self.product = product
        self.dtype = product.result.dtype
        self.plan: Blocking = product.blocking
        self._helpers = tiles

    def _helper(self, make: Any, *arguments: Any) -> str:
        key = (make, self.dtype, *arguments)
        if key not in self._helpers:
            self._helpers[key] = make(self.code.module, self.dtype, *arguments)
        return self._helpers[key]

    def _at(self, pointer: Register, x: View, row: Any, column: Any) -> Register:
        return pointer.at(row * x.strides[-2] + column * x.strides[-1], self.dtype)

    def emit(self) -> Routine:
        code, plan, product = self.code, self.plan, self.product
        m, k = product.left.shape[-2:]
        with _batches(self._matrices, product) as (c, a, b):
            for inner, depth in _pieces(code, k, plan.depth):
                for top, height in _pieces(code, m, plan.height):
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
            for top, rows in _pieces(code, height, plan.rows):
                into = packed.at(top * depth, dtype)
                _copy_rows(into, plan.rows, a.at(top, dtype), a_step, (depth, rows), dtype)
            a, a_step, tile_step = packed, plan.rows, depth
        for left, columns in _pieces(code, product.right.shape[-1], plan.columns):
            panel, b_step = self._panel(self._at(b, product.right, 0, left), depth, columns)
            for top, rows in _pieces(code, height, plan.rows):
                tile = self._helper(multiply_tile, rows, columns, plan.is_long)
                strides = product.result.strides[-2], a_row, a_step, b_step
                for first, terms in _pieces(code, depth, SUM_BLOCK if plan.is_long else depth):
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
        for left, count in _pieces(code, columns, current_target().lanes(dtype)):
            for top, length in _pieces(code, depth, current_target().lanes(dtype)):
                into = packed.at(top * plan.columns + left, dtype)
                source = b.at(left * column_step + top, dtype)
                code.run(
                    self._helper(transposer),
                    into,
                    source,
                    plan.columns,
                    column_step,
                    count,
                    length,
                )
        return packed, plan.columns


def emit_product(module: Module, product: Product, helpers: dict[Any, str]) -> Routine:
    """A function of pointers to the result, the two operands and the scratch space."""
    return _ProductWriter(module, product, helpers).emit()
