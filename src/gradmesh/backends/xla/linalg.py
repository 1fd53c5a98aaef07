"""The matrix decompositions that XLA has on every kind of device. The host computes the rest."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from gradmesh.backends.xla.rules import lower
from gradmesh.primitives.linalg.decompositions import Cholesky, Determinant, Eigen, Qr, Solve, Svd

# NumPy raises `LinAlgError` for some operands of these.
Fallible = Solve | Cholesky | Eigen | Svd


@lower.register
def _solve(op: Solve, a: Array, b: Array) -> Array:
    return jnp.asarray(jnp.linalg.solve(a, b))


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
    return list(jnp.linalg.eigh(a, "L", symmetrize_input=False))[: 1 + op.vectors]


@lower.register
def _svd(op: Svd, a: Array) -> Sequence[Array]:
    if op.mode == "values":
        return [jnp.linalg.svdvals(a)]
    return list(jnp.linalg.svd(a, full_matrices=op.mode == "complete"))


@lower.register
def _qr(op: Qr, a: Array) -> Sequence[Array]:
    return jnp.linalg.qr(a, "complete" if op.complete else "reduced")
