"""An operation that devices do together, and how its failure reaches all of them."""

import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from types import TracebackType
from typing import Any, Self

from gradmesh.errors import CollectiveMismatch, PeerFailure
from gradmesh.layout import Mesh
from gradmesh.runtime import processes
from gradmesh.runtime.mpi_link import Board

# Processes pair up their operations by the name of the calling thread, and then in order.
_operations: dict[str, Iterator[int]] = defaultdict(itertools.count)


class Operation:
    """One operation on a mesh, such as a `run` or a compiled call.

    An exception that leaves its `with` block fails the operation everywhere.

    Args:
        what: Names the operation in errors.
        identity: Is the same in all processes if they are doing the same thing.
    """

    def __init__(self, mesh: Mesh, what: str, identity: str) -> None:
        self.mesh, self.what, self.identity = mesh, what, identity
        self.link = None if mesh.is_local else processes.link
        self.share = len(mesh.local_device_ids)
        self.channel = threading.current_thread().name
        self.number = next(_operations[self.channel]) if self.link else 0
        self.board: Board = self.link.board if self.link else {}
        self.last_wait = 0.0

    def require_unfailed(self, what: str) -> None:
        if "failure" in self.board:
            cause = self.board["failure"][1]
            if cause["kind"] == "CollectiveMismatch":
                raise CollectiveMismatch(cause["text"])
            way_out = "a mesh that spans processes stays failed" if self.link else "run it again"
            raise PeerFailure(
                f"{what} cannot start, since {cause['where']} failed with {cause['kind']}: "
                f"{cause['text']}; {way_out}"
            )

    def __enter__(self) -> Self:
        self.require_unfailed(self.what)
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if error is not None:
            self.fail(error)

    def publish(self, topic: str, value: Any) -> None:
        if self.link:
            self.link.publish(topic, value)
        else:
            self.board[topic] = time.monotonic(), value

    def fail(self, error: BaseException, where: str = "") -> None:
        """End every wait of this operation, now and later."""
        if self.link:
            processes.fail(error, where)
        else:
            self.board.setdefault("failure", (0, processes.describe(error, where or "the caller")))

    def is_remote(self, device: int) -> bool:
        return self.link is not None and device // self.share != self.link.rank

    def mismatch(self, process: int, other: str) -> CollectiveMismatch:
        assert self.link is not None
        if other == self.what:
            other += ", but with another program, shape, dtype, layout or host value"
        return CollectiveMismatch(
            f"all processes must do the same thing, but process {self.link.rank} is in {self.what} "
            f"and process {process} is in {other}; make the same calls with the same arguments in "
            "every process"
        )
