"""Dividing large kernels and products among the cores, for programs that have no layouts."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from gradmesh.backends.native import matmul, tensors
from gradmesh.backends.native.code import POINTER, Function, Register
from gradmesh.backends.native.expressions import Buffer, Node
from gradmesh.backends.native.kernels import emit_kernel
from gradmesh.backends.native.schedule import Level, indexed_axes, plan_loops
from gradmesh.backends.native.statements import Block, Kernel, Parallel, Product, Statement, Store
from gradmesh.backends.native.support import WORDS, Context, word
from gradmesh.backends.native.tensors import View
from gradmesh.ir import BOOL, INDEX, ArrayType
from gradmesh.layout import cuts

# A part should take about this many instructions, which is several times the cost of starting it.
LEAST_WORK = 12_000


def divide(block: Block, cores: int) -> None:
    """Replace the block's large statements by parallel ones."""
    divided: list[Statement] = []
    for statement in block.statements:
        for inner in statement.blocks:
            divide(inner, cores)
        if isinstance(statement, Kernel) and statement.writes and statement.axes:
            divided += _divide_kernel(statement, block, cores)
        elif isinstance(statement, Product):
            divided.append(_divide_product(statement, block, cores))
        else:
            divided.append(statement)
    block.statements = divided


def team_size(block: Block) -> int:
    """The number of threads that a program's parallel statements use, or 0 if it has none."""
    return max((s.team for s in block.walk() if isinstance(s, Parallel)), default=0)


def _trips(level: Level) -> int:
    return -(-level.length // level.lanes)


def _divide_kernel(kernel: Kernel, block: Block, cores: int) -> Iterator[Statement]:
    levels = plan_loops(kernel)
    work = math.prod(map(_trips, levels)) * (kernel.cost + len(kernel.stores))
    free = [level for level in levels if not level.mask & indexed_axes(kernel)]
    split = max(free, key=lambda level: min(_trips(level), 8 * cores), default=None)
    count = min(cores, work // LEAST_WORK, _trips(split) if split else 1)
    if split is None or count < 2:
        yield kernel
        return
    stores, totals, strides = [], [], {}
    for store in kernel.stores:
        if store.buffer in kernel.unstored or store.position.step(split.axis):
            stores.append(store)
            continue
        # Each part gets a result of its own, a whole number of cache lines from the next.
        low, high = store.position.bounds()
        stride, itemsize = -(-(high - low) // 128) * 128, store.value.dtype.itemsize
        partials = Buffer(count * stride * itemsize)
        block.buffers.add(partials)
        strides[partials] = stride * itemsize
        stores.append(store._replace(buffer=partials, position=store.position.shifted(-low)))
        totals.append(_total(store, stores[-1], range(0, count * stride, stride), kernel.source))
    bounds = [(a * split.lanes, b * split.lanes) for a, b in cuts(_trips(split), (count,))]
    yield Parallel(
        [replace(kernel, stores=stores)],
        cores,
        (split.axis, bounds),
        strides,
        reads=kernel.reads,
        writes=kernel.writes | set(strides),
        source=kernel.source,
    )
    yield from totals


def _total(store: Store, partial: Store, offsets: Sequence[int], source: str) -> Kernel:
    dtype = store.value.dtype
    terms = [Node("load", dtype, (), partial.buffer, partial.position.shifted(n)) for n in offsets]
    total = Store(store.buffer, store.position, tensors.combined(store.reduction, terms))
    return Kernel([axis for axis, _ in store.position.terms], [total], source=source)


def _divide_product(product: Product, block: Block, cores: int) -> Statement:
    result, left, right = product.result, product.left, product.right
    width = matmul.lanes(result.dtype)
    *batch, rows, columns = result.shape
    # A part reads all of the operand that it does not cut, so the larger one is cut.
    options = [(axis, length, 1) for axis, length in enumerate(batch)]
    options += sorted([(-2, rows, 2), (-1, columns, 2 * width)], key=lambda option: -option[1])
    axis, length, unit = max(options, key=lambda option: min(option[1] // option[2], 4 * cores))
    count = min(cores, result.size * left.shape[-1] // (width * LEAST_WORK), length // unit)
    if count < 2:
        return product

    def part(x: View, start: int, stop: int) -> View:
        shape = list(x.shape)
        shape[axis] = min(length, stop * unit) - start * unit
        offset = x.offset + start * unit * x.strides[axis]
        return View(ArrayType(tuple(shape), x.dtype), x.buffer, x.strides, offset)

    parts = []
    for interval in cuts(-(-length // unit), (count,)):
        a = left if axis == -1 else part(left, *interval)
        b = right if axis == -2 else part(right, *interval)
        scratch = Buffer(matmul.Blocking(a, b).scratch_bytes)
        block.buffers.add(scratch)
        parts.append(Product(part(result, *interval), a, b, scratch))
    writes = product.writes - {product.scratch} | {own.scratch for own in parts}
    return Parallel(parts, cores, reads=product.reads, writes=writes, source=product.source)


def emit_parallel(
    context: Register,
    statement: Parallel,
    pointer: Callable[[Buffer], Register],
    helpers: dict[Any, str],
) -> Register:
    """Run the parts on the team, whose contexts follow this one. Returns whether that failed."""
    code = context.code
    task = Function(code.module, POINTER, result=BOOL)
    thread = word(task.parameters[0], Context.THREAD).load()
    table = word(task.parameters[0], Context.ARRAYS).load(POINTER)
    positions: dict[Buffer, int] = {}

    def argument(buffer: Buffer) -> Register:
        return word(table, positions.setdefault(buffer, len(positions))).load(POINTER)

    for number, part in enumerate(statement.parts):
        if isinstance(part, Product):
            with task.when(thread.equals(number)):
                views = part.result, part.left, part.right
                addresses = [argument(x.buffer).at(x.offset, x.dtype) for x in views]
                name = matmul.emit_product(code.module, part, helpers)
                task.run(name, *addresses, argument(part.scratch))
        elif statement.split:
            axis, bounds = statement.split
            name, buffers = emit_kernel(code.module, part, axis)
            for own, interval in enumerate(bounds):
                with task.when(thread.equals(own)):
                    addresses = [argument(b).at(own * statement.strides.get(b, 0)) for b in buffers]
                    task.run(name, *interval, *addresses)
    task.give(task.constant(False, BOOL))

    arguments, team = code.stack(f"[{len(positions)} x ptr]"), word(context, WORDS)
    for buffer, position in positions.items():
        word(arguments, position).store(pointer(buffer))
    entry = Register(code, f"@{task.finish()}", POINTER)
    with code.count(0, statement.team) as member:
        word(team.at(member * WORDS, INDEX), Context.ENTRY).store(entry)
    workers = word(context, Context.WORKERS).load(POINTER)
    failed: Register = code.call("gm_launch", [team, workers, arguments], INDEX).differs(0)
    return failed
