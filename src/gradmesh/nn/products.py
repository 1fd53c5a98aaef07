"""Dense layers and attention."""

import math
from collections.abc import Sequence

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.autodiff.gradients import stop_gradient
from gradmesh.api.lengths.bounded import broadcast_shapes
from gradmesh.api.operands import cast, value_of
from gradmesh.api.standard.elementary import exp
from gradmesh.api.standard.elementwise import where
from gradmesh.api.standard.products import as_factor
from gradmesh.api.standard.statistics import max as largest, sum as total
from gradmesh.ir import BOOL, DType, Shape, Value, bind
from gradmesh.ir.types import kind
from gradmesh.nn.activations import dropout
from gradmesh.nn.operands import float_dtype, rounded, widened
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.movement import Broadcast, broadcast_to, reshape
from gradmesh.primitives.base import defined_by
from gradmesh.primitives.linalg.dot import Dot
from gradmesh.primitives.neural.attention import Attention, over_keys
from gradmesh.primitives.precision import working


def linear(x: ArrayLike, weight: ArrayLike, bias: ArrayLike = None) -> Array:
    """`x @ weight.T + bias`, for a weight of shape `(outputs, inputs)`."""
    dtype = float_dtype("linear", x, weight, bias)
    rows, matrix = (as_factor(cast(own, dtype)) for own in (x, weight))
    if matrix.ndim != 2 or rows.shape[-1:] != matrix.shape[1:]:
        raise ValueError(
            f"linear needs shapes (..., inputs) and (outputs, inputs), got {rows.shape} and "
            f"{matrix.shape}"
        )
    *lead, inner, outer = range(rows.ndim + 1)
    product = Array(Dot((*lead, inner), (outer, inner), (*lead, outer))(rows, matrix))
    return rounded(product if bias is None else product + widened(bias, dtype), dtype)


def _batch_shape(q: Shape, k: Shape, v: Shape) -> Shape:
    """The axes before the heads, once the shapes are known to fit."""
    fits = min(len(q), len(k), len(v)) >= 2 and q[-1] == k[-1] and k[-3:-1] == v[-3:-1]
    if not fits or math.prod(q[-3:-2]) % max(1, math.prod(k[-3:-2])):
        raise ValueError(
            "attention needs (batch, heads, length, width), with one width for q and k, one length "
            f"and number of heads for k and v, and a multiple of that for q; got {q}, {k} and {v}"
        )
    return broadcast_shapes(q[:-3], k[:-3], v[:-3])


def _grouped_mask(mask: ArrayLike, scores: Shape, rows: Shape, dtype: DType) -> Value:
    """A mask for scores of one shape, with its heads and queries cut as `rows` says."""
    value = value_of(mask)
    if kind(value.dtype) not in "bf":
        raise TypeError(
            f"attention needs a boolean mask, or floats to add to the scores, got {value.dtype}; "
            "for ones and zeros, pass mask != 0"
        )
    pairs = zip(value.shape[::-1], scores[::-1], strict=False)
    # Lengths that are found at run time are compared then.
    fixed = [(own, length) for own, length in pairs if type(own) is type(length) is int]
    if value.ndim > len(scores) or any(own not in (1, length) for own, length in fixed):
        raise ValueError(f"attention needs a mask that broadcasts to {scores}, got {value.shape}")
    if repeated := defined_by(value, Broadcast):
        value = repeated[1]
    *batch, heads, queries, keys = (1,) * (len(scores) - value.ndim) + value.shape
    cut = (*rows[:2], queries) if heads > 1 else (1, 1, queries)
    cut = rows if heads > 1 and scores[-2] == 1 else cut
    value = reshape(value, (*batch, *cut, keys))
    return value if value.dtype == BOOL else convert(value, working(dtype))


def _with_dropout(op: Attention, operands: Sequence[Value], key: ArrayLike, p: float) -> Value:
    q, k, v, *mask = (x if x.dtype == BOOL else convert(x, working(x.dtype)) for x in operands)
    scores = Array(op.scores(q, k, mask))
    peak = stop_gradient(largest(scores, -1, keepdims=True)) if k.shape[-2] != 0 else 0
    weights = exp(scores - where(peak == -math.inf, 0, peak))
    sums = total(weights, -1, keepdims=True)
    values = Array(over_keys(value_of(dropout(key, weights, p)), v))  # type: ignore[arg-type]
    return value_of(values / where(sums == 0, 1, sums))


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    mask: ArrayLike = None,
    causal: bool = False,
    scale: ArrayLike = None,
    dropout_p: float = 0.0,
    key: ArrayLike = None,
) -> Array:
    """`softmax(q @ k.mT * scale) @ v`, in memory that is linear in the length, backward too.

    A query that may see no key gives zeros.

    Args:
        q: `(batch, heads, queries, width)`. There may be more batch axes, or none.
        k: `(batch, key heads, keys, width)`. Each head serves a run of the heads of `q`.
        v: As `k`, with any width.
        mask: True where a query may see a key, or floats to add to the scores. It broadcasts to
            `(batch, heads, queries, keys)`.
        causal: Whether query `i` sees only the keys up to `i`.
        scale: By default `1 / sqrt(width)`.
        dropout_p: The probability of dropping each weight. Above 0, all the weights are stored.
        key: The random key for that.
    """
    if dropout_p and key is None:
        raise TypeError("attention with dropout_p needs a random key, as in key=gm.random.key(0)")
    dtype = float_dtype("attention", q, k, v)
    queries, keys, values = (cast(x, dtype) for x in (q, k, v))
    batch = _batch_shape(queries.shape, keys.shape, values.shape)
    ndim = max(queries.ndim, keys.ndim, values.ndim)
    heads, length, width = (1, *queries.shape)[-3:]
    shared = math.prod(keys.shape[-3:-2])
    rows: Shape = (shared, heads // max(1, shared), length)
    if length == 1 and not causal:
        # Vectors run along the queries, so the heads of a group take their place.
        rows = (shared, 1, rows[1])
    queries = reshape(broadcast_to(queries, (*batch, heads, length, width)), (*batch, *rows, width))
    keys, values = (broadcast_to(x, (*batch, shared, *x.shape[-2:])) for x in (keys, values))
    operands = list(map(as_factor, (queries, keys, values)))
    if scale is None:
        scale = 1 / math.sqrt(max(1, width))
    elif not isinstance(scale, int | float):
        operands[0], scale = (
            value_of(widened(Array(queries), dtype) * widened(scale, dtype).reshape(())),
            1,
        )
    if mask is not None:
        operands.append(_grouped_mask(mask, (*batch, heads, length, keys.shape[-2]), rows, dtype))
    op = Attention(float(scale), 0 if causal else None)
    result = _with_dropout(op, operands, key, dropout_p) if dropout_p else bind(op, *operands)[0]
    shape = (*batch, heads, length, values.shape[-1])[-ndim:]
    return rounded(Array(reshape(result, shape)), dtype)
