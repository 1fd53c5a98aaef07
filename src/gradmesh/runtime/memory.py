"""Memory for large arrays, and how much more of it the machine can give."""

import contextlib
import itertools
import math
import mmap
import os
import weakref
from collections import deque
from pathlib import Path

import numpy as np

from gradmesh.ir import DType, NDArray, Shape
from gradmesh.layout.machine import control_groups

# Touching new pages costs more than most kernels, so blocks from this size are used again.
POOLED_BYTES = 1 << 18
# Idle blocks never raise the peak, so a small share of the machine's memory may wait among them.
MOST_IDLE_BYTES = max(1 << 28, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 32)
_PAGE = 4096


class Pages(mmap.mmap):
    """Pages that one array at a time uses."""


_idle: deque[Pages] = deque()
# Arrays that start at the same place in a page compete for the same cache sets.
_offsets = itertools.cycle([line * 448 % _PAGE for line in range(64)])


def fresh_block(nbytes: int) -> Pages:
    """Zeroed pages, which cost nothing until they are touched."""
    try:
        block = Pages(-1, max(1, nbytes), mmap.MAP_PRIVATE)
    except OSError, OverflowError:
        raise MemoryError(f"cannot allocate {nbytes:,} bytes") from None
    if nbytes >= 1 << 22:
        with contextlib.suppress(AttributeError, OSError):
            block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _drop(nbytes: int) -> None:
    with contextlib.suppress(IndexError):
        while nbytes > 0:
            nbytes -= len(_idle.popleft())


def _release(block: Pages) -> None:
    _idle.append(block)
    _drop(sum(map(len, _idle.copy())) - MOST_IDLE_BYTES)


def _take(nbytes: int) -> Pages:
    for block in reversed(_idle.copy()):
        if len(block) == nbytes:
            with contextlib.suppress(ValueError, IndexError, RuntimeError):
                _idle.remove(block)
                return block
    # Idle blocks make way for a new one, so that they never raise the peak.
    _drop(nbytes)
    return fresh_block(nbytes)


def empty(shape: Shape, dtype: DType) -> NDArray:
    """Like `np.empty`."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < POOLED_BYTES:
        return np.empty(shape, dtype)
    block = _take(nbytes + _PAGE)
    array: NDArray = np.ndarray(shape, dtype, block, next(_offsets))
    # Every view keeps this array as its base.
    weakref.finalize(array, _release, block).atexit = False
    return array


def copied(array: NDArray) -> NDArray:
    """A copy in row-major order."""
    result = empty(array.shape, array.dtype)
    result[...] = array
    return result


def owns_memory(array: NDArray) -> bool:
    """Whether every other array over the same memory holds a reference to this one."""
    return array.flags.owndata or isinstance(array.base, Pages)


def _fields(path: Path) -> dict[str, int]:
    rows = map(str.split, path.read_text().splitlines())
    return {row[0]: int(row[1]) for row in rows}


def _room_in_groups() -> float:
    """What the control groups around this process still allow. File cache can be given up."""
    room = math.inf
    for folder, version in control_groups("memory"):
        names = ("limit_in_bytes", "usage_in_bytes") if version == 1 else ("max", "current")
        with contextlib.suppress(OSError, ValueError):
            most, used = (int((folder / f"memory.{name}").read_text()) for name in names)
            stat = _fields(folder / "memory.stat")
            cached = stat.get("inactive_file", 0) + stat.get("active_file", 0)
            room = min(room, most - used + cached)
    return room


def available_bytes() -> float:
    """How much more memory this process can touch before the system ends it, where Linux says."""
    with contextlib.suppress(OSError):
        return min(1024 * _fields(Path("/proc/meminfo"))["MemAvailable:"], _room_in_groups())
    return math.inf
