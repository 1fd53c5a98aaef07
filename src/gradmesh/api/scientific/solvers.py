"""Solvers beyond the array API's, with the signatures of NumPy and SciPy."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.lengths.bounded import broadcast_shapes
from gradmesh.api.lengths.integers import has_symbols
from gradmesh.api.numpy.outputs import stored
from gradmesh.api.operands import as_array, as_axes, cast, shape_of, value_of
from gradmesh.api.scope import is_eager
from gradmesh.api.standard import elementwise, linalg, manipulation, statistics
from gradmesh.api.standard.linalg import OnFailure, computed, gives_nan, matrices, solve_by
from gradmesh.ir import FLOAT64, bind
from gradmesh.primitives.linalg.decompositions import LeastSquares
from gradmesh.primitives.linalg.solving import TriangularSolve

_EPSILON = float(np.finfo(np.float64).eps)


def solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    *,
    on_failure: OnFailure = "raise",
) -> Array:
    """The `x` with `a @ x == b`, reading only the upper or `lower` triangle of `a`.

    With a `trans` of `"T"` or `"C"`, the system is that triangle's transpose or adjoint.
    """
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f"solve_triangular needs a trans of 'N', 'T' or 'C', got {trans!r}")
    a = matrices("solve_triangular", a)
    if trans not in (0, "N"):
        a, lower = (elementwise.conj(a) if trans in (2, "C") else a).mT, not lower
    op = TriangularSolve(bool(lower), bool(unit_diagonal), gives_nan=gives_nan(on_failure))
    return solve_by("solve_triangular", op, a, b)


def cho_factor(
    a: ArrayLike,
    lower: bool = False,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    on_failure: OnFailure = "raise",
) -> tuple[Array, bool]:
    """The upper or `lower` Cholesky factor, and which it is, as `cho_solve` takes them."""
    return linalg.cholesky(a, upper=not lower, on_failure=on_failure), lower


def cho_solve(
    c_and_lower: tuple[ArrayLike, bool],
    b: ArrayLike,
    overwrite_b: bool = False,
    check_finite: bool = True,
    *,
    on_failure: OnFailure = "raise",
) -> Array:
    """The `x` with `a @ x == b`, given a Cholesky factor of `a` and whether it is the lower one."""
    if not isinstance(c_and_lower, tuple | list) or len(c_and_lower) != 2:
        raise TypeError("cho_solve needs a pair first: the factor, and whether it is the lower one")
    factor, lower = c_and_lower
    x = as_array(b)[:, None] if np.ndim(b) == 1 else b
    for trans in ("N", "C") if lower else ("C", "N"):
        x = solve_triangular(factor, x, trans, bool(lower), on_failure=on_failure)
    return as_array(x[..., 0] if np.ndim(b) == 1 else x)


def lstsq(
    a: ArrayLike, b: ArrayLike, rcond: ArrayLike = None, *, on_failure: OnFailure = "raise"
) -> tuple[Array, Array, Array, Array]:
    """The shortest `x` that minimises `|a @ x - b|`, the squared residuals, and `a`'s rank and
    singular values, of which those up to `rcond` times the largest count as zero.

    The residuals are empty unless `a` is tall. For one matrix in eager code they are also empty if
    its rank is not full, as in NumPy.
    """
    a, b = matrices("lstsq", a, square=False), as_array(b)
    (rows, columns), sides = a.shape[-2:], b[:, None] if b.ndim == 1 else b
    is_fixed = not has_symbols((shape_of(a), shape_of(sides)))
    if sides.ndim < 2 or (is_fixed and sides.shape[-2] != rows):
        raise np.linalg.LinAlgError(f"lstsq needs {rows} rows on the right, got shape {b.shape}")
    batch = broadcast_shapes(shape_of(a)[:-2], shape_of(sides)[:-2])
    a, sides = (manipulation.broadcast_to(x, batch + x.shape[-2:]) for x in (a, sides))
    longer = max(rows, columns) if is_fixed else elementwise.maximum(rows, columns)
    limit = Array(cast(_EPSILON * longer if rcond is None else rcond, FLOAT64))
    # LAPACK takes any other tolerance to mean the unit of rounding.
    limit = elementwise.where((limit > 0) & (limit < 1), limit, _EPSILON / 2)
    limits = value_of(manipulation.broadcast_to(limit, batch))
    op = LeastSquares(gives_nan=gives_nan(on_failure))
    x, values = computed(lambda *operands: bind(op, *operands, limits), a, sides)
    rank = statistics.count_nonzero(values > values[..., :1] * limit[..., None], -1)
    if is_fixed and (rows <= columns or (not batch and is_eager() and int(rank) < columns)):
        residuals = values[..., :0].copy()
    else:
        errors = sides - a @ x
        residuals = statistics.sum(elementwise.real(errors * elementwise.conj(errors)), -2)
        if not is_fixed:
            residuals = residuals[..., : (rows > columns) * residuals.shape[-1]]
    return x[..., 0] if b.ndim == 1 else x, residuals, rank.astype(np.int32), values


def cond(x: ArrayLike, p: float | str | None = None) -> Array:
    """The condition number in the `p`-norm. That of a singular matrix is infinite."""
    x = matrices("cond", x, square=p not in (None, 2, -2))
    if 0 in x.shape[-2:]:
        raise np.linalg.LinAlgError("cond is not defined on empty arrays")
    if p is None or p in (2, -2):
        values = linalg.svdvals(x)
        ratio = values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    else:
        inverse = linalg.inv(x, on_failure="nan")
        ratio = linalg.matrix_norm(x, ord=p) * linalg.matrix_norm(inverse, ord=p)
    has_nan = statistics.any(elementwise.isnan(x), (-2, -1))
    return elementwise.where(elementwise.isnan(ratio) & ~has_nan, math.inf, ratio)


def tensorsolve(a: ArrayLike, b: ArrayLike, axes: Sequence[int] | None = None) -> Array:
    """The `x` with `tensordot(a, x, x.ndim) == b`, once `axes` of `a` have been moved last."""
    a, b = as_array(a), as_array(b)
    if axes is not None:
        moved = as_axes(axes, a.ndim)
        a = manipulation.moveaxis(a, moved, tuple(range(a.ndim - len(moved), a.ndim)))
    shape = a.shape[b.ndim :]
    if a.size != math.prod(shape) ** 2:
        raise np.linalg.LinAlgError(
            f"tensorsolve needs as many equations as unknowns, got shapes {a.shape} and {b.shape}"
        )
    return linalg.solve(a.reshape(math.prod(shape), math.prod(shape)), b.reshape(-1)).reshape(shape)


def tensorinv(a: ArrayLike, ind: int = 2) -> Array:
    """The inverse for `tensordot` over `ind` axes."""
    if ind < 1:
        raise ValueError(f"tensorinv needs a positive ind, got {ind}")
    a = as_array(a)
    inverse = linalg.inv(a.reshape(math.prod(a.shape[ind:]), -1))
    return inverse.reshape(a.shape[ind:] + a.shape[:ind])


def multi_dot(arrays: Sequence[ArrayLike], *, out: Any = None) -> Array:
    """The product of matrices, in the order that takes least work. Each end may be a vector."""
    factors = list(map(as_array, arrays))
    if len(factors) < 2:
        raise ValueError(f"multi_dot needs at least two arrays, got {len(factors)}")
    if any(x.ndim != 2 for x in factors[1:-1]) or not {factors[0].ndim, factors[-1].ndim} <= {1, 2}:
        raise np.linalg.LinAlgError(f"multi_dot needs matrices, got {[x.shape for x in factors]}")
    sizes = [math.prod(factors[0].shape[:-1]), *(len(x) for x in factors[1:])]
    sizes.append(math.prod(factors[-1].shape[1:]))

    @functools.cache
    def best(start: int, stop: int) -> tuple[int, int]:
        """The least work for a run of the factors, and where to cut it."""
        options = (
            (best(start, n)[0] + best(n, stop)[0] + sizes[start] * sizes[n] * sizes[stop], n)
            for n in range(start + 1, stop)
        )
        return min(options, default=(0, start))

    def product(start: int, stop: int) -> Array:
        cut = best(start, stop)[1]
        return factors[start] if cut == start else product(start, cut) @ product(cut, stop)

    return stored(product(0, len(factors)), out)
