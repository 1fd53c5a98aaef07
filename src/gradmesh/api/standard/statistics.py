"""Reductions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import as_dtype, working
from gradmesh.api.operands import as_array, as_axes, as_axis, cast, common_dtype, value_of
from gradmesh.api.standard import elementwise
from gradmesh.ir import BOOL, INDEX, DType
from gradmesh.ir.types import FLOAT64, is_inexact
from gradmesh.primitives import scalar
from gradmesh.primitives.elementwise import StopGradient, convert
from gradmesh.primitives.movement import iota, reshape
from gradmesh.primitives.reduction import kept_shape, reduce

__all__ = [
    "all",
    "any",
    "argmax",
    "argmin",
    "logsumexp",
    "max",
    "mean",
    "min",
    "prod",
    "softmax",
    "sum",
]

Axis = int | Sequence[int] | None


def _reduce(op: str, x: ArrayLike, dtype: DType, axis: Axis, keepdims: bool) -> Array:
    value = convert(cast(x, dtype), working(dtype))
    axes = as_axes(axis, value.ndim)
    if op in ("maximum", "minimum") and dtype != BOOL and 0 in [value.shape[a] for a in axes]:
        raise ValueError(f"the {op} of no elements is undefined, got shape {value.shape}")
    result = convert(reduce(op, value, axes), dtype)
    return Array(reshape(result, kept_shape(value.shape, axes)) if keepdims else result)


def _total_dtype(x: ArrayLike, dtype: Any) -> DType:
    if dtype is not None:
        return as_dtype(dtype)
    own = common_dtype(x)
    return own if is_inexact(own) else np.dtype(np.uint64) if own.kind == "u" else INDEX


def sum(x: ArrayLike, /, *, axis: Axis = None, dtype: Any = None, keepdims: bool = False) -> Array:
    """The sum over some axes, or all."""
    return _reduce("add", x, _total_dtype(x, dtype), axis, keepdims)


def prod(x: ArrayLike, /, *, axis: Axis = None, dtype: Any = None, keepdims: bool = False) -> Array:
    """The product over some axes, or all."""
    return _reduce("multiply", x, _total_dtype(x, dtype), axis, keepdims)


def max(x: ArrayLike, /, *, axis: Axis = None, keepdims: bool = False) -> Array:
    """The largest element, or NaN if there is one."""
    return _reduce("maximum", x, common_dtype(x), axis, keepdims)


def min(x: ArrayLike, /, *, axis: Axis = None, keepdims: bool = False) -> Array:
    """The smallest element, or NaN if there is one."""
    return _reduce("minimum", x, common_dtype(x), axis, keepdims)


def any(x: ArrayLike, /, *, axis: Axis = None, keepdims: bool = False) -> Array:
    """Whether some element is true."""
    return _reduce("maximum", x, BOOL, axis, keepdims)


def all(x: ArrayLike, /, *, axis: Axis = None, keepdims: bool = False) -> Array:
    """Whether every element is true."""
    return _reduce("minimum", x, BOOL, axis, keepdims)


def mean(x: ArrayLike, /, *, axis: Axis = None, keepdims: bool = False) -> Array:
    """The arithmetic mean."""
    x = as_array(x)
    dtype = x.dtype if is_inexact(x.dtype) else FLOAT64
    count = math.prod(x.shape[a] for a in as_axes(axis, x.ndim))
    total = sum(x, axis=axis, dtype=working(dtype), keepdims=keepdims)
    return elementwise.divide(total, count).astype(dtype)


def _first_extreme(op: str, x: ArrayLike, axis: int | None, keepdims: bool) -> Array:
    value = StopGradient()(value_of(x))
    value, ndim = convert(value, working(value.dtype)), value.ndim
    if axis is None:
        position = _first_extreme(op, Array(reshape(value, (value.type.size,))), 0, False)
        return position.reshape((1,) * ndim * keepdims)
    axis = as_axis(axis, ndim)
    best = value_of(_reduce(op, Array(value), value.dtype, axis, True))
    hits = scalar.bitwise_or(scalar.equal(value, best), scalar.not_equal(value, value))
    # Narrow positions fit twice as many lanes in a vector.
    narrow = np.dtype(np.int32) if value.shape[axis] < 2**31 else INDEX
    positions = scalar.where(hits, convert(iota(value.shape, axis), narrow), value.shape[axis])
    return _reduce("minimum", Array(positions), narrow, axis, keepdims).astype(INDEX)


def argmax(x: ArrayLike, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    """The position of the first largest element."""
    return _first_extreme("maximum", x, axis, keepdims)


def argmin(x: ArrayLike, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    """The position of the first smallest element."""
    return _first_extreme("minimum", x, axis, keepdims)


def _peak(x: Array, axis: Axis) -> Array:
    """A finite shift that keeps exponentials from overflowing."""
    peak = max(Array(StopGradient()(value_of(x))), axis=axis, keepdims=True)
    return elementwise.where(abs(peak) < math.inf, peak, 0)


def softmax(x: ArrayLike, /, axis: Axis = -1) -> Array:
    """Exponentials, scaled to sum to 1."""
    x = as_array(x)
    weights = elementwise.exp(x - _peak(x, axis))
    return elementwise.divide(weights, sum(weights, axis=axis, keepdims=True))


def logsumexp(x: ArrayLike, /, axis: Axis = None, *, keepdims: bool = False) -> Array:
    """`log(sum(exp(x)))`, without overflow."""
    x = as_array(x)
    peak = _peak(x, axis)
    total = sum(elementwise.exp(x - peak), axis=axis, keepdims=keepdims)
    return elementwise.add(elementwise.log(total), peak.reshape(total.shape))
