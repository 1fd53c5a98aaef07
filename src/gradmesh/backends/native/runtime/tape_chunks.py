"""The chunks of one thread's tapes, in the mesh's scratch memory or in a file."""

import ctypes
import mmap
import tempfile
import threading
from collections.abc import Callable, Sequence

import numpy as np

from gradmesh.backends.native.emit.support import CHUNK_BYTES, TAPE_WORDS, FileWindow, TapeHeader
from gradmesh.backends.native.runtime.scratch import Scratch
from gradmesh.backends.native.runtime.tape_spill import Spill
from gradmesh.backends.native.runtime.workers import aligned
from gradmesh.ir import NDArray
from gradmesh.runtime import memory

# A thread's tapes that may spill go to a file once it holds this much.
RESIDENT_BYTES = 1 << 25
# Tapes larger than this are given back after each call.
KEPT_BYTES = 1 << 30
# What the system must keep for everything else, the unfilled ends of tapes included.
RESERVE_BYTES = 1 << 27
# A slab holds several chunks, so that programs with chunks of other sizes can use it too.
SLAB_BYTES = 8 * CHUNK_BYTES

_growing = threading.Lock()


class Chunks:
    """Each tape comes with a function that gives its loop's line, and whether it may spill.

    Every program lays its chunks over the same slabs, since a tape matters only during its call.
    """

    def __init__(self, thread: int, tapes: Sequence[tuple[Callable[[], str], bool]]) -> None:
        self._thread, self._tapes = thread, tapes
        words = aligned(8 * TAPE_WORDS * len(tapes)).view(np.int64)
        self._headers = words.reshape(len(tapes), TAPE_WORDS)
        self.address: int = words.ctypes.data
        self.is_used = bool(tapes)
        self._spill: Spill | None = None
        # Set for the length of a call.
        self.scratch: Scratch
        self.forget()

    def forget(self) -> None:
        """Start again with no chunks."""
        if self._spill:
            self._spill.close()
        self._spill = None
        self._headers[:] = 0
        self._tables: dict[int, NDArray] = {}
        self._slab = self._slab_bytes = self._resident_bytes = 0

    def _number(self, header: int) -> int:
        return (header - self.address) // (8 * TAPE_WORDS)

    def grow(self, header: int, nbytes: int) -> None:
        """Give a tape one more chunk."""
        tape = self._number(header)
        fields, (line, spills) = self._headers[tape], self._tapes[tape]
        count = int(fields[TapeHeader.CHUNKS])
        table = self._tables.get(tape, np.zeros(0, np.int64))
        if count == len(table):
            table = self._tables[tape] = np.append(table, np.zeros(count + 32, np.int64))
        fields[TapeHeader.TABLE] = table.ctypes.data
        if spills and (self._spill or self._resident_bytes + nbytes > RESIDENT_BYTES):
            table[count] = self._on_disk(nbytes, line)
        else:
            try:
                table[count] = self._in_memory(nbytes)
            except MemoryError:
                raise self._too_long(line) from None
            fields[TapeHeader.RESIDENT] = count + 1
        fields[TapeHeader.CHUNKS] = count + 1

    def map(self, window: int, nbytes: int) -> None:
        """Show a spilled chunk in a statement's window."""
        assert self._spill is not None
        fields = (ctypes.c_int64 * len(FileWindow)).from_address(window)
        offset = self._tables[self._number(fields[FileWindow.TAPE])][fields[FileWindow.CHUNK]]
        fields[FileWindow.ADDRESS] = self._spill.map(window, int(offset), nbytes)

    def _in_memory(self, nbytes: int) -> int:
        self._resident_bytes += nbytes
        if self._resident_bytes < self.scratch.touched[self._thread] + 2 * CHUNK_BYTES:
            return self._take(nbytes).ctypes.data
        with _growing:
            if nbytes + RESERVE_BYTES > memory.available_bytes():
                raise MemoryError
            chunk = self._take(nbytes)
            # Pages count as used only once they are touched, and the next check must see them.
            if nbytes > CHUNK_BYTES:
                chunk[:: mmap.PAGESIZE] = 0
        self.scratch.touched[self._thread] = self._resident_bytes
        return chunk.ctypes.data

    def _take(self, nbytes: int) -> NDArray:
        slabs, nbytes = self.scratch.slabs[self._thread], nbytes + 128 - nbytes % 64
        if self._slab_bytes and self._slab_bytes + nbytes > len(slabs[self._slab]):
            self._slab, self._slab_bytes = self._slab + 1, 0
        if self._slab == len(slabs):
            slabs.append(aligned(max(nbytes, SLAB_BYTES)))
        elif len(slabs[self._slab]) < nbytes:
            self.scratch.stamp = object()
            slabs[self._slab] = aligned(nbytes)
        self._slab_bytes += nbytes
        return slabs[self._slab][self._slab_bytes - nbytes : self._slab_bytes]

    def _too_long(self, line: Callable[[], str]) -> MemoryError:
        return MemoryError(
            f"the gradient of the loop at {line()} keeps every step, and at "
            f"{self._resident_bytes:,} bytes a thread it would outgrow the memory; give the loop "
            "checkpoints= to recompute steps, or swap_memory=True"
        )

    def _on_disk(self, nbytes: int, line: Callable[[], str]) -> int:
        try:
            # A folder in memory, such as a tmpfs, is no way out.
            if nbytes + RESERVE_BYTES // 2 > memory.available_bytes():
                raise OSError("it is held in memory")
            self._spill = self._spill or Spill()
            return self._spill.extend(nbytes)
        except OSError as error:
            raise MemoryError(
                f"the loop at {line()} cannot spill more steps to {tempfile.gettempdir()} "
                f"({error}); give it checkpoints=, or set TMPDIR to a larger disk"
            ) from None

    def finish_call(self) -> None:
        """The call has ended, so the chunks' contents no longer matter."""
        if self._resident_bytes > KEPT_BYTES:
            self.scratch.release()
        if self._spill:
            self.forget()
        del self.scratch
