"""Scaling to a mean of 0 and a variance of 1. Statistics are those of the whole array."""

import math
from collections.abc import Sequence

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.autodiff.gradients import stop_gradient
from gradmesh.api.standard.elementary import sqrt
from gradmesh.api.standard.statistics import mean
from gradmesh.ir import Shape
from gradmesh.nn.operands import float_dtype, rounded, widened

type Axes = int | Sequence[int] | None


def _last_axes(axis: Axes, *parameters: ArrayLike) -> int | Sequence[int]:
    count = max([1, *(np.ndim(x) for x in parameters if x is not None)])
    return tuple(range(-count, 0)) if axis is None else axis


def _affine(x: Array, weight: ArrayLike, bias: ArrayLike) -> Array:
    x = x if weight is None else x * widened(weight, x.dtype)
    return x if bias is None else x + widened(bias, x.dtype)


def _standardized(x: Array, axis: int | Sequence[int], eps: float) -> Array:
    centred = x - mean(x, axis, keepdims=True)
    return centred * (1 / sqrt(mean(centred * centred, axis, keepdims=True) + eps))


def _by_channel(what: str, x: Array, *vectors: ArrayLike) -> list[ArrayLike]:
    """Vectors with an entry for each channel, shaped to broadcast against `x`. None stays."""
    if x.ndim < 2:
        raise ValueError(f"{what} needs the shape (batch, channels, ...), got {x.shape}")
    shape: Shape = (x.shape[1], *[1] * (x.ndim - 2))
    for own in vectors:
        if own is not None and np.shape(own) != shape[:1]:
            raise ValueError(
                f"{what} of shape {x.shape} needs vectors of {shape[0]} channels, got shape "
                f"{np.shape(own)}"
            )
    return [None if own is None else widened(own, x.dtype).reshape(shape) for own in vectors]


def layer_norm(
    x: ArrayLike,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    *,
    axis: Axes = None,
    eps: float = 1e-5,
) -> Array:
    """Standardise over `axis`: by default the last axis, or as many as `weight` has."""
    x = widened(x, dtype := float_dtype("layer_norm", x))
    return rounded(
        _affine(_standardized(x, _last_axes(axis, weight, bias), eps), weight, bias), dtype
    )


def rms_norm(
    x: ArrayLike, weight: ArrayLike = None, *, axis: Axes = None, eps: float | None = None
) -> Array:
    """Divide by the root of the mean square. `eps` defaults to float32's or float64's epsilon."""
    x = widened(x, dtype := float_dtype("rms_norm", x))
    eps = float(np.finfo(x.dtype).eps) if eps is None else eps
    gain = 1 / sqrt(mean(x * x, _last_axes(axis, weight), keepdims=True) + eps)
    return rounded(_affine(x * gain, weight, None), dtype)


def group_norm(
    x: ArrayLike,
    num_groups: int,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    eps: float = 1e-5,
) -> Array:
    """Standardise each example's groups of channels."""
    x = widened(x, dtype := float_dtype("group_norm", x))
    weight, bias = _by_channel("group_norm", x, weight, bias)
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"group_norm cannot divide {x.shape[1]} channels into {num_groups} groups")
    groups = x.reshape((x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    standard = _standardized(groups, tuple(range(2, groups.ndim)), eps).reshape(x.shape)
    return rounded(_affine(standard, weight, bias), dtype)


def batch_norm(
    x: ArrayLike,
    running_mean: ArrayLike = None,
    running_var: ArrayLike = None,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Array:
    """Standardise each channel of `(batch, channels, ...)`.

    In training, or with no running statistics, it uses those of the batch on all devices.
    Training also updates the running ones in place.
    """
    x = widened(x, dtype := float_dtype("batch_norm", x))
    if (running_mean is None) != (running_var is None):
        raise ValueError("batch_norm needs both running_mean and running_var, or neither")
    vectors = _by_channel("batch_norm", x, running_mean, running_var, weight, bias)
    centre, variance, weight, bias = vectors
    if training or centre is None:
        axes = (0, *range(2, x.ndim))
        if (count := math.prod(x.shape[axis] for axis in axes)) == 1:
            raise ValueError(f"batch_norm needs several values in each channel, got {x.shape}")
        centre = mean(x, axes, keepdims=True)
        variance = mean((x - centre) ** 2, axes, keepdims=True)
        if running_mean is not None and count:
            unbiased = variance * (count / (count - 1))
            for running, new in ((running_mean, centre), (running_var, unbiased)):
                old = widened(running, dtype)
                running[...] = stop_gradient(old + momentum * (new.reshape(-1) - old))
    gain = _affine(1 / sqrt(variance + eps), weight, None)
    return rounded(_affine((x - centre) * gain, None, bias), dtype)
