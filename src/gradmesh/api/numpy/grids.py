"""Grids of positions, and the objects that make arrays from slices."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import Unsupported
from gradmesh.api.numpy.arguments import arrayed, is_empty, typed
from gradmesh.api.numpy.creation import array
from gradmesh.api.numpy.direct import by_numpy
from gradmesh.api.numpy.ranges import arange, linspace
from gradmesh.api.numpy.selection import flatnonzero
from gradmesh.api.operands import as_shape, common_dtype, shape_of, value_of
from gradmesh.api.scope import invoke
from gradmesh.api.standard import creation, manipulation
from gradmesh.ir import BOOL, INDEX
from gradmesh.primitives.arrays.movement import broadcast_to

__all__ = ["c_", "fromfunction", "indices", "ix_", "meshgrid", "mgrid", "ogrid", "r_"]

# The grids of shorter vectors are made sooner by NumPy; longer ones stay broadcasts until written.
_SHORT = 128


def meshgrid(
    *xi: ArrayLike, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> tuple[Array, ...]:
    """Each vector repeated along the axes of the others. `"xy"` swaps the first two axes."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid needs the indexing 'xy' or 'ij', got {indexing!r}")
    options = {"sparse": sparse, "indexing": indexing}
    if copy and (found := by_numpy(np.meshgrid, xi, options, _SHORT)) is not NotImplemented:
        return tuple(found)
    axes = list(range(len(xi)))
    axes[:2] = axes[1::-1] if indexing == "xy" else axes[:2]
    lines = [
        manipulation.reshape(x, [-1 if a == axis else 1 for a in range(len(axes))])
        for x, axis in zip(xi, axes, strict=True)
    ]
    if copy and not sparse:
        shape = tuple(shape_of(lines[axis])[own] for own, axis in enumerate(axes))
        return tuple(Array(broadcast_to(value_of(line), shape)) for line in lines)
    grids = lines if sparse else manipulation.broadcast_arrays(*lines)
    return tuple(grid.copy() if copy else grid for grid in grids)


def indices(dimensions: Sequence[int], dtype: Any = int, sparse: bool = False) -> Any:
    """For each axis of a shape, the positions along it."""
    lines = [creation.arange(length, dtype=dtype) for length in as_shape(dimensions)]
    grids = meshgrid(*lines, sparse=sparse, indexing="ij")
    return grids if sparse else manipulation.stack(grids) if grids else creation.zeros(0, dtype)


def fromfunction(
    function: Callable[..., Any],
    shape: Sequence[int],
    *,
    dtype: Any = float,
    like: Any = None,
    **kwargs: Any,
) -> Any:
    """The function of the positions along each axis."""
    lines = [creation.arange(length, dtype=dtype) for length in shape]
    return invoke(function, *meshgrid(*lines, indexing="ij"), **kwargs)


def ix_(*args: ArrayLike) -> tuple[Array, ...]:
    """The index of every combination of some positions, or masks, along each axis."""
    lines = [x if not is_empty(x) else typed(x, INDEX) for x in map(arrayed, args)]
    if any(x.ndim != 1 for x in lines):
        raise ValueError(f"ix_ needs vectors, got shapes {[x.shape for x in lines]}")
    lines = [flatnonzero(x) if x.dtype == BOOL else x for x in lines]
    return meshgrid(*lines, copy=False, sparse=True, indexing="ij")


def _line(key: slice) -> Array:
    """The values of a slice. An imaginary step is their number, and includes the stop."""
    start = 0 if key.start is None else key.start
    if isinstance(key.step, complex | np.complexfloating):
        line: Array = linspace(start, key.stop, int(abs(complex(key.step))))
        return line
    return arange(start, key.stop, key.step)


class Grid:
    """`mgrid[a:b:c, ...]` stacks the positions on each axis; `ogrid` lets them broadcast."""

    def __init__(self, sparse: bool) -> None:
        self._is_sparse = sparse

    def __getitem__(self, key: slice | tuple[slice, ...]) -> Any:
        if isinstance(key, slice):
            return _line(key)
        lines = list(map(_line, key))
        lines = [typed(line, common_dtype(*lines)) for line in lines]
        grids = meshgrid(*lines, copy=self._is_sparse, sparse=self._is_sparse, indexing="ij")
        return grids if self._is_sparse else manipulation.stack(grids)


class Joiner:
    """`r_[...]` joins arrays, numbers and slices along the first axis, and `c_[...]` as columns."""

    def __init__(self, *directive: int) -> None:
        # The axis, the least number of axes, and where a shorter array's own axes go.
        self._directive = directive

    def __getitem__(self, key: Any) -> Array:
        items, directive = list(key) if isinstance(key, tuple) else [key], self._directive
        if isinstance(items[0], str):
            if items[0] in ("r", "c"):
                raise Unsupported("there is no matrix class")
            given = tuple(map(int, items.pop(0).split(",")))
            directive = given + directive[len(given) :]
        axis, ndmin, start = directive
        items = [_line(item) if isinstance(item, slice) else item for item in items]
        dtype, parts = common_dtype(*items), []
        for item in items:
            part, count = array(item, dtype, ndmin=ndmin), np.ndim(item)
            first = start if start >= 0 else part.ndim - count + start + 1
            own = range(-count, 0) if count < ndmin else ()
            parts.append(manipulation.moveaxis(part, own, range(first, first + len(own))))
        return manipulation.concat(parts, axis)


mgrid, ogrid = Grid(sparse=False), Grid(sparse=True)
r_, c_ = Joiner(0, 1, -1), Joiner(-1, 2, 0)
