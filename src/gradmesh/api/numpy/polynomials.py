"""Polynomials as vectors of coefficients, from the highest power down."""

from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.numpy import reductions
from gradmesh.api.numpy.arguments import arrayed, differ, fresh, inexact, is_empty, lined_up, typed
from gradmesh.api.numpy.convolution import convolve
from gradmesh.api.numpy.direct import direct, direct_when_small
from gradmesh.api.numpy.joining import trim_zeros
from gradmesh.api.numpy.shapes import atleast_1d
from gradmesh.api.numpy.sorting import sort
from gradmesh.api.operands import as_lengths, cast, common_dtype
from gradmesh.api.sharding.relayout import on_host
from gradmesh.api.standard import creation, elementary, elementwise, linalg, manipulation
from gradmesh.api.standard.compile_when_large import fused
from gradmesh.api.standard.result_order import follows_order
from gradmesh.ir import FLOAT64, bind
from gradmesh.primitives.linalg.decompositions import LeastSquares

__all__ = [
    "poly", "polyadd", "polyder", "polydiv", "polyfit", "polyint", "polymul", "polysub", "polyval",
    "roots", "vander",
]  # fmt: skip


@direct
@fused
def vander(x: ArrayLike, N: int | None = None, increasing: bool = False) -> Array:
    """A row of powers for each element, from the highest down unless `increasing`."""
    base = typed(x, common_dtype(arrayed(x), np.int64(0)))
    if base.ndim != 1:
        raise ValueError(f"vander needs a vector, got shape {base.shape}")
    (count,) = as_lengths("vander", len(base) if N is None else N)
    factors = elementwise.where(creation.arange(count) == 0, 1, base[:, None])
    powers = reductions.cumprod(factors, 1)
    return powers if increasing else fresh(powers[:, ::-1])


@follows_order
@direct
@fused
def polyval(p: ArrayLike, x: ArrayLike) -> Array:
    """The polynomial's value at each `x`, by Horner's rule."""
    points = arrayed(x)
    value = creation.zeros_like(points)
    for coefficient in arrayed(p):
        value = value * points + coefficient
    return value


def _equally_long(a1: ArrayLike, a2: ArrayLike) -> list[Array]:
    pair = atleast_1d(a1, a2)
    return [manipulation.pad(own, (max(map(len, pair)) - len(own), 0)) for own in pair]


@direct_when_small
def polyadd(a1: ArrayLike, a2: ArrayLike) -> Array:
    """The sum of two polynomials."""
    return elementwise.add(*_equally_long(a1, a2))


@direct_when_small
def polysub(a1: ArrayLike, a2: ArrayLike) -> Array:
    """The difference of two polynomials."""
    return elementwise.subtract(*_equally_long(a1, a2))


def _from_first(x: Array, is_used: Array, what: str) -> Array:
    """The coefficients from the first that is used, but at least one."""
    used = on_host(what, is_used)
    return x[used.argmax() if used.any() else -1 :]


@direct
def polymul(a1: ArrayLike, a2: ArrayLike) -> Array:
    """The product of two polynomials, without leading zeros. Traced code needs `convolve`."""
    x, y = (_from_first(own, own != 0, "polymul") for own in atleast_1d(a1, a2))
    return convolve(x, y)


@direct
def polydiv(u: ArrayLike, v: ArrayLike) -> tuple[Array, Array]:
    """The quotient of two polynomials, and the remainder without leading zeros."""
    rest, divisor = (typed(own, inexact(*atleast_1d(u, v))) for own in atleast_1d(u, v))
    count = len(rest) - len(divisor) + 1
    quotient = creation.zeros(max(count, 1), rest.dtype)
    for power in range(count):
        quotient[power] = rest[power] / divisor[0]
        rest[power : power + len(divisor)] -= quotient[power] * divisor
    # NumPy's tolerance for zero.
    return quotient, _from_first(rest, ~(abs(rest) <= 1e-8), "polydiv")


def polyder(p: ArrayLike, m: int = 1) -> Array:
    """The `m`th derivative of a polynomial."""
    x = fresh(p)
    for _ in range(*as_lengths("polyder", m)):
        x = x[:-1] * creation.arange(x.shape[0] - 1, 0, -1)
    return x


def polyint(p: ArrayLike, m: int = 1, k: ArrayLike = None) -> Array:
    """The `m`th antiderivative of a polynomial, with the constants `k`."""
    x, (order,), constants = fresh(p), as_lengths("polyint", m), atleast_1d(0.0 if k is None else k)
    if len(constants) not in (1, *range(order, len(constants) + 1)):
        raise ValueError(f"polyint needs one constant or {order}, got {len(constants)}")
    for step in range(order):
        constant = constants[step % len(constants), None]
        x = manipulation.concat([x / creation.arange(x.shape[0], 0, -1), constant])
    return x


@direct
def poly(seq_of_zeros: ArrayLike) -> Any:
    """The monic polynomial with these roots, or a matrix's characteristic polynomial."""
    zeros = atleast_1d(seq_of_zeros)
    zeros = linalg.eigvals(zeros) if zeros.ndim == 2 else typed(zeros, inexact(zeros))
    if not len(zeros):
        return 1.0
    product = creation.ones(1, zeros.dtype)
    for zero in zeros:
        product = manipulation.pad(product, (0, 1)) - zero * manipulation.pad(product, (1, 0))
    if zeros.dtype.kind == "c":
        are_paired = reductions.all(sort(zeros) == sort(elementwise.conj(zeros)))
        return fresh(product.real) if on_host("poly", are_paired) else product
    return product


def roots(p: ArrayLike) -> Array:
    """A polynomial's roots: the eigenvalues of its companion matrix, real if they all are."""
    given = atleast_1d(p)
    if given.ndim != 1:
        raise ValueError(f"roots needs a vector, got shape {given.shape}")
    given = trim_zeros(typed(given, inexact(given)), "f")
    x = trim_zeros(given)
    if len(x) < 2:
        return creation.zeros(len(given) - len(x))
    companion = creation.eye(len(x) - 1, k=-1, dtype=x.dtype)
    companion[0] = -x[1:] / x[0]
    found = linalg.eigvals(companion)
    if x.dtype.kind != "c" and on_host("roots", reductions.all(found.imag == 0)):
        found = found.real
    return manipulation.pad(found, (0, len(given) - len(x)))


def _least_squares(matrix: Array, values: Array, cutoff: ArrayLike) -> tuple[Array, Array]:
    """The solution, and the matrix's singular values."""
    limit, sides = cast(cutoff, FLOAT64), values if values.ndim == 2 else values[:, None]
    solution, singular = linalg.computed(lambda *x: bind(LeastSquares(), *x, limit), matrix, sides)
    return solution if values.ndim == 2 else solution[:, 0], singular


@direct
def polyfit(
    x: ArrayLike,
    y: ArrayLike,
    deg: int,
    rcond: float | None = None,
    full: bool = False,
    w: ArrayLike = None,
    cov: bool | str = False,
) -> Any:
    """The polynomial of a degree that fits points best in least squares, with weights `w`."""
    points, values = (typed(own, inexact(arrayed(own))) for own in (x, y))
    count = as_lengths("polyfit", int(deg))[0] + 1
    if (
        points.ndim != 1
        or values.ndim not in (1, 2)
        or differ(values if values.ndim == 1 else values[:, :1].sum(1), points)
        or is_empty(points)
    ):
        raise TypeError(f"polyfit needs a value for each point, got {points.shape}, {values.shape}")
    cutoff = points.shape[0] * np.finfo(points.dtype).eps if rcond is None else rcond
    matrix = vander(points, count)
    if w is not None:
        matrix, values = (own * lined_up(arrayed(w), 0, own.ndim) for own in (matrix, values))
    # Columns of one length make the matrix much better conditioned.
    scale = elementary.sqrt(reductions.sum(matrix * matrix, 0))
    matrix = matrix / scale
    scaled, singular = _least_squares(matrix, values, cutoff)
    fit = scaled / lined_up(scale, 0, scaled.ndim)
    if not full and not cov:
        return fit
    residuals = atleast_1d(reductions.sum(abs(matrix @ scaled - values) ** 2, 0))
    if full:
        rank = reductions.count_nonzero(singular > singular[0] * cutoff)
        is_unique = len(points) > count and on_host("polyfit with full=", rank) == count
        return (
            fit,
            residuals if is_unique else residuals[:0],
            typed(rank, np.int32),
            singular,
            cutoff,
        )
    if cov != "unscaled" and len(points) <= count:
        raise ValueError("polyfit needs more points than coefficients to scale the covariance")
    spread = linalg.inv(matrix.T @ matrix) / (scale[:, None] * scale)
    factor = 1 if cov == "unscaled" else residuals / (len(points) - count)
    return fit, (spread if values.ndim == 1 else spread[..., None]) * factor
