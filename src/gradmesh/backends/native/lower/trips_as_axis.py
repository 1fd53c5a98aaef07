"""Running all the trips of a counted loop at once, as one more axis of its kernels.

    While(t < n):                           Kernel(t < n, k): s[t] add= a[t, k] * x[k]
      Kernel(k): s add= a[t, k] * x[k]  ->  Kernel(t < n): y[t] = s[t]
      Kernel(): y[t] = s

The axis can then fill vectors and be divided among the cores. Each kernel runs for every trip
before the next kernel starts, so no kernel may need what a later one did in an earlier trip
(Allen and Kennedy, 1987). Within a kernel the trips must be independent, or only add to a total, or
else depend on each other only along the new axis, which then keeps its order.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gradmesh.backends.native.ir.expressions import (
    Affine,
    Axis,
    Buffer,
    Inequalities,
    Moved,
    Node,
    Symbol,
    operation,
)
from gradmesh.backends.native.ir.folding import fits, integer, rebuilt, substituted
from gradmesh.backends.native.ir.inequalities import projected, unknowns
from gradmesh.backends.native.ir.statements import Choice, Kernel, Let, Store, While
from gradmesh.backends.native.lower.contractions import add_as_products
from gradmesh.backends.native.lower.counters import Counters
from gradmesh.backends.native.lower.frame import Frame
from gradmesh.backends.native.lower.late_checks import LateChecks
from gradmesh.backends.native.lower.overlap import Access, accesses, second
from gradmesh.backends.native.lower.totals import as_total
from gradmesh.backends.native.lower.updates import dense_like

# An axis this long is no longer told apart from a loop whose count has no bound.
MOST_TRIPS = 1 << 32
# Larger bodies have too many pairs of accesses to compare, and expressions too deep to emit.
MOST_KERNELS, MOST_NODES = 24, 200
# A trip's temporaries are needed for all trips. They may take this much, or this many times the
# size of the loop's state.
FREE_BYTES, TEMPORARIES_PER_STATE = 1 << 20, 3


def add_as_kernels(
    frame: Frame, loop: While, counters: Counters, checked: Inequalities, state_bytes: int
) -> bool:
    """Add kernels that do what a counted loop does, if there are such. `checked` holds in it."""
    statements = [(isinstance(x, Choice) and x.as_kernel) or x for x in loop.body.statements]
    statements = list(map((late := LateChecks(frame)).replaced, statements))
    kernels = [x for x in statements if isinstance(x, Kernel)]
    if loop.rotation or not counters.reach or not len(statements) == len(kernels) <= MOST_KERNELS:
        return False
    kernels = [kernel for kernel in kernels if kernel.writes]
    if not 1 < loop.most_trips <= MOST_TRIPS or not all(map(_is_simple, kernels)):
        return False
    trips, count, bounds = Axis(0, loop.most_trips), counters.count, (*counters.bounds, *checked)
    if not count or not all(fits(x.bounds()) for x in counters.bounds):
        count = counters.count_up_to(trips.length)
        bounds = (count.minus(Affine.of(loop.trip)).shifted(-1), *checked)
    own = sorted({x for kernel in kernels for x in kernel.writes} & loop.body.buffers, key=_number)
    temporaries = {x: Buffer(trips.length * (x.nbytes or 0)) for x in own}
    needed = sum(x.nbytes or 0 for x in temporaries.values())
    if needed > max(FREE_BYTES, TEMPORARIES_PER_STATE * state_bytes):
        return False
    memory = loop.initial | {spare: loop.initial[old] for spare, old in loop.aliases.items()}
    widened = [_widened(x, loop.trip, trips, bounds, memory, temporaries) for x in kernels]
    private = set(temporaries.values())
    arranged = _Dependences(trips, frame.facts, private).arranged(widened)
    if arranged is None or not (frame.may_reorder or all(map(_is_exact, arranged))):
        return False
    frame.block.buffers |= private
    late.add_before()
    if not counters.count:
        loop.total.definition = integer(count)
        frame.add(Let(loop.total))
    for kernel in arranged:
        frame.source = kernel.source
        if not (frame.may_reorder and add_as_products(frame, kernel)):
            frame.add(kernel)
    late.add_after()
    return True


def _number(buffer: Buffer) -> int:
    return buffer.number


def _is_simple(kernel: Kernel) -> bool:
    buffers = [*(store.buffer for store in kernel.stores), *(x.detail for x in kernel.loads)]
    has_scatter = any(store.dynamic for store in kernel.stores)
    is_odd = kernel.serial or has_scatter or any(isinstance(x, Moved) for x in buffers)
    return not is_odd and len(kernel.nodes) <= MOST_NODES


def _is_exact(kernel: Kernel) -> bool:
    """Whether its bits do not depend on the order of its loops."""
    return not any(x.reduction and x.value.dtype.kind in "fc" for x in kernel.stores)


def _widened(
    kernel: Kernel,
    trip: Symbol,
    trips: Axis,
    bounds: Inequalities,
    memory: dict[Buffer, Buffer],
    temporaries: dict[Buffer, Buffer],
) -> Kernel:
    axes = {axis: Axis(number, axis.length) for number, axis in enumerate(kernel.axes, 1)}
    values = {old: Affine.of(new) for old, new in [*axes.items(), (trip, trips)]}

    def placed(buffer: Buffer, position: Affine, itemsize: int) -> tuple[Buffer, Affine]:
        if buffer in temporaries:
            stride = (buffer.nbytes or 0) // itemsize
            return temporaries[buffer], position.plus(Affine.of(trips), stride)
        return memory.get(buffer, buffer), position

    def change(node: Node, operands: list[Node]) -> Node:
        node = substituted(node, operands, values)
        if node.op != "load":
            return node
        buffer, position = placed(node.detail, node.position, node.dtype.itemsize)
        return Node("load", node.dtype, operands, buffer, position, node.guards)

    stores = [store for store in kernel.stores if store.buffer not in kernel.unstored]
    new = rebuilt([store.value for store in stores], change)
    stores = [
        Store(
            *placed(x.buffer, x.position.substituted(values), x.value.dtype.itemsize),
            new[x.value],
            x.reduction,
        )
        for x in stores
    ]
    domain = [x.substituted(values) for x in (*bounds, *kernel.domain)]
    return Kernel(
        [trips, *axes.values()],
        stores,
        kernel.fixed_order,
        domain=tuple(x for x in dict.fromkeys(domain) if x.bounds()[0] < 0),
        ordered=kernel.ordered and axes[kernel.ordered],
        source=kernel.source,
    )


class _Dependences:
    """`private` holds the buffers of which each trip has its own part, and gets more of them."""

    def __init__(self, trips: Axis, facts: Inequalities, private: set[Buffer]) -> None:
        self._trips, self._facts, self._private = trips, facts, private

    def arranged(self, kernels: Sequence[Kernel]) -> list[Kernel] | None:
        totals: list[tuple[str, Kernel]] = []
        kernels = [self._with_reductions(kernel, totals) for kernel in kernels]
        if any(self._meet(total, kernel) for _, total in totals for kernel in kernels):
            return None
        if any(a != b and self._meet(x, y) for (a, x), (b, y) in itertools.combinations(totals, 2)):
            return None
        later = _beyond(self._trips)
        if any(self._meet(*pair, later) for pair in itertools.combinations(kernels, 2)):
            return None
        for kernel in kernels:
            if self._meet(kernel, kernel, later):
                free = kernel.axes[1:]
                if kernel.ordered or not free or any(store.reduction for store in kernel.stores):
                    return None
                if any(self._meet(kernel, kernel, _beyond(axis)) for axis in free):
                    return None
                kernel.ordered = self._trips
        return [*kernels, *(total for _, total in totals)]

    def _meet(self, first: Kernel, other: Kernel, only: Inequalities = ()) -> bool:
        """Whether one may touch an element that the other writes."""
        return any(x.meets(y, self._facts, only) for x, y in self._pairs(first, other))

    def _pairs(self, first: Kernel, other: Kernel) -> Iterator[tuple[Access, Access]]:
        for root in (first.writes | other.writes) - self._private:
            firsts, others = (dict.fromkeys(accesses(x, root)) for x in (first, other))
            written = {Access.of(s, x.domain) for x in (first, other) for s in x.stores}
            yield from ((x, y) for x in firsts for y in others if x in written or y in written)

    def _with_reductions(self, kernel: Kernel, totals: list[tuple[str, Kernel]]) -> Kernel:
        """The kernel with each running total as a sum of its terms, which `totals` then adds."""
        trips, stores = self._trips, []
        # With other steps, it is not exactly known which elements get any term.
        is_plain = not kernel.ordered and all(abs(x.step(trips)) <= 1 for x in kernel.domain)
        for store in kernel.stores:
            total = is_plain and not store.position.step(trips) and as_total(store)
            # Adding one value again and again rounds in a way that programs come to rely on.
            if not total or not total[1].axes & 1 << trips.number:
                stores.append(store)
                continue
            op, term = total
            dtype, (position, size) = store.value.dtype, dense_like(store.position)
            self._private.add(terms := Buffer(size * dtype.itemsize))
            stores.append(Store(terms, position, term, op))
            old = Node("load", dtype, (), store.buffer, store.position)
            new = operation(op, old, Node("load", dtype, (), terms, position))
            kept = frozenset(x for bound in kernel.domain for x in unknowns(bound)) - {trips}
            domain = projected(kernel.domain, (), kept)
            adding = Kernel(kernel.axes[1:], [store._replace(value=new)], source=kernel.source)
            totals.append((op, replace(adding, domain=(Affine(-1),) if domain is None else domain)))
        return replace(kernel, stores=stores)


def _beyond(axis: Axis) -> Inequalities:
    """That the first kernel's index along an axis is past the second's."""
    return (Affine.of(axis).minus(second(Affine.of(axis))).shifted(-1),)
