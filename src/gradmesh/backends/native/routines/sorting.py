"""Sorting and searching.

| Lines | Method |
| --- | --- |
| Short | A sorting network, with a line in each lane of the vectors |
| Long | NumPy's vectorised quicksort, called without Python |
| Long, for positions | That sort of words that hold a key's high bits and then its position |
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradmesh.backends.native.ir.expressions import Affine, Index, Node, constant, operation
from gradmesh.backends.native.ir.recipes import Recipe, Strided
from gradmesh.backends.native.ir.tensors import Formula, Tensor, View
from gradmesh.backends.native.llvm import libraries
from gradmesh.backends.native.llvm.writer import INT32, POINTER, Function, Register, Variable
from gradmesh.backends.native.lower import rules
from gradmesh.backends.native.lower.frame import Frame
from gradmesh.backends.native.math.floats import bits
from gradmesh.backends.native.math.operations import convert
from gradmesh.backends.native.routines.base import add_routine
from gradmesh.backends.native.routines.lanes import Batch, load_lanes, span, store_lanes
from gradmesh.backends.native.target import current_target
from gradmesh.ir import BOOL, INDEX, DType, Var
from gradmesh.ir.types import HALVES
from gradmesh.primitives.arrays.partition import Partition
from gradmesh.primitives.arrays.sorting import Search, Sort
from gradmesh.primitives.arrays.threefry import UINT64
from gradmesh.primitives.precision import real_dtype

# Beyond this length, a network's extra comparisons cost more than a call for each line.
LONGEST_NETWORK = 64
# Up to this length, its keys fit in the registers.
LONGEST_UNROLLED = 16


def _key(x: Register, merges_zeros: bool) -> Register:
    """A signed integer of at least 32 bits that is ordered as `x` is, with NaN last."""
    if x.dtype.kind != "f":
        if x.dtype.itemsize < 4:
            return convert(x, INT32)
        return bits(x) ^ int(np.iinfo(bits(x).dtype).min) if x.dtype.kind == "u" else x
    x = x + 0.0 if merges_zeros else x
    return _reflected(bits(x.differs(x).select(math.nan, x)))


def _reflected(word: Register) -> Register:
    """Negative floats' bits count the wrong way."""
    return (word < 0).select(word ^ int(np.iinfo(word.dtype).max), word)


def _from_key(key: Register, dtype: DType) -> Register:
    if dtype.kind == "f":
        return _reflected(key).cast("bitcast", dtype)
    return convert(key, dtype) if dtype.itemsize < 4 else _key(key.cast("bitcast", dtype), False)


def _network(length: int) -> Iterator[tuple[int, int]]:
    """Batcher's merge exchange (Knuth, "The Art of Computer Programming", 5.2.2 M)."""
    top = 1 << (length - 1).bit_length() >> 1
    for bit in (top >> n for n in range(top.bit_length())):
        reach, side, distance = top, 0, bit
        while reach >= bit:
            yield from ((i, i + distance) for i in range(length - distance) if i & bit == side)
            reach, side, distance = reach >> 1, bit, reach - bit


@dataclass(frozen=True)
class _Lines(Recipe):
    """`strides` are those of the operand and the result along a line."""

    length: int
    dtype: DType
    positions: bool
    strides: tuple[int, int]
    batch: Batch

    @property
    def tasks(self) -> int:
        return self.batch.tasks

    @property
    def work(self) -> int:
        return self.tasks * self.length * (8 + 3 * self.length.bit_length())

    @property
    def scratch_bytes(self) -> int:
        return self.length * self.batch.lanes * 16

    def write(self, code: Function, task: Register, scratch: Register, *arrays: Register) -> None:
        dtypes = self.dtype, INDEX if self.positions else self.dtype
        starts = list(map(Register.at, arrays, self.batch.offsets(task), dtypes))
        lanes, (step, target_step) = self.batch.lanes, self.batch.steps

        def read(position: Any) -> Register:
            place = starts[0].at(position * self.strides[0], dtypes[0])
            return load_lanes(place, self.dtype, lanes, step)

        def give(position: Any, x: Register) -> None:
            store_lanes(starts[1].at(position * self.strides[1], dtypes[1]), x, target_step)

        self._sort(code, scratch, read, give)

    def _sort(self, code: Function, scratch: Register, read: Any, give: Any) -> None:
        raise TypeError


class SortingNetwork(_Lines):
    def _sort(self, code: Function, scratch: Register, read: Any, give: Any) -> None:
        lanes, dtype = self.batch.lanes, INDEX if self.dtype.itemsize == 8 else INT32

        def slot(position: Any) -> Register:
            return scratch.at(position * lanes, dtype)

        for i in span(code, 0, self.length):
            slot(i).store(_key(read(i), merges_zeros=self.positions))
        if self.positions:
            return self._rank(code, slot, dtype, give)
        if self.length <= LONGEST_UNROLLED:
            keys = [slot(i).load(dtype, lanes) for i in range(self.length)]
            for i, j in _network(self.length):
                keys[i], keys[j] = (keys[i].intrinsic(end, keys[j]) for end in ("smin", "smax"))
            for i, key in enumerate(keys):
                give(i, _from_key(key, self.dtype))
            return None
        pairs = np.array(list(_network(self.length)), INT32)
        for number in span(code, 0, pairs.size, 2):
            ends = (code.table(pairs).at(number + n, INT32).load(INT32) for n in (0, 1))
            low, high = (slot(end.cast("zext", INDEX)) for end in ends)
            x, y = low.load(dtype, lanes), high.load(dtype, lanes)
            low.store(x.intrinsic("smin", y))
            high.store(x.intrinsic("smax", y))
        for i in span(code, 0, self.length):
            give(i, _from_key(slot(i).load(dtype, lanes), self.dtype))
        return None

    def _rank(self, code: Function, slot: Any, dtype: DType, give: Any) -> None:
        """An element's place is the number of those that go before it."""
        lanes, rank = self.batch.lanes, Variable(code, dtype, self.batch.lanes)
        for i in span(code, 0, self.length):
            own = slot(i).load(dtype, lanes)
            rank.set(convert(i, dtype).splat(lanes))
            for j in span(code, 0, i):
                rank.set(rank.get() + (slot(j).load(dtype, lanes) > own).cast("sext", dtype))
            for j in span(code, i + 1, self.length):
                rank.set(rank.get() - (slot(j).load(dtype, lanes) < own).cast("sext", dtype))
            for lane in range(lanes):
                place = slot(convert(rank.get().lane(lane), INDEX) + self.length)
                place.at(lane, dtype).store(convert(i, dtype))
        for i in span(code, 0, self.length):
            give(i, convert(slot(i + self.length).load(dtype, lanes), INDEX))


def _call(library: libraries.Library, dtype: DType, *arguments: Any) -> None:
    code = arguments[0].code
    code.call(libraries.symbol(library, dtype.name), [*arguments, code.constant(0, POINTER)], INT32)


class Quicksort(_Lines):
    @property
    def scratch_bytes(self) -> int:
        return self.length * (self.dtype.itemsize + 8 * self.positions) + 8

    def _sort(self, code: Function, scratch: Register, read: Any, give: Any) -> None:
        if self.positions:
            by_words = self.dtype.kind != "c" and self.length <= 2**32
            return (self._by_words if by_words else self._by_merging)(code, scratch, read, give)
        for i in span(code, 0, self.length):
            scratch.at(i, self.dtype).store(read(i))
        _call("sort", self.dtype, scratch, self.length)
        for i in span(code, 0, self.length):
            give(i, scratch.at(i, self.dtype).load(self.dtype))
        return None

    def _by_merging(self, code: Function, scratch: Register, read: Any, give: Any) -> None:
        values = scratch.at(self.length, INDEX)
        for i in span(code, 0, self.length):
            scratch.at(i, INDEX).store(i)
            values.at(i, self.dtype).store(read(i))
        _call("argsort", self.dtype, values, scratch, self.length)
        for i in span(code, 0, self.length):
            give(i, scratch.at(i, INDEX).load())

    def _by_words(self, code: Function, words: Register, read: Any, give: Any) -> None:
        width = (self.length - 1).bit_length()
        mask, is_wide = (1 << width) - 1, self.dtype.itemsize == 8

        def key(position: Register) -> Register:
            return convert(_key(read(position), merges_zeros=True), INDEX)

        def word(position: Any) -> Register:
            return words.at(position, INDEX).load(UINT64)

        least, most = Variable(code, INDEX), Variable(code, INDEX)
        least.set(np.iinfo(INDEX).max)
        most.set(np.iinfo(INDEX).min)
        for i in span(code, 0, self.length):
            words.at(i, INDEX).store(own := key(i))
            least.set(own.intrinsic("smin", least.get()))
            most.set(own.intrinsic("smax", most.get()))
        spare = code.call("llvm.ctlz", [most.get() - least.get(), code.constant(0, BOOL)], INDEX)
        dropped = (width - spare).intrinsic("smax", 0).cast("bitcast", UINT64)
        for i in span(code, 0, self.length):
            words.at(i, INDEX).store((word(i) - least.get()) >> dropped << width | i)
        _call("sort", UINT64, words, self.length)
        # Runs that agree in their high bits are sorted again by the others.
        start = Variable(code, INDEX)
        start.set(0)
        for stop in span(code, 1, self.length + 1 if is_wide else 0):
            first = start.get()
            with code.when(stop.equals(self.length) | ((word(stop) ^ word(first)) > mask)):
                with code.when((stop - first > 1) & dropped.differs(0), rarely=True):
                    for i in span(code, first, stop):
                        position = word(i) & mask
                        low = (key(position) - least.get()) & mask
                        words.at(i, INDEX).store(low << width | position)
                    _call("sort", UINT64, words.at(first, INDEX), stop - first)
                start.set(stop)
        for i in span(code, 0, self.length):
            give(i, word(i) & mask)


@rules.lower.register
def _sort(op: Sort, frame: Frame, result: Var, x: Tensor) -> Tensor | None:
    if x.dtype in HALVES:
        return None
    length, source, target = x.shape[op.axis], frame.view(x), frame.place_for(result)

    def others(own: View) -> Strided:
        shape, strides = (row[: op.axis] + row[op.axis + 1 :] for row in (own.shape, own.strides))
        return Strided(shape, strides, own.dtype)

    is_short = length <= LONGEST_NETWORK and x.dtype.kind != "c"
    lanes = current_target().vector_bytes // max(4, x.dtype.itemsize) if is_short else 1
    batch = Batch.of([others(source), others(target)], result.ndim - 1, lanes)
    strides = source.strides[op.axis], target.strides[op.axis]
    method = SortingNetwork if is_short and batch.lanes * 16 >= length else Quicksort
    if method is Quicksort:
        batch = Batch.of([others(source), others(target)], result.ndim - 1, 1)
    add_routine(frame, method(length, x.dtype, op.positions, strides, batch), [source], [target])
    return target


@rules.lower.register
def _partition(op: Partition, frame: Frame, result: Var, x: Tensor) -> Tensor | None:
    """A short line is sorted in less time than a call to NumPy takes."""
    if x.shape[-1] > LONGEST_NETWORK:
        return None
    return _sort(Sort(result.ndim - 1, op.positions), frame, result, x)


def _precedes(x: Node, y: Node) -> Node:
    """In NumPy's order, which has NaN last and compares complex numbers by their parts."""
    if x.dtype.kind == "c":
        part = real_dtype(x.dtype)
        a, c, b, d = (Node(name, part, [z]) for name in ("convert", "imag") for z in (x, y))
        p, q = (
            operation("add", _nan_weight(re, 2), _nan_weight(im, 1)) for re, im in ((a, b), (c, d))
        )
        by_parts = operation("where", _precedes(c, a), constant(False, BOOL), _precedes(b, d))
        by_parts = operation("bitwise_or", _precedes(a, c), by_parts)
        return operation("where", operation("equal", p, q), by_parts, operation("less", p, q))
    if x.dtype.kind != "f":
        return operation("less", x, y)
    is_last = operation("bitwise_and", operation("not_equal", y, y), operation("equal", x, x))
    return operation("bitwise_or", operation("less", x, y), is_last)


def _nan_weight(x: Node, weight: int) -> Node:
    return operation("where", operation("not_equal", x, x), constant(weight), constant(0))


@rules.lower.register
def _search(op: Search, frame: Frame, result: Var, ordered: Tensor, x: Tensor) -> Tensor | None:
    if x.dtype in HALVES:
        return None
    table = frame.view(ordered)

    def element(index: Index) -> Node:
        """A binary search with no branches, so that the lanes wait for memory together."""
        value, passed, remaining = x.at(index), constant(0), table.shape[0]
        while remaining:
            step = (remaining + 1) // 2
            offset = operation("multiply", passed, constant(table.strides[0]))
            probe = table.at((Affine(step - 1),), (offset, constant(True, BOOL)))
            further = operation("add", passed, constant(step))
            if op.side == "left":
                passed = operation("where", _precedes(probe, value), further, passed)
            else:
                passed = operation("where", _precedes(value, probe), passed, further)
            remaining -= step
        return passed

    return Formula(result.shape, INDEX, element, [table, x], 12 * table.shape[0].bit_length())
