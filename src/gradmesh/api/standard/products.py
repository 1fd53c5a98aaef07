"""Matrix products."""

from collections.abc import Sequence

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import working
from gradmesh.api.operands import promoted, value_of
from gradmesh.ir import Value
from gradmesh.primitives.dot import Dot
from gradmesh.primitives.elementwise import convert
from gradmesh.primitives.movement import reshape, transpose

__all__ = ["matmul", "matrix_transpose"]


def contract(
    x: Value, left: Sequence[int], y: Value, right: Sequence[int], result: Sequence[int]
) -> Value:
    """A `Dot` with its labels in a standard order, so that equal products are equal operations."""
    order = list(dict.fromkeys([*left, *right]))
    op = Dot(*(tuple(map(order.index, labels)) for labels in (left, right, result)))  # type: ignore[arg-type]
    wide = working(x.dtype)
    return convert(op(convert(x, wide), convert(y, wide)), x.dtype)


def matmul(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 @ x2`, broadcast over the leading axes."""
    x, y = promoted(x1, x2)
    if not x.ndim or not y.ndim:
        raise ValueError(f"matmul needs at least one axis each, got {x.shape} and {y.shape}")
    batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    row, inner, column = range(len(batch), len(batch) + 3)

    def labelled(value: Value, matrix: list[int]) -> tuple[Value, list[int]]:
        lead = len(batch) - value.ndim + len(matrix)
        kept = [a for a in range(lead, len(batch)) if value.shape[a - lead] == batch[a]]
        return reshape(value, (*(batch[a] for a in kept), *value.shape[-2:])), kept + matrix

    rows, columns = [row] * (x.ndim > 1), [column] * (y.ndim > 1)
    left, right = labelled(x, [*rows, inner]), labelled(y, [inner, *columns])
    return Array(contract(*left, *right, [*range(len(batch)), *rows, *columns]))


def matrix_transpose(x: ArrayLike, /) -> Array:
    """Swap the last two axes."""
    value = value_of(x)
    if value.ndim < 2:
        raise ValueError(f"matrix_transpose needs at least two axes, got shape {value.shape}")
    return Array(transpose(value, [*range(value.ndim - 2), value.ndim - 1, value.ndim - 2]))
