"""Computing a stencil's interior while its halos travel between processes.

    h = Exchange(..); y = f(Concatenate(h, u))   ->   h = Exchange(..); y = f(Concatenate(0, u))
                                                      y[:1] = f(Concatenate(h, u)[:1])

The edges are computed twice, first from zeros. Only elementwise work is treated so, and writing
its result into a larger array.
"""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from gradmesh.ir import (
    INDEX,
    Builder,
    Environment,
    Equation,
    Literal,
    Program,
    Value,
    bind,
    building,
    literal,
)
from gradmesh.ir.program import with_sources
from gradmesh.layout import Interval, overlap
from gradmesh.primitives.arrays.boxes import DynamicUpdate
from gradmesh.primitives.arrays.movement import full
from gradmesh.primitives.arrays.window import Concatenate, Window, crop_axis
from gradmesh.primitives.communication.collectives import Exchange
from gradmesh.transforms.simplify import prune

# A smaller halo arrives in less time than storing a result, which might have fused, would take.
LEAST_HALO_BYTES = 1 << 15
# The edges may be at most this part of a result.
MOST_EDGE = 1 / 4


class _Late(NamedTuple):
    """A value whose first `head` and last `tail` positions along an axis need a halo.

    Attributes:
        early: The value with zeros for halos.
        part: Emits an interval of the true value.
    """

    axis: int
    head: int
    tail: int
    early: Value
    part: Callable[[Interval], Value]

    @property
    def edges(self) -> list[Interval]:
        length = self.early.shape[self.axis]
        return [(a, b) for a, b in ((0, self.head), (length - self.tail, length)) if a < b]


def _is_large_exchange(equation: Equation, is_remote: Callable[[int], bool]) -> bool:
    op = equation.op
    return isinstance(op, Exchange) and any(
        is_remote(source) and type.nbytes >= LEAST_HALO_BYTES
        for source, type in zip(op.sources, op.received, strict=True)
    )


class _Rewriter:
    def __init__(self, program: Program, values: Environment[Value]) -> None:
        self._values = values
        self.halos: set[Value] = set()
        self._late: dict[Value, _Late] = {}
        # A result is put together as soon as it has a reader that would not simply continue it.
        self._readers = Counter(dict.fromkeys(program.outputs, 2))
        for equation in program.equations:
            self._readers.update(dict.fromkeys(equation.operands, 2 - equation.op.is_elementwise))

    def follow(self, equation: Equation) -> None:
        """The true value has been emitted, and is pruned if nothing comes to read it."""
        op, late = equation.op, None
        if isinstance(op, Concatenate):
            late = self._joined(op, equation)
        elif not self._late.keys().isdisjoint(equation.operands):
            if isinstance(op, Window):
                late = self._windowed(op, equation)
            elif op.is_elementwise and not op.checks_values:
                late = self._mapped(equation)
            elif isinstance(op, DynamicUpdate) and op.mode == "set":
                self._write_edges_last(op, equation)
        if late is None:
            return
        (result,) = equation.results
        if not op.is_elementwise or self._readers[result] < 2:
            self._late[result] = late
        elif late.head + late.tail <= MOST_EDGE * result.shape[late.axis]:
            self._values[result] = _assembled(late)

    def _write_edges_last(self, op: DynamicUpdate, equation: Equation) -> None:
        (x, update, *starts), (result,) = equation.operands, equation.results
        pairs = zip(op.axes, starts, strict=True)
        corner = {axis: int(start.whole()) for axis, start in pairs if isinstance(start, Literal)}
        if (late := self._late.get(update)) is None or len(corner) < len(starts):
            return
        written = op(self._values[x], late.early, *starts)
        for edge in late.edges:
            start = corner.get(late.axis, 0) + edge[0] * op.steps.get(late.axis, 1)
            moved = sorted((corner | {late.axis: start}).items())
            axes, positions = zip(*((a, literal(n, INDEX)) for a, n in moved), strict=True)
            written = replace(op, axes=axes)(written, late.part(edge), *positions)
        self._values[result] = written

    def _cropping(self, x: Value, axis: int) -> Callable[[Interval], Value]:
        return lambda span: crop_axis(self._values[x], axis, *span)

    def _joined(self, op: Concatenate, equation: Equation) -> _Late | None:
        pieces = equation.operands
        head, tail = (x.shape[op.axis] * (x in self.halos) for x in (pieces[0], pieces[-1]))
        if not (head or tail) or not self.halos.isdisjoint(pieces[1:-1]):
            return None
        early = op(*(full(x.type, 0) if x in self.halos else self._values[x] for x in pieces))
        return _Late(op.axis, head, tail, early, self._cropping(equation.results[0], op.axis))

    def _windowed(self, op: Window, equation: Equation) -> _Late:
        (x,), (result,) = equation.operands, equation.results
        axis, head, tail, early, _ = self._late[x]
        span, length = op.spans[axis], x.shape[axis]
        (_, low), (high, end) = (
            overlap(span.source, (0, head)),
            overlap(span.source, (length - tail, length)),
        )
        shift = span.offset - span.start
        head, tail = (low + shift) * (low > span.start), (span.length - high - shift) * (high < end)
        return _Late(axis, head, tail, op(early), self._cropping(result, axis))

    def _mapped(self, equation: Equation) -> _Late | None:
        op, operands, (result,) = equation.op, equation.operands, equation.results
        late = {x: self._late[x] for x in operands if x in self._late}
        axis = next(iter(late.values())).axis
        if any((own.axis, x.shape) != (axis, result.shape) for x, own in late.items()):
            return None

        def part_of(x: Value, span: Interval) -> Value:
            if x in late:
                return late[x].part(span)
            own = axis - result.ndim + x.ndim
            is_broadcast = own < 0 or x.shape[own] == 1
            return self._values[x] if is_broadcast else self._cropping(x, own)(span)

        early = op(*(late[x].early if x in late else self._values[x] for x in operands))
        head, tail = max(x.head for x in late.values()), max(x.tail for x in late.values())
        part = functools.cache(lambda span: op(*(part_of(x, span) for x in operands)))
        return _Late(axis, head, tail, early, part)


def _assembled(late: _Late) -> Value:
    result, update = late.early, DynamicUpdate((late.axis,))
    parts = [(late.part(edge), literal(edge[0], INDEX)) for edge in late.edges]
    # A first update that needs no halo has the result computed now, in its final place.
    for part, start in [(full(part.type, 0), start) for part, start in parts[:1]] + parts:
        result = update(result, part, start)
    return result


def halos_last(program: Program, is_remote: Callable[[int], bool]) -> Program:
    """`is_remote` says whether a device is in another process."""
    if not any(_is_large_exchange(equation, is_remote) for equation in program.equations):
        return program
    builder = Builder()
    values = Environment[Value](program.inputs, list(map(builder.input, program.input_types)))
    rewriter = _Rewriter(program, values)
    with building(builder):
        for equation in with_sources(program.equations):
            values.write(equation.results, bind(equation.op, *values.read(equation.operands)))
            if isinstance(equation.op, Exchange):
                rewriter.halos.update(equation.results)
            else:
                rewriter.follow(equation)
    return prune(builder.finish(values.read(program.outputs))[0])
