"""Resizing images, an axis at a time: each new position is a weighted sum of a few old ones."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import gradmesh as gm
from gradmesh import Array
from gradmesh.interop.aten.table import define
from gradmesh.ir import NDArray
from gradmesh.primitives.precision import working

# The slopes at a distance of 1 that PyTorch gives the cubic of Keys (1981).
_SLOPE, _ANTIALIASED_SLOPE = -0.75, -0.5


def _weights(distance: NDArray, radius: int, slope: float) -> Any:
    """A triangle has the radius 1, and a cubic 2."""
    x = abs(distance)
    if radius == 1:
        return np.maximum(1 - x, 0)
    near, far = ((slope + 2) * x - (slope + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * slope
    return np.where(x < 1, near, np.where(x < 2, far, 0))


def _interpolating(radius: int, length: int, new: NDArray, step: Any, aligns: bool) -> Any:
    """The old positions and their weights, with a row for each tap."""
    centres = step * new if aligns else step * (new + 0.5) - 0.5
    centres = np.maximum(centres, 0) if radius == 1 else centres
    places = np.floor(centres) + np.arange(1 - radius, 1 + radius, dtype=new.dtype)[:, None]
    return places.clip(0, length - 1), _weights(places - centres, radius, _SLOPE)


def _antialiasing(radius: int, length: int, new: NDArray, step: Any, _: bool) -> Any:
    centres, stretch = step * (new + 0.5), max(step, 1)
    first = np.maximum(np.trunc(centres - radius * stretch + 0.5), 0)
    places = first + np.arange(math.ceil(2 * radius * stretch), dtype=new.dtype)[:, None]
    weights = _weights((places + 0.5 - centres) / stretch, radius, _ANTIALIASED_SLOPE)
    weights *= places < length
    last = np.minimum(np.trunc(centres + radius * stretch + 0.5), length) - 1
    return np.minimum(places, last), weights / weights.sum(0)


def _resized(taps: Any, x: Array, sizes: Any, aligns: bool, scales: Any, *others: Any) -> Any:
    if x.dtype.kind in "iu":
        return NotImplemented
    lengths, x = x.shape[2:], x.astype(working(x.dtype))
    scales = scales if isinstance(scales, list) else [scales, *others] * len(lengths)
    sizes = sizes or [int(n * scale) for n, scale in zip(lengths, scales, strict=False)]
    # The last axis is the slowest to gather along, so it goes while the image is small.
    for axis in sorted(range(len(lengths)), reverse=sizes[-1] > lengths[-1]):
        length, size, scale = lengths[axis], sizes[axis], scales[axis]
        step = (length - 1) / max(1, size - 1) if aligns else 1 / scale if scale else length / size
        step = 0 if aligns and size == 1 else step
        places, weights = taps(length, np.arange(size, dtype=x.dtype), x.dtype.type(step), aligns)
        weights = weights[(..., *[None] * (len(lengths) - axis - 1))]
        x = gm.sum(gm.take(x, places.astype(int), 2 + axis) * weights, 2 + axis)
    return x


def _nearest(x: Array, sizes: Sequence[int] | None, scales: Sequence[float] | None) -> Any:
    """Whole multiples need no gather. PyTorch's decomposition does the others."""
    lengths = x.shape[2:]
    factors = scales or [size / n for size, n in zip(sizes or (), lengths, strict=True)]
    if any(factor % 1 for factor in factors):
        return NotImplemented
    for axis, factor in enumerate(factors, 2):
        x = gm.repeat(x, int(factor), axis)
    return x


define(
    {
        names: functools.partial(_resized, functools.partial(taps, radius))
        for names, taps, radius in [
            ("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", _interpolating, 1),
            ("upsample_bicubic2d", _interpolating, 2),
            ("_upsample_bilinear2d_aa", _antialiasing, 1),
            ("_upsample_bicubic2d_aa", _antialiasing, 2),
        ]
    }
)
define({f"upsample_nearest{axes}d.vec": _nearest for axes in (1, 2, 3)})
