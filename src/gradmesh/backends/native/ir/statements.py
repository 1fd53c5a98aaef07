"""What a device's driver does, step by step."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradmesh.backends.native.ir.expressions import (
    Affine,
    Axis,
    Buffer,
    Inequalities,
    Moved,
    Node,
    Symbol,
    reachable,
    resolved,
    symbols_of,
)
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
    # What holds of the symbols whenever it runs.
    facts: Inequalities = field(default=(), kw_only=True)

    @property
    def blocks(self) -> Sequence[Block]:
        return ()

    @property
    def work(self) -> int:
        """About how many instructions one run takes, apart from those of nested blocks."""
        return 16

    @property
    def relies_on_checks(self) -> bool:
        return True

    def must_follow(self, earlier: Statement) -> bool:
        return (isinstance(earlier, Check) and self.relies_on_checks) or not (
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
    """Their roots, and the symbols that their addresses need."""
    found: set[Buffer] = set()
    for buffer in (x.buffer if isinstance(x, View) else x for x in buffers):
        found.add(buffer.root)
        while isinstance(buffer, Moved):
            found.update(symbol for symbol, _ in buffer.distance.symbols)
            buffer = buffer.base
    return found


def needed_by(nodes: Sequence[Node]) -> set[Buffer]:
    return kept_by(roots({node.detail for node in nodes if node.op == "load"})) | symbols_of(nodes)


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
        domain: Only the elements that satisfy these exist. A reduction with no terms left gives
            its identity, and elements of a result outside the domain may get any value.
        ordered: An axis whose elements may read what earlier ones along it have stored.
        runs: How often it is known to run, for deciding whether longer code pays.
        loops: From outermost to innermost, once they are planned. Only one has several lanes.
    """

    axes: Sequence[Axis]
    stores: list[Store]
    fixed_order: bool = False
    unstored: set[Buffer] = field(default_factory=set)
    serial: Axis | None = None
    domain: Inequalities = ()
    ordered: Axis | None = None
    runs: int = 1
    loops: Sequence[Level] = ()

    def __post_init__(self) -> None:
        self.nodes = list(reachable(x for s in self.stores for x in (s.value, *s.dynamic)))
        self.loads = [node for node in self.nodes if node.op == "load"]
        self.stores = [
            Store(*resolved(s.buffer, s.position, s.value.dtype), s.value, s.reduction, s.dynamic)
            for s in self.stores
        ]
        self.reads = needed_by(self.nodes) | roots(s.buffer for s in self.stores if s.dynamic)
        for position in (*self.domain, *(store.position for store in self.stores)):
            self.reads.update(symbol for symbol, _ in position.symbols)
        self.writes = roots(store.buffer for store in self.stores) - self.unstored

    @property
    def relies_on_checks(self) -> bool:
        is_indexed = any(x.dynamic for x in self.stores) or any(x.operands for x in self.loads)
        return is_indexed or any(isinstance(x, Symbol) for x in self.reads)

    @property
    def elements(self) -> int:
        return math.prod(axis.length for axis in self.axes)

    @property
    def has_ragged_guards(self) -> bool:
        return any(guard.is_ragged for node in self.nodes for guard in node.guards)

    @property
    def has_unknown_work(self) -> bool:
        """Whether it may do far less than `work`, which is that of its whole axes."""
        return any(bound.symbols and bound.terms for bound in self.domain)

    @property
    def cost(self) -> int:
        """About how many instructions one trip takes."""
        return sum(instructions(node.op) for node in self.nodes if node.axes) + len(self.stores)

    @property
    def work(self) -> int:
        return math.prod(level.trips for level in self.loops) * self.cost


# For a product's rows, terms and columns.
type Limits = tuple[Affine | None, ...]


@dataclass(eq=False)
class Product(Statement):
    """`result = left @ right` for batches of matrices, with unit stride along a result's rows."""

    result: View
    left: View
    right: View
    # Rows and columns beyond these need not be computed, and terms beyond them are zero.
    limits: Limits = (None, None, None)
    # These two are set when it is planned.
    scratch: Buffer = field(default_factory=Buffer)
    blocking: Any = None

    @property
    def symbols(self) -> list[Symbol]:
        return sorted({symbol for limit in self.limits if limit for symbol, _ in limit.symbols})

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
class Job(Statement):
    """A block that each thread of a team runs, with an arena of its own in `scratch`.

    Attributes:
        thread: Its number in the team.
        redirected: Buffers from outside, in place of which it uses some of its own.
    """

    block: Block
    thread: Symbol
    redirected: dict[Buffer, Buffer] = field(default_factory=dict)
    scratch: Buffer = field(default_factory=Buffer)

    @property
    def blocks(self) -> Sequence[Block]:
        return (self.block,)


@dataclass(eq=False)
class Parallel(Statement):
    """Work for a team of threads: a part for each, one job for all, or a range of one kernel.

    Attributes:
        split: The kernel's loop that is cut, and each thread's range.
        strides: For buffers of which each thread has its own part, the bytes between parts.
        whole: The result of which each product writes a part.
    """

    parts: Sequence[Kernel | Product | Tasks | Job]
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
class Let(Statement):
    """Give a symbol the value of its definition."""

    symbol: Symbol

    def __post_init__(self) -> None:
        assert self.symbol.definition is not None
        self.reads = needed_by(list(reachable([self.symbol.definition])))
        self.writes = {self.symbol}

    @property
    def work(self) -> int:
        return 2


@dataclass(eq=False)
class Check(Statement):
    """Unless a condition holds, run `failure`, which raises."""

    holds: Node
    failure: Block

    def __post_init__(self) -> None:
        self.reads = needed_by(list(reachable([self.holds])))

    @property
    def blocks(self) -> Sequence[Block]:
        return (self.failure,)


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


class Total(NamedTuple):
    """State that a loop's trips only combine terms with."""

    view: View
    op: str


@dataclass(eq=False)
class While(Statement):
    """Set pointers as in `initial`; while `condition` holds, run `body` and then `rotation`.

    Both map a pointer to the buffer whose address it takes, all at once. `trip` counts from 0, and
    `total` gets its last value.
    """

    condition: Node
    trip: Symbol
    total: Symbol
    body: Block
    initial: dict[Buffer, Buffer]
    rotation: dict[Buffer, Buffer]
    # Pointers that take the address of another at the start of each trip.
    aliases: dict[Buffer, Buffer]
    # A bound on the number of trips.
    most_trips: int = field(kw_only=True)
    # If its trips are independent but for these, a way to find them. That takes a while.
    find_totals: Callable[[], Sequence[Total] | None] = lambda: None
    # Whether its trips are blocks of rows, made for the cores to divide.
    is_blocked: bool = False

    @property
    def blocks(self) -> Sequence[Block]:
        return (self.body,)


@dataclass(eq=False)
class Choice(Statement):
    index: View
    branches: Sequence[Block]
    # The same with no branch, which pays only in vectors.
    as_kernel: Kernel | None = None

    @property
    def blocks(self) -> Sequence[Block]:
        return self.branches


def colliding_axes(kernel: Kernel) -> int:
    """The axes along which elements may touch the same memory, so that their order matters."""
    colliding = sum(1 << axis.number for axis in (kernel.serial, kernel.ordered) if axis)
    for store in kernel.stores:
        colliding |= ~store.position.mask if store.dynamic else 0
    return colliding


def indexed_axes(kernel: Kernel) -> int:
    """The axes that vectors cannot run along: those that collide, or move a run-time position."""
    moving = (node.axes for store in kernel.stores for node in store.dynamic)
    return functools.reduce(operator.or_, moving, colliding_axes(kernel))
