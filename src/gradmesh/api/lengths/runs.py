"""Reading and writing evenly spaced positions of each axis.

A run whose size is found at run time is read at its largest size, which may overhang the array, and
written under a selection.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gradmesh.api.lengths import symbolic
from gradmesh.api.lengths.bounded import (
    Axis,
    Bounded,
    aligned,
    axes_of,
    bounded,
    data_of,
    expect_lengths,
    guarded,
    packed,
    resized,
)
from gradmesh.api.lengths.symbolic import Integer, Symbolic, capacity, high, low, value
from gradmesh.ir import Value
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.boxes import DynamicSlice, DynamicUpdate, Overwrite
from gradmesh.primitives.arrays.movement import Flip, iota
from gradmesh.primitives.arrays.ranges import select_range, shift
from gradmesh.primitives.arrays.window import Stride, crop, dilate


class Run(NamedTuple):
    """`size` positions of one axis, `step` apart."""

    start: Integer
    size: Integer
    step: int = 1

    @staticmethod
    def of(start: Integer, size: Integer, step: int = 1) -> Run:
        return Run(0, 0) if size == 0 else Run(start, size, 1 if size == 1 else step)

    @staticmethod
    def sliced(first: Integer | None, last: Integer | None, step: int, length: Integer) -> Run:
        """What `first:last:step` selects."""
        if not any(isinstance(x, Symbolic) for x in (first, last, length)):
            positions = range(length)[first:last:step]
            return Run.of(positions.start, len(positions), step)
        expect_lengths()
        if not step:
            raise ValueError("slice step cannot be zero")
        start, stop = (x if x is None else symbolic.from_start(x, length) for x in (first, last))
        if step > 0:
            start = 0 if start is None else symbolic.maximum(start, 0)
            reach = (length if stop is None else symbolic.minimum(stop, length)) - start
        else:
            start = length - 1 if start is None else symbolic.minimum(start, length - 1)
            reach = start - (-1 if stop is None else symbolic.maximum(stop, -1))
        reach = symbolic.minimum(symbolic.maximum(reach, 0), capacity(length))
        if first is not None and last is not None and isinstance(reach, Symbolic):
            asked = last - first if step > 0 else first - last
            if (low(asked) >= 0 and high(asked) < reach.high) or asked == capacity(length):
                # Where a known range of starts may overhang, the short slice is surely meant.
                is_usual = isinstance(asked, int) and not symbolic.is_exact(first)
                reach = symbolic.at_most(reach, capacity(asked), is_usual) if high(asked) else 0
        return Run.of(start, symbolic.floor_divide(reach + abs(step) - 1, abs(step)), step)

    def then(self, inner: Run) -> Run:
        """A run among this one's positions."""
        return Run.of(self.start + inner.start * self.step, inner.size, self.step * inner.step)

    def hull(self) -> tuple[Integer, int]:
        """The start and count of the consecutive positions that hold it at its largest size."""
        reach = (capacity(self.size) - 1) * self.step
        if self.step == 1 or not capacity(self.size):
            return self.start, capacity(self.size)
        return self.start + min(0, reach), abs(reach) + 1


def _inside(start: Integer, last: int) -> Value:
    """A start that cannot reach outside the array's memory, whatever has overflowed."""
    if symbolic.is_within(start, 0, last):
        return value(start)
    return scalar.minimum(scalar.maximum(value(start), 0), last)


def _read(x: Value, runs: Sequence[Run]) -> Value:
    hulls = [run.hull() for run in runs]
    # These may overhang, and are read after the others have made the array small.
    late = {
        axis: (start, size)
        for axis, (run, (start, size)) in enumerate(zip(runs, hulls, strict=True))
        if isinstance(run.size, Symbolic) and not symbolic.is_within(start, 0, x.shape[axis] - size)
    }
    hulls = [(0, x.shape[axis]) if axis in late else hull for axis, hull in enumerate(hulls)]
    if moving := {a: hull for a, hull in enumerate(hulls) if isinstance(hull[0], Symbolic)}:
        starts = [_inside(start, x.shape[a] - size) for a, (start, size) in moving.items()]
        x = DynamicSlice(tuple(moving), tuple(size for _, size in moving.values()))(x, *starts)
    x = crop(x, tuple((a, a + n) if isinstance(a, int) else (0, n) for a, n in hulls))
    for axis, (start, size) in late.items():
        x = shift(x, axis, value(start), size)
    for axis, run in enumerate(runs):
        x = Stride(axis, abs(run.step))(x) if abs(run.step) > 1 else x
        x = Flip(axis)(x) if run.step < 0 else x
    return x


def _is_plain(x: Value, runs: Sequence[Run]) -> bool:
    return not isinstance(x, Bounded) and all(isinstance(run.size, int) for run in runs)


def _touched(x: Value, runs: Sequence[Run]) -> list[int]:
    return [axis for axis, run in enumerate(runs) if run != (0, x.shape[axis], 1)]


def _of_data(data: Value, runs: Sequence[Run], touched: Sequence[int]) -> list[Run]:
    return [run if a in touched else Run(0, data.shape[a]) for a, run in enumerate(runs)]


def read_runs(x: Value, runs: Sequence[Run]) -> Value:
    if _is_plain(x, runs):
        return _read(x, runs)
    touched = _touched(x, runs)
    x = packed(x, touched)
    axes = [Axis(runs[a].size) if a in touched else axis for a, axis in enumerate(axes_of(x))]
    data = data_of(x)
    return guarded(bounded(_read(data, _of_data(data, runs, touched)), axes), touched)


def _spread(update: Value, axis: int, run: Run) -> Value:
    """The update, laid out along the run's hull."""
    update = Flip(axis)(update) if run.step < 0 else update
    return dilate(update, axis, abs(run.step), run.hull()[1]) if abs(run.step) > 1 else update


def _is_hit(x: Value, axis: int, first: Integer, step: int) -> Value:
    positions = iota(x.shape, axis)
    positions = positions if first == 0 else scalar.subtract(positions, value(first))
    return scalar.equal(scalar.remainder(positions, abs(step)), 0)


def _write(x: Value, runs: Sequence[Run], update: Value) -> Value:
    hulls = [run.hull() for run in runs]
    for axis, run in enumerate(runs):
        update = Flip(axis)(update) if run.step < 0 else update
    steps = frozendict({axis: abs(run.step) for axis, run in enumerate(runs) if abs(run.step) > 1})
    box = [(start, start + size) for start, size in hulls if isinstance(start, int)]
    if len(box) == len(hulls):
        return update if update.shape == x.shape else Overwrite(tuple(box), steps)(x, update)
    starts = {
        axis: _inside(start, x.shape[axis] - size)
        for axis, (start, size) in enumerate(hulls)
        if (start, size) != (0, x.shape[axis]) or axis in steps
    }
    return DynamicUpdate(tuple(starts), "set", steps)(x, update, *starts.values())


def _surroundings(run: Run, length: int) -> Run:
    """Consecutive positions, of a fixed number and inside the array, among which the run lies."""
    start, size = run.hull()
    if isinstance(start, int):
        first = min(max(start, 0), length)
        return Run(first, max(first, min(start + size, length)) - first)
    if 2 * size > length:
        return Run(0, length)
    return Run(symbolic.variable(_inside(start, length - size), 0, length - size), size)


def write_runs(x: Value, runs: Sequence[Run], update: Value) -> Value:
    """`x` with an update, whose lengths are the runs' sizes, at their positions."""
    if _is_plain(x, runs):
        return _write(x, runs, update)
    touched = _touched(x, runs)
    labels = [None if axis in touched else axis for axis in range(x.ndim)]
    (x, update), _ = aligned([x, update], [labels, labels])
    data = data_of(x)
    runs = _of_data(data, runs, touched)
    new = resized(data_of(update), [capacity(run.size) for run in runs])
    loose = {a: run for a, run in enumerate(runs) if isinstance(run.size, Symbolic)}
    box = [_surroundings(run, data.shape[a]) if a in loose else run for a, run in enumerate(runs)]
    for axis, run in loose.items():
        offset, size = box[axis].start - run.hull()[0], capacity(box[axis].size)
        new = shift(_spread(new, axis, run), axis, value(offset), size)
    old = _read(data, box)
    for axis, run in loose.items():
        first = run.start - box[axis].start
        beyond = first + run.size * run.step
        start, stop = (first, beyond) if run.step > 0 else (beyond + 1, first + 1)
        if abs(run.step) > 1:
            new = scalar.where(_is_hit(new, axis, first, run.step), new, old)
        ends = (
            None if high(start) <= 0 else value(start),
            None if low(stop) >= new.shape[axis] else value(stop),
        )
        new = select_range(new, old, axis, *ends) if any(ends) else new
    return bounded(_write(data, box, new), axes_of(x))
