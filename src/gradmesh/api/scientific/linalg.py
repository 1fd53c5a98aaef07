"""Linear algebra: all of NumPy's, and the solvers of SciPy that simulations need."""

from collections.abc import Callable
from typing import Any

from numpy.linalg import LinAlgError

from gradmesh.api import dispatch
from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.scientific.exponential import expm
from gradmesh.api.scientific.implicit import linear_solve
from gradmesh.api.scientific.krylov import bicgstab, cg, gmres
from gradmesh.api.scientific.solvers import (
    cho_factor,
    cho_solve,
    cond,
    lstsq,
    multi_dot,
    solve_triangular,
    tensorinv,
    tensorsolve,
)
from gradmesh.api.sharding.sparse import SparseArray
from gradmesh.api.standard.linalg import (
    cholesky,
    cross,
    det,
    diagonal,
    eig,
    eigh,
    eigvals,
    eigvalsh,
    inv,
    matmul,
    matrix_norm,
    matrix_power,
    matrix_rank,
    matrix_transpose,
    norm,
    outer,
    pinv,
    qr,
    slogdet,
    solve,
    svd,
    svdvals,
    tensordot,
    trace,
    vecdot,
    vector_norm,
)

__all__ = [
    "LinAlgError", "bicgstab", "cg", "cho_factor", "cho_solve", "cholesky", "cond", "cross", "det",
    "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "expm", "gmres", "inv", "linear_solve",
    "lstsq", "matmul", "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose",
    "multi_dot", "norm", "outer", "pinv", "qr", "slogdet", "solve", "solve_triangular", "svd",
    "svdvals", "tensordot", "tensorinv", "tensorsolve", "trace", "vecdot", "vector_norm",
]  # fmt: skip


def _numpy_pinv(a: ArrayLike, rcond: ArrayLike = None, *args: Any, **options: Any) -> Array:
    """NumPy's default tolerance is not the array API's."""
    return pinv(a, 1e-15 if rcond is None and "rtol" not in options else rcond, *args, **options)


def _scipy_cholesky(a: ArrayLike, lower: bool = False, **hints: Any) -> Array:
    return cholesky(a, upper=not lower)


def _scipy_solve(
    a: ArrayLike,
    b: ArrayLike,
    lower: bool = False,
    *,
    assume_a: str | None = None,
    transposed: bool = False,
    **hints: Any,
) -> Array:
    if transposed or assume_a not in (None, "gen", "general", "pos", "positive definite"):
        raise dispatch.Unsupported("solve takes only general and positive definite matrices")
    return cho_solve(cho_factor(a, lower), b) if (assume_a or "")[:1] == "p" else solve(a, b)


def _scipy_sparse(entries: Any, shape: Any = None, dtype: Any = None) -> Any:
    """SciPy's constructors keep their own meaning, unless the values are gradmesh's."""
    if not (isinstance(entries, tuple) and len(entries) == 2 and isinstance(entries[0], Array)):
        raise dispatch.Unsupported("a sparse matrix needs (values, (rows, columns))")
    matrix = SparseArray(entries, shape)
    return matrix if dtype is None else matrix.astype(dtype)


def _plain(function: Callable[..., Array]) -> Callable[..., Array]:
    """For one of SciPy's functions that is NumPy's as long as it gets only its matrix."""

    def call(*args: Any, **options: Any) -> Array:
        others = [name for name in options if not name.startswith(("overwrite", "check_finite"))]
        if others or len(args) != 1:
            raise dispatch.Unsupported(f"{function.__name__} takes only its matrix")
        return function(*args)

    return call


dispatch.register(
    "numpy.linalg",
    {name: globals()[name] for name in __all__ if name.islower()} | {"pinv": _numpy_pinv},
)
dispatch.register(
    "scipy.linalg",
    {
        **{own.__name__: own for own in (cho_factor, cho_solve, expm, solve_triangular)},
        **{own.__name__: _plain(own) for own in (det, eigvalsh, inv, pinv, svdvals)},
        "cholesky": _scipy_cholesky,
        "solve": _scipy_solve,
    },
)
dispatch.register(
    "scipy.sparse", dict.fromkeys(["coo_array", "csc_array", "csr_array"], _scipy_sparse)
)
dispatch.register("scipy.sparse.linalg", {"bicgstab": bicgstab, "cg": cg, "gmres": gmres})
