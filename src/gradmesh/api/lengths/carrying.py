"""Arrays with run-time lengths as the state of a loop, or the result of a branch.

    x = concat([x, v])   ->   state: data[capacity], length

A length that is the same on every trip or path stays outside. Any other is carried beside the data.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gradmesh.api.lengths import symbolic
from gradmesh.api.lengths.bounded import Axis, as_shape, axes_of, bounded, data_of, packed, resized
from gradmesh.api.lengths.checks import checked
from gradmesh.api.lengths.integers import assume
from gradmesh.api.lengths.symbolic import Symbolic, capacity
from gradmesh.errors import OutOfRoom
from gradmesh.ir import Shape, Value, Var, current_builder
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.ranges import MaskDerivative, OnlyWhere

# State that grows without a known bound first gets room for this many elements, or for this many
# times its size. Each time that a call runs out, it gets that many times more.
_FIRST_ROOM, GROWTH = 4096, 4
# The bound that a loop's count gives may be far too high, so it is taken only up to this size.
_MOST_FORESEEN = 1 << 24


@dataclass(frozen=True)
class Varying:
    """Stands in a shape for a length that differs between trips or paths.

    Attributes:
        is_guess: Whether the length may outgrow the capacity, so that the call must run again.
        joins_fixed: Whether it only stands for several fixed lengths.
    """

    capacity: int
    is_guess: bool = False
    joins_fixed: bool = False

    def __repr__(self) -> str:
        return f"at most {self.capacity}"


def _room(length: Any) -> int:
    return length.capacity if isinstance(length, Varying) else capacity(length)


def _is_inner(x: object) -> bool:
    """Whether an integer depends on a value of the present branch, body or function."""
    if isinstance(x, Symbolic):
        return any(_is_inner(y) for atoms in x.terms for atom in atoms for y in atom.operands)
    return isinstance(x, Var) and x.builder is current_builder()


def seen_from_outside(shape: Shape) -> Shape:
    """The shape of an array that leaves the present branch or body."""
    return tuple(Varying(capacity(n)) if _is_inner(n) else n for n in shape)  # type: ignore[misc]


def fixed_for_outside(x: Value, use: str) -> Value:
    """An array that leaves a function whose lengths nothing carries out."""
    if not any(map(_is_inner, x.shape)):
        return x
    axes = [Axis(symbolic.fixed(n, use) if _is_inner(n) else n) for n in x.shape]
    return bounded(data_of(packed(x)), axes)


def _joined(x: Any, y: Any) -> Any:
    if x == y:
        return x
    room = max(_room(x), _room(y))
    kept = (own for own in (x, y) if isinstance(own, Varying) and own.capacity == room)
    return next(kept, Varying(room, joins_fixed=isinstance(x, int) and isinstance(y, int)))


def joined(x: Shape, y: Shape) -> Shape:
    """A shape that suits both, which have one rank."""
    return tuple(map(_joined, x, y))


def widened(old: Shape, new: Shape, trips: int | None) -> Shape:
    """The shape for a loop's state, after a trip has made `new` of `old`.

    A varying length whose capacity still rises would do so for ever, and gets a guess.
    """
    builder, found = current_builder(), list[Any]()
    assert builder is not None
    before: Any
    for axis, (before, after) in enumerate(zip(old, joined(old, new), strict=True)):
        if isinstance(before, Varying) and before.is_guess:
            found.append(before)
        elif isinstance(before, Varying) and _room(after) > before.capacity:
            row = max(1, math.prod(map(_room, new[:axis] + new[axis + 1 :])))
            guess = max(_FIRST_ROOM // row, GROWTH * before.capacity, 1)
            if trips is not None:
                bound = before.capacity + trips * (_room(after) - before.capacity)
                guess = bound if bound * row <= _MOST_FORESEEN else min(bound, guess)
            found.append(Varying(max(_room(after), guess * builder.shared.room), is_guess=True))
        else:
            found.append(after)
    return tuple(found)


def empty(shape: Shape) -> Shape:
    return tuple(0 if isinstance(length, Varying) else length for length in shape)


def _is_computed_anew(data: Value) -> bool:
    """Whether its padding would cost work, which it does not where an array is updated in place."""
    equation = data.equation if isinstance(data, Var) else None
    while (
        equation
        and isinstance(equation.op, MaskDerivative)
        and isinstance(equation.operands[0], Var)
    ):
        equation = equation.operands[0].equation
    return bool(equation and equation.op.is_elementwise and not equation.op.selects)


class Port:
    """How one array passes a boundary: as padded data, and one integer for each `Varying` axis."""

    def __init__(self, shape: Shape) -> None:
        self._shape: Sequence[Any] = shape

    @property
    def varying(self) -> list[Varying]:
        return [own for own in self._shape if isinstance(own, Varying)]

    def data(self, x: Value) -> Value:
        whole = packed(x)
        data = resized(data_of(whole), list(map(_room, self._shape)))
        if whole is not x or _is_computed_anew(data):
            for position, axis in enumerate(axes_of(whole)):
                if not axis.is_fixed:
                    data = OnlyWhere()(data, axis.counts(data.shape, position))
        return data

    def lengths(self, x: Value) -> list[Value]:
        pairs = zip(x.shape, self._shape, strict=True)
        return [_within(length, own) for length, own in pairs if isinstance(own, Varying)]

    def whole(self, data: Value, lengths: Iterator[Value]) -> Value:
        shape = as_shape(
            assume(next(lengths), 0, own.capacity) if isinstance(own, Varying) else own
            for own in self._shape
        )
        return data if shape == data.shape else bounded(data, list(map(Axis, shape)))


class EqualLengths:
    """Which of a loop's lengths stay equal, as those of `x[keep]` and `y[keep]` do.

    Those that start alike are taken to, until a trace of the body shows them apart.
    """

    def __init__(self) -> None:
        # For each length, the number of the first that equals it.
        self._firsts: list[int] = []

    def _split_by(self, keys: Iterable[Hashable]) -> None:
        seen: dict[Hashable, int] = {}
        pairs = zip(self._firsts, keys, strict=True)
        self._firsts = [seen.setdefault(pair, number) for number, pair in enumerate(pairs)]

    def begin(self, ports: Sequence[Port], starts: Sequence[Value]) -> None:
        if len(starts) != len(self._firsts):
            self._firsts = [0] * len(starts)
        rooms = [own.capacity for port in ports for own in port.varying]
        self._split_by(zip(starts, rooms, strict=True))

    def shared(self, lengths: Sequence[Value]) -> Iterator[Value]:
        return (lengths[first] for first in self._firsts)

    def hold(self, ends: Callable[[], Sequence[Value]]) -> bool:
        """Whether the trace was right to take them as equal."""
        before = self._firsts
        if len(set(before)) < len(before):
            self._split_by(ends())
        return self._firsts == before


def _within(length: symbolic.Integer, limit: Varying) -> Value:
    found, builder = symbolic.value(length), current_builder()
    if capacity(length) <= limit.capacity:
        return found
    assert builder is not None
    builder.shared.may_run_out = True
    message = (
        f"a loop's state has outgrown its room for {limit.capacity} entries; put gm.compile "
        "around the whole call, which then makes more room"
    )
    return checked(found, scalar.less_equal(found, limit.capacity), OutOfRoom, message, list)


def flattened(ports: Sequence[Port], values: Sequence[Value]) -> list[Value]:
    """The data of each array, and then all the lengths that are carried."""
    pairs = list(zip(ports, values, strict=True))
    return [*(p.data(x) for p, x in pairs), *(n for p, x in pairs for n in p.lengths(x))]


def rebuilt(ports: Sequence[Port], values: Iterator[Value]) -> list[Value]:
    data = [next(values) for _ in ports]
    return [port.whole(x, values) for port, x in zip(ports, data, strict=True)]
