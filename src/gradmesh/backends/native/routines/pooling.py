"""Max pooling as formulas, and its derivative as one read or addition for each window."""

import math
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from gradmesh.backends.native.emit.tiles import pieces
from gradmesh.backends.native.ir import tensors
from gradmesh.backends.native.ir.recipes import Recipe, Strided
from gradmesh.backends.native.ir.tensors import Tensor
from gradmesh.backends.native.llvm.writer import Function, Register
from gradmesh.backends.native.lower import rules
from gradmesh.backends.native.lower.frame import Frame
from gradmesh.backends.native.lower.operands import in_rows
from gradmesh.backends.native.routines.base import add_routine, unravel
from gradmesh.backends.native.routines.windows import combined_over, spread, unfolded
from gradmesh.backends.native.target import current_target
from gradmesh.ir import BOOL, INDEX, ArrayType, Var
from gradmesh.primitives.arrays.reduction import identity
from gradmesh.primitives.neural.pooling import (
    TAP,
    AddToTaps,
    LargestTap,
    MaxPool,
    Pooling,
    ReadTaps,
)
from gradmesh.primitives.neural.sliding import Slide, lengths_of

UNSIGNED = np.dtype(np.uint64)


class _Windows:
    """An image's `values` under each tap of each window, and whether that lies `inside`."""

    def __init__(self, op: Pooling, frame: Frame, x: Tensor) -> None:
        first = len(x.shape) - len(op.slides)
        self.axes = range(first, len(x.shape))
        self.inside = unfolded(tensors.filled(ArrayType(x.shape, BOOL), True), op.slides)
        values = unfolded(frame.view(x), op.slides)
        lowest = tensors.filled(ArrayType((), x.dtype), identity("maximum", x.dtype))
        self.values = tensors.mapped("where", values.type, [self.inside, values, lowest], cost=0)
        self.peaks = combined_over(frame, "maximum", self.values, self.axes)


@rules.lower.register
def _max_pool(op: MaxPool, frame: Frame, result: Var, x: Tensor) -> Tensor:
    return _Windows(op, frame, x).peaks


@rules.lower.register
def _largest_tap(op: LargestTap, frame: Frame, result: Var, x: Tensor) -> Tensor:
    windows = _Windows(op, frame, x)
    values, taps = windows.values, lengths_of(op.slides, "taps")
    flags, others = ArrayType(values.shape, BOOL), range(len(values.shape))
    peaks = spread(windows.peaks, [a for a in others if a not in windows.axes], values.shape)
    tests = [
        tensors.mapped(name, flags, [values, y])
        for name, y in (("equal", peaks), ("not_equal", values))
    ]
    hits = tensors.mapped(
        "bitwise_and", flags, [windows.inside, tensors.mapped("bitwise_or", flags, tests)]
    )
    counted = tensors.mapped("convert", ArrayType((op.taps,), TAP), [tensors.counting(op.taps, 0)])
    numbers = tensors.reshaped(counted, taps)
    assert numbers
    choices = [
        hits,
        spread(numbers, windows.axes, values.shape),
        tensors.filled(ArrayType((), TAP), op.taps),
    ]
    terms = tensors.mapped("where", ArrayType(values.shape, TAP), choices)
    return combined_over(frame, "minimum", terms, windows.axes)


@dataclass(frozen=True)
class FollowTaps(Recipe):
    """Each task takes one image. It reads under each window's tap, or else `adds` there."""

    slides: tuple[Slide, ...]
    adds: bool
    source: Strided
    taps: Strided
    target: Strided

    @property
    def tasks(self) -> int:
        return math.prod(self.taps.shape[: -len(self.slides)])

    @property
    def work(self) -> int:
        return 8 * len(self.slides) * math.prod(self.taps.shape)

    def write(self, code: Function, task: Register, scratch: Register, *arrays: Register) -> None:
        (source, taps, target), dtype = arrays, self.target.dtype
        lead = unravel(task, self.taps.shape[: -len(self.slides)])
        if self.adds:
            width, image = current_target().lanes(dtype), self.target.at(target, *lead)
            for start, size in pieces(code, math.prod(lengths_of(self.slides, "image")), width):
                image.at(start, dtype).store(code.constant(0, dtype, width), size)
        with ExitStack() as loops:
            window = [loops.enter_context(code.count(0, slide.count)) for slide in self.slides]
            tap = self.taps.at(taps, *lead, *window).load(TAP).cast("zext", UNSIGNED)
            sizes = lengths_of(self.slides, "taps")
            inside, place = tap < math.prod(sizes), []
            for s, p, k in zip(self.slides, window, unravel(tap, sizes), strict=True):
                place.append(p * s.stride + k.cast("", INDEX) * s.dilation - s.before)
                inside &= place[-1].cast("", UNSIGNED) < s.length
            if self.adds:
                with code.when(inside):
                    total = self.target.at(target, *lead, *place)
                    total.store(
                        total.load(dtype) + self.source.at(source, *lead, *window).load(dtype)
                    )
            else:
                element = self.source.at(source, *lead, *place).load(dtype, 1, inside)
                self.target.at(target, *lead, *window).store(element)


@rules.lower.register
def _follow_taps(
    op: ReadTaps | AddToTaps, frame: Frame, result: Var, x: Tensor, taps: Tensor
) -> Tensor:
    if not x.size:
        return tensors.filled(result.type, 0)
    target = in_rows(frame, result)
    views = [frame.view(x), frame.view(taps), target]
    recipe = FollowTaps(op.slides, isinstance(op, AddToTaps), *map(Strided.of, views))
    add_routine(frame, recipe, views[:2], views[2:])
    return target
