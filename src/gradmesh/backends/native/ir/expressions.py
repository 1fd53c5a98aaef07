"""What a kernel computes for one element: scalar expressions over affine indices."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gradmesh.ir import BOOL, INDEX, DType
from gradmesh.layout import Interval


class Axis(NamedTuple):
    """A loop of a kernel."""

    number: int
    length: int


class Affine(NamedTuple):
    """A constant plus multiples of loop indices."""

    constant: int = 0
    terms: tuple[tuple[Axis, int], ...] = ()

    @staticmethod
    def combine(constant: int, scaled: Iterable[tuple[Affine, int]]) -> Affine:
        terms: dict[Axis, int] = {}
        for affine, scale in scaled:
            constant += affine.constant * scale
            for axis, step in affine.terms:
                terms[axis] = terms.get(axis, 0) + step * scale
        return Affine(constant, tuple(sorted(term for term in terms.items() if term[1])))

    def shifted(self, amount: int) -> Affine:
        return Affine(self.constant + amount, self.terms)

    def step(self, axis: Axis | None) -> int:
        for own, step in self.terms:
            if own == axis:
                return step
        return 0

    def bounds(self, ranges: Mapping[Axis, Interval] = {}) -> Interval:
        """The half-open range of values, where axes not in `ranges` run their whole length."""
        low = high = self.constant
        for axis, step in self.terms:
            start, stop = ranges.get(axis) or (0, axis.length)
            low += step * (start if step > 0 else stop - 1)
            high += step * (stop - 1 if step > 0 else start)
        return low, high + 1


Index = tuple[Affine, ...]


class Guard(NamedTuple):
    """The condition `start <= position < stop`."""

    position: Affine
    start: int
    stop: int

    def decided(self, ranges: Mapping[Axis, Interval] = {}) -> bool | None:
        low, high = self.position.bounds(ranges)
        if high <= self.start or self.stop <= low or self.stop <= self.start:
            return False
        return True if self.start <= low and high <= self.stop else None


def undecided(guards: Iterable[Guard]) -> tuple[Guard, ...] | None:
    """The guards that may go either way, or None if one never holds."""
    outcomes = [(guard, guard.decided()) for guard in guards]
    if any(outcome is False for _, outcome in outcomes):
        return None
    return tuple(guard for guard, outcome in outcomes if outcome is None)


class Buffer:
    """Memory, or a pointer into other memory. Buffers with different roots never overlap.

    Attributes:
        nbytes: The size to set aside in the device's arena, or None for a pointer.
        keeps: Buffers that must stay allocated while this one is in use.
    """

    __slots__ = ("keeps", "nbytes", "number", "root")
    _numbers = itertools.count()

    def __init__(self, nbytes: int | None = None, root: Buffer | None = None) -> None:
        self.number = next(self._numbers)
        self.nbytes = nbytes
        self.root: Buffer = root or self
        self.keeps: Sequence[Buffer] = ()


class Node:
    """A scalar expression. Nodes compare by identity.

    Attributes:
        op: A scalar operation's name, or one of:
            `constant`, the NumPy scalar `detail`;
            `index`, the value of `position`;
            `guarded`, the first operand where all guards hold, and else the second;
            `load`, the element at `position` in the buffer `detail`, or 0 where a guard fails.
            Operands, if any, are a run-time offset and whether that is valid.
    """

    __slots__ = ("axes", "detail", "dtype", "guards", "op", "operands", "position")

    def __init__(
        self,
        op: str,
        dtype: DType,
        operands: Sequence[Node] = (),
        detail: Any = None,
        position: Affine = Affine(),  # noqa: B008
        guards: Sequence[Guard] = (),
    ) -> None:
        self.op = op
        self.dtype = dtype
        self.operands = operands
        self.detail = detail
        self.position = position
        self.guards = guards
        # A bit for each axis that the value depends on.
        self.axes = 0
        for operand in operands:
            self.axes |= operand.axes
        for affine in (position, *[guard.position for guard in guards]):
            for axis, _ in affine.terms:
                self.axes |= 1 << axis.number

    def with_operands(self, operands: Sequence[Node]) -> Node:
        if all(new is old for new, old in zip(operands, self.operands, strict=True)):
            return self
        return Node(self.op, self.dtype, operands, self.detail, self.position, self.guards)


def constant(number: Any, dtype: DType = INDEX) -> Node:
    return Node("constant", dtype, detail=number)


def operation(name: str, *operands: Node) -> Node:
    compares = name in ("less", "less_equal", "equal", "not_equal")
    return Node(name, BOOL if compares else operands[-1].dtype, operands)


def reachable(roots: Iterable[Node]) -> Iterator[Node]:
    """Each node once, after its operands."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack += [(operand, False) for operand in node.operands]
