"""This process's connection to the others of its job, over MPI.

Every message begins as an envelope under one tag, which whichever thread is waiting sorts into
boxes. Small data travels inside it; large data follows under a tag of its own, straight into place.
A *stream* is more large data for the same address, which keeps that tag and needs no envelope.
Notices are envelopes that every process pins to its board. MPI keeps the envelopes of one sender in
order, so a notice never overtakes what was sent before it.
"""

import ctypes
import itertools
import json
import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from gradmesh.ir import NDArray

INLINE_BYTES = 1 << 13
_ENVELOPE_BYTES = 1 << 20
# The lengths of the address, the header and the data inside, and the tag of data that follows.
_PREFIX = struct.Struct("<IIII")
# Before version 4, MPI counted in 32 bits.
_PART_BYTES = 1 << 30

# Unlike os.sched_yield, this lets go of the GIL.
_yield = ctypes.CDLL(None).sched_yield
# A yield that takes this long has given the core to a program that does not yield in turn.
_SLICE_SECONDS = 0.001
# Once this share of the last twenty or so yields did, waits take naps for a while.
_CROWDED_SHARE, _CROWDED_SECONDS, _NAP_SECONDS = 0.2, 0.5, 1e-5

# For each topic, when its last notice arrived and what it said.
Board = dict[str, tuple[float, Any]]


class Parcel(NamedTuple):
    """Data that waits in another process until there is a place for it."""

    process: int
    tag: int


# A header, and data.
type Message = tuple[str, NDArray | bytearray | Parcel | None]
# The tag of each address that has a stream.
type Streams = dict[str, int]


def raw(array: NDArray) -> NDArray:
    """The bytes of a contiguous array, without a copy."""
    return array.reshape(-1).view(np.uint8)


class Link:
    def __init__(self, mpi: Any) -> None:
        self.world = mpi.COMM_WORLD.Dup()
        self.rank: int = self.world.Get_rank()
        self.size: int = self.world.Get_size()
        self.boxes: dict[str, SimpleQueue[Message]] = {}
        self.board: Board = {}
        self.is_closed = False
        self._mpi = mpi
        self._crowded_until = self._slow_share = 0.0
        self._parcels = itertools.count()
        self._last_tag: int = mpi.COMM_WORLD.Get_attr(mpi.TAG_UB)
        self._sending: deque[Any] = deque()
        self._lock = threading.Lock()
        self._status = mpi.Status()
        self._envelope = bytearray(_ENVELOPE_BYTES)
        self._arrival: Any = None

    def send(
        self,
        process: int,
        address: str,
        header: str,
        data: NDArray | None,
        streams: Streams | None = None,
    ) -> list[Any]:
        """Start sending. `data` must stay unchanged until the returned requests complete."""
        tag, inline, requests = 0, b"", []
        if data is not None and data.nbytes > INLINE_BYTES:
            streams = {} if streams is None else streams
            is_open = address in streams
            tag = streams.setdefault(address, 1 + next(self._parcels) % self._last_tag)
            parts = _parts(np.ascontiguousarray(data))
            requests = [self.world.Isend(part, process, tag) for part in parts]
            if is_open:
                return requests
        elif data is not None:
            inline = data.tobytes()
        where, what = address.encode(), header.encode()
        envelope = _PREFIX.pack(len(where), len(what), len(inline), tag) + where + what + inline
        if len(envelope) > _ENVELOPE_BYTES:
            raise ValueError(f"a collective's key and group take over {_ENVELOPE_BYTES:,} bytes")
        if not (request := self.world.Isend(envelope, process, 0)).Test():
            self._sending.append(request)
        return requests

    def claim(self, parcel: Parcel, target: NDArray) -> list[Any]:
        """Start receiving a parcel into contiguous memory of its size."""
        return [self.world.Irecv(part, parcel.process, parcel.tag) for part in _parts(target)]

    def give_up(self, receiving: list[Any]) -> None:
        """The rest of a stream may never be sent."""
        for request in filter(None, receiving):
            request.Cancel()
        self.keep(receiving)

    def keep(self, requests: list[Any]) -> None:
        """Hold on to transfers that nobody waits for any more, and so to their memory."""
        self._sending.extend(requests)

    def publish(self, topic: str, value: Any) -> None:
        self.board[topic] = time.monotonic(), value
        notice = json.dumps([topic, value])
        for process in range(self.size):
            if process != self.rank:
                self.send(process, "", notice, None)

    def poll(self) -> bool:
        """Sort one envelope, if one has come."""
        if not self._lock.acquire(False):
            return False
        try:
            while self._sending and self._sending[0].Test():
                self._sending.popleft()
            if self._arrival is None:
                # Between hosts, MPICH 5.0 never completes a receive from any source whose message
                # has already come. A matched probe has no such fault.
                found = self.world.Improbe(self._mpi.ANY_SOURCE, 0, self._status)
                if found is None:
                    return False
                self._arrival = found.Irecv(self._envelope)
            if not self._arrival.Test():
                return False
            self._arrival = None
            self._sort()
            return True
        finally:
            self._lock.release()

    def _sort(self) -> None:
        envelope = self._envelope
        address_bytes, header_bytes, nbytes, tag = _PREFIX.unpack_from(envelope)
        middle = _PREFIX.size + address_bytes
        end = middle + header_bytes
        header = envelope[middle:end].decode()
        if not address_bytes:
            topic, value = json.loads(header)
            self.board[topic] = time.monotonic(), value
            return
        data = Parcel(self._status.Get_source(), tag) if tag else envelope[end : end + nbytes]
        address = envelope[_PREFIX.size : middle].decode()
        self.boxes.setdefault(address, SimpleQueue()).put((header, data))

    def wait(self, is_pending: Callable[[], bool], seconds: float, eagerly: bool) -> bool:
        """Keep MPI moving while something is pending. Returns whether that ended in time."""
        deadline = time.monotonic() + seconds
        while is_pending():
            if self.poll():
                continue
            if time.monotonic() > deadline:
                return False
            # With more processes than cores, the awaited one may need this core.
            self._step_aside() if eagerly else time.sleep(0.0003)
        return True

    def _step_aside(self) -> None:
        """A yield to a busy program loses a whole time slice, while a sleeper is woken at once."""
        now = time.monotonic()
        if now < self._crowded_until:
            time.sleep(_NAP_SECONDS)
            return
        _yield()
        is_slow = time.monotonic() - now > _SLICE_SECONDS
        self._slow_share += (is_slow - self._slow_share) / 20
        if is_slow and self._slow_share > _CROWDED_SHARE:
            self._crowded_until = now + _CROWDED_SECONDS

    def in_flight(self, requests: list[Any]) -> bool:
        return not self._mpi.Request.Testall(requests)

    def _drain(self) -> bool:
        """Take data that a failure left with nobody to claim it. Returns whether any transfer is
        still under way."""
        mpi, status = self._mpi, self._mpi.Status()
        while found := self.world.Improbe(mpi.ANY_SOURCE, mpi.ANY_TAG, status):
            self._sending.append(found.Irecv(np.empty(status.Get_count(), np.uint8)))
        return bool(self._sending or self._arrival)

    def close(self, seconds: float) -> bool:
        """Finish every transfer, as MPI needs before it ends. Returns whether that was in time."""
        if not self.wait(self._drain, seconds, eagerly=True):
            return False
        # No thread may poll from here on.
        self._lock.acquire()
        self.is_closed = True
        return True


def _parts(array: NDArray) -> list[NDArray]:
    data = raw(array)
    return [data[start : start + _PART_BYTES] for start in range(0, len(data), _PART_BYTES)]
