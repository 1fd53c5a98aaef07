"""Questions about an array's shape and dtype, which need none of its values."""

import math
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.operands import as_axes
from gradmesh.api.standard import creation, datatypes
from gradmesh.ir import Shape

__all__ = [
    "can_cast", "common_type", "iscomplexobj", "isrealobj", "ndim", "result_type", "shape", "size",
]  # fmt: skip

result_type = datatypes.result_type


def _described(a: ArrayLike) -> Any:
    """Something with the shape and dtype of `a`."""
    if isinstance(a, Array):
        return a
    return creation.asarray(a) if creation._holds_arrays(a) else np.asarray(a)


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
