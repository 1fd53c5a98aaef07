"""Changing an array's axes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.operands import as_axes, as_axis, as_shape, promoted, value_of
from gradmesh.primitives import movement, window

__all__ = [
    "broadcast_to",
    "concat",
    "expand_dims",
    "flip",
    "pad",
    "permute_dims",
    "reshape",
    "stack",
]


def reshape(x: ArrayLike, /, shape: int | Sequence[int]) -> Array:
    """The same elements in another shape, of which one length may be -1."""
    value, lengths = value_of(x), as_shape(shape)
    if lengths.count(-1) == 1 and (others := -math.prod(lengths)) > 0:
        lengths = tuple(value.type.size // others if n == -1 else n for n in lengths)
    if any(length < 0 for length in lengths):
        raise ValueError(f"cannot reshape an array of shape {value.shape} to {shape}")
    return Array(movement.reshape(value, lengths))


def permute_dims(x: ArrayLike, /, axes: Sequence[int]) -> Array:
    """Reorder the axes."""
    value = value_of(x)
    if len(axes) != value.ndim:
        raise ValueError(f"permute_dims needs {value.ndim} axes, got {axes}")
    return Array(movement.transpose(value, as_axes(axes, value.ndim)))


def expand_dims(x: ArrayLike, /, axis: int = 0) -> Array:
    """Insert an axis of length 1."""
    value = value_of(x)
    axis = as_axis(axis, value.ndim + 1)
    return Array(movement.reshape(value, (*value.shape[:axis], 1, *value.shape[axis:])))


def broadcast_to(x: ArrayLike, /, shape: int | Sequence[int]) -> Array:
    """Repeat the array to a shape."""
    return Array(movement.broadcast_to(value_of(x), as_shape(shape)))


def concat(arrays: Sequence[ArrayLike], /, *, axis: int = 0) -> Array:
    """Join arrays along an axis."""
    values = promoted(*arrays)
    op = window.Concatenate(as_axis(axis, values[0].ndim))
    op.infer(*(value.type for value in values))
    return Array(window.concatenate(values, op.axis))


def stack(arrays: Sequence[ArrayLike], /, *, axis: int = 0) -> Array:
    """Join arrays along a new axis."""
    return concat([expand_dims(Array(value), axis) for value in promoted(*arrays)], axis=axis)


def flip(x: ArrayLike, /, *, axis: int | Sequence[int] | None = None) -> Array:
    """Reverse the order along some axes."""
    value = value_of(x)
    for flipped in as_axes(axis, value.ndim):
        value = movement.Flip(flipped)(value)
    return Array(value)


def pad(x: ArrayLike, pad_width: Any) -> Array:
    """Surround the array with zeros."""
    value = value_of(x)
    widths = np.broadcast_to(pad_width, (value.ndim, 2))
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ValueError(f"pad needs non-negative integers as widths, got {pad_width}")
    return Array(window.pad(value, widths.tolist()))
