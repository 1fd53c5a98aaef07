"""Collectives as barriers around pools, in programs that many devices share.

    s = AllReduce(x: [n]), among p   ->   terms: [p, n] = Meet(x as this device's row)
                                          s = Reduce(add, terms)

The peers are an axis of an array, so a program's length does not grow with their number.
"""

import functools
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace

from gradmesh.ir import (
    ArrayType,
    Equation,
    Primitive,
    Program,
    Shape,
    Value,
    Values,
    bind,
    building,
)
from gradmesh.ir.source_lines import source_line
from gradmesh.layout import Mesh
from gradmesh.layout.groups import Groups
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.movement import reshape
from gradmesh.primitives.arrays.reduction import Reduce
from gradmesh.primitives.communication.collectives import (
    AllGather,
    AllReduce,
    Collective,
    Exchange,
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
type Call = tuple[Primitive, Values]
# The devices that run each program.
type Classes = Sequence[Sequence[int]]


def _strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def pool_place(
    groups: Groups, type: ArrayType, pool: Shape, axis: int, starts: Sequence[int]
) -> Place:
    """A box of a row-major pool, at one start along an axis for each rank."""
    step = math.prod(pool[axis + 1 :]) * type.dtype.itemsize
    # Devices in groups of other sizes run other programs.
    offsets = [step * starts[rank % len(starts)] for rank in groups.ranks]
    return Place(type, _strides(pool), tuple(offsets))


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
    written = pool_place(groups, row.type, pool, 0, range(size))
    read = pool_place(groups, x.type.with_shape((size, *part)), pool, axis + 1, starts)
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
        pool_place(groups, part.type, room, 0, starts),
        pool_place(groups, flat.type, room, 0, [0]),
    )
    return reshape((yield from _step(groups, room, part, written, read)), x.shape)


def _steps(op: Primitive, operands: Values) -> Steps[Values]:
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
    written = pool_place(groups, x.type, result.shape, axis, starts)
    read = pool_place(groups, result, result.shape, axis, [0])
    return [(yield from _step(groups, result.shape, x, written, read))]


class _Round:
    """One program's independent collectives, whose steps share barriers."""

    def __init__(
        self, program: Rewriter, equations: Sequence[Equation], calls: Sequence[Call | None]
    ) -> None:
        self._program, self._equations = program, equations
        self._steps = {number: _steps(*call) for number, call in enumerate(calls) if call}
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


def _as_passes(calls: Sequence[Call], classes: Classes, mesh: Mesh) -> list[Call | None]:
    """An exchange, which each class's members do with peers at the same distances.

    Every sender has a place in one pool for each distinct array that it sends.
    """
    ops, ids = [op for op, _ in calls if isinstance(op, Exchange)], mesh.local_device_ids
    if not any(op.targets for op in ops):
        return [None] * len(calls)

    def place(type: ArrayType, offsets: dict[int, int]) -> Place:
        return Place(type, _strides(type.shape), tuple(offsets.get(id, 0) for id in ids))

    end, writes = 0, list[dict[Value, Place]]()
    routes: dict[tuple[int, int], deque[int]] = defaultdict(deque)
    for op, (_, operands), members in zip(ops, calls, classes, strict=True):
        posts = {}
        for x in dict.fromkeys(operands):
            room = x.type.nbytes + -x.type.nbytes % LINE_BYTES
            posts[x] = {member: end + n * room for n, member in enumerate(members)}
            end += room * len(members)
        for (target, x), member in itertools.product(
            zip(op.targets, operands, strict=True), members
        ):
            routes[member, target + member - members[0]].append(posts[x][member])
        writes.append({x: place(x.type, offsets) for x, offsets in posts.items()})
    everyone, passes = Groups.whole(mesh).local_teams(), list[Call | None]()
    for op, written, members in zip(ops, writes, classes, strict=True):
        reads = tuple(
            place(type, {m: routes[source + m - members[0], m].popleft() for m in members})
            for source, type in zip(op.sources, op.received, strict=True)
        )
        passes.append((Pass((), (), everyone, end, (*written.values(),), reads), [*written]))
    return passes


def _communicate(
    classes: Classes, mesh: Mesh, programs: Sequence[Rewriter], stage: Sequence[Sequence[Equation]]
) -> None:
    columns: list[Sequence[Call | None]] = []
    for equations in zip(*stage, strict=True):
        pairs = zip(equations, programs, strict=True)
        calls = [(e.op, program.values.read(e.operands)) for e, program in pairs]
        is_exchange = isinstance(equations[0].op, Exchange)
        columns.append(_as_passes(calls, classes, mesh) if is_exchange else calls)
    rounds = list(map(_Round, programs, stage, zip(*columns, strict=True)))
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


def through_pools(
    programs: Sequence[Program],
    classes: Classes,
    mesh: Mesh,
    prepare: Callable[[Sequence[Program]], Sequence[Program]],
) -> list[Program]:
    """`prepare` takes out what crosses between processes."""
    return in_rounds(programs, functools.partial(_communicate, classes, mesh), prepare)
