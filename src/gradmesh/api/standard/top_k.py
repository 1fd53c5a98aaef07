"""The largest elements, without a full sort."""

import operator
from typing import Literal, NamedTuple

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.lengths import neural, symbolic  # noqa: F401
from gradmesh.api.lengths.checks import checked
from gradmesh.api.operands import as_axis, value_of
from gradmesh.ir import BOOL
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.gather_scatter import gather_along
from gradmesh.primitives.arrays.movement import move_axis, reshape
from gradmesh.primitives.arrays.scalar import less_equal
from gradmesh.primitives.arrays.top_k import TopK
from gradmesh.primitives.precision import working


class TopKResult(NamedTuple):
    values: Array
    indices: Array


def top_k(
    x: ArrayLike,
    k: int,
    axis: int | None = -1,
    *,
    mode: Literal["largest", "smallest"] = "largest",
    sorted: bool = True,
) -> TopKResult:
    """The `k` largest or smallest elements along an axis, best first, and their positions.

    Equal elements keep their order, and NaN comes last, as in NumPy. The result is in order
    whatever `sorted` says.
    """
    value, k = value_of(x), operator.index(k)
    if mode not in ("largest", "smallest"):
        raise ValueError(f"top_k needs the mode 'largest' or 'smallest', got {mode!r}")
    if value.dtype.kind == "c":
        raise TypeError(f"top_k needs real numbers, got {value.dtype}")
    if axis is None:
        value, axis = reshape(value, (value.type.size,)), 0
    axis, last = as_axis(axis, value.ndim), value.ndim - 1
    length = value.shape[axis]
    message = f"top_k needs k from 0 to {{}}, the axis's length, got {k}"
    if not 0 <= k <= symbolic.capacity(length):
        raise ValueError(message.format(length))
    ordered = np.dtype(np.uint8) if value.dtype == BOOL else working(value.dtype)
    rows = convert(move_axis(value, axis, last), ordered)
    positions = move_axis(TopK(k, mode == "largest")(rows), last, axis)
    if symbolic.low(length) < k:
        found = symbolic.value(length)
        positions = checked(positions, less_equal(k, found), ValueError, message, lambda: [found])
    return TopKResult(Array(gather_along(value, positions, axis)), Array(positions))
