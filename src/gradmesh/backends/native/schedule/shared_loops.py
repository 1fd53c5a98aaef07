"""Dealing the independent trips of a loop to the cores, a few at a time and always in one way.

While(t < n): ...; s = s + x[t]   ->   Job(thread): own = 0
                                         for each of its runs of trips: ...; own = own + x[t]
                                         totals[thread] = own
                                       Kernel(): s = s + totals[0] + totals[1]
"""

from collections.abc import Sequence

from gradmesh.backends.native.ir import tensors
from gradmesh.backends.native.ir.expressions import (
    Affine,
    Axis,
    Buffer,
    Node,
    Symbol,
    constant,
    operation,
)
from gradmesh.backends.native.ir.folding import integer, rebuilt, substituted
from gradmesh.backends.native.ir.statements import (
    Block,
    Job,
    Kernel,
    Let,
    Store,
    Total,
    While,
    instructions,
)
from gradmesh.primitives.arrays.reduction import identity

# With this many runs for each core, trips of unequal cost even out.
RUNS_PER_CORE = 16
# A loop with no bound below this is taken to have a typical number of trips.
UNBOUNDED, TYPICAL_TRIPS = 1 << 32, 64


def expected_trips(loop: While) -> int:
    return loop.most_trips if loop.most_trips < UNBOUNDED else TYPICAL_TRIPS


def expected_work(block: Block) -> int:
    """About how many instructions one run takes, before its kernels have their loops."""
    total = 0
    for statement in block.statements:
        inner = max(map(expected_work, statement.blocks), default=0)
        if isinstance(statement, Kernel) and not statement.axes:
            total += sum(instructions(node.op) for node in statement.nodes)
        elif isinstance(statement, Kernel):
            total += statement.cost * statement.elements // (16 if statement.domain else 4) + 1
        elif isinstance(statement, While):
            total += inner * expected_trips(statement)
        else:
            total += statement.work + inner * (len(statement.blocks) > 1)
    return total


def as_job(
    loop: While, totals: Sequence[Total], cores: int, least_trips: int
) -> tuple[Job, list[Kernel], set[Buffer]]:
    """What each thread runs; the kernels that then add up its totals; and the memory between."""
    thread = Symbol(0, cores)
    if loop.is_blocked:
        # Each core keeps the rows that it has in other kernels.
        length = -(-loop.most_trips // cores)
    elif loop.most_trips < UNBOUNDED:
        length = loop.most_trips // (RUNS_PER_CORE * cores)
    else:
        length = least_trips
    job = Job(Block([_dealt(loop, thread, cores, max(1, length))]), thread)
    sums, shared = [], set()
    for total in totals:
        shared.add(copies := Buffer(cores * total.view.span))
        sums.append(_keep_apart(job, total, copies, cores))
    return job, sums, shared


def _dealt(loop: While, thread: Symbol, cores: int, length: int) -> While:
    run, trip = Symbol(0, loop.most_trips // (cores * length) + 1), Symbol(0, length)
    start = Affine.combine(0, [(Affine.of(run), cores * length), (Affine.of(thread), length)])
    loop.trip.definition = integer(start.plus(Affine.of(trip)))

    def takes_place(number: Affine) -> Node:
        def change(node: Node, operands: Sequence[Node]) -> Node:
            return substituted(node, operands, {loop.trip: number})

        return rebuilt([loop.condition], change)[loop.condition]

    in_run = operation("less", integer(Affine.of(trip)), constant(length))
    goes_on = operation("bitwise_and", in_run, takes_place(loop.trip.definition.position))
    body = Block([Let(loop.trip), *loop.body.statements], loop.body.buffers)
    inner = While(
        goes_on,
        trip,
        Symbol(0, length + 1),
        body,
        loop.initial,
        {},
        loop.aliases,
        most_trips=length,
    )
    outer = While(
        takes_place(start),
        run,
        Symbol(0, run.high + 1),
        Block([inner]),
        {},
        {},
        {},
        most_trips=run.high,
    )
    outer.reads, outer.writes = set(loop.reads), set(loop.writes)
    return outer


def _keep_apart(job: Job, total: Total, copies: Buffer, cores: int) -> Kernel:
    """Give each thread its own total, and return the kernel that adds them to the loop's."""
    dtype, size = total.view.dtype, total.view.span // total.view.dtype.itemsize
    axes = [Axis(0, size)] * (size > 1)
    index, own = Affine.combine(0, [(Affine.of(x), 1) for x in axes]), Buffer(total.view.span)

    def load(buffer: Buffer, position: Affine) -> Node:
        return Node("load", dtype, (), buffer, position)

    clear = Kernel(axes, [Store(own, index, constant(identity(total.op, dtype), dtype))])
    hand_in = Kernel(
        axes, [Store(copies, index.plus(Affine.of(job.thread), size), load(own, index))]
    )
    job.block.statements = [clear, *job.block.statements, hand_in]
    job.block.buffers.add(own)
    job.redirected[total.view.buffer] = own
    place = index.shifted(total.view.offset)
    terms = [
        load(total.view.buffer, place),
        *(load(copies, index.shifted(n * size)) for n in range(cores)),
    ]
    return Kernel(axes, [Store(total.view.buffer, place, tensors.combined(total.op, terms))])
