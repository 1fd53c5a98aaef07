"""Convolution as a product whose right operand is unfolded while it is packed.

    y[o, p] = sum of w[o, (i, k)] * x[i, tap k of p]

Vectors run along the windows `p`, so the filters are read as they are stored. A task unfolds only
what fits in the second cache (Goto and van de Geijn, 2008).
"""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gradmesh.backends.native.emit.tiles import pieces, shared, transposer
from gradmesh.backends.native.ir.recipes import Recipe, Strided
from gradmesh.backends.native.llvm.writer import (
    INT32,
    POINTER,
    Function,
    Module,
    Register,
    Variable,
)
from gradmesh.backends.native.routines.base import unravel
from gradmesh.backends.native.routines.panels import (
    Cut,
    Matrix,
    finer_by,
    multiply,
    panel_width,
    tile_height,
)
from gradmesh.backends.native.target import current_target
from gradmesh.ir import BOOL, INDEX, DType, Shape
from gradmesh.primitives.neural.sliding import Slide

# The terms that a tile sums at once: enough to repay loading and storing it.
DEPTH = 256
# The processor fetches ahead along about this many rows at once.
STREAMS = 32
# With this many filters, a task's arithmetic is thirty times the work of unfolding.
ENOUGH_FILTERS = 128
# The filters' gradient is summed in up to this many pieces, whatever the cores, so that its bits
# depend on the shapes alone. A piece has enough windows to repay adding it to the others.
MOST_PIECES, PIECE_WINDOWS = 32, 4 * DEPTH


def _masked(source: Register, dtype: DType, step: int, mask: Register) -> Register:
    """Elements 1 or 2 apart."""
    width = mask.lanes
    if step == 1:
        return source.load(dtype, width, mask)
    none = source.code.constant(False, BOOL, width)
    spread = [
        mask.shuffle([first + n // 2 + n % 2 * width for n in range(width)], none)
        for first in (0, width // 2)
    ]
    low, high = (source.at(n * width, dtype).load(dtype, width, spread[n]) for n in (0, 1))
    return low.shuffle(range(0, 2 * width, 2), high)


@shared
def _unfolder(
    module: Module, dtype: DType, slides: tuple[Slide, ...], strides: Shape, row: int
) -> str:
    """Copy a vector of windows to one row for each channel and tap, with zeros outside the image.

    It takes the target, the image, the first window's number and the number of channels. `strides`
    are those of the image's channels and space.
    """
    code = Function(module, POINTER, POINTER, INDEX, INDEX)
    target, image, first, channels = code.parameters
    width, taps = current_target().lanes(dtype), math.prod(s.size for s in slides)
    span = sum((s.length + s.reach) * abs(n) for s, n in zip(slides, strides[1:], strict=True))
    signed = INT32 if span < 2**30 else INDEX
    unsigned = np.dtype(f"u{signed.itemsize}")
    lane = code.vector(range(width), signed)
    numbers = (first.cast("trunc", signed).splat(width) + lane).cast("", unsigned)
    exists, step = numbers < math.prod(s.count for s in slides), slides[-1].stride * strides[-1]
    windows = zip(unravel(numbers, [s.count for s in slides]), slides, strict=True)
    corners = [p.cast("", signed) * s.stride - s.before for p, s in windows]
    offsets = sum(map(Register.__mul__, corners, strides[1:]), lane.like(0))

    def copy(lanes: Register, start: Register | None, is_first: bool) -> None:
        """Some lanes, which lie `step` apart from a start, or else anywhere."""
        with ExitStack() as loops:
            inside, tap, shift = lanes, code.constant(0), code.constant(0)
            for s, stride, corner in zip(slides, strides[1:], corners, strict=True):
                k = loops.enter_context(code.count(0, s.size))
                place = corner + (k * s.dilation).cast("trunc", signed).splat(width)
                inside &= place.cast("", unsigned) < s.length
                tap, shift = tap * s.size + k, shift + k * (s.dilation * stride)
            channel = loops.enter_context(code.count(0, channels))
            into = target.at((channel * taps + tap) * row, dtype)
            source = image.at(channel * strides[0] + shift, dtype)
            if start is None:
                vector = source.at(offsets.cast("sext", INDEX), dtype).load(dtype, width, inside)
            else:
                vector = _masked(source.at(start, dtype), dtype, step, inside)
            into.store(vector if is_first else lanes.select(vector, into.load(dtype, width)))

    if step not in (1, 2):
        copy(exists, None, True)
        return code.finish()
    # Lanes in one row of the image share a start, and so their loads.
    starts, left = offsets - lane * step, Variable(code, BOOL, width)

    def next_row(wanted: Register, is_first: bool) -> None:
        candidates = wanted.select(starts, np.iinfo(signed).max)
        start = code.call("llvm.vector.reduce.smin", [candidates], signed)
        lanes = wanted & starts.equals(start.splat(width))
        copy(lanes, start.cast("sext", INDEX), is_first)
        left.set(wanted & ~lanes)

    next_row(exists, True)
    with code.forever() as leave:
        with code.when(~left.get().any()):
            code.leave(leave)
        next_row(left.get(), False)
    return code.finish()


@dataclass(frozen=True)
class _Unfolding(Recipe):
    """The arrays are `(images, groups, channels, *space)`, `(images, groups, filters, windows)` and
    `(groups, filters, channels and taps)`. Windows are consecutive."""

    slides: tuple[Slide, ...]
    x: Strided
    y: Strided
    w: Strided

    @cached_property
    def taps(self) -> int:
        return math.prod(slide.size for slide in self.slides)

    @property
    def lanes(self) -> int:
        return current_target().lanes(self.y.dtype)

    @property
    def work(self) -> int:
        return math.prod(self.y.shape) * self.w.shape[-1] // self.lanes + self.tasks

    @property
    def cached_elements(self) -> int:
        """The most that a task packs at once, which leaves room for the rows that stream past."""
        return current_target().second_cache_bytes * 2 // 5 // self.y.dtype.itemsize

    def unfold(self, target: Matrix, image: Register, window: Register, channels: Any) -> None:
        code = window.code
        name = _unfolder(code.module, target.dtype, self.slides, self.x.strides[2:], target.row)
        code.run(name, target.start, image, window, channels)


@dataclass(frozen=True)
class Convolve(_Unfolding):
    """`(x, w)` to `y`. A task makes some filters' results for some windows."""

    @cached_property
    def channels(self) -> int:
        """How many are unfolded at once."""
        total = self.x.shape[2]
        return -(-total // -(-total // max(1, DEPTH // self.taps)))

    @cached_property
    def cuts(self) -> tuple[Cut, Cut]:
        """Those of the windows and of the filters."""
        images, groups, filters, windows = self.y.shape
        columns = panel_width(self.y.dtype, windows)
        panels = max(1, self.cached_elements // (max(DEPTH, self.taps) * columns))
        blocks = -(-windows // (panels * columns))
        finer = finer_by(images * groups * blocks)
        bands = finer if filters >= ENOUGH_FILTERS * finer or windows < 4 * columns * finer else 1
        return (
            Cut.of(windows, columns, blocks * finer // bands),
            Cut.of(filters, tile_height(self.y.dtype, columns), bands),
        )

    @property
    def _grid(self) -> Shape:
        return *self.y.shape[:2], *(cut.parts for cut in self.cuts)

    @property
    def tasks(self) -> int:
        return math.prod(self._grid)

    @property
    def scratch_bytes(self) -> int:
        return self.channels * self.taps * self.cuts[0].longest * self.y.dtype.itemsize

    def write(self, code: Function, task: Register, scratch: Register, *arrays: Register) -> None:
        (x, w, y), dtype, taps = arrays, self.y.dtype, self.taps
        image, group, *parts = unravel(task, self._grid)
        windows, filters = map(Cut.run, self.cuts, parts)
        columns = windows.cut.unit
        results = Matrix(self.y.at(y, image, group), dtype, self.y.strides[2])
        results = results.at(filters.start, windows.start)
        weights = Matrix(self.w.at(w, group), dtype, *self.w.strides[1:]).at(filters.start)
        for channel, count in pieces(code, self.x.shape[2], self.channels):
            depth = count * taps

            def panel(left: Register, row: Register, depth: int = depth) -> Matrix:
                start = scratch.at((left - left % columns) * depth, dtype)
                return Matrix(start, dtype, columns).at(row, left % columns)

            for first, few in pieces(code, count, STREAMS):
                source = self.x.at(x, image, group, channel + first)
                with code.count(0, windows.length, self.lanes) as left:
                    self.unfold(panel(left, first * taps), source, windows.start + left, few)
            for first, terms in pieces(code, depth, DEPTH):
                inner = channel * taps + first
                for top, height in filters.units():
                    for left, width in windows.units():
                        operands = weights.at(top, inner), panel(left, first)
                        multiply(
                            results.at(top, left), *operands, (height, width), terms, inner > 0
                        )


@dataclass(frozen=True)
class FilterGradient(_Unfolding):
    """`(x, y)` to terms of `w`, which has a first axis for the pieces of the sum over windows.

    Vectors run along the channels and taps, so what is unfolded is also transposed.
    """

    @staticmethod
    def sum_pieces(y: Shape, depth: int) -> int:
        images, groups, _, windows = y
        wanted = -(-MOST_PIECES // (groups * -(-depth // DEPTH)))
        most = max(1, min(wanted, images * windows // PIECE_WINDOWS))
        return 1 << most.bit_length() - 1

    @cached_property
    def columns(self) -> int:
        return panel_width(self.y.dtype, self.w.shape[-1])

    @cached_property
    def channels(self) -> int:
        """How many a task takes. If it can, it fills whole panels."""
        unit = self.columns // math.gcd(self.columns, self.taps)
        most = max(1, DEPTH * 3 // 4 // self.taps)
        return min(self.x.shape[2], most - most % unit if unit <= most else most)

    @cached_property
    def padded(self) -> int:
        return -(-self.channels * self.taps // self.columns) * self.columns

    @cached_property
    def depth(self) -> int:
        """How many windows are unfolded at once."""
        most = min(DEPTH, max(1, DEPTH * DEPTH // self.padded // 16) * 16)
        windows = self.y.shape[3]
        return -(-windows // -(-windows // most) // 16) * 16

    @cached_property
    def runs(self) -> Cut:
        """The runs of `depth` windows, over all the images."""
        return Cut(self.y.shape[0] * -(-self.y.shape[3] // self.depth), 1, self.w.shape[0])

    @cached_property
    def _grid(self) -> Shape:
        grid = self.runs.parts, self.y.shape[1], -(-self.x.shape[2] // self.channels)
        return *grid, Cut.of(self.y.shape[2], self.rows, finer_by(math.prod(grid))).parts

    @property
    def rows(self) -> int:
        return tile_height(self.y.dtype, self.columns)

    @property
    def tasks(self) -> int:
        return math.prod(self._grid)

    @property
    def scratch_bytes(self) -> int:
        return self.padded * (self.depth + self.lanes) * self.y.dtype.itemsize

    def write(self, code: Function, task: Register, scratch: Register, *arrays: Register) -> None:
        (x, y, w), dtype, lanes, columns = arrays, self.y.dtype, self.lanes, self.columns
        piece, group, block, band = unravel(task, self._grid)
        runs, filters = (
            self.runs.run(piece),
            Cut(self.y.shape[2], self.rows, self._grid[3]).run(band),
        )
        own = Cut(self.x.shape[2], self.channels, self._grid[2]).run(block)
        results = Matrix(self.w.at(w, piece, group), dtype, self.w.strides[2])
        results = results.at(filters.start, own.start * self.taps)
        unfolded = Matrix(scratch.at(self.padded * self.depth, dtype), dtype, lanes)
        transpose, total = transposer(code.module, dtype, lanes), self.y.shape[3]

        def panel(left: Register) -> Matrix:
            start = scratch.at((left - left % columns) * self.depth + left % columns, dtype)
            return Matrix(start, dtype, columns)

        with code.count(0, runs.length) as number:
            image, first = unravel(runs.start + number, [self.y.shape[0], -(-total // self.depth)])
            first *= self.depth
            depth = (first < total - self.depth).select(self.depth, total - first)
            source, length = self.x.at(x, image, group, own.start), own.length * self.taps
            with code.count(0, depth, lanes) as window:
                self.unfold(unfolded, source, first + window, own.length)
                with code.count(0, length, lanes) as left:
                    places = panel(left).at(window).start, unfolded.at(left).start
                    code.run(transpose, *places, columns, lanes, length - left)
            seeds = Matrix(self.y.at(y, image, group), dtype, self.y.strides[2])
            seeds = seeds.at(filters.start, first)
            for _, channels in own.units():
                for top, height in filters.units():
                    for left, width in pieces(code, channels * self.taps, columns):
                        operands = seeds.at(top), panel(left)
                        multiply(
                            results.at(top, left), *operands, (height, width), depth, number > 0
                        )
