"""Matrix products as register tiles, in the blocks that were planned.

The order in which an element is summed depends on the inner length alone, so neither the blocking
nor the division among cores changes its bits.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from gradmesh.backends.native.emit.elements import Elements
from gradmesh.backends.native.emit.polling import Routine, RoutineWriter
from gradmesh.backends.native.emit.tiles import (
    CURSOR_UNIT,
    Ahead,
    copy_row,
    multiply_tile,
    pieces,
    prefetch,
    transposer,
)
from gradmesh.backends.native.ir.recipes import Strided
from gradmesh.backends.native.ir.statements import Product
from gradmesh.backends.native.ir.tensors import View
from gradmesh.backends.native.llvm.writer import POINTER, Module, Register
from gradmesh.backends.native.schedule.matmul_blocks import LINE_BYTES, Blocking
from gradmesh.backends.native.target import current_target
from gradmesh.primitives.long_sums import SUM_BLOCK
from gradmesh.primitives.precision import working

# Copying this many short rows takes about as long as a line takes to come from memory.
TERMS_AHEAD = 8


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
        self.dtype = working(product.left.dtype)
        self.plan: Blocking = product.blocking
        symbols: dict[Any, Register] = {
            symbol: self.code.parameter(POINTER) for symbol in product.symbols
        }
        values = Elements(self.code, lambda symbol: symbols[symbol])
        self._rows, self._terms, self._columns = (
            None if x is None else values.first_lane(x) for x in product.limits
        )

    def _pieces(
        self, total: int, size: int, limit: Register | None, origin: Any = 0
    ) -> Iterator[tuple[Any, int]]:
        """Those pieces of a run from `origin` that begin before a limit."""
        for start, length in pieces(self.code, total, size):
            with nullcontext() if limit is None else self.code.when(start + origin < limit):
                yield start, length

    def _at(self, pointer: Register, x: View, row: Any, column: Any) -> Register:
        return pointer.at(row * x.strides[-2] + column * x.strides[-1], x.dtype)

    def emit(self) -> Routine:
        plan, product = self.plan, self.product
        m, k = product.left.shape[-2:]
        with _batches(self._matrices, product) as (c, a, b):
            # The first terms are always taken, since they are what clears the result.
            terms = None if self._terms is None else self._terms.intrinsic("smax", 1)
            for inner, depth in self._pieces(k, plan.depth, terms):
                for top, height in self._pieces(m, plan.height, self._rows):
                    self._block(
                        self._at(c, product.result, top, 0),
                        self._at(a, product.left, top, inner),
                        self._at(b, product.right, inner, 0),
                        height,
                        depth,
                        top,
                        adds=inner > 0,
                    )
        return self.finish()

    def _block(
        self,
        c: Register,
        a: Register,
        b: Register,
        height: int,
        depth: int,
        first_row: Any,
        adds: Register,
    ) -> None:
        code, plan, dtype, product = self.code, self.plan, self.dtype, self.product
        a, a_row, a_step, tile_step = self._left(a, height, depth)
        tiles, ahead = -(-height // plan.rows), self._ahead(height, depth)
        for group, width in self._pieces(product.right.shape[-1], plan.group, self._columns):
            source = self._at(b, product.right, 0, group)
            panels, b_step, panel_step = self._right(source, depth, width)
            coming = self._at(source, product.right, 0, plan.group).at(LINE_BYTES - 1)
            steps = a_row, a_step, b_step
            for left, columns in self._pieces(width, plan.columns, self._columns, group):
                for top, rows in self._pieces(height, plan.rows, self._rows, first_row):
                    form = (steps, ahead) if ahead else ()
                    tile = multiply_tile(code.module, dtype, rows, columns, plan.is_long, *form)
                    for first, terms in pieces(code, depth, SUM_BLOCK if plan.is_long else depth):
                        arguments = [
                            self._at(c, product.result, top, group + left),
                            a.at(top * tile_step + first * a_step, dtype),
                            panels.at(left * panel_step + first * b_step, dtype),
                            product.result.strides[-2],
                            *(() if ahead else steps),
                            terms,
                            adds | (first > 0),
                        ]
                        if ahead:
                            done = (left / plan.columns * tiles + top / plan.rows) * depth + first
                            arguments += [coming, done / 2 * ahead.rate]
                        code.run(tile, *arguments)
            if self.poller:
                self.poller.spend(height * depth * -(-width // current_target().lanes(dtype)))

    def _ahead(self, height: int, depth: int) -> Ahead | None:
        """The next group of panels, spread over the tiles of this one."""
        plan, right = self.plan, self.product.right
        if not plan.streams:
            return None
        size = right.dtype.itemsize
        pairs = plan.group // plan.columns * -(-height // plan.rows) * max(1, depth // 2)
        by_rows = (depth, plan.group, right.strides[-2])
        by_columns = (plan.group, depth, right.strides[-1])
        runs, length, step = by_rows if right.strides[-1] == 1 else by_columns
        lines = -(-length * size // LINE_BYTES)
        return Ahead(lines, step * size, min(CURSOR_UNIT, -(-CURSOR_UNIT * lines * runs // pairs)))

    def _left(self, a: Register, height: int, depth: int) -> tuple[Register, int, int, int]:
        """A block of the left operand, its steps by row and term in a tile, and that by row."""
        code, plan, dtype, left = self.code, self.plan, self.dtype, self.product.left
        row_step, term_step = left.strides[-2:]
        if not plan.packs_left:
            return a, row_step, term_step, row_step
        packed, lanes = self._scratch.at(plan.right_bytes), current_target().lanes(dtype)
        if row_step != 1 and (left.shape[-2] > 1 or term_step == 1):
            with code.count(0, height) as row:
                source = self._at(a, left, row, 0)
                copy_row(packed.at(row * plan.pitch, dtype), source, left.dtype, depth)
            return packed, plan.pitch, 1, plan.pitch
        # Whole vectors overrun a tile's rows, into the place of its next term.
        whole = -(-plan.rows // lanes) * lanes
        safe = max(0, height - whole + plan.rows) // plan.rows * plan.rows
        with code.count(0, depth) as k:
            into, source = packed.at(k * plan.rows, dtype), self._at(a, left, 0, k)
            with code.count(0, height * left.dtype.itemsize + LINE_BYTES, LINE_BYTES) as line:
                prefetch(self._at(source, left, 0, TERMS_AHEAD).at(line))
            for top, _ in pieces(code, safe, plan.rows):
                copy_row(
                    into.at(top * plan.pitch, dtype), source.at(top, left.dtype), left.dtype, whole
                )
            for top in range(safe, height, plan.rows):
                rows = min(plan.rows, height - top)
                copy_row(
                    into.at(top * plan.pitch, dtype), source.at(top, left.dtype), left.dtype, rows
                )
        return packed, 1, plan.rows, plan.pitch

    def _right(self, b: Register, depth: int, width: int) -> tuple[Register, int, int]:
        """Panels of the right operand, the step between their rows, and that by column."""
        code, plan, dtype, right = self.code, self.plan, self.dtype, self.product.right
        packed, (row_step, column_step) = self._scratch, right.strides[-2:]
        if not plan.packs_right:
            return b, row_step, 1
        # Panels lie an odd number of lines apart, so that a row's stores spread over the cache.
        step = plan.depth | 1
        # An axis of length 1 has no step, and the other one need not be contiguous then.
        if column_step == 1 or (right.shape[-1] == 1 and row_step != 1):
            with code.count(0, depth) as row:
                for left, columns in pieces(code, width, plan.columns):
                    into = packed.at(left * step + row * plan.columns, dtype)
                    copy_row(into, self._at(b, right, row, left), right.dtype, columns)
            return packed, plan.columns, step
        transpose = transposer(code.module, right.dtype, depth)
        for left, count in pieces(code, width, current_target().lanes(dtype)):
            places = packed.at(left, dtype), self._at(b, right, 0, left)
            code.run(transpose, *places, plan.columns, column_step, count)
        return packed, plan.columns, step


def emit_product(module: Module, product: Product, helpers: dict[Any, Any]) -> Routine:
    """A function of pointers to the result, the two operands and the scratch space."""
    # A model repeats a few products many times. Their blocks follow from these.
    key = *map(Strided.of, (product.result, product.left, product.right)), product.limits
    if key not in helpers:
        helpers[key] = _ProductWriter(module, product).emit()
    return helpers[key]  # type: ignore[no-any-return]
