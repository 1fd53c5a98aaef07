"""Reductions."""

import builtins
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import as_dtype, floating
from gradmesh.api.lengths.bounded import not_empty
from gradmesh.api.lengths.symbolic import capacity
from gradmesh.api.operands import as_axes, as_axis, cast, common_dtype, shape_of, value_of
from gradmesh.api.standard import elementary, elementwise
from gradmesh.api.standard.compile_when_large import fused
from gradmesh.api.standard.manipulation import broadcast_to, concat, flat
from gradmesh.ir import BOOL, FLOAT64, INDEX, DType, current_builder, is_inexact
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.cumulative import Cumulative
from gradmesh.primitives.arrays.elementwise import StopGradient, convert
from gradmesh.primitives.arrays.movement import full, reshape
from gradmesh.primitives.arrays.reduction import kept_shape, reduce
from gradmesh.primitives.arrays.window import concatenate, crop_axis
from gradmesh.primitives.precision import working

__all__ = ["logsumexp", "softmax"]

Axis = int | Sequence[int] | None


def _reduce(op: str, x: ArrayLike, dtype: DType, axis: Axis, keepdims: bool) -> Array:
    if op in ("maximum", "minimum") and dtype.kind == "c":
        return _complex_extreme(op, Array(value_of(x)), axis, keepdims)
    value = convert(cast(x, dtype), working(dtype))
    # NumPy lets a scalar be reduced along its first or last axis.
    axes = as_axes(None if not value.ndim and axis in (0, -1) else axis, value.ndim)
    may_be_empty = current_builder() is not None or 0 in value.shape
    if may_be_empty and op in ("maximum", "minimum") and dtype != BOOL:
        value = not_empty(value, axes, f"the {op} of no elements is undefined")
    result = convert(reduce(op, value, axes), dtype)
    return Array(reshape(result, kept_shape(value.shape, axes)) if keepdims else result)


def _complex_extreme(op: str, x: Array, axis: Axis, keepdims: bool) -> Array:
    """By the real parts, and among ties by the imaginary ones. A NaN makes both parts NaN."""
    real = elementwise.where(x == x, x.real, math.nan)
    best = _reduce(op, real, real.dtype, axis, True)
    beaten = -math.inf if op == "maximum" else math.inf
    rivals = elementwise.where(real == best, x.imag, elementwise.where(x == x, beaten, real))
    imaginary = _reduce(op, rivals, real.dtype, axis, keepdims)
    return Array(
        scalar.make_complex(reshape(value_of(best), shape_of(imaginary)), value_of(imaginary))
    )


def _total_dtype(x: ArrayLike, dtype: Any) -> DType:
    if dtype is not None:
        return as_dtype(dtype)
    own = common_dtype(x)
    return own if is_inexact(own) else np.dtype(np.uint64) if own.kind == "u" else INDEX


def sum(x: ArrayLike, /, axis: Axis = None, *, dtype: Any = None, keepdims: bool = False) -> Array:
    """The sum over some axes, or all."""
    return _reduce("add", x, _total_dtype(x, dtype), axis, keepdims)


def prod(x: ArrayLike, /, axis: Axis = None, *, dtype: Any = None, keepdims: bool = False) -> Array:
    """The product over some axes, or all."""
    return _reduce("multiply", x, _total_dtype(x, dtype), axis, keepdims)


def max(x: ArrayLike, /, axis: Axis = None, *, keepdims: bool = False) -> Array:
    """The largest element, or NaN if there is one."""
    return _reduce("maximum", x, common_dtype(x), axis, keepdims)


def min(x: ArrayLike, /, axis: Axis = None, *, keepdims: bool = False) -> Array:
    """The smallest element, or NaN if there is one."""
    return _reduce("minimum", x, common_dtype(x), axis, keepdims)


@fused
def any(x: ArrayLike, /, axis: Axis = None, *, keepdims: bool = False) -> Array:
    """Whether some element is true."""
    return _reduce("maximum", x, BOOL, axis, keepdims)


@fused
def all(x: ArrayLike, /, axis: Axis = None, *, keepdims: bool = False) -> Array:
    """Whether every element is true."""
    return _reduce("minimum", x, BOOL, axis, keepdims)


@fused
def count_nonzero(x: ArrayLike, /, axis: Axis = None, *, keepdims: bool = False) -> Array:
    """How many elements are not zero."""
    return sum(Array(cast(x, BOOL)), axis, keepdims=keepdims)


def _widened(x: ArrayLike, dtype: Any = None) -> tuple[Array, DType]:
    """The array as statistics are computed on it, and the dtype of their result."""
    own = common_dtype(x) if dtype is None else as_dtype(dtype)
    result = own if is_inexact(own) else FLOAT64
    return Array(cast(x, working(result))), result


def _count(x: Array, axis: Axis) -> Any:
    return math.prod(x.shape[a] for a in as_axes(axis, x.ndim))


def mean(x: ArrayLike, /, axis: Axis = None, *, dtype: Any = None, keepdims: bool = False) -> Array:
    """The arithmetic mean."""
    wide, result = _widened(x, dtype)
    return Array(cast(sum(wide, axis, keepdims=keepdims) / _count(wide, axis), result))


def _cumulative(
    op: str, x: ArrayLike, axis: int | None, dtype: Any, include_initial: bool
) -> Array:
    result = _total_dtype(x, dtype)
    value = convert(cast(x, result), working(result))
    if axis is None and value.ndim > 1:
        raise ValueError(f"a cumulative result of shape {value.shape} needs axis=")
    value = flat(value) if axis is None else value
    axis = as_axis(axis or 0, value.ndim)
    first = full(value.type.with_shape(kept_shape(value.shape, [axis])), op == "multiply")
    running = concatenate([*[first] * include_initial, Cumulative(op, axis)(value)], axis)
    return Array(convert(running, result))


def cumulative_sum(
    x: ArrayLike, /, axis: int | None = None, *, dtype: Any = None, include_initial: bool = False
) -> Array:
    """Running sums along an axis; with `include_initial`, from a first 0."""
    return _cumulative("add", x, axis, dtype, include_initial)


def cumulative_prod(
    x: ArrayLike, /, axis: int | None = None, *, dtype: Any = None, include_initial: bool = False
) -> Array:
    """Running products along an axis; with `include_initial`, from a first 1."""
    return _cumulative("multiply", x, axis, dtype, include_initial)


def diff(
    x: ArrayLike,
    /,
    n: int = 1,
    axis: int = -1,
    *,
    prepend: ArrayLike = None,
    append: ArrayLike = None,
) -> Array:
    """The differences of neighbours along an axis, taken `n` times."""
    if n < 0:
        raise ValueError(f"diff needs an order that is not negative, got {n}")
    axis = as_axis(axis, np.ndim(x))
    parts = [part for part in (prepend, x, append) if part is not None] if n else [x]
    slab = kept_shape(shape_of(x), [axis])
    y = concat([p if np.ndim(p) else broadcast_to(p, slab) for p in parts], axis)
    subtract = elementwise.not_equal if y.dtype == BOOL else elementwise.subtract
    for _ in range(builtins.min(n, capacity(shape_of(y)[axis]))):
        value, last = value_of(y), shape_of(y)[axis] - 1
        y = subtract(
            Array(crop_axis(value, axis, 1, last + 1)), Array(crop_axis(value, axis, 0, last))
        )
    return y


def _shifted(x: ArrayLike, axis: Axis) -> tuple[Array, Array, DType]:
    """The array less a finite peak, which keeps exponentials from overflowing; and that peak."""
    dtype = floating(common_dtype(x))
    wide = Array(cast(x, working(dtype)))
    real, axes = StopGradient()(value_of(elementwise.real(wide))), as_axes(axis, wide.ndim)
    peak = Array(reshape(reduce("maximum", real, axes), kept_shape(real.shape, axes)))
    peak = elementwise.where(elementary.isfinite(peak), peak, 0)
    return elementwise.subtract(wide, peak), peak, dtype


def softmax(x: ArrayLike, /, axis: Axis = -1) -> Array:
    """Exponentials, scaled to sum to 1."""
    shifted, _, dtype = _shifted(x, axis)
    weights = elementary.exp(shifted)
    return Array(cast(weights / sum(weights, axis, keepdims=True), dtype))


def logsumexp(x: ArrayLike, /, axis: Axis = None, *, keepdims: bool = False) -> Array:
    """`log(sum(exp(x)))`, without overflow."""
    shifted, peak, dtype = _shifted(x, axis)
    total = sum(elementary.exp(shifted), axis, keepdims=keepdims)
    logarithm = elementwise.flat_where_zero(total, elementary.log(total), -math.inf)
    return Array(cast(logarithm + peak.reshape(total.shape), dtype))
