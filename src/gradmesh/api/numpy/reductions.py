"""Reductions and running totals, with NumPy's `out=`, `initial=` and `where=`."""

import builtins
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import as_dtype
from gradmesh.api.numpy.arguments import arrayed, differ, flat_unless, typed
from gradmesh.api.numpy.direct import direct, direct_when_small
from gradmesh.api.numpy.outputs import stored
from gradmesh.api.operands import as_array, as_axes, cast, common_dtype
from gradmesh.api.standard import elementary, elementwise, manipulation, searching, statistics
from gradmesh.api.standard.compile_when_large import fused
from gradmesh.api.standard.result_order import follows_order
from gradmesh.api.standard.statistics import Axis
from gradmesh.ir import FLOAT64, is_inexact
from gradmesh.primitives.arrays import reduction
from gradmesh.primitives.arrays.movement import reshape
from gradmesh.primitives.arrays.reduction import identity, kept_shape
from gradmesh.primitives.precision import real_dtype, working

__all__ = [
    "all", "amax", "amin", "any", "argmax", "argmin", "count_nonzero", "cumprod", "cumsum",
    "cumulative_prod", "cumulative_sum", "max", "mean", "min", "minmax", "prod", "ptp", "std",
    "sum", "var",
]  # fmt: skip


def masked(a: ArrayLike, where: ArrayLike, ignored: Any) -> ArrayLike:
    """The array, with a value that a reduction ignores outside `where`."""
    if where is True:
        return a
    if common_dtype(where).kind != "b":
        raise TypeError(f"where= needs booleans, got {common_dtype(where)}")
    chosen = manipulation.broadcast_to(where, np.shape(a))
    return elementwise.where(chosen, a, np.array(ignored, common_dtype(a)))


def _from(initial: ArrayLike, combine: Callable[..., Array], result: Array) -> Array:
    return result if initial is None else combine(Array(cast(initial, result.dtype)), result)


@follows_order
def sum(
    a: ArrayLike,
    axis: Axis = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: ArrayLike = None,
    where: ArrayLike = True,
) -> Array:
    """The sum over some axes, or all."""
    total = statistics.sum(masked(a, where, 0), axis, dtype=dtype, keepdims=keepdims)
    return stored(_from(initial, elementwise.add, total), out, "unsafe")


@follows_order
def prod(
    a: ArrayLike,
    axis: Axis = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: ArrayLike = None,
    where: ArrayLike = True,
) -> Array:
    """The product over some axes, or all."""
    total = statistics.prod(masked(a, where, 1), axis, dtype=dtype, keepdims=keepdims)
    return stored(_from(initial, elementwise.multiply, total), out, "unsafe")


def _extreme(
    op: str, a: ArrayLike, axis: Axis, keepdims: bool, initial: ArrayLike, where: ArrayLike
) -> Array:
    reduce = statistics.max if op == "maximum" else statistics.min
    if initial is None:
        if where is not True:
            raise ValueError(f"the {op} with where= needs initial=")
        return reduce(a, axis, keepdims=keepdims)
    x, ignored = as_array(a), identity(op, common_dtype(a))
    value, axes = cast(masked(x, where, ignored), working(x.dtype)), as_axes(axis, x.ndim)
    found = reduction.reduce(op, value, axes)
    best = typed(
        Array(reshape(found, kept_shape(value.shape, axes)) if keepdims else found), x.dtype
    )
    return _from(initial, elementwise.maximum if op == "maximum" else elementwise.minimum, best)


@follows_order
def max(
    a: ArrayLike,
    axis: Axis = None,
    out: Any = None,
    keepdims: bool = False,
    initial: ArrayLike = None,
    where: ArrayLike = True,
) -> Array:
    """The largest element, or NaN if there is one."""
    return stored(_extreme("maximum", a, axis, keepdims, initial, where), out, "unsafe")


@follows_order
def min(
    a: ArrayLike,
    axis: Axis = None,
    out: Any = None,
    keepdims: bool = False,
    initial: ArrayLike = None,
    where: ArrayLike = True,
) -> Array:
    """The smallest element, or NaN if there is one."""
    return stored(_extreme("minimum", a, axis, keepdims, initial, where), out, "unsafe")


amax, amin = max, min


@fused
def _both_extremes(
    a: ArrayLike, axis: Axis, keepdims: bool, starts: Any, where: ArrayLike
) -> Array:
    """As one array, so that a large one is read once."""
    pairs = zip(("minimum", "maximum"), starts, strict=True)
    return manipulation.stack([_extreme(op, a, axis, keepdims, own, where) for op, own in pairs])


@follows_order
@direct_when_small
def minmax(
    a: ArrayLike,
    axis: Axis = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
) -> tuple[Array, Array]:
    """The smallest element and the largest."""
    outs, starts = out or (None, None), initial if isinstance(initial, tuple) else (initial,) * 2
    least, most = _both_extremes(a, axis, keepdims, starts, where)
    return stored(least, outs[0], "unsafe"), stored(most, outs[1], "unsafe")


@follows_order
@direct_when_small
def ptp(a: ArrayLike, axis: Axis = None, out: Any = None, keepdims: bool = False) -> Array:
    """The largest element less the smallest."""
    least, most = minmax(a, axis, keepdims=keepdims)
    return stored(most - least, out)


@follows_order
def any(
    a: ArrayLike,
    axis: Axis = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
) -> Array:
    """Whether some element is true."""
    return stored(statistics.any(masked(a, where, False), axis, keepdims=keepdims), out)


@follows_order
def all(
    a: ArrayLike,
    axis: Axis = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
) -> Array:
    """Whether every element is true."""
    return stored(statistics.all(masked(a, where, True), axis, keepdims=keepdims), out)


@follows_order
def count_nonzero(a: ArrayLike, axis: Axis = None, *, keepdims: bool = False) -> Array:
    """How many elements are not zero."""
    return statistics.count_nonzero(a, axis, keepdims=keepdims)


@direct
def argmax(
    a: ArrayLike, axis: int | None = None, out: Any = None, *, keepdims: bool = False
) -> Array:
    """The position of the first largest element."""
    return stored(searching.argmax(a, axis, keepdims=keepdims), out)


@direct
def argmin(
    a: ArrayLike, axis: int | None = None, out: Any = None, *, keepdims: bool = False
) -> Array:
    """The position of the first smallest element."""
    return stored(searching.argmin(a, axis, keepdims=keepdims), out)


def aligned(weights: ArrayLike, x: Array, axis: Axis) -> Array:
    """Weights for all of `x`, or for the given axes, so that they broadcast against it."""
    own = arrayed(weights)
    if not differ(own, x):
        return own
    if axis is None:
        raise TypeError(f"weights of shape {own.shape} for shape {x.shape} need axis=")
    axes = as_axes(axis, x.ndim)
    if own.shape != tuple(x.shape[a] for a in axes):
        raise ValueError(f"weights of shape {own.shape} do not fit axes {axes} of shape {x.shape}")
    return manipulation.moveaxis(own[(..., *[None] * (x.ndim - own.ndim))], range(own.ndim), axes)


def count_of(x: Array, axis: Axis, keepdims: bool = False, where: ArrayLike = True) -> Any:
    if where is True:
        return x.size if axis is None else math.prod(x.shape[a] for a in as_axes(axis, x.ndim))
    counts = count_nonzero(manipulation.broadcast_to(where, x.shape), axis, keepdims=keepdims)
    return Array(cast(counts, real_dtype(x.dtype)))


def _widened(a: ArrayLike, dtype: Any) -> tuple[Array, Any]:
    """The array as statistics are computed on it, and the dtype of their result."""
    own = common_dtype(a)
    result = as_dtype(dtype) if dtype is not None else own if is_inexact(own) else FLOAT64
    if not is_inexact(result):
        return Array(cast(Array(cast(a, result)), FLOAT64)), result
    return Array(cast(a, working(result))), result


def masked_mean(a: ArrayLike, axis: Axis, dtype: Any, keepdims: bool, where: ArrayLike) -> Array:
    wide, result = _widened(a, dtype)
    total = statistics.sum(masked(wide, where, 0), axis, keepdims=keepdims)
    return Array(cast(total / count_of(wide, axis, keepdims, where), result))


@follows_order
def mean(
    a: ArrayLike,
    axis: Axis = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
) -> Array:
    """The arithmetic mean."""
    if where is True and dtype is None:
        return stored(statistics.mean(a, axis, keepdims=keepdims), out, "unsafe")
    return stored(fused(masked_mean)(a, axis, dtype, keepdims, where), out, "unsafe")


def spread(
    a: ArrayLike,
    axis: Axis,
    dtype: Any,
    lost: float,
    keepdims: bool,
    where: ArrayLike,
    centre: ArrayLike,
    is_root: bool,
) -> Array:
    """The variance over the count less `lost`, or its root."""
    wide, result = _widened(a, dtype)
    centre = masked_mean(wide, axis, None, True, where) if centre is None else centre
    centred = masked(wide - centre, where, 0)
    is_complex = wide.dtype.kind == "c"
    squares = (
        elementwise.real(centred * elementwise.conj(centred)) if is_complex else centred * centred
    )
    freedom = count_of(wide, axis, keepdims, where) - lost
    freedom = (elementwise.maximum if isinstance(freedom, Array) else builtins.max)(freedom, 0)
    variance = statistics.sum(squares, axis, keepdims=keepdims) / freedom
    return Array(cast(elementary.sqrt(variance) if is_root else variance, real_dtype(result)))


_spread = fused(spread)


def degrees_lost(ddof: float, correction: float | None) -> float:
    if ddof and correction is not None:
        raise ValueError("ddof and correction are the same thing; give one of them")
    return ddof if correction is None else correction


def _lost_or_nan(a: ArrayLike, axis: Axis, ddof: float, correction: float | None) -> float:
    """With no freedom left, the array API's spelling gives NaN where NumPy's gives infinity."""
    lost = degrees_lost(ddof, correction)
    count = math.inf if correction is None else count_of(arrayed(a), axis)
    return math.nan if not isinstance(count, Array) and count <= lost else lost


@follows_order
@direct_when_small
def var(
    a: ArrayLike,
    axis: Axis = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
    mean: ArrayLike = None,
    correction: float | None = None,
) -> Array:
    """The variance, over the count less `ddof`, which the array API calls `correction`."""
    lost = _lost_or_nan(a, axis, ddof, correction)
    return stored(_spread(a, axis, dtype, lost, keepdims, where, mean, False), out, "unsafe")


@follows_order
@direct_when_small
def std(
    a: ArrayLike,
    axis: Axis = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
    mean: ArrayLike = None,
    correction: float | None = None,
) -> Array:
    """The square root of `var`."""
    lost = _lost_or_nan(a, axis, ddof, correction)
    return stored(_spread(a, axis, dtype, lost, keepdims, where, mean, True), out, "unsafe")


@follows_order
def cumulative_sum(
    x: ArrayLike,
    /,
    axis: int | None = None,
    *,
    dtype: Any = None,
    out: Any = None,
    include_initial: bool = False,
) -> Array:
    """Running sums along an axis; with `include_initial`, from a first 0."""
    totals = statistics.cumulative_sum(x, axis, dtype=dtype, include_initial=include_initial)
    return stored(totals, out, "unsafe")


@follows_order
def cumulative_prod(
    x: ArrayLike,
    /,
    axis: int | None = None,
    *,
    dtype: Any = None,
    out: Any = None,
    include_initial: bool = False,
) -> Array:
    """Running products along an axis; with `include_initial`, from a first 1."""
    totals = statistics.cumulative_prod(x, axis, dtype=dtype, include_initial=include_initial)
    return stored(totals, out, "unsafe")


@follows_order
@direct_when_small
def cumsum(a: ArrayLike, axis: int | None = None, dtype: Any = None, out: Any = None) -> Array:
    """Running sums along an axis, or over all elements."""
    return cumulative_sum(flat_unless(axis, a), axis, dtype=dtype, out=out)


@follows_order
@direct_when_small
def cumprod(a: ArrayLike, axis: int | None = None, dtype: Any = None, out: Any = None) -> Array:
    """Running products along an axis, or over all elements."""
    return cumulative_prod(flat_unless(axis, a), axis, dtype=dtype, out=out)
