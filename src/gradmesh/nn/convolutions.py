"""Convolution over any number of axes, with channels first."""

import operator

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.operands import cast
from gradmesh.api.standard.products import as_factor
from gradmesh.ir import DType, Value
from gradmesh.nn.operands import float_dtype, rounded, widened
from gradmesh.nn.windows import Padding, PerAxis, margins, per_axis, sliding
from gradmesh.primitives.arrays.movement import reshape
from gradmesh.primitives.neural.convolution import Convolution
from gradmesh.primitives.neural.sliding import Slide


def _grouped(
    what: str, x: ArrayLike, weight: ArrayLike, groups: int, dtype: DType, meets: int
) -> list[Value]:
    """Both with an axis of groups. A group's channels of `x` meet that axis of its weights."""
    image, taps, groups = cast(x, dtype), cast(weight, dtype), operator.index(groups)
    if taps.ndim < 3 or image.ndim not in (taps.ndim, taps.ndim - 1):
        raise ValueError(
            f"{what} needs (batch, channels, *space) and weights with as many axes, got shapes "
            f"{image.shape} and {taps.shape}"
        )
    batch, channels, *space = (1,) * (taps.ndim - image.ndim) + image.shape
    if groups < 1 or taps.shape[0] % groups:
        raise ValueError(f"{what} cannot divide weights of shape {taps.shape} into {groups} groups")
    shape = (groups, taps.shape[0] // groups, *taps.shape[1:])
    if channels != groups * shape[meets]:
        raise ValueError(
            f"{what} with weights of shape {taps.shape} and groups={groups} needs "
            f"{groups * shape[meets]} channels before the space axes, got shape {image.shape}"
        )
    both = reshape(image, (batch, groups, shape[meets], *space)), reshape(taps, shape)
    return list(map(as_factor, both))


def _finished(what: str, y: Value, ndim: int, bias: ArrayLike, dtype: DType) -> Array:
    batch, groups, channels, *space = y.shape
    result = Array(reshape(y, (batch, groups * channels, *space)[-ndim:]))
    if bias is None:
        return rounded(result, dtype)
    if np.shape(bias) != (groups * channels,):
        raise ValueError(f"{what} needs a bias of {groups * channels}, got shape {np.shape(bias)}")
    column = widened(bias, dtype).reshape((groups * channels, *[1] * len(space)))
    return rounded(result + column, dtype)


def conv(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    """Slide filters over an image. As in PyTorch, they are not flipped.

    Args:
        x: `(batch, channels, *space)`, or that without the batch.
        weight: `(filters, channels // groups, *taps)`.
        bias: `(filters,)`.
        stride: The step between windows: one number, or one for each axis.
        padding: Zeros at both ends: likewise, or a pair for each axis, `"same"` or `"valid"`.
        dilation: The step between taps.
        groups: The number of groups of channels, each with filters of its own.
    """
    dtype = float_dtype("conv", x, weight, bias)
    image, taps = _grouped("conv", x, weight, groups, dtype, meets=2)
    slides, _ = sliding("conv", image.shape[3:], taps.shape[3:], stride, padding, dilation)
    return _finished("conv", Convolution(slides)(image, taps), np.ndim(x), bias, dtype)


def conv_transpose(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Array:
    """The transpose of `conv` with the same weights: `(channels, filters // groups, *taps)`.

    `padding` is cut from both ends of the result, and `output_padding` is added at its end.
    """
    what = "conv_transpose"
    dtype = float_dtype(what, x, weight, bias)
    windows, taps = _grouped(what, x, weight, groups, dtype, meets=1)
    if isinstance(padding, str):
        raise ValueError(f"{what} needs numbers as its padding, got {padding!r}")
    axes, slides = windows.ndim - 3, []
    for count, size, step, spacing, (before, after), extra in zip(
        windows.shape[3:],
        per_axis(what, "kernel size", taps.shape[3:], axes),
        per_axis(what, "stride", stride, axes),
        per_axis(what, "dilation", dilation, axes),
        margins(what, padding, axes),
        per_axis(what, "output_padding", output_padding, axes, least=0),
        strict=True,
    ):
        slide = Slide(0, count, size, step, spacing, before)
        if (length := slide.reach - before - after + extra) < 1:
            raise ValueError(f"{what} of shape {np.shape(x)} has nothing left after its padding")
        slides.append(slide._replace(length=length))
    image = Convolution(tuple(slides), "image")(windows, taps)
    return _finished(what, image, np.ndim(x), bias, dtype)
