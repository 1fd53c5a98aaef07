"""Chunks of tape in a file with no name, which the system removes however the process ends."""

import ctypes
import mmap
import os
import tempfile

# Python's `mmap` would keep a file descriptor open for each mapping.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class Spill:
    """Only the chunk that each statement is at is mapped, so a long tape takes no address space."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="gradmesh")  # noqa: SIM115
        self._mapped: dict[int, tuple[int, int]] = {}

    def extend(self, nbytes: int) -> int:
        """The offset of a new chunk."""
        offset = self._file.tell()
        # A full disk must fail here, and not as a signal when a page is written.
        self._file.write(bytes(nbytes + mmap.PAGESIZE - nbytes % mmap.PAGESIZE))
        self._file.flush()
        return offset

    def map(self, window: int, offset: int, nbytes: int) -> int:
        """The address of a chunk, which replaces the one that this window showed."""
        if window in self._mapped:
            _libc.munmap(*self._mapped.pop(window))
        access, nbytes = mmap.PROT_READ | mmap.PROT_WRITE, max(1, nbytes)
        address: int = _libc.mmap(
            None, nbytes, access, mmap.MAP_SHARED, self._file.fileno(), offset
        )
        if address == -1:
            cause = os.strerror(ctypes.get_errno())
            raise MemoryError(f"cannot map {nbytes:,} bytes of a spilled tape: {cause}")
        self._mapped[window] = address, nbytes
        return address

    def close(self) -> None:
        for mapping in self._mapped.values():
            _libc.munmap(*mapping)
        self._file.close()
