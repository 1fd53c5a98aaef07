"""`compile(dynamic=)`: one program for all the lengths up to a power of two.

    f(tokens[37])   ->   f(tokens padded to [64], length 37, which tracing knows to be 33 to 64)

If the function writes to it or returns it, the padded array is a view of the caller's.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradmesh.api import tree
from gradmesh.api.array import Array
from gradmesh.api.compile.signature import Static, is_static
from gradmesh.api.dtypes import SUPPORTED
from gradmesh.api.lengths.bounded import Axis, as_shape, bounded, data_of, packed, resized
from gradmesh.api.lengths.integers import assume, has_symbols
from gradmesh.api.lengths.results import cut_short
from gradmesh.api.lengths.runs import Run, read_runs
from gradmesh.api.lengths.symbolic import Symbolic, high
from gradmesh.api.operands import as_axes, value_of
from gradmesh.api.scope import concrete, untraced
from gradmesh.api.standard.result_order import with_strides_of
from gradmesh.api.views.steps import Pick, Step, Strides, outermost_first
from gradmesh.api.views.view import is_in_memory
from gradmesh.ir import INDEX, ArrayType, Constant, NDArray, Shape, Value
from gradmesh.layout import UNPLACED
from gradmesh.primitives.arrays.movement import reshape
from gradmesh.runtime import memory

# For each padded leaf, its position and, for each of its dynamic axes, the number of its length.
type Plan = tuple[tuple[int, tuple[tuple[int, int], ...]], ...]
# Enough for the shapes and structures of most loops over calls.
_MOST_REMEMBERED = 1024
_static = functools.lru_cache(_MOST_REMEMBERED)(Static)


@dataclass(frozen=True)
class _Resize(Step):
    """Add padding, or drop it."""

    source: Shape
    shape: Shape
    runs_on_host, keeps_row_major = False, True

    def then(self, outer: Step) -> Step | None:
        if isinstance(outer, _Resize) and outer.shape == self.source and not has_symbols(outer):
            return Pick.arranging(self.source, range(len(self.source)))
        return None

    def infer(self, x: ArrayType) -> ArrayType:
        return x.with_shape(self.shape)

    def strides(self, strides: Strides) -> Strides:
        """Ones that let the same axes join, and do not depend on the lengths before padding."""
        order = [axis for axis in outermost_first(strides) if self.source[axis] != 1]
        found: list[Any] = [0] * len(strides)
        given: Any = strides
        joining, extent = 1, 1
        for axis in reversed(order):
            sign = -1 if high(given[axis]) < 0 else 1
            # Any gap is as good as another.
            spacing = 0 if given[axis] == 0 else 1 if sign * given[axis] == joining else 2
            found[axis] = sign * spacing * extent
            if spacing:
                joining = sign * given[axis] * self.source[axis]
                extent = spacing * extent * self.shape[axis]
        return tuple(found)

    def read(self, x: Value) -> Value:
        return _with_shape(x, self.shape)

    def write(self, x: Callable[[], Value], part: Value) -> Value:
        return _with_shape(data_of(packed(part)), self.source)


def _with_shape(x: Value, shape: Shape) -> Value:
    if Symbolic in map(type, shape):
        return bounded(x, list(map(Axis, shape)))
    if all(map(operator.le, shape, x.shape)):
        return cut_short(x, shape)
    if not isinstance(x, Constant) or not is_in_memory(x.layout.mesh):
        return resized(x, shape)
    # An operation would be planned anew for each length.
    return Constant.of(_padded(x.whole(), shape), x.layout)


def _padded(x: NDArray, shape: Shape) -> NDArray:
    if x.shape == shape:
        return x
    padded = memory.empty(shape, x.dtype)
    if x.shape[1:] == shape[1:]:
        padded[: len(x)], padded[len(x) :] = x, 0
    else:
        padded[...], padded[tuple(map(slice, x.shape))] = 0, x
    return padded


def _plain_data(x: Any) -> NDArray | None:
    """The elements of a row-major array that is no view, and has no layout."""
    if type(x) is np.ndarray:
        return x if x.flags.c_contiguous and x.dtype in SUPPORTED else None
    if type(x) is not Array or type(value := x._value) is not Constant or x._order is not None:
        return None
    return value.whole() if value.layout.key == UNPLACED.key else None


class _Host(Array):
    """A copy of a NumPy argument, to which the call's writes go on."""

    __slots__ = ("original",)
    original: Any

    def _write(self, value: Value) -> None:
        if (original := self.original) is not None:
            self.original = None
            original[...] = concrete(value).whole()
        super()._write(value)


def _capacity(length: int) -> int:
    return 1 << max(length - 1, 0).bit_length()


class DynamicAxes:
    """The axes of a function's parameters whose lengths may change between calls."""

    def __init__(self, function: Callable[..., Any], axes: Mapping[str, Any]) -> None:
        self._axes = dict(axes)
        self._signature = inspect.signature(function)
        if unknown := self._axes.keys() - self._signature.parameters.keys():
            raise ValueError(
                f"dynamic= names {sorted(unknown, key=str)}, but the function's parameters are "
                f"{list(self._signature.parameters)}"
            )
        self._outline = functools.lru_cache(_MOST_REMEMBERED)(self._outline_of)
        self._padding = functools.lru_cache(_MOST_REMEMBERED)(self._padding_of)
        self._plan = functools.lru_cache(_MOST_REMEMBERED)(self._plan_of)

    def _outline_of(self, structure: tree.Structure) -> tuple[list[Any], tree.Structure]:
        """The position and parameter of each dynamic leaf, and the padded call's structure."""
        call: Any = structure.unflatten(range(structure.num_leaves))
        args, kwargs = call
        given = self._signature.bind(*args, **kwargs).arguments
        places = [(p, name) for name in self._axes for p in tree.leaves(given.get(name))]
        return places, tree.flatten((call, 0, 0))[1]

    def _padding_of(self, name: str, shape: Shape) -> tuple[Shape, _Resize]:
        try:
            axes = as_axes(self._axes[name], len(shape))
        except np.exceptions.AxisError:
            raise ValueError(
                f"dynamic= names axis {self._axes[name]} of {name}, which has shape {shape}"
            ) from None
        room = tuple(_capacity(n) if a in axes else n for a, n in enumerate(shape))
        return axes, _Resize(shape, room)

    def _plan_of(self, arrays: tuple[tuple[int, str, Shape], ...]) -> tuple[Array, Static]:
        """The lengths and the plan. Equal lengths share a number, so that nothing compares them."""
        plan, lengths = [], dict[int, int]()
        for position, name, shape in arrays:
            axes = self._padding(name, shape)[0]
            numbers = [lengths.setdefault(shape[axis], len(lengths)) for axis in axes]
            plan.append((position, tuple(zip(axes, numbers, strict=True))))
        with untraced():
            return Array(Constant.of(np.array(list(lengths), INDEX))), _static(tuple(plan))

    def padded(
        self, leaves: Sequence[Any], structure: tree.Structure, as_views: bool
    ) -> tuple[list[Any], tree.Structure]:
        """A call of `from_padded(function)` that stands for a call of `function`."""
        leaves, arrays = list(leaves), []
        places, outline = self._outline(structure)
        for position, name in places:
            x = leaves[position]
            data = None if as_views else _plain_data(x)
            if data is None and type(x) is not Array:
                if is_static(x) or not np.ndim(x):
                    continue
                x = _Host(value_of(x))
                x.original = leaves[position]
                x = with_strides_of(x.original, x)
            if shape := x.shape if data is None else data.shape:
                step = self._padding(name, shape)[1]
                leaves[position] = (
                    x._viewed(step, begins=False) if data is None else _padded(data, step.shape)
                )
                arrays.append((position, name, shape))
        return [*leaves, *self._plan(tuple(arrays))], outline


def from_padded(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(arguments: Any, lengths: Array, plan: Plan) -> Any:
        leaves, structure = tree.flatten(arguments)
        for position, axes in plan:
            room = leaves[position].shape
            shape: list[Any] = list(room)
            for axis, number in axes:
                length = reshape(read_runs(value_of(lengths), [Run(number, 1)]), ())
                least = room[axis] // 2 + 1 if room[axis] > 1 else 0
                shape[axis] = assume(length, least, room[axis])
            leaves[position] = leaves[position]._viewed(_Resize(room, as_shape(shape)))
        return function(*structure.unflatten(leaves))

    return call
