"""Lowering a convolution and its gradients.

The image's gradient is a convolution too. With a stride, it is one for each class of positions that
the same number of taps reach:

    3 taps, stride 2:   dx[2 q] = y[q - 1] w[2] + y[q] w[0];   dx[2 q + 1] = y[q] w[1]
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradmesh.backends.native.ir import tensors
from gradmesh.backends.native.ir.expressions import Affine, Index
from gradmesh.backends.native.ir.recipes import Strided
from gradmesh.backends.native.ir.tensors import Tensor, View
from gradmesh.backends.native.lower import rules
from gradmesh.backends.native.lower.frame import Frame
from gradmesh.backends.native.lower.operands import stored_wide, widened
from gradmesh.backends.native.routines.base import add_routine
from gradmesh.backends.native.routines.convolution_tasks import Convolve, FilterGradient
from gradmesh.backends.native.routines.windows import (
    MOST_UNROLLED_TAPS,
    combined_over,
    spread,
    unfolded,
)
from gradmesh.backends.shard_memory import row_major
from gradmesh.ir import FLOAT32, FLOAT64, ArrayType, Shape, Var
from gradmesh.primitives.neural.convolution import Convolution
from gradmesh.primitives.neural.sliding import Slide, lengths_of

# An image with fewer windows wastes much of its last tile, so the batch becomes one image.
FEW_WINDOWS = 400
# With fewer pairs of a channel and a filter in each group, unfolding costs more than it saves.
FEW_PAIRS = 4


@rules.lower.register
def _convolution(op: Convolution, frame: Frame, result: Var, a: Tensor, b: Tensor) -> Tensor | None:
    if result.dtype not in (FLOAT32, FLOAT64):
        return None
    if not a.size or not b.size:
        return tensors.filled(result.type, 0)
    if op.makes == "taps":
        return _filter_gradient(frame, op, a, b)
    return (_convolved if op.makes == "windows" else _image_gradient)(frame, op, a, b)


def _terms(slides: Sequence[Slide], x: Tensor, other: Tensor, axes: Sequence[int]) -> Tensor:
    """Every product, with the axes `(images, groups, filters, channels, *taps, *windows)`."""
    windows = unfolded(x, slides)
    shape = (*windows.shape[:2], other.shape[list(axes).index(2)], *windows.shape[2:])
    factors = spread(windows, [0, 1, *range(3, len(shape))], shape), spread(other, axes, shape)
    return tensors.mapped("multiply", ArrayType(shape, x.dtype), factors)


def _grouped(x: View, *groups: Sequence[int]) -> View | None:
    """The view with each group of axes as one, if their strides allow that."""
    axes = list(map(x.merged, groups))
    if None in axes:
        return None
    shape, strides = zip(*filter(None, axes), strict=True)
    return View(ArrayType(shape, x.dtype), x.buffer, strides, x.offset)


class _Layout:
    """How a convolution's arrays are presented to its tasks."""

    def __init__(self, frame: Frame, slides: Sequence[Slide], x: Tensor) -> None:
        self._frame, space = frame, list(range(3, len(x.shape)))
        is_small = math.prod(lengths_of(slides, "windows")) < FEW_WINDOWS
        self._images, self._windows = ([], [0, *space]) if is_small else ([0], space)
        slides = [Slide(x.shape[0], x.shape[0], 1), *slides][not is_small :]
        x = stored_wide(frame, x)
        # Neighbouring axes along which nothing slides are one.
        groups: list[list[int]] = []
        joined: list[Slide] = []
        for axis, slide in zip(self._windows, slides, strict=True):
            if groups and _is_still(slide, joined[-1]) and x.merged([*groups[-1], axis]):
                length = slide.length * joined[-1].length
                joined[-1] = Slide(length, length, 1)
                groups[-1].append(axis)
            else:
                joined.append(slide)
                groups.append([axis])
        self.slides = tuple(joined)
        self.x = _grouped(x, self._images, [1], [2], *groups) or x

    def strides(self, shape: Shape) -> Shape:
        """Those of an array of windows, such that its windows are consecutive."""
        return tensors.ordered_strides(shape, [*self._images, 1, 2, *self._windows])

    def rows(self, y: Tensor) -> View:
        if isinstance(y, View) and y.dtype == self.x.dtype:
            found = _grouped(y, self._images, [1], [2], self._windows)
            if found and found.strides[-1] == (found.shape[-1] > 1):
                return found
        return self.rows(self._frame.copy(widened(y), self.strides(y.shape)))


def _is_still(*slides: Slide) -> bool:
    return all(slide == Slide(slide.length, slide.length, 1) for slide in slides)


def _convolved(frame: Frame, op: Convolution, x: Tensor, w: Tensor) -> Tensor:
    slides, inner = op.slides, range(2, len(w.shape))
    if w.shape[1] * w.shape[2] < FEW_PAIRS:
        # Constant filters, such as a mean's, are not worth storing.
        w = stored_wide(frame, w) if w.sources else widened(w)
        terms = _terms(slides, stored_wide(frame, x), w, range(1, 4 + len(slides)))
        return combined_over(frame, "add", terms, range(3, 4 + len(slides)), op.replicated)
    layout = _Layout(frame, slides, x)
    filters = isinstance(w, View) and w.dtype == layout.x.dtype and _grouped(w, [0], [1], inner)
    if not filters or filters.strides[-1] > 1:
        filters = _grouped(frame.copy(widened(w), row_major(w.shape)), [0], [1], inner)
        assert filters
    shape = (*x.shape[:2], w.shape[1], *lengths_of(slides, "windows"))
    y = frame.allocate(ArrayType(shape, filters.dtype), layout.strides(shape))
    rows = layout.rows(y)
    recipe = Convolve(layout.slides, *map(Strided.of, (layout.x, rows, filters)))
    add_routine(frame, recipe, [layout.x, filters], [rows])
    return y


def _tap_by_tap(frame: Frame, terms: Tensor, taps: Shape, fixed_order: bool) -> View:
    """Each tap's sum has its own kernel, which knows where the padding is. They then fuse."""
    count, shape = len(taps), terms.shape[1 : 4 + len(taps)]
    order = [*range(3, 3 + count), 0, 1, 2]
    sums = frame.allocate(ArrayType(shape, terms.dtype), tensors.ordered_strides(shape, order))
    for tap in itertools.product(*(map(Affine, range(n)) for n in taps)):
        own = terms.moved(
            terms.shape[:4] + terms.shape[-count:],
            lambda i, k=tap: (*i[:4], *k, *i[4:]),  # type: ignore[misc]
        )
        target = sums.moved(shape[:3], lambda i, k=tap: (*i, *k))  # type: ignore[misc]
        rules.reduce_into(frame, "add", own, [0, *range(4, 4 + count)], target, fixed_order)
    return sums


def _filter_gradient(frame: Frame, op: Convolution, x: Tensor, y: Tensor) -> Tensor:
    count, taps = len(op.slides), lengths_of(op.slides, "taps")
    if x.shape[2] * y.shape[2] < FEW_PAIRS:
        windows = range(4 + count, 4 + 2 * count)
        terms = _terms(op.slides, stored_wide(frame, x), stored_wide(frame, y), [0, 1, 2, *windows])
        if math.prod(taps) > MOST_UNROLLED_TAPS:
            return combined_over(frame, "add", terms, [0, *windows], op.replicated)
        return _tap_by_tap(frame, terms, taps, op.replicated)
    layout = _Layout(frame, op.slides, x)
    rows, shape = layout.rows(y), (*y.shape[1:3], x.shape[2], *taps)
    shape = (FilterGradient.sum_pieces(rows.shape, math.prod(shape[2:])), *shape)
    pieces = frame.allocate(ArrayType(shape, rows.dtype), row_major(shape))
    matrices = _grouped(pieces, [0], [1], [2], range(3, len(shape)))
    assert matrices
    recipe = FilterGradient(layout.slides, *map(Strided.of, (layout.x, rows, matrices)))
    add_routine(frame, recipe, [layout.x, rows], [matrices])
    if shape[0] == 1:
        return pieces.moved(shape[1:], lambda index: (Affine(), *index))
    return frame.copy(combined_over(frame, "add", pieces, [0]), row_major(shape[1:]))


class _Phases(NamedTuple):
    """Along one axis, `count` classes of positions, each of which `slide.size` taps reach.

    Window `q` of `slide`, which runs over the original windows, gives class `r` the position
    `start + q * stride + r * dilation`. It meets the taps from `last + r` down, `period` apart.
    """

    count: int  # type: ignore[assignment]
    slide: Slide
    start: int
    last: int
    period: int


def _phases(s: Slide) -> Iterator[_Phases]:
    common = math.gcd(s.stride, s.dilation)
    period, lag = s.stride // common, s.dilation // common
    fewer, longer = divmod(s.size, period)
    for first, count, taps in (0, longer, fewer + 1), (longer, period - longer, fewer):
        start = first * s.dilation - s.before
        low = max(0, -((start + (count - 1) * s.dilation) // s.stride))
        high = min(s.count + (taps - 1) * lag, (s.length - 1 - start) // s.stride + 1)
        if count and taps and low < high:
            slide = Slide(s.count, high - low, taps, 1, lag, (taps - 1) * lag - low)
            yield _Phases(count, slide, start + low * s.stride, first + (taps - 1) * period, period)


def _convolved_phases(
    frame: Frame, op: Convolution, phases: Sequence[_Phases], y: Tensor, w: Tensor
) -> Tensor:
    """`(images, groups, channels, *classes, *positions)`. Classes count as further channels."""
    (groups, filters, channels), count = w.shape[:3], len(phases)
    slides, classes = tuple(own.slide for own in phases), [own.count for own in phases]

    def locate(index: Index) -> Index:
        steps = zip(phases, index[2 : 2 + count], index[3 + count :], strict=True)
        taps = [Affine.combine(own.last, [(r, 1), (j, -own.period)]) for own, r, j in steps]
        return index[0], index[2 + count], index[1], *taps

    inner = (filters, *lengths_of(slides, "taps"))
    turned = w.moved((groups, channels, *classes, *inner), locate)
    shape = (groups, channels * math.prod(classes), *inner)
    flat = tensors.reshaped(turned, shape)
    flat = flat or tensors.reshaped(frame.copy(widened(turned), row_major(turned.shape)), shape)
    assert flat
    result = _convolved(frame, Convolution(slides, replicated=op.replicated), y, flat)
    apart = tensors.reshaped(result, (*y.shape[:2], channels, *classes, *result.shape[3:]))
    assert apart
    return apart


def _image_gradient(frame: Frame, op: Convolution, y: Tensor, w: Tensor) -> Tensor:
    y, count = stored_wide(frame, y), len(op.slides)
    shape = (*y.shape[:2], w.shape[2], *lengths_of(op.slides, "image"))
    by_axis = [list(_phases(slide)) for slide in op.slides]
    w = frame.view(w) if w.sources else w
    # The classes' positions may overrun the image, so it lies within a larger array.
    margins, lengths, covered = [], [], 1
    for s, phases in zip(op.slides, by_axis, strict=True):
        ends = [
            p.start + (p.slide.count - 1) * s.stride + (p.count - 1) * s.dilation for p in phases
        ]
        margins.append(-min([0, *(own.start for own in phases)]))
        lengths.append(margins[-1] + max([s.length - 1, *ends]) + 1)
        covered *= sum(own.count * own.slide.count for own in phases)
    type = ArrayType((*shape[:3], *lengths), y.dtype)
    if covered == math.prod(lengths) and all(s.stride == 1 for s in op.slides):
        only = tensors.reshaped(_convolved_phases(frame, op, [p for (p,) in by_axis], y, w), shape)
        assert only
        return only
    image = frame.allocate(type, row_major(type.shape))
    if covered < math.prod(lengths):
        frame.store(tensors.filled(type, 0), image)
    for chosen in itertools.product(*by_axis):
        part = _convolved_phases(frame, op, chosen, y, w)

        def locate(index: Index, chosen: Sequence[_Phases] = chosen) -> Index:
            steps = zip(op.slides, chosen, margins, index[3:-count], index[-count:], strict=True)
            return *index[:3], *(
                Affine.combine(own.start + margin, [(r, s.dilation), (q, s.stride)])
                for s, own, margin, r, q in steps
            )

        frame.store(part, image.moved(part.shape, locate))
    return tensors.cropped(image, [0, 0, 0, *margins], shape)
