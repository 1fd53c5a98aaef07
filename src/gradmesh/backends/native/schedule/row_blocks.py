"""Running several passes over large arrays on one block of rows at a time, while that is cached.

    Kernel(i, k): t[i] add= a[i, k] * x[k]
    Kernel(i, k): y[k] add= a[i, k] * t[i]

    ->   While(n): Kernel(i < 8, k): t[i] add= a[8n + i, k] * x[k]
                   Kernel(i < 8, k): u[k] add= a[8n + i, k] * t[i]
                   Kernel(k): y[k] = y[k] + u[k]

Products take part as kernels do. No row may need another, so the cores can divide the blocks, and
an array that only these statements use shrinks to one block.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from gradmesh.backends.native.ir.expressions import (
    Affine,
    Axis,
    Buffer,
    Node,
    Symbol,
    constant,
    operation,
)
from gradmesh.backends.native.ir.folding import integer
from gradmesh.backends.native.ir.statements import (
    Block,
    Kernel,
    Product,
    Statement,
    Store,
    Total,
    While,
    kept_by,
)
from gradmesh.backends.native.ir.tensors import View
from gradmesh.backends.native.lower.overlap import second
from gradmesh.backends.native.lower.updates import dense_like
from gradmesh.backends.native.schedule.passes import Pass, Touch
from gradmesh.backends.native.target import current_target
from gradmesh.ir import ArrayType
from gradmesh.primitives.arrays.reduction import identity
from gradmesh.primitives.long_sums import doubled

# An array is large if each core's share is this many times its second cache.
LARGE_CACHES = 2
# A block should fill this share of the second cache. One of the fewest rows that pay may be larger.
BLOCK_CACHES, MOST_BLOCK_CACHES = 0.5, 8
# What all rows read, or add to, is touched again for each block. These many rows repay that.
LEAST_KERNEL_ROWS, LEAST_PRODUCT_ROWS = 8, 48
# With fewer blocks for each core, kernels divide more evenly on their own.
LEAST_BLOCKS_PER_CORE = 4
# Prefetching follows only runs of about this length.
LEAST_RUN_BYTES = 2048
# Each pass is compared with all the earlier ones.
MOST_PASSES = 16


class Pointers:
    """What the loops around a block say of their pointers.

    Attributes:
        aliases: Those that have the address of another.
        apart: Those whose memory no other pointer shares meanwhile.
    """

    def __init__(self, loops: Sequence[While] = ()) -> None:
        self.aliases = {spare: old for loop in loops for spare, old in loop.aliases.items()}
        self.apart = {pointer for loop in loops for pointer in loop.initial}
        self._written = functools.cache(lambda own: self._all(x for x in own.touches if x.writes))
        self._touched = functools.cache(lambda own: self._all(own.touches))

    def buffer(self, x: Touch) -> Buffer:
        return self.aliases.get(x.access.buffer, x.access.buffer)

    def memory(self, x: Touch) -> set[Buffer]:
        root = self.aliases.get(x.access.buffer.root, x.access.buffer.root)
        return {root} if root in self.apart else kept_by([root])

    def _all(self, touches: Iterable[Touch]) -> set[Buffer]:
        return {buffer for x in touches for buffer in self.memory(x)}

    def conflicts(self, first: Pass, other: Pass) -> Iterator[tuple[Touch, Touch]]:
        pairs = (first, other), (other, first)
        if all(self._written(x).isdisjoint(self._touched(y)) for x, y in pairs):
            return
        for x, y in itertools.product(first.touches, other.touches):
            if (x.writes or y.writes) and not self.memory(x).isdisjoint(self.memory(y)):
                yield x, y


def in_row_blocks(block: Block, cores: int, pointers: Pointers) -> None:
    large = LARGE_CACHES * cores * current_target().second_cache_bytes
    passes = [Pass.of(statement) for statement in block.statements]
    if sum(bool(own and own.largest.nbytes >= large) for own in passes) < 2:
        return
    users = Counter(b for x in block.statements for b in kept_by(x.reads | x.writes))
    statements: list[Statement] = []
    position = 0
    while position < len(passes):
        run = _Run(passes[position : position + MOST_PASSES], cores, large, pointers)
        if height := run.height():
            inside = Counter(b for x in run.rows for b in x.statement.reads | x.statement.writes)
            own = {x for x in block.buffers & inside.keys() if inside[x] == users[x]}
            statements += [*(x.statement for x in run.before), *run.blocked(block, height, own)]
            position += len(run.before) + len(run.rows)
        else:
            statements.append(block.statements[position])
            position += 1
    block.statements = statements


class _Run:
    """The first passes that can go through their rows together, up to the last that gains by it.

    Attributes:
        rows: The axis along which each is cut.
        before: Those among them that have no such axis, and can run first.
    """

    def __init__(
        self, passes: Sequence[Pass | None], cores: int, large: float, pointers: Pointers
    ) -> None:
        self._pointers, self._least_blocks = pointers, LEAST_BLOCKS_PER_CORE * cores
        self._large = large
        self.rows: dict[Pass, Axis] = {}
        self.before: list[Pass] = []
        streamed: set[Buffer] = set()
        gaining: Sequence[Pass | None] = ()
        for number, own in enumerate(passes):
            if own is None or (not number and own.largest.nbytes < large):
                break
            if row := next((axis for axis in own.row_axes() if self._fits(own, axis)), None):
                self.rows[own] = row
                buffers = {pointers.buffer(x) for x in self._streams(own, row)}
                gaining = passes[: number + 1] if buffers & streamed else gaining
                streamed |= buffers
            elif number and not any(any(pointers.conflicts(x, own)) for x in self.rows):
                self.before.append(own)
            else:
                break
        self.rows = {own: row for own, row in self.rows.items() if own in gaining}
        self.before = [own for own in self.before if own in gaining]

    def _streams(self, own: Pass, row: Axis) -> list[Touch]:
        return [x for x in own.touches if x.nbytes >= self._large and x.position.step(row)]

    def _fits(self, own: Pass, row: Axis) -> bool:
        if row.length < self._least_blocks or any(
            x.length != row.length for x in self.rows.values()
        ):
            return False
        return all(
            self._stays_in_row(x, other_row, y, row)
            for other, other_row in self.rows.items()
            for x, y in self._pointers.conflicts(other, own)
        )

    def _stays_in_row(self, x: Touch, row: Axis, y: Touch, other_row: Axis) -> bool:
        buffer = self._pointers.buffer(x)
        if buffer is not self._pointers.buffer(y) or x.dtype != y.dtype:
            return False
        gap = Affine.of(row).minus(second(Affine.of(other_row)))
        first, other = (z.access._replace(buffer=buffer) for z in (x, y))
        return not any(first.meets(other, only=(gap.times(n).shifted(-1),)) for n in (1, -1))

    def height(self) -> int:
        """The rows of a block, or 0 if no number pays."""
        if not self.rows:
            return 0
        length, cache = next(iter(self.rows.values())).length, current_target().second_cache_bytes
        streams = [(x, row) for own, row in self.rows.items() for x in self._streams(own, row)]
        sizes = {self._pointers.buffer(x): x.nbytes for x, _ in streams}
        row_bytes = -(-sum(sizes.values()) // length)
        least = max(
            -(-LEAST_RUN_BYTES // abs(x.position.step(r) * x.dtype.itemsize)) for x, r in streams
        )
        for own, row in self.rows.items():
            # A recurrence reloads only what moves along some other axis.
            least = max(
                least, 2 if isinstance(own.statement, Kernel) and own.statement.ordered else 1
            )
            common = [x.nbytes for x in own.touches if not x.position.step(row)]
            if isinstance(own.statement, Product) and common:
                if max(common) > BLOCK_CACHES * cache:
                    return 0
                least = max(least, LEAST_PRODUCT_ROWS)
            elif LEAST_KERNEL_ROWS * max(common, default=0) > row_bytes:
                least = max(least, LEAST_KERNEL_ROWS)
        wanted = max(least, int(BLOCK_CACHES * cache) // row_bytes)
        wanted = min(wanted, length // self._least_blocks)
        # A single row that is too large is cut again, along its next axis.
        if wanted < least or (least > 1 and least * row_bytes > MOST_BLOCK_CACHES * cache):
            return 0
        # Rows that are left over need code of their own, and whole vectors and tiles need none.
        heights = range(wanted, max(least, wanted * 2 // 3) - 1, -1)
        return max(heights, key=lambda n: (math.gcd(n, 4), not length % n, math.gcd(n, 16)))

    def blocked(self, block: Block, height: int, private: Collection[Buffer]) -> list[Statement]:
        length, source = (
            next(iter(self.rows.values())).length,
            next(iter(self.rows)).statement.source,
        )
        count = length // height - bool(length % height)
        totals = {
            (own, x): _Total(x, block)
            for own, row in self.rows.items()
            for x in own.touches
            if x.writes and not x.position.step(row)
        }
        trip, body = Symbol(0, count), Block()
        shrinking = [buffer for buffer in private if self._can_shrink(buffer)]
        shrinking.sort(key=lambda buffer: buffer.number)
        start = Affine.of(trip).times(height)
        body.statements = list(self._part(body, start, height, shrinking, totals, count))
        condition = operation("less", integer(Affine.of(trip)), constant(count))
        loop = While(condition, trip, Symbol(0, count + 1), body, {}, {}, {}, most_trips=count)
        loop.reads = {x for own in body.statements for x in own.reads} - body.buffers - {trip}
        loop.writes = {x for own in body.statements for x in own.writes} - body.buffers
        loop.source, loop.is_blocked = source, True
        loop.find_totals = lambda: [own.total for own in totals.values()]
        done = count * height
        last = self._part(block, Affine(done), length - done, shrinking, totals, 1)
        return [
            *(own.cleared(source) for own in totals.values()),
            loop,
            *(last if done < length else ()),
            *(own.delivered(source) for own in totals.values()),
        ]

    def _can_shrink(self, buffer: Buffer) -> bool:
        """Whether every pass finds the rows of an array in the same places."""
        uses = [(x, row) for own, row in self.rows.items() for x in own.touches_of(buffer)]
        return len({(x.position.step(row), x.dtype) for x, row in uses}) == 1 and all(
            x.access.position and x.access.buffer is buffer and _shrunk(x.position, row, 1)
            for x, row in uses
        )

    def _part(
        self,
        block: Block,
        start: Affine,
        height: int,
        shrinking: Sequence[Buffer],
        totals: Mapping[tuple[Pass, Touch], _Total],
        runs: int,
    ) -> Iterator[Statement]:
        """The statements for some rows."""
        length = next(iter(self.rows.values())).length
        small = {x: Buffer(-(-(x.nbytes or 0) // length) * height) for x in shrinking}
        block.buffers.update(small.values())
        for own, row in self.rows.items():
            axis = Axis(row.number, height)
            index = Affine.of(axis).times(height > 1)
            sums = {x: totals[own, x].term(block) for x in own.touches if (own, x) in totals}
            places = {x: (buffer, totals[own, x].position) for x, buffer in sums.items()}
            for buffer, new in small.items():
                for x in own.touches_of(buffer):
                    position = _shrunk(x.position, row, height)
                    assert position is not None
                    places[x] = new, position.substituted({row: index})
            yield own.moved(row, axis, start.plus(index), places, runs)
            yield from (
                totals[own, x].added(term, own.statement.source) for x, term in sums.items()
            )


def _shrunk(position: Affine, row: Axis, height: int) -> Affine | None:
    """A position in an array that has fewer rows, if the array is dense along those."""
    step = position.step(row)
    if step <= 0 or position.symbols:
        return None
    whole = step * row.length
    outer = [(Affine.of(x), n // whole) for x, n in position.terms if not n % whole]
    plane = Affine.combine(position.constant // whole, outer)
    inner = position.plus(plane, -whole)
    low, high = inner.plus(Affine.of(row), -step).bounds()
    return inner.plus(plane, step * height) if low >= 0 and high <= step else None


class _Total:
    """A result to which all rows contribute. Sums of blocks are added in double precision."""

    def __init__(self, x: Touch, block: Block) -> None:
        self._touch, self._axes = x, [axis for axis, _ in x.position.terms]
        self.position, self._size = dense_like(x.position)
        is_sum = x.reduction == "add" and x.dtype.kind in "fc"
        type = ArrayType((self._size,), doubled(x.dtype) if is_sum else x.dtype)
        self.total = Total(View(type, Buffer(type.nbytes)), x.reduction)
        self._so_far = Node("load", type.dtype, (), self.total.view.buffer, self.position)
        block.buffers.add(self.total.view.buffer)

    def _set_to(self, value: Node, source: str) -> Kernel:
        return Kernel(self._axes, [Store(self._so_far.detail, self.position, value)], source=source)

    def cleared(self, source: str) -> Kernel:
        dtype = self._so_far.dtype
        return self._set_to(constant(identity(self.total.op, dtype), dtype), source)

    def term(self, block: Block) -> Buffer:
        block.buffers.add(buffer := Buffer(self._size * self._touch.dtype.itemsize))
        return buffer

    def added(self, term: Buffer, source: str) -> Kernel:
        new = Node("load", self._touch.dtype, (), term, self.position)
        new = Node("convert", self._so_far.dtype, [new])
        return self._set_to(operation(self.total.op, self._so_far, new), source)

    def delivered(self, source: str) -> Kernel:
        x = self._touch
        store = Store(x.access.buffer, x.position, Node("convert", x.dtype, [self._so_far]))
        return Kernel(self._axes, [store], source=source)
