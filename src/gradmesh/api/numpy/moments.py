"""Weighted means, covariances and correlations."""

from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.numpy import reductions
from gradmesh.api.numpy.arguments import arrayed, decided, fresh, insisted, typed
from gradmesh.api.numpy.diagonals import diagonal
from gradmesh.api.numpy.direct import direct
from gradmesh.api.numpy.shapes import atleast_2d
from gradmesh.api.operands import common_dtype
from gradmesh.api.standard import creation, elementary, elementwise, manipulation
from gradmesh.api.standard.compile_when_large import fused
from gradmesh.api.standard.result_order import follows_order
from gradmesh.api.standard.statistics import Axis
from gradmesh.ir import FLOAT64, is_inexact

__all__ = ["average", "corrcoef", "cov"]


@fused
def _weighted_sum(x: Array, weights: Array, axis: Axis, keepdims: bool) -> Array:
    return reductions.sum(x * weights, axis, keepdims=keepdims)


@follows_order
@direct
def average(
    a: ArrayLike,
    axis: Axis = None,
    weights: ArrayLike = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    """The weighted mean; if `returned`, with the sum of the weights."""
    x = arrayed(a)
    if weights is None:
        mean = reductions.mean(x, axis, keepdims=keepdims)
        total = typed(reductions.count_of(x, axis), mean.dtype)
    else:
        shares = reductions.aligned(weights, x, axis)
        dtype = common_dtype(x, shares, *([] if is_inexact(x.dtype) else [np.float64(0)]))
        shares = typed(shares, dtype)
        total = reductions.sum(shares, axis, keepdims=keepdims)
        if not isinstance(is_zero := decided(reductions.any(total == 0)), Array) and is_zero:
            raise ZeroDivisionError("Weights sum to zero, can't be normalized")
        total = insisted(total != 0, total, "Weights sum to zero, can't be normalized")
        mean = _weighted_sum(x, shares, axis, keepdims) / total
    return (mean, fresh(manipulation.broadcast_to(total, mean.shape))) if returned else mean


def _variables(m: ArrayLike, y: ArrayLike, rowvar: bool, dtype: Any) -> Array:
    """A row for each variable."""
    given = [arrayed(own) for own in (m, y) if own is not None]
    if any(own.ndim > 2 for own in given):
        raise ValueError(f"cov needs at most two axes, got shapes {[x.shape for x in given]}")
    dtype = common_dtype(*given, np.float64(0)) if dtype is None else dtype
    rows = [atleast_2d(typed(own, dtype)) for own in given]
    # NumPy takes a second matrix of one row as one variable, whatever `rowvar` says.
    turns = [given[0].ndim != 1, len(rows[-1]) != 1]
    rows = [own.T if turn and not rowvar else own for own, turn in zip(rows, turns, strict=False)]
    return rows[0] if y is None else manipulation.concat(rows)


def _weights(name: str, given: ArrayLike, count: int) -> Array:
    weights = typed(given, FLOAT64)
    if weights.shape != (count,):
        raise ValueError(f"cov needs {count} {name}, got shape {weights.shape}")
    return insisted(weights >= 0, weights, f"{name} cannot be negative")


@direct
def cov(
    m: ArrayLike,
    y: ArrayLike = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: ArrayLike = None,
    aweights: ArrayLike = None,
    *,
    dtype: Any = None,
) -> Array:
    """The covariance matrix of the rows, or without `rowvar` of the columns."""
    rows = _variables(m, y, rowvar, dtype)
    count, lost = rows.shape[1], int(not bias) if ddof is None else ddof
    if fweights is None and aweights is None:
        centred = weighted = rows - reductions.mean(rows, 1, keepdims=True)
        freedom: ArrayLike = count - lost
    else:
        ones = creation.ones(count)
        times = ones if fweights is None else _weights("fweights", fweights, count)
        times = insisted(times == elementwise.round(times), times, "fweights must be integers")
        trust = ones if aweights is None else _weights("aweights", aweights, count)
        weights = times * trust
        centred = typed(rows - average(rows, 1, weights, keepdims=True), rows.dtype)
        weighted, total = centred * weights, reductions.sum(weights)
        freedom = total - lost * reductions.sum(weights * trust) / total
    products = centred @ elementwise.conj(weighted).T
    freedom = elementwise.maximum(freedom, 0.0)
    return fresh(manipulation.squeeze(products / freedom))


@direct
def corrcoef(x: ArrayLike, y: ArrayLike = None, rowvar: bool = True, *, dtype: Any = None) -> Array:
    """Pearson's correlations of the rows, or without `rowvar` of the columns."""
    matrix = cov(x, y, rowvar, dtype=dtype)
    if not matrix.ndim:
        return matrix / matrix
    spreads = elementary.sqrt(diagonal(matrix).real)
    matrix = matrix / spreads[:, None] / spreads
    # Rounding may pass the bounds.
    real = elementwise.clip(matrix.real, -1, 1)
    return real + 1j * elementwise.clip(matrix.imag, -1, 1) if matrix.dtype.kind == "c" else real
