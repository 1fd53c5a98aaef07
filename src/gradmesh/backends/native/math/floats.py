"""The parts that elementary functions are made of: bits, exact products and polynomials."""

import decimal
import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import cache

import numpy as np

from gradmesh.backends.native.llvm.writer import Register, Variable
from gradmesh.ir import FLOAT32, DType

# Constants and coefficients are worked out with this many digits.
PRECISE = decimal.Context(prec=60)
PI = Decimal("3.14159265358979323846264338327950288419716939937510582097494")


def bits(x: Register) -> Register:
    return x.cast("bitcast", np.dtype(f"i{x.dtype.itemsize}"))


def signbit(x: Register) -> Register:
    return bits(x) < 0


def copysign(x: Register, sign: Register) -> Register:
    return x.intrinsic("copysign", sign)


def sqrt(x: Register) -> Register:
    return x.intrinsic("sqrt")


def nextafter(x: Register, target: Register) -> Register:
    neighbour = ((x < target) ^ (x < 0)).select(bits(x) + 1, bits(x) - 1).cast("bitcast", x.dtype)
    tiniest = copysign(x.like(float(np.finfo(x.dtype).smallest_subnormal)), target)
    unmoved = x.equals(target).select(target, x + target)
    return ((x < target) | (x > target)).select(x.equals(0).select(tiniest, neighbour), unmoved)


def fma(x: Register, y: Register | float, z: Register | float) -> Register:
    """`x * y + z`, rounded once where the processor can do that."""
    return x.intrinsic("fmuladd", y, z)


def exact_fma(x: Register, y: Register | float, z: Register | float) -> Register:
    """`x * y + z`, rounded once even if that takes a call to the C library."""
    return x.intrinsic("fma", y, z)


def exact_product(x: Register, y: Register | float) -> tuple[Register, Register]:
    """The rounded product, and what rounding lost."""
    product = x * y
    return product, exact_fma(x, y, -product)


def exact_sum(larger: Register, smaller: Register) -> tuple[Register, Register]:
    """The rounded sum, and what rounding lost."""
    total = larger + smaller
    return total, (larger - total) + smaller


def at_most(x: Register, high: float) -> Register:
    """NaN passes through."""
    return (x > high).select(high, x)


def nearest_multiple(x: Register, unit: float) -> tuple[Register, Register]:
    """`round(x / unit)` as a float and as an integer, for quotients well below `1 / eps`."""
    # Adding this leaves a rounded integer in the low bits.
    magic = x.like(1.5 * 2.0 ** np.finfo(x.dtype).nmant)
    shifted = fma(x, 1 / unit, magic)
    return shifted - magic, bits(shifted) - bits(magic)


def power_of_two(n: Register, dtype: DType) -> Register:
    """For exponents of normal numbers."""
    info = np.finfo(dtype)
    return ((n + (info.maxexp - 1)) << info.nmant).cast("bitcast", dtype)


@cache
def parts(number: Decimal, dtype: DType, count: int = 2, spare_bits: int = 0) -> list[float]:
    """Floats that add up to the number. The first ends in `spare_bits` zeros."""
    scale = 2.0 ** (np.finfo(dtype).nmant + 1 - spare_bits - math.frexp(number)[1])
    found = [round(float(number) * scale) / scale]
    while len(found) < count:
        number = PRECISE.subtract(number, Decimal(found[-1]))
        found.append(float(dtype.type(number)))
    return found


def series(z: Decimal, ratio: Callable[[int], tuple[int, int]]) -> Decimal:
    """The sum of `c[k] * z**k`, where `c[0]` is 1 and `ratio(k)` is `c[k] / c[k - 1]`."""
    total, term, k = Decimal(0), Decimal(1), 0
    while abs(term) > _NEGLIGIBLE:
        total, k = total + term, k + 1
        numerator, denominator = ratio(k)
        term = term * z * numerator / denominator
    return total


_NEGLIGIBLE = Decimal("1e-45")


class Polynomial:
    """The polynomial that meets a function at the Chebyshev nodes of an interval.

    That is within a small factor of the best approximation. `terms` is the number of coefficients
    for float32 and for float64. They are worked out on first use.
    """

    def __init__(
        self,
        function: Callable[[Decimal], Decimal],
        interval: tuple[float, float],
        terms: tuple[int, int],
    ) -> None:
        self._function, self._interval, self._terms = function, interval, terms
        self._coefficients = cache(self._interpolate)

    def _interpolate(self, count: int) -> list[float]:
        low, high = self._interval
        # Nodes are never exactly zero, where many of the functions divide by zero.
        angles = [math.pi * (k + 0.500001) / count for k in range(count)]
        nodes = [Decimal(low + (high - low) * (1 - math.cos(angle)) / 2) for angle in angles]
        with decimal.localcontext(PRECISE):
            values = list(map(self._function, nodes))
            # Newton's divided differences, and then his form multiplied out.
            for order in range(1, count):
                for k in reversed(range(order, count)):
                    values[k] = (values[k] - values[k - 1]) / (nodes[k] - nodes[k - order])
            for order in reversed(range(count - 1)):
                for k in range(order, count - 1):
                    values[k] -= nodes[order] * values[k + 1]
        return list(map(float, values))

    def __call__(self, x: Register) -> Register:
        coefficients = self._coefficients(self._terms[x.dtype != FLOAT32])
        if len(coefficients) < 8:
            return _horner(x, coefficients)
        # Two chains take half as long as one.
        square = x * x
        odd, even = _horner(square, coefficients[1::2]), _horner(square, coefficients[2::2])
        return fma(fma(even, x, odd), x, coefficients[0])


def _horner(x: Register, coefficients: Sequence[float]) -> Register:
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = fma(total, x, coefficient)
    return total


def by_lane(function: Callable[..., Sequence[Register]], *operands: Register) -> list[Register]:
    """Run scalar code on each lane in turn. Its results have the types of the first operands."""
    code, lanes = operands[0].code, operands[0].lanes
    places = [code.stack(x.type) for x in operands]
    for place, x in zip(places, operands, strict=True):
        place.store(x)
    with code.count(0, lanes) as lane:
        own = [place.at(lane, x.dtype) for place, x in zip(places, operands, strict=True)]
        results = function(*(place.load(x.dtype) for place, x in zip(own, operands, strict=True)))
        for place, result in zip(own, results, strict=False):
            place.store(result)
    return [place.load(x.dtype, lanes) for place, x in zip(places, results, strict=False)]


def unless_rare(result: Register, rare: Register, name: str, *operands: Register) -> Register:
    """The result, but in the rare lanes that of the C library's function of this name."""
    code, dtype = result.code, result.dtype
    symbol, chosen = name + "f" * (dtype == FLOAT32), Variable(code, dtype, result.lanes)
    chosen.set(result)
    with code.when(rare.any(), rarely=True):
        (found,) = by_lane(lambda *own: [code.call(symbol, own, dtype)], *operands)
        chosen.set(rare.select(found, result))
    return chosen.get()
