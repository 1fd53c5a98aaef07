"""A traced array with lengths that are found at run time, and the padding beyond them.

Padding holds anything, NaN included, and so may its cotangent. Whatever carries padding into
elements that count must mask it (`masked`), and whatever carries those elements into padding must
mask the derivative (`guarded`).
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

from gradmesh.api.lengths import symbolic
from gradmesh.api.lengths.checks import checked
from gradmesh.api.lengths.symbolic import Integer, Symbolic, capacity, high, low, value
from gradmesh.ir import INDEX, Literal, Shape, Value, current_builder, is_inexact, literal
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.cumulative import Cumulative
from gradmesh.primitives.arrays.elementwise import StopGradient, convert
from gradmesh.primitives.arrays.gather_scatter import Scatter
from gradmesh.primitives.arrays.movement import full, reshape
from gradmesh.primitives.arrays.ranges import MaskDerivative, in_range
from gradmesh.primitives.arrays.window import Span, crop_axis, window


class Axis(NamedTuple):
    """The first `length` positions count, or else those that the boolean vector `chosen` marks.

    `x[mask]` leaves its elements where they are, so that summing them or writing them back moves
    nothing.
    """

    length: Integer
    chosen: Value | None = None

    @property
    def is_fixed(self) -> bool:
        return self.chosen is None and isinstance(self.length, int)

    @property
    def room(self) -> int:
        return capacity(self.length) if self.chosen is None else self.chosen.shape[0]

    def counts(self, shape: Shape, axis: int) -> Value:
        """Which positions count, if this is that axis of padded data. It broadcasts to `shape`."""
        if self.chosen is None:
            return in_range(shape, axis, None, value(self.length))
        return reshape(self.chosen, tuple(n if a == axis else 1 for a, n in enumerate(shape)))


class Bounded(Value):
    """`data` has room for the largest lengths. The shape holds `Symbolic` lengths."""

    __slots__ = ("axes", "data")

    def __init__(self, data: Value, axes: Sequence[Axis]) -> None:
        self.type = data.type.with_shape(as_shape(axis.length for axis in axes))
        self.data = data
        self.axes = tuple(axes)
        expect_lengths()

    def with_fixed_shape(self) -> Value:
        x = packed(self)
        lengths = [symbolic.fixed(length, "this operation") for length in x.shape]
        return bounded(data_of(x), list(map(Axis, lengths)))


def expect_lengths() -> None:
    """From now on, operations of this trace may meet lengths that are found at run time."""
    if builder := current_builder():
        builder.shared.has_lengths = True


def as_shape(lengths: Iterable[Integer]) -> Shape:
    """Code that is written for shapes also takes run-time lengths, or raises `TraceError`."""
    return cast(Shape, tuple(lengths))


def data_of(x: Value) -> Value:
    return x.data if isinstance(x, Bounded) else x


def axes_of(x: Value) -> list[Axis]:
    return list(x.axes if isinstance(x, Bounded) else map(Axis, x.shape))


def resized(data: Value, shape: Sequence[int]) -> Value:
    """Cut short, or padded with zeros."""
    pairs = zip(data.shape, shape, strict=True)
    return window(data, [Span(0, min(old, new), 0, new) for old, new in pairs])


def bounded(data: Value, axes: Sequence[Axis]) -> Value:
    """The array with these axes. Equal lengths always get equal room."""
    data = resized(data, [axis.room for axis in axes])
    return data if all(axis.is_fixed for axis in axes) else Bounded(data, axes)


def with_data(x: Value, data: Value) -> Value:
    """Other data for the same axes."""
    return Bounded(data, x.axes) if isinstance(x, Bounded) else data


def held_like(x: Value, model: Value) -> Value:
    """`x` with the lengths of a packed model, for where the two are known to be one array."""
    return x if x.shape == model.shape else bounded(data_of(packed(x)), axes_of(model))


def with_axis(x: Value, data: Value, position: int, axis: Axis) -> Value:
    axes = axes_of(x)
    axes[position] = axis
    return bounded(data, axes)


def _loose(x: Value, axes: Iterable[int] | None) -> list[tuple[int, Axis]]:
    own = axes_of(x)
    return [(a, own[a]) for a in (range(x.ndim) if axes is None else axes) if not own[a].is_fixed]


def masked(x: Value, fill: Any, axes: Iterable[int] | None = None) -> Value:
    """The data, with a number or a value in the padding of some axes, or all."""
    data = data_of(x)
    fill = fill if isinstance(fill, Value) else literal(fill, x.dtype)
    for position, axis in _loose(x, axes):
        data = scalar.where(axis.counts(data.shape, position), data, fill)
    return data


def repeating_first(x: Value, axes: Iterable[int] | None = None) -> Value:
    """A packed array's data, with padding that cannot make a factorisation fail, or make NaN."""
    for position, axis in _loose(x, axes):
        if axis.room:
            first = StopGradient()(crop_axis(data_of(x), position, 0, 1))
            x = with_data(x, masked(x, first, [position]))
    return data_of(x)


def guarded_data(data: Value, counts: Iterable[Value]) -> Value:
    if not is_inexact(data.dtype) or isinstance(data, Literal):
        return data
    return functools.reduce(MaskDerivative(), counts, data)


def guarded(x: Value, axes: Iterable[int] | None = None) -> Value:
    """The same array, through whose padding no derivative passes."""
    if not isinstance(x, Bounded) or not is_inexact(x.dtype):
        return x
    counts = [axis.counts(x.data.shape, position) for position, axis in _loose(x, axes)]
    return Bounded(guarded_data(x.data, counts), x.axes)


def ranks(chosen: Value) -> Value:
    """How many chosen positions precede each, or -1, which reads zero and drops a write."""
    running = Cumulative("add", 0)(convert(chosen, INDEX))
    return scalar.where(chosen, scalar.subtract(running, 1), -1)


def packed(x: Value, axes: Iterable[int] | None = None) -> Value:
    """The same array, with the elements of some axes, or all, at the front."""
    for position, (length, chosen) in _loose(x, axes):
        if chosen is not None:
            data = data_of(x)
            data = Scatter(position, 0, "fresh")(full(data.type, 0), data, ranks(chosen))
            x = with_axis(x, data, position, Axis(length))
    return x


def with_length(x: Value, position: int, length: Integer, broadcasts: bool = False) -> Value:
    """The array, once an axis is known to have this length, or to broadcast to it."""
    own = x.shape[position]
    if own == length:
        return x
    if isinstance(own, int) and isinstance(length, int):
        raise ValueError(f"operands need equal lengths on an axis, got {own} and {length}")
    x = packed(x, [position])
    data = data_of(with_axis(x, data_of(x), position, Axis(length)))
    fits = scalar.equal(value(own), value(length))
    if broadcasts and low(own) <= 1 <= high(own):
        is_one = scalar.equal(value(own), 1)
        data = scalar.where(is_one, crop_axis(data_of(x), position, 0, 1), data)
        fits = scalar.bitwise_or(fits, is_one)
    message = "operands need equal lengths on an axis, got {} and {}"
    data = checked(data, fits, ValueError, message, lambda: [value(own), value(length)])
    return guarded(with_axis(x, data, position, Axis(length)), [position])


def not_empty(x: Value, axes: Sequence[int], message: str) -> Value:
    """The array, once these axes are known to have elements."""
    if any(x.shape[axis] == 0 for axis in axes):
        raise ValueError(f"{message}, got shape {x.shape}")
    for length in (x.shape[axis] for axis in axes if low(x.shape[axis]) < 1):
        holds = scalar.less(0, value(length))
        x = bounded(checked(data_of(x), holds, ValueError, message, list), axes_of(x))
    return x


def aligned(
    operands: Sequence[Value], labels: Sequence[Sequence[int | None]]
) -> tuple[list[Value], dict[int, Axis]]:
    """The operands, with all axes of one label held alike; and how each label is held.

    An axis with no label is packed.
    """
    uses: dict[int, list[Axis]] = {}
    for x, own in zip(operands, labels, strict=True):
        for label, axis in zip(own, axes_of(x), strict=True):
            if label is not None:
                uses.setdefault(label, []).append(axis)
    common = {
        label: axes[0]
        if len(set(axes)) == 1
        else Axis(min((axis.length for axis in axes), key=lambda n: isinstance(n, Symbolic)))
        for label, axes in uses.items()
    }
    results = []
    for x, own in zip(operands, labels, strict=True):
        for position, label in enumerate(own):
            if label is None or common[label].chosen is None:
                x = packed(x, [position])
                x = x if label is None else with_length(x, position, common[label].length)
        results.append(x)
    return results, common


def _other_than_one(x: Value, y: Value) -> Value:
    return scalar.where(scalar.equal(x, 1), y, x)


def _common_length(x: Integer, y: Integer) -> Integer:
    if x == 1 or y == 1 or x == y:
        return y if x == 1 else x
    if isinstance(x, int) and isinstance(y, int):
        raise ValueError(f"lengths {x} and {y} cannot be broadcast together")
    for sure in sorted((x, y), key=lambda n: isinstance(n, Symbolic)):
        if not low(sure) <= 1 <= high(sure):
            return sure
    ends = min(low(x), low(y)), max(high(x), high(y))
    return symbolic.derived(_other_than_one, lambda x, y: y if x == 1 else x, (x, y), ends)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """As NumPy's. Run-time lengths are checked when an array is broadcast to the result."""
    ndim = max(map(len, shapes), default=0)
    columns = zip(*((1,) * (ndim - len(shape)) + shape for shape in shapes), strict=True)
    try:
        return as_shape(functools.reduce(_common_length, column) for column in columns)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise ValueError(f"shapes {listed} cannot be broadcast together") from None
