"""Complex arithmetic. A complex register is an integer of its size, with the real part first."""

import math
import sys
from collections.abc import Callable
from typing import Any

from gradmesh.backends.native.llvm.writer import Register, type_name
from gradmesh.backends.native.math import exponentials, trigonometry
from gradmesh.ir import DType
from gradmesh.primitives.precision import real_dtype

assert sys.byteorder == "little"


def parts(z: Register) -> tuple[Register, Register]:
    dtype, count = real_dtype(z.dtype), 2 * z.lanes
    both = z.code.emit(f"bitcast {z} to {type_name(dtype, count)}", dtype, count)
    return both.shuffle(range(0, count, 2)), both.shuffle(range(1, count, 2))


def joined(real: Register, imaginary: Register, dtype: DType) -> Register:
    code, lanes = real.code, real.lanes
    order = [lane + side * lanes for lane in range(lanes) for side in (0, 1)]
    both = code.join([real, imaginary], 2) if lanes == 1 else real.shuffle(order, imaginary)
    return code.emit(f"bitcast {both} to {type_name(dtype, lanes)}", dtype, lanes)


def _divide(a: Any, b: Any, c: Any, d: Any) -> tuple[Any, Any]:
    """Smith's method (CACM, 1962), which NumPy uses too."""
    is_wide = abs(c) >= abs(d)
    larger, smaller = is_wide.select(c, d), is_wide.select(d, c)
    ratio = smaller / larger
    scale = 1 / (larger + smaller * ratio)
    real = is_wide.select(a + b * ratio, a * ratio + b) * scale
    imaginary = is_wide.select(b - a * ratio, b * ratio - a) * scale
    is_zero = c.equals(0) & d.equals(0)
    return is_zero.select(a / abs(c), real), is_zero.select(b / abs(c), imaginary)


def _exp(a: Any, b: Any) -> tuple[Any, Any]:
    # Where the size alone would overflow, it is applied in two halves.
    is_large = a > 80
    size = exponentials.exp(is_large.select(a * 0.5, a))
    rest = is_large.select(size, 1)
    angle = (abs(b) < math.inf).select(b, a.equals(-math.inf).select(0, b))
    real = size * trigonometry.cos(angle) * rest
    real = (a.equals(math.inf) & real.differs(real)).select(a, real)
    return real, b.equals(0).select(b, size * trigonometry.sin(angle) * rest)


# Each takes its operands' real and imaginary parts. A pair is a complex result.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, c, d: (a + c, b + d),
    "subtract": lambda a, b, c, d: (a - c, b - d),
    "multiply": lambda a, b, c, d: (a * c - b * d, a * d + b * c),
    "divide": _divide,
    "negative": lambda a, b: (-a, -b),
    "conj": lambda a, b: (a, -b),
    "exp": _exp,
    "imag": lambda a, b: b,
    "from_real_parts": lambda a, b, c, d: (a, c),
    "abs": trigonometry.hypot,
    "equal": lambda a, b, c, d: a.equals(c) & b.equals(d),
    "not_equal": lambda a, b, c, d: a.differs(c) | b.differs(d),
}


def operate(name: str, *operands: Register) -> Register:
    dtype = operands[-1].dtype
    if name == "where":
        sides = zip(parts(operands[1]), parts(operands[2]), strict=True)
        real, imaginary = (operands[0].select(*pair) for pair in sides)
        return joined(real, imaginary, dtype)
    result = OPERATIONS[name](*(part for z in operands for part in parts(z)))
    return result if isinstance(result, Register) else joined(result[0], result[1], dtype)
