"""From strides, paddings and dilations as users give them to the windows that primitives take."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradmesh.primitives.neural.sliding import Slide

# One number for all axes, or one for each.
type PerAxis = int | Sequence[int]
# Also a pair `(before, after)` for each axis, or "same" or "valid".
type Padding = int | str | Sequence[int | Sequence[int]]


def _each(what: str, name: str, given: Any, count: int) -> list[Any]:
    entries = list(given) if isinstance(given, Sequence) or np.ndim(given) else [given]
    if len(entries) not in (1, count):
        raise ValueError(f"{what} needs one {name}, or one for each of {count} axes, got {given}")
    return entries * (count // len(entries))


def per_axis(what: str, name: str, given: PerAxis, count: int, least: int = 1) -> list[int]:
    numbers = list(map(operator.index, _each(what, name, given, count)))
    if min(numbers) < least:
        raise ValueError(f"{what} needs a {name} of at least {least}, got {given}")
    return numbers


def margins(what: str, padding: Padding, count: int) -> list[list[int]]:
    """The padding before and after each axis."""
    entries = _each(what, "padding", padding, count)
    return [per_axis(what, "padding", own, 2, least=0) for own in entries]


def sliding(
    what: str,
    lengths: Sequence[int],
    sizes: PerAxis,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    ceil_mode: bool = False,
) -> tuple[tuple[Slide, ...], list[list[int]]]:
    """The windows over an image, and its margins."""
    axes = len(lengths)
    sizes = per_axis(what, "kernel size", sizes, axes)
    steps = per_axis(what, "stride", stride, axes), per_axis(what, "dilation", dilation, axes)
    slides = [Slide(n, 0, *own) for n, *own in zip(lengths, sizes, *steps, strict=True)]
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ValueError(f"{what} needs padding 'same', 'valid' or numbers, got {padding!r}")
        # "same" leaves one window for each stride, and puts an odd margin after the image.
        needs = [s.extent - 1 - (s.length - 1) % s.stride for s in slides]
        totals = [max(0, need) * (padding == "same") for need in needs]
        padding = [(total // 2, total - total // 2) for total in totals]
    pairs = margins(what, padding, axes)
    for axis, (slide, (before, after)) in enumerate(zip(slides, pairs, strict=True)):
        room = slide.length + before + after - slide.extent
        count = (room + (slide.stride - 1) * ceil_mode) // slide.stride + 1
        # A window that is added by rounding up must start before the image ends.
        count -= ceil_mode and (count - 1) * slide.stride >= slide.length + before
        if count < 1:
            raise ValueError(
                f"{what} needs a window that fits the padded image, got an extent of "
                f"{slide.extent} on a length of {slide.length + before + after}"
            )
        slides[axis] = slide._replace(count=count, before=before)
    return tuple(slides), pairs
