"""Complex arithmetic. A complex register is an integer of its size, with the real part first."""

import math
import sys
from collections.abc import Callable
from typing import Any

from gradmesh.backends.native.llvm.writer import Register, type_name
from gradmesh.backends.native.math import complex_functions, trigonometry
from gradmesh.ir import DType
from gradmesh.primitives.precision import real_dtype

assert sys.byteorder == "little"


def parts(z: Register) -> tuple[Register, Register]:
    dtype, count = real_dtype(z.dtype), 2 * z.lanes
    if z.number is not None:
        number = complex(z.number)
        return z.code.constant(number.real, dtype, z.lanes), z.code.constant(
            number.imag, dtype, z.lanes
        )
    both = z.code.emit(f"bitcast {z} to {type_name(dtype, count)}", dtype, count)
    return both.shuffle(range(0, count, 2)), both.shuffle(range(1, count, 2))


def joined(real: Register, imaginary: Register, dtype: DType) -> Register:
    code, lanes = real.code, real.lanes
    order = [lane + side * lanes for lane in range(lanes) for side in (0, 1)]
    both = code.join([real, imaginary], 2) if lanes == 1 else real.shuffle(order, imaginary)
    return code.emit(f"bitcast {both} to {type_name(dtype, lanes)}", dtype, lanes)


# Each takes its operands' real and imaginary parts. A pair is a complex result.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, c, d: (a + c, b + d),
    "subtract": lambda a, b, c, d: (a - c, b - d),
    "negative": lambda a, b: (-a, -b),
    "conj": lambda a, b: (a, -b),
    "imag": lambda a, b: b,
    "from_real_parts": lambda a, b, c, d: (a, c),
    "abs": trigonometry.hypot,
    "equal": lambda a, b, c, d: a.equals(c) & b.equals(d),
    "not_equal": lambda a, b, c, d: a.differs(c) | b.differs(d),
    "isinf": lambda a, b: abs(a).equals(math.inf) | abs(b).equals(math.inf),
    "isfinite": lambda a, b: (abs(a) < math.inf) & (abs(b) < math.inf),
    "round": lambda a, b: (a.intrinsic("rint"), b.intrinsic("rint")),
    **complex_functions.FUNCTIONS,
}


def operate(name: str, *operands: Register) -> Register:
    dtype = operands[-1].dtype
    if name == "where":
        sides = zip(parts(operands[1]), parts(operands[2]), strict=True)
        real, imaginary = (operands[0].select(*pair) for pair in sides)
        return joined(real, imaginary, dtype)
    result = OPERATIONS[name](*(part for z in operands for part in parts(z)))
    return result if isinstance(result, Register) else joined(result[0], result[1], dtype)
