"""Questions about an array's shape and dtype, which need none of its values."""

import math
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.numpy.arguments import arrayed
from gradmesh.api.numpy.bits import Reinterpret
from gradmesh.api.numpy.orders import resolved
from gradmesh.api.operands import as_axes, holds_arrays, value_of
from gradmesh.api.scope import untraced
from gradmesh.api.standard import datatypes
from gradmesh.errors import TraceError
from gradmesh.ir import Constant, Shape

__all__ = [
    "can_cast", "common_type", "iscomplexobj", "isfortran", "isrealobj", "isscalar",
    "may_share_memory", "ndim", "result_type", "shape", "shares_memory", "size",
]  # fmt: skip

result_type = datatypes.result_type


def _described(a: ArrayLike) -> Any:
    """Something with the shape and dtype of `a`."""
    if isinstance(a, Array):
        return a
    return arrayed(a) if holds_arrays(a) else np.asarray(a)


def shape(a: ArrayLike) -> Shape:
    """The lengths of the axes."""
    return _described(a).shape  # type: ignore[no-any-return]


def ndim(a: ArrayLike) -> int:
    """The number of axes."""
    return _described(a).ndim  # type: ignore[no-any-return]


def size(a: ArrayLike, axis: Any = None) -> int:
    """The number of elements, in all or along some axes."""
    lengths = shape(a)
    return math.prod(lengths[own] for own in as_axes(axis, len(lengths)))


def iscomplexobj(x: ArrayLike) -> bool:
    """Whether the dtype is complex."""
    return bool(_described(x).dtype.kind == "c")


def isrealobj(x: ArrayLike) -> bool:
    """Whether the dtype is not complex."""
    return not iscomplexobj(x)


def can_cast(from_: Any, to: Any, casting: Any = "safe") -> bool:
    """Whether a dtype, or an array's, may become another under one of NumPy's rules."""
    source = from_.dtype if isinstance(from_, Array) else from_
    return np.can_cast(source, to, casting)


def common_type(*arrays: ArrayLike) -> Any:
    """The floating-point type that holds all the arrays' values."""
    return np.common_type(*(np.empty(0, _described(x).dtype) for x in arrays))


def isscalar(element: Any) -> bool:
    """Whether it is a number, or an element or reduction of an array, and not itself an array."""
    return element._is_scalar() if isinstance(element, Array) else np.isscalar(element)


def isfortran(a: ArrayLike) -> bool:
    """Whether the array is in column-major order, and not also in row-major order."""
    return resolved(arrayed(a), "A") == "F"


def _are_plain(*arrays: ArrayLike) -> bool:
    return all(not isinstance(x, Array) or isinstance(x._read(), Constant) for x in arrays)


def may_share_memory(a: ArrayLike, b: ArrayLike, /, max_work: int = 0) -> bool:
    """Whether the two are views of one array, so that a write to one may change the other."""
    if not isinstance(a, Array) or not isinstance(b, Array):
        # NumPy asks this of its own read-only export, to learn whether it must copy that.
        return _are_plain(a, b) and np.may_share_memory(np.asarray(a), np.asarray(b))
    return a._cell is b._cell and a.size > 0 and b.size > 0


def _shown(x: Array) -> Any:
    """A number for each real number of the whole array that this view shows."""
    whole, steps = x._cell._value.type, x._as_view().steps
    if any(step.operands for step in steps):
        raise TraceError("shares_memory needs views whose positions are not traced")
    marks = np.arange(whole.size, dtype=float).reshape(whole.shape)
    with untraced():
        value = value_of(marks + 1j * (marks + 0.5) if whole.dtype.kind == "c" else marks)
        for step in steps:
            if isinstance(step, Reinterpret):
                break
            value = step.plain().read(value)
        shown = np.asarray(Array(value))
    return np.stack([shown.real, shown.imag]) if shown.dtype.kind == "c" else shown


def shares_memory(a: ArrayLike, b: ArrayLike, /, max_work: int = -1) -> bool:
    """Whether the two show some element in common."""
    if not isinstance(a, Array) or not isinstance(b, Array):
        return _are_plain(a, b) and np.shares_memory(np.asarray(a), np.asarray(b))
    return may_share_memory(a, b) and bool(np.isin(_shown(a), _shown(b)).any())
