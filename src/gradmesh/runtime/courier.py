"""The messages of one call of a program, on a mesh that spans processes."""

import itertools
from collections.abc import Sequence
from types import TracebackType

from gradmesh.ir import NDArray
from gradmesh.layout import Mesh
from gradmesh.primitives.communication.collectives import (
    AllGather,
    AllReduce,
    Collective,
    Exchange,
    ReduceScatter,
)
from gradmesh.primitives.communication.messages import Remote
from gradmesh.runtime import rings_and_trees
from gradmesh.runtime.deadlines import Roll, Wait
from gradmesh.runtime.messenger import Messenger
from gradmesh.runtime.mpi_link import INLINE_BYTES
from gradmesh.runtime.rings_and_trees import Step, Steps
from gradmesh.runtime.transfers import Party, Traffic, Transfer, numbered

type Addressed = Sequence[tuple[int, NDArray]]


def _steps(op: Collective, device: int, arrays: Sequence[NDArray]) -> Steps:
    """`arrays` are the operand and the result, or for a broadcast one of the two."""
    rank, size, x, result = op.group.index(device), len(op.group), arrays[0], arrays[-1]
    match op:
        case AllReduce():
            return rings_and_trees.all_reduce(x, result, rank, size, op.op, op.algorithm)
        case ReduceScatter():
            return rings_and_trees.reduce_scatter(x, result, rank, op.op, op.axis, op.lengths)
        case AllGather():
            return rings_and_trees.all_gather(x, result, rank, op.axis, op.lengths)
    assert isinstance(op, Exchange) and op.root is not None
    return rings_and_trees.broadcast(x, rank, size, op.group.index(op.root))


class Courier(Messenger):
    def __init__(self, mesh: Mesh, what: str, identity: str) -> None:
        super().__init__(mesh, what, identity)
        self._header = f"{identity} {what}"
        self._usual_wait = Wait(f"a collective in {what}", mesh.timeout)
        self._traffic = Traffic(self)
        self._tickets = itertools.count()
        self._started: dict[int, tuple[list[Transfer], Sequence[NDArray]]] = {}

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if error is not None:
            self._traffic.close()
            self.fail(error)

    def _refuse(self, peer: int, header: str) -> None:
        if not header.startswith(self.identity):
            raise self.mismatch(peer // self.share, header.split(" ", 1)[1])

    def _wait(self, timeout: float | None) -> Wait:
        return self._usual_wait._replace(timeout=timeout) if timeout else self._usual_wait

    def _direct(self, device: int, step: Step, timeout: float | None) -> Transfer:
        everyone, wait = range(self.mesh.size), self._wait(timeout)
        party = Party(device, everyone, self.count, self._header, self._refuse, wait)
        return Transfer(self, party, iter([step]))

    def _transfer(
        self, op: Collective, device: int, sent: Sequence[NDArray], received: Sequence[NDArray]
    ) -> Transfer:
        if isinstance(op, Exchange) and op.root is None:
            sides = zip(op.targets, sent, strict=True), zip(op.sources, received, strict=True)
            return self._direct(device, Step(*map(list, sides)), op.timeout)
        # Each group counts its own collectives, so they may end in any order.
        name = hash(op.group)
        label = f"{name}/{self.count(device, name, 'group')}"
        labels, roll = numbered(lambda _: label, device), Roll(device, op.group, "", label)
        wait = self._wait(op.timeout)
        party = Party(device, op.group, labels, self._header, self._refuse, wait, roll)
        return Transfer(self, party, _steps(op, device, [*sent, *received]))

    def start(self, op: Remote, arrays: Sequence[NDArray], targets: Sequence[NDArray]) -> int:
        """Begin to send and to fill these arrays, which must be left alone until `finish`."""
        transfers, first_sent, first_filled = [], 0, 0
        for device, collective, operands, results in op.parts:
            sent = arrays[first_sent : (first_sent := first_sent + operands)]
            received = targets[first_filled : (first_filled := first_filled + len(results))]
            transfers.append(self._transfer(collective, device, sent, received))
            is_large = op.phase == "start" and sum(x.nbytes for x in (*sent, *received)) > (
                2 * INLINE_BYTES
            )
            self._traffic.add(transfers[-1], in_the_background=is_large)
        ticket = next(self._tickets)
        self._started[ticket] = transfers, targets
        return ticket

    def trade(self, op: Remote, arrays: Sequence[NDArray], targets: Sequence[NDArray]) -> None:
        """`start` and then `finish`. A lone transfer is spared their bookkeeping."""
        if len(op.parts) == self.share == 1 and self._traffic.is_idle:
            device, collective, _, _ = op.parts[0]
            self._transfer(collective, device, arrays, targets).run()
        else:
            self.finish(self.start(op, arrays, targets))

    def finish(self, ticket: int) -> Sequence[NDArray]:
        """Wait until what was started has ended, and return the arrays that it filled."""
        transfers, targets = self._started.pop(ticket)
        for transfer in transfers:
            self._traffic.complete(transfer)
        return targets

    def exchange(self, sent: Addressed, received: Addressed) -> None:
        """Send to devices and fill arrays from devices, as this process's first one."""
        self._direct(self.mesh.local_device_ids[0], Step(sent, received), None).run()
