"""A mesh's scratch memory, which all its programs use in turn."""

import os
from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from gradmesh.backends.native.runtime.workers import aligned
from gradmesh.ir import NDArray
from gradmesh.layout import Mesh
from gradmesh.layout.mesh import on_close


class Scratch:
    """One call at a time uses it.

    Attributes:
        slabs: For each thread, the memory from which tapes take their chunks.
        touched: For each thread, the most bytes of tape that a call has had.
        stamp: Replaced whenever memory moves, since programs keep addresses between calls.
    """

    def __init__(self) -> None:
        self.release()

    def release(self) -> None:
        self._arenas: dict[Hashable, NDArray] = defaultdict(lambda: np.zeros(0, np.uint8))
        self.slabs: dict[int, list[NDArray]] = defaultdict(list)
        self.touched: dict[int, int] = defaultdict(int)
        self.stamp = object()

    def arena(self, owner: Hashable, nbytes: int) -> int:
        """The address of at least this many bytes, which are first touched by their user."""
        if len(self._arenas[owner]) < nbytes:
            self.stamp = object()
            del self._arenas[owner]
            self._arenas[owner] = aligned(nbytes)
        return self._arenas[owner].ctypes.data


idle_scratch: dict[Mesh, list[Scratch]] = defaultdict(list)


def _drop_all() -> None:
    for own in idle_scratch.values():
        own.clear()


os.register_at_fork(after_in_child=_drop_all)
on_close.append(lambda mesh: idle_scratch[mesh].clear())
