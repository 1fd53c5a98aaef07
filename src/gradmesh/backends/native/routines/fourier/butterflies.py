"""Short transforms as straight-line code, and the factors and roots of unity for longer ones."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradmesh.backends.native.math.numbers import Number
from gradmesh.ir import NDArray

# The code for a prime grows with its square. A length with a larger factor becomes a convolution.
LARGEST_PRIME = 31


def roots(exponents: Any, length: int, sign: int) -> NDArray:
    """`exp(sign * 2 pi i * exponents / length)`, with more digits than will be kept."""
    quarters, rest = np.divmod(sign * 4 * np.asarray(exponents), length)
    angles = rest.astype(np.longdouble) / length * np.arccos(np.longdouble(0))
    return np.asarray(np.exp(1j * angles) * np.array([1, 1j, -1, -1j])[quarters % 4])


def radices(length: int) -> list[int] | None:
    """The lengths of the passes, the largest first, unless some prime factor is too large."""
    primes = []
    for divisor in range(2, LARGEST_PRIME + 1):
        while length % divisor == 0:
            primes.append(divisor)
            length //= divisor
    if length > 1:
        return None
    # Eight complex vectors just fill the registers.
    eights, rest = divmod(primes.count(2), 3)
    evens = [8] * (eights - 1) + [4, 4] if eights and rest == 1 else [8] * eights + [2**rest]
    return sorted((radix for radix in evens + primes[primes.count(2) :] if radix > 1), reverse=True)


def chirp(length: int, sign: int) -> NDArray:
    return roots(np.arange(length) ** 2 % (2 * length), 2 * length, sign)


def convolved_length(length: int) -> int:
    """An easy length at which a circular convolution does not wrap."""
    return min(odd << ((2 * length - 2) // odd).bit_length() for odd in (1, 3, 5))


def _turned(z: Number, sign: int) -> Number:
    return z.turned() if sign > 0 else -z.turned()


def butterfly(x: Sequence[Number], sign: int) -> list[Number]:
    """The transform of a prime number of points, or of 4 or 8."""
    length, half = len(x), len(x) // 2
    if length == 1:
        return list(x)
    if length % 2:
        return _odd_butterfly(x, sign)
    results = list(x)
    for k, (even, odd) in enumerate(zip(*(butterfly(x[n::2], sign) for n in (0, 1)), strict=True)):
        eighths = 8 * k // length
        odd = _turned(odd, sign) if eighths >= 2 else odd
        if eighths % 2:
            odd, root = odd + _turned(odd, sign), math.sqrt(0.5)
            results[k::half] = even.plus_product(odd, root), even.plus_product(odd, -root)
        else:
            results[k::half] = even + odd, even - odd
    return results


def _odd_butterfly(x: Sequence[Number], sign: int) -> list[Number]:
    """Points at opposite places share their cosines, and their sines but for the sign."""
    length, places = len(x), range(1, len(x) // 2 + 1)
    sums, differences = [x[t] + x[-t] for t in places], [x[t] - x[-t] for t in places]
    results = [sum(sums, x[0])] * length
    for k in places:
        weights = roots(k * np.array(places), length, sign).astype(complex).tolist()
        even, odd = x[0].plus_product(sums[0], weights[0].real), differences[0] * weights[0].imag
        for total, difference, weight in zip(sums[1:], differences[1:], weights[1:], strict=True):
            even = even.plus_product(total, weight.real)
            odd = odd.plus_product(difference, weight.imag)
        results[k], results[-k] = even + odd.turned(), even - odd.turned()
    return results
