"""The keyed hash behind random numbers.

It is Threefry-2x32 with 20 rounds, from Salmon et al., "Parallel random numbers: as easy as
1, 2, 3" (SC11). It needs only 32-bit additions, rotations and xors, so it fills wide vectors.
"""

from typing import Any

import numpy as np

from gradmesh.ir import ArrayType, DType, NDArray
from gradmesh.primitives.arrays.elementwise import Elementwise

UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def threefry_words(k0: Any, k1: Any, x0: Any, x1: Any) -> tuple[Any, Any]:
    """Encrypt the words `x0` and `x1`: any uint32 values with operators, on any backend."""
    keys = (k0, k1, k0 ^ k1 ^ _PARITY)
    x0, x1 = x0 + k0, x1 + k1
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            x0 += x1
            wrapped = x1 >> (32 - distance)
            x1 <<= distance
            x1 |= wrapped
            x1 ^= x0
        x0 += keys[group % 3]
        x1 += keys[(group + 1) % 3] + group
    return x0, x1


@np.errstate(over="ignore")
def _threefry(key: NDArray, counter: NDArray) -> NDArray:
    words = [half.astype(UINT32) for x in (key, counter) for half in (x >> 32, x)]
    high, low = threefry_words(*words)
    return np.asarray(high.astype(UINT64) << 32 | low)


class _Hash(Elementwise):
    def arithmetic(self, *types: ArrayType) -> int:
        # NumPy makes a hundred passes over the words.
        return self.infer(*types)[0].size * 100


# `(key, counter)` to 64 random bits, all uint64. The high half of each is its first word.
threefry = _Hash("threefry", _threefry, [None, None], "u")
