"""Random orders that depend on a key alone, and take no memory however long they are.

Saved iterator states rely on these exact numbers, so they use no library's random generator.
"""

import hashlib

import numpy as np

from gradmesh.data.blocks import Positions, as_indices
from gradmesh.ir import NDArray

# Positions are permuted this many at a time, which spreads NumPy's cost for each call.
_WINDOW = 1 << 14
_ROUNDS = 3


def key_of(*numbers: int) -> int:
    """64 bits that depend on all of the numbers."""
    text = ",".join(map(str, numbers)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def random_bits(key: int, counters: NDArray) -> NDArray:
    """A uint64 for each uint64 counter: SplitMix64 (Steele, Lea and Flood, 2014)."""
    bits: NDArray = counters * np.uint64(0x9E3779B97F4A7C15)
    bits += np.uint64(key)
    bits ^= bits >> 30
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> 27
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> 31
    return bits


class Permutation:
    """A random order of `range(length)`, any part of which can be computed alone.

    A long one is a Feistel network over a rectangle that just covers the range, applied again to
    what falls outside (Black and Rogaway, "Ciphers with arbitrary finite domains", 2002).
    """

    def __init__(self, length: int, key: int) -> None:
        self._length = length
        self._keys = [(key_of(key, step, 0), key_of(key, step, 1)) for step in range(_ROUNDS)]
        self._window = 0, np.arange(0)
        if length <= _WINDOW:
            self._window = 0, np.argsort(random_bits(key, np.arange(length, dtype=np.uint64)))

    def __getitem__(self, positions: Positions) -> NDArray:
        start, window = self._window
        if not isinstance(positions, range):
            return window[positions] if self._length <= _WINDOW else self._compute(positions)
        if positions.start < start or positions.stop > start + len(window):
            start = positions.start
            stop = min(self._length, max(positions.stop, start + _WINDOW))
            window = self._compute(as_indices(range(start, stop)))
            self._window = start, window
        return window[positions.start - start : positions.stop - start]

    def _compute(self, positions: NDArray) -> NDArray:
        values = self._encipher(positions.astype(np.uint64))
        while len(outside := np.flatnonzero(values >= self._length)):
            values[outside] = self._encipher(values[outside])
        return values.view(np.int64)

    def _encipher(self, values: NDArray) -> NDArray:
        bits = (self._length.bit_length() + 1) // 2
        height = np.uint64(-(-self._length >> bits))
        row, column = values >> bits, values & ((1 << bits) - 1)
        for row_key, column_key in self._keys:
            row += random_bits(row_key, column) >> 1
            # NumPy vectorises division by a scalar, but not the remainder.
            row -= row // height * height
            column ^= random_bits(column_key, row) >> (64 - bits)
        enciphered: NDArray = row << bits | column
        return enciphered
