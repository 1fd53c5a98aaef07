"""Collectives on NumPy arrays, for code that runs on each device, in one process or in two ranks.

Each begins with a message from every rank to every other, which says what the sender is doing. So
all ranks check the same facts, and agree on a mismatch, before any of them reads data.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradmesh.errors import CollectiveMismatch
from gradmesh.ir import FLOAT64, ArrayType, DType, NDArray, is_inexact
from gradmesh.layout import cuts
from gradmesh.primitives.communication.collectives import divides, resized
from gradmesh.primitives.precision import working
from gradmesh.runtime import memory
from gradmesh.runtime.deadlines import Wait
from gradmesh.runtime.messenger import Messenger
from gradmesh.runtime.mpi_link import Message
from gradmesh.runtime.rings_and_trees import along

# The scalar operation behind each reduction.
REDUCTIONS = {"sum": "add", "mean": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}


class CollectiveCall(NamedTuple):
    """What the ranks of a collective must agree on, beside their group and their arrays."""

    kind: str
    op: str | None = None
    axis: int | None = None
    split_axis: int | None = None
    concat_axis: int | None = None
    root: int | None = None
    pairs: tuple[tuple[int, int], ...] | None = None
    algorithm: str = "auto"

    def __str__(self) -> str:
        pairs = zip(self._fields[1:], self[1:], strict=True)
        given = [f"{name}={value!r}" for name, value in pairs if value not in (None, "auto")]
        return f"{self.kind}({', '.join(given)})"


def mismatch(first: tuple[int, str], second: tuple[int, str]) -> CollectiveMismatch:
    return CollectiveMismatch(
        "all ranks must make the same collective call, but "
        + " and ".join(f"rank {rank} called {what}" for rank, what in sorted([first, second]))
    )


@functools.lru_cache(maxsize=1024)
def require_alike(call: CollectiveCall, types: tuple[ArrayType | None, ...]) -> None:
    """Raise unless the ranks' arrays fit together."""
    free = call.axis if call.kind == "all_gather" else call.concat_axis
    given = [(rank, type) for rank, type in enumerate(types) if type is not None]
    forms = [type if free is None else resized(type, free, 0) for _, type in given]
    for (rank, type), form in zip(given, forms, strict=True):
        if form != forms[0]:
            raise mismatch((given[0][0], f"{call} on {given[0][1]}"), (rank, f"{call} on {type}"))


def reduction_dtypes(op: str, dtype: DType) -> tuple[DType, DType]:
    """The dtype in which a reduction runs, and that of its result."""
    if op in ("min", "max") and dtype.kind == "c":
        raise TypeError(f"a collective's {op} needs real numbers, got {dtype}")
    result = FLOAT64 if op == "mean" and not is_inexact(dtype) else dtype
    return working(result), result


@functools.lru_cache(maxsize=1024)
def _header(
    call: CollectiveCall, group: tuple[int, ...], key: str | None, type: ArrayType | None
) -> str:
    form = "" if type is None else " ".join([type.dtype.name, *map(str, type.shape)])
    return f"{call}{f' with key {key}' * (key is not None)} among devices {list(group)}\n{form}"


@functools.lru_cache(maxsize=1024)
def parsed(header: str) -> tuple[str, ArrayType | None]:
    what, form = header.rsplit("\n", 1)
    dtype, *shape = form.split(" ")
    return what, ArrayType(tuple(map(int, shape)), np.dtype(dtype)) if form else None


class Turn:
    """One rank's part in one collective. Making it takes its place in the order of calls."""

    def __init__(
        self,
        messenger: Messenger,
        group: tuple[int, ...],
        device: int,
        call: CollectiveCall,
        x: NDArray | None,
        key: str | None,
        timeout: float,
        blocks: bool,
    ) -> None:
        self._messenger, self._group, self._device, self._call, self._x = (
            messenger,
            group,
            device,
            call,
            x,
        )
        self._rank = group.index(device)
        self._type = None if x is None else ArrayType(x.shape, x.dtype)
        self._header = _header(call, group, key, self._type)
        self._peers = [peer for peer in group if peer != device]
        self._labels = [f"{messenger.count(device, peer, key)} {key}" for peer in self._peers]
        self._key, self._number = key, messenger.count(device, group, key)
        is_ordered = blocks and key is None
        self._wait = Wait(parsed(self._header)[0], timeout, group, device if is_ordered else None)
        self._requests: list[Any] = []
        self._types: list[Any] = []

    def run(self) -> NDArray | None:
        try:
            return self._perform()
        except BaseException as error:
            # After a mismatch in one group, its ranks are still in step.
            if self._messenger.link or not (self._types and isinstance(error, CollectiveMismatch)):
                self._messenger.fail(error, f"device {self._device}")
            if self._messenger.link:
                self._messenger.link.keep(self._requests)
            raise

    def _perform(self) -> NDArray | None:
        result: NDArray | None = getattr(self, f"_{self._call.kind}")(self._x)
        self._complete()
        return result

    def _swap(self, parts: Sequence[NDArray | None], step: str = "") -> list[Message]:
        """Send each rank its part, and get a message from each, this one included."""
        messenger, device = self._messenger, self._device
        others, routes = [*parts[: self._rank], *parts[self._rank + 1 :]], []
        for peer, label, part in zip(self._peers, self._labels, others, strict=True):
            address = messenger.address(step + label, device, peer)
            self._requests += messenger.send(peer, address, self._header, part)
            routes.append((step + label, peer, device))
        messages = messenger.receive(routes, self._wait)
        messages.insert(self._rank, (self._header, parts[self._rank]))
        if not step:
            self._agree([header for header, _ in messages])
        return messages

    def _agree(self, headers: list[str]) -> None:
        if headers.count(self._header) == len(headers):
            self._types = [self._type] * len(headers)
            return
        whats, types = zip(*map(parsed, headers), strict=True)
        if len({what.rsplit(" among ", 1)[1] for what in whats}) == 1:
            self._types = list(types)
        for rank, what in enumerate(whats):
            if what != whats[0]:
                raise mismatch(*[(r, f"{whats[r]} on {types[r] or 'nothing'}") for r in (0, rank)])
        require_alike(self._call, types)

    def _complete(self) -> None:
        if self._requests:
            self._messenger.complete(self._requests, self._peers, self._wait)
            self._requests = []

    def _read(self, message: Message, like: ArrayType, place: NDArray | None = None) -> NDArray:
        """A message's array, which is whole after `_complete`. Remote data may go to `place`."""
        _, data = message
        if isinstance(data, np.ndarray):
            return data
        if isinstance(data, bytearray):
            return np.ndarray(like.shape, like.dtype, data)
        if place is None or not place.flags.c_contiguous:
            place = memory.empty(like.shape, like.dtype)
        self._requests += self._messenger.deliver(data, place)
        return place

    def _fill(self, messages: Sequence[Message], places: Sequence[NDArray]) -> None:
        arrays = [
            self._read(message, ArrayType(place.shape, place.dtype), place)
            for message, place in zip(messages, places, strict=True)
        ]
        own = self._rank
        if arrays[own] is not places[own]:
            places[own][...] = arrays[own]
        self._complete()
        for rank, (array, place) in enumerate(zip(arrays, places, strict=True)):
            if array is not place and rank != own:
                place[...] = array

    def _cut(self, x: NDArray, axis: int) -> list[NDArray]:
        return [along(x, axis, span) for span in cuts(x.shape[axis], (len(self._group),))]

    def _joined(
        self, messages: Sequence[Message], types: Sequence[ArrayType], axis: int
    ) -> NDArray:
        ends = list(itertools.accumulate((type.shape[axis] for type in types), initial=0))
        whole = memory.empty(resized(types[0], axis, ends[-1]).shape, types[0].dtype)
        self._fill(messages, [along(whole, axis, span) for span in itertools.pairwise(ends)])
        return whole

    @np.errstate(all="ignore")
    def _reduce(self, parts: Sequence[NDArray], total: NDArray) -> None:
        """Send each rank its part, and combine those that come, in rank order."""
        op, like = self._call.op or "", ArrayType(total.shape, parts[0].dtype)
        wide, combine = reduction_dtypes(op, like.dtype)[0], getattr(np, REDUCTIONS[op])
        sums = total if total.dtype == wide else memory.empty(total.shape, wide)
        # One of the first two terms can arrive where their sum will be.
        first = int(self._rank == 0) if like.dtype == wide else -1
        messages = enumerate(self._swap(parts))
        terms = [self._read(own, like, sums if rank == first else None) for rank, own in messages]
        self._complete()
        if len(terms) == 1:
            sums[...] = terms[0]
        for rank in range(1, len(terms)):
            combine(terms[0] if rank == 1 else sums, terms[rank], out=sums, dtype=wide)
        if op == "mean":
            np.divide(sums, len(terms), out=sums)
        if sums is not total:
            total[...] = sums

    def _result(self, like: NDArray) -> NDArray:
        return memory.empty(like.shape, reduction_dtypes(self._call.op or "", like.dtype)[1])

    def _all_reduce(self, x: NDArray) -> NDArray:
        total, size = self._result(x), len(self._group)
        # A step in Python costs as much as moving many kilobytes. For two ranks, a second step
        # moves no less and only halves the additions.
        if not divides(x.nbytes, self._call.algorithm, size, "python"):
            self._reduce([x] * size, total)
            return total
        places = self._cut(total.reshape(-1), 0)
        self._reduce(self._cut(x.reshape(-1), 0), places[self._rank])
        self._fill(self._swap([places[self._rank]] * size, "gather"), places)
        return total

    def _reduce_scatter(self, x: NDArray) -> NDArray:
        parts = self._cut(x, self._call.axis or 0)
        self._reduce(parts, total := self._result(parts[self._rank]))
        return total

    def _all_gather(self, x: NDArray) -> NDArray:
        return self._joined(self._swap([x] * len(self._group)), self._types, self._call.axis or 0)

    def _all_to_all(self, x: NDArray) -> NDArray:
        axis, size = self._call.split_axis or 0, len(self._group)
        messages = self._swap(self._cut(x, axis))
        spans = [cuts(type.shape[axis], (size,))[self._rank] for type in self._types]
        types = [resized(t, axis, b - a) for t, (a, b) in zip(self._types, spans, strict=True)]
        return self._joined(messages, types, self._call.concat_axis or 0)

    def _broadcast(self, x: NDArray | None) -> NDArray:
        root = self._call.root or 0
        messages = self._swap([x if self._rank == root else None] * len(self._group))
        if self._types[root] is None:
            raise ValueError(f"broadcast needs an array on its root, rank {root}, got None")
        return self._read(messages[root], self._types[root])

    def _permute(self, x: NDArray) -> NDArray:
        sources = {target: source for source, target in self._call.pairs or ()}
        ranks = range(len(self._group))
        messages = self._swap([x if sources.get(rank) == self._rank else None for rank in ranks])
        if self._rank not in sources:
            return np.zeros_like(x)
        return self._read(messages[sources[self._rank]], ArrayType(x.shape, x.dtype))

    def _barrier(self, x: None) -> None:
        self._swap([None] * len(self._group))
