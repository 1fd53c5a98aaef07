"""The messages of one call of a program, on a mesh that spans processes."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import TracebackType

import numpy as np

from gradmesh.ir import INDEX, NDArray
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
from gradmesh.runtime.deadlines import Wait
from gradmesh.runtime.messenger import Messenger
from gradmesh.runtime.mpi_link import INLINE_BYTES
from gradmesh.runtime.rings_and_trees import Step, Steps, Work
from gradmesh.runtime.transfers import Party, Traffic, Transfer

# Up to this size, working out the steps of a collective costs about as much as taking them. So they
# are kept, with their scratch memory.
KEPT_BYTES = 1 << 18

type Arrays = Sequence[NDArray]
type Addressed = Sequence[tuple[int, NDArray]]


def _steps(op: Collective, device: int, sent: Arrays, received: Arrays) -> Steps:
    if isinstance(op, Exchange) and op.root is None:
        sides = zip(op.targets, sent, strict=True), zip(op.sources, received, strict=True)
        return iter([Step(*map(list, sides))])
    # A broadcast has only one of the two.
    x, result = [*sent, *received][0], [*sent, *received][-1]
    rank, size = op.group.index(device), len(op.group)
    match op:
        case AllReduce():
            return rings_and_trees.all_reduce(x, result, rank, size, op.op, op.algorithm)
        case ReduceScatter():
            return rings_and_trees.reduce_scatter(x, result, rank, op.op, op.axis, op.lengths)
        case AllGather():
            return rings_and_trees.all_gather(x, result, rank, op.axis, op.lengths)
    assert isinstance(op, Exchange) and op.root is not None
    return rings_and_trees.broadcast(x, rank, size, op.group.index(op.root))


class Errand:
    """One device's part in a collective, on certain arrays. It can be run again and again."""

    def __init__(self, op: Collective, device: int, sent: Arrays, received: Arrays) -> None:
        self.op, self.device = op, device
        self.nbytes = sum([x.nbytes for x in (*sent, *received)])
        # Each group counts its own collectives, so they may end in any order.
        self.series = None if isinstance(op, Exchange) and op.root is None else hash(op.group)
        self.steps: Callable[[], Iterable[Step | Work]] = partial(
            _steps, op, device, sent, received
        )
        if self.nbytes <= KEPT_BYTES:
            self.steps = list(self.steps()).__iter__


def errands_of(op: Remote, arrays: Arrays, targets: Arrays) -> list[Errand]:
    found, first_sent, first_filled = [], 0, 0
    for device, collective, operands, results in op.parts:
        sent = arrays[first_sent : (first_sent := first_sent + operands)]
        received = targets[first_filled : (first_filled := first_filled + len(results))]
        found.append(Errand(collective, device, sent, received))
    return found


class Courier(Messenger):
    def __init__(self, mesh: Mesh, what: str, identity: str) -> None:
        super().__init__(mesh, what, identity)
        self._header = f"{identity} {what}"
        self._usual_wait = Wait(f"a collective in {what}", mesh.timeout)
        self._traffic = Traffic(self)
        self._tickets = itertools.count()
        self._started: dict[int, tuple[list[Transfer], Arrays]] = {}

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if error is not None:
            self._traffic.close()
            self.fail(error)

    def _refuse(self, peer: int, header: str) -> None:
        if not header.startswith(self.identity):
            raise self.mismatch(peer // self.share, header.split(" ", 1)[1])

    def _next_address(self, source: int, target: int) -> str:
        return self.address(self.count(source, target), source, target)

    def _direct(self, device: int, wait: Wait) -> Party:
        everyone = range(self.mesh.size)
        return Party(device, everyone, self._next_address, self._header, self._refuse, wait)

    def _transfer(self, errand: Errand) -> Transfer:
        op, device, wait = errand.op, errand.device, self._usual_wait
        if op.timeout:
            wait = wait._replace(timeout=op.timeout)
        if errand.series is None:
            return Transfer(self, self._direct(device, wait), errand.steps())
        label = f"{errand.series}/{self.count(device, errand.series, 'group')}"
        addresses = partial(self.address, label)
        party = Party(device, op.group, addresses, self._header, self._refuse, wait, ("", label))
        return Transfer(self, party, errand.steps())

    def start(self, errands: Sequence[Errand], targets: Arrays = (), overlaps: bool = True) -> int:
        """Begin. The arrays must be left alone until `finish`, which returns `targets`."""
        transfers = []
        for errand in errands:
            transfers.append(self._transfer(errand))
            is_large = overlaps and errand.nbytes > 2 * INLINE_BYTES
            self._traffic.add(transfers[-1], in_the_background=is_large)
        ticket = next(self._tickets)
        self._started[ticket] = transfers, targets
        return ticket

    def finish(self, ticket: int) -> Arrays:
        """Wait until what was started has ended."""
        transfers, targets = self._started.pop(ticket)
        for transfer in transfers:
            self._traffic.complete(transfer)
        return targets

    def trade(self, errands: Sequence[Errand]) -> None:
        """`start` and then `finish`. A lone transfer is spared their bookkeeping."""
        if len(errands) == self.share == 1 and self._traffic.is_idle:
            self._transfer(errands[0]).run()
        else:
            self.finish(self.start(errands, overlaps=False))

    def carry(self, op: Remote, arrays: Arrays) -> Arrays:
        """The results of a `Remote`, in new arrays."""
        if op.phase == "finish":
            return self.finish(int(arrays[0]))
        results = [np.empty(type.shape, type.dtype) for type in op.result_types]
        if op.phase == "start":
            return [np.array(self.start(errands_of(op, arrays, results), results), INDEX)]
        self.trade(errands_of(op, arrays, results))
        return results

    def exchange(self, sent: Addressed, received: Addressed) -> None:
        """Send to devices and fill arrays from devices, as this process's first one."""
        party = self._direct(self.mesh.local_device_ids[0], self._usual_wait)
        Transfer(self, party, [Step(sent, received)]).run()
