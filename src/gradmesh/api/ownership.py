"""Who can see an array's memory, by reference counts, and who is writing to it."""

import threading
from sys import getrefcount
from types import SimpleNamespace
from typing import Any

from gradmesh.ir import Constant, NDArray
from gradmesh.runtime.memory import owns_memory

# What `getrefcount(x.field)` gives if only `x` holds the object. It differs between versions.
_probe = SimpleNamespace(field=object())
ONE_HOLDER = getrefcount(_probe.field)
_making_lock = threading.Lock()


def write_lock(cell: Any) -> threading.RLock:
    """Threads may write to different parts of one array, and each write may replace all of it."""
    if (lock := getattr(cell, "_lock", None)) is None:
        with _making_lock:
            lock = cell._lock = getattr(cell, "_lock", None) or threading.RLock()
    return lock


def _is_plain(block: NDArray) -> bool:
    flags = block.flags
    return flags.c_contiguous and flags.writeable and owns_memory(block)


def is_private(array: Any, holders: int = 0, in_any_order: bool = False) -> bool:
    """Whether only this array, and `holders` of the caller's references, reach its memory."""
    if type(array._value) is not Constant or getrefcount(array._value) != ONE_HOLDER + holders:
        return False
    value = array._value
    if (shards := value._shards) is None:
        if getrefcount(value._whole) != ONE_HOLDER:
            return False
        flags = value._whole.flags
        return (in_any_order and flags.owndata and flags.writeable) or _is_plain(value._whole)
    return all(
        getrefcount(shards[p]) == ONE_HOLDER and _is_plain(shards[p]) for p in range(len(shards))
    )
