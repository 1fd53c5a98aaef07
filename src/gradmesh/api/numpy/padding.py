"""`pad`, with the modes that compute their margins."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import Unsupported
from gradmesh.api.numpy import quantiles, ranges, reductions
from gradmesh.api.numpy.arguments import along, arrayed, cut, fresh, one_of, typed
from gradmesh.api.numpy.direct import SMALL, by_numpy
from gradmesh.api.numpy.orders import keeps_column_major
from gradmesh.api.sharding.relayout import on_host
from gradmesh.api.standard import elementwise, manipulation
from gradmesh.ir import is_inexact

__all__ = ["pad"]

_STATISTICS: dict[str, Any] = {
    "maximum": reductions.max,
    "minimum": reductions.min,
    "mean": reductions.mean,
    "median": quantiles.median,
}
# The one option that each mode takes.
_OPTIONS = {
    "constant": "constant_values",
    "linear_ramp": "end_values",
    **dict.fromkeys(_STATISTICS, "stat_length"),
    **dict.fromkeys(["reflect", "symmetric"], "reflect_type"),
    **dict.fromkeys(["edge", "wrap", "empty"]),
}


def _widths(pad_width: Any, ndim: int) -> Any:
    if not isinstance(pad_width, dict):
        widths = np.broadcast_to(on_host("pad", pad_width), (ndim, 2))
    else:
        widths = np.zeros((ndim, 2), int)
        for axis, pair in pad_width.items():
            widths[axis] = pair
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ValueError(f"pad needs non-negative integers as widths, got {pad_width}")
    return widths


def _ramp(x: Array, axis: int, width: int, end: Array) -> Any:
    return ranges.linspace(end, x[along(axis, 0)], width, False, dtype=x.dtype, axis=axis)


def _statistic(x: Array, axis: int, width: int, mode: str, count: Any) -> Array:
    value = _STATISTICS[mode](cut(x, axis, 0, count), axis, keepdims=True)
    value = typed(value if is_inexact(x.dtype) else elementwise.round(value), x.dtype)
    return manipulation.repeat(value, width, axis)


def _odd_runs(x: Array, axis: int, width: int, skip: int) -> Iterator[Array]:
    """From the edge outwards, each run turned half round about the end of the one before."""
    period = x.shape[axis] - skip
    for done in range(0, width, period):
        edge = cut(x, axis, 0, 1)
        run = 2 * edge - cut(x, axis, skip, skip + min(period, width - done))
        yield run
        x = manipulation.concat([manipulation.flip(run, axis), edge], axis)


def _margin(x: Array, axis: int, width: int, mode: str, option: Any) -> Any:
    """What goes before the start of an axis."""
    if mode == "linear_ramp":
        return _ramp(x, axis, width, option)
    if mode in _STATISTICS:
        return _statistic(x, axis, width, mode, option)
    if x.shape[axis] == 1:
        return manipulation.repeat(x, width, axis)
    runs = list(_odd_runs(x, axis, width, int(mode == "reflect")))
    return manipulation.flip(manipulation.concat(runs, axis), axis)


@keeps_column_major
def pad(array: ArrayLike, pad_width: Any, mode: str = "constant", **kwargs: Any) -> Array:
    """Extend the array at both ends of each axis, in any of NumPy's named modes."""
    if mode == "constant" and type(pad_width) is int and not kwargs:
        return manipulation.pad(arrayed(array), pad_width)
    found: Array = by_numpy(np.pad, (array, pad_width, mode), kwargs, SMALL)
    if found is not NotImplemented:
        return found
    if callable(mode):
        raise Unsupported("pad needs a named mode")
    one_of("pad's mode=", mode, *_OPTIONS)
    if unknown := kwargs.keys() - {_OPTIONS[mode]}:
        raise ValueError(f"pad's mode {mode!r} does not take {unknown}")
    x = arrayed(array)
    widths = _widths(pad_width, x.ndim)
    if mode in ("constant", "empty"):
        return manipulation.pad(x, widths, **kwargs)
    if mode in manipulation.PAD_MODES and kwargs.get("reflect_type") != "odd":
        return manipulation.pad(x, widths, mode)
    options: Any = np.broadcast_to(kwargs.get("stat_length"), widths.shape)  # type: ignore[arg-type]
    if mode == "linear_ramp":
        options = manipulation.broadcast_to(kwargs.get("end_values", 0), widths.shape)
    for axis, (before, after) in enumerate(widths.tolist()):
        parts = [x]
        if before:
            parts.insert(0, _margin(x, axis, before, mode, options[axis, 0]))
        if after:
            margin = _margin(manipulation.flip(x, axis), axis, after, mode, options[axis, 1])
            parts.append(manipulation.flip(margin, axis))
        x = manipulation.concat(parts, axis)
    return fresh(x)
