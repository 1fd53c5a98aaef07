"""The best of each row, by a heap of those so far. Most vectors hold none that beats its worst."""

import math
from dataclasses import dataclass

import numpy as np

from gradmesh.backends.native.emit.tiles import pieces, shared
from gradmesh.backends.native.ir.recipes import Recipe, Strided
from gradmesh.backends.native.ir.tensors import Tensor
from gradmesh.backends.native.llvm.writer import POINTER, Function, Module, Register, Variable
from gradmesh.backends.native.lower import rules
from gradmesh.backends.native.lower.frame import Frame
from gradmesh.backends.native.lower.operands import in_rows, stored
from gradmesh.backends.native.routines.base import add_routine, unravel
from gradmesh.backends.native.target import current_target
from gradmesh.ir import INDEX, Var
from gradmesh.primitives.arrays.top_k import TopK

# An entry of the heap is a rank and a position.
type Entry = tuple[Register, Register]
ENTRY_BYTES = 16


def _read(heap: Register, slot: Register | int) -> Entry:
    entry = heap.at(slot * ENTRY_BYTES)
    return entry.load(), entry.at(1, INDEX).load()


def _write(heap: Register, slot: Register, entry: Entry) -> None:
    for number, word in enumerate(entry):
        heap.at(slot * ENTRY_BYTES).at(number, INDEX).store(word)


def _is_worse(a: Entry, b: Entry) -> Register:
    return (a[0] < b[0]) | (a[0].equals(b[0]) & (a[1] > b[1]))


@shared
def _replacer(module: Module) -> str:
    """Put an entry in place of the worst, which is the root, of a heap of some size."""
    code = Function(module, POINTER, INDEX, INDEX, INDEX)
    heap, size, rank, position = code.parameters
    hole = Variable(code, INDEX)
    hole.set(0)
    with code.forever() as leave:
        left = hole.get() * 2 + 1
        with code.when(left >= size):
            code.leave(leave)
        right = (left + 1 < size).select(left + 1, left)
        child = _is_worse(_read(heap, right), _read(heap, left)).select(right, left)
        with code.when(_is_worse((rank, position), entry := _read(heap, child))):
            code.leave(leave)
        _write(heap, hole.get(), entry)
        hole.set(child)
    _write(heap, hole.get(), (rank, position))
    return code.finish()


@dataclass(frozen=True)
class Select(Recipe):
    """Each task takes one row."""

    largest: bool
    x: Strided
    positions: Strided

    @property
    def tasks(self) -> int:
        return math.prod(self.x.shape[:-1])

    @property
    def work(self) -> int:
        length, count = self.x.shape[-1], self.positions.shape[-1]
        return self.tasks * (length + 16 * count * length.bit_length())

    @property
    def scratch_bytes(self) -> int:
        return self.positions.shape[-1] * ENTRY_BYTES

    def _ranks(self, x: Register) -> Register:
        """See `TopK.ranks`."""
        signed = np.iinfo(f"i{x.dtype.itemsize}")
        ranks = x.cast("bitcast", signed.dtype)
        if x.dtype.kind == "f":
            ranks = (ranks < 0).select(-(ranks & signed.max), ranks)
        elif x.dtype.kind == "u":
            ranks = ranks ^ signed.min
        return x.differs(x).select(signed.min, ranks if self.largest else ~ranks)

    def write(self, code: Function, task: Register, heap: Register, *arrays: Register) -> None:
        index, dtype, count = (
            unravel(task, self.x.shape[:-1]),
            self.x.dtype,
            self.positions.shape[-1],
        )
        row, positions = self.x.at(arrays[0], *index), self.positions.at(arrays[1], *index)
        replace, width = _replacer(code.module), 2 * current_target().lanes(dtype)
        with code.count(0, count) as slot:
            # These are worse than any element, so the first elements replace them.
            _write(heap, slot, (code.constant(np.iinfo(INDEX).min), slot + self.x.shape[-1]))
        for start, size in pieces(code, self.x.shape[-1], width):
            vector = row.at(start, dtype).load(dtype, width, code.first_lanes(size, width))
            ranks = self._ranks(vector)
            worst = _read(heap, 0)[0].cast("trunc", ranks.dtype).splat(width)
            with code.when((ranks > worst).any() | (start < count)), code.count(0, size) as lane:
                rank = self._ranks(row.at(start + lane, dtype).load(dtype)).cast("sext", INDEX)
                with code.when(_is_worse(_read(heap, 0), (rank, start + lane))):
                    code.run(replace, heap, count, rank, start + lane)
        with code.count(0, count) as taken:
            last = count - 1 - taken
            positions.at(last, INDEX).store(_read(heap, 0)[1])
            code.run(replace, heap, last, *_read(heap, last))


@rules.lower.register
def _top_k(op: TopK, frame: Frame, result: Var, x: Tensor) -> Tensor:
    rows, positions = stored(frame, x), in_rows(frame, result)
    recipe = Select(op.largest, Strided.of(rows), Strided.of(positions))
    add_routine(frame, recipe, [rows], [positions])
    return positions
