"""Diagonals and triangles of matrices."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.numpy import reductions
from gradmesh.api.numpy.arguments import adopted, arrayed, flat, written
from gradmesh.api.numpy.direct import direct, direct_when_small, writes_directly
from gradmesh.api.numpy.selection import put
from gradmesh.api.numpy.shapes import resize
from gradmesh.api.scope import untraced
from gradmesh.api.standard import creation, elementwise, linalg, manipulation
from gradmesh.api.standard.compile_when_large import made_together
from gradmesh.api.standard.result_order import follows_order
from gradmesh.ir import BOOL

__all__ = [
    "diag", "diag_indices", "diag_indices_from", "diagflat", "diagonal", "fill_diagonal",
    "mask_indices", "trace", "tril", "tril_indices", "tril_indices_from", "triu", "triu_indices",
    "triu_indices_from",
]  # fmt: skip

Indices = tuple[Array, ...]


def diagonal(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """A read-only view of a diagonal of two axes, which becomes the last axis."""
    return linalg.diagonal(manipulation.moveaxis(a, (axis1, axis2), (-2, -1)), offset=offset)


@direct_when_small
def trace(
    a: ArrayLike,
    offset: int = 0,
    axis1: int = 0,
    axis2: int = 1,
    dtype: Any = None,
    out: Any = None,
) -> Array:
    """The sum of a diagonal."""
    return reductions.sum(diagonal(a, offset, axis1, axis2), -1, dtype, out)


def diag(v: ArrayLike, k: int = 0) -> Array:
    """A matrix with a vector on diagonal `k`, or that diagonal of a matrix."""
    x = arrayed(v)
    if x.ndim not in (1, 2):
        raise ValueError(f"diag needs a vector or a matrix, got shape {x.shape}")
    return diagonal(x, k) if x.ndim == 2 else diagflat(x, k)


@direct
def diagflat(v: ArrayLike, k: int = 0) -> Array:
    """A matrix with all the elements on diagonal `k`."""
    by_row = manipulation.pad(flat(v), (max(0, -k), max(0, k)))[:, None]

    def make() -> Array:
        is_on = creation.eye(len(by_row), k=k, dtype=BOOL)
        return elementwise.where(is_on, by_row, np.zeros((), by_row.dtype))

    return made_together(len(by_row) ** 2, make)


def _one_length(what: str, shape: Sequence[int]) -> int:
    if len(shape) < 2 or len(set(shape)) > 1:
        raise ValueError(f"{what} needs two or more axes of one length, got shape {shape}")
    return shape[0]


@writes_directly
def fill_diagonal(a: ArrayLike, val: ArrayLike, wrap: bool = False) -> None:
    """Write values, repeated as needed, to the main diagonal."""
    target = written("fill_diagonal", a)
    if target.ndim == 2 and wrap:
        return put(target, creation.arange(0, target.size, target.shape[1] + 1), val)
    count = min(target.shape) if target.ndim == 2 else _one_length("fill_diagonal", target.shape)
    if np.size(val):
        target[(creation.arange(count),) * target.ndim] = resize(val, count)
    return None


def _matrix(m: ArrayLike) -> Array:
    """NumPy repeats a vector as the rows of a square."""
    x = arrayed(m)
    return manipulation.broadcast_to(x, x.shape * 2) if x.ndim == 1 else x


@follows_order
@direct_when_small
def tril(m: ArrayLike, k: int = 0) -> Array:
    """The matrices with zeros above diagonal `k`."""
    return creation.tril(_matrix(m), k)


@follows_order
@direct_when_small
def triu(m: ArrayLike, k: int = 0) -> Array:
    """The matrices with zeros below diagonal `k`."""
    return creation.triu(_matrix(m), k)


def _known(indices: Sequence[ArrayLike]) -> Indices:
    """Positions that NumPy has worked out, which can decide shapes inside compiled code."""
    return tuple(map(adopted, indices))


def diag_indices(n: int, ndim: int = 2) -> Indices:
    """The index of the main diagonal."""
    return tuple(map(arrayed, np.diag_indices(n, ndim)))


def diag_indices_from(arr: ArrayLike) -> Indices:
    """The index of an array's main diagonal."""
    return diag_indices(_one_length("diag_indices_from", np.shape(arr)), np.ndim(arr))


def tril_indices(n: int, k: int = 0, m: int | None = None) -> Indices:
    """The index of the elements on and below diagonal `k`."""
    return _known(np.tril_indices(n, k, m))


def triu_indices(n: int, k: int = 0, m: int | None = None) -> Indices:
    """The index of the elements on and above diagonal `k`."""
    return _known(np.triu_indices(n, k, m))


def tril_indices_from(arr: ArrayLike, k: int = 0) -> Indices:
    """`tril_indices` for the shape of a matrix."""
    rows, columns = np.shape(arr)
    return tril_indices(rows, k, columns)


def triu_indices_from(arr: ArrayLike, k: int = 0) -> Indices:
    """`triu_indices` for the shape of a matrix."""
    rows, columns = np.shape(arr)
    return triu_indices(rows, k, columns)


def mask_indices(n: int, mask_func: Callable[..., Any], k: int = 0) -> Indices:
    """The index of what a function such as `triu` keeps of a square matrix."""
    with untraced():
        mask = np.asarray(mask_func(np.ones((n, n), int), k))
    return _known(np.nonzero(mask))
