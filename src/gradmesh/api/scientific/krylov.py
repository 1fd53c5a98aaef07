"""Iterative solvers with SciPy's signatures, differentiated implicitly.

The methods are as in Saad, "Iterative Methods for Sparse Linear Systems" (2003).
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.control.loops import while_loop
from gradmesh.api.dtypes import floating
from gradmesh.api.operands import as_array, common_dtype, value_of
from gradmesh.api.scientific.implicit import Operator, solve_implicitly
from gradmesh.api.scientific.solvers import solve_triangular
from gradmesh.api.scope import invoke
from gradmesh.api.sharding import sparse
from gradmesh.api.standard import (
    creation,
    elementary,
    elementwise,
    linalg,
    manipulation,
    statistics,
)
from gradmesh.api.standard.elementwise import conj, where
from gradmesh.api.standard.products import tensordot
from gradmesh.layout import NO_MESH
from gradmesh.primitives.control.calls import require

# From the operator, the preconditioner, a residual, and a test of a residual's norm and the number
# of iterations, to the correction, that norm and that number.
Iteration = Callable[[Operator, Operator, Array, Callable[[Array, Array], Array]], Any]
_norm = linalg.vector_norm


def _dot(x: Array, y: Array) -> Array:
    return statistics.sum(conj(x) * y)


def _ratio(x: Array, y: Array) -> Array:
    """An exact solution makes both zero."""
    return where(y == 0, 0, x / y)


def _operator(a: Any) -> Operator:
    if callable(a):
        return partial(invoke, a)
    if not isinstance(a, sparse.SparseArray):
        a = sparse.SparseArray(a) if sparse.is_sparse(a) else as_array(a)
    return lambda x: a @ x


def _solve(
    what: str,
    iterate: Iteration,
    a: Any,
    b: ArrayLike,
    x0: ArrayLike,
    tolerances: tuple[float, float],
    limit: int | None,
    m: Any,
) -> tuple[Array, Array]:
    kinds = [np.empty((), a.dtype)] if hasattr(a, "dtype") else []
    b = as_array(b).astype(floating(common_dtype(b, *kinds)))
    precondition = (lambda x: x) if m is None else _operator(m)
    most = 10 * b.size if limit is None else limit

    def run(matvec: Operator, sides: Array, guess: Any, atol: float) -> tuple[Array, Array]:
        goal = elementwise.maximum(tolerances[0] * _norm(sides), atol)
        residual = sides if guess is None else sides - matvec(guess)
        x, size, count = iterate(
            matvec, precondition, residual, lambda size, count: (size > goal) & (count < most)
        )
        info = where(size <= goal, 0, elementwise.maximum(count, 1))
        return x if guess is None else where(_norm(sides) == 0, 0, x + guess), info

    def for_derivative(matvec: Operator, sides: Array) -> Array:
        x, info = run(matvec, sides, None, 0)
        message = f"the derivative of {what} did not converge in {most} iterations; raise maxiter="
        return Array(require(value_of(info == 0), value_of(x), message))

    guess = None if x0 is None else as_array(x0).astype(b.dtype)
    first = partial(run, guess=guess, atol=tolerances[1])
    is_symmetric = what == "cg" and b.dtype.kind != "c"
    return solve_implicitly(_operator(a), b, first, [for_derivative] * (2 - is_symmetric))


def _conjugate_gradients(matvec: Operator, precondition: Operator, r: Array, goes_on: Any) -> Any:
    def step(state: Any) -> Any:
        x, _, count, r, p, before = state
        z = precondition(r)
        now = _dot(r, z)
        p = z + _ratio(now, before) * p
        q = matvec(p)
        length = now / _dot(p, q)
        r = r - length * q
        return x + length * p, _norm(r), count + 1, r, p, now

    zero = creation.zeros_like(r)
    return while_loop(lambda s: goes_on(*s[1:3]), step, (zero, _norm(r), 0, r, zero, 0.0))[:3]


def _stabilised(matvec: Operator, precondition: Operator, first: Array, goes_on: Any) -> Any:
    def step(state: Any) -> Any:
        x, _, count, r, p, scale = state
        rho = _dot(first, r)
        p = r + scale * rho * p
        v = matvec(u := precondition(p))
        alpha = rho / _dot(first, v)
        s = r - alpha * v
        t = matvec(w := precondition(s))
        omega = _ratio(_dot(t, s), _dot(t, t))
        x, r = x + alpha * u + omega * w, s - omega * t
        return x, _norm(r), count + 1, r, p - omega * v, _ratio(alpha, omega * rho)

    zero = creation.zeros_like(first)
    start = zero, _norm(first), 0, first, zero, 0.0
    return while_loop(lambda s: goes_on(*s[1:3]), step, start)[:3]


def _minimal_residual(
    restart: int, matvec: Operator, precondition: Operator, b: Array, goes_on: Any
) -> Any:
    """It is preconditioned on the right, so the residual that it minimises is the true one."""
    length = min(restart, b.size)
    identity = creation.eye(length + 1, dtype=b.dtype, device=NO_MESH)

    def cycle(state: Any) -> Any:
        x, size, count, r, _ = state

        def step(inner: Any) -> Any:
            k, _, turns, triangle = inner
            w, column = matvec(precondition(basis[k].copy())), creation.zeros_like(identity[0])
            found = basis[: k + 1]
            # Twice is enough to make it orthogonal.
            for _ in range(2):
                weights = conj(tensordot(found, conj(w), w.ndim))
                w = w - tensordot(weights, found, 1)
                column[: k + 1] += weights
            rest = _norm(w)
            basis[k + 1] = w / where(rest == 0, 1, rest)
            column = turns @ column
            head = column[k]
            radius = elementary.hypot(abs(head), rest)
            c, s, upper, lower = head / radius, rest / radius, turns[k], turns[k + 1]
            turns[k], turns[k + 1] = conj(c) * upper + s * lower, c * lower - s * upper
            column[k] = radius
            triangle[k] = column
            return k + 1, abs(turns[k + 1, 0]) * size, turns, triangle

        # Outside the loop's state, so that eager code too writes a row in place.
        basis = manipulation.broadcast_to(creation.zeros_like(r), (length + 1, *r.shape)).copy()
        basis[0] = r / size
        start = 0, size, identity, identity
        k, _, turns, triangle = while_loop(
            lambda inner: (inner[0] < length) & goes_on(inner[1], count), step, start
        )
        sides = where(creation.arange(length + 1, device=NO_MESH) < k, turns[:, 0] * size, 0)
        weights = solve_triangular(triangle.T, sides, on_failure="nan")
        x = x + precondition(tensordot(weights[:k], basis[:k], 1))
        r = b - matvec(x)
        after = _norm(r)
        # A cycle that gains nothing would be repeated exactly.
        return x, after, count + 1, r, after < size

    start = creation.zeros_like(b), _norm(b), 0, b, True
    return while_loop(lambda s: goes_on(*s[1:3]) & s[4], cycle, start)[:3]


def cg(
    A: Any,
    b: ArrayLike,
    x0: ArrayLike = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Any = None,
) -> tuple[Array, Array]:
    """Solve `A @ x == b` by conjugate gradients, for a positive definite `A`.

    It returns `x`, and 0 if that converged or else the number of iterations. A derivative is one
    more solve, which raises `ValueError` unless it converges.

    Args:
        A: A dense or sparse matrix, or a linear function of an array like `b`.
        b: An array of any shape.
        x0: The first iterate.
        rtol: It ends once the residual's norm is at most this times that of `b`,
        atol: or at most this.
        maxiter: The most iterations, by default ten times the size of `b`.
        M: An approximate inverse of `A`, in any of its forms.
    """
    return _solve("cg", _conjugate_gradients, A, b, x0, (rtol, atol), maxiter, M)


def bicgstab(
    A: Any,
    b: ArrayLike,
    x0: ArrayLike = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Any = None,
) -> tuple[Array, Array]:
    """Like `cg` for any `A`, by stabilised biconjugate gradients."""
    return _solve("bicgstab", _stabilised, A, b, x0, (rtol, atol), maxiter, M)


def gmres(
    A: Any,
    b: ArrayLike,
    x0: ArrayLike = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    restart: int | None = None,
    maxiter: int | None = None,
    M: Any = None,
) -> tuple[Array, Array]:
    """Like `cg` for any `A`, by GMRES. `maxiter` counts cycles of `restart` steps, or of 20."""
    iterate = partial(_minimal_residual, restart or 20)
    return _solve("gmres", iterate, A, b, x0, (rtol, atol), maxiter, M)
