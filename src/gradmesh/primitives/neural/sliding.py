"""Windows that slide over an array's last axes, as in convolution and pooling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from gradmesh.ir import NDArray, Primitive, Shape, Site, Value, Values
from gradmesh.layout import Interval

# What an array's last axes run over: the image, the windows, or the taps of one window.
type Side = Literal["image", "windows", "taps"]


class Slide(NamedTuple):
    """Along one axis, tap `k` of window `p` lies at `p * stride + k * dilation - before`.

    The image has `length` positions, and there are `count` windows of `size` taps. A tap may lie
    outside the image, and `before` may be negative.
    """

    length: int
    count: int  # type: ignore[assignment]
    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0

    @property
    def extent(self) -> int:
        """From a window's first tap to the end of its last."""
        return (self.size - 1) * self.dilation + 1

    @property
    def reach(self) -> int:
        """From the first window's first tap to the end of the last one's last."""
        return (self.count - 1) * self.stride + self.extent if self.count else 0

    @property
    def after(self) -> int:
        return self.reach - self.before - self.length

    def image_under(self, windows: Interval) -> Interval:
        first, stop = windows
        start = first * self.stride - self.before
        end = (stop - 1) * self.stride - self.before + self.extent
        return _within(start, end, self.length) if first < stop else (0, 0)

    def windows_over(self, image: Interval) -> Interval:
        start, stop = image
        first = (start + self.before - self.extent) // self.stride + 1
        end = (stop - 1 + self.before) // self.stride + 1
        return _within(first, end, self.count) if start < stop else (0, 0)

    def part(self, image: Interval, windows: Interval) -> Slide:
        """The same windows, counted from the start of a piece of each."""
        before = self.before + image[0] - windows[0] * self.stride
        return self._replace(
            length=image[1] - image[0], count=windows[1] - windows[0], before=before
        )


def _within(start: int, stop: int, length: int) -> Interval:
    start, stop = max(start, 0), min(stop, length)
    return (start, stop) if start < stop else (0, 0)


def lengths_of(slides: Sequence[Slide], side: Side) -> Shape:
    return tuple({"image": s.length, "windows": s.count, "taps": s.size}[side] for s in slides)


@dataclass(frozen=True)
class Sliding(Primitive):
    """An operation on windows. Where the image is split, each device fetches a halo."""

    slides: tuple[Slide, ...]

    @property
    def sides(self) -> Sequence[Side]:
        """The side of each operand, and last that of the result."""
        raise TypeError(f"{self.name} names no sides")

    def spatial_labels(self, side: Side, first: int) -> list[int | None]:
        return [None if side == "taps" else first + n for n in range(len(self.slides))]

    def localize(self, site: Site, *shards: Value) -> Values:
        *sides, made = self.sides
        operands, slides = list(shards), []
        model = next(position for position, side in enumerate(sides) if side != "taps")
        for axis, slide in enumerate(self.slides, -len(self.slides)):
            split = site.operand_splits[model][axis]
            have = {"image": split.cuts(slide.length), "windows": split.cuts(slide.count)}
            if len(have["image"]) == 1:
                slides.append(slide)
                continue
            if made == "image":
                want = have | {"windows": list(map(slide.windows_over, have["image"]))}
            else:
                want = have | {"image": list(map(slide.image_under, have["windows"]))}
            for position, (x, side) in enumerate(zip(operands, sides, strict=True)):
                if side != "taps":
                    operands[position] = split.fetch(x, x.ndim + axis, have[side], want[side])
            slides.append(split.own(list(map(slide.part, want["image"], want["windows"]))))
        return Primitive.localize(replace(self, slides=tuple(slides)), site, *operands)


def _shared_runs(slides: Sequence[Slide]) -> tuple[Any, Any]:
    """Where the image lies in the windows' reach, and the same positions in the image."""
    runs = [(s, *_within(s.before, s.before + s.length, s.reach)) for s in slides]
    return (
        (..., *[slice(start, stop) for _, start, stop in runs]),
        (..., *[slice(start - s.before, stop - s.before) for s, start, stop in runs]),
    )


def unfolded(x: NDArray, slides: Sequence[Slide], fill: Any = 0) -> NDArray:
    """`(..., *image)` to `(..., *taps, *windows)`, with `fill` outside the image."""
    lead = x.ndim - len(slides)
    padded = np.full((*x.shape[:lead], *(s.reach for s in slides)), fill, x.dtype)
    target, source = _shared_runs(slides)
    padded[target] = x[source]
    pairs = list(zip(slides, padded.strides[lead:], strict=True))
    return np.lib.stride_tricks.as_strided(
        padded,
        (*x.shape[:lead], *lengths_of(slides, "taps"), *lengths_of(slides, "windows")),
        (
            *padded.strides[:lead],
            *(s.dilation * step for s, step in pairs),
            *(s.stride * step for s, step in pairs),
        ),
        writeable=False,
    )


def folded(terms: NDArray, slides: Sequence[Slide]) -> NDArray:
    """The transpose of `unfolded`: each term is added at its tap's position."""
    lead = terms.shape[: terms.ndim - 2 * len(slides)]
    padded: Any = np.zeros((*lead, *(s.reach for s in slides)), terms.dtype)
    for tap in np.ndindex(lengths_of(slides, "taps")):
        places = [
            slice(k * s.dilation, k * s.dilation + s.count * s.stride, s.stride)
            for k, s in zip(tap, slides, strict=True)
        ]
        padded[(..., *places)] += terms[(..., *tap, *[slice(None)] * len(slides))]
    image = np.zeros((*lead, *lengths_of(slides, "image")), terms.dtype)
    source, target = _shared_runs(slides)
    image[target] = padded[source]
    return image


def example_slides() -> list[tuple[Slide, ...]]:
    """Plain, strided, dilated and sparse windows, in one to three dimensions."""
    return [
        (Slide(7, 7, 3, before=1), Slide(9, 9, 3, before=1)),
        (Slide(8, 4, 3, 2, before=1), Slide(21, 10, 2, 2)),
        (Slide(43, 10, 4, 4, 2, 3),),
        (Slide(3, 3, 1), Slide(4, 2, 1, 3), Slide(5, 4, 2)),
    ]
