"""Complex matrix products, as one real product with twice the terms and twice the columns.

(a + ib) @ (c + id)   ->   [a, b] @ [[c, d], [-d, c]]
"""

import math
from collections.abc import Sequence
from functools import partial

from gradmesh.backends.native.ir.tensors import Tensor
from gradmesh.backends.native.lower import rules
from gradmesh.backends.native.lower.frame import Frame
from gradmesh.backends.native.routines.expansion import expand
from gradmesh.ir import Equation, Value
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.movement import reshape, transpose
from gradmesh.primitives.arrays.reduction import Reduce
from gradmesh.primitives.arrays.window import concatenate, crop_axis
from gradmesh.primitives.linalg.dot import Dot

# With no more rows, columns or terms than this, copying the parts costs more than it gains.
MOST_DIRECT = 3


@rules.lower_equation.register
def _dot(op: Dot, frame: Frame, equation: Equation, given: Sequence[Tensor]) -> list[Tensor] | None:
    if given[0].dtype.kind != "c":
        return None
    lengths = op.lengths(given[0].shape, given[1].shape)
    sizes = [math.prod(lengths[label] for label in group) for group in op.roles[1:]]
    function = _as_sum if min(sizes) <= MOST_DIRECT else _as_real_product
    return [expand(frame, partial(function, op), list(map(frame.view, given)))]


def _arranged(x: Value, own: Sequence[int], labels: Sequence[int]) -> Value:
    """With an axis for each label, of length 1 where it has none."""
    shape = tuple(x.shape[own.index(label)] if label in own else 1 for label in labels)
    return reshape(transpose(x, [own.index(label) for label in labels if label in own]), shape)


def _as_sum(op: Dot, x: Value, y: Value) -> Value:
    labels = [*op.result, *op.roles.inner]
    terms = scalar.multiply(_arranged(x, op.left, labels), _arranged(y, op.right, labels))
    axes = tuple(range(len(op.result), len(labels)))
    return Reduce("add", axes, op.replicated)(terms) if axes else terms


def _as_real_product(op: Dot, x: Value, y: Value) -> Value:
    if y.type.size > x.type.size:
        # The second operand is copied twice.
        return _as_real_product(Dot(op.right, op.left, op.result, op.replicated), y, x)
    batch, rows, inner, columns = op.roles
    left, right = (*batch, *rows, *inner), (*batch, *inner, *columns)
    result = (*batch, *rows, *columns)
    (a, b), (c, d) = (
        (scalar.real(z), scalar.imag(z))
        for z in (_arranged(x, op.left, left), _arranged(y, op.right, right))
    )
    down, across, axis = len(batch), len(batch) + len(inner), len(batch) + len(rows)
    halves = [concatenate([c, d], across), concatenate([scalar.negative(d), c], across)]
    both = Dot(left, right, result, op.replicated)(
        concatenate([a, b], axis), concatenate(halves, down)
    )
    count = c.shape[across]
    parts = (crop_axis(both, axis, start, start + count) for start in (0, count))
    return _arranged(scalar.make_complex(*parts), result, op.result)
