"""The methods of a universal function, which apply it along an axis or at positions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.dtypes import Unsupported, as_dtype
from gradmesh.api.numpy import reductions
from gradmesh.api.numpy.arguments import along
from gradmesh.api.numpy.outputs import stored
from gradmesh.api.operands import as_array, as_axes, as_axis, cast, value_of
from gradmesh.api.sharding.relayout import on_host
from gradmesh.api.standard import creation, elementwise, indexing, manipulation, searching
from gradmesh.api.standard.statistics import Axis, cumulative_prod, cumulative_sum
from gradmesh.ir import BOOL, DType
from gradmesh.primitives.arrays.cumulative import Cumulative
from gradmesh.primitives.arrays.reduction import kept_shape

Binary = Callable[[Array, Array], Array]

_REDUCTIONS: dict[str, Callable[..., Array]] = {
    "add": reductions.sum,
    "multiply": reductions.prod,
    "maximum": reductions.max,
    "minimum": reductions.min,
}
# The functions whose order does not matter, and the values that they ignore.
_IDENTITIES: dict[str, Any] = {
    **dict.fromkeys(["add", "bitwise_or", "bitwise_xor", "gcd", "hypot"], 0),
    **dict.fromkeys(["maximum", "minimum", "fmax", "fmin", "lcm"]),
    **dict.fromkeys(["logaddexp", "logaddexp2"], -math.inf),
    "multiply": 1,
    "bitwise_and": -1,
    "logical_and": True,
    "logical_or": False,
    "logical_xor": False,
}


def running(combine: Binary, x: Array, groups: Array | None = None) -> Array:
    """Running totals along the first axis, within each run of equal `groups`, by doubling."""
    reach = 1
    while reach < len(x):
        later = combine(x[:-reach], x[reach:])
        if groups is not None:
            joined = (groups[:-reach] == groups[reach:]).reshape(-1, *[1] * (x.ndim - 1))
            later = elementwise.where(joined, later, x[reach:])
        x, reach = manipulation.concat([x[:reach], later]), 2 * reach
    return x


def _halved(combine: Binary, x: Array) -> Array:
    while len(x) > 1:
        half = len(x) // 2
        pairs = combine(x[:half], x[half : 2 * half])
        x = manipulation.concat([pairs, x[-1:]]) if len(x) % 2 else pairs
    return x[0]


class Folds:
    def __init__(self, function: Any) -> None:
        self._function, self._name = function, function.__name__

    def _operand(self, method: str, array: ArrayLike, dtype: Any) -> Array:
        if self._function.nin != 2:
            raise ValueError(f"{method} needs a function of two arrays, got {self._name}")
        if self._name not in _IDENTITIES and self._name != "subtract":
            raise Unsupported(f"{self._name}.{method} depends on the order of its elements")
        x = as_array(array)
        return Array(cast(x, self._dtype(x) if dtype is None else as_dtype(dtype)))

    def _dtype(self, x: Array) -> DType:
        if self._name in ("add", "multiply"):
            return np.add.reduce(np.zeros(1, x.dtype)).dtype  # type: ignore[no-any-return]
        one = np.ones((), x.dtype)
        return self._function(one, one).dtype  # type: ignore[no-any-return]

    def reduce(
        self,
        array: ArrayLike,
        axis: Axis = 0,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: ArrayLike = None,
        where: ArrayLike = True,
    ) -> Array:
        """Combine the elements along some axes."""
        x = self._operand("reduce", array, dtype)
        axes = as_axes(None if not x.ndim and axis in (0, -1) else axis, x.ndim)
        if self._name in _REDUCTIONS:
            typed = {"dtype": x.dtype} if self._name in ("add", "multiply") else {}
            options = {"out": out, "keepdims": keepdims, "initial": initial, "where": where}
            return _REDUCTIONS[self._name](x, axes, **typed, **options)
        if self._name in ("logical_and", "logical_or") and initial is None:
            test = reductions.all if self._name == "logical_and" else reductions.any
            return test(x, axes, out, keepdims, where=where)
        kept = [n for a, n in enumerate(x.shape) if a not in axes]
        count, ignored = math.prod(x.shape[a] for a in axes), _IDENTITIES.get(self._name)
        if ignored is None and initial is None and (where is not True or not count):
            raise ValueError(f"{self._name} has no identity, so this needs initial=")
        if self._name == "subtract" and (len(axes) > 1 or where is not True):
            raise Unsupported("subtract.reduce takes one axis, and no where=")
        neutral = (
            Array(cast(initial if ignored is None else np.array(ignored), x.dtype))
            if (ignored is not None or initial is not None)
            else None
        )
        x = x if where is True else elementwise.where(where, x, neutral)
        rows = manipulation.moveaxis(x, axes, range(len(axes))).reshape(count, *kept)
        if initial is not None or ignored is not None:
            first = neutral if initial is None else Array(cast(initial, x.dtype))
            rows = manipulation.concat([manipulation.broadcast_to(first, (1, *kept)), rows])
        if self._name == "subtract":
            result = rows[0] - reductions.sum(rows[1:], 0, x.dtype)
        else:
            result = _halved(self._function, rows).copy()
        return stored(result.reshape(kept_shape(x.shape, axes) if keepdims else kept), out)

    def accumulate(
        self, array: ArrayLike, axis: int = 0, dtype: Any = None, out: Any = None
    ) -> Array:
        """Running results along an axis."""
        x = self._operand("accumulate", array, dtype)
        axis = as_axis(axis, x.ndim)
        if self._name == "subtract":
            x = manipulation.concat(
                [x[along(axis, slice(1))], -x[along(axis, slice(1, None))]], axis
            )
        if self._name in ("add", "multiply", "subtract") and x.dtype != BOOL:
            total = cumulative_prod if self._name == "multiply" else cumulative_sum
            return stored(total(x, axis, dtype=x.dtype), out)
        if self._name in ("maximum", "minimum") and (x.dtype.kind in "iu" or x.dtype.char in "fd"):
            return stored(Array(Cumulative(self._name, axis)(value_of(x))), out)
        rows = running(self._function, manipulation.moveaxis(x, axis, 0))
        return stored(manipulation.moveaxis(rows, 0, axis).copy(), out)

    def reduceat(
        self,
        array: ArrayLike,
        indices: ArrayLike,
        axis: int = 0,
        dtype: Any = None,
        out: Any = None,
    ) -> Array:
        """Combine the elements from each index up to the next. The indices cannot be traced."""
        x = self._operand("reduceat", array, dtype)
        axis, starts = as_axis(axis, x.ndim), on_host("reduceat", indices).astype(np.int64)
        if self._name == "subtract" or not len(starts):
            raise Unsupported(f"{self._name}.reduceat does not take these arguments")
        if starts.min() < 0 or starts.max() >= x.shape[axis]:
            raise IndexError(f"reduceat needs indices from 0 below {x.shape[axis]}, got {starts}")
        counts = np.maximum(np.diff(starts, append=x.shape[axis]), 1)
        groups, ends = np.repeat(np.arange(len(starts)), counts), np.cumsum(counts)
        sources = np.arange(len(groups)) + (starts - ends + counts)[groups]
        rows = manipulation.moveaxis(x, axis, 0)[sources]
        if self._name == "add":
            zeros = creation.zeros((len(starts), *rows.shape[1:]), x.dtype)
            totals = indexing.add_at(zeros, groups, rows)
        else:
            totals = running(self._function, rows, as_array(groups))[ends - 1]
        return stored(manipulation.moveaxis(totals, 0, axis).copy(), out)

    def outer(self, A: ArrayLike, B: ArrayLike, /, **options: Any) -> Array:
        """The function of each pair of elements."""
        if self._function.nin != 2:
            raise ValueError(f"outer needs a function of two arrays, got {self._name}")
        x, y = creation.asarray(A), creation.asarray(B)
        return self._function(x.reshape((*x.shape, *[1] * y.ndim)), y, **options)  # type: ignore[no-any-return]

    def at(self, a: Any, indices: Any, b: ArrayLike = None, /) -> None:
        """Apply the function in place at `a[indices]`, once for each time that an index occurs."""
        if not isinstance(a, Array):
            raise Unsupported("it writes to a NumPy array; make that a gradmesh array")
        if self._name not in _IDENTITIES and self._name != "subtract":
            raise Unsupported(f"{self._name}.at depends on the order of its elements")
        if b is None:
            raise ValueError(f"{self._name}.at needs a second operand")
        if np.result_type(self._function(np.ones((), a.dtype), b).dtype).kind != a.dtype.kind:
            raise Unsupported(f"{self._name}.at would round each step to {a.dtype}")
        values = Array(cast(b, a.dtype))
        if self._name in ("add", "subtract"):
            a[...] = indexing.add_at(a, indices, values if self._name == "add" else -values)
            return
        places = creation.arange(a.size).reshape(a.shape)[indices]
        order = searching.argsort(places, axis=None)
        values = manipulation.broadcast_to(values, places.shape).reshape(-1)[order]
        places, flat = places.reshape(-1)[order], a.reshape(-1).copy()
        # Of the writes to one place the last wins, and it has combined them all.
        flat[places] = self._function(flat[places], running(self._function, values, places))
        a[...] = flat.reshape(a.shape)
