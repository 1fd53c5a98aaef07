"""Joining arrays and cutting them apart."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import as_dtype
from gradmesh.api.numpy.arguments import (
    along,
    arrayed,
    cut,
    flat,
    flat_unless,
    is_known,
    lined_up,
    one_of,
    typed,
)
from gradmesh.api.numpy.creation import array
from gradmesh.api.numpy.direct import direct, direct_when_small
from gradmesh.api.numpy.orders import keeps_column_major
from gradmesh.api.numpy.outputs import require_cast, stored
from gradmesh.api.numpy.shapes import atleast_1d, atleast_2d, atleast_3d
from gradmesh.api.operands import as_axes, as_axis, common_dtype, shape_of
from gradmesh.api.sharding.relayout import on_host
from gradmesh.api.standard import creation, indexing, manipulation, searching, statistics
from gradmesh.api.standard.compile_when_large import fused
from gradmesh.api.standard.elementwise import where
from gradmesh.api.standard.index_keys import positions
from gradmesh.api.standard.result_order import follows_order
from gradmesh.ir import BOOL, INDEX

__all__ = [
    "append", "array_split", "block", "column_stack", "concat", "concatenate", "delete", "dsplit",
    "dstack", "hsplit", "hstack", "insert", "split", "stack", "trim_zeros", "vsplit", "vstack",
]  # fmt: skip

Arrays = Sequence[ArrayLike]
# Up to this many gaps, what stays is joined from slices, which is faster than a gather.
_FEW_GAPS = 16


def _cast_all(arrays: Arrays, dtype: Any, out: Any, casting: str) -> Arrays:
    if dtype is None:
        return arrays
    if out is not None:
        raise TypeError("give either out= or dtype=, not both")
    for x in arrays:
        require_cast(x, as_dtype(dtype), casting)
    return [typed(x, dtype) for x in arrays]


@follows_order
def concatenate(
    arrays: Arrays,
    /,
    axis: int | None = 0,
    out: Any = None,
    *,
    dtype: Any = None,
    casting: str = "same_kind",
) -> Array:
    """Join arrays along an axis; with `None`, after flattening them."""
    return stored(manipulation.concat(_cast_all(arrays, dtype, out, casting), axis), out, casting)


concat = concatenate


@follows_order
@direct_when_small
def stack(
    arrays: Arrays, axis: int = 0, out: Any = None, *, dtype: Any = None, casting: str = "same_kind"
) -> Array:
    """Join arrays along a new axis."""
    parts = arrays if isinstance(arrays, Array) else list(map(arrayed, arrays))
    return stored(manipulation.stack(_cast_all(parts, dtype, out, casting), axis), out, casting)


@follows_order
@direct_when_small
def vstack(tup: Arrays, *, dtype: Any = None, casting: str = "same_kind") -> Array:
    """Join arrays along the first axis. Vectors are rows."""
    return concatenate([atleast_2d(x) for x in tup], dtype=dtype, casting=casting)


@follows_order
@direct_when_small
def hstack(tup: Arrays, *, dtype: Any = None, casting: str = "same_kind") -> Array:
    """Join arrays along the second axis, or vectors end to end."""
    arrays = [atleast_1d(x) for x in tup]
    axis = 1 if arrays and arrays[0].ndim > 1 else 0
    return concatenate(arrays, axis, dtype=dtype, casting=casting)


@follows_order
@direct_when_small
def dstack(tup: Arrays) -> Array:
    """Join arrays along the third axis."""
    return concatenate([atleast_3d(x) for x in tup], 2)


@follows_order
@direct_when_small
def column_stack(tup: Arrays) -> Array:
    """Join arrays along the second axis. Vectors are columns."""
    return concatenate([x if x.ndim > 1 else x.reshape(-1, 1) for x in map(arrayed, tup)], 1)


def _measured(blocks: Any) -> tuple[int, int]:
    """How deep the lists nest, and the most axes that an array in them has."""
    if isinstance(blocks, tuple):
        raise TypeError("block needs lists of arrays, got a tuple")
    if not isinstance(blocks, list):
        return 0, np.ndim(blocks)
    depths, ranks = zip(*map(_measured, blocks), strict=True) if blocks else ((), ())
    if len(set(depths)) != 1:
        raise ValueError("block needs lists that are not empty, and all nest equally deep")
    return depths[0] + 1, max(ranks)


@follows_order
@direct_when_small
@fused
def block(arrays: Any) -> Array:
    """Assemble an array from nested lists of blocks. The innermost join along the last axis."""
    depth, rank = _measured(arrays)

    def joined(blocks: Any, level: int) -> Array:
        if not level:
            return array(blocks, ndmin=max(depth, rank))
        return concatenate([joined(inner, level - 1) for inner in blocks], -level)

    return joined(arrays, depth)


@follows_order
@direct_when_small
def append(arr: ArrayLike, values: ArrayLike, axis: int | None = None) -> Array:
    """The array with more values at its end; with no axis, flattened."""
    return concatenate([arrayed(arr), arrayed(values)], axis)


def array_split(ary: ArrayLike, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """Views of the parts between some positions, or of so many nearly equal parts."""
    x = arrayed(ary)
    axis = as_axis(axis, x.ndim)
    if np.ndim(indices_or_sections):
        cuts = [0, *indices_or_sections, None]
    else:
        if (count := int(indices_or_sections)) <= 0:
            raise ValueError(f"a split needs at least one section, got {count}")
        each, extra = divmod(x.shape[axis], count)
        cuts = [part * each + min(part, extra) for part in range(count + 1)]
    return [cut(x, axis, start, stop) for start, stop in itertools.pairwise(cuts)]


def split(ary: ArrayLike, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """Views of the parts between some positions, or of so many equal parts."""
    parts = array_split(ary, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and parts[0].shape != parts[-1].shape:
        raise ValueError("array split does not result in an equal division")
    return parts


def hsplit(ary: ArrayLike, indices_or_sections: Any) -> list[Array]:
    """`split` along the second axis, or along a vector."""
    return split(ary, indices_or_sections, int(np.ndim(ary) > 1))


def vsplit(ary: ArrayLike, indices_or_sections: Any) -> list[Array]:
    """`split` along the first of at least two axes."""
    if np.ndim(ary) < 2:
        raise ValueError(f"vsplit needs at least two axes, got shape {np.shape(ary)}")
    return split(ary, indices_or_sections, 0)


def dsplit(ary: ArrayLike, indices_or_sections: Any) -> list[Array]:
    """`split` along the third axis."""
    return split(ary, indices_or_sections, 2)


def _gone(obj: Any, length: int) -> np.ndarray[Any, Any]:
    """The distinct positions that a slice, a mask or some integers name, in order."""
    if isinstance(obj, slice):
        return np.sort(np.arange(*obj.indices(length)))
    named = on_host("delete", obj)
    if named.dtype == BOOL:
        if named.shape != (length,):
            raise ValueError(f"delete needs a mask of shape {(length,)}, got {named.shape}")
        return np.flatnonzero(named)
    if named.size and (
        named.dtype.kind not in "iu" or not -length <= named.min() <= named.max() < length
    ):
        raise IndexError(f"delete needs integers that index an axis of length {length}, got {obj}")
    return np.unique(named.astype(INDEX) % max(length, 1))


@keeps_column_major
@direct_when_small
def delete(arr: ArrayLike, obj: Any, axis: int | None = None) -> Array:
    """The array without the slices at some positions of an axis; with no axis, flattened."""
    x = flat_unless(axis, arr)
    axis = as_axis(axis or 0, x.ndim)
    length = x.shape[axis]
    if is_known(obj) and (is_known(length) or isinstance(obj, slice)):
        gone = _gone(obj, length)
        if len(gone) > _FEW_GAPS:
            return indexing.take(x, np.delete(np.arange(length), gone), axis)
        edges = itertools.pairwise([-1, *gone.tolist(), length])
        return concatenate([cut(x, axis, before + 1, after) for before, after in edges], axis)
    if (named := arrayed(obj)).size == 1 and named.dtype != BOOL:
        place = positions(named.reshape(()), shape_of(x)[axis])
        is_before = creation.arange(length - 1) < Array(place)
        is_before = lined_up(is_before, axis, x.ndim)
        return where(is_before, cut(x, axis, 0, -1), cut(x, axis, 1, None))
    stays = creation.ones(length, BOOL)
    stays[named] = False
    return x[along(axis, stays)]


def _resized(x: Array, axis: int, length: int) -> tuple[int, ...]:
    return (*x.shape[:axis], length, *x.shape[axis + 1 :])


@keeps_column_major
@direct
def insert(arr: ArrayLike, obj: Any, values: ArrayLike, axis: int | None = None) -> Array:
    """The array with values before some positions of an axis; with no axis, flattened."""
    x = flat_unless(axis, arr)
    axis = as_axis(axis or 0, x.ndim)
    length, new = x.shape[axis], array(values, x.dtype, ndmin=x.ndim)
    if isinstance(obj, slice):
        obj = np.arange(*obj.indices(length))
    elif common_dtype(obj) == BOOL:
        obj = np.flatnonzero(on_host("insert", obj))
    if np.ndim(obj) > 1:
        raise ValueError(f"insert needs one position or a vector of them, got {np.shape(obj)}")
    count = np.size(obj)
    if count == 1:
        new = new if np.ndim(obj) else manipulation.moveaxis(new, 0, axis)
        count = new.shape[axis]
    new = manipulation.broadcast_to(new, _resized(x, axis, count))
    if np.size(obj) == 1 and is_known(obj) and is_known(length):
        place = operator.index(on_host("insert", obj).item())
        if not -length <= place <= length:
            raise IndexError(f"index {place} is out of bounds for an axis of length {length}")
        return concatenate([cut(x, axis, 0, place), new, cut(x, axis, place, None)], axis)
    places = flat(obj) if count else creation.zeros(0, INDEX)
    # There is one more gap than there are slices, and -1 names the last but one.
    places = Array(positions(where(places < 0, places - 1, places), shape_of(x)[axis] + 1))
    places = manipulation.broadcast_to(places, count)
    # Each new slice moves on by one for each that comes before it.
    places = places + searching.argsort(searching.argsort(places))
    is_old = creation.ones(length + count, BOOL)
    is_old[places] = False
    sources = statistics.cumulative_sum(is_old) - 1
    sources[places] = creation.arange(length, length + count)
    return indexing.take(concatenate([x, new], axis), sources, axis)


def trim_zeros(filt: ArrayLike, trim: str = "fb", axis: Any = None) -> Array:
    """A view without the zeros at the front and the back of some axes."""
    x, trim = arrayed(filt), trim.lower()
    one_of("trim=", trim, "fb", "bf", "f", "b")
    key = [slice(None)] * x.ndim
    for own in as_axes(axis, x.ndim):
        others = [other for other in range(x.ndim) if other != own]
        used = np.flatnonzero(on_host("trim_zeros", statistics.any(x, others)))
        key[own] = (
            slice(used[0] if "f" in trim else None, used[-1] + 1 if "b" in trim else None)
            if len(used)
            else slice(0)
        )
    return x[(*key, ...)]
