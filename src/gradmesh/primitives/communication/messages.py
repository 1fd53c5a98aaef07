"""What collectives are lowered to: barriers between threads, and messages between processes."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from gradmesh.ir import INDEX, ArrayType, NDArray
from gradmesh.primitives.communication.collectives import Collective, Communication, Exchange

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


class Part(NamedTuple):
    """A device's share of a collective among devices that are all in different processes.

    Attributes:
        operands: How many of the `Remote`'s operands are its.
    """

    device: int
    collective: Collective
    operands: int
    results: tuple[ArrayType, ...]

    def moved_to(self, device: int) -> Part:
        def moved(peers: Sequence[int]) -> tuple[int, ...]:
            return tuple(peer + device - self.device for peer in peers)

        op = replace(self.collective, group=moved(self.collective.group))
        if isinstance(op, Exchange):
            op = replace(op, targets=moved(op.targets), sources=moved(op.sources))
        return self._replace(device=device, collective=op)


# Moves a call's data between processes: it gives the results of a `Remote` on these operands.
type Carrier = Callable[[Remote, Sequence[NDArray]], Sequence[NDArray]]
current_carrier: ContextVar[Carrier] = ContextVar("carrier")
TICKET = ArrayType((), INDEX)


@dataclass(frozen=True)
class Remote(Communication):
    """Transfers between processes. Collectives that span them are all lowered to this.

    One that only starts them gives a ticket, for which one that finishes them gives their results.
    Of one that `is_shared`, other devices do the same, with peers at the same distances.
    """

    parts: tuple[Part, ...]
    phase: Literal["whole", "start", "finish"] = "whole"
    is_shared: bool = False

    def as_done_by(self, device: int) -> Remote:
        return replace(self, parts=tuple(part.moved_to(device) for part in self.parts))

    @property
    def result_types(self) -> list[ArrayType]:
        return [type for part in self.parts for type in part.results]

    def infer(self, *types: ArrayType) -> Sequence[ArrayType]:
        return [TICKET] if self.phase == "start" else self.result_types

    def evaluate(self, *arrays: NDArray) -> Sequence[NDArray]:
        return current_carrier.get()(self, arrays)
