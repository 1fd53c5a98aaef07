"""The memory of one thread's tapes, which later calls use again."""

import ctypes
from collections.abc import Sequence

from gradmesh.backends.native.crew import aligned
from gradmesh.backends.native.statements import OpenTape
from gradmesh.backends.native.support import TAPE_WORDS
from gradmesh.ir import NDArray


class Chunks:
    def __init__(self, tapes: Sequence[OpenTape]) -> None:
        self._tapes = tapes
        self._headers = aligned(8 * TAPE_WORDS * len(tapes))
        self._chunks: list[NDArray] = []
        self.address: int = self._headers.ctypes.data

    def grow(self, slot: int, nbytes: int) -> None:
        """Put the address of a new chunk in a word of some tape's header."""
        self._chunks.append(aligned(max(1, nbytes)))
        ctypes.c_int64.from_address(slot).value = self._chunks[-1].ctypes.data

    def finish_call(self) -> None:
        """The call has ended, so the chunks' contents no longer matter."""
