"""Rearranging one array. What is a view in NumPy is a view here."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.numpy.arguments import arrayed, flat, fresh, one_of
from gradmesh.api.numpy.direct import direct_when_small
from gradmesh.api.numpy.orders import resolved
from gradmesh.api.operands import as_axes, as_axis, as_lengths, as_shape, read_only, value_of
from gradmesh.api.standard import creation, elementwise, indexing, manipulation, products
from gradmesh.api.standard.compile_when_large import fused
from gradmesh.api.standard.manipulation import Axes
from gradmesh.api.standard.result_order import follows_order
from gradmesh.ir import Value

__all__ = [
    "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_arrays", "broadcast_shapes",
    "broadcast_to", "expand_dims", "flip", "fliplr", "flipud", "imag", "matrix_transpose",
    "moveaxis", "permute_dims", "ravel", "real", "repeat", "reshape", "resize", "roll", "rollaxis",
    "rot90", "squeeze", "swapaxes", "tile", "transpose", "unstack",
]  # fmt: skip

# Windows up to this long are stacked slices, which fuse, and on a split axis move only halos.
_SHORT_WINDOW = 32

broadcast_shapes = manipulation.broadcast_shapes
matrix_transpose = products.matrix_transpose
unstack = manipulation.unstack


def reshape(a: ArrayLike, /, shape: Axes, order: str = "C", *, copy: bool | None = None) -> Array:
    """The same elements in another shape, of which one length may be -1."""
    if order != "C":
        one_of("reshape's order=", order, None, *"CFAcfa")
        if resolved(a := arrayed(a), order) == "F":
            return manipulation.reshape(a.T, as_shape(shape)[::-1], copy=copy).T
    return manipulation.reshape(a, shape, copy=copy)


def ravel(a: ArrayLike, order: str = "C") -> Array:
    """The elements along one axis: a view if they lie side by side in that order, else a copy."""
    x = arrayed(a)
    if order == "K":
        strides = x._as_view().strides
        return manipulation.ravel(
            transpose(x, sorted(range(x.ndim), key=lambda axis: -abs(strides[axis])))
        )
    return manipulation.ravel(x.T if resolved(x, order) == "F" else x)


def transpose(a: ArrayLike, axes: Sequence[int] | None = None) -> Array:
    """A view with the axes in another order; by default, reversed."""
    x = arrayed(a)
    return manipulation.permute_dims(x, range(x.ndim)[::-1] if axes is None else as_shape(axes))


permute_dims = transpose


def moveaxis(a: ArrayLike, source: Axes, destination: Axes) -> Array:
    """A view with some axes moved, and the others in their order."""
    return manipulation.moveaxis(a, source, destination)


def swapaxes(a: ArrayLike, axis1: int, axis2: int) -> Array:
    """A view with two axes exchanged."""
    x = arrayed(a)
    order, first, second = list(range(x.ndim)), as_axis(axis1, x.ndim), as_axis(axis2, x.ndim)
    order[first], order[second] = second, first
    return transpose(x, order)


def rollaxis(a: ArrayLike, axis: int, start: int = 0) -> Array:
    """A view with one axis moved to just before axis `start`."""
    x = arrayed(a)
    source = as_axis(axis, x.ndim)
    before = start if start == x.ndim else as_axis(start, x.ndim)
    return moveaxis(x, source, before - (source < before))


def expand_dims(a: ArrayLike, axis: Axes = 0) -> Array:
    """A view with new axes of length 1, at these positions of the result."""
    return manipulation.expand_dims(a, axis)


def squeeze(a: ArrayLike, axis: Axes | None = None) -> Array:
    """A view without these axes of length 1, or all such."""
    return manipulation.squeeze(a, axis)


def _at_least(arrays: Sequence[ArrayLike], *keys: Any) -> Any:
    """`keys` adds the missing axes to an array with none, one, and so on."""
    found = [x[keys[x.ndim]] if x.ndim < len(keys) else x for x in map(arrayed, arrays)]
    return found[0] if len(found) == 1 else tuple(found)


def atleast_1d(*arys: ArrayLike) -> Any:
    """Each array, with one axis if it has none."""
    return _at_least(arys, None)


def atleast_2d(*arys: ArrayLike) -> Any:
    """Each array, with at least two axes. A vector becomes a row."""
    return _at_least(arys, (None, None), None)


def atleast_3d(*arys: ArrayLike) -> Any:
    """Each array, with at least three axes. A vector gets the shape `(1, n, 1)`."""
    return _at_least(arys, (None, None, None), (None, ..., None), (..., None))


def broadcast_to(array: ArrayLike, shape: Axes, subok: bool = False) -> Array:
    """A read-only view that repeats the array to a shape."""
    return manipulation.broadcast_to(array, shape)


def broadcast_arrays(*args: ArrayLike, subok: bool = False) -> tuple[Array, ...]:
    """Views of the arrays, repeated to one shape."""
    return manipulation.broadcast_arrays(*args)


def flip(m: ArrayLike, axis: Axes | None = None) -> Array:
    """A view in the reverse order along some axes."""
    return manipulation.flip(m, axis)


def flipud(m: ArrayLike) -> Array:
    """A view with the rows in reverse order."""
    return flip(m, 0)


def fliplr(m: ArrayLike) -> Array:
    """A view with the columns in reverse order."""
    return flip(m, 1)


def rot90(m: ArrayLike, k: int = 1, axes: Sequence[int] = (0, 1)) -> Array:
    """A view after `k` quarter turns from the first of two axes towards the second."""
    x = arrayed(m)
    first, second = as_axes(axes, x.ndim)
    turns = operator.index(k) % 4
    x = flip(x, [(), (second,), (first, second), (first,)][turns])
    return swapaxes(x, first, second) if turns % 2 else x


def real(val: ArrayLike) -> Array:
    """A view of the real part."""
    return elementwise.real(val)


def imag(val: ArrayLike) -> Array:
    """A view of the imaginary part."""
    return elementwise.imag(val)


@follows_order
def roll(a: ArrayLike, shift: ArrayLike, axis: Axes | None = None) -> Array:
    """Shift elements along axes, round the ends; with no axis, in row-major order."""
    return manipulation.roll(a, shift, axis)


def tile(A: ArrayLike, reps: Axes) -> Array:
    """Repeat the whole array along each axis."""
    return manipulation.tile(A, reps)


@fused
def repeat(a: ArrayLike, repeats: ArrayLike, axis: int | None = None) -> Array:
    """Repeat each element, by one count or by one each. The counts cannot be traced."""
    return manipulation.repeat(a, repeats, axis)


@direct_when_small
def resize(a: ArrayLike, new_shape: Axes) -> Array:
    """An array of another shape, filled with the elements over and over."""
    x, shape = flat(a), as_lengths("resize", new_shape)
    if not x.size:
        return creation.zeros(shape, x.dtype)
    size = math.prod(shape)
    return fresh(tile(x, -(-size // x.size))[:size].reshape(shape))


def _windows(x: Array, axis: int, width: int) -> Array:
    x, count = moveaxis(x, axis, 0), x.shape[axis] - width + 1
    if 0 < width <= _SHORT_WINDOW:
        windows = manipulation.stack([x[start : start + count] for start in range(width)], -1)
    else:
        positions = creation.arange(count)[:, None] + creation.arange(width)
        windows = moveaxis(indexing.take(x, positions, 0), 1, -1)
    return moveaxis(windows, 0, axis)


def sliding_window_view(
    x: ArrayLike,
    window_shape: Axes,
    axis: Axes | None = None,
    *,
    subok: bool = False,
    writeable: bool = False,
) -> Array:
    """A read-only view of each window of the array, along new last axes."""
    x, widths = arrayed(x), as_lengths("sliding_window_view", window_shape)
    axes = range(x.ndim) if axis is None else [as_axis(own, x.ndim) for own in as_shape(axis)]
    model = np.lib.stride_tricks.sliding_window_view(np.broadcast_to(0, x.shape), widths, axis)  # type: ignore[arg-type]

    def read(value: Value) -> Value:
        windows = Array(value)
        for own, width in zip(axes, widths, strict=True):
            windows = _windows(windows, own, width)
        return value_of(windows)

    return read_only(x, read, model.shape, [(own,) for own in (*range(x.ndim), *axes)])
