"""Computing a stored value only where it is read.

Kernel(i): t[i] = exp(x[i])           ->   Kernel(i < n): t[i] = exp(x[i])
Kernel(i < n): y[i] = t[n - 1 - i]         Kernel(i < n): y[i] = t[n - 1 - i]
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from gradmesh.backends.native.ir.expressions import Affine, Buffer, Inequalities, Node, reachable
from gradmesh.backends.native.ir.inequalities import implies, negated, projected, unknowns
from gradmesh.backends.native.ir.statements import (
    Block,
    Check,
    Kernel,
    Product,
    Statement,
    Store,
    kept_by,
    needed_by,
)
from gradmesh.backends.native.ir.tensors import any_index
from gradmesh.backends.native.lower.domains import restricted
from gradmesh.backends.native.lower.overlap import Access, second


def restrict_to_demand(block: Block, facts: Inequalities) -> None:
    kernels = [statement for statement in block.statements if isinstance(statement, Kernel)]
    if not any(x.domain or x.has_ragged_guards for x in kernels):
        return
    # A scatter changes elements where they are, so what no later statement reads does not matter.
    scatters = {x for x in kernels if all(store.dynamic for store in x.stores)}
    writers = Counter(b for x in block.statements if x not in scatters for b in x.writes)
    reads: dict[Buffer, list[Access]] = defaultdict(list)
    read_whole: set[Buffer] = set()
    written_later: set[Buffer] = set()
    for number, statement in reversed(list(enumerate(block.statements))):
        written_later |= statement.writes
        if not isinstance(statement, Kernel):
            _note_reads(statement, reads, read_whole)
            continue
        own = statement.writes
        if own <= block.buffers and not own & read_whole and all(writers[x] == 1 for x in own):
            bounds = [
                x
                for x in _demanded(statement, reads, facts)
                if written_later.isdisjoint(symbol for symbol, _ in x.symbols)
            ]
            if bounds:
                statement = block.statements[number] = restricted(statement, tuple(bounds), facts)
        _note_reads(statement, reads, read_whole)


def _note_reads(
    statement: Statement, reads: dict[Buffer, list[Access]], whole: set[Buffer]
) -> None:
    if isinstance(statement, Kernel):
        for access in _needed_loads(statement):
            reads[access.buffer.root].append(access)
            whole |= kept_by(access.buffer.root.keeps)
    elif isinstance(statement, Check):
        whole |= needed_by(list(reachable([statement.holds])))
        for inner in statement.failure.statements:
            _note_reads(inner, reads, whole)
    elif isinstance(statement, Product) and (rows := statement.limits[0]) is not None:
        left, index = statement.left, any_index(statement.left.shape)
        before_limit = rows.minus(index[-2]).shifted(-1)
        reads[left.buffer.root].append(Access(left.buffer, left.position(index), (before_limit,)))
        whole |= kept_by(statement.reads - {left.buffer.root} | {statement.right.buffer.root})
        whole |= kept_by(left.buffer.root.keeps)
    else:
        whole |= kept_by(statement.reads)


def _needed_loads(kernel: Kernel) -> Iterator[Access]:
    """Each load, for the elements at which its value is used."""
    stores = [store for store in kernel.stores if store.buffer not in kernel.unstored]
    roots = [x for store in stores for x in (store.value, *store.dynamic)]
    used: dict[Node, Inequalities] = dict.fromkeys(roots, kernel.domain)
    for node in reversed(list(reachable(roots))):
        sides = tuple(side for guard in node.guards for side in guard.inequalities)
        for number, operand in enumerate(node.operands):
            where = used[node] + sides * (node.op == "guarded" and not number)
            used[operand] = tuple(x for x in used.get(operand, where) if x in where)
        if node.op == "load":
            yield Access.of(node, used[node])


def _demanded(
    kernel: Kernel, reads: dict[Buffer, list[Access]], facts: Inequalities
) -> list[Affine]:
    """Bounds on the kernel's axes, beyond which nothing reads what it stores."""
    stores = [store for store in kernel.stores if store.buffer not in kernel.unstored]
    pairs = list(dict.fromkeys((s, read) for s in stores for read in reads[s.buffer.root]))
    if not pairs or any(store.dynamic or not read.where for store, read in pairs):
        return []
    found: list[Affine] = []
    for bound in _guesses(*pairs[0]):
        # A running sum needs all that comes before.
        if bound.step(kernel.serial) > 0 or implies((*facts, *kernel.domain, *found), bound):
            continue
        if not any(
            Access.of(store, kernel.domain).meets(read, facts, (negated(bound),))
            for store, read in pairs
        ):
            found.append(bound)
    return found


def _guesses(store: Store, read: Access) -> Sequence[Affine]:
    """The read's bounds in the store's axes, if each of its terms moves along just one of those."""
    if read.position is None:
        return ()
    rest, equations = second(read.position).shifted(-store.position.constant), []
    for axis, stride in sorted(store.position.terms, key=lambda term: -abs(term[1])):
        moving = [(Affine.of(x), n // stride) for x, n in rest.steps if not n % stride]
        index = Affine.combine(round(rest.constant / stride), moving)
        rest = rest.plus(index, -stride)
        equations.append(index.minus(Affine.of(axis)))
    where = tuple(map(second, read.where))
    symbols = {symbol for x in (*where, *equations) for symbol, _ in x.symbols}
    rows = projected(where, tuple(equations), frozenset([*unknowns(store.position), *symbols]))
    return [row for row in rows or () if row.terms and len(unknowns(row)) > 1]
