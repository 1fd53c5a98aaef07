"""A bounded cache that counts its hits."""

import os
import threading
import weakref
from collections import Counter
from typing import Any

from gradmesh.layout.mesh import on_close

# Compiled programs map a few regions each, of the 65,530 that Linux allows a process.
MOST_PROGRAMS = 256

_caches: weakref.WeakSet[Cache[Any, Any]] = weakref.WeakSet()
# What the caches that no longer exist had counted.
_retired = Counter[str]()


def stats() -> dict[str, int]:
    """The hits, misses and entries of the plan and compile caches, all together."""
    caches = list(_caches)
    return {
        "hit": _retired["hit"] + sum(cache.hits for cache in caches),
        "miss": _retired["miss"] + sum(cache.misses for cache in caches),
        "size": sum(len(cache.entries) for cache in caches),
    }


def _after_fork() -> None:
    for cache in _caches:
        cache.entries, cache._lock = {}, threading.Lock()


def _forget(mesh: object) -> None:
    for cache in list(_caches):
        with cache._lock:
            cache.entries = {k: v for k, v in cache.entries.items() if v.mesh != mesh}


os.register_at_fork(after_in_child=_after_fork)
on_close.append(_forget)


class Cache[K, V]:
    """When it is full, the oldest entry goes. Each entry has a `mesh`, and goes if that closes."""

    def __init__(self, limit: int) -> None:
        self.hits = 0
        self.misses = 0
        self.entries: dict[K, V] = {}
        self._limit = limit
        self._lock = threading.Lock()
        _caches.add(self)

    def __del__(self) -> None:
        _retired["hit"] += self.hits
        _retired["miss"] += self.misses

    def get(self, key: K) -> V | None:
        value = self.entries.get(key)
        if value is not None:
            self.hits += 1
        return value

    def put(self, key: K, value: V) -> V:
        with self._lock:
            self.misses += 1
            if len(self.entries) >= self._limit:
                del self.entries[next(iter(self.entries))]
            self.entries[key] = value
        return value
