"""Finding out, by reference counts, that nothing else can see an array or its memory."""

from sys import getrefcount
from types import SimpleNamespace
from typing import Any

from gradmesh.ir import Constant, NDArray
from gradmesh.runtime.memory import owns_memory

# What `getrefcount(x.field)` gives if only `x` holds the object. It differs between versions.
_probe = SimpleNamespace(field=object())
ONE_HOLDER = getrefcount(_probe.field)


def _is_plain(block: NDArray) -> bool:
    flags = block.flags
    return flags.c_contiguous and flags.writeable and (flags.owndata or owns_memory(block))


def is_private(array: Any, holders: int = 0) -> bool:
    """Whether only this array, and `holders` of the caller's references, reach its memory."""
    if type(array._value) is not Constant or getrefcount(array._value) != ONE_HOLDER + holders:
        return False
    value = array._value
    if (shards := value._shards) is None:
        return getrefcount(value._whole) == ONE_HOLDER and _is_plain(value._whole)
    return all(
        getrefcount(shards[p]) == ONE_HOLDER and _is_plain(shards[p]) for p in range(len(shards))
    )
