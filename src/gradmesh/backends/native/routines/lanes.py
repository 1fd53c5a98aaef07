"""Running a routine on several members of a batch at once, one in each lane of the vectors."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gradmesh.backends.native.ir.recipes import Strided
from gradmesh.backends.native.llvm.writer import Function, Register, type_name
from gradmesh.backends.native.math.numbers import Number
from gradmesh.backends.native.routines.base import unravel
from gradmesh.ir import FLOAT32, FLOAT64, DType, Shape

# Shuffles are cheapest within blocks of this many bytes.
_BLOCK_BYTES = 16


@dataclass(frozen=True)
class Batch:
    """The leading axes that some arrays share, merged where their strides allow.

    A task is `lanes` neighbours along one axis. Where those do not divide it, the last task begins
    early, and so writes some of the same values as the one before it.

    Attributes:
        strides: For each axis, each array's stride.
    """

    lengths: Shape
    strides: tuple[Shape, ...]
    axis: int
    lanes: int

    @staticmethod
    def of(arrays: Sequence[Strided], ndim: int, most_lanes: int) -> Batch:
        axes = [(arrays[0].shape[a], tuple(x.strides[a] for x in arrays)) for a in range(ndim)]
        merged = [(1, (0,) * len(arrays))]
        for length, strides in sorted(axes, key=lambda axis: -sum(map(abs, axis[1]))):
            if merged[-1][0] == 1 or merged[-1][1] == tuple(length * step for step in strides):
                merged[-1] = merged[-1][0] * length, strides
            elif length > 1:
                merged.append((length, strides))

        def lanes(length: int) -> int:
            return min(most_lanes, 1 << length.bit_length() - 1)

        def gain(axis: int) -> float:
            length = merged[axis][0]
            # Shorter strides are worth a few wasted lanes.
            return length / -(-length // lanes(length)) * (1 + axis / 4)

        axis = max(range(len(merged)), key=gain)
        lengths, steps = zip(*merged, strict=True)
        return Batch(lengths, steps, axis, lanes(lengths[axis]))

    @property
    def counts(self) -> list[int]:
        return [-(-n // self.lanes) if a == self.axis else n for a, n in enumerate(self.lengths)]

    @property
    def tasks(self) -> int:
        return math.prod(self.counts)

    @property
    def steps(self) -> Shape:
        """For each array, the elements between lanes."""
        return self.strides[self.axis]

    def offsets(self, task: Register) -> list[Register]:
        """For each array, the element at which a task's first lane begins."""
        index = unravel(task, self.counts)
        last = self.lengths[self.axis] - self.lanes
        index[self.axis] = (index[self.axis] * self.lanes).intrinsic("smin", last)
        return [
            sum((i * step for i, step in zip(index, steps, strict=True)), task.like(0))
            for steps in zip(*self.strides, strict=True)
        ]


def span(code: Function, start: Any, stop: Any, step: int = 1) -> Iterator[Any]:
    """For a `for` loop whose body emits the body of a loop, which may have no trips."""
    if isinstance(start, int) and isinstance(stop, int):
        if start < stop:
            with code.count(start, stop, step) as index:
                yield index
        return
    trips = stop - start
    with code.when(trips > 0), code.count(0, trips, step) as index:
        yield index + start


def load_lanes(pointer: Register, dtype: DType, lanes: int, step: int) -> Register:
    """Elements `step` apart."""
    if step == 1 or lanes == 1:
        return pointer.load(dtype, lanes)
    if not step:
        return pointer.load(dtype).splat(lanes)
    return pointer.code.join([pointer.at(n * step, dtype).load(dtype) for n in range(lanes)], lanes)


def store_lanes(pointer: Register, x: Register, step: int) -> None:
    if step == 1 or x.lanes == 1:
        return pointer.store(x)
    for lane in range(x.lanes):
        pointer.at(lane * step, x.dtype).store(x.lane(lane))
    return None


def _pair_order(dtype: DType, lanes: int, step: int) -> list[int]:
    """The lanes whose pairs fill two vectors, so that parting the pairs stays within blocks."""
    if step == 2:
        return list(range(lanes))
    return sorted(range(lanes), key=lambda lane: lane * 2 * dtype.itemsize // _BLOCK_BYTES % 2)


def _joined(pieces: Sequence[Register]) -> Register:
    if len(pieces) == 1:
        return pieces[0]
    first, second = _joined(pieces[: len(pieces) // 2]), _joined(pieces[len(pieces) // 2 :])
    return first.shuffle(range(2 * first.lanes), second)


def _recast(x: Register, dtype: DType) -> Register:
    lanes = x.lanes * x.dtype.itemsize // dtype.itemsize
    return x.code.emit(f"bitcast {x} to {type_name(dtype, lanes)}", dtype, lanes)


def load_pairs(pointer: Register, dtype: DType, lanes: int, step: int) -> Number:
    """Pairs of floats, which begin `step` floats apart."""
    if lanes == 1 or not step:
        return Number(*(load_lanes(pointer.at(n, dtype), dtype, lanes, 0) for n in (0, 1)))
    order = _pair_order(dtype, lanes, step)
    places = [pointer.at(lane * step, dtype) for lane in order]

    def vector(own: Sequence[Register]) -> Register:
        if step == 2:
            return own[0].load(dtype, lanes)
        if dtype == FLOAT32:
            return _recast(pointer.code.join([x.load(FLOAT64) for x in own], len(own)), dtype)
        return _joined([x.load(dtype, 2) for x in own])

    low, high = vector(places[: lanes // 2]), vector(places[lanes // 2 :])
    return Number(
        *(low.shuffle([2 * order.index(n) + part for n in range(lanes)], high) for part in (0, 1))
    )


def store_pairs(pointer: Register, z: Number, step: int) -> None:
    dtype, lanes = z.real.dtype, z.real.lanes
    if lanes == 1:
        pointer.store(z.real)
        return pointer.at(1, dtype).store(z.imag)
    order = _pair_order(dtype, lanes, step)
    for half in (order[: lanes // 2], order[lanes // 2 :]):
        both = z.real.shuffle([lane + part for lane in half for part in (0, lanes)], z.imag)
        if step == 2:
            pointer.at(half[0] * step, dtype).store(both)
            continue
        wide = _recast(both, FLOAT64) if dtype == FLOAT32 else None
        for number, lane in enumerate(half):
            pair = both.shuffle([2 * number, 2 * number + 1]) if wide is None else wide.lane(number)
            pointer.at(lane * step, dtype).store(pair)
    return None
