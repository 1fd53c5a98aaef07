"""Sums, extremes and orders along axes."""

from collections.abc import Callable
from typing import Any

import gradmesh as gm
from gradmesh import Array, nn
from gradmesh.interop.aten.table import define, rule
from gradmesh.primitives.precision import working


def _axes(x: Array, axes: Any) -> Any:
    """No axes mean all of them, and a scalar has the axis 0."""
    if not x.ndim or axes is None or axes == []:
        return None
    return axes if isinstance(axes, int) else tuple(axes)


def _reducing(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(x: Array, axes: Any = None, keeps: bool = False, dtype: Any = None) -> Any:
        x = x if dtype is None else x.astype(dtype).astype(working(dtype))
        return function(x, axis=_axes(x, axes), keepdims=keeps)

    return reduce


def _overall(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, dtype: _reducing(function)(x, dtype=dtype)


def _with_position(find: Callable[..., Any]) -> Callable[..., Any]:
    def extreme(x: Array, axis: int, keeps: bool) -> Any:
        if not x.ndim:
            return x, 0
        position = find(x, axis=axis, keepdims=True)
        both = gm.take_along_axis(x, position, axis), position
        return both if keeps else tuple(gm.squeeze(own, axis) for own in both)

    return extreme


def _along(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(x: Array, axis: int, dtype: Any = None) -> Any:
        own = gm.atleast_1d(x if dtype is None else x.astype(dtype).astype(working(dtype)))
        return function(own, axis=axis).reshape(x.shape)

    return apply


@rule("var.correction")
def _variance(x: Array, axes: Any, correction: float | None, keeps: bool) -> Any:
    ddof = 1 if correction is None else correction
    return gm.var(x.astype(working(x.dtype)), axis=_axes(x, axes), ddof=ddof, keepdims=keeps)


def _order(x: Array, axis: int, descends: bool) -> Any:
    """Positions in sorted order. Equal elements keep theirs, and NaN is the largest."""
    if not descends:
        return gm.argsort(x, axis=axis, stable=True)
    return x.shape[axis] - 1 - gm.flip(gm.argsort(gm.flip(x, axis), axis=axis, stable=True), axis)


@rule("sort.default")
def _sort(x: Array, axis: int, descends: bool) -> Any:
    if not x.ndim:
        return x, 0
    order = _order(x, axis, descends)
    return gm.take_along_axis(x, order, axis), order


@rule("topk")
def _top_k(x: Array, count: int, axis: int, largest: bool, _: bool) -> Any:
    if not x.ndim:
        return x, 0
    ranked = gm.stop_gradient(x)
    if largest and x.dtype.kind not in "biu":
        ranked = gm.where(gm.isnan(ranked), gm.inf, ranked)
    order = gm.top_k(ranked, count, axis, mode="largest" if largest else "smallest")[1]
    return gm.take_along_axis(x, order, axis), order


@rule("kthvalue")
def _kth(x: Array, rank: int, axis: int, keeps: bool) -> Any:
    def find(x: Array, axis: int, keepdims: bool) -> Array:
        return gm.take(_order(x, axis, False), [rank - 1], axis)

    return _with_position(find)(x, axis, keeps)


@rule("median.dim")
def _median(x: Array, axis: int, keeps: bool) -> Any:
    def find(x: Array, axis: int, keepdims: bool) -> Array:
        lower = gm.take(_order(x, axis, False), [(x.shape[axis] - 1) // 2], axis)
        has_nan = gm.any(x != x, axis, keepdims=True)
        return gm.where(has_nan, gm.argmax(x != x, axis, keepdims=True), lower)

    return _with_position(find)(x, axis, keeps)


@rule("median.default")
def _overall_median(x: Array) -> Any:
    """Equal elements share the derivative."""
    middle = gm.stop_gradient(found := _median(x.reshape(-1), 0, False)[0])
    if x.dtype.kind in "biu":
        return found
    ties = (x == middle) & gm.isfinite(middle)
    change = gm.sum(gm.where(ties, x - middle, 0)) / gm.maximum(gm.sum(ties), 1)
    return gm.where(gm.isfinite(middle), middle + change, found)


def _running_extreme(function: Any, x: Array, axis: int) -> Any:
    if not x.ndim:
        return x, 0
    is_record = (x == function.accumulate(gm.stop_gradient(x), axis)) | (x != x)
    places = gm.where(is_record, gm.indices(x.shape, sparse=True)[axis], 0)
    places = gm.maximum.accumulate(places, axis)
    return gm.take_along_axis(x, places, axis), places


@rule("linalg_vector_norm")
def norm(x: Array, order: float, axes: Any, keeps: bool, _: Any = None) -> Any:
    sizes, options = abs(x.astype(working(x.dtype))), {"axis": _axes(x, axes), "keepdims": keeps}
    if order in (0, 1):
        return gm.sum(sizes if order else sizes != 0, **options)
    if abs(order) == gm.inf:
        return (gm.max if order > 0 else gm.min)(sizes, **options)
    total = gm.sum(sizes * sizes if order == 2 else sizes**order, **options)
    # At 0 the derivative is 0, and not NaN.
    safe = gm.where(total == 0, 1, total)
    root = gm.sqrt(safe) if order == 2 else safe ** (1 / order)
    return gm.where(total == 0, 0 if order > 0 else gm.inf, root)


def _distances(x: Array, y: Array, order: float, *_: Any) -> Any:
    return norm(x[..., :, None, :] - y[..., None, :, :], order, -1, False)


def _truth(function: Callable[..., Any]) -> Callable[..., Any]:
    # Unlike the other reductions, these take no axes to mean none.
    return lambda x, axes=None, keeps=False: (
        x != 0 if axes == [] else _reducing(function)(x, axes, keeps)
    )


define(
    {
        "sum.default": _overall(gm.sum),
        "mean.default": _overall(gm.mean),
        "prod.default": _overall(gm.prod),
        "sum.dim_IntList": _reducing(gm.sum),
        "mean.dim": _reducing(gm.mean),
        "prod.dim_int": _reducing(gm.prod),
        "amax max.default": _reducing(gm.max),
        "amin min.default": _reducing(gm.min),
        "argmax": _reducing(gm.argmax),
        "argmin": _reducing(gm.argmin),
        "any": _truth(gm.any),
        "all": _truth(gm.all),
        "max.dim": _with_position(gm.argmax),
        "min.dim": _with_position(gm.argmin),
        "cummax": lambda x, axis: _running_extreme(gm.maximum, x, axis),
        "cummin": lambda x, axis: _running_extreme(gm.minimum, x, axis),
        "logcumsumexp": _along(gm.logaddexp.accumulate),
        "count_nonzero": _reducing(gm.count_nonzero),
        "cumsum": _along(gm.cumsum),
        "cumprod": _along(gm.cumprod),
        "_softmax": lambda x, axis, _: _along(gm.softmax)(x, axis),
        "_log_softmax": lambda x, axis, _: _along(nn.log_softmax)(x, axis),
        "sort.stable": lambda x, _, axis, descends: _sort(x, axis, descends),
        "_cdist_forward cdist": _distances,
        "_pdist_forward": lambda x, order: _distances(x, x, order)[gm.triu_indices(len(x), 1)],
    }
)
