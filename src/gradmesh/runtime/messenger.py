"""Messages between devices, in this process or another, with a deadline on every wait."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from gradmesh.ir import NDArray
from gradmesh.layout import Mesh
from gradmesh.layout.job import process_count
from gradmesh.layout.mesh import DEFAULT_TIMEOUT
from gradmesh.runtime.deadlines import SLICE_SECONDS, Wait, Watch
from gradmesh.runtime.mpi_link import Message, Parcel, Streams
from gradmesh.runtime.operation import Operation

# The label of a message, and its source and target device.
Route = tuple[object, int, int]


class Messenger(Operation):
    """An operation, and its messages."""

    def __init__(self, mesh: Mesh, what: str, identity: str) -> None:
        super().__init__(mesh, what, identity)
        self.boxes: dict[str, SimpleQueue[Message]] = self.link.boxes if self.link else {}
        self._prefix = f"{self.channel} {self.number}"
        self._counts: dict[tuple[object, ...], int] = defaultdict(int)

    def count(self, *series: object) -> int:
        """The next number of a series, which only one device may count."""
        number = self._counts[series]
        self._counts[series] = number + 1
        return number

    def address(self, label: object, source: int, target: int) -> str:
        return f"{self._prefix} {source} {target} {label}"

    def send(
        self,
        target: int,
        address: str,
        header: str,
        data: NDArray | None,
        streams: Streams | None = None,
    ) -> list[Any]:
        """Returns the requests to `complete`. A device of this process gets the array itself."""
        if self.link and target // self.share != self.link.rank:
            return self.link.send(target // self.share, address, header, data, streams)
        self.boxes.setdefault(address, SimpleQueue()).put((header, data))
        return []

    def receive(self, routes: Sequence[Route], wait: Wait) -> list[Message]:
        """One message for each route."""
        return [message for _, message in sorted(self._arrivals(routes, wait))]

    def _arrivals(self, routes: Sequence[Route], wait: Wait) -> Iterator[tuple[int, Message]]:
        """The position of each route and its message, as they come."""
        addresses = [self.address(*route) for route in routes]
        boxes = {p: self.boxes.setdefault(a, SimpleQueue()) for p, a in enumerate(addresses)}
        watch = None
        while boxes:
            if found := self._take(boxes, routes, watch is None):
                del boxes[found[0]], self.boxes[addresses[found[0]]]
                yield found
            else:
                watch = watch or Watch(self, wait)
                watch.check(lambda: [routes[p][1] for p, box in boxes.items() if box.empty()])

    def _take(
        self, boxes: dict[int, SimpleQueue[Message]], routes: Sequence[Route], eagerly: bool
    ) -> tuple[int, Message] | None:
        """A message from one of the boxes, if it comes within a slice."""
        first = next(iter(boxes))
        if self.link and routes[first][1] // self.share != self.link.rank:
            own = boxes.values()
            self.link.wait(lambda: all(map(SimpleQueue.empty, own)), SLICE_SECONDS, eagerly)
            return next(((p, box.get()) for p, box in boxes.items() if not box.empty()), None)
        try:
            return first, boxes[first].get(timeout=SLICE_SECONDS)
        except Empty:
            return None

    def deliver(self, data: Any, target: NDArray) -> list[Any]:
        """Copy a message's data into contiguous memory. Returns the requests to `complete`."""
        if isinstance(data, Parcel):
            assert self.link is not None
            return self.link.claim(data, target)
        is_raw = isinstance(data, bytearray)
        target[...] = np.ndarray(target.shape, target.dtype, data) if is_raw else data
        return []

    def complete(self, requests: list[Any], peers: Sequence[int], wait: Wait) -> None:
        """Wait until large transfers with these devices have ended."""
        link, watch = self.link, None
        while link and requests:
            eagerly = watch is None or watch.waited < 2
            if link.wait(lambda: link.in_flight(requests), SLICE_SECONDS, eagerly):
                break
            watch = watch or Watch(self, wait)
            try:
                watch.check(lambda: [peer for peer in peers if self.is_remote(peer)], moving=True)
            except BaseException:
                link.keep(requests)
                raise


def gather(what: str, value: Any, timeout: float = DEFAULT_TIMEOUT) -> list[Any]:
    """A JSON-ready value from each process, in order. All of them must call this."""
    if process_count() == 1:
        return [value]
    mesh = Mesh({"process": process_count()}, timeout=timeout)
    (own,) = mesh.local_device_ids
    data, wait = np.frombuffer(json.dumps(value).encode(), np.uint8), Wait(what, timeout)
    with Messenger(mesh, what, what) as messenger:
        header, requests, texts = f"{len(data)} {what}", [], []
        for process in range(mesh.size):
            requests += messenger.send(process, messenger.address(0, own, process), header, data)
        for process, (theirs, content) in enumerate(
            messenger.receive([(0, process, own) for process in range(mesh.size)], wait)
        ):
            length, other = theirs.split(" ", 1)
            if other != what:
                raise messenger.mismatch(process, other)
            texts.append(np.empty(int(length), np.uint8))
            requests += messenger.deliver(content, texts[-1])
        messenger.complete(requests, range(mesh.size), wait)
    return [json.loads(text.tobytes()) for text in texts]
