"""The memory of one thread's tapes, which later calls use again."""

import mmap
import tempfile
import threading
from collections.abc import Callable, Sequence
from typing import IO

import numpy as np

from gradmesh.backends.native.crew import aligned
from gradmesh.backends.native.support import CHUNK_BYTES, TAPE_WORDS, Tape
from gradmesh.ir import NDArray
from gradmesh.runtime import memory

# A thread's tapes that may spill go to files once it holds this much.
RESIDENT_BYTES = 1 << 25
# Tapes larger than this are given back after each call.
KEPT_BYTES = 1 << 30
# What the system must keep for everything else, the unfilled ends of tapes included.
RESERVE_BYTES = 1 << 27

_growing = threading.Lock()


class _Spill:
    """Files with no name, so that the system removes them however the process ends."""

    def __init__(self) -> None:
        self.files: list[IO[bytes]] = []
        self._rest: NDArray = np.zeros(0, np.uint8)
        self._start = 0

    def take(self, nbytes: int) -> NDArray:
        nbytes += mmap.PAGESIZE - nbytes % mmap.PAGESIZE
        if nbytes > len(self._rest):
            size = max(nbytes, 1 << 30) << len(self.files)
            self.files.append(tempfile.TemporaryFile(prefix="gradmesh"))  # noqa: SIM115
            self.files[-1].truncate(size)
            self._rest = np.frombuffer(mmap.mmap(self.files[-1].fileno(), size), np.uint8)
            self._start = 0
        # A full disk must fail here, and not as a signal when a page is written.
        self.files[-1].seek(self._start)
        self.files[-1].write(bytes(nbytes))
        self.files[-1].flush()
        chunk, self._rest = self._rest[:nbytes], self._rest[nbytes:]
        self._start += nbytes
        return chunk


class Chunks:
    """Each tape comes with a function that gives its loop's line, and whether it may spill."""

    def __init__(self, tapes: Sequence[tuple[Callable[[], str], bool]]) -> None:
        self._tapes = tapes
        words = aligned(8 * TAPE_WORDS * len(tapes)).view(np.int64)
        self._headers = words.reshape(len(tapes), TAPE_WORDS)
        self.address: int = words.ctypes.data
        self.is_used = bool(tapes)
        self._spill = _Spill()
        self.release()

    def release(self) -> None:
        for file in self._spill.files:
            file.close()
        self._headers[:] = 0
        self._tables: dict[int, NDArray] = {}
        self._chunks: list[NDArray] = []
        self._spill = _Spill()
        self._resident_bytes = self._checked_bytes = 0

    def grow(self, header: int, nbytes: int) -> None:
        """Give a tape one more chunk."""
        tape = (header - self.address) // (8 * TAPE_WORDS)
        fields, (line, spills) = self._headers[tape], self._tapes[tape]
        count = int(fields[Tape.CHUNKS])
        if spills and (self._spill.files or self._resident_bytes + nbytes > RESIDENT_BYTES):
            self._chunks.append(self._on_disk(nbytes, line))
        else:
            self._chunks.append(self._in_memory(nbytes, line))
            fields[Tape.RESIDENT] = count + 1
        table = self._tables.get(tape, np.zeros(0, np.int64))
        if count == len(table):
            table = self._tables[tape] = np.append(table, np.zeros(count + 32, np.int64))
        table[count] = self._chunks[-1].ctypes.data
        fields[Tape.TABLE], fields[Tape.CHUNKS] = table.ctypes.data, count + 1

    def _in_memory(self, nbytes: int, line: Callable[[], str]) -> NDArray:
        self._resident_bytes += nbytes
        if self._resident_bytes < self._checked_bytes + 2 * CHUNK_BYTES:
            return aligned(nbytes)
        with _growing:
            try:
                if nbytes + RESERVE_BYTES > memory.available_bytes():
                    raise MemoryError
                chunk = aligned(nbytes)
            except MemoryError:
                raise self._too_long(line) from None
            # Pages count as used only once they are touched, and the next check must see them.
            if nbytes > CHUNK_BYTES:
                chunk[:: mmap.PAGESIZE] = 0
        self._checked_bytes = self._resident_bytes
        return chunk

    def _too_long(self, line: Callable[[], str]) -> MemoryError:
        return MemoryError(
            f"the gradient of the loop at {line()} keeps every step, and at "
            f"{self._resident_bytes:,} bytes a thread it would outgrow the memory; give the loop "
            "checkpoints= to recompute steps, or swap_memory=True"
        )

    def _on_disk(self, nbytes: int, line: Callable[[], str]) -> NDArray:
        try:
            # A folder in memory, such as a tmpfs, is no way out.
            if nbytes + RESERVE_BYTES // 2 > memory.available_bytes():
                raise OSError("it is held in memory")
            return self._spill.take(nbytes)
        except OSError as error:
            raise MemoryError(
                f"the loop at {line()} cannot spill more steps to {tempfile.gettempdir()} "
                f"({error}); give it checkpoints=, or set TMPDIR to a larger disk"
            ) from None

    def finish_call(self) -> None:
        """The call has ended, so the chunks' contents no longer matter."""
        if self._spill.files or self._resident_bytes > KEPT_BYTES:
            self.release()
