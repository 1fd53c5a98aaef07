"""Differences, integrals and interpolation of sampled functions."""

import math
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.numpy.arguments import (
    arrayed,
    cut,
    differ,
    flat,
    fresh,
    inexact,
    insisted,
    is_empty,
    is_known,
    lined_up,
    typed,
)
from gradmesh.api.numpy.direct import direct, direct_when_small
from gradmesh.api.numpy.outputs import require_cast
from gradmesh.api.operands import as_axes, as_axis, common_dtype
from gradmesh.api.standard import elementwise, indexing, manipulation, searching, statistics
from gradmesh.api.standard.compile_when_large import fused
from gradmesh.api.standard.elementwise import where
from gradmesh.api.standard.result_order import follows_order
from gradmesh.api.standard.statistics import Axis
from gradmesh.ir import FLOAT64

__all__ = ["diff", "ediff1d", "gradient", "interp", "trapezoid", "unwrap"]


@follows_order
@direct_when_small
def diff(
    a: ArrayLike, n: int = 1, axis: int = -1, prepend: ArrayLike = None, append: ArrayLike = None
) -> Array:
    """The differences of neighbours along an axis, taken `n` times."""
    if not n:
        return arrayed(a)
    return statistics.diff(a, n, axis, prepend=prepend, append=append)


@direct
def ediff1d(ary: ArrayLike, to_end: ArrayLike = None, to_begin: ArrayLike = None) -> Array:
    """The differences of neighbours in row-major order, between any further values."""
    x = flat(ary)
    parts = [part for part in (to_begin, x[1:] - x[:-1], to_end) if part is not None]
    for part in parts:
        require_cast(part, x.dtype, "same_kind")
    return manipulation.concat([typed(part, x.dtype) for part in parts], None)


def _end_slope(f: Array, axis: int, near: Any, far: Any, order: int) -> Any:
    """At the first sample, from the gaps to the second and from there to the third."""
    first, second, third = (cut(f, axis, start, start + 1) for start in range(3))
    slope = (second - first) / near
    return slope if order == 1 else slope + (slope - (third - second) / far) * (near / (near + far))


@fused
def _slopes(f: Array, axis: int, spacing: ArrayLike, order: int) -> Array:
    length, dtype = f.shape[axis], inexact(f)
    if isinstance(length, Array):
        f = insisted(length > order, f, f"gradient needs at least {order + 1} samples")
    elif length <= order:
        raise ValueError(f"gradient needs at least {order + 1} samples, got shape {f.shape}")
    f = typed(f, dtype)
    before, at, after = cut(f, axis, 0, -2), cut(f, axis, 1, -1), cut(f, axis, 2, None)
    if not np.ndim(spacing):
        inner, ends = (after - before) / (2.0 * spacing), [spacing] * 4
    elif np.ndim(spacing) == 1 and (not is_known(length) or np.shape(spacing) == (length,)):
        gaps = diff(typed(spacing, inexact(spacing)))
        left, right = (lined_up(own, axis, f.ndim) for own in (gaps[:-1], gaps[1:]))
        inner = ((at - before) * (right / left) + (after - at) * (left / right)) / (left + right)
        ends = [gaps[0], gaps[order - 1], gaps[-1], gaps[-order]]
    else:
        raise ValueError(
            f"gradient needs one spacing or {length} positions, got {np.shape(spacing)}"
        )
    first = _end_slope(f, axis, ends[0], ends[1], order)
    last = -_end_slope(
        manipulation.flip(cut(f, axis, -3, None), axis), axis, ends[2], ends[3], order
    )
    return manipulation.concat([typed(part, dtype) for part in (first, inner, last)], axis)


@follows_order
@direct
def gradient(f: ArrayLike, *varargs: ArrayLike, axis: Axis = None, edge_order: int = 1) -> Any:
    """Slopes along each axis by central differences, given its spacing or its positions."""
    samples = arrayed(f)
    axes, spacings = as_axes(axis, samples.ndim), varargs or (1.0,)
    spacings = spacings * len(axes) if len(spacings) == 1 and not np.ndim(spacings[0]) else spacings
    if len(spacings) != len(axes):
        raise TypeError(f"gradient needs one spacing, or one for each of {len(axes)} axes")
    if edge_order not in (1, 2):
        raise ValueError(f"gradient needs an edge_order of 1 or 2, got {edge_order}")
    found = [
        _slopes(samples, own, gap, edge_order) for own, gap in zip(axes, spacings, strict=True)
    ]
    return found[0] if len(found) == 1 else tuple(found)


@follows_order
@direct
@fused
def trapezoid(y: ArrayLike, x: ArrayLike = None, dx: ArrayLike = 1.0, axis: int = -1) -> Array:
    """The integral along an axis by the trapezoidal rule, at positions `x` or at a spacing `dx`."""
    heights = arrayed(y)
    own = as_axis(axis, heights.ndim)
    if x is not None:
        dx = lined_up(diff(x), own, heights.ndim) if np.ndim(x) == 1 else diff(x, axis=axis)
    sums = cut(heights, own, 1, None) + cut(heights, own, 0, -1)
    return statistics.sum(sums * dx / 2.0, axis)


@fused
def _between(x: Array, xp: Array, fp: Array, left: ArrayLike, right: ArrayLike) -> Array:
    """The line through the two knots around each `x`."""
    passed = searching.searchsorted(xp, x, "right")
    lower = elementwise.clip(passed - 1, 0, elementwise.maximum(xp.size - 2, 0))
    upper = elementwise.minimum(lower + 1, xp.size - 1)
    x0, x1, y0, y1 = (indexing.take(knots, own) for knots in (xp, fp) for own in (lower, upper))
    slope = (y1 - y0) / where(x1 == x0, 1, x1 - x0)
    line = slope * (x - x0) + y0
    # Beside an infinite value, the line from the other end may still be a number.
    other = where(x == x0, y0, where(y0 == y1, y0, slope * (x - x1) + y1))
    line = where(x == xp[-1], fp[-1], where((line != line) & (x == x), other, line))
    return where(x < xp[0], left, where(x > xp[-1], right, line))


@direct
def interp(
    x: ArrayLike,
    xp: ArrayLike,
    fp: ArrayLike,
    left: ArrayLike = None,
    right: ArrayLike = None,
    period: ArrayLike = None,
) -> Array:
    """The piecewise linear function through the points `(xp, fp)`, at `x`. `xp` must increase."""
    dtype = np.dtype(complex if common_dtype(fp).kind == "c" else float)
    x, xp, fp = typed(x, FLOAT64), typed(xp, FLOAT64), typed(fp, dtype)
    if xp.ndim != 1 or differ(xp, fp) or is_empty(xp):
        raise ValueError(f"interp needs two vectors of one length, got {xp.shape} and {fp.shape}")
    if period is not None:
        if not isinstance(period, Array) and period == 0:
            raise ValueError("interp needs a period that is not zero")
        x, xp, left, right = x % abs(period), xp % abs(period), None, None
        order = manipulation.pad(searching.argsort(xp), 1, "wrap")
        turns = np.r_[-1, np.zeros(len(xp)), 1]
        xp, fp = xp[order] + turns * abs(period), fp[order]
    ends = (
        typed(fp[0] if left is None else left, dtype),
        typed(fp[-1] if right is None else right, dtype),
    )
    return _between(x, xp, fp, *ends)


@follows_order
@direct
@fused
def unwrap(
    p: ArrayLike, discont: ArrayLike = None, axis: int = -1, *, period: ArrayLike = 2 * math.pi
) -> Array:
    """The signal, with whole periods added so that no step along an axis is over half of one."""
    x = typed(p, dtype := common_dtype(arrayed(p), period))
    axis, is_whole = as_axis(axis, x.ndim), dtype.kind in "iu"
    steps, half = diff(x, axis=axis), period // 2 if is_whole else period / 2
    short = (steps + half) % period - half
    is_tie = (short == -half) & (steps > 0) & (period % 2 == 0 if is_whole else True)
    is_small = abs(steps) < (period / 2 if discont is None else discont)
    jumps = where(is_small, 0, where(is_tie, half, short) - steps)
    offsets = statistics.cumulative_sum(jumps, axis, dtype=dtype, include_initial=True)
    return fresh(x + offsets)
