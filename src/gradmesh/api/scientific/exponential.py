"""The matrix exponential, by scaling and squaring.

The method is Higham's, "The scaling and squaring method for the matrix exponential revisited"
(2005), with the Padé approximant of degree 13 for every matrix. As in Al-Mohy and Higham (2009),
the scaling goes by the norms of powers, which for a badly scaled matrix are far smaller.
"""

import math

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.autodiff.gradients import stop_gradient
from gradmesh.api.control.loops import while_loop
from gradmesh.api.operands import value_of
from gradmesh.api.standard import elementary, elementwise, linalg, statistics
from gradmesh.api.standard.creation import eye
from gradmesh.ir import Value
from gradmesh.layout import NO_MESH

_DEGREE = 13
_COEFFICIENTS = [math.comb(_DEGREE, k) / math.perm(2 * _DEGREE, k) for k in range(_DEGREE + 1)]
# Up to this norm, the approximant is exact in double precision.
_LARGEST_NORM = 5.371920351148152


def expm(A: ArrayLike) -> Array:
    """The exponential of square matrices."""

    def exponential(value: Value) -> list[Value]:
        return [value_of(_exponential(Array(value))) if 0 not in value.shape else value]

    return linalg.computed(exponential, linalg.matrices("expm", A))[0]


def _reach(a: Array) -> Array:
    """A bound on the `k`-th root of the norm of each even power `k` from the fourth on."""
    norm = linalg.matrix_norm(a, keepdims=True, ord=1)
    sizes = abs(a) / norm
    sums, roots = statistics.sum(sizes, -2, keepdims=True), []
    for power in range(2, 7):
        sums = sums @ sizes
        if power in (4, 6):
            roots.append(statistics.max(sums, -1, keepdims=True) ** (1 / power))
    # The sixth power of less than this could have underflowed.
    least = 2.0 ** -(np.finfo(norm.dtype).maxexp // 8)
    return norm * elementwise.maximum(elementwise.maximum(roots[0], roots[1]), least)


def _exponential(a: Array) -> Array:
    halvings = elementwise.ceil(elementary.log2(_reach(stop_gradient(a)) / _LARGEST_NORM))
    halvings = elementwise.where((halvings > 0) & elementary.isfinite(halvings), halvings, 0)
    most = statistics.max(halvings)

    def square(state: tuple[Array, Array]) -> tuple[Array, Array]:
        count, x = state
        # A finished matrix must not overflow here, where its derivative would become NaN.
        active = elementwise.where(count < halvings, x, 0)
        return count + 1, elementwise.where(count < halvings, active @ active, x)

    start = 0, _approximant(a * 0.5**halvings)
    result: Array = while_loop(lambda state: state[0] < most, square, start)[1]
    return result


def _approximant(a: Array) -> Array:
    second = a @ a
    fourth = second @ second
    sixth = fourth @ second
    identity = eye(a.shape[-1], dtype=a.dtype, device=NO_MESH)

    def even_polynomial(c: list[float]) -> Array:
        high = sixth @ (c[4] * second + c[5] * fourth + c[6] * sixth)
        return high + c[3] * sixth + c[2] * fourth + c[1] * second + c[0] * identity

    even, odd = even_polynomial(_COEFFICIENTS[::2]), a @ even_polynomial(_COEFFICIENTS[1::2])
    return linalg.solve(even - odd, even + odd, on_failure="nan")
