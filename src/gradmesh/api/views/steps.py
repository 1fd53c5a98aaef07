"""The steps from an array to a view of it. A read follows them, and a write inverts them."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradmesh.api.lengths import symbolic
from gradmesh.api.lengths.bounded import as_shape
from gradmesh.api.lengths.integers import has_symbols, rebound, substituted, symbols_in
from gradmesh.api.lengths.reshapes import groups
from gradmesh.api.lengths.runs import Run, read_runs, write_runs
from gradmesh.ir import FLOAT32, FLOAT64, ArrayType, NDArray, Shape, Value
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.movement import reshape, transpose
from gradmesh.primitives.precision import real_dtype

# How far apart NumPy would keep the neighbours along each axis, in elements.
Strides = tuple[float, ...]
# No axis with this stride joins another, since it equals nothing.
IRREGULAR = math.nan
# Axes, from the one that NumPy would store outermost to the innermost.
Order = tuple[int, ...]


def row_major(shape: Shape) -> Strides:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def dense(shape: Shape, order: Order | None) -> Strides:
    if order is None:
        return row_major(shape)
    strides = row_major(tuple(shape[axis] for axis in order))
    return tuple(strides[order.index(axis)] for axis in range(len(shape)))


def outermost_first(strides: Sequence[Any]) -> Order:
    sizes = [max(symbolic.high(step), -symbolic.low(step)) for step in strides]
    return tuple(sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True))


class Step:
    """A way to look at an array."""

    __slots__ = ()
    is_writable = True
    # Whether it keeps all the elements in their order, so that a row-major array stays that.
    keeps_row_major = False

    @property
    def may_permute(self) -> bool:
        """Whether it may change which of two axes lies outside the other."""
        return False

    @property
    def operands(self) -> Sequence[Value]:
        """The positions and lengths that it finds at run time."""
        return list(map(symbolic.value, symbols_in(self)))

    @functools.cached_property
    def runs_on_host(self) -> bool:
        return not has_symbols(self)

    def at_origin(self) -> Step:
        """A step that moves data between devices alike, from the first positions that it can."""
        return self

    @property
    def outline(self) -> Hashable:
        """What steps that move data alike have in common, as far as that is quickly found."""
        return self

    def with_operands(self, operands: Iterator[Value]) -> Step:
        """The same step outside the trace that made it, given what has become of `operands`."""
        return substituted(self, lambda old: rebound(old, next(operands)))

    def plain(self) -> Step:
        """The same step, in the form that reads and writes values."""
        return self

    def then(self, outer: Step) -> Step | None:
        """This step and the next as one, if there is such a step."""
        return None

    def infer(self, x: ArrayType) -> ArrayType:
        raise NotImplementedError

    def strides(self, strides: Strides) -> Strides:
        raise NotImplementedError

    def read(self, x: Value) -> Value:
        raise NotImplementedError

    def write(self, x: Callable[[], Value], part: Value) -> Value:
        """The array `x()` with `part` in place of what this step reads."""
        raise NotImplementedError

    def on_host(self, x: NDArray) -> NDArray:
        """NumPy's own view."""
        raise NotImplementedError


@dataclass(frozen=True)
class Pick(Step):
    """Take a run of each axis, and arrange the axes: slices, transposes, flips and squeezes.

    `axes` gives the source of each axis of the result, or None for a new one of length 1. A source
    that it leaves out has a run of one position.
    """

    runs: tuple[Run, ...]
    axes: tuple[int | None, ...]

    @staticmethod
    def arranging(shape: Shape, axes: Sequence[int | None]) -> Pick:
        return Pick(tuple(Run(0, length) for length in shape), tuple(axes))

    def at_origin(self) -> Step:
        runs = (Run(max(0, -(run.size - 1) * run.step), run.size, run.step) for run in self.runs)
        return Pick(tuple(runs), self.axes)

    @functools.cached_property
    def outline(self) -> Hashable:
        return tuple([run[1:] for run in self.runs]), self.axes

    @functools.cached_property
    def may_permute(self) -> bool:
        ordered, kept = self._kept()
        return ordered != kept

    @functools.cached_property
    def shape(self) -> Shape:
        return self._sizes(self.axes)

    def _sizes(self, axes: Iterable[int | None]) -> Shape:
        return as_shape(1 if axis is None else self.runs[axis].size for axis in axes)

    def with_operands(self, operands: Iterator[Value]) -> Step:
        runs = substituted(self.runs, lambda old: rebound(old, next(operands)))
        return Pick(tuple(itertools.starmap(Run.of, runs)), self.axes)

    def then(self, outer: Step) -> Step | None:
        if not isinstance(outer, Pick):
            return None
        runs = list(self.runs)
        for axis, run in zip(self.axes, outer.runs, strict=True):
            if axis is not None:
                runs[axis] = runs[axis].then(run)
            elif run != (0, 1, 1):
                return None
        return Pick(tuple(runs), tuple(None if a is None else self.axes[a] for a in outer.axes))

    def infer(self, x: ArrayType) -> ArrayType:
        return x.with_shape(self.shape)

    def strides(self, strides: Strides) -> Strides:
        return tuple(0 if a is None else strides[a] * self.runs[a].step for a in self.axes)

    def _kept(self) -> tuple[list[int], list[int]]:
        """The sources that the result has, in their own order and in the result's."""
        kept = [axis for axis in self.axes if axis is not None]
        return sorted(kept), kept

    def read(self, x: Value) -> Value:
        part, (ordered, kept) = read_runs(x, self.runs), self._kept()
        if ordered != kept:
            part = reshape(part, self._sizes(ordered))
            part = transpose(part, list(map(ordered.index, kept)))
        return reshape(part, self.shape)

    def write(self, x: Callable[[], Value], part: Value) -> Value:
        ordered, kept = self._kept()
        if ordered != kept:
            part = reshape(part, self._sizes(kept))
            part = transpose(part, list(map(kept.index, ordered)))
        return write_runs(x(), self.runs, reshape(part, self._sizes(range(len(self.runs)))))

    @functools.cached_property
    def _for_numpy(self) -> tuple[Any, list[int]]:
        key = []
        for start, size, step in self.runs:
            assert isinstance(start, int) and isinstance(size, int)
            stop = start + size * step
            key.append(slice(start, None if stop < 0 else stop, step))
        kept = self._kept()[1]
        return (*key, ...), [*kept, *(a for a in range(len(key)) if a not in kept)]

    def on_host(self, x: NDArray) -> NDArray:
        key, order = self._for_numpy
        part: NDArray = x[key].transpose(order).reshape(self.shape)
        return part

    def is_apart_from(self, other: Pick) -> bool:
        """Whether the two surely share no element."""
        for runs in zip(self.runs, other.runs, strict=True):
            spans = [
                range(start, start + size * step, step)
                for start, size, step in runs
                if isinstance(start, int) and isinstance(size, int)
            ]
            if len(spans) == 2 and _are_apart(*spans):
                return True
        return False


def _are_apart(a: range, b: range) -> bool:
    if not a or not b or (a.start - b.start) % math.gcd(a.step, b.step):
        return True
    return max(a[0], a[-1]) < min(b[0], b[-1]) or max(b[0], b[-1]) < min(a[0], a[-1])


@dataclass(frozen=True)
class Regroup(Step):
    """A reshape."""

    source: Shape
    shape: Shape
    keeps_row_major = True

    def then(self, outer: Step) -> Step | None:
        return Regroup(self.source, outer.shape) if isinstance(outer, Regroup) else None

    def infer(self, x: ArrayType) -> ArrayType:
        return x.with_shape(self.shape)

    def is_view(self, strides: Strides) -> bool:
        """Whether NumPy would need no copy: the axes that join are evenly spaced together."""
        return all(
            strides[outer] == strides[inner] * self.source[inner]
            for joined, _ in groups(self.source, self.shape)
            for outer, inner in itertools.pairwise(joined)
        )

    def strides(self, strides: Strides) -> Strides:
        found: list[float] = [0] * len(self.shape)
        for sources, targets in groups(self.source, self.shape):
            within = row_major(tuple(self.shape[axis] for axis in targets))
            for axis, stride in zip(targets, within, strict=True):
                found[axis] = stride * strides[sources[-1]]
        return tuple(found)

    def read(self, x: Value) -> Value:
        return reshape(x, self.shape)

    def write(self, x: Callable[[], Value], part: Value) -> Value:
        return reshape(part, self.source)

    def on_host(self, x: NDArray) -> NDArray:
        return x.reshape(self.shape)


@dataclass(frozen=True)
class Component(Step):
    """The real or imaginary parts of complex numbers."""

    is_imaginary: bool

    def infer(self, x: ArrayType) -> ArrayType:
        return ArrayType(x.shape, FLOAT32 if x.dtype.itemsize == FLOAT64.itemsize else FLOAT64)

    def strides(self, strides: Strides) -> Strides:
        return tuple(2 * stride for stride in strides)

    def read(self, x: Value) -> Value:
        return scalar.imag(x) if self.is_imaginary else convert(x, real_dtype(x.dtype))

    def write(self, x: Callable[[], Value], part: Value) -> Value:
        other = Component(not self.is_imaginary).read(x())
        return scalar.make_complex(*((other, part) if self.is_imaginary else (part, other)))

    def on_host(self, x: NDArray) -> NDArray:
        return x.imag if self.is_imaginary else x.real


@dataclass(frozen=True)
class ReadOnly(Step):
    """A view that may show an element twice, as a broadcast does. `function` gives its value.

    Each of its axes moves along the axes of the array that `sources` names for it.
    """

    function: Callable[[Value], Value]
    shape: Shape
    sources: tuple[Shape, ...] | None = None
    is_writable = runs_on_host = False
    may_permute = True

    def infer(self, x: ArrayType) -> ArrayType:
        return x.with_shape(self.shape)

    def strides(self, strides: Strides) -> Strides:
        if self.sources is None:
            return (IRREGULAR,) * len(self.shape)
        return tuple(sum(strides[axis] for axis in axes) for axes in self.sources)

    def read(self, x: Value) -> Value:
        return self.function(x)


@dataclass(frozen=True)
class Invertible(ReadOnly):
    """Such a view that shows no element twice. `inverse` puts a part back into the array."""

    inverse: Callable[[Value, Value], Value] = field(kw_only=True)
    is_writable = True

    def write(self, x: Callable[[], Value], part: Value) -> Value:
        return self.inverse(x(), part)


@dataclass(frozen=True)
class Frozen(Step):
    """The array as it is, which `setflags(write=False)` has made read-only."""

    is_writable = runs_on_host = False
    keeps_row_major = True

    def infer(self, x: ArrayType) -> ArrayType:
        return x

    def strides(self, strides: Strides) -> Strides:
        return strides

    def read(self, x: Value) -> Value:
        return x


def merged(steps: Sequence[Step]) -> tuple[Step, ...]:
    """The same view in the fewest steps, so that `x[i][j] = v` touches one element."""
    found: list[Step] = []
    for step in steps:
        plain = step.plain()
        both = found[-1].then(plain) if found else None
        found[len(found) - (both is not None) :] = [both or plain]
    return tuple(found)
