"""Finding out, by reference counts, that nothing else can see an array or its memory."""

import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

from gradmesh.ir import Constant
from gradmesh.runtime.memory import owns_memory


def _references(array: Any) -> list[int]:
    """How many hold an array's value, and then each block of its memory."""
    value = array._value
    blocks = [value._whole] if value._shards is None else [*value._shards]
    return [sys.getrefcount(value), *map(sys.getrefcount, blocks)]


# The interpreter's own share of the counts differs between versions.
_VALUE, _BLOCK = _references(SimpleNamespace(_value=Constant.of(np.zeros(1))))


def is_private(array: Any, holders: int = 0) -> bool:
    """Whether only this array, and `holders` of the caller's references, reach its memory."""
    if type(array._value) is not Constant:
        return False
    own, *blocks = _references(array)
    if own != _VALUE + holders or set(blocks) != {_BLOCK}:
        return False
    value = array._value
    arrays = [value._whole] if value._shards is None else value._shards
    return all(owns_memory(x) and x.flags.c_contiguous and x.flags.writeable for x in arrays)


class _Probe:
    def __setitem__(self, counts: list[int], _: None) -> None:
        counts.append(sys.getrefcount(self))


def _temporary_references() -> int:
    counts: list[int] = []
    _Probe()[counts] = None
    return counts[0]


# What `getrefcount(self)` gives in `__setitem__` of an object that has no name.
TEMPORARY = _temporary_references()


def is_named_by_caller(array: object) -> bool:
    """From Python 3.14, a local variable may lend its reference instead of adding one."""
    return any(value is array for value in sys._getframe(2).f_locals.values())
