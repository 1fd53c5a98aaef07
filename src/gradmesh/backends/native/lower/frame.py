"""The state of lowering one program: its live values, its memory and its statements."""

import itertools
import math
from collections import ChainMap, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence

from gradmesh.backends.native.ir import tensors
from gradmesh.backends.native.ir.expressions import (
    Affine,
    Axis,
    Buffer,
    Guard,
    Index,
    Inequalities,
    Node,
)
from gradmesh.backends.native.ir.folding import guarded
from gradmesh.backends.native.ir.statements import (
    Block,
    HostCall,
    Kernel,
    Statement,
    Store,
    kept_by,
    roots,
)
from gradmesh.backends.native.ir.tensors import Formula, Tensor, View
from gradmesh.backends.native.lower import fusion
from gradmesh.backends.native.lower.domains import narrowed, restricted, support
from gradmesh.ir import INDEX, ArrayType, Literal, Primitive, Shape, Value

# A tape is held as the address of its header.
HANDLE = ArrayType((), INDEX)
# A kernel's body is repeated for at most this many short elements, about one for each register.
MOST_UNROLLED = 16
# Forgetting older facts keeps each proof short.
MOST_FACTS = 48


def held_type(type: ArrayType) -> ArrayType:
    return HANDLE if type.tape else type


def loops_over(shape: Shape, unroll: bool = True) -> tuple[list[Axis], Iterator[Index]]:
    """The axes of a kernel over a shape, and the index of each element that one trip handles."""
    short = tensors.short_axes(shape)
    if not unroll or math.prod(shape[axis] for axis in short) > MOST_UNROLLED:
        short = range(0)
    axes: list[Axis] = []
    choices = []
    for axis, length in enumerate(shape):
        if length == 1 or axis in short:
            choices.append([Affine(position) for position in range(length)])
        else:
            axes.append(Axis(len(axes), length))
            choices.append([Affine(0, ((axes[-1], 1),))])
    return axes, itertools.product(*choices)


def copying(x: Tensor, target: View) -> Kernel:
    axes, indices = loops_over(x.shape)
    return Kernel(axes, [Store(target.buffer, target.position(i), x.at(i)) for i in indices])


class LiveValues:
    """The tensor of each variable that is still needed, and the variables that read each buffer."""

    def __init__(self) -> None:
        self._tensors: dict[Value, Tensor] = {}
        self._readers: dict[Buffer, dict[Value, None]] = defaultdict(dict)

    def __getitem__(self, value: Value) -> Tensor:
        return self._tensors[value]

    def __setitem__(self, value: Value, x: Tensor) -> None:
        self.discard(value)
        self._tensors[value] = x
        for buffer in x.sources:
            self._readers[buffer][value] = None

    def discard(self, value: Value) -> None:
        for buffer in self._tensors.pop(value).sources if value in self._tensors else ():
            del self._readers[buffer][value]

    def clear(self) -> None:
        self._tensors.clear()
        self._readers.clear()

    def readers(self, buffers: Iterable[Buffer]) -> list[Value]:
        # Sets have no order, and equal programs should get equal code.
        ordered = sorted(buffers, key=lambda buffer: buffer.number)
        return list({value: None for buffer in ordered for value in self._readers.get(buffer, ())})


class Frame:
    """A program that is being lowered: the whole, a loop's body, or a branch.

    Attributes:
        values: The variables that are still needed.
        writable: Arrays that may be updated in place once no live value reads them, by buffer.
        destinations: Where outputs must end up, so that they can be computed there.
        final_values: For a value that only updates in place lead from to an output, that output.
        overwritten: The inputs that outputs replace.
        last_steps: Values that only elementwise steps lead from, and only to such outputs.
        may_reorder: Whether sums may take any order, since no replica must get the same bits.
        facts: What holds of the symbols at this point.
        symbols: The affine form that stands for each integer that has one.
        invariant: For each buffer that a loop only reads, the frame around that loop.
        borrowed: Other threads' memory, which this one may read until its next barrier.
        lent: This thread's memory, which others may read until their next barrier.
    """

    def __init__(self, parent: Frame | None = None) -> None:
        self.block = Block()
        self.values = LiveValues()
        self.writable: dict[Buffer, View] = {}
        self.destinations: dict[Value, View] = {}
        self.may_reorder: bool = bool(parent and parent.may_reorder)
        self.final_values: dict[Value, Value] = {}
        self.overwritten: set[Buffer] = set()
        self.last_steps: set[Value] = set()
        self.facts: Inequalities = parent.facts if parent else ()
        # Those that hold throughout the block.
        self.first_facts = self.facts
        self.symbols: ChainMap[Hashable, Affine] = (
            parent.symbols.new_child() if parent else ChainMap()
        )
        self.invariant: dict[Buffer, Frame] = dict(parent.invariant) if parent else {}
        self.borrowed: set[Buffer] = set()
        self.lent: set[Buffer] = set()
        self.source: str = parent.source if parent else ""
        # These stand for memory that has no buffer of its own, to keep its accesses in order.
        self.effects: Buffer = parent.effects if parent else Buffer()
        self.tapes: dict[object, Buffer] = parent.tapes if parent else defaultdict(Buffer)

    def tensor(self, value: Value) -> Tensor:
        if isinstance(value, Literal):
            return tensors.filled(value.type, value.whole())
        return self.values[value]

    def add(self, statement: Statement, early: bool = False) -> None:
        statement.source, statement.facts = self.source, self.facts
        if isinstance(statement, Kernel):
            if all(axis.length for axis in statement.axes) and statement.stores:
                fusion.add_kernel(self.block, narrowed(statement, self.facts))
        elif early:
            fusion.add_early(self.block, statement)
        else:
            self.block.statements.append(statement)

    def add_nested(self, statement: Statement) -> None:
        for block in statement.blocks:
            for inner in block.statements:
                statement.reads |= inner.reads - block.buffers
                statement.writes |= inner.writes - block.buffers
        self.add(statement)

    def learn(self, facts: Iterable[Affine]) -> None:
        new = [fact for fact in facts if fact.bounds()[0] < 0 and fact not in self.facts]
        self.facts = (*self.facts, *new)[-MOST_FACTS:]
        if not self.block.statements:
            self.first_facts = self.facts

    def scratch(self, nbytes: int) -> Buffer:
        buffer = Buffer(nbytes)
        self.block.buffers.add(buffer)
        return buffer

    def allocate(self, type: ArrayType, strides: Shape | None = None) -> View:
        view = View(type, self.scratch(type.nbytes), strides)
        self.writable[view.buffer] = view
        return view

    def place_for(self, result: Value) -> View:
        return self.destinations.pop(result, None) or self.allocate(held_type(result.type))

    def place_to_update(self, result: Value | None, type: ArrayType) -> View:
        """New memory for a value, which is that of the output that later updates turn it into."""
        output = self.final_values.get(result) if result else None
        if output not in self.destinations:
            return self.allocate(type)
        view = self.destinations.pop(output)
        self.writable[view.buffer] = view
        return view

    def store(self, x: Tensor, target: View) -> View:
        """Write `x` to a view that it does not overlap, other than element for element."""
        if not target.same_as(x):
            self.add(copying(x, target))
        return target

    def copy(self, x: Tensor, strides: Shape | None = None) -> View:
        return self.store(x, self.allocate(x.type, strides))

    def view(self, x: Tensor) -> View:
        return x if isinstance(x, View) else self.copy(x)

    def computed(self, x: Tensor) -> Tensor:
        """A copy in memory. One that is constant outside a range is stored only inside it."""
        if not x.is_ragged:
            return self.copy(x)
        axes, (index,) = loops_over(x.shape, unroll=False)
        guards, outside = support(x.at(index), self.facts)
        if not guards:
            return self.copy(x)
        inside = View(x.type, self.scratch(x.type.nbytes))
        whole = Kernel(axes, [Store(inside.buffer, inside.position(index), x.at(index))])
        self.add(restricted(whole, tuple(guard.position for guard in guards), self.facts))

        def element(own: Index) -> Node:
            values = {
                old.terms[0][0]: new for old, new in zip(index, own, strict=True) if old.terms
            }
            moved = [Guard.of(guard.position.substituted(values)) for guard in guards]
            return guarded(moved, inside.at(own), outside)

        formula = Formula(x.shape, x.dtype, element, [inside])
        formula.is_ragged = True
        return formula

    def evict(self, buffers: Collection[Buffer]) -> None:
        """Copy out the live values that read these buffers."""
        for value in self.values.readers(buffers):
            self.values[value] = self.computed(self.values[value])

    def detached(self, x: Tensor, buffers: Collection[Buffer]) -> Tensor:
        return x if kept_by(x.sources).isdisjoint(buffers) else self.copy(x)

    def owned(self, x: Tensor) -> View | None:
        """The value's own memory, if copying out the live values that read it costs less than
        copying all of it."""
        if not isinstance(x, View) or x.buffer not in self.writable or x.buffer in self.lent:
            return None
        readers = [self.values[value] for value in self.values.readers([x.buffer.root])]
        needed = sum(reader.size for reader in readers if not reader.is_ragged)
        return x if x.same_as(self.writable[x.buffer]) and needed < x.size else None

    def claim(
        self, x: Tensor, unread: Mapping[Buffer, int] = {}, result: Value | None = None
    ) -> View:
        """The value in memory that may be overwritten, to become `result`.

        `unread` counts, for each buffer, the other operands that the caller has yet to read.
        """
        if (own := self.owned(x)) and not unread.get(own.buffer.root):
            self.evict([own.buffer.root])
            return own
        return self.store(x, self.place_to_update(result, x.type))

    def call_host(
        self,
        op: Primitive,
        operands: Sequence[Tensor],
        results: Sequence[View],
        condition: View | None = None,
    ) -> None:
        views = [self.view(x) for x in operands]
        reads = roots([*views, *[condition] * (condition is not None)])  # type: ignore[list-item]
        writes = roots(results) | ({self.effects} if op.has_effects else set())
        self.add(HostCall(op, views, results, condition, reads=reads, writes=writes))
