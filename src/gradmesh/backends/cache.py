"""A bounded cache that counts its hits."""

import threading
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Cache(Generic[K, V]):
    """When it is full, the oldest entry goes."""

    def __init__(self, limit: int) -> None:
        self.hits = 0
        self.misses = 0
        self.entries: dict[K, V] = {}
        self._limit = limit
        self._lock = threading.Lock()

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
