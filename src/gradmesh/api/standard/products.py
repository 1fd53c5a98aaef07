"""Matrix products."""

from collections.abc import Sequence

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.lengths.bounded import broadcast_shapes
from gradmesh.api.operands import as_axes, as_axis, promoted, viewable
from gradmesh.api.standard.manipulation import permute_dims
from gradmesh.ir import Value, current_builder
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.movement import broadcast_to, move_axis, reshape
from gradmesh.primitives.linalg.dot import Dot
from gradmesh.primitives.precision import working

__all__ = ["matmul", "matrix_transpose", "tensordot", "vecdot"]

_MATRIX_PRODUCT = Dot((0, 1), (1, 2), (0, 2))


def as_factor(x: Value) -> Value:
    """An operand of a primitive that `reads_halves`. A trace widens it, for its derivative."""
    return x if current_builder() is None else convert(x, working(x.dtype))


def contract(
    x: Value, left: Sequence[int], y: Value, right: Sequence[int], result: Sequence[int]
) -> Value:
    """A `Dot` with its labels in a standard order, so that equal products are equal operations."""
    order = list(dict.fromkeys([*left, *right]))
    op = Dot(*(tuple(map(order.index, labels)) for labels in (left, right, result)))  # type: ignore[arg-type]
    return convert(op(as_factor(x), as_factor(y)), x.dtype)


def matmul(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 @ x2`, broadcast over the leading axes."""
    x, y = promoted(x1, x2)
    if not x.ndim or not y.ndim:
        raise ValueError(f"matmul needs at least one axis each, got {x.shape} and {y.shape}")
    if x.ndim == y.ndim == 2 and working(x.dtype) is x.dtype:
        return Array(_MATRIX_PRODUCT(x, y))
    batch = broadcast_shapes(x.shape[:-2], y.shape[:-2])
    row, inner, column = range(len(batch), len(batch) + 3)

    def labelled(value: Value, matrix: list[int]) -> tuple[Value, list[int]]:
        lead = len(batch) - value.ndim + len(matrix)
        kept = [a for a in range(lead, len(batch)) if value.shape[a - lead] != 1 or batch[a] == 1]
        value = reshape(value, (*(value.shape[a - lead] for a in kept), *value.shape[-2:]))
        return broadcast_to(value, (*(batch[a] for a in kept), *value.shape[-2:])), kept + matrix

    rows, columns = [row] * (x.ndim > 1), [column] * (y.ndim > 1)
    left, right = labelled(x, [*rows, inner]), labelled(y, [inner, *columns])
    return Array(contract(*left, *right, [*range(len(batch)), *rows, *columns]))


def matrix_transpose(x: ArrayLike, /) -> Array:
    """Swap the last two axes."""
    x = viewable(x)
    if x.ndim < 2:
        raise ValueError(f"matrix_transpose needs at least two axes, got shape {x.shape}")
    return permute_dims(x, (*range(x.ndim - 2), -1, -2))


def tensordot(x1: ArrayLike, x2: ArrayLike, /, axes: int | Sequence[Sequence[int]] = 2) -> Array:
    """Sum products over pairs of axes: the last `axes` of `x1` and first of `x2`, or two lists."""
    x, y = promoted(x1, x2)
    first, second = axes if isinstance(axes, Sequence) else (range(-axes, 0), range(axes))
    first, second = as_axes(first, x.ndim), as_axes(second, y.ndim)
    if len(first) != len(second):
        raise ValueError(f"tensordot needs as many axes of each array, got {axes}")
    right = [first[second.index(a)] if a in second else x.ndim + a for a in range(y.ndim)]
    result = [label for label in (*range(x.ndim), *right) if label not in first]
    return Array(contract(x, range(x.ndim), y, right, result))


def vecdot(x1: ArrayLike, x2: ArrayLike, /, axis: int = -1) -> Array:
    """`sum(conj(x1) * x2)` along an axis, broadcast over the others."""
    x, y = (move_axis(v, as_axis(axis, v.ndim), v.ndim - 1) for v in promoted(x1, x2))
    rows = reshape(scalar.conjugate(x), (*x.shape[:-1], 1, x.shape[-1]))
    product = matmul(Array(rows), Array(reshape(y, (*y.shape, 1))))
    return Array(reshape(product._read(), product._value.shape[:-2]))
