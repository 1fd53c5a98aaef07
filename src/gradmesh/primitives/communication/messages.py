"""What collectives are lowered to: barriers between threads, and messages between processes."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

from gradmesh.ir import ArrayType, NDArray
from gradmesh.primitives.communication.collectives import Communication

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
