"""Reading and writing evenly spaced positions of each axis."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from gradmesh.ir import INDEX, Value, literal
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.boxes import DynamicSlice, DynamicUpdate, Overwrite
from gradmesh.primitives.arrays.movement import Flip, iota
from gradmesh.primitives.arrays.window import Stride, crop, dilate


def moved(start: int | Value, distance: int | Value, scale: int = 1) -> int | Value:
    """`start + distance * scale`."""
    if isinstance(distance, int):
        return start + distance * scale if isinstance(start, int) else _sum(start, distance * scale)
    return _sum(distance if scale == 1 else scalar.multiply(distance, scale), start)


def _sum(x: Value, y: int | Value) -> Value:
    return x if isinstance(y, int) and not y else scalar.add(x, y)


class Run(NamedTuple):
    """`size` positions of one axis, `step` apart. `start` is a value if it is found at run time."""

    start: int | Value
    size: int
    step: int = 1

    @staticmethod
    def of(positions: range) -> Run:
        if len(positions) > 1:
            return Run(positions.start, len(positions), positions.step)
        return Run(positions.start, 1) if positions else Run(0, 0)

    def then(self, inner: Run) -> Run:
        """A run among this one's positions."""
        if inner.size == 0:
            return inner
        step = 1 if inner.size == 1 else self.step * inner.step
        return Run(moved(self.start, inner.start, self.step), inner.size, step)

    def hull(self) -> Run:
        """The consecutive positions from its lowest to its highest."""
        if self.step == 1:
            return self
        reach = (self.size - 1) * self.step
        return Run(moved(self.start, min(0, reach)), abs(reach) + 1)


def read_runs(x: Value, runs: Sequence[Run]) -> Value:
    hulls = [run.hull() for run in runs]
    if moving := {a: run.start for a, run in enumerate(hulls) if isinstance(run.start, Value)}:
        sizes = tuple(hulls[axis].size for axis in moving)
        x = DynamicSlice(tuple(moving), sizes)(x, *moving.values())
    starts = [0 if isinstance(run.start, Value) else run.start for run in hulls]
    x = crop(x, tuple((start, start + run.size) for start, run in zip(starts, hulls, strict=True)))
    for axis, run in enumerate(runs):
        x = Stride(axis, abs(run.step))(x) if abs(run.step) > 1 else x
        x = Flip(axis)(x) if run.step < 0 else x
    return x


def write_runs(x: Value, runs: Sequence[Run], update: Value) -> Value:
    hulls = [run.hull() for run in runs]
    hits = []
    for axis, (run, hull) in enumerate(zip(runs, hulls, strict=True)):
        update = Flip(axis)(update) if run.step < 0 else update
        if abs(run.step) > 1:
            update = dilate(update, axis, abs(run.step), hull.size)
            offsets = iota(update.shape, axis)
            hits.append(scalar.equal(scalar.remainder(offsets, abs(run.step)), 0))
    if hits:
        # What lies between the positions is written back as it was.
        update = scalar.where(
            functools.reduce(scalar.bitwise_and, hits), update, read_runs(x, hulls)
        )
    fixed = [(run.start, run.start + run.size) for run in hulls if isinstance(run.start, int)]
    if len(fixed) == len(hulls):
        return update if update.shape == x.shape else Overwrite(tuple(fixed))(x, update)
    pairs = enumerate(zip(hulls, x.shape, strict=True))
    partial = {
        a: run.start for a, (run, n) in pairs if run.size < n or isinstance(run.start, Value)
    }
    starts = [s if isinstance(s, Value) else literal(s, INDEX) for s in partial.values()]
    return DynamicUpdate(tuple(partial))(x, update, *starts)
