"""The scalar operations and conversions as instructions. Those not here run through NumPy."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gradmesh.backends.native.llvm.writer import Register, type_name
from gradmesh.backends.native.math import (
    complexes,
    division,
    exponentials,
    floats,
    powers,
    special,
    trigonometry,
)
from gradmesh.backends.native.target import current_target
from gradmesh.ir import BOOL, FLOAT32, FLOAT64, INDEX, DType
from gradmesh.ir.types import BFLOAT16, HALVES
from gradmesh.primitives.arrays.threefry import threefry_words
from gradmesh.primitives.precision import real_dtype

UINT32: DType = np.dtype(np.uint32)
_PLAIN = [*HALVES, FLOAT32, FLOAT64, *(np.dtype(f"{k}{n}") for k in "iu" for n in (1, 2, 4, 8))]


def _extreme(beats: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def choose(x: Register, y: Register) -> Any:
        best = beats(x, y).select(x, y)
        return x.differs(x).select(x, best) if x.dtype.kind == "f" else best

    return choose


def _shift(x: Register, count: Register, left: bool) -> Any:
    bits = 8 * x.dtype.itemsize
    fits = count.cast("bitcast", np.dtype(f"u{bits // 8}")) < bits
    if left:
        return fits.select(x << count, 0)
    return fits.select(x >> count, x >> (bits - 1) if x.dtype.kind == "i" else 0)


def _bitcast(dtype: DType) -> Callable[[Register], Register]:
    return lambda x: x.cast("bitcast", dtype)


def _threefry(key: Register, counter: Register) -> Register:
    words = [half.cast("trunc", UINT32) for x in (key, counter) for half in (x >> 32, x)]
    high, low = (word.cast("zext", key.dtype) for word in threefry_words(*words))
    bits: Register = high << 32 | low
    return bits


def _sign(x: Register) -> Any:
    return (x > 0).select(1, (x < 0).select(-1, x.equals(0).select(0, x)))


OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": lambda x, y: x | y if x.dtype == BOOL else x + y,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "floor_divide": lambda x, y: division.floored(x, y)[0],
    "remainder": lambda x, y: division.floored(x, y)[1],
    "maximum": _extreme(operator.gt),
    "minimum": _extreme(operator.lt),
    "where": Register.select,
    "abs": abs,
    "sign": _sign,
    "equal": Register.equals,
    "not_equal": Register.differs,
    "less": operator.lt,
    "less_equal": operator.le,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_invert": operator.invert,
    "bitwise_left_shift": lambda x, y: _shift(x, y, left=True),
    "bitwise_right_shift": lambda x, y: _shift(x, y, left=False),
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "trunc": lambda x: x.intrinsic("trunc"),
    "round": lambda x: x.intrinsic("rint"),
    "sqrt": floats.sqrt,
    "copysign": floats.copysign,
    "isinf": lambda x: abs(x).equals(math.inf),
    "isfinite": lambda x: abs(x) < math.inf,
    "signbit": floats.signbit,
    "nextafter": floats.nextafter,
    **{f"as {dtype}": _bitcast(dtype) for dtype in _PLAIN},
}
# These cost tens of instructions, so they are not worth computing twice.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "exp": exponentials.exp,
    "expm1": exponentials.expm1,
    "log": exponentials.log,
    "log1p": exponentials.log1p,
    "log2": exponentials.log2,
    "log10": exponentials.log10,
    "logaddexp": exponentials.logaddexp,
    "sigmoid": exponentials.sigmoid,
    "erf": exponentials.erf,
    "sinh": exponentials.sinh,
    "cosh": exponentials.cosh,
    "tanh": exponentials.tanh,
    "sech_squared": exponentials.sech_squared,
    "asinh": exponentials.asinh,
    "acosh": exponentials.acosh,
    "atanh": exponentials.atanh,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": trigonometry.tan,
    "asin": trigonometry.asin,
    "acos": trigonometry.acos,
    "atan": trigonometry.atan,
    "atan2": trigonometry.atan2,
    "hypot": trigonometry.hypot,
    "pow": powers.power,
    "pow by scalar": powers.power_by_scalar,
    "threefry": _threefry,
    **special.FUNCTIONS,
}


def is_supported(name: str, dtype: DType) -> bool:
    known = complexes.OPERATIONS if dtype.kind == "c" else OPERATIONS | FUNCTIONS
    return name == "where" or (name in known and dtype not in HALVES)


def operate(name: str, *operands: Register) -> Register:
    if operands[-1].dtype.kind == "c":
        return complexes.operate(name, *operands)
    result: Register = (OPERATIONS.get(name) or FUNCTIONS[name])(*operands)
    return result


def convert(x: Register, dtype: DType) -> Register:
    """NumPy's `astype`."""
    if x.dtype == dtype:
        return x
    if "c" in (x.dtype.kind, dtype.kind):
        real, imaginary = complexes.parts(x) if x.dtype.kind == "c" else (x, x.like(0))
        if dtype.kind == "c":
            part = real_dtype(dtype)
            return complexes.joined(convert(real, part), convert(imaginary, part), dtype)
        return real.differs(0) | imaginary.differs(0) if dtype == BOOL else convert(real, dtype)
    if x.dtype in HALVES:
        return convert(_widen_half(x), dtype)
    if dtype in HALVES:
        return _narrow_to_half(x, dtype)
    if dtype == BOOL:
        return x.differs(0)
    widens, signed = dtype.itemsize > x.dtype.itemsize, x.dtype.kind == "i"
    if x.dtype.kind == "f" == dtype.kind:
        return x.cast("fpext" if widens else "fptrunc", dtype)
    if dtype.kind == "f":
        return x.cast("sitofp" if signed else "uitofp", dtype)
    if x.dtype.kind == "f":
        # A value out of range gives some integer, as in NumPy, but never LLVM's poison.
        wide = dtype if dtype in (np.int32, np.uint64) else INDEX
        whole = x.cast("fptoui" if wide.kind == "u" else "fptosi", wide)
        return convert(x.code.emit(f"freeze {whole}", wide, x.lanes), dtype)
    return x.cast(("sext" if signed else "zext") if widens or x.dtype == BOOL else "trunc", dtype)


def _converts_halves() -> bool:
    """Elsewhere LLVM would call helpers that this process need not have."""
    return not current_target().is_x86 or current_target().has("f16c")


def _widen_by_bits(half: Register) -> Register:
    moved = (half & 0x7FFF) << 13
    finite = (moved.cast("bitcast", FLOAT32) * 2.0**112).cast("bitcast", UINT32)
    size = (moved >= 0x7C00 << 13).select(moved | 0x7F800000, finite)
    return (size | ((half & 0x8000) << 16)).cast("bitcast", FLOAT32)


def _narrow_by_bits(x: Register) -> Register:
    size = abs(x)
    bits = size.cast("bitcast", UINT32)
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    # Floats just above a half are spaced as float16's subnormals are.
    subnormal = (size + 0.5).cast("bitcast", UINT32) & 0x7FF
    beyond = x.differs(x).select(bits.like(0x7E00), 0x7C00)
    half = (size < 2.0**-14).select(subnormal, (size < 65520).select(normal, beyond))
    return half | ((x.cast("bitcast", UINT32) >> 16) & 0x8000)


def _half_type(lanes: int) -> str:
    return type_name(FLOAT32, lanes).replace("float", "half")


def _widen_half(x: Register) -> Register:
    if x.dtype == BFLOAT16:
        return (x.cast("zext", UINT32) << 16).cast("bitcast", FLOAT32)
    if not _converts_halves():
        return _widen_by_bits(x.cast("zext", UINT32))
    half = x.code.emit(f"bitcast {x} to {_half_type(x.lanes)}", x.dtype, x.lanes)
    text = f"fpext {_half_type(x.lanes)} {half.text} to {type_name(FLOAT32, x.lanes)}"
    return x.code.emit(text, FLOAT32, x.lanes)


def _narrow_to_half(x: Register, dtype: DType) -> Register:
    single = convert(x, FLOAT32)
    bits = single.cast("bitcast", UINT32)
    if x.dtype == FLOAT64:
        # Rounding to odd first keeps two roundings from differing from one.
        back = convert(single, FLOAT64)
        truncated = (back.intrinsic("fabs") > x.intrinsic("fabs")).select(bits - 1, bits)
        bits = back.differs(x).select(truncated | 1, bits)
        single = bits.cast("bitcast", FLOAT32)
    if dtype == BFLOAT16:
        rounded = bits + 0x7FFF + ((bits >> 16) & 1)
        bits = single.differs(single).select(bits | 0x400000, rounded)
        return (bits >> 16).cast("trunc", dtype)
    if not _converts_halves():
        return _narrow_by_bits(single).cast("trunc", dtype)
    half = x.code.emit(f"fptrunc {single} to {_half_type(x.lanes)}", dtype, x.lanes)
    return x.code.emit(f"bitcast {_half_type(x.lanes)} {half.text} to {half.type}", dtype, x.lanes)
