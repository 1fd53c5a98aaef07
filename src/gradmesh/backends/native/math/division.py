"""Floor division and its remainder, as NumPy defines them. Nothing here traps."""

import math

import numpy as np

from gradmesh.backends.native.llvm.writer import Register
from gradmesh.backends.native.math.floats import copysign, exact_fma, unless_rare
from gradmesh.ir import FLOAT32, FLOAT64


def floored(x: Register, y: Register) -> tuple[Register, Register]:
    if x.dtype.kind == "f":
        return _floored_floats(x, y)
    is_signed = x.dtype.kind == "i"
    if y.number is not None and y.number > 0:
        quotient = x / y
    else:
        traps = y.equals(0) | y.equals(-1) if is_signed else y.equals(0)
        quotient = _truncated(x, traps.select(1, y))
        quotient = y.equals(-1).select(-x, quotient) if is_signed else quotient
    rest = x - quotient * y
    if is_signed:
        wraps = rest.differs(0) & ((rest ^ y) < 0)
        quotient, rest = wraps.select(quotient - 1, quotient), wraps.select(rest + y, rest)
    return y.equals(0).select(0, quotient), y.equals(0).select(0, rest)


def _truncated(x: Register, y: Register) -> Register:
    """Processors divide vectors of floats but not of integers, and a wider float is exact."""
    if x.lanes == 1 or x.dtype.itemsize == 8:
        return x / y
    wide, sign = FLOAT64 if x.dtype.itemsize == 4 else FLOAT32, "s" if x.dtype.kind == "i" else "u"
    return (x.cast(f"{sign}itofp", wide) / y.cast(f"{sign}itofp", wide)).cast(
        f"fpto{sign}i", x.dtype
    )


def _fmod(x: Register, y: Register) -> Register:
    size, unit = abs(x), abs(y)
    count = (size / unit).intrinsic("trunc")
    rest = exact_fma(-count, unit, size)
    # The quotient may have been rounded up to a whole number.
    rest = copysign((rest < 0).select(rest + unit, rest), x)
    is_inexact = (count >= 2.0 ** np.finfo(x.dtype).nmant) | unit.equals(math.inf)
    return unless_rare(rest, is_inexact, "fmod", x, y)


def _floored_floats(x: Register, y: Register) -> tuple[Register, Register]:
    rest, zero = _fmod(x, y), x.like(0)
    wraps = rest.differs(0) & ((rest < 0) ^ (y < 0))
    exact = (x - rest) / y
    exact = wraps.select(exact - 1, exact)
    floor = exact.intrinsic("floor")
    quotient = (exact - floor > 0.5).select(floor + 1, floor)
    quotient = (exact.equals(0)).select(copysign(zero, x / y), quotient)
    rest = rest.equals(0).select(copysign(zero, y), wraps.select(rest + y, rest))
    return y.equals(0).select(x / y, quotient), rest
