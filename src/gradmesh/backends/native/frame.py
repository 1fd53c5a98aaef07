"""The state of lowering one program: its live values, its memory and its statements."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from gradmesh.backends.native import fusion, tensors
from gradmesh.backends.native.expressions import Affine, Axis, Buffer, Index
from gradmesh.backends.native.statements import (
    Block,
    HostCall,
    Kernel,
    Statement,
    Store,
    kept_by,
    roots,
)
from gradmesh.backends.native.tensors import Tensor, View
from gradmesh.ir import INDEX, ArrayType, Primitive, Shape, Value
from gradmesh.ir.program import Literal

# A tape is held as the address of its header.
HANDLE = ArrayType((), INDEX)
MOST_UNROLLED = 16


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


class Frame:
    """Attributes:
    values: The variables that are still needed.
    writable: Arrays that may be updated in place once no live value reads them, by buffer.
    homes: Where outputs must end up, so that they can be computed there.
    steady: For each buffer that a loop only reads, the frame around that loop.
    borrowed: What peers posted at the last barrier.
    lent: What peers may read until the next barrier.
    """

    def __init__(self, parent: Frame | None = None) -> None:
        self.block = Block()
        self.values: dict[Value, Tensor] = {}
        self.writable: dict[Buffer, View] = {}
        self.homes: dict[Value, View] = {}
        self.steady: dict[Buffer, Frame] = dict(parent.steady) if parent else {}
        self.borrowed: set[Buffer] = set()
        self.lent: set[Buffer] = set()
        self.source: str = parent.source if parent else ""
        # These stand for memory that has no buffer of its own, to keep its accesses in order.
        self.effects: Buffer = parent.effects if parent else Buffer()
        self.tapes: dict[int, Buffer] = parent.tapes if parent else defaultdict(Buffer)

    def tensor(self, value: Value) -> Tensor:
        if isinstance(value, Literal):
            return tensors.filled(value.type, value.whole())
        return self.values[value]

    def add(self, statement: Statement, early: bool = False) -> None:
        statement.source = self.source
        if isinstance(statement, Kernel):
            if all(axis.length for axis in statement.axes) and statement.stores:
                fusion.add_kernel(self.block, statement)
        elif early:
            fusion.add_early(self.block, statement)
        else:
            self.block.statements.append(statement)

    def scratch(self, nbytes: int) -> Buffer:
        buffer = Buffer(nbytes)
        self.block.buffers.add(buffer)
        return buffer

    def allocate(self, type: ArrayType, strides: Shape | None = None) -> View:
        view = View(type, self.scratch(type.nbytes), strides)
        self.writable[view.buffer] = view
        return view

    def place_for(self, result: Value) -> View:
        return self.homes.pop(result, None) or self.allocate(held_type(result.type))

    def store(self, x: Tensor, target: View) -> View:
        """Write `x` to a view that it does not overlap, other than element for element."""
        if not target.same_as(x):
            self.add(copying(x, target))
        return target

    def copy(self, x: Tensor, strides: Shape | None = None) -> View:
        return self.store(x, self.allocate(x.type, strides))

    def view(self, x: Tensor) -> View:
        return x if isinstance(x, View) else self.copy(x)

    def readers(self, buffers: Collection[Buffer]) -> list[Value]:
        return [value for value, x in self.values.items() if not x.sources.isdisjoint(buffers)]

    def evict(self, buffers: Collection[Buffer]) -> None:
        """Copy out the live values that read these buffers."""
        for value in self.readers(buffers) if buffers else ():
            self.values[value] = self.copy(self.values[value])

    def detached(self, x: Tensor, buffers: Collection[Buffer]) -> Tensor:
        return x if kept_by(x.sources).isdisjoint(buffers) else self.copy(x)

    def claim(self, x: Tensor, others: Iterable[Tensor] = ()) -> View:
        """The value in memory that may be overwritten: its own, unless much else still reads that.

        `others` are tensors that the caller has yet to read.
        """
        if isinstance(x, View) and x.buffer in self.writable and x.buffer not in self.lent:
            root = {x.buffer.root}
            is_whole = x.same_as(self.writable[x.buffer])
            needed = sum(self.values[value].size for value in self.readers(root))
            if is_whole and needed < x.size and all(o.sources.isdisjoint(root) for o in others):
                self.evict(root)
                return x
        return self.copy(x)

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
