"""The matrix decompositions that XLA has on every kind of device. The host computes the rest."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from gradmesh.backends.xla.rules import lower
from gradmesh.primitives.linalg.decompositions import (
    Cholesky,
    Determinant,
    Eigen,
    LeastSquares,
    PseudoInverse,
    Qr,
    Svd,
)
from gradmesh.primitives.linalg.library import Fallible as Fallible
from gradmesh.primitives.linalg.solving import FactoredSolve, Lu, Solve, TriangularSolve
from gradmesh.primitives.linalg.sparse import SparseProduct
from gradmesh.primitives.long_sums import doubled


@lower.register
def _solve(op: Solve, a: Array, b: Array) -> Array:
    return jnp.asarray(jnp.linalg.solve(a, b))


@lower.register
def _lu(op: Lu, a: Array) -> Sequence[Array]:
    factors, pivots, _ = lax.linalg.lu(a)
    return factors.mT, pivots + 1, (factors.diagonal(0, -2, -1) == 0).any(-1)


@lower.register
def _factored_solve(op: FactoredSolve, a: Array, b: Array, *found: Array) -> Array:
    factors = found[0].mT.astype(a.dtype)
    order = lax.linalg.lu_pivots_to_permutation(found[1] - 1, a.shape[-1])[..., None]
    x = b if op.transposed else jnp.take_along_axis(b, order, -2)
    for lower_half in (not op.transposed, op.transposed):
        options = {"lower": lower_half, "unit_diagonal": lower_half, "transpose_a": op.transposed}
        x = lax.linalg.triangular_solve(factors, x, left_side=True, **options)
    return jnp.take_along_axis(x, jnp.argsort(order, -2), -2) if op.transposed else x


@lower.register
def _triangular_solve(op: TriangularSolve, a: Array, b: Array) -> Array:
    x = lax.linalg.triangular_solve(a, b, left_side=True, lower=op.lower, unit_diagonal=op.unit)
    # Some implementations skip a division of zero by zero.
    is_singular = (a.diagonal(0, -2, -1) == 0).any(-1) & (not op.unit)
    return jnp.where(is_singular[..., None, None], jnp.nan, x)


def _inverse_factors(a: Array, tolerance: Array) -> tuple[Array, Array, Array]:
    """Two matrices whose product is the pseudo-inverse, and the singular values."""
    left, values, right = jnp.linalg.svd(a, full_matrices=False)
    scales = jnp.where(values <= values[..., :1] * tolerance[..., None], 0, 1 / values)
    return right.mT.conj() * scales[..., None, :], left.mT.conj(), values


def _product(x: Array, y: Array) -> Array:
    return jnp.matmul(x, y, precision=lax.Precision.HIGHEST)


@lower.register
def _pseudo_inverse(op: PseudoInverse, a: Array, tolerance: Array) -> Array:
    return _product(*_inverse_factors(a, tolerance)[:2])


@lower.register
def _least_squares(op: LeastSquares, a: Array, b: Array, tolerance: Array) -> Sequence[Array]:
    first, second, values = _inverse_factors(a.astype(doubled(a.dtype)), tolerance)
    return _product(first, _product(second, b)), values


@lower.register
def _cholesky(op: Cholesky, a: Array) -> Array:
    return jnp.asarray(jnp.linalg.cholesky(a, symmetrize_input=False))


@lower.register
def _determinant(op: Determinant, a: Array) -> Sequence[Array]:
    return jnp.linalg.slogdet(a) if op.logarithm else [jnp.linalg.det(a)]


@lower.register
def _eigen(op: Eigen, a: Array) -> Sequence[Array] | None:
    if not op.hermitian:
        return None
    return list(jnp.linalg.eigh(a, op.triangle, symmetrize_input=False))[: 1 + op.vectors]


@lower.register
def _svd(op: Svd, a: Array) -> Sequence[Array]:
    if op.mode == "values":
        return [jnp.linalg.svdvals(a)]
    return list(jnp.linalg.svd(a, full_matrices=op.mode == "complete"))


@lower.register
def _qr(op: Qr, a: Array) -> Sequence[Array]:
    return jnp.linalg.qr(a, "complete" if op.complete else "reduced")


@lower.register
def _sparse_product(op: SparseProduct, values: Array, x: Array, *pattern: Array) -> Array:
    targets, sources = pattern[:0:-1] if op.transposed else pattern[1:]
    total = jnp.zeros((op.shape[op.transposed], x.shape[1]), x.dtype)
    if not x.size:
        return total
    terms = values[:, None] * x[sources]
    return total.at[targets].add(terms, mode="drop", wrap_negative_indices=False)
