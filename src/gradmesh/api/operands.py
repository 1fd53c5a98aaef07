"""From what users pass to the values that primitives take."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike, Elements
from gradmesh.api.dtypes import NUMBER_DTYPES, as_dtype, promote, unmasked
from gradmesh.api.lengths import bounded, rules, symbolic
from gradmesh.api.lengths.checks import insist
from gradmesh.api.lengths.integers import integer
from gradmesh.api.lengths.symbolic import Integer, Symbolic
from gradmesh.api.scope import demanded, is_eager, known
from gradmesh.api.views.steps import ReadOnly, Step
from gradmesh.ir import INDEX, Constant, DType, Literal, Shape, Value, literal
from gradmesh.ir.builder import set_length_rule
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.movement import reshape
from gradmesh.primitives.arrays.window import concatenate
from gradmesh.primitives.control.calls import require
from gradmesh.runtime import memory

_PYTHON_INTEGERS = frozenset([int])

set_length_rule(rules.apply)
symbolic.set_demand(demanded)


def is_weak(x: ArrayLike) -> bool:
    return x.weak if isinstance(x, Array) else type(x) in NUMBER_DTYPES


def holds_arrays(x: Any) -> bool:
    """Whether it is an array, or nested sequences with one somewhere among them."""
    if not isinstance(x, list | tuple):
        return isinstance(x, Array)
    # The set of types is found at the speed of NumPy's own conversion.
    return not set(map(type, x)) <= NUMBER_DTYPES.keys() and any(map(holds_arrays, x))


def _stacked(parts: Sequence[ArrayLike]) -> Value:
    values = promoted(*(Array(value_of(part)) for part in parts))
    if len({value.shape for value in values}) > 1:
        raise ValueError(f"an array needs parts of one shape, got {[x.shape for x in values]}")
    return concatenate([reshape(value, (1, *value.shape)) for value in values], 0)


def value_of(x: ArrayLike) -> Value:
    """The value of an array, or a private copy of anything else."""
    if isinstance(x, Array):
        return x._read()
    if holds_arrays(x):
        return _stacked(x)
    if isinstance(x, Elements):
        return value_of(x.base.reshape(-1))
    host = unmasked(x)
    if host.dtype == object and hasattr(x, "toarray"):
        raise TypeError(
            "this operation needs dense arrays, got a sparse one; use .toarray(), or "
            "gm.relayout it for sparse @ dense"
        )
    own = memory.empty(host.shape, as_dtype(host.dtype))
    own[...] = host
    return Constant.of(own) if own.ndim else Literal(own)


def as_array(x: ArrayLike) -> Array:
    """A new box, so that writes to it leave `x` alone."""
    return Array(value_of(x), is_weak(x))


def viewed(x: ArrayLike, step: Step) -> Array:
    """A view of `x`, or of a private copy if `x` is not a gradmesh array."""
    return viewable(x)._viewed(step)


def read_only(
    x: ArrayLike,
    function: Callable[[Value], Value],
    shape: Shape,
    sources: Sequence[Shape] | None = None,
) -> Array:
    """A view of this shape that shows `function` of whatever `x` holds. See `ReadOnly`."""
    return viewed(x, ReadOnly(function, shape, None if sources is None else tuple(sources)))


def viewable(x: ArrayLike) -> Array:
    """`x` itself if it is an array, for a function that returns a view of it."""
    return x if isinstance(x, Array) else as_array(x)


def common_dtype(*operands: ArrayLike) -> DType:
    if len(operands) == 1 and type(x := operands[0]) is Array and not x.weak:
        return x._value.type.dtype
    return promote(*[(_dtype_of(x), is_weak(x)) for x in operands])


def _dtype_of(x: ArrayLike) -> DType:
    if isinstance(x, Array):
        return x.dtype
    if (dtype := NUMBER_DTYPES.get(type(x))) is not None:
        return dtype
    if isinstance(x, Elements):
        return x.base.dtype
    if holds_arrays(x):
        return promote(*[(_dtype_of(part), False) for part in x])
    return as_dtype(np.asarray(x).dtype)


def cast(x: ArrayLike, dtype: DType) -> Value:
    """The value of `x` in a dtype. A Python integer that does not fit raises `OverflowError`."""
    if type(x) in NUMBER_DTYPES:
        # Zeros are equal whatever their signs, so they cannot share an entry.
        return _number(x, dtype) if x else literal(x, dtype)
    value = value_of(x)
    if value.type.dtype is dtype:
        return value
    if dtype.kind in "iu" and value.dtype == INDEX != dtype and is_weak(x):
        value = _fitting(value, dtype)
    return convert(value, dtype)


def _fitting(number: Value, dtype: DType) -> Value:
    """A traced Python integer, once it is known not to wrap."""
    limits = np.iinfo(dtype)
    fits = scalar.equal(
        number, scalar.minimum(scalar.maximum(number, limits.min), min(limits.max, 2**63 - 1))
    )
    return require(fits, number, f"a Python integer is out of bounds for {dtype}")


@lru_cache(maxsize=1024, typed=True)
@np.errstate(over="ignore")
def _cached_number(x: float, dtype: DType) -> Value:
    return literal(x, dtype)


def _number(x: Any, dtype: DType) -> Value:
    return _cached_number.__wrapped__(x, dtype) if type(x) is complex else _cached_number(x, dtype)


def promoted(*operands: ArrayLike) -> list[Value]:
    dtype = common_dtype(*operands)
    return [cast(x, dtype) for x in operands]


def as_shape(shape: int | Sequence[int]) -> Shape:
    if type(shape) is int:
        return (shape,)
    lengths: Any = shape if isinstance(shape, Sequence) or np.ndim(shape) else (shape,)
    return tuple(map(operator.index, lengths))


def shape_of(x: ArrayLike) -> Shape:
    """The shape as primitives take it, in which a run-time length is `Symbolic`."""
    return x._value.shape if isinstance(x, Array) else np.shape(x)


def as_integer(x: Any) -> Integer:
    """A Python integer, or what is known of a traced one."""
    if isinstance(x, Array) and not x.ndim and x.dtype.kind in "iu" and not is_eager():
        value = x._read()
        if known(value) is None:
            return integer(value)
    return x if isinstance(x, Symbolic) else operator.index(x)


def _as_extent(x: Any) -> Integer:
    length = as_integer(x)
    if isinstance(length, int):
        return length
    if length.high == math.inf:
        return operator.index(Array(symbolic.value(length)))
    bounded.expect_lengths()
    if length.low < 0:
        found = symbolic.value(length)
        message = "a shape needs lengths that are not negative, got {}"
        insist(scalar.less_equal(0, found), ValueError, message, lambda: [found])
    return symbolic.maximum(length, 0)


def as_extents(shape: Integer | Sequence[int]) -> Shape:
    """A shape whose lengths may be traced, if they are known not to pass some bound."""
    if type(shape) is tuple and _PYTHON_INTEGERS.issuperset(map(type, shape)):
        return shape
    if type(shape) is int:
        return (shape,)
    is_one = isinstance(shape, int | Symbolic) or not (
        isinstance(shape, Sequence) or np.ndim(shape)
    )
    lengths: Any = (shape,) if is_one else shape
    return bounded.as_shape(n if type(n) is int else _as_extent(n) for n in lengths)


def as_lengths(what: str, shape: Integer | Sequence[int]) -> Shape:
    lengths = as_extents(shape)
    if any(symbolic.high(length) < 0 for length in lengths):
        raise ValueError(f"{what} needs lengths that are not negative, got {lengths}")
    return lengths


def as_axis(axis: int, ndim: int) -> int:
    return np.lib.array_utils.normalize_axis_index(operator.index(axis), ndim)


def as_axes(axis: int | Sequence[int] | None, ndim: int) -> Shape:
    if axis is None:
        return tuple(range(ndim))
    if type(axis) is int:
        return (as_axis(axis, ndim),)
    return np.lib.array_utils.normalize_axis_tuple(as_shape(axis), ndim)
