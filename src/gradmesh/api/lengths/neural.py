"""Attention and top-k along axes whose lengths are found at run time."""

import numpy as np

from gradmesh.api.lengths.bounded import aligned, axes_of, bounded, guarded, masked, packed
from gradmesh.api.lengths.rules import translate
from gradmesh.ir import BOOL, Value, Values, bind
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.reduction import identity
from gradmesh.primitives.arrays.top_k import TopK
from gradmesh.primitives.neural.attention import Attention


@translate.register
def _attention(op: Attention, q: Value, k: Value, v: Value, *mask: Value) -> Values:
    """The padding joins the mask, so machine code skips its blocks."""
    *batch, head, query, key, depth, width = range(q.ndim + 2)
    scores = [*batch, head, query, key]
    labels: list[list[int | None]] = [[*batch, head, query, depth], [*batch, key, depth]]
    labels.append([*batch, key, width])
    labels += [[None if n == 1 else a for a, n in zip(scores, x.shape, strict=True)] for x in mask]
    given, axes = aligned(list(map(packed, (q, k, v, *mask))), labels)
    data = [masked(x, 0) for x in given]
    room = tuple(axes[label].room for label in scores)
    is_causal = op.diagonal == 0 and axes[query] == axes[key]
    # A mask over both would take memory for each pair. A causal query sees no padding anyway.
    hidden = (
        [query, key]
        if mask and query in labels[3]
        else [query]
        if is_causal and not mask
        else [key]
    )
    absent = False if not mask or mask[0].dtype == BOOL else -np.inf
    for label in (own for own in hidden if not axes[own].is_fixed):
        counts = axes[label].counts(room, scores.index(label))
        data[3:] = [scalar.where(counts, data[3], absent) if data[3:] else counts]
    rows = [axes[label] for label in scores[:-1]]
    result, logsumexp = bind(op, *data)
    return [guarded(bounded(result, [*rows, axes[width]])), guarded(bounded(logsumexp, rows))]


@translate.register
def _top_k(op: TopK, x: Value) -> Value:
    x = packed(x, [x.ndim - 1])
    worst = identity("maximum" if op.largest else "minimum", x.dtype)
    positions = op(masked(x, np.nan if x.dtype.kind == "f" else worst))
    return bounded(positions, [*axes_of(x)[:-1], axes_of(positions)[-1]])
