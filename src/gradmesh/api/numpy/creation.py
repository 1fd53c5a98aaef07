"""Making arrays. `device` is a mesh, over which the array is replicated, or a layout."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import as_dtype
from gradmesh.api.numpy.arguments import insisted, is_known, typed
from gradmesh.api.numpy.orders import laid_out, with_order
from gradmesh.api.operands import as_lengths, common_dtype, holds_arrays
from gradmesh.api.standard import creation, elementary
from gradmesh.api.standard.compile_when_large import made_together
from gradmesh.api.standard.creation import Device, ShapeLike

__all__ = [
    "array", "asanyarray", "asarray", "asarray_chkfinite", "ascontiguousarray", "asfortranarray",
    "astype", "copy", "empty", "empty_like", "eye", "frombuffer", "fromiter", "full", "full_like",
    "identity", "ones", "ones_like", "require", "tri", "zeros", "zeros_like",
]  # fmt: skip


def astype(x: ArrayLike, dtype: Any, /, *, copy: bool = True, device: Device = None) -> Array:
    """The array in another dtype. Without `copy`, that may be the array itself."""
    result = creation.astype(x, dtype, copy=copy, device=device)
    return result if result is x else laid_out(result, "K", x)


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
    if x is not a:
        return laid_out(x, order, a)
    ordered = with_order(x, order)
    if copy is False and ordered is not x:
        raise ValueError(f"asarray needs a copy for order={order!r}, but got copy=False")
    return ordered


asanyarray = asarray


def array(
    object: ArrayLike,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: str | None = "K",
    subok: bool = False,
    ndmin: int = 0,
    ndmax: int = 0,
    like: Any = None,
    device: Device = None,
) -> Array:
    """A new array with the given values."""
    x = asarray(object, dtype, order, device=device, copy=copy)
    if 0 < ndmax < x.ndim:
        raise ValueError(f"array got {x.ndim} axes, more than ndmax={ndmax}")
    return x[(None,) * (ndmin - x.ndim)] if ndmin > x.ndim else x


def copy(a: ArrayLike, order: str = "K", subok: bool = False) -> Array:
    """A copy, which shares nothing with `a`."""
    return array(a, order=order)


def asarray_chkfinite(a: ArrayLike, dtype: Any = None, order: str | None = None) -> Array:
    """`asarray`, for values that are all finite."""
    x = asarray(a, dtype, order)
    checked = insisted(elementary.isfinite(x), x, "array must not contain infs or NaNs")
    return x if is_known(x) else checked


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
    flags = {name[0].upper() for name in requirements or ()}
    x = asarray(a, dtype, "F" if "F" in flags else "C" if "C" in flags else None)
    is_short = ("O" in flags and x.base is not None) or ("W" in flags and not x.flags.writeable)
    return copy(x) if is_short else x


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
    x = creation.full(shape, fill_value, dtype, device=device)
    return x if order == "C" else laid_out(x, order)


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
        return laid_out(creation.full_like(a, fill_value, dtype, device=device), order, a)
    dtype = common_dtype(a) if dtype is None else dtype
    return laid_out(full(shape, fill_value, dtype, device=device), order, a)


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
    return laid_out(creation.eye(N, M, k, dtype, device=device), order)


def identity(n: int, dtype: Any = None, *, like: Any = None) -> Array:
    """The identity matrix."""
    return eye(n, dtype=dtype)


def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = None, *, like: Any = None) -> Array:
    """Ones on and below diagonal `k`, and zeros above it."""
    rows, columns = as_lengths("tri", (N, N if M is None else M))

    def make() -> Array:
        return typed(
            creation.arange(columns) - k <= creation.arange(rows)[:, None], as_dtype(dtype)
        )

    return made_together(rows * columns, make)


def fromiter(iter: Iterable[Any], dtype: Any, count: int = -1, *, like: Any = None) -> Array:
    """A vector of an iterator's numbers."""
    items = list(itertools.islice(iter, None if count < 0 else count))
    if len(items) < count:
        raise ValueError(f"fromiter needs {count} items, got {len(items)}")
    return asarray(items, dtype) if holds_arrays(items) else asarray(np.fromiter(items, dtype))


def frombuffer(
    buffer: Any, dtype: Any = float, count: int = -1, offset: int = 0, *, like: Any = None
) -> Array:
    """A vector with a copy of a buffer's bytes."""
    return asarray(np.frombuffer(buffer, dtype, count, offset))
