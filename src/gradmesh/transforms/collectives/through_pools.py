"""Collectives as barriers around pools, in programs that many devices share.

    s = AllReduce(x: [n]), among p   ->   terms: [p, n] = Meet(x as this device's row)
                                          s = Reduce(add, terms)

The peers are an axis of an array, so a program's length does not grow with their number.
"""

import functools
import itertools
import math
from collections.abc import Generator, Sequence
from dataclasses import replace

from gradmesh.ir import ArrayType, Equation, Shape, Value, Values, bind, building
from gradmesh.ir.source_lines import source_line
from gradmesh.layout.groups import Groups
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.movement import reshape
from gradmesh.primitives.arrays.reduction import Reduce
from gradmesh.primitives.communication.collectives import (
    AllGather,
    AllReduce,
    Collective,
    ReduceScatter,
)
from gradmesh.primitives.communication.pooled import Meet, Pass, Place, Pooled
from gradmesh.primitives.precision import working
from gradmesh.transforms.collectives.to_messages import Rewriter, in_rounds

# Once each member would read this much, a second barrier costs less than all summing everything.
DIVIDED_BYTES = 1 << 16
# Pools, and the parts of a divided sum, start on cache lines of their own.
LINE_BYTES = 128

# Each step is a pass with its operands, and gets its results.
type Steps[T] = Generator[tuple[Pass, Values], Values, T]


def _place(groups: Groups, type: ArrayType, pool: Shape, axis: int, starts: Sequence[int]) -> Place:
    """A box of a row-major pool, at one start along an axis for each rank."""
    strides = tuple(math.prod(pool[own + 1 :]) for own in range(len(pool)))
    step = strides[axis] * type.dtype.itemsize
    # Devices in groups of other sizes run other programs.
    offsets = [step * starts[rank % len(starts)] for rank in groups.ranks]
    return Place(type, strides, tuple(offsets))


def _step(groups: Groups, pool: Shape, x: Value, written: Place, read: Place) -> Steps[Value]:
    nbytes = math.prod(pool) * x.dtype.itemsize
    return (yield Pass((), (), groups, nbytes, (written,), (read,)), [x])[0]


def _sum_of_parts(
    groups: Groups,
    op: str,
    x: Value,
    size: int,
    room: Shape,
    part: Shape,
    axis: int,
    starts: Sequence[int],
) -> Steps[Value]:
    """Stack the operands, each in a row of the shape `room`, and combine a part of all rows."""
    row, pool = reshape(x, (1, *x.shape)), (size, *room)
    written = _place(groups, row.type, pool, 0, range(size))
    read = _place(groups, x.type.with_shape((size, *part)), pool, axis + 1, starts)
    terms = convert((yield from _step(groups, pool, row, written, read)), working(x.dtype))
    return convert(Reduce(op, (0,), replicated=True)(terms), x.dtype)


def _all_reduce(groups: Groups, op: AllReduce, x: Value) -> Steps[Value]:
    size, count = len(op.group), x.type.size
    flat, is_large = reshape(x, (count,)), size * x.type.nbytes >= DIVIDED_BYTES
    if not (op.algorithm == "bandwidth" or (op.algorithm == "auto" and is_large)):
        total = yield from _sum_of_parts(groups, op.op, flat, size, flat.shape, flat.shape, 0, [0])
        return reshape(total, x.shape)
    # All parts have one length, so the last ones sum some padding, which nobody reads.
    line = LINE_BYTES // x.dtype.itemsize
    length = -(-max(1, count) // (size * line)) * line
    room, starts = (size * length,), range(0, size * length, length)
    part = yield from _sum_of_parts(groups, op.op, flat, size, room, (length,), 0, starts)
    written, read = (
        _place(groups, part.type, room, 0, starts),
        _place(groups, flat.type, room, 0, [0]),
    )
    return reshape((yield from _step(groups, room, part, written, read)), x.shape)


def _steps(op: Collective, operands: Values) -> Steps[Values]:
    if isinstance(op, Pass):
        return (yield op, operands)
    assert isinstance(op, Pooled)
    inner, groups, (x,) = op.collective, op.groups, operands
    if isinstance(inner, AllReduce):
        return [(yield from _all_reduce(groups, inner, x))]
    assert isinstance(inner, AllGather | ReduceScatter)
    (result,), axis = inner.infer(x.type), inner.axis
    starts = list(itertools.accumulate(inner.lengths[:-1], initial=0))
    if isinstance(inner, ReduceScatter):
        size, part = len(starts), result.shape
        return [(yield from _sum_of_parts(groups, inner.op, x, size, x.shape, part, axis, starts))]
    written = _place(groups, x.type, result.shape, axis, starts)
    read = _place(groups, result, result.shape, axis, [0])
    return [(yield from _step(groups, result.shape, x, written, read))]


class _Round:
    """One program's independent collectives, whose steps share barriers."""

    def __init__(self, program: Rewriter, equations: Sequence[Equation]) -> None:
        self._program, self._equations = program, equations
        self._steps = {
            number: _steps(equation.op, program.values.read(equation.operands))
            for number, equation in enumerate(equations)
            if isinstance(equation.op, Collective)
        }
        self.passes: dict[int, tuple[Pass, Values]] = {}
        self._advance(dict.fromkeys(self._steps))

    def _advance(self, arrived: dict[int, Values | None]) -> None:
        self.passes = {}
        for number, given in arrived.items():
            equation, steps = self._equations[number], self._steps[number]
            with building(self._program.builder), source_line(equation.source):
                try:
                    self.passes[number] = next(steps) if given is None else steps.send(given)
                except StopIteration as end:
                    self._program.values.write(equation.results, end.value)

    def meet(self, meeting: Meet, pools: dict[int, Sequence[int]]) -> None:
        """`pools` says, for each collective, where each device's pool starts."""

        def moved(number: int, place: Place) -> Place:
            offsets = map(sum, zip(place.byte_offsets, pools[number], strict=True))
            return place._replace(byte_offsets=tuple(offsets))

        passes = self.passes.items()
        writes = tuple(moved(n, place) for n, (op, _) in passes for place in op.writes)
        reads = tuple(moved(n, place) for n, (op, _) in passes for place in op.reads)
        operands = [x for _, (_, own) in passes for x in own]
        with building(self._program.builder), source_line(self._equations[-1].source):
            results = iter(bind(replace(meeting, writes=writes, reads=reads), *operands))
        self._advance({n: [next(results) for _ in op.reads] for n, (op, _) in passes})


def _communicate(programs: Sequence[Rewriter], stage: Sequence[Sequence[Equation]]) -> None:
    rounds = list(map(_Round, programs, stage))
    timeouts = [e.op.timeout for e in stage[0] if isinstance(e.op, Collective) and e.op.timeout]
    while numbers := sorted({number for own in rounds for number in own.passes}):
        pools, end = dict[int, Sequence[int]](), 0
        for number in numbers:
            passes = [own.passes[number][0] for own in rounds if number in own.passes]
            groups, nbytes = passes[0].groups, max(op.pool_bytes for op in passes)
            nbytes += -nbytes % LINE_BYTES
            pools[number] = [end + nbytes * group for group in groups.numbers]
            end += nbytes * len(groups.members)
        for own in rounds:
            own.meet(Meet(end, (), (), timeout=min(timeouts, default=None)), pools)


through_pools = functools.partial(in_rounds, communicate=_communicate)
