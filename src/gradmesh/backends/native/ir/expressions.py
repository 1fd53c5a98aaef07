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
    """A constant plus multiples of loop indices, and of integers known at run time."""

    constant: int = 0
    terms: tuple[tuple[Axis, int], ...] = ()
    symbols: tuple[tuple[Symbol, int], ...] = ()

    @staticmethod
    def of(variable: Axis | Symbol) -> Affine:
        if isinstance(variable, Symbol):
            return Affine(0, (), ((variable, 1),))
        return Affine(0, ((variable, 1),))

    @staticmethod
    def combine(constant: int, scaled: Iterable[tuple[Affine, int]]) -> Affine:
        terms: dict[Axis, int] = {}
        symbols: dict[Symbol, int] = {}
        for affine, scale in scaled:
            constant += affine.constant * scale
            for axis, step in affine.terms:
                terms[axis] = terms.get(axis, 0) + step * scale
            for symbol, step in affine.symbols:
                symbols[symbol] = symbols.get(symbol, 0) + step * scale
        return Affine(
            constant,
            tuple(sorted(term for term in terms.items() if term[1])),
            tuple(sorted(term for term in symbols.items() if term[1])) if symbols else (),
        )

    def shifted(self, amount: int) -> Affine:
        return Affine(self.constant + amount, self.terms, self.symbols)

    def plus(self, other: Affine, scale: int = 1) -> Affine:
        return Affine.combine(0, [(self, 1), (other, scale)])

    def minus(self, other: Affine) -> Affine:
        return self.plus(other, -1)

    def times(self, scale: int) -> Affine:
        return Affine.combine(0, [(self, scale)])

    def substituted(self, values: Substitution) -> Affine:
        pairs = [(values.get(x) or Affine.of(x), step) for x, step in self.steps]
        return Affine.combine(self.constant, pairs)

    @property
    def steps(self) -> list[tuple[Axis | Symbol, int]]:
        return [*self.terms, *self.symbols]

    @property
    def is_constant(self) -> bool:
        return not self.terms and not self.symbols

    @property
    def mask(self) -> int:
        """A bit for each axis that it depends on."""
        return sum(1 << axis.number for axis, _ in self.terms)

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
        for symbol, step in self.symbols:
            low += step * (symbol.low if step > 0 else symbol.high - 1)
            high += step * (symbol.high - 1 if step > 0 else symbol.low)
        return low, high + 1


Index = tuple[Affine, ...]
# Forms to put in place of axes and symbols.
type Substitution = Mapping[Any, Affine]
# Each of these is at least zero.
Inequalities = tuple[Affine, ...]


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

    @staticmethod
    def of(inequality: Affine) -> Guard:
        return Guard(inequality, 0, max(1, inequality.bounds()[1]))

    @property
    def inequalities(self) -> Inequalities:
        """Those of its two sides that can fail."""
        sides = self.position.shifted(-self.start), Affine(self.stop - 1).minus(self.position)
        return tuple(side for side in sides if side.bounds()[0] < 0)

    @property
    def is_ragged(self) -> bool:
        """Whether the place where it changes along a loop is not fixed."""
        return len(self.position.terms) + bool(self.position.symbols) > 1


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


class Symbol(Buffer):
    """An integer that the driver holds in a register, with `low <= value < high`.

    It is ordered among statements, and passed to kernels, as a pointer is.
    """

    __slots__ = ("definition", "high", "low")

    def __init__(self, low: int, high: int, definition: Node | None = None) -> None:
        super().__init__()
        self.low, self.high, self.definition = low, high, definition

    def __lt__(self, other: Symbol) -> bool:
        return self.number < other.number


class Moved(Buffer):
    """A pointer that is `distance` elements past another, wherever it is used."""

    __slots__ = ("base", "distance", "itemsize")

    def __init__(self, base: Buffer, distance: Affine, dtype: DType) -> None:
        super().__init__(root=base.root)
        self.base, self.distance = resolved(base, distance, dtype)
        self.itemsize = dtype.itemsize


def resolved(buffer: Buffer, position: Affine, dtype: DType) -> tuple[Buffer, Affine]:
    """The same element, counted from the pointer that others were moved from."""
    if isinstance(buffer, Moved) and buffer.itemsize == dtype.itemsize:
        return buffer.base, position.plus(buffer.distance)
    return buffer, position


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


def symbols_of(nodes: Iterable[Node]) -> set[Symbol]:
    """Those that the nodes name themselves, and not through their operands."""
    found: set[Symbol] = set()
    for node in nodes:
        for position in (node.position, *[guard.position for guard in node.guards]):
            if position.symbols:
                found.update(symbol for symbol, _ in position.symbols)
    return found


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
