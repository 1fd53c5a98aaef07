"""Machine code kept between runs, in a bounded folder that only its owner can write to."""

import contextlib
import hashlib
import os
import stat
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import llvmlite
import ml_dtypes
import numpy as np
import platformdirs

from gradmesh.backends.native.target import current_target

# Room for some thousands of programs.
MOST_BYTES = 1 << 28
_DIGEST_BYTES = 32


def location() -> Path | None:
    """Where the cache is. An empty `GRADMESH_CACHE_DIR` turns it off."""
    chosen = os.environ.get("GRADMESH_CACHE_DIR")
    if chosen is None:
        return platformdirs.user_cache_path("gradmesh")
    return Path(chosen, "gradmesh") if chosen else None


def _private_folder() -> Path | None:
    with contextlib.suppress(OSError):
        if folder := location():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = folder.stat()
            # What is stored here gets run.
            if status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                return folder
    return None


@cache
def _toolchain() -> str:
    """Everything but the program that decides the code. Any edit to this package counts."""
    sources = [
        (name, (status := os.stat(os.path.join(folder, name))).st_size, status.st_mtime_ns)
        for folder, _, names in os.walk(Path(__file__).parents[2])
        for name in names
        if name.endswith(".py")
    ]
    versions = [module.__version__ for module in (llvmlite, ml_dtypes, np)]
    return f"{sorted(sources)} {versions} {sys.version}"


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """The stored result of `make`. A missing, damaged or unwritable entry only costs time."""
    folder = _private_folder()
    if folder is None:
        return make()
    name = hashlib.sha256(f"{_toolchain()} {current_target()} {key}".encode()).hexdigest()
    path = folder / f"{name}.code"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == _digest(name, stored[_DIGEST_BYTES:]):
            path.touch()
            return stored[_DIGEST_BYTES:]
    content = make()
    with contextlib.suppress(OSError):
        with tempfile.NamedTemporaryFile(dir=folder, suffix=".code", delete=False) as file:
            file.write(_digest(name, content) + content)
        os.replace(file.name, path)
        # Listing the folder is slow, so it happens about once for each 1/64 of its size.
        if int(name[:8], 16) % (MOST_BYTES // 64 + 1) < len(content):
            _trim(folder)
    return content


def _digest(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _trim(folder: Path) -> None:
    """Remove the entries that were used longest ago, until the rest fit with room to spare."""
    entries = [(path.stat(), path) for path in folder.glob("*.code")]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        total += status.st_size
        if total > MOST_BYTES * 3 // 4:
            path.unlink(missing_ok=True)
