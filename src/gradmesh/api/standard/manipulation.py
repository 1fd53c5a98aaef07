"""Changing an array's axes."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.lengths import bounded
from gradmesh.api.lengths.integers import has_symbols
from gradmesh.api.lengths.symbolic import high, value as value_for
from gradmesh.api.operands import (
    as_axes,
    as_axis,
    as_extents,
    as_lengths,
    as_shape,
    cast,
    promoted,
    read_only,
    shape_of,
    value_of,
    viewable,
)
from gradmesh.api.scope import known
from gradmesh.api.sharding.relayout import on_host
from gradmesh.api.views.steps import Pick, Regroup
from gradmesh.api.views.view import View
from gradmesh.ir import INDEX, Shape, Value, current_builder
from gradmesh.primitives.arrays import movement, scalar, window
from gradmesh.primitives.arrays.gather_scatter import Gather
from gradmesh.primitives.arrays.layout_constraints import LayoutLike

__all__ = [
    "broadcast_arrays", "broadcast_shapes", "broadcast_to", "concat", "expand_dims", "flip",
    "moveaxis", "pad", "permute_dims", "repeat", "reshape", "roll", "squeeze", "stack", "tile",
    "unstack",
]  # fmt: skip

Axes = int | Sequence[int]
PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def flat(x: Value) -> Value:
    return movement.reshape(x, (x.type.size,))


def _regrouping(source: Shape, shape: Shape) -> Regroup:
    size, lengths = math.prod(source), shape
    if shape.count(-1) == 1 and high(others := -math.prod(shape)) > 0:
        lengths = tuple(size // others if n == -1 else n for n in shape)
    total = math.prod(lengths)
    if any(high(n) < 0 for n in lengths) or (total != size and not has_symbols((total, size))):
        raise ValueError(f"cannot reshape an array of shape {source} to {shape}")
    return Regroup(source, lengths)


def _permutation(shape: Shape, axes: tuple[int, ...]) -> Pick:
    return Pick.arranging(shape, as_axes(axes, len(shape)))


# Working out a step takes longer than the rest of an eager view.
_remembered_regrouping = functools.lru_cache(maxsize=256)(_regrouping)
_remembered_arranging = functools.lru_cache(maxsize=256)(Pick.arranging)
_remembered_permutation = functools.lru_cache(maxsize=256)(_permutation)


def reshape(x: ArrayLike, /, shape: Axes, *, copy: bool | None = None) -> Array:
    """The same elements in another shape, of which one length may be -1.

    It is a view wherever NumPy's would be.
    """
    array = viewable(x)
    own = array._value
    regrouping = _regrouping if current_builder() else _remembered_regrouping
    step = regrouping(own.type.shape, as_extents(shape))
    is_usual = own.is_row_major if type(own) is View else array._order is None
    if not copy and (is_usual or step.is_view(array._as_view().strides)):
        return array._viewed(step)
    if copy is False:
        raise ValueError(f"reshape needs a copy of this view to give it shape {shape}")
    return Array(step.read(array._detached()))._boxed()


def ravel(x: ArrayLike, /) -> Array:
    """The elements along one axis: a view if they lie side by side in that order, else a copy."""
    x = viewable(x)
    return reshape(x, -1, copy=None if x._as_view().is_row_major else True)


def _arranged(x: Array, axes: Sequence[int | None]) -> Array:
    arranging = Pick.arranging if current_builder() else _remembered_arranging
    return x._viewed(arranging(x._value.shape, tuple(axes)))


def permute_dims(x: ArrayLike, /, axes: Sequence[int]) -> Array:
    """A view with the axes in another order."""
    array = viewable(x)
    if len(axes) != array.ndim:
        raise ValueError(f"permute_dims needs {array.ndim} axes, got {axes}")
    permutation = _permutation if current_builder() else _remembered_permutation
    return array._viewed(permutation(array._value.shape, tuple(map(operator.index, axes))))


def reversed_axes(x: Array) -> Array:
    return _arranged(x, range(x.ndim)[::-1])


def moveaxis(x: ArrayLike, source: Axes, destination: Axes, /) -> Array:
    """A view with some axes moved, and the others in their order."""
    x = viewable(x)
    sources, targets = as_axes(source, x.ndim), as_axes(destination, x.ndim)
    if len(sources) != len(targets):
        raise ValueError(
            f"moveaxis needs a destination for each source, got {source} and {destination}"
        )
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for target, axis in sorted(zip(targets, sources, strict=True)):
        order.insert(target, axis)
    return _arranged(x, order)


def expand_dims(x: ArrayLike, /, axis: Axes = 0) -> Array:
    """A view with new axes of length 1, at these positions of the result."""
    x = viewable(x)
    ndim, sources = x.ndim + len(as_shape(axis)), iter(range(x.ndim))
    axes = as_axes(axis, ndim)
    return _arranged(x, [None if a in axes else next(sources) for a in range(ndim)])


def squeeze(x: ArrayLike, /, axis: Axes | None = None) -> Array:
    """A view without these axes of length 1, or all such."""
    x = viewable(x)
    axes = [a for a in as_axes(axis, x.ndim) if axis is not None or x.shape[a] == 1]
    if has_symbols(tuple(shape_of(x)[a] for a in axes)):
        return reshape(x, [n for a, n in enumerate(shape_of(x)) if a not in axes])
    if any(x.shape[a] != 1 for a in axes):
        raise ValueError(f"squeeze needs axes of length 1, got axis {axis} of shape {x.shape}")
    return _arranged(x, [a for a in range(x.ndim) if a not in axes])


def broadcast_to(x: ArrayLike, /, shape: Axes) -> Array:
    """A read-only view that repeats the array to a shape."""
    x, lengths = viewable(x), as_lengths("broadcast_to", shape)
    if not has_symbols((shape_of(x), lengths)):
        movement.Broadcast(lengths).infer(x._value.type)
    followed = movement.broadcast_labels(shape_of(x), lengths)
    sources = [(followed.index(a),) if a in followed else () for a in range(len(lengths))]
    return read_only(x, movement.Broadcast(lengths), lengths, sources)


def broadcast_shapes(*shapes: Sequence[int]) -> Shape:
    """The shape to which all of these broadcast."""
    return np.broadcast_shapes(*shapes)


def _viewed_whole(x: ArrayLike) -> Array:
    return viewable(x)[...] if isinstance(x, Array) and not x.weak else Array(value_of(x))


def broadcast_arrays(*arrays: ArrayLike) -> tuple[Array, ...]:
    """The arrays, repeated to one shape."""
    shape = bounded.broadcast_shapes(*map(shape_of, arrays))
    return tuple(
        x if shape_of(x) == shape else broadcast_to(x, shape) for x in map(_viewed_whole, arrays)
    )


def _joinable(what: str, arrays: Sequence[ArrayLike]) -> list[Value]:
    if not len(arrays):
        raise ValueError(f"{what} needs at least one array")
    return promoted(*arrays)


def concat(arrays: Sequence[ArrayLike], /, axis: int | None = 0) -> Array:
    """Join arrays along an axis; with `None`, after flattening them."""
    values = [flat(x) if axis is None else x for x in _joinable("concat", arrays)]
    op = window.Concatenate(as_axis(axis or 0, values[0].ndim))
    return Array(values[0] if len(values) == 1 else op(*values))


def stack(arrays: Sequence[ArrayLike], /, axis: int = 0) -> Array:
    """Join arrays along a new axis."""
    values = _joinable("stack", arrays)
    shapes = tuple({value.shape for value in values})
    if len(shapes) > 1 and not has_symbols(shapes):
        raise ValueError(
            f"stack needs arrays of one shape, got {[value.shape for value in values]}"
        )
    axis = as_axis(axis, values[0].ndim + 1)
    slabs = [movement.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in values]
    return Array(slabs[0] if len(slabs) == 1 else window.Concatenate(axis)(*slabs))


def unstack(x: ArrayLike, /, axis: int = 0) -> tuple[Array, ...]:
    """The slices along an axis."""
    return tuple(moveaxis(x, axis, 0))


def flip(x: ArrayLike, /, axis: Axes | None = None) -> Array:
    """A view in the reverse order along some axes."""
    array = viewable(x)
    axes = as_axes(axis, array.ndim)
    return array[tuple(slice(None, None, -1 if a in axes else 1) for a in range(array.ndim))]


def _rolled(x: Value, shift: ArrayLike, axis: int) -> Value:
    length = x.shape[axis]
    if not length:
        return x
    if has_symbols(length) or (isinstance(shift, Array) and known(value_of(shift)) is None):
        moved = scalar.subtract(movement.Iota(length)(), cast(shift, INDEX))
        return LayoutLike()(Gather(axis)(x, scalar.remainder(moved, value_for(length))), x)
    cut = -operator.index(shift) % length
    return window.concatenate(
        [window.crop_axis(x, axis, cut, length), window.crop_axis(x, axis, 0, cut)], axis
    )


def roll(x: ArrayLike, /, shift: ArrayLike, axis: Axes | None = None) -> Array:
    """Shift elements along axes, round the ends; with no axis, in row-major order."""
    value = value_of(x)
    shifts = list(shift) if isinstance(shift, Sequence) or np.ndim(shift) else [shift]
    result, axes = (flat(value), (0,)) if axis is None else (value, as_shape(axis))
    for number in range(np.broadcast_shapes((len(shifts),), (len(axes),))[0]):
        own = as_axis(axes[number % len(axes)], result.ndim)
        result = _rolled(result, shifts[number % len(shifts)], own)
    return Array(movement.reshape(result, value.shape))


def _repeated(x: Value, axis: int, outer: int, inner: int) -> Value:
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if outer * inner == 1:
        return x
    wide = movement.reshape(x, (*before, 1, length, 1, *after))
    wide = movement.broadcast_to(wide, (*before, outer, length, inner, *after))
    return movement.reshape(wide, (*before, outer * length * inner, *after))


def tile(x: ArrayLike, repetitions: Axes, /) -> Array:
    """Repeat the whole array along each axis."""
    value, counts = value_of(x), as_lengths("tile", repetitions)
    value = movement.reshape(value, (1,) * (len(counts) - value.ndim) + value.shape)
    for axis, count in enumerate(counts, value.ndim - len(counts)):
        value = _repeated(value, axis, count, 1)
    return Array(value)


def repeat(x: ArrayLike, repeats: ArrayLike, /, axis: int | None = None) -> Array:
    """Repeat each element, by one count or by one each. The counts cannot be traced."""
    value = flat(value_of(x)) if axis is None else value_of(x)
    axis, counts = as_axis(axis or 0, value.ndim), on_host("repeat", repeats)
    if counts.dtype.kind not in "iu" or counts.ndim > 1 or (counts < 0).any():
        raise ValueError(f"repeat needs counts that are integers and not negative, got {counts}")
    if counts.size == 1:
        return Array(_repeated(value, axis, 1, counts.item()))
    sources = np.repeat(np.arange(operator.index(value.shape[axis])), counts.astype(INDEX))
    return Array(Gather(axis)(value, value_of(sources)))


def _taken(x: Value, axis: int, sources: np.ndarray[Any, Any]) -> Value:
    """A run or a repeat of positions is a slice, which on a split axis moves only itself."""
    steps = set(np.diff(sources).tolist())
    if len(steps) > 1 or not steps <= {-1, 0, 1}:
        return Gather(axis)(x, value_of(sources))
    part = window.crop_axis(x, axis, int(sources.min()), int(sources.max()) + 1)
    part = movement.Flip(axis)(part) if steps == {-1} else part
    return movement.broadcast_to(part, (*x.shape[:axis], len(sources), *x.shape[axis + 1 :]))


def pad(
    x: ArrayLike, pad_width: Any, mode: str = "constant", *, constant_values: ArrayLike = 0
) -> Array:
    """Extend the array at both ends of each axis, as `np.pad` does.

    Args:
        x: The array.
        pad_width: One width, a pair, or a pair for each axis.
        mode: `"constant"`, `"edge"`, `"reflect"`, `"symmetric"` or `"wrap"`.
        constant_values: One value, a pair, or a pair for each axis.
    """
    value = value_of(x)
    is_zero = mode == "constant" and type(constant_values) is int and constant_values == 0
    if is_zero and type(pad_width) is int and pad_width >= 0:
        return Array(window.pad(value, [(pad_width, pad_width)] * value.ndim))
    widths = np.broadcast_to(pad_width, (value.ndim, 2))
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ValueError(f"pad needs non-negative integers as widths, got {pad_width}")
    if mode not in PAD_MODES:
        raise ValueError(f"pad needs a mode among {PAD_MODES}, got {mode!r}")
    if is_zero:
        return Array(window.pad(value, widths.tolist()))
    fills = Array(movement.broadcast_to(cast(constant_values, value.dtype), (value.ndim, 2)))
    for axis, (before, after) in enumerate(widths.tolist()):

        def margin(end: int, width: int, x: Value = value, axis: int = axis) -> list[Value]:
            if mode == "constant":
                shape = (*x.shape[:axis], width, *x.shape[axis + 1 :])
                return [movement.broadcast_to(value_of(fills[axis, end]), shape)]
            sources = np.pad(np.arange(operator.index(x.shape[axis])), width, mode)  # type: ignore[call-overload]
            return [_taken(x, axis, sources[-width:] if end else sources[:width])] if width else []

        if before or after:
            value = window.concatenate([*margin(0, before), value, *margin(1, after)], axis)
    return Array(value)
