"""Floats of 16 bits are widened once on the way into a function, and rounded once at its end."""

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.operands import cast, common_dtype
from gradmesh.ir import FLOAT64, DType
from gradmesh.ir.types import kind
from gradmesh.primitives.precision import working


def float_dtype(what: str, *operands: ArrayLike) -> DType:
    """The result's dtype. Operands that are None do not count."""
    dtype = common_dtype(*(x for x in operands if x is not None))
    if dtype.kind == "c":
        raise TypeError(f"{what} needs real numbers, got {dtype}")
    return dtype if kind(dtype) == "f" else FLOAT64


def widened(x: ArrayLike, dtype: DType) -> Array:
    """`x` in the dtype in which a result of `dtype` is computed."""
    return Array(cast(x, working(dtype)))


def rounded(x: ArrayLike, dtype: DType) -> Array:
    return Array(cast(x, dtype))
