"""Deciding, while a device waits for others, whether they can still come."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from gradmesh.errors import CollectiveMismatch, CollectiveTimeout, Error, PeerFailure
from gradmesh.runtime import processes
from gradmesh.runtime.operation import Operation
from gradmesh.runtime.threads import check_cancelled

# A wait looks up this often.
SLICE_SECONDS = 0.02
# After this long a device says what it waits for, and says so again at each interval.
STALLED_SECONDS, REPEAT_SECONDS = 1.0, 0.15

_compilers = 0
_lock = threading.Lock()


@contextmanager
def compiling() -> Iterator[None]:
    """Stop the clocks of all waits in the job."""

    def count(change: int) -> None:
        global _compilers
        with _lock:
            _compilers += change
            if processes.link:
                processes.link.publish(f"compiling {processes.link.rank}", _compilers)

    count(1)
    try:
        yield
    finally:
        count(-1)


class PeerLeft(CollectiveTimeout, PeerFailure):
    """A rank has finished without joining a collective, so waiting longer is pointless."""


class Wait(NamedTuple):
    """What a device waits in.

    Attributes:
        group: The devices in rank order, where ranks are not device ids.
        device: The one that waits, if it does nothing else until all the others have joined.
    """

    what: str
    timeout: float
    group: Sequence[int] | None = None
    device: int | None = None


class Roll(NamedTuple):
    """A collective in which a device may wait for an absent one through others.

    Attributes:
        series, number: The same for all members that have come to this collective.
    """

    device: int
    members: Sequence[int]
    series: str
    number: object


def failure_error(cause: dict[str, Any], wait: Wait, missing: Sequence[int]) -> Error:
    """A wait that shares in a mismatch or a timeout ends alike. Any other names the cause."""
    if cause["kind"] == "CollectiveMismatch":
        return CollectiveMismatch(cause["text"])
    if cause["missing"] is not None and missing:
        return CollectiveTimeout(cause["text"], _ranks(missing, wait))
    return PeerFailure(
        f"{wait.what} cannot finish, since {cause['where']} failed with {cause['kind']}: "
        f"{cause['text']}"
    )


def _ranks(devices: Sequence[int], wait: Wait) -> list[int]:
    return sorted({wait.group.index(d) if wait.group else d for d in devices})


class Watch:
    """One wait that has lasted longer than a slice."""

    def __init__(self, operation: Operation, wait: Wait, roll: Roll | None = None) -> None:
        self.waited = SLICE_SECONDS
        self._operation, self._wait, self._roll = operation, wait, roll
        self._looked = time.monotonic()
        self._announced = 0.0
        if operation.link:
            operation.publish(
                f"{operation.channel} at {operation.link.rank}",
                [operation.number, operation.identity, operation.what],
            )

        if roll:
            operation.publish(self._presence(roll.device), [operation.number, roll.number])

    def _presence(self, device: int) -> str:
        return f"{self._operation.channel} came {device} {self._roll and self._roll.series}"

    def _absent(self, board: dict[str, Any]) -> list[int]:
        """All members that have come say so once they stall."""
        if not (roll := self._roll):
            return []
        here = [self._operation.number, roll.number]
        return [device for device in roll.members if board.get(self._presence(device)) != here]

    def check(self, find_missing: Callable[[], list[int]], moving: bool = False) -> None:
        """Raise, and fail the operation, if the wait is in vain. `moving` data is on its way."""
        operation, now = self._operation, time.monotonic()
        check_cancelled()
        while operation.link and operation.link.poll():
            pass
        # Whatever came before a notice has been sorted by the time that the notice is read.
        board = {topic: value for topic, (_, value) in list(operation.board.items())}
        missing = find_missing()
        if not missing:
            return
        if not (_compilers or any(n for t, n in board.items() if t.startswith("compiling "))):
            self.waited += now - self._looked
        self._looked = operation.last_wait = now
        if error := self._verdict(board, missing, moving):
            operation.fail(error)
            raise error

    def _verdict(self, board: dict[str, Any], missing: list[int], moving: bool) -> Error | None:
        operation, wait = self._operation, self._wait
        absent = self._absent(board) or missing
        if moving:
            # Members that have finished never stalled, and so look absent too.
            absent = [device for device in absent if device in missing] or absent
        if "failure" in board:
            return failure_error(board["failure"], wait, absent)
        ranks = _ranks(absent, wait)
        if self.waited > wait.timeout:
            return CollectiveTimeout(
                f"{wait.what} waited {wait.timeout} s for rank{'s' * (len(ranks) > 1)} "
                f"{', '.join(map(str, ranks))}; if that is only slow, raise timeout=",
                ranks,
            )
        for device in missing:
            process, gone = device // operation.share, None
            if (
                board.get(f"{operation.channel} left {device}", -1) >= operation.number
                and not moving
            ):
                gone = "has returned"
            elif f"exited {process}" in board and not moving:
                gone = f"was in process {process}, which has exited"
            elif operation.is_remote(device) and (
                at := board.get(f"{operation.channel} at {process}")
            ):
                number, identity, what = at
                is_past = number > operation.number and not moving
                if is_past or (number == operation.number and identity != operation.identity):
                    return operation.mismatch(process, "a later call, " * is_past + what)
            if gone and self.waited > STALLED_SECONDS:
                rank = _ranks([device], wait)[0]
                return PeerLeft(f"{wait.what} waits for rank {rank}, which {gone}", ranks)
        return None if wait.device is None or moving else self._deadlock(wait.device, missing)

    def _deadlock(self, own: int, missing: list[int]) -> Error | None:
        """Devices in different groups can wait for each other in a circle, and never meet."""
        operation, now = self._operation, time.monotonic()
        if self.waited < STALLED_SECONDS or now - self._announced < REPEAT_SECONDS:
            return None
        self._announced = now
        operation.publish(f"{operation.channel} stalled {own}", [self._wait.what, missing])
        paths, seen = [[own]], set()
        while paths:
            path = paths.pop()
            # A device that said so this recently cannot have been released by a stalled one.
            when, stall = operation.board.get(f"{operation.channel} stalled {path[-1]}", (0, None))
            for awaited in stall[1] if stall and now - when < 3 * REPEAT_SECONDS else ():
                if awaited == own:
                    calls = [
                        (d, operation.board[f"{operation.channel} stalled {d}"][1][0]) for d in path
                    ]
                    return CollectiveMismatch(
                        "devices wait for each other in different groups: "
                        + "; ".join(f"device {device} is in {what}" for device, what in calls)
                    )
                if awaited not in seen:
                    seen.add(awaited)
                    paths.append([*path, awaited])
        return None
