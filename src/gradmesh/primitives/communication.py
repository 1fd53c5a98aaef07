"""Communication in one device's program.

All devices of a mesh reach the same collectives in the same order, even those with nothing to
send, so none of these is ever dropped or merged by one device alone.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from gradmesh.ir import ArrayType, NDArray, Primitive


@dataclass(frozen=True)
class Communication(Primitive):
    """`timeout` is in seconds, where it is not the mesh's."""

    timeout: float | None = field(default=None, kw_only=True)

    @property
    def has_effects(self) -> bool:
        return True


@dataclass(frozen=True)
class Collective(Communication):
    """An operation among `group`, the device ids in rank order, which lie along `dims`."""

    kind: ClassVar[str]
    dims: tuple[str, ...]
    group: tuple[int, ...]

    def nbytes(self, *types: ArrayType) -> int:
        """The larger of what this device puts in and gets out."""
        return max(sum(t.nbytes for t in side) for side in (types, self.infer(*types)))


def resized(type: ArrayType, axis: int, length: int) -> ArrayType:
    return type.with_shape((*type.shape[:axis], length, *type.shape[axis + 1 :]))


@dataclass(frozen=True)
class AllReduce(Collective):
    """Every rank gets the combination of all operands, taken in rank order."""

    kind = "all_reduce"
    op: str
    algorithm: str = "auto"

    def infer(self, x: ArrayType) -> Sequence[ArrayType]:
        return [x]


@dataclass(frozen=True)
class ReduceScatter(Collective):
    """Rank `r` gets the next `lengths[r]` positions along `axis` of the combination."""

    kind = "reduce_scatter"
    op: str
    axis: int
    lengths: tuple[int, ...]
    rank: int

    def infer(self, x: ArrayType) -> Sequence[ArrayType]:
        return [resized(x, self.axis, self.lengths[self.rank])]


@dataclass(frozen=True)
class AllGather(Collective):
    """Concatenate along `axis`, where rank `r` has `lengths[r]` positions."""

    kind = "all_gather"
    axis: int
    lengths: tuple[int, ...]

    def infer(self, x: ArrayType) -> Sequence[ArrayType]:
        return [resized(x, self.axis, sum(self.lengths))]


@dataclass(frozen=True)
class Exchange(Collective):
    """Send each operand to one device of `targets`, and receive one array from each source."""

    kind = "exchange"
    targets: tuple[int, ...]
    sources: tuple[int, ...]
    received: tuple[ArrayType, ...]

    def infer(self, *types: ArrayType) -> Sequence[ArrayType]:
        return self.received


# Up to this many bytes are copied to a mailbox, which frees the sender at once.
COPY_LIMIT = 16384
# Posts this device's arrays by slot, waits for the other threads, and returns all their posts.
Meeting = Callable[[Mapping[int, NDArray], float | None], Mapping[int, Mapping[int, NDArray]]]
current_meeting: ContextVar[Meeting] = ContextVar("meeting")


@dataclass(frozen=True)
class Share(Communication):
    """A barrier of a process's device threads, across which they read each other's arrays.

    Collectives between threads are all lowered to this. Each operand is posted in one of `slots`,
    and each result is what a thread posted: `reads` holds (thread, slot, type).

    Attributes:
        slot_bytes: The most that any thread posts in each slot.
    """

    slots: tuple[int, ...]
    reads: tuple[tuple[int, int, ArrayType], ...]
    slot_bytes: tuple[int, ...]

    @property
    def lends(self) -> bool:
        """Whether the posts are too large to copy, so that peers read the thread's own memory."""
        return sum(self.slot_bytes) > COPY_LIMIT

    def infer(self, *types: ArrayType) -> Sequence[ArrayType]:
        return [type for _, _, type in self.reads]

    def evaluate(self, *arrays: NDArray) -> Sequence[NDArray]:
        posts = current_meeting.get()(dict(zip(self.slots, arrays, strict=True)), self.timeout)
        return [posts[thread][slot] for thread, slot, _ in self.reads]


# Sends an operation's operands, and fills the arrays that are to be its results.
Courier = Callable[["Remote", Sequence[NDArray], Sequence[NDArray]], None]
current_courier: ContextVar[Courier] = ContextVar("courier")


@dataclass(frozen=True)
class Remote(Communication):
    """Messages to and from other processes. Collectives that span them are all lowered to this.

    Attributes:
        sends: The source and target device of each operand.
        receives: The source device, target device and type of each result.
    """

    sends: tuple[tuple[int, int], ...]
    receives: tuple[tuple[int, int, ArrayType], ...]

    def infer(self, *types: ArrayType) -> Sequence[ArrayType]:
        return [type for _, _, type in self.receives]

    def evaluate(self, *arrays: NDArray) -> Sequence[NDArray]:
        results = [np.empty(type.shape, type.dtype) for type in self.infer()]
        current_courier.get()(self, arrays, results)
        return results


def divides(nbytes: int, algorithm: str, threshold: float) -> bool:
    """Whether an all-reduce takes two steps, in which each member reduces only its own part."""
    return nbytes >= threshold if algorithm == "auto" else algorithm == "bandwidth"
