"""The largest element, or the mean, of each window."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.operands import cast, value_of
from gradmesh.api.standard.elementwise import clip
from gradmesh.ir import BOOL, INDEX, ArrayType, Shape
from gradmesh.nn.operands import float_dtype, rounded, widened
from gradmesh.nn.windows import Padding, PerAxis, sliding
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.movement import full, iota, reshape
from gradmesh.primitives.neural.convolution import Convolution
from gradmesh.primitives.neural.pooling import LargestTap, MaxPool
from gradmesh.primitives.neural.sliding import Slide, lengths_of
from gradmesh.primitives.precision import working


def _windows(
    what: str, shape: Shape, size: PerAxis, stride: PerAxis | None, *others: Any
) -> tuple[tuple[Slide, ...], list[list[int]]]:
    axes = len(size) if isinstance(size, Sequence) else len(shape) - 2
    if not 0 < axes <= len(shape):
        raise ValueError(
            f"{what} needs (batch, channels, *space), or a kernel size for each of the last axes, "
            f"got shape {shape} and kernel size {size}"
        )
    slides, margins = sliding(
        what, shape[-axes:], size, size if stride is None else stride, *others
    )
    if any(max(own) >= slide.extent for slide, own in zip(slides, margins, strict=True)):
        raise ValueError(f"{what} needs less padding than a window's extent, got {margins}")
    return slides, margins


def _without_idle_taps(slides: Sequence[Slide]) -> tuple[Slide, ...]:
    """Models pool a whole image of any size by a huge window, with `ceil_mode`."""
    reached = (-(-(s.before + s.length) // s.dilation) for s in slides)
    sizes = (max(1, min(s.size, taps)) for s, taps in zip(slides, reached, strict=True))
    return tuple(
        s._replace(size=size, stride=s.stride if s.count > 1 else size)
        for s, size in zip(slides, sizes, strict=True)
    )


def _starts(slides: Sequence[Slide], axis: int) -> Array:
    """The position of each window's first tap."""
    slide = slides[axis]
    return Array(iota(lengths_of(slides, "windows"), axis)) * slide.stride - slide.before


def max_pool(
    x: ArrayLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Each window's largest element. The derivative goes to the first of equal ones.

    Args:
        x: `(batch, channels, *space)`.
        kernel_size: One size for all space axes, or a size for each of the last axes.
        stride: By default, the kernel's size.
        padding: As for `conv`. It never wins.
        dilation: The step between taps.
        ceil_mode: Whether to keep a last window that reaches beyond the padding.
        return_indices: Whether to give also each element's row-major position in its image.
    """
    value = value_of(x)
    if value.dtype.kind == "c" or value.dtype == BOOL:
        raise TypeError(f"max_pool needs real numbers, got {value.dtype}")
    slides, _ = _windows("max_pool", value.shape, kernel_size, stride, padding, dilation, ceil_mode)
    slides, wide = _without_idle_taps(slides), convert(value, working(value.dtype))
    result = Array(convert(MaxPool(slides)(wide), value.dtype))
    if not return_indices:
        return result
    taps = Array(convert(LargestTap(slides)(wide), INDEX))
    positions: ArrayLike = 0
    for axis, slide in enumerate(slides):
        tap = taps // math.prod(lengths_of(slides[axis + 1 :], "taps")) % slide.size
        positions = positions * slide.length + _starts(slides, axis) + tap * slide.dilation
    return result, positions


def avg_pool(
    x: ArrayLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """Each window's mean. The arguments that `max_pool` has mean the same here.

    Padding counts as zeros, unless `count_include_pad` is false. `divisor_override` replaces the
    number of elements.
    """
    value = cast(x, dtype := float_dtype("avg_pool", x))
    slides, margins = _windows("avg_pool", value.shape, kernel_size, stride, padding, 1, ceil_mode)
    lead, space = value.shape[: -len(slides)], value.shape[-len(slides) :]
    batch, groups = math.prod(lead[:1]), math.prod(lead[1:])
    image = convert(reshape(value, (batch, groups, 1, *space)), working(dtype))
    used = _without_idle_taps(slides)
    ones = full(ArrayType((groups, 1, 1, *lengths_of(used, "taps")), image.dtype), 1)
    sums = Array(reshape(Convolution(used)(image, ones), lead + lengths_of(slides, "windows")))
    if divisor_override is not None:
        return rounded(sums / divisor_override, dtype)
    counts: list[ArrayLike] = []
    for axis, (slide, (before, after)) in enumerate(zip(slides, margins, strict=True)):
        low, high = (-before, slide.length + after) if count_include_pad else (0, slide.length)
        if low <= -slide.before and slide.reach - slide.before <= high:
            counts.append(slide.size)
        else:
            starts = _starts(slides, axis)
            counts.append(clip(starts + slide.size, low, high) - clip(starts, low, high))
    return rounded(sums / widened(functools.reduce(operator.mul, counts), dtype), dtype)
