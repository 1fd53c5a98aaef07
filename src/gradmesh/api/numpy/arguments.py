"""What the compositions share: from NumPy's arguments to arrays, and back."""

from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import Unsupported
from gradmesh.api.lengths.checks import checked
from gradmesh.api.operands import cast, common_dtype, shape_of, value_of
from gradmesh.api.scope import known
from gradmesh.api.standard import manipulation, statistics
from gradmesh.ir import FLOAT64, Constant, DType, NDArray, is_inexact
from gradmesh.primitives.arrays.elementwise import StopGradient


def arrayed(x: ArrayLike) -> Array:
    """`x` itself if it is an array. A Python number gets its dtype, as from `np.asarray`."""
    return x if isinstance(x, Array) and not x.weak else Array(value_of(x))


def adopted(host: NDArray) -> Array:
    """A new result of NumPy's as an array, without a copy."""
    return Array(Constant.of(np.ascontiguousarray(host)))


def fresh(x: ArrayLike) -> Array:
    """The values as a result of their own, which is no view, and with no axes is a scalar."""
    return Array(value_of(x))


def typed(x: ArrayLike, dtype: Any) -> Array:
    return Array(cast(x, np.dtype(dtype)))


def constant(x: ArrayLike) -> Array:
    """The array, with no derivative."""
    return Array(StopGradient()(value_of(x)))


def inexact(*operands: ArrayLike) -> DType:
    """The dtype of a quotient of these."""
    dtype = common_dtype(*operands)
    return dtype if is_inexact(dtype) else FLOAT64


def flat(x: ArrayLike) -> Array:
    return manipulation.reshape(arrayed(x), -1)


def flat_unless(axis: object, x: ArrayLike) -> Array:
    """Without an axis, NumPy works on the elements in row-major order."""
    x = arrayed(x)
    return flat(x) if axis is None or not x.ndim else x


def along(axis: int, key: Any) -> tuple[Any, ...]:
    """The index that applies `key` to one axis."""
    return (*[slice(None)] * axis, key)


def cut(x: Array, axis: int, start: int | None, stop: int | None) -> Array:
    return x[along(axis, slice(start, stop))]


def lined_up(vector: Array, axis: int, ndim: int) -> Array:
    """The vector, so that it broadcasts along one axis of an array."""
    return vector[(..., *[None] * (ndim - axis - 1))]


def is_known(x: ArrayLike) -> bool:
    """Whether its values can decide a shape."""
    if isinstance(x, list | tuple):
        return all(map(is_known, x))
    return not isinstance(x, Array) or known(value_of(x)) is not None


def decided(answer: Array) -> Any:
    """A Python `bool`, unless only the running code can tell."""
    return bool(answer) if is_known(answer) else answer


def insisted(condition: ArrayLike, x: ArrayLike, message: str) -> Array:
    """`x`, or a `ValueError` unless the condition holds everywhere, in compiled code too."""
    holds = statistics.all(condition) if isinstance(condition, Array) else np.all(condition)
    if not is_known(holds):
        return Array(checked(value_of(x), value_of(holds), ValueError, message, list))
    if not holds:
        raise ValueError(message)
    return fresh(x)


def is_empty(x: ArrayLike) -> bool:
    """Whether it surely has no elements. A length that is found at run time may still be zero."""
    return 0 in shape_of(x)


def differ(first: ArrayLike, second: ArrayLike) -> bool:
    """Whether their shapes surely differ. Operations check the lengths found at run time."""
    one, other = shape_of(first), shape_of(second)
    pairs = zip(one, other, strict=False)
    return len(one) != len(other) or any(type(m) is type(n) is int and m != n for m, n in pairs)


def written(what: str, target: Any) -> Array:
    """The array that a function changes in place."""
    if not isinstance(target, Array):
        raise Unsupported(f"{what} writes to a gradmesh array, got {type(target).__name__}")
    return target


def one_of(what: str, given: Any, *choices: Any) -> None:
    if given not in choices:
        raise ValueError(f"{what} needs one of {', '.join(map(repr, choices))}, got {given!r}")
