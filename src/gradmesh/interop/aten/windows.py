"""Convolution and pooling."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import gradmesh as gm
from gradmesh import Array, nn
from gradmesh.interop.aten.table import define, rule


def _each(sizes: Any, axes: int) -> tuple[int, ...]:
    return tuple(np.broadcast_to(sizes, axes).tolist())


@rule("convolution")
def _convolution(x: Array, weight: Array, bias: Any, *options: Any) -> Array:
    stride, padding, dilation, is_transposed, extra, groups = options
    if is_transposed:
        return nn.conv_transpose(x, weight, bias, stride, padding, extra, groups, dilation)
    return nn.conv(x, weight, bias, stride, padding, dilation, groups)


def _pulled(function: Callable[..., Array], cotangent: Array, *operands: Array) -> Any:
    return gm.vjp(function, *operands)[1](cotangent)


@rule("convolution_backward", "unpredictable")
def _convolution_backward(cotangent: Array, x: Array, weight: Array, _: Any, *options: Any) -> Any:
    *options_, wanted = options
    found = _pulled(lambda *own: _convolution(*own, None, *options_), cotangent, x, weight)
    found = (*found, gm.sum(cotangent, (0, *range(2, x.ndim))))
    return tuple(own if is_wanted else None for own, is_wanted in zip(found, wanted, strict=True))


def _max_pool(axes: int, with_indices: bool, x: Array, size: Any, stride: Any, *rest: Any) -> Any:
    padding, dilation, ceil_mode = rest
    sizes = _each(size, axes)
    return nn.max_pool(x, sizes, stride or None, padding, dilation, ceil_mode, with_indices)


def _avg_pool(axes: int, x: Array, size: Any, stride: Any, *options: Any) -> Array:
    return nn.avg_pool(x, _each(size, axes), stride or None, *options)


def _adaptive_avg_pool(x: Array, sizes: Sequence[int]) -> Array:
    if all(size == 1 for size in sizes):
        return gm.mean(x, tuple(range(-len(sizes), 0)), keepdims=True)
    for axis, size in enumerate(sizes, x.ndim - len(sizes)):
        length, lead = x.shape[axis], x.shape[:axis]
        if size and length % size == 0:
            x = gm.mean(x.reshape(*lead, size, length // size, *x.shape[axis + 1 :]), axis + 1)
        else:
            windows, inside = _adaptive_windows(x, axis, size)
            x = gm.sum(gm.where(inside, windows, 0), axis + 1) / inside.sum(1).astype(x.dtype)
    return x


def _adaptive_windows(x: Array, axis: int, size: int) -> tuple[Array, Any]:
    """An axis as windows and their taps, and which taps lie inside their window."""
    length, counts = x.shape[axis], np.arange(size)[:, None]
    starts, ends = counts * length // size, -(-(counts + 1) * length // size)
    taps = starts + np.arange((ends - starts).max(initial=1))
    inside = (taps < ends)[(..., *[None] * (x.ndim - axis - 1))]
    return gm.take(x, np.minimum(taps, ends - 1), axis), inside


@rule("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(x: Array, sizes: Sequence[int]) -> Any:
    space = x.shape[-len(sizes) :]
    places = gm.broadcast_to(gm.arange(math.prod(space)).reshape(space), x.shape)
    # The last axis goes first, so that the first of equal elements wins.
    for axis, size in reversed(list(enumerate(sizes, x.ndim - len(sizes)))):
        both = [_adaptive_windows(own, axis, size)[0] for own in (x, places)]
        best = gm.argmax(both[0], axis + 1, keepdims=True)
        x, places = (gm.take_along_axis(own, best, axis + 1).squeeze(axis + 1) for own in both)
    return x, places


for _axes in (1, 2, 3):
    define(
        {
            f"conv{_axes}d": nn.conv,
            f"max_pool{_axes}d": functools.partial(_max_pool, _axes, False),
            f"max_pool{_axes}d_with_indices": functools.partial(_max_pool, _axes, True),
            f"avg_pool{_axes}d": functools.partial(_avg_pool, _axes),
            f"adaptive_avg_pool{_axes}d _adaptive_avg_pool{_axes}d": _adaptive_avg_pool,
        }
    )
define(
    {
        "_adaptive_avg_pool2d_backward": lambda cotangent, x: _pulled(
            lambda own: _adaptive_avg_pool(own, cotangent.shape[-2:]), cotangent, x
        )[0],
        "avg_pool2d_backward": lambda cotangent, x, *options: _pulled(
            lambda own: _avg_pool(2, own, *options), cotangent, x
        )[0],
        "max_pool2d_with_indices_backward": lambda cotangent, x, *options: _pulled(
            lambda own: _max_pool(2, False, own, *options[:-1]), cotangent, x
        )[0],
    }
)
