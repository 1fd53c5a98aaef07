"""Linear algebra on the last two axes. Arrays stay split over the others."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.operands import (
    as_array,
    as_axes,
    cast,
    common_dtype,
    read_only,
    value_of,
    viewable,
)
from gradmesh.api.standard import elementary, elementwise, statistics
from gradmesh.api.standard.compile_when_large import fused
from gradmesh.api.standard.creation import eye
from gradmesh.api.standard.manipulation import broadcast_arrays, broadcast_to, moveaxis, stack
from gradmesh.api.standard.products import matmul, matrix_transpose, tensordot, vecdot
from gradmesh.ir import FLOAT64, DType, Primitive, bind, is_inexact
from gradmesh.ir.types import HALVES
from gradmesh.layout import NO_MESH
from gradmesh.primitives.arrays.gather_scatter import Gather
from gradmesh.primitives.arrays.movement import Iota
from gradmesh.primitives.linalg import decompositions
from gradmesh.primitives.precision import real_dtype, working

__all__ = [
    "cholesky", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv", "matmul",
    "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "norm", "outer", "pinv", "qr",
    "slogdet", "solve", "svd", "svdvals", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip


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


def _matrices(what: str, x: ArrayLike, square: bool = True) -> Array:
    shape = np.shape(x)
    if len(shape) < 2 or (square and shape[-1] != shape[-2]):
        raise np.linalg.LinAlgError(f"{what} needs {'square ' * square}matrices, got shape {shape}")
    return viewable(x)


def _call(op: Primitive, *arrays: Array, extra: Sequence[Array] = ()) -> list[Array]:
    dtype = _inexact(*arrays)
    results = map(
        Array, bind(op, *(cast(x, working(dtype)) for x in arrays), *map(value_of, extra))
    )
    return [x.astype(dtype) if dtype in HALVES and x.dtype.kind == "f" else x for x in results]


def cholesky(x: ArrayLike, /, *, upper: bool = False) -> Array:
    """The lower, or upper, factor of positive definite matrices, from that triangle of them."""
    x = _matrices("cholesky", x)
    return (
        _call(decompositions.Cholesky(), x.mT)[0].mT
        if upper
        else _call(decompositions.Cholesky(), x)[0]
    )


def det(x: ArrayLike, /) -> Array:
    """The determinant."""
    return _call(decompositions.Determinant(), _matrices("det", x))[0]


def slogdet(x: ArrayLike, /) -> SlogdetResult:
    """The determinant's sign, and the logarithm of its size."""
    return SlogdetResult(
        *_call(decompositions.Determinant(logarithm=True), _matrices("slogdet", x))
    )


def eig(x: ArrayLike, /) -> EigResult:
    """The eigenvalues and eigenvectors, as complex numbers."""
    return EigResult(
        *_call(decompositions.Eigen(hermitian=False, vectors=True), _matrices("eig", x))
    )


def eigvals(x: ArrayLike, /) -> Array:
    """The eigenvalues, as complex numbers."""
    return _call(decompositions.Eigen(hermitian=False, vectors=False), _matrices("eigvals", x))[0]


def eigh(x: ArrayLike, /) -> EigResult:
    """The ascending eigenvalues and the eigenvectors of Hermitian matrices' lower triangles."""
    return EigResult(
        *_call(decompositions.Eigen(hermitian=True, vectors=True), _matrices("eigh", x))
    )


def eigvalsh(x: ArrayLike, /) -> Array:
    """The eigenvalues that `eigh` gives."""
    return _call(decompositions.Eigen(hermitian=True, vectors=False), _matrices("eigvalsh", x))[0]


def solve(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The `x` with `x1 @ x == x2`. `x2` is one vector, or matrices."""
    a, b = _matrices("solve", x1), as_array(x2)
    if b.ndim == 1:
        return solve(a, b[:, None])[..., 0]
    if b.ndim < 2 or b.shape[-2] != a.shape[-1]:
        raise ValueError(f"solve needs {a.shape[-1]} rows on the right, got shape {b.shape}")
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return _call(decompositions.Solve(), *(broadcast_to(x, batch + x.shape[-2:]) for x in (a, b)))[
        0
    ]


def _identity(x: Array) -> Array:
    return eye(x.shape[-1], dtype=x.dtype, device=NO_MESH)


def inv(x: ArrayLike, /) -> Array:
    """The inverse."""
    x = _matrices("inv", x)
    return solve(x, _identity(x))


def qr(x: ArrayLike, /, mode: str = "reduced") -> QRResult:
    """An orthonormal `Q` and an upper triangular `R`, `"reduced"` or `"complete"`."""
    if mode not in ("reduced", "complete"):
        raise ValueError(f"qr needs the mode 'reduced' or 'complete', got {mode!r}")
    return QRResult(*_call(decompositions.Qr(mode == "complete"), _matrices("qr", x, square=False)))


def svd(x: ArrayLike, /, full_matrices: bool = True) -> SVDResult:
    """The singular value decomposition."""
    op = decompositions.Svd("complete" if full_matrices else "reduced")
    return SVDResult(*_call(op, _matrices("svd", x, square=False)))


def svdvals(x: ArrayLike, /) -> Array:
    """The singular values, from the largest."""
    return _call(decompositions.Svd("values"), _matrices("svdvals", x, square=False))[0]


def _tolerance(x: Array, rtol: ArrayLike) -> Array:
    dtype = real_dtype(working(_inexact(x)))
    rtol = max(x.shape[-2:]) * float(np.finfo(dtype).eps) if rtol is None else rtol
    return broadcast_to(Array(cast(rtol, dtype)), x.shape[:-2])


def pinv(x: ArrayLike, /, *, rtol: ArrayLike = None) -> Array:
    """The pseudo-inverse, without singular values up to `rtol` times the largest."""
    x = _matrices("pinv", x, square=False)
    return _call(decompositions.PseudoInverse(), x, extra=[_tolerance(x, rtol)])[0]


def matrix_rank(x: ArrayLike, /, *, rtol: ArrayLike = None) -> Array:
    """The number of singular values above `rtol` times the largest."""
    x = _matrices("matrix_rank", x, square=False)
    values = svdvals(x)
    return statistics.count_nonzero(values > values[..., :1] * _tolerance(x, rtol)[..., None], -1)


def matrix_power(x: ArrayLike, n: int, /) -> Array:
    """The product of `n` factors, of the inverse if `n` is negative."""
    x, n = _matrices("matrix_power", x), operator.index(n)
    if n == 0:
        return elementwise.where(True, _identity(x), x)
    result = x = inv(x) if n < 0 else x
    for digit in f"{abs(n):b}"[1:]:
        result = result @ result @ x if digit == "1" else result @ result
    return result


def diagonal(x: ArrayLike, /, offset: int = 0) -> Array:
    """A read-only view of a diagonal, above the main one if `offset` is positive."""
    x = _matrices("diagonal", x, square=False)
    row, column = max(0, -offset), max(0, offset)
    count = max(0, min(x.shape[-2] - row, x.shape[-1] - column))
    return read_only(
        x,
        lambda value: Gather(value.ndim - 2)(value, Iota(count, row)(), Iota(count, column)()),
        (*x.shape[:-2], count),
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
    x, y = broadcast_arrays(x, y)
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
    x = _matrices("matrix_norm", x, square=False)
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


def norm(x: ArrayLike, ord: Any = None, axis: int | None = None, keepdims: bool = False) -> Array:
    """NumPy's `norm`: `vector_norm`, or `matrix_norm` for a matrix with an `ord` and no axis."""
    if ord is not None and axis is None and np.ndim(x) == 2:
        return matrix_norm(x, keepdims=keepdims, ord=ord)
    return vector_norm(x, axis, keepdims=keepdims, ord=2 if ord is None else ord)
