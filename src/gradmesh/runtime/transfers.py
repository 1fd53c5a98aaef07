"""Collectives in flight. Each goes as far as its messages allow, and never blocks."""

import threading
import time
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any, NamedTuple

from gradmesh.ir import NDArray
from gradmesh.runtime import memory
from gradmesh.runtime.deadlines import SLICE_SECONDS, Roll, Wait, Watch
from gradmesh.runtime.messenger import Messenger
from gradmesh.runtime.mpi_link import Message
from gradmesh.runtime.rings_and_trees import Step, Steps
from gradmesh.runtime.threads import in_background

# While kernels run, transfers get attention this often. Sockets hold several times as much data as
# a link of 10 Gbit/s moves meanwhile, and each look costs some tens of microseconds.
BACKGROUND_SECONDS = 0.0004
# MPI moves a part of each large message in one call, so each look makes several.
CALLS_IN_A_LOOK = 4

# The label of the next message from one device to another.
type Labels = Callable[[int, int], object]


def numbered(label: Callable[[int], object], device: int) -> Labels:
    """Labels for the messages of one collective, given its label with each peer."""
    counts: dict[tuple[int, int], int] = {}

    def following(source: int, target: int) -> object:
        count = counts.get((source, target), 0)
        counts[source, target] = count + 1
        own = label(target if source == device else source)
        return f"{own} {count}" if count else own

    return following


class Party(NamedTuple):
    """One device's side of a transfer.

    Attributes:
        group: The device of each rank.
        check: Raises unless a peer's header, which differs from this one's, is acceptable.
        roll: Names the devices that never came, where a device may wait for them through others.
    """

    device: int
    group: Sequence[int]
    labels: Labels
    header: str
    check: Callable[[int, str], None]
    wait: Wait
    roll: Roll | None = None


class Transfer:
    def __init__(self, messenger: Messenger, party: Party, steps: Steps) -> None:
        assert messenger.link is not None
        self._messenger, self._link, self._party = messenger, messenger.link, party
        self._steps = steps
        self._step: Step | None = None
        self._expected: dict[str, tuple[SimpleQueue[Message], int, NDArray]] = {}
        self._staged: list[tuple[NDArray, NDArray]] = []
        self._sending: list[Any] = []
        self._receiving: list[Any] = []
        self._peers: set[int] = set()
        self.is_done = False

    def advance(self) -> bool:
        """Go as far as possible. Returns whether the transfer has ended."""
        while not self.is_done:
            for address, (box, _, _) in [*self._expected.items()]:
                if not box.empty():
                    self._accept(address)
            if self._expected or (self._receiving and self._link.in_flight(self._receiving)):
                break
            for target, arrived in self._staged:
                target[...] = arrived
            self._receiving, self._staged = [], []
            if (step := next(self._steps, None)) is None:
                self.is_done = not (self._sending and self._link.in_flight(self._sending))
                break
            self._begin(step)
        return self.is_done

    def _begin(self, step: Step) -> None:
        messenger, (own, group, labels, header, *_) = self._messenger, self._party
        self._step = step
        for rank, array in step.sent:
            self._peers.add(peer := group[rank])
            self._sending += messenger.send(own, peer, labels(own, peer), header, array)
        for rank, target in step.received:
            self._peers.add(peer := group[rank])
            address = messenger.address(peer, own, labels(peer, own))
            box = self._link.boxes.setdefault(address, SimpleQueue())
            self._expected[address] = box, peer, target

    def _accept(self, address: str) -> None:
        box, peer, target = self._expected.pop(address)
        del self._link.boxes[address]
        message = box.get()
        if message.header != self._party.header:
            self._party.check(peer, message.header)
        if not target.flags.c_contiguous:
            self._staged.append((target, target := memory.empty(target.shape, target.dtype)))
        self._receiving += self._messenger.deliver(message, target)

    def abandon(self) -> None:
        """MPI may go on using the memory."""
        self._link.keep([*self._sending, *self._receiving])
        self._sending, self._receiving = [], []

    def complete(self, is_pending: Callable[[], bool]) -> None:
        """Wait for the end. `is_pending` must advance this transfer."""
        watch, seen = None, self._step
        while not self._link.wait(is_pending, SLICE_SECONDS, watch is None or self._moves(watch)):
            watch = watch or Watch(self._messenger, self._party.wait, self._party.roll)
            if seen is not self._step:
                watch.waited, seen = SLICE_SECONDS, self._step
            if self._expected:
                watch.check(lambda: [p for x, p, _ in list(self._expected.values()) if x.empty()])
            else:
                watch.check(lambda: [*filter(self._messenger.is_remote, [*self._peers])], True)

    def _moves(self, watch: Watch) -> bool:
        """Whether data is probably on its way, so that sleeping would slow it."""
        return watch.waited < (5 * SLICE_SECONDS if self._expected else 100 * SLICE_SECONDS)

    def run(self) -> None:
        """From start to end, with no regard to any other transfer."""
        try:
            self.complete(lambda: not self.advance())
        except BaseException:
            self.abandon()
            raise


class Traffic:
    """The transfers of one call. A wait for any of them moves all, and so can a spare thread."""

    def __init__(self, messenger: Messenger) -> None:
        assert messenger.link is not None
        self._link = messenger.link
        self._active: list[Transfer] = []
        self._lock = threading.Lock()
        self._error: BaseException | None = None
        self._waiters: list[Transfer] = []
        self._has_thread = False

    @property
    def is_idle(self) -> bool:
        return not self._active and self._error is None

    def add(self, transfer: Transfer, in_the_background: bool) -> None:
        with self._lock:
            self._active.append(transfer)
            # Its first messages take their places in order now.
            if transfer.advance():
                self._active.pop()
            elif in_the_background and not self._has_thread:
                self._has_thread = True
                in_background(self._attend)

    def _advance(self) -> None:
        with self._lock:
            try:
                self._active = [transfer for transfer in self._active if not transfer.advance()]
            except BaseException as error:
                self._error = self._error or error
                self._abandon()

    def _attend(self) -> None:
        while True:
            for _ in range(0 if self._waiters else CALLS_IN_A_LOOK):
                with self._lock:
                    while self._active and self._link.poll():
                        pass
                self._advance()
            with self._lock:
                if not self._active:
                    self._has_thread = False
                    return
            time.sleep(BACKGROUND_SECONDS)

    def complete(self, transfer: Transfer) -> None:
        def is_pending() -> bool:
            if not transfer.is_done:
                self._advance()
            if self._error:
                raise self._error
            return not transfer.is_done

        self._waiters.append(transfer)
        try:
            transfer.complete(is_pending)
        finally:
            self._waiters.remove(transfer)

    def _abandon(self) -> None:
        for transfer in self._active:
            transfer.abandon()
        self._active = []

    def close(self) -> None:
        """After a failure, stop touching the call's memory."""
        with self._lock:
            self._abandon()
