"""Whether two accesses to memory can meet, and at which elements of their kernels."""

from collections.abc import Iterator
from typing import NamedTuple

from gradmesh.backends.native.ir.expressions import Affine, Axis, Buffer, Inequalities, Node
from gradmesh.backends.native.ir.inequalities import is_possible
from gradmesh.backends.native.ir.statements import Kernel, Store

# No kernel has this many axes, so adding it to a second kernel's numbers tells them apart.
_SECOND = 64


def second(x: Affine) -> Affine:
    """The same form, in the axes of a second kernel."""
    terms = tuple((Axis(axis.number + _SECOND, axis.length), step) for axis, step in x.terms)
    return Affine(x.constant, terms, x.symbols)


class Access(NamedTuple):
    """The elements that a load or store touches. A position of None may be any."""

    buffer: Buffer
    position: Affine | None
    where: Inequalities

    @staticmethod
    def of(x: Node | Store, domain: Inequalities) -> Access:
        if isinstance(x, Store):
            return Access(x.buffer, None if x.dynamic else x.position, domain)
        guards = (side for guard in x.guards for side in guard.inequalities)
        return Access(x.detail, None if x.operands else x.position, (*domain, *guards))

    def meets(self, other: Access, facts: Inequalities = (), only: Inequalities = ()) -> bool:
        """Whether they may touch one element. In `only`, the other's axes are `second` ones."""
        if self.buffer is not other.buffer or self.position is None or other.position is None:
            return self.buffer.root is other.buffer.root
        distance = self.position.minus(second(other.position))
        low, high = distance.bounds()
        system = (*self.where, *map(second, other.where), *only)
        return low <= 0 < high and is_possible(facts, system, distance)


def accesses(kernel: Kernel, root: Buffer) -> Iterator[Access]:
    """All that a kernel reads and writes of some memory."""
    yield from (Access.of(x, kernel.domain) for x in kernel.stores if x.buffer.root is root)
    yield from (Access.of(x, kernel.domain) for x in kernel.loads if x.detail.root is root)


def reads_what_it_writes(kernel: Kernel, facts: Inequalities) -> bool:
    """Whether one element's store may change what another element loads."""
    own = {(store.buffer, store.position) for store in kernel.stores}
    loads = {
        Access.of(load, kernel.domain): None
        for load in kernel.loads
        if load.detail.root in kernel.writes
        and (load.operands or (load.detail, load.position) not in own)
    }
    return bool(kernel.axes) and any(
        Access.of(store, kernel.domain).meets(load, facts)
        for load in loads
        for store in kernel.stores
    )
