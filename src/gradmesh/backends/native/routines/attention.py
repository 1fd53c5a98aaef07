"""Lowering attention and its gradient: the layouts in which their tasks want the arrays."""

import math
from collections.abc import Sequence

from gradmesh.backends.native.ir import tensors
from gradmesh.backends.native.ir.recipes import Strided
from gradmesh.backends.native.ir.tensors import Tensor, View
from gradmesh.backends.native.lower import rules
from gradmesh.backends.native.lower.frame import Frame
from gradmesh.backends.native.lower.operands import in_rows, stored, stored_wide, widened
from gradmesh.backends.native.routines.attention_tasks import QUERIES, Attend, AttendBackward
from gradmesh.backends.native.routines.base import add_routine
from gradmesh.backends.native.routines.windows import combined_over
from gradmesh.backends.shard_memory import row_major
from gradmesh.ir import Equation, Var
from gradmesh.primitives.arrays.window import Span
from gradmesh.primitives.neural.attention import Attention, AttentionGradient

# The gradient has at least this many tasks if it can, whatever the cores, so that its bits depend
# on the shapes alone. Each further one holds a copy of its keys' gradients.
LEAST_TASKS = 8


def _dense(frame: Frame, x: Tensor) -> View:
    is_dense = (
        isinstance(x, View) and x.strides == View(x.type, x.buffer, row_major(x.shape)).strides
    )
    return x if isinstance(x, View) and is_dense else frame.copy(x, row_major(x.shape))


def _keys(frame: Frame, x: Tensor, q: Tensor) -> View:
    """Rows that lie far apart crowd into a few cache sets, so many queries repay a copy."""
    rows = stored_wide(frame, x)
    is_far = abs(rows.strides[-2]) > rows.shape[-1] and math.prod(q.shape[-3:-1]) > QUERIES
    return _dense(frame, rows) if is_far else rows


def _mask(frame: Frame, mask: Tensor) -> View:
    if isinstance(mask, View):
        own = [n if stride else 1 for n, stride in zip(mask.shape, mask.strides, strict=True)]
        mask = tensors.cropped(mask, [0] * len(own), tuple(own))
    *lead, queries, _ = mask.shape
    if queries == 1:
        return frame.view(widened(mask))
    spans = [Span.of(0, n) for n in mask.shape]
    spans[-2] = Span(0, queries, 0, -(-queries // QUERIES) * QUERIES)
    padded = tensors.windowed(widened(mask), spans)
    order = [*range(len(lead)), len(lead) + 1, len(lead)]
    return frame.copy(padded, tensors.ordered_strides(padded.shape, order))


def _by_query(frame: Frame, result: Var) -> View:
    """Heads usually join again, which then needs no copy."""
    ndim = result.ndim
    if ndim < 4 or result in frame.destinations:
        return in_rows(frame, result)
    order = [*range(ndim - 4), ndim - 2, ndim - 4, ndim - 3, ndim - 1]
    return frame.allocate(result.type, tensors.ordered_strides(result.shape, order))


def _without_elements(equation: Equation, q: Tensor, k: Tensor) -> list[Tensor] | None:
    """With no query or no key, all is zero. A width of 0 is left to NumPy."""
    if math.prod(q.shape[:-1]) and k.shape[-2]:
        return None
    return [tensors.filled(result.type, 0) for result in equation.results]


@rules.lower_equation.register
def _attention(
    op: Attention, frame: Frame, equation: Equation, operands: Sequence[Tensor]
) -> Sequence[Tensor] | None:
    if not all(x.size for x in operands):
        return _without_elements(equation, *operands[:2])
    q, k, v, *mask = operands
    views = [stored(frame, q), _keys(frame, k, q), _keys(frame, v, q)]
    masks = [_mask(frame, own) for own in mask]
    results = [_by_query(frame, equation.results[0]), in_rows(frame, equation.results[1])]
    queries, keys, values, result = map(Strided.of, (*views, results[0]))
    layout = Strided.of(masks[0]) if masks else None
    recipe = Attend(op.scale, op.diagonal, queries, keys, values, result, layout)
    add_routine(frame, recipe, [*views, *masks], results)
    return results


@rules.lower_equation.register
def _attention_gradient(
    op: AttentionGradient, frame: Frame, equation: Equation, operands: Sequence[Tensor]
) -> Sequence[Tensor] | None:
    if not all(x.size for x in operands):
        return _without_elements(equation, *operands[:2])
    q, k, v, seed, logsumexp, mean, *mask = operands
    views = [stored(frame, q), _keys(frame, k, q), _keys(frame, v, q), stored(frame, seed)]
    views += [_dense(frame, logsumexp), _dense(frame, mean)]
    masks = [_mask(frame, own) for own in mask]
    batch, blocks = math.prod(k.shape[:-2]), q.shape[-3] * -(-q.shape[-2] // QUERIES)
    parts = min(blocks, 1 << (-(-LEAST_TASKS // batch) - 1).bit_length())
    dq = _by_query(frame, equation.results[0])
    sums = []
    for result in equation.results[1:]:
        type = result.type.with_shape((parts, *result.shape))
        sums.append(
            frame.allocate(type, row_major(type.shape)) if parts > 1 else in_rows(frame, result)
        )
    queries, keys, values, seeds, own = map(Strided.of, (*views[:4], dq))
    layout = Strided.of(masks[0]) if masks else None
    recipe = AttendBackward(op.scale, op.diagonal, queries, keys, values, own, layout, seeds, parts)
    add_routine(frame, recipe, [*views, *masks], [dq, *sums])
    if parts == 1:
        return [dq, *sums]
    pairs = zip(sums, equation.results[1:], strict=True)
    return [
        dq,
        *(frame.store(combined_over(frame, "add", x, [0]), in_rows(frame, y)) for x, y in pairs),
    ]
