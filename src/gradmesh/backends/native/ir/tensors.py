"""Arrays during lowering: strided views of memory, and formulas that are not stored yet."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from enum import Enum, auto
from typing import Any

from gradmesh.backends.native.ir.expressions import (
    Affine,
    Axis,
    Buffer,
    Guard,
    Index,
    Node,
    constant,
    operation,
    resolved,
    undecided,
)
from gradmesh.backends.native.ir.folding import (
    affine_of,
    decided_by_ranges,
    folded,
    guarded,
    integer,
)
from gradmesh.backends.shard_memory import row_major
from gradmesh.ir import BOOL, INDEX, ArrayType, DType, Shape
from gradmesh.primitives.arrays.gather_scatter import NOTHING, Indexed
from gradmesh.primitives.arrays.movement import reshape_groups
from gradmesh.primitives.arrays.window import Span

# An axis no longer than the widest float32 vector wastes lanes, and pays for a loop around each.
SHORT_LENGTH = 16
# Each short element becomes a stream of its own, and the first cache has 512 lines.
MOST_SHORT_ELEMENTS = 256
# Up to this many streams cost nothing, so one vector along the long axis is enough to gain.
FREE_STREAMS, ONE_VECTOR = 4, 8
# More of them repay the change of order at a program's edges only along an axis this long.
LONG_LENGTH = 1024


class Order(Enum):
    """How an array lies in memory: as its shape suggests, by rows, or last axis outermost."""

    USUAL = auto()
    ROWS = auto()
    COLUMNS = auto()


_orders: ContextVar[Mapping[int, Order]] = ContextVar("orders", default=frozendict())


def _order(shape: Shape) -> Order:
    return _orders.get().get(shape[-1], Order.USUAL) if shape else Order.USUAL


def storing(orders: Mapping[int, Order]) -> AbstractContextManager[object]:
    """A scope in which new arrays with some last lengths have other orders."""
    return _orders.set(orders)


def short_axes(shape: Shape, order: Order | None = None) -> range:
    """The last axes, if they are stored outermost. Loops over them are unrolled, if they are short.

    Usually, those are axes too short for a vector that follow one that is long enough.
    """
    match order or _order(shape):
        case Order.ROWS:
            return range(0)
        case Order.COLUMNS if math.prod(shape[:-1]) >= ONE_VECTOR:
            return range(len(shape) - 1, len(shape))
    for axis in reversed(range(len(shape))):
        rest = shape[axis + 1 :]
        if max(rest, default=0) > SHORT_LENGTH or math.prod(rest) > MOST_SHORT_ELEMENTS:
            break
        if math.prod(rest) > 1 and shape[axis] >= (
            ONE_VECTOR if math.prod(rest) <= FREE_STREAMS else LONG_LENGTH
        ):
            return range(axis + 1, len(shape))
    return range(0)


def ordered_strides(shape: Shape, order: Sequence[int]) -> Shape:
    """Dense strides, with the axes from outermost to innermost in this order."""
    strides = dict(zip(order, row_major(tuple(shape[axis] for axis in order)), strict=True))
    return tuple(strides[axis] for axis in range(len(shape)))


def usual_strides(shape: Shape) -> Shape:
    return _strides(shape, _order(shape))


@functools.lru_cache(maxsize=4096)
def _strides(shape: Shape, order: Order) -> Shape:
    short = short_axes(shape, order)
    return ordered_strides(shape, [*short, *range(len(shape) - len(short))])


class Tensor:
    """Attributes:
    sources: The roots of the buffers that it reads.
    cost: About how many instructions an element takes.
    choices: Between how many pieces, past the first, an element chooses by its position.
    footprint: The most elements that it reads of one buffer.
    is_ragged: Whether it may have guards that change at places known only at run time.
    has_moving_positions: Whether it is computed from positions and symbols alone, with some symbol.
    """

    shape: Shape
    dtype: DType
    sources: frozenset[Buffer]
    cost: int
    footprint: int
    choices = 0
    is_ragged = has_moving_positions = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def type(self) -> ArrayType:
        return ArrayType(self.shape, self.dtype)

    def at(self, index: Index) -> Node:
        """One element. An index out of range is safe, and gives some value."""
        raise TypeError

    def moved(self, shape: Shape, locate: Callable[[Index], Index]) -> Tensor:
        """The tensor whose element at an index is this one's at `locate(index)`, an affine map."""
        return Formula(shape, self.dtype, lambda index: self.at(locate(index)), [self], 0)


class Formula(Tensor):
    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        element: Callable[[Index], Node],
        parts: Sequence[Tensor] = (),
        cost: int = 0,
        choices: int = 0,
    ) -> None:
        self.shape, self.dtype = shape, dtype
        self.sources = frozenset().union(*[part.sources for part in parts])
        self.cost = cost + sum(part.cost for part in dict.fromkeys(parts))
        self.choices = choices + sum(part.choices for part in dict.fromkeys(parts))
        self.footprint = max([part.footprint for part in parts], default=0)
        self.depth: int = 1 + max([p.depth for p in parts if isinstance(p, Formula)], default=0)
        self.is_ragged = any(part.is_ragged for part in parts)
        self.has_moving_positions = not self.sources and any(p.has_moving_positions for p in parts)
        self._element = element
        self._known: dict[Index, Node] = {}

    def at(self, index: Index) -> Node:
        if index not in self._known:
            self._known[index] = self._element(index)
        return self._known[index]


class View(Tensor):
    """Strides and the offset count elements."""

    cost = 0

    def __init__(
        self, type: ArrayType, buffer: Buffer, strides: Shape | None = None, offset: int = 0
    ) -> None:
        self.shape, self.dtype = type.shape, type.dtype
        self.buffer, self.offset = buffer, offset
        pairs = zip(
            usual_strides(type.shape) if strides is None else strides, type.shape, strict=True
        )
        self.strides = tuple([stride if length > 1 else 0 for stride, length in pairs])
        self.sources = frozenset([buffer.root])
        self.footprint = math.prod(n for n, s in zip(self.shape, self.strides, strict=True) if s)

    @property
    def is_usual(self) -> bool:
        """Whether it lies in memory as a new array of its shape would, wherever that starts."""
        return self.strides == View(self.type, self.buffer).strides

    @property
    def span(self) -> int:
        """The bytes from its first element to the end of its last."""
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize if self.size else 0

    def same_as(self, other: Tensor) -> bool:
        return isinstance(other, View) and (self.buffer, self.offset, self.strides, self.shape) == (
            other.buffer,
            other.offset,
            other.strides,
            other.shape,
        )

    def position(self, index: Index) -> Affine:
        return Affine.combine(self.offset, zip(index, self.strides, strict=True))

    def at(self, index: Index, dynamic: Sequence[Node] = ()) -> Node:
        if not index and not dynamic:
            return self._only_element
        guards = undecided(map(Guard, index, [0] * len(index), self.shape))
        if guards is None:
            return constant(0, self.dtype)
        buffer, position = resolved(self.buffer, self.position(index), self.dtype)
        return Node("load", self.dtype, dynamic, buffer, position, guards)

    @functools.cached_property
    def _only_element(self) -> Node:
        """A scalar is always the same node, by which it is known once it has a symbol."""
        return Node("load", self.dtype, (), *resolved(self.buffer, Affine(self.offset), self.dtype))

    def moved(self, shape: Shape, locate: Callable[[Index], Index]) -> View:
        def offset(unit: int) -> int:
            return self.position(
                locate(tuple(Affine(a == unit) for a in range(len(shape))))
            ).constant

        origin = offset(-1)
        strides = tuple(offset(axis) - origin for axis in range(len(shape)))
        return View(ArrayType(shape, self.dtype), self.buffer, strides, origin)

    def merged(self, axes: Sequence[int]) -> tuple[int, int] | None:
        """The length and stride of some axes as one, if their strides allow that."""
        length, stride = 1, 0
        for axis in reversed(axes):
            if length == 1:
                stride = self.strides[axis]
            elif self.shape[axis] > 1 and self.strides[axis] != length * stride:
                return None
            length *= self.shape[axis]
        return length, stride


def filled(type: ArrayType, number: Any) -> Tensor:
    node = constant(number, type.dtype)
    return Formula(type.shape, type.dtype, lambda index: node)


def counting(length: int, start: int) -> Tensor:
    return Formula((length,), INDEX, lambda index: integer(index[0].shifted(start)))


def scalar(node: Node) -> Tensor:
    """A value that reads no memory, and costs next to nothing."""
    formula = Formula((), node.dtype, lambda index: node)
    formula.has_moving_positions = node.op != "constant"
    return formula


def any_index(shape: Shape) -> Index:
    return tuple(Affine.of(Axis(a, n)) if n > 1 else Affine() for a, n in enumerate(shape))


def _broadcast_index(index: Index, shape: Shape) -> Index:
    pairs = zip(index[len(index) - len(shape) :], shape, strict=True)
    return tuple([position if length != 1 else Affine() for position, length in pairs])


def broadcast(x: Tensor, shape: Shape) -> Tensor:
    return x.moved(shape, lambda index: _broadcast_index(index, x.shape))


def mapped(name: str, result: ArrayType, operands: Sequence[Tensor], cost: int = 1) -> Tensor:
    def element(index: Index) -> Node:
        nodes = [x.at(_broadcast_index(index, x.shape)) for x in operands]
        return folded(name, result.dtype, nodes)

    formula = Formula(result.shape, result.dtype, element, operands, cost)
    formula.is_ragged |= formula.has_moving_positions and result.dtype == BOOL and result.size > 1
    return formula


def transposed(x: Tensor, order: Sequence[int]) -> Tensor:
    shape = tuple(x.shape[axis] for axis in order)
    return x.moved(shape, lambda index: tuple(index[order.index(a)] for a in range(len(order))))


def stepped(x: Tensor, axis: int, start: int, step: int, shape: Shape) -> Tensor:
    def locate(index: Index) -> Index:
        return (*index[:axis], Affine.combine(start, [(index[axis], step)]), *index[axis + 1 :])

    return x.moved(shape, locate)


def reshaped(x: Tensor, shape: Shape) -> Tensor | None:
    """None if that would take a division for each element."""
    groups = reshape_groups(x.shape, shape)
    if any(len(old) > 1 and not (isinstance(x, View) and x.merged(old)) for old, _ in groups):
        return None

    def locate(index: Index) -> Index:
        located = [Affine()] * len(x.shape)
        for old, new in groups:
            steps = row_major(tuple(shape[axis] for axis in new))
            located[old[-1]] = Affine.combine(0, zip([index[a] for a in new], steps, strict=True))
        return tuple(located)

    return x.moved(shape, locate)


def cropped(x: Tensor, starts: Sequence[int], shape: Shape) -> Tensor:
    return x.moved(shape, lambda index: tuple(map(Affine.shifted, index, starts)))


def _choose(
    guards: Sequence[Guard], inside: Callable[[], Node], outside: Callable[[], Node]
) -> Node:
    open_guards = undecided(guards)
    if not open_guards:
        return outside() if open_guards is None else inside()
    return guarded(open_guards, inside(), outside())


def shifted(x: Tensor, axis: int, offset: Affine, shape: Shape) -> Tensor:
    """Positions from `offset` on along an axis, with zeros beyond `x`."""

    def element(index: Index) -> Node:
        position = index[axis].plus(offset)
        return _choose(
            [Guard(position, 0, x.shape[axis])],
            lambda: x.at((*index[:axis], position, *index[axis + 1 :])),
            lambda: constant(0, x.dtype),
        )

    formula = Formula(shape, x.dtype, element, [x])
    formula.is_ragged = True
    return formula


def windowed(x: Tensor, spans: Sequence[Span]) -> Tensor:
    part = cropped(x, [span.start for span in spans], tuple(span.size for span in spans))
    shape = tuple(span.length for span in spans)
    if shape == part.shape:
        return part

    def element(index: Index) -> Node:
        pairs = list(zip(index, spans, strict=True))
        return _choose(
            [Guard(position, *span.target) for position, span in pairs if span.size < span.length],
            lambda: part.at(tuple(position.shifted(-span.offset) for position, span in pairs)),
            lambda: constant(0, x.dtype),
        )

    return Formula(shape, x.dtype, element, [part], choices=1)


def overlaid(x: Tensor, update: Tensor, corner: Sequence[int]) -> Tensor:
    def element(index: Index) -> Node:
        inside = tuple(
            position.shifted(-start) for position, start in zip(index, corner, strict=True)
        )
        guards = list(map(Guard, inside, [0] * len(inside), update.shape))
        return _choose(guards, lambda: update.at(inside), lambda: x.at(index))

    return Formula(x.shape, x.dtype, element, [x, update], choices=1)


def joined(pieces: Sequence[Tensor], axis: int, shape: Shape) -> Tensor:
    def element(index: Index, number: int = 0, start: int = 0) -> Node:
        def own() -> Node:
            return pieces[number].at(
                (*index[:axis], index[axis].shifted(-start), *index[axis + 1 :])
            )

        if number == len(pieces) - 1:
            return own()
        stop = start + pieces[number].shape[axis]
        return _choose(
            [Guard(index[axis], start, stop)], own, lambda: element(index, number + 1, stop)
        )

    return Formula(shape, pieces[0].dtype, element, pieces, choices=len(pieces) - 1)


def indexed(
    op: Indexed, x: View, indices: Sequence[Tensor], index: Index
) -> tuple[Index, tuple[Node, Node]]:
    """For an element of a selection: its index in `x` but for the selected axes, and for those,
    the run-time offset and whether that is inside."""
    end = op.axis + len(indices[0].shape) - op.batch
    offsets, inside = [], []
    for axis, positions in enumerate(indices, op.axis):
        position = positions.at((*index[: op.batch], *index[op.axis : end]))
        offsets.append(operation("multiply", position, constant(x.strides[axis])))
        inside.append(decided_by_ranges(operation("less_equal", constant(0), position)))
        inside.append(decided_by_ranges(operation("less", position, constant(x.shape[axis]))))
    inside = [test for test in inside if not (test.op == "constant" and test.detail)] or inside[:1]
    static = (*index[: op.axis], *[Affine()] * len(indices), *index[end:])
    return static, (combined("add", offsets), combined("bitwise_and", inside))


def gathered(op: Indexed, x: View, indices: Sequence[Tensor], shape: Shape) -> Tensor:
    def element(index: Index) -> Node:
        end = op.axis + len(indices[0].shape) - op.batch
        own = [affine_of(y.at((*index[: op.batch], *index[op.axis : end]))) for y in indices]
        if len(known := list(filter(None, own))) == len(own):
            # Positions that are affine make it a strided read.
            return _choose(
                list(map(Guard, known, [0] * len(known), x.shape[op.axis :])),
                lambda: x.at((*index[: op.axis], *known, *index[end:])),
                lambda: constant(NOTHING, x.dtype),
            )
        static, dynamic = indexed(op, x, indices, index)
        return operation("where", dynamic[1], x.at(static, dynamic), constant(NOTHING, x.dtype))

    return Formula(shape, x.dtype, element, [x, *indices], cost=8)


def combined(op: str, terms: Sequence[Node]) -> Node:
    return functools.reduce(functools.partial(operation, op), terms)
