"""Sliding windows as formulas, for the work that has too few channels to be a product."""

import itertools
import math
from collections.abc import Sequence

from gradmesh.backends.native.ir import tensors
from gradmesh.backends.native.ir.expressions import Affine, Index, Node
from gradmesh.backends.native.ir.tensors import Formula, Tensor
from gradmesh.backends.native.lower import rules
from gradmesh.backends.native.lower.frame import Frame
from gradmesh.ir import ArrayType, Shape
from gradmesh.primitives.arrays.window import Span
from gradmesh.primitives.neural.sliding import Slide, lengths_of

# A window of up to 7 x 7 taps is one expression, which fuses with what reads it.
MOST_UNROLLED_TAPS = 49


def unfolded(x: Tensor, slides: Sequence[Slide]) -> Tensor:
    """`(..., *image)` to `(..., *taps, *windows)`, with zeros outside the image."""
    lead, count = x.shape[: -len(slides)], len(slides)
    spans = [Span(0, s.length, s.before, s.reach).then(Span.of(0, s.reach)) for s in slides]
    padded = tensors.windowed(x, [*(Span.of(0, n) for n in lead), *spans])

    def locate(index: Index) -> Index:
        steps = zip(slides, index[len(lead) : -count], index[-count:], strict=True)
        places = [Affine.combine(0, [(k, s.dilation), (p, s.stride)]) for s, k, p in steps]
        return (*index[: len(lead)], *places)

    return padded.moved(
        (*lead, *lengths_of(slides, "taps"), *lengths_of(slides, "windows")), locate
    )


def spread(x: Tensor, axes: Sequence[int], shape: Shape) -> Tensor:
    """`x` with its axes at these places in a larger shape, and repeated along the others."""
    return x.moved(shape, lambda index: tuple(index[axis] for axis in axes))


def combined_over(
    frame: Frame, op: str, terms: Tensor, axes: Sequence[int], fixed_order: bool = False
) -> Tensor:
    """Reduce over some axes, such as the taps."""
    lengths = [terms.shape[axis] for axis in axes]
    shape = tuple(n for axis, n in enumerate(terms.shape) if axis not in axes)
    if not 0 < (count := math.prod(lengths)) <= MOST_UNROLLED_TAPS:
        target = frame.allocate(ArrayType(shape, terms.dtype))
        return rules.reduce_into(frame, op, terms, axes, target, fixed_order)

    def element(index: Index) -> Node:
        nodes = []
        for positions in itertools.product(*map(range, lengths)):
            whole = list(index)
            for axis, position in zip(axes, positions, strict=True):
                whole.insert(axis, Affine(position))
            nodes.append(terms.at(tuple(whole)))
        return tensors.combined(op, nodes)

    return Formula(shape, terms.dtype, element, [terms], count * (terms.cost + 2))
