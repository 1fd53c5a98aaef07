"""Products of operands that are zero beyond lengths known only at run time.

where(i < n, a[i, k], 0) @ b   ->   where(i < n, the product of the first n rows, 0)
"""

import math
from collections.abc import Mapping, Sequence

from gradmesh.backends.native.ir import tensors
from gradmesh.backends.native.ir.expressions import Affine, Guard, Index, Node, constant
from gradmesh.backends.native.ir.folding import guarded
from gradmesh.backends.native.ir.tensors import Formula, Tensor
from gradmesh.backends.native.lower.domains import is_constant, support
from gradmesh.backends.native.lower.frame import Frame
from gradmesh.primitives.linalg.dot import Labels


def used_lengths(frame: Frame, x: Tensor, labels: Labels) -> dict[int, Affine]:
    """For each label that has one, the length beyond which an operand is zero."""
    if not x.is_ragged:
        return {}
    guards, outside = support(x.at(tensors.any_index(x.shape)), frame.facts)
    ends = [guard.position for guard in guards if is_constant(outside, 0)]
    return {
        labels[end.terms[0][0].number]: Affine(end.constant + 1, (), end.symbols)
        for end in ends
        if [step for _, step in end.terms] == [-1]
    }


def limit_of(
    group: Labels, used: Mapping[int, Affine], lengths: Mapping[int, int]
) -> Affine | None:
    """How many positions of some axes, merged into one, hold all that is not zero."""
    longer = [label for label in group if lengths[label] > 1]
    if not longer or longer[0] not in used:
        return None
    return used[longer[0]].times(math.prod(lengths[label] for label in longer[1:]))


def outer_labels(group: Labels, used: Mapping[int, Affine], lengths: Mapping[int, int]) -> Labels:
    """The axes before a ragged one, which are better taken as a batch."""
    ragged = next((number for number, label in enumerate(group) if label in used), 0)
    return tuple(label for label in group[:ragged] if lengths[label] > 1)


def repeated(x: Tensor, lengths: Sequence[int]) -> Tensor:
    return tensors.broadcast(x, (*lengths, *x.shape))


def zero_beyond(x: Tensor, labels: Labels, used: Mapping[int, Affine]) -> Tensor:
    ends = [(axis, used[label]) for axis, label in enumerate(labels) if label in used]

    def element(index: Index) -> Node:
        guards = [Guard.of(end.minus(index[axis]).shifted(-1)) for axis, end in ends]
        return guarded(guards, x.at(index), constant(0, x.dtype))

    formula = Formula(x.shape, x.dtype, element, [x])
    formula.is_ragged = True
    return formula if ends else x
