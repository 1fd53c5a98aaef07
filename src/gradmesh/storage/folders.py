"""Syncing and locking a folder, on the file systems that can."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

LOCK_NAME = ".gradmesh-lock"
# SMB and some FUSE file systems cannot sync a folder, and one may be writable but not readable.
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES)


def sync_folder(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Wait for others that hold the folder. On NFS, only a file open for writing can be locked."""
    path = folder / LOCK_NAME
    while True:
        with open(path, "ab") as file:
            # Some file systems have no locks.
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
            # The last holder removes its file. Opening the name passes by NFS's cache of names.
            with open(path, "ab") as current:
                try:
                    is_current = os.path.sameopenfile(file.fileno(), current.fileno())
                except OSError as error:
                    if error.errno != errno.ESTALE:
                        raise
                    continue
                if is_current:
                    try:
                        yield
                    finally:
                        with suppress(OSError):
                            path.unlink()
                    return
