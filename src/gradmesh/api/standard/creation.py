"""Making arrays."""

import math
from collections.abc import Sequence
from typing import Any

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import as_dtype
from gradmesh.api.operands import as_shape, cast, common_dtype, value_of
from gradmesh.ir.types import FLOAT64
from gradmesh.primitives import scalar
from gradmesh.primitives.elementwise import convert
from gradmesh.primitives.movement import Iota, broadcast_to
from gradmesh.primitives.placement import LayoutLike

__all__ = [
    "arange",
    "asarray",
    "astype",
    "eye",
    "full",
    "full_like",
    "ones",
    "ones_like",
    "zeros",
    "zeros_like",
]


def asarray(obj: ArrayLike, /, *, dtype: Any = None) -> Array:
    """An array with a copy of the given values."""
    return Array(value_of(obj) if dtype is None else cast(obj, as_dtype(dtype)))


def astype(x: ArrayLike, dtype: Any, /) -> Array:
    """The array in another dtype."""
    return asarray(x, dtype=dtype)


def full(shape: int | Sequence[int], fill_value: ArrayLike, *, dtype: Any = None) -> Array:
    """An array that repeats one value."""
    return Array(broadcast_to(value_of(asarray(fill_value, dtype=dtype)), as_shape(shape)))


def zeros(shape: int | Sequence[int], *, dtype: Any = None) -> Array:
    """An array of zeros."""
    return full(shape, 0.0, dtype=dtype)


def ones(shape: int | Sequence[int], *, dtype: Any = None) -> Array:
    """An array of ones."""
    return full(shape, 1.0, dtype=dtype)


def full_like(x: ArrayLike, /, fill_value: ArrayLike, *, dtype: Any = None) -> Array:
    """An array that repeats one value, with the shape and layout of `x`."""
    model = value_of(x)
    filled = full(model.shape, fill_value, dtype=model.dtype if dtype is None else dtype)
    return Array(LayoutLike()(value_of(filled), model))


def zeros_like(x: ArrayLike, /, *, dtype: Any = None) -> Array:
    """Zeros with the shape and layout of `x`."""
    return full_like(x, 0, dtype=dtype)


def ones_like(x: ArrayLike, /, *, dtype: Any = None) -> Array:
    """Ones with the shape and layout of `x`."""
    return full_like(x, 1, dtype=dtype)


def arange(
    start: float, /, stop: float | None = None, step: float = 1, *, dtype: Any = None
) -> Array:
    """Evenly spaced values from `start` up to, but not including, `stop`."""
    start, stop = (0, start) if stop is None else (start, stop)
    exact = common_dtype(start, stop, step)
    counts = convert(Iota(max(0, math.ceil((stop - start) / step)))(), exact)
    values = scalar.add(scalar.multiply(counts, step), start)
    return Array(values if dtype is None else convert(values, as_dtype(dtype)))


def eye(n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: Any = None) -> Array:
    """Ones on diagonal `k`, and zeros elsewhere."""
    on_diagonal = arange(n_rows)[:, None] + k == arange(n_rows if n_cols is None else n_cols)
    return astype(on_diagonal, FLOAT64 if dtype is None else dtype)
