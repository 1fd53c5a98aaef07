"""Collectives in flight. Each goes as far as its messages allow, and never blocks."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from gradmesh.ir import NDArray
from gradmesh.runtime import memory
from gradmesh.runtime.deadlines import SLICE_SECONDS, Roll, Wait, Watch
from gradmesh.runtime.messenger import Messenger
from gradmesh.runtime.mpi_link import INLINE_BYTES, Message, Parcel, Streams
from gradmesh.runtime.rings_and_trees import Step, Work
from gradmesh.runtime.threads import in_background

# While kernels run, transfers get attention this often. Sockets hold several times as much data as
# a link of 10 Gbit/s moves meanwhile, and each look costs some tens of microseconds.
BACKGROUND_SECONDS = 0.0004
# MPI moves a part of each large message in one call, so each look makes several.
CALLS_IN_A_LOOK = 4

# The address of the next message from one device to another.
type Addresses = Callable[[int, int], str]


class Party(NamedTuple):
    """One device's side of a transfer.

    Attributes:
        group: The device of each rank.
        addresses: Two messages of one step never share an address.
        check: Raises unless a peer's header, which differs from this one's, is acceptable.
        mark: A series and a number, where a device may wait for absent ones through others.
    """

    device: int
    group: Sequence[int]
    addresses: Addresses
    header: str
    check: Callable[[int, str], None]
    wait: Wait
    mark: tuple[str, object] | None = None


class Transfer:
    def __init__(self, messenger: Messenger, party: Party, steps: Iterable[Step | Work]) -> None:
        assert messenger.link is not None
        self._messenger, self._link, self._party = messenger, messenger.link, party
        self._step: Step | None = None
        # The peer and box of each message that this step lacks, and its address and place.
        self._expected: list[tuple[int, SimpleQueue[Message], str, NDArray]] = []
        self._sending: list[Any] = []
        self._receiving: list[Any] = []
        self._streams: Streams = {}
        self._peers: set[int] = set()
        self.is_done = False
        # It goes as far as possible, and returns whether anything is left.
        self.advance = partial(next, self._take(steps), False)

    def _take(self, steps: Iterable[Step | Work]) -> Iterator[bool]:
        """Yields whenever it has to wait."""
        messenger, streams, peers, opened = self._messenger, self._streams, self._peers, []
        own, group, addresses, header, _, _, _ = self._party
        for step in steps:
            if not isinstance(step, Step):
                step()
                continue
            self._step, staged = step, []
            for rank, array in step.sent:
                peers.add(peer := group[rank])
                self._sending += messenger.send(peer, addresses(own, peer), header, array, streams)
            for rank, target in step.received:
                if not target.flags.c_contiguous:
                    staged.append((target, target := memory.empty(target.shape, target.dtype)))
                peers.add(peer := group[rank])
                opened.append(address := addresses(peer, own))
                if address in streams and target.nbytes > INLINE_BYTES:
                    parcel = Parcel(peer // messenger.share, streams[address])
                    self._receiving += self._link.claim(parcel, target)
                else:
                    box = messenger.boxes.setdefault(address, SimpleQueue())
                    self._expected.append((peer, box, address, target))
            while self._expected and self._accept():
                yield True
            while self._receiving and self._link.in_flight(self._receiving):
                yield True
            self._receiving = []
            for target, arrived in staged:
                target[...] = arrived
        self._step = None
        while self._sending and self._link.in_flight(self._sending):
            yield True
        for address in opened:
            messenger.boxes.pop(address, None)
        self.is_done = True

    def _accept(self) -> bool:
        """Take the messages that have come. Returns whether any is still expected."""
        left = []
        for expected in self._expected:
            peer, box, address, target = expected
            if box.empty():
                left.append(expected)
                continue
            header, data = box.get()
            if header != self._party.header:
                self._party.check(peer, header)
            if isinstance(data, Parcel):
                self._streams[address] = data.tag
            self._receiving += self._messenger.deliver(data, target)
        self._expected = left
        return bool(left)

    def abandon(self) -> None:
        """MPI may go on using the memory."""
        self._link.keep(self._sending)
        self._link.give_up(self._receiving)
        self._sending, self._receiving = [], []

    def complete(self, is_pending: Callable[[], bool]) -> None:
        """Wait for the end. `is_pending` must advance this transfer."""
        if self._link.wait(is_pending, SLICE_SECONDS, True):
            return
        party, seen = self._party, self._step
        roll = party.mark and Roll(party.device, party.group, *party.mark)
        watch = Watch(self._messenger, party.wait, roll)
        while True:
            if seen is not self._step:
                watch.waited, seen = SLICE_SECONDS, self._step
            watch.check(self._missing, moving=not self._expected)
            if self._link.wait(is_pending, SLICE_SECONDS, self._moves(watch)):
                return

    def _missing(self) -> list[int]:
        if expected := self._expected:
            return [peer for peer, box, _, _ in expected if box.empty()]
        return [*filter(self._messenger.is_remote, [*self._peers])]

    def _moves(self, watch: Watch) -> bool:
        """Whether data is probably on its way, so that sleeping would slow it."""
        return watch.waited < (5 * SLICE_SECONDS if self._expected else 100 * SLICE_SECONDS)

    def run(self) -> None:
        """From start to end, with no regard to any other transfer."""
        try:
            if self.advance():
                self._link.poll()
                self.complete(self.advance)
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
            if not transfer.advance():
                self._active.pop()
            elif in_the_background and not self._has_thread:
                self._has_thread = True
                in_background(self._attend)

    def _advance(self) -> None:
        with self._lock:
            try:
                self._active = [transfer for transfer in self._active if transfer.advance()]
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
