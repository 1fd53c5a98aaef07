"""Reading and writing elements by position or by condition."""

import math
from collections.abc import Sequence
from typing import Any, overload

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.numpy.arguments import (
    along,
    arrayed,
    differ,
    flat,
    flat_unless,
    fresh,
    insisted,
    is_empty,
    lined_up,
    one_of,
    typed,
    written,
)
from gradmesh.api.numpy.direct import direct, direct_when_small, writes_directly
from gradmesh.api.numpy.joining import stack
from gradmesh.api.numpy.orders import is_row_major, laid_out
from gradmesh.api.numpy.outputs import require_cast, stored
from gradmesh.api.numpy.shapes import resize
from gradmesh.api.operands import as_axis, as_shape, common_dtype, shape_of
from gradmesh.api.scope import invoke
from gradmesh.api.standard import (
    creation,
    elementwise,
    index_keys,
    indexing,
    manipulation,
    statistics,
)
from gradmesh.api.standard.compile_when_large import fused
from gradmesh.api.standard.result_order import follows_order, like_operands
from gradmesh.ir import BOOL, INDEX

__all__ = [
    "argwhere", "choose", "compress", "copyto", "extract", "flatnonzero", "nonzero", "piecewise",
    "place", "put", "put_along_axis", "putmask", "ravel_multi_index", "select", "take",
    "take_along_axis", "unravel_index", "where",
]  # fmt: skip

# Up to this many choices are tested in turn, which fuses; more are stacked and gathered.
_FEW_CHOICES = 16


@overload
def where(condition: ArrayLike, /) -> tuple[Array, ...]: ...
@overload
def where(condition: ArrayLike, x: ArrayLike, y: ArrayLike, /) -> Array: ...
def where(condition: ArrayLike, x: ArrayLike = None, y: ArrayLike = None, /) -> Any:
    """`x` where the condition holds, and `y` elsewhere. With neither, `nonzero`."""
    if x is None and y is None:
        return nonzero(condition)
    if x is None or y is None:
        raise ValueError("where needs both x and y, or neither")
    # NumPy's is an array even if it has no axes.
    return like_operands(elementwise.where(condition, x, y)._boxed(), condition, x, y)


def nonzero(a: ArrayLike) -> tuple[Array, ...]:
    """For each axis, the positions of the elements that are not zero."""
    return index_keys.nonzero(a)


def flatnonzero(a: ArrayLike) -> Array:
    """The row-major positions of the elements that are not zero."""
    return nonzero(flat(a))[0]


def argwhere(a: ArrayLike) -> Array:
    """A row with the position of each element that is not zero."""
    x = arrayed(a)
    return laid_out(stack(nonzero(x), 1), "F") if x.ndim else fresh(argwhere(x[None])[:, :0])


def _integers(what: str, indices: ArrayLike) -> Array:
    x = arrayed(indices)
    if x.dtype.kind not in "biu" and not is_empty(x):
        raise TypeError(f"{what} needs integers, got {x.dtype}")
    return typed(x, INDEX)


def _within(indices: Array, length: int, mode: str) -> Array:
    one_of("mode=", mode, "raise", "wrap", "clip")
    if mode == "raise":
        return indices
    return indices % length if mode == "wrap" else elementwise.clip(indices, 0, length - 1)


def _strictly_within(what: str, indices: ArrayLike, length: int, mode: str) -> Array:
    """Negative indices do not count from the end."""
    x = _within(_integers(what, indices), length, mode)
    message = f"{what} needs indices from 0 below {length}"
    return insisted((x >= 0) & (x < length), x, message) if mode == "raise" else x


def take(
    a: ArrayLike, indices: ArrayLike, axis: int | None = None, out: Any = None, mode: str = "raise"
) -> Array:
    """The slices at `indices` along an axis; with none, the elements in row-major order."""
    if mode != "raise":
        indices = _within(_integers("take", indices), np.size(a, axis), mode)
    return stored(indexing.take(a, indices, axis), out, "unsafe")


@follows_order
@direct_when_small
def take_along_axis(arr: ArrayLike, indices: ArrayLike, axis: int | None = -1) -> Array:
    """For each position on the other axes, the elements at `indices` along `axis`."""
    return indexing.take_along_axis(arr, indices, axis)


@direct_when_small
def compress(condition: ArrayLike, a: ArrayLike, axis: int | None = None, out: Any = None) -> Array:
    """The slices along an axis where a vector is true; with no axis, the elements."""
    x, mask = flat_unless(axis, a), typed(condition, BOOL)
    axis = as_axis(axis or 0, x.ndim)
    if mask.ndim != 1:
        raise ValueError(f"compress needs a vector as its condition, got shape {mask.shape}")
    if shape_of(mask)[0] != shape_of(x)[axis]:
        return take(x, flatnonzero(mask), axis, out)
    return stored(x[along(axis, mask)], out)


@direct_when_small
def extract(condition: ArrayLike, arr: ArrayLike) -> Array:
    """The elements where the condition holds, in row-major order."""
    return compress(flat(condition), arr)


@fused
def _chosen(indices: Array, options: Sequence[ArrayLike]) -> Array:
    dtype = common_dtype(*options)
    result, *_ = manipulation.broadcast_arrays(typed(options[0], dtype), indices)
    for number, option in enumerate(options[1:], 1):
        result = where(indices == number, option, result)
    return fresh(result)


@direct
def choose(a: ArrayLike, choices: ArrayLike, out: Any = None, mode: str = "raise") -> Array:
    """At each position, the element of the choice that `a` names there."""
    if not len(choices):
        raise ValueError("choose needs at least one choice")
    indices = _strictly_within("choose", a, len(choices), mode)
    if len(choices) <= _FEW_CHOICES:
        return stored(_chosen(indices, list(choices)), out, "unsafe")
    if isinstance(choices, list | tuple):
        choices = manipulation.stack(manipulation.broadcast_arrays(*choices))
    table, indices = manipulation.moveaxis(choices, 0, -1), indices[..., None]
    table, indices = (
        x[(None,) * (max(table.ndim, indices.ndim) - x.ndim)] for x in (table, indices)
    )
    return stored(take_along_axis(table, indices)[..., 0], out, "unsafe")


@direct
@fused
def select(
    condlist: Sequence[ArrayLike], choicelist: Sequence[ArrayLike], default: ArrayLike = 0
) -> Array:
    """At each position, the choice of the first condition that holds, or else `default`."""
    if not len(condlist) or len(condlist) != len(choicelist):
        raise ValueError("select needs at least one condition, and a choice for each")
    result = typed(default, common_dtype(*choicelist, default))
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        if common_dtype(condition) != BOOL:
            raise TypeError(f"select needs booleans as conditions, got {common_dtype(condition)}")
        result = where(condition, choice, result)
    return result


def piecewise(x: ArrayLike, condlist: Any, funclist: Sequence[Any], *args: Any, **kw: Any) -> Array:
    """Each function, or number, where its condition holds. A further one serves for the rest."""
    x = arrayed(x)
    is_single = not isinstance(condlist, list | tuple) and np.ndim(condlist) <= x.ndim
    is_single = is_single or (x.ndim > 0 and not np.ndim(condlist[0]))
    masks = [typed(mask, BOOL) for mask in ([condlist] if is_single else condlist)]
    if len(funclist) == len(masks) + 1:
        masks.append(~statistics.any(manipulation.stack(masks), 0))
    if len(funclist) != len(masks):
        raise ValueError(f"piecewise needs {len(masks)} functions or one more, got {len(funclist)}")
    # A mask on one axis needs only one array of positions.
    is_whole = not any(differ(mask, x) for mask in masks)
    elements, masks = (flat(x), list(map(flat, masks))) if is_whole else (x, masks)
    result = creation.zeros_like(elements)
    for mask, piece in zip(masks, funclist, strict=True):
        result[mask] = invoke(piece, elements[mask], *args, **kw) if callable(piece) else piece
    return laid_out(fresh(result.reshape(x.shape)), "K", x)


def write_flat(target: Array, key: Any, values: ArrayLike) -> None:
    """`target.flat[key] = values`."""
    elements = manipulation.ravel(target)
    elements[key] = values
    if not is_row_major(target):
        target[...] = elements.reshape(target.shape)


@writes_directly
def put(a: ArrayLike, ind: ArrayLike, v: ArrayLike, mode: str = "raise") -> None:
    """Write values, repeated as needed, at row-major positions."""
    target, indices = written("put", a), flat(_integers("put", ind))
    if np.size(v):
        write_flat(target, _within(indices, target.size, mode), resize(v, indices.shape))


@writes_directly
def put_along_axis(arr: ArrayLike, indices: ArrayLike, values: ArrayLike, axis: int | None) -> None:
    """Write values where `take_along_axis` would read."""
    target, indices = written("put_along_axis", arr), arrayed(indices)
    ndim = 1 if axis is None else target.ndim
    if indices.ndim != ndim or indices.dtype == BOOL:
        raise ValueError(f"put_along_axis needs integers with {ndim} axes, got {indices.shape}")
    if axis is None:
        return write_flat(target, indices, values)
    key = [lined_up(creation.arange(length), own, ndim) for own, length in enumerate(target.shape)]
    key[as_axis(axis, ndim)] = indices
    target[tuple(key)] = values
    return None


def _mask_of(what: str, target: Array, mask: ArrayLike) -> Array:
    if np.size(mask) != target.size:
        raise ValueError(f"{what} needs a mask of {target.size} elements, got {np.size(mask)}")
    return typed(mask, BOOL).reshape(target.shape)


@writes_directly
def putmask(a: ArrayLike, /, mask: ArrayLike, values: ArrayLike) -> None:
    """Where the mask is true, write the value at the same position, repeating them as needed."""
    target = written("putmask", a)
    chosen, new = _mask_of("putmask", target, mask), typed(values, target.dtype)
    if new.size:
        new = new.reshape(()) if new.size == 1 else resize(new, target.shape)
        target[...] = where(chosen, new, target)


@writes_directly
def place(arr: ArrayLike, mask: ArrayLike, vals: ArrayLike) -> None:
    """Where the mask is true, write the values one after another, repeating them as needed."""
    target = written("place", arr)
    chosen, new = _mask_of("place", target, mask), flat(typed(vals, target.dtype))
    if not new.size:
        target[...] = insisted(~chosen, target, "place needs at least one value")
        return
    target[...] = _placed(target, chosen, new)


@fused
def _placed(old: Array, chosen: Array, new: Array) -> Array:
    turns = (statistics.cumulative_sum(flat(chosen)) - 1).reshape(old.shape)
    return where(chosen, take(new, turns, mode="wrap"), old)


def copyto(
    dst: ArrayLike, src: ArrayLike, casting: str = "same_kind", where: ArrayLike = True
) -> None:
    """Write one array to another, broadcasting it."""
    target = written("copyto", dst)
    require_cast(src, target.dtype, casting)
    new = typed(src, target.dtype)
    target[...] = new if where is True else elementwise.where(where, new, target)


def _fastest_last[T](axes: Sequence[T], order: str) -> Sequence[T]:
    one_of("order=", order, "C", "F")
    return axes if order == "C" else axes[::-1]


@direct
def unravel_index(indices: ArrayLike, shape: Any, order: str = "C") -> tuple[Array, ...]:
    """Flat positions as one index for each axis."""
    lengths = _fastest_last(as_shape(shape), order)
    left = _strictly_within("unravel_index", indices, math.prod(lengths), "raise")
    found = [_digit(left, math.prod(lengths[axis + 1 :]), n) for axis, n in enumerate(lengths)]
    return tuple(_fastest_last(found, order))


@fused
def _digit(number: Array, unit: int, base: int) -> Array:
    return (number if unit == 1 else number // unit) % base


@follows_order
@direct
@fused
def ravel_multi_index(
    multi_index: Sequence[ArrayLike], dims: Any, mode: Any = "raise", order: str = "C"
) -> Array:
    """One index for each axis as flat positions."""
    lengths = as_shape(dims)
    modes = [mode] * len(lengths) if isinstance(mode, str) else mode
    position = arrayed(0)
    for index, length, own in _fastest_last(
        [*zip(multi_index, lengths, modes, strict=True)], order
    ):
        position = position * length + _strictly_within("ravel_multi_index", index, length, own)
    return position
