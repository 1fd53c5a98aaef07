"""Making arrays. `device` is a mesh, over which the array is replicated, or a layout."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import as_dtype, floating
from gradmesh.api.numpy.arithmetic import typed
from gradmesh.api.operands import as_lengths, as_shape, common_dtype
from gradmesh.api.standard import creation, elementary, elementwise, manipulation
from gradmesh.api.standard.creation import Device, ShapeLike
from gradmesh.ir import FLOAT64

__all__ = [
    "arange", "array", "asanyarray", "asarray", "asarray_chkfinite", "ascontiguousarray",
    "asfortranarray", "copy", "empty", "empty_like", "eye", "frombuffer", "fromfunction",
    "fromiter", "full", "full_like", "geomspace", "identity", "indices", "linspace", "logspace",
    "meshgrid", "ones", "ones_like", "require", "tri", "zeros", "zeros_like",
]  # fmt: skip


def in_order(x: Array, order: str | None) -> Array:
    """A new array, whose `ravel` and `reshape` give views where they would in NumPy."""
    if order not in (None, "C", "F", "A", "K"):
        raise ValueError(f"order needs 'C', 'F', 'A' or 'K', got {order!r}")
    return x.T.copy().T if order == "F" and x.ndim > 1 else x


def asarray(
    a: ArrayLike,
    dtype: Any = None,
    order: str | None = None,
    *,
    device: Device = None,
    copy: bool | None = None,
    like: Any = None,
) -> Array:
    """An array with the given values. Host data is always copied, so `copy=False` refuses it."""
    x = creation.asarray(a, dtype, device=device, copy=copy)
    return x if order is None else _ordered(x, order)


def _ordered(x: Array, order: str) -> Array:
    return in_order(x, order)


asanyarray = asarray


def array(
    object: ArrayLike,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: str | None = "K",
    subok: bool = False,
    ndmin: int = 0,
    like: Any = None,
    device: Device = None,
) -> Array:
    """A new array with the given values."""
    x = asarray(object, dtype, order, device=device, copy=copy)
    return x.reshape((1,) * (ndmin - x.ndim) + x.shape) if ndmin > x.ndim else x


def copy(a: ArrayLike, order: str = "K", subok: bool = False) -> Array:
    """A copy, which shares nothing with `a`."""
    return array(a, order=order)


def asarray_chkfinite(a: ArrayLike, dtype: Any = None, order: str | None = None) -> Array:
    """`asarray`, for values that are all finite."""
    x = asarray(a, dtype, order)
    if not elementary.isfinite(x).all():
        raise ValueError("array must not contain infs or NaNs")
    return x


def ascontiguousarray(a: ArrayLike, dtype: Any = None, *, like: Any = None) -> Array:
    """The array in row-major order, with at least one axis."""
    return array(a, dtype, copy=None, order="C", ndmin=1)


def asfortranarray(a: ArrayLike, dtype: Any = None, *, like: Any = None) -> Array:
    """The array in column-major order, with at least one axis."""
    return array(a, dtype, copy=None, order="F", ndmin=1)


def require(
    a: ArrayLike, dtype: Any = None, requirements: Iterable[str] | None = None, *, like: Any = None
) -> Array:
    """The array, copied unless it meets NumPy's requirements, such as `"C"` and `"W"`."""
    flags = {name[0].upper() for name in requirements or () if name.upper() != "CONTIGUOUS"}
    order = (
        "F" if "F" in flags else "C" if (requirements and flags <= {"C"}) or "C" in flags else None
    )
    return array(a, dtype, copy=True if "O" in flags else None, order=order)


def full(
    shape: ShapeLike,
    fill_value: ArrayLike,
    dtype: Any = None,
    order: str = "C",
    *,
    device: Device = None,
    like: Any = None,
) -> Array:
    """An array that repeats one value."""
    return in_order(creation.full(shape, fill_value, dtype, device=device), order)


def zeros(
    shape: ShapeLike,
    dtype: Any = None,
    order: str = "C",
    *,
    device: Device = None,
    like: Any = None,
) -> Array:
    """An array of zeros."""
    return full(shape, 0.0, dtype, order, device=device)


def ones(
    shape: ShapeLike,
    dtype: Any = None,
    order: str = "C",
    *,
    device: Device = None,
    like: Any = None,
) -> Array:
    """An array of ones."""
    return full(shape, 1.0, dtype, order, device=device)


def empty(
    shape: ShapeLike,
    dtype: Any = None,
    order: str = "C",
    *,
    device: Device = None,
    like: Any = None,
) -> Array:
    """An array to be written to. It holds zeros."""
    return zeros(shape, dtype, order, device=device)


def full_like(
    a: ArrayLike,
    fill_value: ArrayLike,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: ShapeLike | None = None,
    *,
    device: Device = None,
) -> Array:
    """An array that repeats one value, with the shape and layout of `a`."""
    if shape is None:
        return in_order(creation.full_like(a, fill_value, dtype, device=device), order)
    return full(
        shape, fill_value, common_dtype(a) if dtype is None else dtype, order, device=device
    )


def zeros_like(
    a: ArrayLike,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: ShapeLike | None = None,
    *,
    device: Device = None,
) -> Array:
    """Zeros with the shape and layout of `a`."""
    return full_like(a, 0, dtype, order, subok, shape, device=device)


def ones_like(
    a: ArrayLike,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: ShapeLike | None = None,
    *,
    device: Device = None,
) -> Array:
    """Ones with the shape and layout of `a`."""
    return full_like(a, 1, dtype, order, subok, shape, device=device)


def empty_like(
    prototype: ArrayLike,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: ShapeLike | None = None,
    *,
    device: Device = None,
) -> Array:
    """An array to be written to, with the shape and layout of `prototype`. It holds zeros."""
    return zeros_like(prototype, dtype, order, subok, shape, device=device)


def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: Any = None,
    order: str = "C",
    *,
    device: Device = None,
    like: Any = None,
) -> Array:
    """Ones on diagonal `k`, and zeros elsewhere."""
    return in_order(creation.eye(N, M, k, dtype, device=device), order)


def identity(n: int, dtype: Any = None, *, like: Any = None) -> Array:
    """The identity matrix."""
    return eye(n, dtype=dtype)


def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = None, *, like: Any = None) -> Array:
    """Ones on and below diagonal `k`, and zeros above it."""
    rows, columns = as_lengths("tri", (N, N if M is None else M))
    return typed(arange(columns) - k <= arange(rows)[:, None], as_dtype(dtype))


def arange(
    start: float | None = None,
    stop: float | None = None,
    step: float | None = 1,
    dtype: Any = None,
    *,
    device: Device = None,
    like: Any = None,
) -> Array:
    """Evenly spaced values from `start` up to, but not including, `stop`."""
    if start is None and stop is None:
        raise TypeError("arange needs a stop")
    first, gap = 0 if start is None else start, 1 if step is None else step
    return creation.arange(first, stop, gap, dtype, device=device)


def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Device = None,
) -> Any:
    """`num` evenly spaced values from `start` to `stop`, which may be traced, or arrays."""
    (count,) = as_lengths("linspace", num)
    intervals, own = count - bool(endpoint), floating(common_dtype(start, stop, 0.0))
    if np.ndim(start) or np.ndim(stop):
        first, last = manipulation.broadcast_arrays(typed(start, own), typed(stop, own))
        steps = creation.arange(count).reshape(count, *[1] * first.ndim)
        values = typed(steps, own) * ((last - first) / max(1, intervals)) + first
        values = elementwise.where(steps == max(1, intervals), last, values)
        values = _finished(manipulation.moveaxis(values, 0, axis), dtype)
        values = creation.asarray(values, device=device)
    else:
        values = creation.linspace(
            start, stop, count, dtype=dtype, device=device, endpoint=endpoint
        )
    if not retstep:
        return values
    if not isinstance(start, Array) and not isinstance(stop, Array):
        # A plain number stays known inside compiled code.
        return values, np.subtract(
            stop, start, dtype=own
        ) / intervals if intervals > 0 else math.nan
    return values, (typed(stop, own) - start) / intervals if intervals > 0 else math.nan


def _finished(values: Array, dtype: Any) -> Array:
    dtype = values.dtype if dtype is None else as_dtype(dtype)
    return typed(elementwise.floor(values) if dtype.kind in "iu" else values, dtype)


def logspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    base: ArrayLike = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Array:
    """The powers of `base` with evenly spaced exponents."""
    if np.ndim(base):
        start, stop, base = manipulation.broadcast_arrays(start, stop, base)
        base = manipulation.expand_dims(base, axis)
    powers = elementwise.pow(base, linspace(start, stop, num, endpoint, axis=axis))
    return powers if dtype is None else typed(powers, dtype)


def geomspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    dtype: Any = None,
    axis: int = 0,
) -> Array:
    """`num` values from `start` to `stop`, each the same multiple of the one before."""
    if any(not isinstance(end, Array) and not np.all(end) for end in (start, stop)):
        raise ValueError("a geometric sequence cannot include zero")
    wide = np.result_type(floating(common_dtype(start, stop, 0.0)), FLOAT64)
    wide = wide if dtype is None else np.result_type(wide, as_dtype(dtype))
    first, last = manipulation.broadcast_arrays(typed(start, wide), typed(stop, wide))
    turn = elementwise.sign(first)
    low, high = (elementary.log10(end / turn) for end in (first, last))
    values = turn * logspace(low, high, num, endpoint)
    steps = creation.arange(len(values)).reshape(len(values), *[1] * first.ndim)
    values = elementwise.where(steps == len(values) - 1, last, values) if endpoint else values
    values = manipulation.moveaxis(elementwise.where(steps == 0, first, values), 0, axis)
    return typed(values, wide if dtype is None else dtype)


def meshgrid(
    *xi: ArrayLike, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> tuple[Array, ...]:
    """Each vector repeated along the axes of the others. `"xy"` swaps the first two axes."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid needs the indexing 'xy' or 'ij', got {indexing!r}")
    axes = list(range(len(xi)))
    axes[:2] = axes[1::-1] if indexing == "xy" else axes[:2]
    lines = [
        manipulation.reshape(x, [-1 if a == axis else 1 for a in range(len(axes))])
        for x, axis in zip(xi, axes, strict=True)
    ]
    grids = lines if sparse else manipulation.broadcast_arrays(*lines)
    return tuple(grid.copy() if copy else grid for grid in grids)


def indices(dimensions: Sequence[int], dtype: Any = int, sparse: bool = False) -> Any:
    """For each axis of a shape, the positions along it."""
    lines = [arange(length, dtype=dtype) for length in as_shape(dimensions)]
    grids = meshgrid(*lines, sparse=sparse, indexing="ij")
    return grids if sparse else manipulation.stack(grids) if grids else zeros(0, dtype)


def fromfunction(
    function: Callable[..., Any],
    shape: Sequence[int],
    *,
    dtype: Any = float,
    like: Any = None,
    **kwargs: Any,
) -> Any:
    """The function of the positions along each axis."""
    lines = [arange(operator.index(length), dtype=dtype) for length in shape]
    return function(*meshgrid(*lines, indexing="ij"), **kwargs)


def fromiter(iter: Iterable[Any], dtype: Any, count: int = -1, *, like: Any = None) -> Array:
    """A vector of an iterator's numbers."""
    return asarray(np.fromiter(iter, dtype, count))


def frombuffer(
    buffer: Any, dtype: Any = float, count: int = -1, offset: int = 0, *, like: Any = None
) -> Array:
    """A vector with a copy of a buffer's bytes."""
    return asarray(np.frombuffer(buffer, dtype, count, offset))
