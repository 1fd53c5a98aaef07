"""Linear algebra on the last two axes. Arrays stay split over the others.

Where a function has `on_failure`, a matrix that cannot be factorised raises `LinAlgError`, which
names it; or with `"nan"`, its results are NaN.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import Unsupported
from gradmesh.api.lengths import symbolic
from gradmesh.api.lengths.bounded import broadcast_shapes
from gradmesh.api.lengths.integers import has_symbols
from gradmesh.api.operands import (
    as_array,
    as_axes,
    cast,
    common_dtype,
    read_only,
    shape_of,
    value_of,
    viewable,
)
from gradmesh.api.standard import elementary, elementwise, indexing, searching, statistics
from gradmesh.api.standard.compile_when_large import fused
from gradmesh.api.standard.creation import eye
from gradmesh.api.standard.manipulation import broadcast_arrays, broadcast_to, moveaxis, stack
from gradmesh.api.standard.products import matmul, matrix_transpose, tensordot, vecdot
from gradmesh.ir import FLOAT64, DType, Primitive, Value, Values, bind, is_inexact
from gradmesh.ir.types import HALVES
from gradmesh.layout import NO_MESH
from gradmesh.primitives.arrays import movement
from gradmesh.primitives.arrays.gather_scatter import Gather
from gradmesh.primitives.arrays.movement import Iota
from gradmesh.primitives.linalg import decompositions, solving
from gradmesh.primitives.linalg.matrix import Matrix
from gradmesh.primitives.precision import real_dtype, working

__all__ = [
    "cholesky", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv", "matmul",
    "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "norm", "outer", "pinv", "qr",
    "slogdet", "solve", "svd", "svdvals", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip

OnFailure = Literal["raise", "nan"]


class EigResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class QRResult(NamedTuple):
    Q: Array
    R: Array


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def _inexact(*arrays: ArrayLike) -> DType:
    dtype = common_dtype(*arrays)
    return dtype if is_inexact(dtype) else FLOAT64


def matrices(what: str, x: ArrayLike, square: bool = True) -> Array:
    shape = shape_of(x)
    if square and len(shape) > 1 and shape[-1] != shape[-2]:
        shape = (*shape[:-2], *map(operator.index, shape[-2:]))
    if len(shape) < 2 or (square and shape[-1] != shape[-2]):
        raise np.linalg.LinAlgError(f"{what} needs {'square ' * square}matrices, got shape {shape}")
    return viewable(x)


def gives_nan(on_failure: str) -> bool:
    if on_failure not in ("raise", "nan"):
        raise ValueError(f"on_failure needs 'raise' or 'nan', got {on_failure!r}")
    return on_failure == "nan"


def computed(function: Callable[..., Values], *arrays: Array) -> list[Array]:
    """The results of a function of values, which gets them in their working dtype."""
    dtype = _inexact(*arrays)
    results = map(Array, function(*(cast(x, working(dtype)) for x in arrays)))
    return [x.astype(dtype) if dtype in HALVES and x.dtype.kind == "f" else x for x in results]


def _call(op: Primitive, *arrays: Array) -> list[Array]:
    return computed(functools.partial(bind, op), *arrays)


def cholesky(a: ArrayLike, /, *, upper: bool = False, on_failure: OnFailure = "raise") -> Array:
    """The lower, or upper, factor of positive definite matrices, from that triangle of them."""
    a, op = matrices("cholesky", a), decompositions.Cholesky(gives_nan=gives_nan(on_failure))
    return _call(op, a.mT)[0].mT if upper else _call(op, a)[0]


def det(a: ArrayLike) -> Array:
    """The determinant."""
    return _call(decompositions.Determinant(), matrices("det", a))[0]


def slogdet(a: ArrayLike) -> SlogdetResult:
    """The determinant's sign, and the logarithm of its size."""
    op = decompositions.Determinant(logarithm=True)
    return SlogdetResult(*_call(op, matrices("slogdet", a)))


def _eigen(what: str, a: ArrayLike, vectors: bool, triangle: Any, on_failure: str) -> list[Array]:
    """With a triangle, of a Hermitian matrix."""
    if triangle is not None and triangle.upper() not in ("L", "U"):
        raise ValueError(f"{what} needs a UPLO of 'L' or 'U', got {triangle!r}")
    side: Any = (triangle or "L").upper()
    op = decompositions.Eigen(bool(triangle), vectors, side, gives_nan=gives_nan(on_failure))
    return _call(op, matrices(what, a))


def eig(a: ArrayLike, *, on_failure: OnFailure = "raise") -> EigResult:
    """The eigenvalues and eigenvectors, as complex numbers."""
    return EigResult(*_eigen("eig", a, True, None, on_failure))


def eigvals(a: ArrayLike, *, on_failure: OnFailure = "raise") -> Array:
    """The eigenvalues, as complex numbers."""
    return _eigen("eigvals", a, False, None, on_failure)[0]


def eigh(a: ArrayLike, UPLO: str = "L", *, on_failure: OnFailure = "raise") -> EigResult:
    """The ascending eigenvalues and the eigenvectors of Hermitian matrices, from one triangle."""
    return EigResult(*_eigen("eigh", a, True, UPLO, on_failure))


def eigvalsh(a: ArrayLike, UPLO: str = "L", *, on_failure: OnFailure = "raise") -> Array:
    """The eigenvalues that `eigh` gives."""
    return _eigen("eigvalsh", a, False, UPLO, on_failure)[0]


def solve_by(
    what: str, method: Callable[[Value, Value], Value], a: ArrayLike, b: ArrayLike
) -> Array:
    """Broadcast a solve. Right-hand sides that share a matrix become its columns."""
    a, b = matrices(what, a), viewable(b)
    given, is_vector = shape_of(b), b.ndim == 1
    if not given or given[-min(2, b.ndim)] != shape_of(a)[-1]:
        raise ValueError(f"{what} needs {a.shape[-1]} rows on the right, got shape {b.shape}")

    def solved(matrix: Value, sides: Value) -> list[Value]:
        sides = movement.reshape(sides, (*given, 1)) if is_vector else sides
        batch = broadcast_shapes(matrix.shape[:-2], sides.shape[:-2])
        # A length that is known only at run time cannot be merged with the columns.
        shared = 0 if has_symbols(batch) else max(0, sides.ndim - matrix.ndim)
        matrix = movement.broadcast_to(matrix, batch[shared:] + matrix.shape[-2:])
        sides = movement.broadcast_to(sides, batch + sides.shape[-2:])
        x = method(matrix, solving.as_columns(sides, shared) if shared else sides)
        x = solving.from_columns(x, sides.shape, shared) if shared else x
        return [movement.reshape(x, x.shape[:-1]) if is_vector else x]

    return computed(solved, a, b)[0]


def solve(a: ArrayLike, b: ArrayLike, *, on_failure: OnFailure = "raise") -> Array:
    """The `x` with `a @ x == b`. `b` is one vector, or matrices."""
    return solve_by(
        "solve", functools.partial(solving.solve, gives_nan=gives_nan(on_failure)), a, b
    )


def _identity(x: Array) -> Array:
    return eye(x.shape[-1], dtype=x.dtype, device=NO_MESH)


def inv(a: ArrayLike, *, on_failure: OnFailure = "raise") -> Array:
    """The inverse."""
    a = matrices("inv", a)
    return solve(a, _identity(a), on_failure=on_failure)


def qr(a: ArrayLike, mode: str = "reduced") -> Any:
    """An orthonormal `Q` and an upper triangular `R`, `"reduced"` or `"complete"`; or `"r"`."""
    if mode == "raw":
        raise Unsupported("qr has no mode 'raw'")
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"qr needs the mode 'reduced', 'complete' or 'r', got {mode!r}")
    q, r = _call(decompositions.Qr(mode == "complete"), matrices("qr", a, square=False))
    return r if mode == "r" else QRResult(q, r)


def svd(
    a: ArrayLike,
    full_matrices: bool = True,
    compute_uv: bool = True,
    hermitian: bool = False,
    *,
    on_failure: OnFailure = "raise",
) -> Any:
    """The singular value decomposition `(U, S, Vh)`, or without `compute_uv` only `S`."""
    if hermitian:
        values, *vectors = _eigen("svd", a, compute_uv, "L", on_failure)
        order = searching.argsort(abs(values))[..., ::-1]
        values = indexing.take_along_axis(values, order, -1)
        if not compute_uv:
            return abs(values)
        u = indexing.take_along_axis(vectors[0], order[..., None, :], -1)
        signed = elementwise.where(values[..., None, :] < 0, -u, u)
        return SVDResult(u, abs(values), elementwise.conj(signed.mT))
    mode = "values" if not compute_uv else "complete" if full_matrices else "reduced"
    op = decompositions.Svd(mode, gives_nan=gives_nan(on_failure))
    results = _call(op, matrices("svd", a, square=False))
    return SVDResult(*results) if compute_uv else results[0]


def svdvals(x: ArrayLike, /, *, on_failure: OnFailure = "raise") -> Array:
    """The singular values, from the largest."""
    values: Array = svd(x, compute_uv=False, on_failure=on_failure)
    return values


def _tolerance(x: Array, rtol: ArrayLike) -> Array:
    dtype = real_dtype(working(_inexact(x)))
    rtol = max(x.shape[-2:]) * float(np.finfo(dtype).eps) if rtol is None else rtol
    return broadcast_to(Array(cast(rtol, dtype)), x.shape[:-2])


def pinv(
    a: ArrayLike,
    rcond: ArrayLike = None,
    hermitian: bool = False,
    *,
    rtol: ArrayLike = None,
    on_failure: OnFailure = "raise",
) -> Array:
    """The pseudo-inverse, without singular values up to `rtol`, or `rcond`, times the largest."""
    if rcond is not None and rtol is not None:
        raise ValueError("pinv takes rcond or rtol, but not both")
    a = matrices("pinv", a, square=False)
    op = decompositions.PseudoInverse(gives_nan=gives_nan(on_failure))
    limit = value_of(_tolerance(a, rtol if rcond is None else rcond))
    return computed(lambda x: [op((Matrix(x).hermitian().value if hermitian else x), limit)], a)[0]


def matrix_rank(
    A: ArrayLike, tol: ArrayLike = None, hermitian: bool = False, *, rtol: ArrayLike = None
) -> Array:
    """The number of singular values above `tol`, or above `rtol` times the largest."""
    if tol is not None and rtol is not None:
        raise ValueError("matrix_rank takes tol or rtol, but not both")
    x = as_array(A)
    if x.ndim < 2:
        return statistics.any(x).astype(np.int64)
    values = svd(x, compute_uv=False, hermitian=hermitian)
    if tol is None:
        return statistics.count_nonzero(
            values > values[..., :1] * _tolerance(x, rtol)[..., None], -1
        )
    return statistics.count_nonzero(values > as_array(tol)[..., None], -1)


def matrix_power(a: ArrayLike, n: int) -> Array:
    """The product of `n` factors, of the inverse if `n` is negative."""
    x, n = matrices("matrix_power", a), operator.index(n)
    if n == 0:
        return elementwise.where(True, _identity(x), x)
    result = x = inv(x) if n < 0 else x
    for digit in f"{abs(n):b}"[1:]:
        result = result @ result @ x if digit == "1" else result @ result
    return result


def diagonal(x: ArrayLike, /, offset: int = 0) -> Array:
    """A read-only view of a diagonal, above the main one if `offset` is positive."""
    x = matrices("diagonal", x, square=False)
    row, column = max(0, -offset), max(0, offset)
    *batch, rows, columns = shape_of(x)
    count: Any = symbolic.maximum(0, symbolic.minimum(rows - row, columns - column))
    return read_only(
        x,
        lambda value: Gather(value.ndim - 2)(value, Iota(count, row)(), Iota(count, column)()),
        (*batch, count),
        [*((axis,) for axis in range(x.ndim - 2)), (-2, -1)],
    )


def trace(x: ArrayLike, /, offset: int = 0, *, dtype: Any = None) -> Array:
    """The sum of a diagonal."""
    return statistics.sum(diagonal(x, offset), -1, dtype=dtype)


def outer(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Each element of one vector times each of another."""
    if np.ndim(x1) != 1 or np.ndim(x2) != 1:
        raise ValueError(f"outer needs vectors, got shapes {np.shape(x1)} and {np.shape(x2)}")
    return elementwise.multiply(as_array(x1)[:, None], x2)


def cross(x1: ArrayLike, x2: ArrayLike, /, axis: int = -1) -> Array:
    """The cross product of the vectors of length 3 along an axis."""
    x, y = moveaxis(x1, axis, -1), moveaxis(x2, axis, -1)
    if x.shape[-1] != 3 or y.shape[-1] != 3:
        raise ValueError(f"cross needs vectors of length 3, got {x.shape[-1]} and {y.shape[-1]}")
    x, y = map(as_array, broadcast_arrays(x, y))
    return stack(
        [x[..., i - 2] * y[..., i - 1] - x[..., i - 1] * y[..., i - 2] for i in range(3)], axis
    )


@fused
def vector_norm(
    x: ArrayLike,
    /,
    axis: int | Sequence[int] | None = None,
    *,
    keepdims: bool = False,
    ord: float = 2,
) -> Array:
    """The `ord`-norm over some axes, or all."""
    dtype = _inexact(x)
    wide = Array(cast(x, working(dtype)))
    size = wide if ord == 2 and dtype.kind != "c" else abs(wide)
    if ord == math.inf and 0 in [size.shape[a] for a in as_axes(axis, size.ndim)]:
        result = statistics.sum(size, axis, keepdims=keepdims)
    elif ord in (math.inf, -math.inf):
        result = (statistics.max if ord > 0 else statistics.min)(size, axis, keepdims=keepdims)
    else:
        result = statistics.sum(size != 0 if ord == 0 else size**ord, axis, keepdims=keepdims)
        if ord == 2:
            result = elementary.sqrt(result)
        elif ord:
            result = elementwise.flat_where_zero(
                result, result ** (1 / ord), 0 if ord > 0 else math.inf
            )
    return Array(cast(result, real_dtype(dtype)))


def matrix_norm(x: ArrayLike, /, *, keepdims: bool = False, ord: float | str = "fro") -> Array:
    """The norm `"fro"`, `"nuc"`, 1, 2 or infinity, or with a negative `ord` the matching least."""
    x = matrices("matrix_norm", x, square=False)
    if ord == "fro":
        result = vector_norm(x, (-2, -1))
    elif ord == "nuc":
        result = statistics.sum(svdvals(x), -1)
    elif not isinstance(ord, str) and abs(ord) in (1, 2, math.inf):
        sizes = svdvals(x) if abs(ord) == 2 else vector_norm(x, -2 if abs(ord) == 1 else -1, ord=1)
        result = vector_norm(sizes, -1, ord=math.copysign(math.inf, ord))
    else:
        raise ValueError(
            f"matrix_norm needs 'fro', 'nuc', or plus or minus 1, 2 or inf, got {ord!r}"
        )
    return result[..., None, None] if keepdims else result


def norm(
    x: ArrayLike, ord: Any = None, axis: int | Sequence[int] | None = None, keepdims: bool = False
) -> Array:
    """NumPy's `norm`: `vector_norm` over one axis, and `matrix_norm` over two."""
    x = as_array(x)
    axes = as_axes(axis, x.ndim)
    if (ord is None and axis is None) or (len(axes) == 1 and not isinstance(ord, str)):
        return vector_norm(x, axis, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise ValueError(f"norm of order {ord!r} cannot be taken over {len(axes)} axes")
    result = matrix_norm(moveaxis(x, axes, (-2, -1)), ord="fro" if ord in (None, "f") else ord)
    kept = tuple(1 if own in axes else length for own, length in enumerate(x.shape))
    return result.reshape(kept) if keepdims else result
