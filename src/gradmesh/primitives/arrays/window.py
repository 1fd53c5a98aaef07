"""Slicing, padding and joining. On a split axis each is one exchange of intervals."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradmesh.ir import ArrayType, NDArray, Value, Values
from gradmesh.ir.primitive import Batched, Example, Factors, Lane, Primitive, Site, Tangents
from gradmesh.layout import Box, Interval, box_slices, overlap
from gradmesh.primitives.arrays.movement import Broadcast, broadcast_to, filled, full, reshape
from gradmesh.primitives.base import Linear, Rearrangement, defined_by, sample


class Span(NamedTuple):
    """Along one axis: `size` elements from `start` land at `offset` among `length` zeros."""

    start: int
    size: int
    offset: int
    length: int

    @staticmethod
    def of(start: int, stop: int) -> Span:
        return Span(start, stop - start, 0, stop - start)

    @property
    def source(self) -> Interval:
        return self.start, self.start + self.size

    @property
    def target(self) -> Interval:
        return self.offset, self.offset + self.size

    def then(self, outer: Span) -> Span:
        """This span followed by another, as one."""
        low, high = overlap(self.target, outer.source)
        if low == high:
            return Span(0, 0, 0, outer.length)
        start, offset = low - self.offset + self.start, low - outer.start + outer.offset
        return Span(start, high - low, offset, outer.length)


@functools.lru_cache(maxsize=256)
def _pieces(span: Span, cuts: tuple[Interval, ...]) -> tuple[list[Interval], list[Span]]:
    """For each piece of a window's result, what it reads, and where that lands in it."""
    parts = [span.then(Span.of(*piece)) for piece in cuts]
    return [part.source for part in parts], [part._replace(start=0) for part in parts]


def window(x: Value, spans: Sequence[Span]) -> Value:
    if all(span == (0, length, 0, length) for span, length in zip(spans, x.shape, strict=True)):
        return x
    return Window(tuple(spans))(x)


def crop(x: Value, box: Box) -> Value:
    return window(x, [Span.of(*interval) for interval in box])


def crop_axis(x: Value, axis: int, start: int, stop: int) -> Value:
    return crop(x, tuple((start, stop) if a == axis else (0, n) for a, n in enumerate(x.shape)))


def pad(x: Value, widths: Sequence[tuple[int, int]]) -> Value:
    pairs = zip(x.shape, widths, strict=True)
    return window(x, [Span(0, n, before, before + n + after) for n, (before, after) in pairs])


def concatenate(pieces: Values, axis: int) -> Value:
    pieces = [piece for piece in pieces if piece.shape[axis]] or pieces[:1]
    return pieces[0] if len(pieces) == 1 else Concatenate(axis)(*pieces)


@dataclass(frozen=True)
class Window(Linear):
    """Copy a box of the operand into an array of zeros: a slice, a pad, or both.

    Windows compose, so a stencil's pad and slice become one shift, which moves only a halo.
    """

    spans: tuple[Span, ...]

    @property
    def pads(self) -> bool:
        return any(span.size < span.length for span in self.spans)

    def infer(self, x: ArrayType) -> Sequence[ArrayType]:
        return [x.with_shape(tuple(span.length for span in self.spans))]

    def evaluate(self, x: NDArray) -> Sequence[NDArray]:
        part = x[box_slices(tuple(span.source for span in self.spans))]
        if not self.pads:
            return [part]
        result = np.zeros([span.length for span in self.spans], x.dtype)
        result[box_slices(tuple(span.target for span in self.spans))] = part
        return [result]

    def rewrite(self, x: Value) -> Value | None:
        (result,) = self.infer(x.type)
        if inner := defined_by(x, Window):
            return window(inner[1], list(map(Span.then, inner[0].spans, self.spans)))
        if (repeated := defined_by(x, Broadcast)) and not self.pads and result.size:
            small = repeated[1]
            spans = zip(self.spans[x.ndim - small.ndim :], small.shape, strict=True)
            small = window(small, [span if n > 1 else Span.of(0, 1) for span, n in spans])
            return broadcast_to(small, result.shape)
        return None

    def factors(self, x: ArrayType) -> Factors:
        shifted = [a for a, span in enumerate(self.spans) if span != Span.of(0, x.shape[a])]
        return Factors([range(x.ndim)], [range(x.ndim)], shifted=frozenset(shifted))

    def vmap(self, size: int, x: Lane) -> Batched:
        return [Window((Span.of(0, size), *self.spans))(x.value)]

    def additive(self, x: ArrayType) -> Sequence[int]:
        return (0,) if self.infer(x)[0].size <= x.size else ()

    def localize(self, site: Site, *shards: Value) -> Values:
        shard, placed = shards[0], []
        for axis, (span, split) in enumerate(zip(self.spans, site.operand_splits[0], strict=True)):
            sources, landings = _pieces(span, tuple(split.cuts(span.length)))
            have = split.cuts(site.operand_types[0].shape[axis])
            if (key := self.spans[: axis + 1]) not in site.fetched:
                site.fetched[key] = split.fetch(shard, axis, have, sources)
            shard = site.fetched[key]
            placed.append(split.own(landings))
        if not shard.type.size:
            return [full(shard.type.with_shape(site.result_shapes[0]), 0)]
        return [window(shard, placed)]

    def adjoint(self, cotangent: Value, x: ArrayType) -> Value:
        spans = zip(self.spans, x.shape, strict=True)
        return window(cotangent, [Span(s.offset, s.size, s.start, n) for s, n in spans])

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls((Span.of(1, 6), Span.of(3, 40))), [sample(rng, 7, 41)]
        yield cls((Span(0, 4, 2, 9), Span(1, 60, 1, 63))), [sample(rng, 4, 61, dtype=np.float32)]
        yield cls((Span(1, 6, 0, 7), Span.of(0, 2))), [sample(rng, 7, 2)]
        yield cls((Span(0, 0, 0, 4),)), [sample(rng, 3)]


@dataclass(frozen=True)
class Concatenate(Primitive):
    """Join along an axis."""

    axis: int
    cheap = True

    def intervals(self, types: Sequence[ArrayType]) -> list[Interval]:
        """Where each operand lies in the result."""
        ends = itertools.accumulate((type.shape[self.axis] for type in types), initial=0)
        return list(itertools.pairwise(ends))

    def infer(self, *types: ArrayType) -> Sequence[ArrayType]:
        others = {type.shape[: self.axis] + type.shape[self.axis + 1 :] for type in types}
        if len(others) > 1 or len({type.ndim for type in types}) > 1:
            raise ValueError(
                f"concat needs shapes that differ only along axis {self.axis}, "
                f"got {[type.shape for type in types]}"
            )
        shape = list(types[0].shape)
        shape[self.axis] = self.intervals(types)[-1][1]
        return [types[0].with_shape(tuple(shape))]

    def evaluate(self, *arrays: NDArray) -> Sequence[NDArray]:
        return [np.concatenate(arrays, self.axis)]

    def element_reads(self, x: ArrayType, made: int, wanted: int) -> int:
        return x.size * wanted // made

    def factors(self, *types: ArrayType) -> Factors:
        axes = range(types[0].ndim)
        return Factors([axes] * len(types), [axes], shifted=frozenset([self.axis]))

    def localize(self, site: Site, *shards: Value) -> Values:
        split, intervals = site.result_splits[0][self.axis], self.intervals(site.operand_types)
        pieces = []
        for shard, (start, stop) in zip(shards, intervals, strict=True):
            parts = [overlap((start, stop), piece) for piece in split.cuts(intervals[-1][1])]
            want = [(low - start, high - start) for low, high in parts]
            pieces.append(split.fetch(shard, self.axis, split.cuts(stop - start), want))
        return [concatenate(pieces, self.axis)]

    def jvp(self, operands: Values, results: Values, tangents: Tangents) -> Tangents:
        return [self(*filled(tangents, operands))]

    def transpose(self, cotangent: Value, operands: Values, position: int) -> Value:
        return crop_axis(
            cotangent, self.axis, *self.intervals([x.type for x in operands])[position]
        )

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls(0), [sample(rng, rows, 19) for rows in (1, 5, 2)]
        yield cls(1), [sample(rng, 4, columns, dtype=np.float32) for columns in (70, 0, 3, 45)]
        yield cls(1), [sample(rng, 37, 1) for _ in range(3)]


def dilate(x: Value, axis: int, step: int, length: int) -> Value:
    """The first `length` positions of an axis with `step - 1` zeros after each element."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    rows = reshape(x, (*before, x.shape[axis], 1, *after))
    rows = pad(rows, [(0, (step - 1) * (a == axis + 1)) for a in range(rows.ndim)])
    return crop_axis(reshape(rows, (*before, x.shape[axis] * step, *after)), axis, 0, length)


@dataclass(frozen=True)
class Stride(Rearrangement):
    """Every `step`-th position of an axis, from the first."""

    axis: int
    step: int

    def infer(self, x: ArrayType) -> Sequence[ArrayType]:
        lengths = [-(-n // self.step) if a == self.axis else n for a, n in enumerate(x.shape)]
        return [x.with_shape(tuple(lengths))]

    def evaluate(self, x: NDArray) -> Sequence[NDArray]:
        return [x[(*[slice(None)] * self.axis, slice(None, None, self.step))]]

    def factors(self, x: ArrayType) -> Factors:
        return Factors([range(x.ndim)], [range(x.ndim)], shifted=frozenset([self.axis]))

    def localize(self, site: Site, *shards: Value) -> Values:
        split, length = site.operand_splits[0][self.axis], site.operand_types[0].shape[self.axis]
        skipped = split.own([min(-a % self.step, b - a) for a, b in split.cuts(length)])
        kept = self(crop_axis(shards[0], self.axis, skipped, shards[0].shape[self.axis]))
        have = [(-(-a // self.step), -(-b // self.step)) for a, b in split.cuts(length)]
        return [split.fetch(kept, self.axis, have, split.cuts(have[-1][1]))]

    def adjoint(self, cotangent: Value, x: ArrayType) -> Value:
        return dilate(cotangent, self.axis, self.step, x.shape[self.axis])

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        yield cls(0, 2), [sample(rng, 7, 3)]
        yield cls(1, 5), [sample(rng, 2, 93)]
