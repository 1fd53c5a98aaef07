"""Attention and its gradient, neither of which holds all the scores (Dao et al., 2022).

Queries have the shape `(*batch, group, queries, width)`: all heads of a group share the keys and
values, which have the shape `(*batch, keys, width)`. A last, optional operand is a mask with the
axes `(*batch, group, queries, keys)`, of which any may have length 1. A boolean mask says which
scores count, and any other is added to them.

Forward derivatives, and so those of higher order, are written with all the scores.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradmesh.ir import BOOL, ArrayType, NDArray, Value, Values, bind
from gradmesh.ir.primitive import Example, Factors, Primitive, Site, Tangent, Tangents
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.movement import filled, iota, reshape
from gradmesh.primitives.arrays.reduction import reduce, sum_to
from gradmesh.primitives.base import sample
from gradmesh.primitives.control.calls import Duals, OwnRules
from gradmesh.primitives.linalg.dot import Dot
from gradmesh.primitives.precision import working

# NumPy and XLA go through the queries in blocks of about this many scores, or else of this many
# queries, which keeps their products efficient.
BLOCK_SCORES, LEAST_QUERIES = 1 << 22, 32


def _product(pattern: str, x: Tangent, y: Tangent) -> Tangent:
    """An einsum over the last axes, such as `"gqd kd gqk"`. None is zero."""
    if x is None or y is None:
        return None
    groups = pattern.split()
    batch = tuple(range(4, 4 + x.ndim - len(groups[0])))
    left, right, result = (batch + tuple(map("gqkd".index, own)) for own in groups)
    return Dot(left, right, result)(x, y)


_scores = functools.partial(_product, "gqd kd gqk")
over_keys = functools.partial(_product, "gqk kd gqd")
_over_queries = functools.partial(_product, "gqk gqd kd")


def _total(*terms: Tangent) -> Tangent:
    present = [term for term in terms if term]
    return functools.reduce(scalar.add, present) if present else None


def _times(x: Tangent, y: Tangent | float) -> Tangent:
    return None if x is None or y is None else scalar.multiply(x, y)


def _column(x: Tangent) -> Tangent:
    return x and reshape(x, (*x.shape, 1))


@dataclass(frozen=True)
class Attending(Primitive):
    """With a `diagonal`, query `i` sees only the keys up to `i + diagonal`."""

    scale: float
    diagonal: int | None = None
    reads_halves = True

    def arithmetic(self, q: ArrayType, k: ArrayType, *others: ArrayType) -> int:
        return 2 * q.size * k.shape[-2]

    def localize(self, site: Site, *shards: Value) -> Values:
        if self.diagonal is None:
            return bind(self, *shards)
        return bind(
            replace(self, diagonal=self.diagonal + site.operand_interval(0, -2)[0]), *shards
        )

    def block_length(self, q: Sequence[int], k: Sequence[int]) -> int:
        return max(LEAST_QUERIES, BLOCK_SCORES // max(1, math.prod(q[:-2]) * k[-2]))

    def block_scores(self, xp: Any, first: Any, q: Any, k: Any, *mask: Any) -> Any:
        """The scores of the queries from `first` on, in NumPy or a library like it."""
        scores = q @ k[..., None, :, :].mT * self.scale
        for own in mask:
            scores = xp.where(own, scores, -np.inf) if own.dtype == BOOL else scores + own
        if self.diagonal is None:
            return scores
        last = xp.arange(q.shape[-2])[:, None] + first + self.diagonal
        return xp.where(xp.arange(k.shape[-2]) <= last, scores, -np.inf)

    def _blocks(self, q: NDArray, k: NDArray, mask: Sequence[NDArray]) -> Iterator[Any]:
        step = self.block_length(q.shape, k.shape)
        for first in range(0, max(1, q.shape[-2]), step):
            rows = slice(first, first + step)
            yield rows, [x[..., rows, :] if x.shape[-2] > 1 else x for x in mask]

    def scores(self, q: Value, k: Value, mask: Values) -> Value:
        scores = _times(_scores(q, k), self.scale)
        assert scores
        for own in mask:
            is_flags = own.dtype == BOOL
            scores = scalar.where(own, scores, -np.inf) if is_flags else scalar.add(scores, own)
        if self.diagonal is not None:
            ahead = scalar.subtract(iota(scores.shape[-2:], 1), iota(scores.shape[-2:], 0))
            scores = scalar.where(scalar.less_equal(ahead, self.diagonal), scores, -np.inf)
        return scores

    def _weights(self, q: Value, k: Value, logsumexp: Value, mask: Values) -> Value:
        shift = reshape(logsumexp, (*logsumexp.shape, 1))
        return scalar.exp(scalar.subtract(self.scores(q, k, mask), shift))

    def _score_tangent(self, q: Value, k: Value, dq: Tangent, dk: Tangent) -> Tangent:
        return _times(_total(_scores(dq, k), _scores(q, dk)), self.scale)


def _labels(q: ArrayType, mask: Sequence[ArrayType]) -> tuple[Any, Any, Any, list[Any]]:
    """The factors of arrays like the queries, like the keys, like the totals, and of the mask."""
    rows = list(range(q.ndim - 1))
    masks = [[a if x.shape[a] == q.shape[a] else None for a in rows] + [None] for x in mask]
    return [*rows, None], [*rows[:-2], None, None], rows, masks


def _widened(arrays: Sequence[NDArray]) -> list[NDArray]:
    return [x.astype(working(x.dtype), copy=False) for x in arrays]


@dataclass(frozen=True)
class Attention(Attending, OwnRules):
    """`(q, k, v)` to the result, and the `logsumexp` of each query's scores.

    Both are zero for a query that sees no key.
    """

    def infer(self, q: ArrayType, k: ArrayType, v: ArrayType, *_: ArrayType) -> list[ArrayType]:
        rows, dtype = q.shape[:-1], working(q.dtype)
        return [ArrayType((*rows, v.shape[-1]), dtype), ArrayType(rows, dtype)]

    def block(self, xp: Any, first: Any, q: Any, k: Any, v: Any, *mask: Any) -> tuple[Any, Any]:
        scores = self.block_scores(xp, first, q, k, *mask)
        peak = xp.max(scores, axis=-1, keepdims=True, initial=-np.inf)
        peak = xp.where(peak == -np.inf, 0, peak)
        weights = xp.exp(scores - peak)
        total = xp.sum(weights, axis=-1, keepdims=True)
        total = xp.where(total == 0, 1, total)
        return weights @ v[..., None, :, :] / total, (peak + xp.log(total))[..., 0]

    def evaluate(self, *arrays: NDArray) -> Sequence[NDArray]:
        q, k, v, *mask = _widened(arrays)
        blocks = [
            self.block(np, rows.start, q[..., rows, :], k, v, *own)
            for rows, own in self._blocks(q, k, mask)
        ]
        return [np.concatenate(parts, q.ndim - 2) for parts in zip(*blocks, strict=True)]

    def factors(self, q: ArrayType, k: ArrayType, v: ArrayType, *mask: ArrayType) -> Factors:
        queries, keys, rows, masks = _labels(q, mask)
        return Factors([queries, keys, keys, *masks], [queries, rows])

    def push(self, operands: Values, tangents: Tangents) -> Duals:
        (q, k, v, *mask), (dq, dk, dv, *dmask) = operands, tangents
        result, logsumexp = results = bind(self, *operands)
        weights = self._weights(q, k, logsumexp, mask)
        changes = _times(_total(self._score_tangent(q, k, dq, dk), *dmask), weights)
        growth = changes and reduce("add", changes, [changes.ndim - 1])
        shrinking = _times(_column(growth), scalar.negative(result))
        return results, [_total(over_keys(changes, v), over_keys(weights, dv), shrinking), growth]

    def pull(
        self, operands: Values, given: Sequence[int]
    ) -> tuple[Values, Callable[[Tangents], Tangents]]:
        results = bind(self, *operands)
        return results, self.pullback(operands, results, given)

    def pullback(
        self, operands: Values, results: Values, given: Sequence[int]
    ) -> Callable[[Tangents], Tangents]:
        (q, k, v, *mask), (result, logsumexp) = operands, results

        def backward(cotangents: Tangents) -> Tangents:
            (seed,) = filled(cotangents[:1], [result])
            mean = reduce("add", scalar.multiply(seed, result), [result.ndim - 1])
            mean = scalar.subtract(mean, cotangents[1]) if cotangents[1] else mean
            gradient = AttentionGradient(self.scale, self.diagonal)
            found = list(bind(gradient, q, k, v, seed, logsumexp, mean, *mask))
            if 3 in given:
                slopes = _slopes(self._weights(q, k, logsumexp, mask), v, seed, mean)[0]
                found.append(sum_to(slopes, mask[0].shape))
            return [found[position] for position in given]

        return backward

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        for diagonal, operands in _examples(rng):
            yield cls(0.4, diagonal), operands


def _slopes(weights: Value, v: Value, seed: Value, mean: Value) -> tuple[Value, Value]:
    """The cotangent of the scores, and that over their weights."""
    gains, shift = _scores(seed, v), _column(mean)
    assert gains and shift
    excess = scalar.subtract(gains, shift)
    return scalar.multiply(weights, excess), excess


@dataclass(frozen=True)
class AttentionGradient(Attending):
    """`(q, k, v, seed, logsumexp, mean)` to the cotangents of `q`, `k` and `v`.

    `seed` is the result's cotangent, and `mean` its product with the result, for each query.
    """

    def infer(self, *types: ArrayType) -> Sequence[ArrayType]:
        return [ArrayType(x.shape, working(x.dtype)) for x in types[:3]]

    def block(self, xp: Any, first: Any, *arrays: Any) -> tuple[Any, Any, Any]:
        q, k, v, seed, logsumexp, mean, *mask = arrays
        weights = xp.exp(self.block_scores(xp, first, q, k, *mask) - logsumexp[..., None])
        slopes = weights * (seed @ v[..., None, :, :].mT - mean[..., None]) * self.scale
        return slopes @ k[..., None, :, :], (slopes.mT @ q).sum(-3), (weights.mT @ seed).sum(-3)

    def evaluate(self, *arrays: NDArray) -> Sequence[NDArray]:
        q, k, v, seed, logsumexp, mean, *mask = _widened(arrays)
        dq, dk, dv = (np.zeros(x.shape, x.dtype) for x in (q, k, v))
        for rows, own in self._blocks(q, k, mask):
            cut = seed[..., rows, :], logsumexp[..., rows], mean[..., rows]
            dq[..., rows, :], *terms = self.block(np, rows.start, q[..., rows, :], k, v, *cut, *own)
            dk += terms[0]
            dv += terms[1]
        return [dq, dk, dv]

    def factors(self, *types: ArrayType) -> Factors:
        queries, keys, rows, masks = _labels(types[0], types[6:])
        return Factors([queries, keys, keys, queries, rows, rows, *masks], [queries, keys, keys])

    def jvp(self, operands: Values, results: Values, tangents: Tangents) -> Tangents:
        q, k, v, seed, logsumexp, mean, *mask = operands
        dq, dk, dv, dseed, dlogsumexp, dmean, *dmask = tangents
        weights = self._weights(q, k, logsumexp, mask)
        slopes, excess = _slopes(weights, v, seed, mean)
        exponent = self._score_tangent(q, k, dq, dk), _times(_column(dlogsumexp), -1), *dmask
        dweights = _times(_total(*exponent), weights)
        dexcess = _total(_scores(dseed, v), _scores(seed, dv), _times(_column(dmean), -1))
        dslopes = _total(_times(dweights, excess), _times(dexcess, weights))
        return [
            _times(_total(over_keys(dslopes, k), over_keys(slopes, dk)), self.scale),
            _times(_total(_over_queries(dslopes, q), _over_queries(slopes, dq)), self.scale),
            _total(_over_queries(dweights, seed), _over_queries(weights, dseed)),
        ]

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        for diagonal, (q, k, v, *mask) in _examples(rng):
            result, logsumexp = Attention(0.4, diagonal).evaluate(q, k, v, *mask)
            seed, mean = (sample(rng, *x.shape, dtype=x.dtype) for x in (result, logsumexp))
            yield cls(0.4, diagonal), [q, k, v, seed, logsumexp, mean, *mask]


def _examples(rng: np.random.Generator) -> Iterator[tuple[int | None, list[NDArray]]]:
    for diagonal, (heads, group, queries, keys, width, other), dtype, mask in [
        (0, (2, 2, 70, 101, 9, 5), np.float32, []),
        (None, (3, 1, 5, 7, 4, 4), np.float64, [sample(rng, 1, 1, 5, 7)]),
        (-1, (2, 3, 11, 6, 3, 10), np.float64, [sample(rng, 2, 1, 1, 6) > 0]),
    ]:
        shapes = (heads, group, queries, width), (heads, keys, width), (heads, keys, other)
        yield diagonal, [*(sample(rng, *shape, dtype=dtype) for shape in shapes), *mask]
