"""The length of a whole tree of gradients."""

from typing import Any

from gradmesh.api import tree
from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.operands import as_array, common_dtype
from gradmesh.api.standard.elementary import sqrt
from gradmesh.api.standard.elementwise import conj, minimum, real
from gradmesh.api.standard.statistics import sum as total
from gradmesh.nn.operands import rounded, widened

# As in PyTorch, this keeps a norm of zero from being a divisor.
NORM_FLOOR = 1e-6


def global_norm(gradients: Any) -> Array:
    """The Euclidean norm of all the elements of a tree, on all devices."""
    wide = [widened(x, common_dtype(x)) for x in tree.leaves(gradients)]
    squares = [total(real(x * conj(x))) for x in wide]
    return sqrt(sum(squares[1:], squares[0])) if squares else as_array(0.0)


def shrinkage(gradients: Any, max_norm: ArrayLike) -> Array:
    """The factor, at most 1, that brings the gradients within a norm."""
    if isinstance(max_norm, int | float) and not max_norm > 0:
        raise ValueError(f"clipping needs a positive norm, got {max_norm}")
    return minimum(max_norm / (global_norm(gradients) + NORM_FLOOR), 1)


def clip_by_global_norm(gradients: Any, max_norm: ArrayLike) -> Any:
    """The gradients, all scaled by one factor so that their `global_norm` is at most `max_norm`."""
    factor = shrinkage(gradients, max_norm)

    def clipped(x: ArrayLike) -> Array:
        dtype = common_dtype(x)
        return rounded(widened(x, dtype) * widened(factor, dtype), dtype)

    return tree.map(clipped, gradients)
