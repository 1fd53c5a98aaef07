"""What a device's driver does, step by step."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradmesh.backends.native.ir.expressions import Affine, Axis, Buffer, Node, reachable
from gradmesh.backends.native.ir.recipes import Recipe
from gradmesh.backends.native.ir.tensors import View
from gradmesh.backends.native.math.operations import FUNCTIONS
from gradmesh.backends.native.target import current_target
from gradmesh.ir import Primitive
from gradmesh.layout import Interval


@dataclass(eq=False)
class Statement:
    """`reads` and `writes` hold the roots of buffers. Setting a pointer counts as a write."""

    reads: set[Buffer] = field(default_factory=set, kw_only=True)
    writes: set[Buffer] = field(default_factory=set, kw_only=True)
    source: str = field(default="", kw_only=True)

    @property
    def blocks(self) -> Sequence[Block]:
        return ()

    @property
    def work(self) -> int:
        """About how many instructions one run takes, apart from those of nested blocks."""
        return 16

    def must_follow(self, earlier: Statement) -> bool:
        return not (
            self.reads.isdisjoint(earlier.writes)
            and self.writes.isdisjoint(earlier.writes)
            and self.writes.isdisjoint(earlier.reads)
        )


@dataclass(eq=False)
class Block:
    """Statements, and the buffers that live only while they run."""

    statements: list[Statement] = field(default_factory=list)
    buffers: set[Buffer] = field(default_factory=set)

    def walk(self) -> Iterator[Statement]:
        for statement in self.statements:
            yield statement
            for block in statement.blocks:
                yield from block.walk()


def roots(buffers: Iterable[Buffer | View]) -> set[Buffer]:
    return {(x.buffer if isinstance(x, View) else x).root for x in buffers}


def kept_by(buffers: Iterable[Buffer]) -> set[Buffer]:
    """These roots, and all the memory that they may point to."""
    found, stack = set(), list(buffers)
    while stack:
        if (buffer := stack.pop().root) not in found:
            found.add(buffer)
            stack += buffer.keeps
    return found


class Store(NamedTuple):
    """Write `value` at `position`, or with `reduction`, combine all that share a position.

    `dynamic` is a run-time offset and whether it is valid. There, a reduction adds to what the
    buffer held before.
    """

    buffer: Buffer
    position: Affine
    value: Node
    reduction: str = ""
    dynamic: Sequence[Node] = ()


class Level(NamedTuple):
    """One loop of a kernel. It stands for `axis`, and for the axes in `mask` merged into it."""

    axis: Axis
    length: int
    mask: int
    lanes: int = 1

    @property
    def trips(self) -> int:
        return -(-self.length // self.lanes)


def instructions(op: str) -> int:
    return 20 if op in FUNCTIONS else 7 if op in ("divide", "sqrt") else 1


@dataclass(eq=False)
class Kernel(Statement):
    """A nest of loops. For each element, all loads come before all stores.

    Attributes:
        fixed_order: Whether sums must be taken in an order that depends on the axes alone.
        unstored: Buffers that no other statement reads, whose values stay in registers.
        serial: An axis along which the one store writes its running reduction.
        loops: From outermost to innermost, once they are planned. Only the last has several lanes.
    """

    axes: Sequence[Axis]
    stores: list[Store]
    fixed_order: bool = False
    unstored: set[Buffer] = field(default_factory=set)
    serial: Axis | None = None
    loops: Sequence[Level] = ()

    def __post_init__(self) -> None:
        self.nodes = list(reachable(x for s in self.stores for x in (s.value, *s.dynamic)))
        self.loads = [node for node in self.nodes if node.op == "load"]
        self.reads = roots(load.detail for load in self.loads)
        self.reads |= roots(store.buffer for store in self.stores if store.dynamic)
        self.writes = roots(store.buffer for store in self.stores)

    @property
    def cost(self) -> int:
        """About how many instructions one trip takes."""
        return sum(instructions(node.op) for node in self.nodes if node.axes) + len(self.stores)

    @property
    def work(self) -> int:
        return math.prod(level.trips for level in self.loops) * self.cost


@dataclass(eq=False)
class Product(Statement):
    """`result = left @ right` for batches of matrices, with unit stride along a result's rows."""

    result: View
    left: View
    right: View
    # These two are set when it is planned.
    scratch: Buffer = field(default_factory=Buffer)
    blocking: Any = None

    @property
    def work(self) -> int:
        return self.result.size * self.left.shape[-1] // current_target().lanes(self.result.dtype)


@dataclass(eq=False)
class Tasks(Statement):
    """A range of the tasks of a whole routine, on its operands and then its results."""

    recipe: Recipe
    arrays: Sequence[View]
    range: Interval
    # This is set when it is planned.
    scratch: Buffer = field(default_factory=Buffer)

    @property
    def work(self) -> int:
        return self.recipe.work * (self.range[1] - self.range[0]) // self.recipe.tasks


@dataclass(eq=False)
class Parallel(Statement):
    """Work for a team of threads: a part for each, or one kernel of which each runs a range.

    Attributes:
        split: The kernel's loop that is cut, and each thread's range.
        strides: For buffers of which each thread has its own part, the bytes between parts.
        whole: The result of which each product writes a part.
    """

    parts: Sequence[Kernel | Product | Tasks]
    team: int
    split: tuple[Axis, Sequence[Interval]] | None = None
    strides: dict[Buffer, int] = field(default_factory=dict)
    whole: View | None = None

    @property
    def work(self) -> int:
        return sum(part.work for part in self.parts)


@dataclass(eq=False)
class BeginOverwrite(Statement):
    """Fail if Ctrl-C has halted the call; otherwise make Ctrl-C wait from here on."""

    phase: Buffer


@dataclass(eq=False)
class Offset(Statement):
    """Point `pointer` at `base` plus `count` times `stride` bytes."""

    pointer: Buffer
    base: Buffer
    count: View
    stride: int


@dataclass(eq=False)
class OpenTape(Statement):
    """Empty this statement's own tape, and store its handle."""

    op: Primitive
    handle: View
    spills: bool


@dataclass(eq=False)
class TapeEntry(Statement):
    """Point `pointer` at an entry, which is zeroed if new, unless it will be `overwritten`."""

    pointer: Buffer
    handle: View
    position: View
    nbytes: int
    overwritten: bool


@dataclass(eq=False)
class Outbox(Statement):
    """Point `pointer` into the mailbox that peers read after the next barrier."""

    pointer: Buffer
    offset: int


@dataclass(eq=False)
class Barrier(Statement):
    """Wait for all threads, and then point at what they posted.

    Attributes:
        lent: Arrays whose addresses are posted, by mailbox offset.
        received: A pointer to set, a thread, and an offset in that thread's mailbox.
        indirect: Whether mailboxes hold addresses instead of data.
    """

    lent: Sequence[tuple[int, View]] = ()
    received: Sequence[tuple[Buffer, int, int]] = ()
    indirect: bool = False
    timeout: float | None = None


@dataclass(eq=False)
class HostCall(Statement):
    """Run an operation through NumPy; with a `condition`, only if that holds."""

    op: Primitive
    operands: Sequence[View]
    results: Sequence[View]
    condition: View | None = None


@dataclass(eq=False)
class While(Statement):
    """Set pointers as in `initial`; while `condition` holds, run `body` and then `rotation`.

    Both map a pointer to the buffer whose address it takes, all at once.
    """

    condition: View
    body: Block
    initial: dict[Buffer, Buffer]
    rotation: dict[Buffer, Buffer]
    # Pointers that take the address of another at the start of each trip.
    aliases: dict[Buffer, Buffer]

    @property
    def blocks(self) -> Sequence[Block]:
        return (self.body,)


@dataclass(eq=False)
class Choice(Statement):
    index: View
    branches: Sequence[Block]

    @property
    def blocks(self) -> Sequence[Block]:
        return self.branches


def indexed_axes(kernel: Kernel) -> int:
    """The axes along which writes at run-time positions could collide, so that order matters."""
    indexed = 1 << kernel.serial.number if kernel.serial else 0
    for store in kernel.stores:
        for node in store.dynamic:
            indexed |= node.axes | ~sum(1 << axis.number for axis, _ in store.position.terms)
    return indexed
