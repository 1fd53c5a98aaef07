"""Making arrays. `device` is a mesh, over which the array is replicated, or a layout."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import as_dtype, floating
from gradmesh.api.lengths import symbolic
from gradmesh.api.lengths.integers import has_symbols
from gradmesh.api.lengths.symbolic import Symbolic
from gradmesh.api.operands import (
    as_integer,
    as_lengths,
    cast,
    common_dtype,
    holds_arrays,
    value_of,
    viewable,
)
from gradmesh.api.sharding.defaults import default_layout, made_by_default, placed_by_default
from gradmesh.api.sharding.relayout import relayout
from gradmesh.api.standard.compile_when_large import fused
from gradmesh.api.standard.result_order import in_order
from gradmesh.api.views.steps import Order
from gradmesh.backends.eager.execute import FUSED_SIZE, execute_together
from gradmesh.ir import FLOAT64, INDEX, Constant, NDArray, Value, current_builder
from gradmesh.layout import NO_MESH, Layout, Mesh
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.layout_constraints import LayoutLike
from gradmesh.primitives.arrays.movement import Iota, broadcast_to
from gradmesh.primitives.linalg.matrix import above_diagonal
from gradmesh.primitives.precision import working

Device = Mesh | Layout | None
ShapeLike = int | Sequence[int]


def _layout(device: Device) -> Layout:
    if not isinstance(device, Mesh | Layout):
        raise ValueError(f"device= needs a Mesh or a Layout, got {device!r}")
    return device if isinstance(device, Layout) else Layout([], device)


def made_on(device: Device, make: Callable[[], Value], computed: int = 0) -> Array:
    """An array made from nothing, of which each device computes only its shard.

    `computed` counts its elements, if they take several operations each.
    """
    if device is not None:
        with default_layout(None if device == NO_MESH else _layout(device)):
            return made_on(None, make, computed)
    if current_builder() is None and computed >= FUSED_SIZE:
        return Array(execute_together(lambda: placed_by_default(make()), "making an array", True))
    return Array(made_by_default(make))._boxed()


def _from_host(obj: Any, dtype: Any) -> Value:
    if not isinstance(obj, list | tuple):
        return value_of(obj) if dtype is None else cast(obj, dtype)
    if holds_arrays(obj):
        return value_of(obj if dtype is None else [Array(_from_host(x, dtype)) for x in obj])
    with np.errstate(over="ignore"):
        return value_of(np.asarray(obj, dtype))


def asarray(
    obj: ArrayLike, /, dtype: Any = None, *, device: Device = None, copy: bool | None = None
) -> Array:
    """An array with the given values, which is `obj` itself if nothing has to change.

    Host data is always copied, so `copy=False` refuses it.
    """
    dtype = None if dtype is None else as_dtype(dtype)
    stays = isinstance(obj, Array) and (device is None or device == obj.device)
    if stays and (dtype is None or dtype == obj.dtype):
        same: Array = obj
        if copy is False or not (copy or same._is_immutable):
            return same
        return Array(same._detached())._boxed()
    if copy is False:
        raise ValueError("asarray needs a copy for this, but got copy=False")
    value = _from_host(obj, dtype)
    if stays or (device is None and holds_arrays(obj)):
        return Array(value)._boxed()
    placed = (
        Array(placed_by_default(value))
        if device is None
        else relayout(Array(value), _layout(device))
    )
    return placed._boxed()


def rebuilt(
    values: NDArray, layout: Layout, weak: bool, is_boxed: bool = True, order: Order | None = None
) -> Array:
    x = in_order(Array(Constant.of(np.array(values), layout), weak), order)
    return x._boxed() if is_boxed else x


def astype(x: ArrayLike, dtype: Any, /, *, copy: bool = True, device: Device = None) -> Array:
    """The array in another dtype. Without `copy`, that may be the array itself."""
    if (
        not copy
        and device is None
        and isinstance(x, Array)
        and x.dtype == as_dtype(dtype)
        and not x.weak
    ):
        return x
    x = viewable(x)
    result = asarray(x, dtype, device=device, copy=True)
    result._is_boxed = not x._is_immutable
    return result


def full(
    shape: ShapeLike, fill_value: ArrayLike, dtype: Any = None, *, device: Device = None
) -> Array:
    """An array that repeats one value."""
    fill = _from_host(fill_value, None if dtype is None else as_dtype(dtype))
    lengths = as_lengths("a new array", shape)
    return made_on(device, lambda: broadcast_to(fill, lengths))


def zeros(shape: ShapeLike, dtype: Any = None, *, device: Device = None) -> Array:
    """An array of zeros."""
    return full(shape, 0.0, dtype, device=device)


def ones(shape: ShapeLike, dtype: Any = None, *, device: Device = None) -> Array:
    """An array of ones."""
    return full(shape, 1.0, dtype, device=device)


def empty(shape: ShapeLike, dtype: Any = None, *, device: Device = None) -> Array:
    """An array to be written to. It holds zeros."""
    return zeros(shape, dtype, device=device)


def full_like(
    x: ArrayLike, /, fill_value: ArrayLike, dtype: Any = None, *, device: Device = None
) -> Array:
    """An array that repeats one value, with the shape and layout of `x`."""
    model = value_of(x)
    fill = cast(fill_value, model.dtype if dtype is None else as_dtype(dtype))
    like = Array(LayoutLike()(broadcast_to(fill, model.shape), model))._boxed()
    return like if device is None else asarray(like, device=device)


def zeros_like(x: ArrayLike, /, dtype: Any = None, *, device: Device = None) -> Array:
    """Zeros with the shape and layout of `x`."""
    return full_like(x, 0, dtype, device=device)


def ones_like(x: ArrayLike, /, dtype: Any = None, *, device: Device = None) -> Array:
    """Ones with the shape and layout of `x`."""
    return full_like(x, 1, dtype, device=device)


def empty_like(x: ArrayLike, /, dtype: Any = None, *, device: Device = None) -> Array:
    """An array to be written to, with the shape and layout of `x`. It holds zeros."""
    return zeros_like(x, dtype, device=device)


def _plain(number: Any) -> Any:
    if type(number) is int or not isinstance(number, Array | np.ndarray | np.generic):
        return number
    plain: Any = as_integer if number.dtype.kind in "iu" else float
    return plain(number)


def _traced_range(first: Any, last: Any, gap: Any, dtype: Any, device: Device) -> Array:
    """`arange` between traced integers, if the trace shows how far apart they can be."""
    gap = operator.index(gap)
    count = symbolic.maximum(((last - first) * (gap // abs(gap)) + abs(gap) - 1) // abs(gap), 0)
    (count,) = as_lengths("arange", count)

    def make() -> Value:
        values = scalar.add(scalar.multiply(Iota(count)(), gap), symbolic.value(first))
        return values if dtype is None else convert(values, as_dtype(dtype))

    return made_on(device, make)


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    dtype: Any = None,
    *,
    device: Device = None,
) -> Array:
    """Evenly spaced values from `start` up to, but not including, `stop`."""
    first, last, gap = map(_plain, (0, start, step) if stop is None else (start, stop, step))
    if gap == 0:
        raise ValueError("arange needs a step that is not zero")
    if has_symbols((first, last, gap)):
        if all(isinstance(number, int | Symbolic) for number in (first, last, gap)):
            return _traced_range(first, last, gap, dtype, device)
        first, last, gap = (operator.index(x) if has_symbols(x) else x for x in (first, last, gap))
    is_whole = all(isinstance(number, int) for number in (first, last, gap))
    count = max(0, -((first - last) // gap) if is_whole else math.ceil((last - first) / gap))
    if is_whole:
        # Wrapping arithmetic is exact for every value that the result can hold.
        first, gap = ((number + 2**63) % 2**64 - 2**63 for number in (first, gap))
    else:
        gap = (first + gap) - first

    def make() -> Value:
        counts = convert(Iota(count)(), INDEX if is_whole else FLOAT64)
        values = counts if gap == 1 else scalar.multiply(counts, gap)
        values = scalar.add(values, first) if first else values
        return values if dtype is None else convert(values, as_dtype(dtype))

    return made_on(device, make, count)


def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    /,
    num: int = 50,
    *,
    dtype: Any = None,
    device: Device = None,
    endpoint: bool = True,
) -> Array:
    """`num` evenly spaced values from `start` to `stop`, which may be traced scalars."""
    (count,), own = as_lengths("linspace", num), floating(common_dtype(start, stop, 0.0))
    # As NumPy rounds, so that the same values fall on the edges of bins.
    wide = working(own)
    first, last, result = (
        cast(start, wide),
        cast(stop, wide),
        own if dtype is None else as_dtype(dtype),
    )
    if first.ndim or last.ndim:
        raise ValueError(f"linspace needs scalar ends, got shapes {first.shape} and {last.shape}")

    def make() -> Value:
        steps, intervals = Iota(count)(), symbolic.value(symbolic.maximum(count - endpoint, 1))
        gap = scalar.divide(scalar.subtract(last, first), convert(intervals, wide))
        values = scalar.add(scalar.multiply(convert(steps, wide), gap), first)
        values = scalar.where(scalar.equal(steps, intervals), last, values)
        values = scalar.where(scalar.equal(steps, 0), first, values)
        return convert(scalar.floor(values) if result.kind in "iu" else values, result)

    return made_on(device, make, count)


def _diagonal(k: ArrayLike) -> Value:
    """Any Python integer names a diagonal, if only one outside the matrix."""
    return cast(max(-(2**62), min(k, 2**62)) if type(k) is int else k, INDEX)


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    dtype: Any = None,
    *,
    device: Device = None,
) -> Array:
    """Ones on diagonal `k`, and zeros elsewhere."""
    shape = as_lengths("eye", (n_rows, n_rows if n_cols is None else n_cols))
    result, height = FLOAT64 if dtype is None else as_dtype(dtype), _diagonal(k)
    return made_on(
        device,
        lambda: convert(scalar.equal(above_diagonal(shape), height), result),
        math.prod(shape),
    )


def _triangle(what: str, x: ArrayLike, inside: Callable[[Value], Value]) -> Array:
    value = value_of(x)
    if value.ndim < 2:
        raise ValueError(f"{what} needs at least two axes, got shape {value.shape}")
    return Array(scalar.where(inside(above_diagonal(value.shape)), value, 0))


@fused
def tril(x: ArrayLike, /, k: int = 0) -> Array:
    """The matrices with zeros above diagonal `k`."""
    return _triangle("tril", x, lambda height: scalar.less_equal(height, _diagonal(k)))


@fused
def triu(x: ArrayLike, /, k: int = 0) -> Array:
    """The matrices with zeros below diagonal `k`."""
    return _triangle("triu", x, lambda height: scalar.less_equal(_diagonal(k), height))
