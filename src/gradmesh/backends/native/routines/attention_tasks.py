"""Attention in blocks that stay in the cache (Dao et al., 2022).

Vectors run along the queries. So a softmax needs no sum across lanes, and the keys and values are
read as they are stored, one factor at a time. Only the queries and the results are transposed.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gradmesh.backends.native.emit.tiles import copy_row, pieces, transposer
from gradmesh.backends.native.ir.recipes import Recipe, Strided
from gradmesh.backends.native.llvm.writer import INT32, Function, Register, Variable
from gradmesh.backends.native.math import exponentials, floats
from gradmesh.backends.native.routines.base import unravel
from gradmesh.backends.native.routines.panels import Matrix, multiply, panel_width, tile_height
from gradmesh.backends.native.target import current_target
from gradmesh.ir import BOOL, DType, Shape

# The keys of one block: a multiple of every tile's height. Those beyond a diagonal are waste.
KEYS = 48
# The gradient takes this many queries at once, which are the terms of its products for the keys.
QUERIES = 64


def _decay(x: Register) -> Register:
    """`exp(x)` where that is about 1 at most. Subnormal results, which are slow, are 0."""
    whole, n = floats.nearest_multiple(x, math.log(2))
    high, low = exponentials.ln2(x.dtype)
    r = floats.fma(whole, -low, floats.fma(whole, -high, x))
    scale = floats.power_of_two(n, x.dtype)
    result = floats.fma(floats.fma(r * r, exponentials.EXP_TAIL(r), r), scale, scale)
    return (x < (np.finfo(x.dtype).minexp + 1) * math.log(2)).select(0, result)


class _Scratch:
    """Hands out parts of a task's memory. Without any, it only counts them."""

    def __init__(self, dtype: DType, start: Any = None) -> None:
        self._dtype, self._start, self.nbytes = dtype, start, 0

    def matrix(self, rows: int, columns: int) -> Matrix:
        start: Any = self._start if self._start is None else self._start.at(self.nbytes)
        self.nbytes += -(-rows * columns * self._dtype.itemsize // 64) * 64
        return Matrix(start, self._dtype, columns)


@dataclass(frozen=True)
class _Attending(Recipe):
    """Rows are consecutive. So are the mask's queries, padded to a multiple of `QUERIES`."""

    scale: float
    diagonal: int | None
    q: Strided
    k: Strided
    v: Strided
    result: Strided
    mask: Strided | None

    @property
    def dtype(self) -> DType:
        return self.v.dtype

    @cached_property
    def lanes(self) -> int:
        return current_target().lanes(self.dtype)

    @cached_property
    def columns(self) -> int:
        """The queries of one panel."""
        width = panel_width(self.dtype, self.q.shape[-2])
        return 1 << (width - 1).bit_length()

    @property
    def work(self) -> int:
        scores = math.prod(self.q.shape[:-2]) * max(self.lanes, self.q.shape[-2]) * self.k.shape[-2]
        return scores * (self.q.shape[-1] + self.v.shape[-1] + 20) // self.lanes + self.tasks

    @property
    def scratch_bytes(self) -> int:
        self._buffers(scratch := _Scratch(self.dtype))
        return scratch.nbytes

    def _buffers(self, scratch: _Scratch) -> list[Matrix]:
        raise TypeError

    def _padded(self, length: int) -> int:
        return -(-length // self.lanes) * self.lanes

    def _rows(self, x: Strided, pointer: Register, *index: Any) -> Matrix:
        return Matrix(x.at(pointer, *index), x.dtype, x.strides[-2])

    def _load(self, x: Matrix, row: Any, column: Any = 0) -> Register:
        return x.at(row, column).start.load(x.dtype, self.lanes)

    def _transpose(
        self, target: Matrix, source: Matrix, rows: Any, length: int, width: int
    ) -> None:
        """The source's rows, of which the last repeats, become the target's `width` columns."""
        code = target.start.code
        rows = rows if isinstance(rows, Register) else code.constant(rows)
        with code.count(0, width, self.lanes) as top:
            first = (rows > top).select(top, rows - 1)
            places = target.at(0, top).start, source.at(first).start
            name = transposer(code.module, source.dtype, length)
            code.run(name, *places, target.row, source.row, rows - first)

    def _store_transposed(
        self, target: Matrix, source: Matrix, spare: Matrix, count: Register, shape: Shape
    ) -> None:
        """The first `count` columns of a source of this shape become the target's rows."""
        self._transpose(spare, source, shape[0], shape[1], self._padded(shape[0]))
        with count.code.count(0, count) as row:
            copy_row(target.at(row).start, spare.at(row).start, self.dtype, shape[0])

    def _multiply(
        self, c: Matrix, a: Matrix, b: Matrix, shape: Shape, depth: Any, adds: bool
    ) -> None:
        code, columns = c.start.code, panel_width(self.dtype, shape[1])
        for top, height in pieces(code, shape[0], tile_height(self.dtype, columns)):
            for left, width in pieces(code, shape[1], columns):
                multiply(c.at(top, left), a.at(top), b.at(0, left), (height, width), depth, adds)

    def _mask_at(self, mask: Matrix, key: Any, query: Any) -> Register:
        place = mask.at(key, query).start
        return place.load(mask.dtype, self.lanes if mask.column else 1).splat(self.lanes)

    def _mask(self, pointers: list[Register], *index: Any) -> Matrix | None:
        """With a row for each key."""
        own = self.mask
        return own and Matrix(own.at(pointers[0], *index), own.dtype, *own.strides[:-3:-1])

    @contextmanager
    def _if_seen(
        self, mask: Matrix | None, keys: tuple[Register, int], queries: tuple[Register, int]
    ) -> Iterator[None]:
        """Skip a block of keys that none of these queries may see."""
        (key, count), (query, width) = keys, queries
        code, last = key.code, query + (width - 1 + (self.diagonal or 0))
        with nullcontext() if self.diagonal is None else code.when(key <= last):
            if mask is None:
                yield
                return
            seen = Variable(code, BOOL, self.lanes)
            seen.set(False)
            with code.count(0, count) as row:
                for left in range(0, width if mask.column else 1, self.lanes):
                    entries = self._mask_at(mask, key + row, query + left)
                    seen.set(
                        seen.get() | (entries if mask.dtype == BOOL else entries.differs(-np.inf))
                    )
            with code.when(seen.get().any()):
                yield

    def _score(
        self, product: Register, mask: Matrix | None, key: Register, query: Register
    ) -> Register:
        """From a vector of products to scores. `query` is that of the first lane."""
        score = product * self.scale
        if mask is not None:
            entries = self._mask_at(mask, key, query)
            score = entries.select(score, -np.inf) if mask.dtype == BOOL else score + entries
        if self.diagonal is None:
            return score
        lanes = key.code.vector(range(self.lanes), INT32)
        first = (key - query - self.diagonal).cast("trunc", INT32).splat(self.lanes)
        return (lanes < first).select(-np.inf, score)

    def _fill(self, x: Matrix, rows: Any, length: int) -> None:
        code = x.start.code
        with code.count(0, rows) as row:
            for left, size in pieces(code, length, self.lanes):
                x.at(row, left).start.store(code.constant(0, self.dtype, self.lanes), size)

    def _count(self, first: Register, most: int) -> Register:
        """How many of the queries from `first` exist."""
        left = self.q.shape[-2] - first
        return (left < most).select(left, most)


@dataclass(frozen=True)
class Attend(_Attending):
    """`(q, k, v, mask)` to the result and the `logsumexp`. A task takes a panel of queries."""

    @property
    def _grid(self) -> Shape:
        return *self.q.shape[:-2], -(-self.q.shape[-2] // self.columns)

    @property
    def tasks(self) -> int:
        return math.prod(self._grid)

    def _buffers(self, scratch: _Scratch) -> list[Matrix]:
        width, columns = self.v.shape[-1], self.columns
        shapes = (self.q.shape[-1], columns), (2 * KEYS, columns), (width, columns)
        return [scratch.matrix(*shape) for shape in (*shapes, (columns, self._padded(width)))]

    def write(self, code: Function, task: Register, scratch: Register, *arrays: Register) -> None:
        q, k, v, *given, result, logsumexp = arrays
        *batch, head, number = unravel(task, self._grid)
        # Early panels see few keys, so they alternate with late ones to even out the cores' work.
        panel = (number % 2).equals(0).select(number / 2, self._grid[-1] - 1 - number / 2)
        first, dtype, columns = panel * self.columns, self.dtype, self.columns
        count, (depth, width) = self._count(first, columns), (self.q.shape[-1], self.v.shape[-1])
        queries, scores, sums, spare = self._buffers(_Scratch(dtype, scratch))
        keys, values = self._rows(self.k, k, *batch), self._rows(self.v, v, *batch)
        mask, lefts = self._mask(given, *batch, head), range(0, columns, self.lanes)
        self._transpose(queries, self._rows(self.q, q, *batch, head, first), count, depth, columns)
        self._fill(sums, width, columns)
        peaks, totals, parts = (
            {x: Variable(code, dtype, self.lanes) for x in lefts} for _ in range(3)
        )
        for left in lefts:
            peaks[left].set(-np.inf)
            totals[left].set(0)

        def rescale(factors: dict[int, Register]) -> None:
            with code.count(0, width) as row:
                for left, factor in factors.items():
                    sums.at(row, left).start.store(self._load(sums, row, left) * factor)

        def shifts() -> dict[int, Register]:
            return {
                x: peak.get().equals(-np.inf).select(0, peak.get()) for x, peak in peaks.items()
            }

        for start, size in pieces(code, self.k.shape[-2], KEYS * (1 + (self.diagonal is None))):
            with self._if_seen(mask, (start, size), (first, columns)):
                self._multiply(scores, keys.at(start), queries, (size, columns), depth, False)
                before = {left: peak.get() for left, peak in peaks.items()}
                with code.count(0, size) as row:
                    for left, peak in peaks.items():
                        score = self._load(scores, row, left)
                        score = self._score(score, mask, start + row, first + left)
                        scores.at(row, left).start.store(score)
                        peak.set((peak.get() < score).select(score, peak.get()))
                shift = shifts()
                for part in parts.values():
                    part.set(0)
                with code.count(0, size) as row:
                    for left, part in parts.items():
                        weight = _decay(self._load(scores, row, left) - shift[left])
                        scores.at(row, left).start.store(weight)
                        part.set(part.get() + weight)
                fades = {left: _decay(before[left] - shift[left]) for left in lefts}
                for left, total in totals.items():
                    total.set(total.get() * fades[left] + parts[left].get())
                rescale(fades)
                across = Matrix(values.at(start).start, dtype, 1, values.row)
                self._multiply(sums, across, scores, (width, columns), size, True)
        divisors = {x: total.get().equals(0).select(1, total.get()) for x, total in totals.items()}
        rescale({left: 1 / divisor for left, divisor in divisors.items()})
        target = self._rows(self.result, result, *batch, head, first)
        self._store_transposed(target, sums, spare, count, (width, columns))
        for left, shift_ in shifts().items():
            scores.at(0, left).start.store(shift_ + exponentials.log(divisors[left]))
        logsumexp = logsumexp.at(task / self._grid[-1] * self.q.shape[-2] + first, dtype)
        with code.count(0, count) as lane:
            logsumexp.at(lane, dtype).store(scores.at(0, lane).start.load(dtype))


@dataclass(frozen=True)
class AttendBackward(_Attending):
    """`(q, k, v, seed, logsumexp, mean, mask)` to `dq`, which lies as `result` says, `dk` and `dv`.

    A task takes every `parts`-th block of the queries that share some keys. So `dk` and `dv`, which
    are row-major, have a first axis of `parts` terms.
    """

    seed: Strided
    parts: int

    @property
    def tasks(self) -> int:
        return self.parts * math.prod(self.k.shape[:-2])

    @property
    def work(self) -> int:
        return super().work * 5 // 2

    @property
    def block(self) -> int:
        return min(QUERIES, -(-self.q.shape[-2] // self.columns) * self.columns)

    def _buffers(self, scratch: _Scratch) -> list[Matrix]:
        depth, width, block = self.q.shape[-1], self.v.shape[-1], self.block
        shapes = [(depth, block), (width, block), (depth, block), (KEYS, block), (KEYS, block)]
        shapes += [(block, self._padded(depth)), (block, self._padded(width)), (2, block)]
        return [scratch.matrix(*shape) for shape in shapes]

    def write(self, code: Function, task: Register, scratch: Register, *arrays: Register) -> None:
        q, k, v, seed, logsumexp, mean, *given, dq, dk, dv = arrays
        *batch, part = unravel(task, [*self.k.shape[:-2], self.parts])
        (heads, length, depth), (total, width) = self.q.shape[-3:], self.v.shape[-2:]
        dtype, block, columns, blocks = (
            self.dtype,
            self.block,
            self.columns,
            -(-length // self.block),
        )
        buffers = self._buffers(_Scratch(dtype, scratch))
        queries, seeds, sums, weights, slopes, query_rows, seed_rows, statistics = buffers
        keys, values = self._rows(self.k, k, *batch), self._rows(self.v, v, *batch)
        own = (part * (self.tasks // self.parts) + task / self.parts) * total
        key_sums, value_sums = Matrix(dk, dtype, depth).at(own), Matrix(dv, dtype, width).at(own)
        self._fill(key_sums, total, depth)
        self._fill(value_sums, total, width)
        with code.count(0, heads * blocks - part, self.parts) as number:
            head, first = unravel(number + part, [heads, blocks])
            first *= block
            count, mask = self._count(first, block), self._mask(given, *batch, head)
            for x, pointer, turned, rows in (
                (self.q, q, queries, query_rows),
                (self.seed, seed, seeds, seed_rows),
            ):
                source = self._rows(x, pointer, *batch, head, first)
                self._transpose(turned, source, count, x.shape[-1], block)
                with code.count(0, count) as row:
                    copy_row(rows.at(row).start, source.at(row).start, x.dtype, x.shape[-1])
            with code.count(0, block) as query:
                place = (task / self.parts * heads + head) * length + first
                place += (query < count).select(query, count - 1)
                for line, pointer in enumerate((logsumexp, mean)):
                    statistics.at(line, query).start.store(pointer.at(place, dtype).load(dtype))
            self._fill(sums, depth, block)
            for start, size in pieces(code, total, KEYS):
                with self._if_seen(mask, (start, size), (first, block)):
                    with code.count(0, count, columns) as left:
                        here, there, shape = (
                            weights.at(0, left),
                            slopes.at(0, left),
                            (size, columns),
                        )
                        self._multiply(
                            here, keys.at(start), queries.at(0, left), shape, depth, False
                        )
                        self._multiply(
                            there, values.at(start), seeds.at(0, left), shape, width, False
                        )
                        with code.count(0, size) as row:
                            for lane in range(0, columns, self.lanes):
                                shift, middle = (
                                    self._load(statistics, n, left + lane) for n in (0, 1)
                                )
                                score = self._load(here, row, lane)
                                score = self._score(score, mask, start + row, first + left + lane)
                                here.at(row, lane).start.store(weight := _decay(score - shift))
                                slope = (self._load(there, row, lane) - middle) * self.scale
                                there.at(row, lane).start.store(weight * slope)
                        across = Matrix(keys.at(start).start, dtype, 1, keys.row)
                        self._multiply(
                            sums.at(0, left), across, there, (depth, columns), size, True
                        )
                    self._multiply(
                        key_sums.at(start), slopes, query_rows, (size, depth), count, True
                    )
                    self._multiply(
                        value_sums.at(start), weights, seed_rows, (size, width), count, True
                    )
            target = self._rows(self.result, dq, *batch, head, first)
            self._store_transposed(target, sums, query_rows, count, (depth, block))
