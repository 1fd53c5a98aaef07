"""Data types and their promotion. Python numbers are weak: they adapt to the arrays they meet."""

from functools import lru_cache
from typing import Any

import numpy as np

from gradmesh.ir import BOOL, FLOAT32, FLOAT64, INDEX, DType, NDArray, is_inexact
from gradmesh.ir.types import BFLOAT16, kind

FLOAT16: DType = np.dtype(np.float16)
COMPLEX128: DType = np.dtype(np.complex128)
NUMBER_DTYPES: dict[type, DType] = {bool: BOOL, int: INDEX, float: FLOAT64, complex: COMPLEX128}
SUPPORTED = frozenset(
    [BFLOAT16, *map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split())]  # noqa: SIM905
)
_WEAK_EXAMPLES = {"b": False, "i": 0, "u": 0, "f": 0.0, "c": 0j}


class Unsupported(TypeError):
    """NumPy takes these arguments and gradmesh does not."""


def as_dtype(dtype: Any) -> DType:
    found: DType = np.dtype(dtype)
    found = found if found.isnative else found.newbyteorder("=")
    if found not in SUPPORTED:
        raise Unsupported(f"arrays hold booleans and numbers, got the dtype {found}")
    return found


def unmasked(x: Any) -> NDArray:
    """`np.asarray`, except that it does not drop a mask."""
    if type(x) is not np.ndarray and isinstance(x, np.ndarray) and hasattr(x, "mask"):
        raise TypeError("arrays have no mask, got a masked array; use .filled(value)")
    return np.asarray(x)


def host_array(x: Any) -> NDArray:
    """A NumPy array of a supported dtype, which may share the memory of `x`."""
    host = unmasked(x)
    return host.astype(as_dtype(host.dtype), copy=False)


@lru_cache(maxsize=4096)
def promote(*operands: tuple[DType, bool]) -> DType:
    """NumPy's result type for operands given as (dtype, is weak)."""
    strong = {dtype for dtype, weak in operands if not weak}
    # NumPy does not know bfloat16, which behaves as float16 does.
    result: DType = np.result_type(
        *(FLOAT16 if dtype == BFLOAT16 else dtype for dtype in strong),
        *(_WEAK_EXAMPLES[kind(dtype)] for dtype, weak in operands if weak),
    )
    if result == FLOAT16 and BFLOAT16 in strong:
        return FLOAT32 if FLOAT16 in strong else BFLOAT16
    return result


def floating(dtype: DType) -> DType:
    """The dtype of an elementary function's result, as in NumPy."""
    return dtype if is_inexact(dtype) else np.result_type(dtype, FLOAT16)
