"""`np.lib.stride_tricks.as_strided`, by the strides that NumPy would have."""

from collections.abc import Sequence
from typing import Any

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import Unsupported
from gradmesh.api.numpy.arguments import arrayed, insisted, lined_up
from gradmesh.api.operands import as_shape, read_only, value_of
from gradmesh.api.standard import creation
from gradmesh.api.views.steps import outermost_first
from gradmesh.ir import INDEX, Value


def as_strided(
    x: ArrayLike,
    shape: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    subok: bool = False,
    writeable: bool = True,
    *,
    check_bounds: Any = None,
) -> Array:
    """A read-only view with any steps in bytes, which must lead to elements of `x` itself."""
    x = arrayed(x)
    own, lengths = x.strides, x.shape
    shape = as_shape(lengths if shape is None else shape)
    steps = as_shape(own if strides is None else strides)
    axes = [axis for axis in outermost_first(own) if lengths[axis] != 1]
    if len(shape) != len(steps) or any(own[axis] <= 0 for axis in axes):
        raise Unsupported("as_strided needs a step for each axis, and no flip or broadcast")

    def read(value: Value) -> Value:
        left = creation.zeros(shape, INDEX)
        for axis, (length, step) in enumerate(zip(shape, steps, strict=True)):
            left = left + lined_up(creation.arange(length) * step, axis, len(shape))
        key, is_inside = [left * 0] * len(own), left >= 0
        for axis in axes:
            key[axis], left = divmod(left, own[axis])
            is_inside &= key[axis] < lengths[axis]
        message = "as_strided needs steps that stay among the array's own elements"
        return value_of(insisted(is_inside & (left == 0), Array(value), message)[tuple(key)])

    return read_only(x, read, shape)
