"""Merging kernels over the same axes, so that values pass between them in registers.

    Kernel(i): y[i] = exp(x[i])       ->   Kernel(i): e = exp(x[i]); y[i] = e; s add= e
    Kernel(i): s add= y[i]

Statements only ever move earlier, and never past one that they must follow.
"""

from collections import Counter
from collections.abc import Sequence

from gradmesh.backends.native.ir.expressions import Affine, Buffer, Node, Symbol
from gradmesh.backends.native.ir.statements import Block, Kernel, Let, Statement, Store, kept_by
from gradmesh.backends.native.lower.overlap import Access

# Looking no further back keeps lowering linear in the program's length.
WINDOW = 48
# Larger kernels run out of registers, and compile slowly.
MOST_NODES = 700
MOST_BUFFERS = 24


def add_early(block: Block, statement: Statement) -> None:
    """Add a statement as early as it can run, so that what needs it can still join a kernel."""
    statements = block.statements
    position = len(statements)
    while position > max(0, len(statements) - WINDOW):
        if statement.must_follow(statements[position - 1]):
            break
        position -= 1
    statements.insert(position, statement)


def add_kernel(block: Block, kernel: Kernel) -> None:
    host = None
    for earlier in block.statements[: -WINDOW - 1 : -1]:
        follows = kernel.must_follow(earlier)
        if isinstance(earlier, Kernel) and _suits(earlier, kernel, follows):
            host = earlier
        if follows:
            break
    if host is not None:
        _merge(host, kernel)
    elif kernel.axes:
        block.statements.append(kernel)
    else:
        add_early(block, kernel)


def _suits(host: Kernel, kernel: Kernel, follows: bool) -> bool:
    if host.axes != kernel.axes or len(host.nodes) + len(kernel.nodes) > MOST_NODES:
        return False
    if host.domain != kernel.domain or host.ordered or kernel.ordered:
        return False
    if len(host.reads | (kernel.reads - host.writes)) > MOST_BUFFERS:
        return False
    if host.serial or kernel.serial or any(s.dynamic for s in (*host.stores, *kernel.stores)):
        return False
    if not follows:
        # Apart, each may yet be cut down to the range that is read.
        is_ragged = kernel.axes and (host.has_ragged_guards or kernel.has_ragged_guards)
        shares = any(not isinstance(x, Symbol) for x in host.reads & kernel.reads)
        return not kernel.axes or (shares and not is_ragged)
    return all(_in_step(store, kernel.loads, kernel.stores) for store in host.stores) and all(
        _in_step(store, host.loads, ()) for store in kernel.stores
    )


def _apart(store: Store, buffer: Buffer, position: Affine) -> bool:
    if buffer is not store.buffer:
        return buffer.root is not store.buffer.root
    if position.symbols or store.position.symbols:
        return not Access(buffer, position, ()).meets(Access(buffer, store.position, ()))
    (start, stop), (low, high) = store.position.bounds(), position.bounds()
    return stop <= low or high <= start


def _is_same_element(store: Store, load: Node) -> bool:
    return load.position == store.position and not (
        load.guards or load.operands or store.reduction or store.dynamic
    )


def _replaces(later: Store, store: Store) -> bool:
    return later[:2] == store[:2] and not later.reduction and not store.reduction


def _in_step(store: Store, loads: Sequence[Node], stores: Sequence[Store]) -> bool:
    """Whether these accesses meet the store only in the element that it is writing."""
    root = store.buffer.root
    # After a loop that swapped its state, a pointer may be to any of the memory that it had.
    swapped = [load for load in loads if load.detail.keeps and root in kept_by(load.detail.keeps)]
    if any(load.detail is not root for load in swapped):
        return False
    return all(_replaces(x, store) or _apart(store, x.buffer, x.position) for x in stores) and all(
        (load.detail is store.buffer and _is_same_element(store, load))
        or (not load.operands and _apart(store, load.detail, load.position))
        for load in loads
        if load.detail.root is root
    )


def _merge(host: Kernel, kernel: Kernel) -> None:
    stored = {(store.buffer, store.position): store.value for store in host.stores}
    rebuilt: dict[Node, Node] = {}
    for node in kernel.nodes:
        forwarded = stored.get((node.detail, node.position)) if node.op == "load" else None
        rebuilt[node] = forwarded or node.with_operands([rebuilt[x] for x in node.operands])
        if not forwarded:
            host.nodes.append(rebuilt[node])
            if node.op == "load":
                host.loads.append(rebuilt[node])
                host.reads |= kept_by([node.detail])
    written = {store[:2] for store in kernel.stores}
    host.stores = [store for store in host.stores if store[:2] not in written]
    host.reads.update(x for x in kernel.reads if isinstance(x, Symbol))
    host.stores += [store._replace(value=rebuilt[store.value]) for store in kernel.stores]
    host.writes |= kernel.writes
    host.fixed_order |= kernel.fixed_order


def drop_unread_stores(block: Block) -> None:
    """Keep in registers what only its own kernel needed."""
    read = kept_by(buffer for statement in block.statements for buffer in statement.reads)
    writers = Counter(buffer for statement in block.statements for buffer in statement.writes)
    for statement in block.statements:
        if isinstance(statement, Kernel):
            unread = (statement.writes & block.buffers) - read
            statement.unstored = {buffer for buffer in unread if writers[buffer] == 1}
            statement.writes -= statement.unstored


def drop_unused_symbols(block: Block) -> None:
    needed: set[Buffer] = set()
    kept = []
    for statement in reversed(block.statements):
        if not isinstance(statement, Let) or statement.symbol in needed:
            kept.append(statement)
            needed |= statement.reads | statement.writes
    block.statements = kept[::-1]


class Lifetimes:
    """Where in a block each buffer is first written, and where it is last used."""

    def __init__(self, block: Block) -> None:
        self._statements = block.statements
        self._first_write: dict[Buffer, int] = {}
        self._last_use: dict[Buffer, int] = {}
        for position, statement in enumerate(block.statements):
            for buffer in kept_by(statement.writes):
                self._first_write.setdefault(buffer, position)
            used = kept_by(statement.reads | statement.writes)
            self._last_use.update(dict.fromkeys(used, position))

    def can_overwrite(self, old: Buffer, new: Buffer) -> bool:
        """Whether `new` can use the memory of `old`, which nothing needs once `new` is written."""
        start, end = self._first_write.get(new, len(self._statements)), self._last_use.get(old, -1)
        return end < start or (end == start and replaces_in_step(self._statements[end], old, new))


def replaces_in_step(statement: Statement, old: Buffer, new: Buffer) -> bool:
    """Whether the statement reads each element of `old` only to write that element of `new`."""
    if not isinstance(statement, Kernel) or statement.ordered:
        return False
    if old in kept_by(statement.writes - {new}):
        return False
    if old in kept_by(statement.reads - {old}) or new in kept_by(statement.writes - {new}):
        return False
    stores = [store for store in statement.stores if store.buffer.root is new]
    return all(
        store.buffer is new and _in_step(store._replace(buffer=old), statement.loads, ())
        for store in stores
    )
