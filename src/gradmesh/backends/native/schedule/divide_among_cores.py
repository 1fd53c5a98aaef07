"""Planning each kernel's loops, once, and dividing large kernels and products among the cores.

Kernel(i < 1000): s add= x[i]   ->   Parallel(i in 0:504, 504:1000): partial[thread] add= x[i]
                                     Kernel(): s = partial[0] + partial[1]
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from gradmesh.backends.native.ir import tensors
from gradmesh.backends.native.ir.expressions import Affine, Axis, Buffer, Node, constant, operation
from gradmesh.backends.native.ir.folding import integer
from gradmesh.backends.native.ir.statements import (
    Block,
    Choice,
    Kernel,
    Level,
    Parallel,
    Product,
    Statement,
    Store,
    Tasks,
    While,
    colliding_axes,
)
from gradmesh.backends.native.ir.tensors import View
from gradmesh.backends.native.schedule.arena import Arena
from gradmesh.backends.native.schedule.loop_order import register_depth
from gradmesh.backends.native.schedule.matmul_blocks import Blocking
from gradmesh.backends.native.schedule.register_tiles import in_tiles
from gradmesh.backends.native.schedule.row_blocks import Pointers, in_row_blocks
from gradmesh.backends.native.schedule.shared_loops import as_job, expected_trips, expected_work
from gradmesh.backends.native.target import current_target
from gradmesh.ir import INDEX, ArrayType
from gradmesh.layout import Interval, cuts
from gradmesh.primitives.long_sums import doubled, is_long

# A part should take about this many instructions, which is several times the cost of starting it.
LEAST_WORK = 12_000
# With fewer trips than this for each core, a loop's kernels divide more evenly than its trips.
LEAST_TRIPS_PER_CORE = 2
# A core's own copy of a total is cleared, handed in and added, which must be little of the work.
TOTAL_COST = 32
# A triangular kernel's work is estimated at this many places along the loop that is cut.
SAMPLES = 256


def plan(block: Block, cores: int, is_alone: bool, around: Sequence[While] = ()) -> None:
    """Give each kernel its loops, and replace the large statements by parallel ones.

    A device that `is_alone` has no replica that must get the same bits.
    """
    if is_alone:
        in_row_blocks(block, cores, Pointers(around))
    planned: list[Statement] = []
    for statement in block.statements:
        if isinstance(statement, While) and (
            shared := _share_loop(statement, block, cores, around)
        ):
            planned += shared
            continue
        for inner in statement.blocks:
            plan(
                inner,
                cores,
                is_alone,
                [*around, statement] if isinstance(statement, While) else around,
            )
        if isinstance(statement, Kernel):
            planned += _plan_kernel(statement, block, cores) if statement.writes else ()
        elif isinstance(statement, Product):
            planned.append(_divide_product(statement, block, cores))
        elif isinstance(statement, Tasks):
            planned.append(_divide_tasks(statement, block, cores))
        else:
            planned.append(statement)
    block.statements = planned


def _share_loop(loop: While, block: Block, cores: int, around: Sequence[While]) -> list[Statement]:
    """Statements in which the cores take turns at a loop's trips, if that is right and pays."""
    if cores < 2 or loop.most_trips < LEAST_TRIPS_PER_CORE * cores:
        return []
    each = max(1, expected_work(loop.body))
    work = each * expected_trips(loop)
    if work < 4 * LEAST_WORK or any(
        loop.total in x.reads for x in block.statements if x is not loop
    ):
        return []
    totals = loop.find_totals()
    if totals is None:
        return []
    if not loop.is_blocked and cores * sum(x.view.size for x in totals) * TOTAL_COST > work:
        return []
    job, sums, between = as_job(loop, totals, cores, LEAST_WORK // each)
    plan(job.block, 1, True, around)
    job.scratch = Buffer(cores * Arena(job.block).nbytes)
    block.buffers |= {job.scratch, *between}
    writes = {*loop.writes, job.scratch, *between}
    team = Parallel([job], cores, reads=loop.reads, writes=writes, source=loop.source)
    return [team, *(x for kernel in sums for x in _plan_kernel(kernel, block, cores))]


def team_size(block: Block) -> int:
    """The number of threads that a program's parallel statements use, or 0 if it has none."""
    return max((s.team for s in block.walk() if isinstance(s, Parallel)), default=0)


def _plan_kernel(kernel: Kernel, block: Block, cores: int) -> Iterator[Statement]:
    """The kernel, and then one for each reduction that it leaves in scratch memory."""
    for part in in_tiles(kernel):
        if part.has_unknown_work and cores > 1 and part.work >= 4 * LEAST_WORK:
            yield from _divided_if_large(part, block, cores)
        else:
            yield from _divided(part, block, 1 if part.has_unknown_work else cores)


def _divided_if_large(kernel: Kernel, block: Block, cores: int) -> Iterator[Statement]:
    """A choice at run time, by the lengths that the symbols give the loops."""
    extents, whole = [], 1
    for axis in kernel.axes:
        own = [x for x in kernel.domain if x.mask == 1 << axis.number and abs(x.step(axis)) == 1]
        if own:
            above = next(
                (x for x in own if x.step(axis) < 0), Affine(axis.length - 1, ((axis, -1),))
            )
            below = next((x for x in own if x.step(axis) > 0), Affine.of(axis))
            extent = operation("minimum", integer(above.plus(below)), constant(axis.length))
            extents.append(operation("maximum", extent, constant(0)))
            whole *= axis.length
    least = constant(2 * LEAST_WORK * whole // kernel.work)
    is_large = operation("less_equal", least, tensors.combined("multiply", [constant(1), *extents]))
    index, branches = View(ArrayType((), INDEX), Buffer(INDEX.itemsize)), [Block(), Block()]
    block.buffers.add(index.buffer)
    for branch, team in zip(branches, (1, cores), strict=True):
        branch.statements += _divided(replace(kernel), branch, team)
    yield Kernel([], [Store(index.buffer, Affine(), Node("convert", INDEX, [is_large]))])
    yield Choice(index, branches, reads={index.buffer, *kernel.reads}, writes=kernel.writes)


def _divided(kernel: Kernel, block: Block, cores: int) -> Iterator[Statement]:
    free = [level for level in kernel.loops if not level.mask & colliding_axes(kernel)]
    # A loop that ends at run time would leave the last cores little of its work.
    ragged = [bound.mask for bound in kernel.domain if bound.symbols]
    split = max(
        free,
        key=lambda level: (min(level.trips, 8 * cores), not any(level.mask & x for x in ragged)),
        default=None,
    )
    count = max(1, min(cores, kernel.work // LEAST_WORK, split.trips if split else 1))
    totals, strides = [], {}
    for number, store in enumerate(kernel.stores):
        if store.buffer in kernel.unstored or not store.reduction:
            continue
        copies = 1 if split is None or store.position.step(split.axis) else count
        if (widens := _is_long_in_memory(kernel, store)) or copies > 1:
            partial, stride, total = _set_aside(kernel, store, copies, widens)
            kernel.stores[number], total.source = partial, kernel.source
            block.buffers.add(partial.buffer)
            kernel.writes.add(partial.buffer)
            strides[partial.buffer] = stride * (copies > 1)
            totals.append(total)
    if split is None or count == 1:
        yield kernel
    else:
        bounds = [(a * split.lanes, b * split.lanes) for a, b in _even_cuts(kernel, split, count)]
        accesses: Any = {"reads": kernel.reads, "writes": kernel.writes, "source": kernel.source}
        yield Parallel([kernel], cores, (split.axis, bounds), strides, **accesses)
    for total in totals:
        yield from _plan_kernel(total, block, cores)


def _even_cuts(kernel: Kernel, split: Level, count: int) -> Sequence[Interval]:
    """Runs of a loop's trips with about equal work, also where the kernel is triangular."""
    links = [
        x for x in kernel.domain if len(x.terms) == 2 and x.mask & split.mask and not x.symbols
    ]
    if not links:
        return cuts(split.trips, (count,))
    pieces = cuts(split.trips, (min(SAMPLES, split.trips),))
    work = [(b - a) * _cross_section(links, split.axis, a * split.lanes) for a, b in pieces]
    done, starts = [0, *itertools.accumulate(work)], [*(a for a, _ in pieces), split.trips]
    edges = [starts[bisect.bisect_left(done, done[-1] * n // count)] for n in range(count + 1)]
    return list(itertools.pairwise(edges))


def _cross_section(links: Sequence[Affine], axis: Axis, index: int) -> int:
    """About how many elements lie at one index of an axis, given bounds that link it to others."""
    ranges = {
        other: (0, other.length) for link in links for other, _ in link.terms if other != axis
    }
    for link in links:
        ((other, step),) = (term for term in link.terms if term[0] != axis)
        (low, high), edge = ranges[other], -(link.constant + link.step(axis) * index) // step
        ranges[other] = (max(low, edge), high) if step > 0 else (low, min(high, edge))
    return math.prod(max(1, high - low) for low, high in ranges.values())


def _is_long_in_memory(kernel: Kernel, store: Store) -> bool:
    """Whether a sum comes back to each element many times, as one down columns does."""
    outer = kernel.loops[: register_depth(store, kernel.loops)]
    visits = math.prod(level.length for level in outer if not store.position.step(level.axis))
    return store.reduction == "add" and not store.dynamic and is_long(visits, store.value.dtype)


def _set_aside(
    kernel: Kernel, store: Store, copies: int, widens: bool
) -> tuple[Store, int, Kernel]:
    """The reduction into scratch memory, the bytes between its copies, and their combination."""
    dtype = doubled(store.value.dtype) if widens else store.value.dtype
    low, high = store.position.bounds()
    # Copies lie a whole number of cache lines apart.
    stride = -(-(high - low) // 128) * 128
    scratch, position = Buffer(copies * stride * dtype.itemsize), store.position.shifted(-low)
    partial = Store(scratch, position, Node("convert", dtype, [store.value]), store.reduction)
    terms = [Node("load", dtype, (), scratch, position.shifted(n * stride)) for n in range(copies)]
    value = Node("convert", store.value.dtype, [tensors.combined(store.reduction, terms)])
    axes = [axis for axis, _ in position.terms]
    domain = tuple(bound for bound in kernel.domain if not bound.mask & ~position.mask)
    total = Kernel(axes, [Store(store.buffer, store.position, value)], domain=domain)
    return partial, stride * dtype.itemsize, total


def _divide_tasks(whole: Tasks, block: Block, cores: int) -> Statement:
    recipe = whole.recipe
    count = max(1, min(cores, recipe.work // LEAST_WORK, recipe.tasks))
    parts = [
        replace(whole, range=own, scratch=Buffer(recipe.scratch_bytes))
        for own in cuts(recipe.tasks, (count,))
    ]
    block.buffers.update(part.scratch for part in parts)
    writes = whole.writes | {part.scratch for part in parts}
    if count == 1:
        return replace(parts[0], writes=writes)
    return Parallel(parts, cores, reads=whole.reads, writes=writes, source=whole.source)


def _blocked(product: Product, block: Block) -> Product:
    product.blocking = Blocking(product.left, product.right)
    product.scratch = Buffer(product.blocking.scratch_bytes)
    block.buffers.add(product.scratch)
    product.writes.add(product.scratch)
    return product


def _divide_product(product: Product, block: Block, cores: int) -> Statement:
    result, left, right = product.result, product.left, product.right
    width = current_target().lanes(result.dtype)
    *batch, rows, columns = result.shape
    # A part reads all of the operand that it does not cut, so the larger one is cut.
    options = [(axis, length, 1) for axis, length in enumerate(batch)]
    options += sorted([(-2, rows, 2), (-1, columns, 2 * width)], key=lambda option: -option[1])
    # Equal parts of an axis that is only partly used would be unequal work.
    limits = {-2: product.limits[0], -1: product.limits[2]}

    def merit(option: tuple[int, int, int]) -> tuple[int, bool]:
        axis, length, unit = option
        # Parts of a batch share no operand, and need not be many if they come out even.
        is_even = axis >= 0 and length % cores == 0
        return 4 * cores if is_even else min(length // unit, 4 * cores), not limits.get(axis)

    axis, length, unit = max(options, key=merit)
    count = min(cores, product.work // LEAST_WORK, length // unit)
    if count < 2:
        return _blocked(product, block)

    def part(x: View, start: int, stop: int) -> View:
        shape = list(x.shape)
        shape[axis] = min(length, stop * unit) - start * unit
        offset = x.offset + start * unit * x.strides[axis]
        return View(ArrayType(tuple(shape), x.dtype), x.buffer, x.strides, offset)

    parts = []
    for interval in cuts(-(-length // unit), (count,)):
        a = left if axis == -1 else part(left, *interval)
        b = right if axis == -2 else part(right, *interval)
        own = {
            side: x and x.shifted(-interval[0] * unit * (side == axis))
            for side, x in limits.items()
        }
        piece = Product(part(result, *interval), a, b, (own[-2], product.limits[1], own[-1]))
        parts.append(_blocked(piece, block))
    writes = product.writes | {own.scratch for own in parts}
    return Parallel(
        parts, cores, whole=result, reads=product.reads, writes=writes, source=product.source
    )
