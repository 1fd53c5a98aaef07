"""Dividing a product among tasks, and multiplying rows by panels that a routine has packed."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from gradmesh.backends.native.emit.tiles import multiply_tile
from gradmesh.backends.native.llvm.writer import Register
from gradmesh.backends.native.target import current_target
from gradmesh.ir import BOOL, DType
from gradmesh.layout.job import core_count

# With this many tasks for each core, an odd one out costs little.
PLENTY = 8


def panel_width(dtype: DType, length: int) -> int:
    """The columns of a tile, in whole vectors, for an axis of this length."""
    target = current_target()
    lanes = target.lanes(dtype)
    return lanes * min(-(-length // lanes), 4 if target.vector_registers > 16 else 2)


def tile_height(dtype: DType, columns: int) -> int:
    """The rows of a tile whose sums, a row of its panel and a factor fill the registers."""
    target = current_target()
    vectors = columns // target.lanes(dtype)
    return min(12, (target.vector_registers - 2) // vectors - 1)


def finer_by(tasks: int) -> int:
    """Into how many parts each of these tasks should be cut, to keep all the cores busy."""
    cores = core_count()
    if tasks >= PLENTY * cores:
        return 1
    return min(cores // math.gcd(tasks, cores), -(-PLENTY * cores // tasks))


class Cut(NamedTuple):
    """An axis in `parts` of nearly equal numbers of units. Only the last unit may be short."""

    total: int
    unit: int
    parts: int = 1

    @staticmethod
    def of(total: int, unit: int, parts: int) -> Cut:
        return Cut(total, unit, max(1, min(parts, -(-total // unit))))

    @property
    def units(self) -> int:
        return -(-self.total // self.unit)

    @property
    def longest(self) -> int:
        return -(-self.units // self.parts) * self.unit

    def run(self, part: Register) -> Run:
        start, stop = (n * self.units / self.parts * self.unit for n in (part, part + 1))
        return Run(self, start, (stop < self.total).select(stop, self.total) - start)


class Run(NamedTuple):
    """One part of a cut."""

    cut: Cut
    start: Register
    length: Register

    def units(self) -> Iterator[tuple[Register, int]]:
        """Emit a loop over its units. Yields each one's size, and its start within the run."""
        code, (total, unit, _) = self.start.code, self.cut
        whole = self.length / unit * unit
        if total >= unit:
            with code.when(whole > 0), code.count(0, whole, unit) as start:
                yield start, unit
        if total % unit:
            with code.when(whole < self.length):
                yield whole, total % unit


class Matrix(NamedTuple):
    """Where a matrix starts, and the elements between its rows and between its columns."""

    start: Register
    dtype: DType
    row: Any
    column: Any = 1

    def at(self, row: Any, column: Any = 0) -> Matrix:
        start = self.start.at(row * self.row, self.dtype).at(column * self.column, self.dtype)
        return self._replace(start=start)


def multiply(
    c: Matrix, a: Matrix, b: Matrix, shape: tuple[int, int], depth: Any, adds: Any
) -> None:
    """One tile of `c = a @ b`, or of `c += a @ b`. Its terms are summed before they are added."""
    code = c.start.code
    adds = adds if isinstance(adds, Register) else code.constant(adds, BOOL)
    tile = multiply_tile(code.module, c.dtype, *shape, True)
    code.run(tile, c.start, a.start, b.start, c.row, a.row, a.column, b.row, depth, adds)
