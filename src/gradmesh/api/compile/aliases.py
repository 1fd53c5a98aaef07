"""Arguments and results of a compiled function that share a cell.

A view is passed as its value, and written back afterwards, so `f(a[i])` compiles once for all `i`.
Only if the function writes to what another argument or a captured array can see does it get their
cell instead, and the steps to each view become part of its signature.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradmesh.api import tree
from gradmesh.api.array import Array
from gradmesh.api.lengths import results
from gradmesh.api.lengths.integers import has_symbols
from gradmesh.api.operands import as_array, is_weak, value_of
from gradmesh.api.scope import Cell
from gradmesh.api.standard.result_order import in_order, order_of, unusual_strides, with_strides_of
from gradmesh.api.views.steps import Order, Pick, Step, merged
from gradmesh.api.views.view import View
from gradmesh.ir import Shape, Value, current_builder


def _steps(x: Array) -> tuple[Step, ...]:
    return merged(x._value.steps) if isinstance(x._value, View) else ()


def strides_of(x: Any, position: int) -> Hashable:
    """What tells an argument from a fresh array, and decides which of its reshapes are views."""
    strides = unusual_strides(x)
    return strides and (position, repr(strides))


def stand_in(leaf: Any, value: Value) -> Array:
    """The array that a traced function gets for an argument."""
    cell = Array(value, is_weak(leaf))
    cell._is_boxed = not leaf._is_immutable if isinstance(leaf, Array) else type(leaf) is np.ndarray
    return with_strides_of(leaf, cell)


def _followed(x: Array, steps: Sequence[Step]) -> Array:
    for step in steps:
        x = x._viewed(step, begins=False)
    return x


def _owner(x: Any) -> Any:
    return x._cell if isinstance(x, Cell) else x


def _may_overlap(x: Any, y: Any) -> bool:
    if x is y or not isinstance(x, Array):
        return True
    first = [step for own in (x, y) for step in _steps(own)[:1] if isinstance(step, Pick)]
    return len(first) < 2 or not first[0].is_apart_from(first[1])


def overlapping(arrays: Sequence[Any], written: Sequence[int]) -> list[Any]:
    """The cells, or NumPy arrays, in which a write to one of `arrays` may show in another."""
    owners = list(map(id, map(_owner, arrays)))
    if len(set(owners)) == len(owners):
        return []
    counts, found = Counter(owners), {}
    for place in (p for p in written if counts[owners[p]] > 1):
        others = (x for p, x in enumerate(arrays) if owners[p] == owners[place] and p != place)
        if any(_may_overlap(arrays[place], other) for other in others):
            found[owners[place]] = _owner(arrays[place])
    return list(found.values())


class Alias:
    """A static stand-in for an argument: steps from the cell of this number, or a captured one."""

    def __init__(self, number: int, steps: tuple[Step, ...], captured: Any) -> None:
        self.number, self.steps, self.captured = number, steps, captured

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Alias) and (self.number, self.steps) == (other.number, other.steps)

    def __hash__(self) -> int:
        return hash((self.number, self.steps))

    def __call__(self, cells: Sequence[Array]) -> Array:
        return _followed(cells[self.number] if self.captured is None else self.captured, self.steps)


def with_cells(
    leaves: Sequence[Any], structure: tree.Structure, shared: Sequence[Any], captured: Sequence[Any]
) -> tuple[list[Any], tree.Structure]:
    """A call of `from_cells(function)` that stands for a call of `function`."""
    outside = set(map(id, captured))
    cells = [cell for cell in shared if id(cell) not in outside]
    numbers = {id(cell): id(cell) for cell in shared} | {id(x): n for n, x in enumerate(cells)}

    def replaced(leaf: Any) -> Any:
        if id(cell := _owner(leaf)) not in numbers:
            return leaf
        steps = _steps(leaf) if isinstance(leaf, Array) else ()
        return Alias(numbers[id(cell)], steps, cell if id(cell) in outside else None)

    outline = tree.flatten((structure.unflatten(range(len(leaves))), [0] * len(cells)))[1]
    return [*map(replaced, leaves), *cells], outline


def from_cells(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(arguments: Any, cells: Sequence[Array]) -> Any:
        return function(*tree.map(lambda x: x(cells) if isinstance(x, Alias) else x, arguments))

    return call


class Fresh(NamedTuple):
    """A result that is one output of the program."""

    weak: bool
    is_boxed: bool = False
    order: Order | None = None

    def array(self, value: Value) -> Array:
        result = Array(value, self.weak)
        result._is_boxed, result._order = self.is_boxed, self.order
        return result


class Padded(NamedTuple):
    """A result that is one output, cut short to the lengths that the next ones give."""

    shape: Shape
    order: Order | None

    def array(self, value: Value) -> Array:
        result = Array(value)
        result._order = self.order
        return result


def _fresh(x: Array, outputs: list[Value]) -> Fresh | Padded:
    outputs += results.flattened(value := value_of(x))
    if has_symbols(value.shape):
        return Padded(value.shape, order_of(x))
    return Fresh(x.weak, not x.ndim and not x._is_immutable, order_of(x))


def made(slot: Fresh | Padded, outputs: Iterator[Value]) -> Array:
    if isinstance(slot, Fresh):
        return slot.array(next(outputs))
    return slot.array(results.rebuilt(slot.shape, outputs))


def _adopted(host: Any) -> Array:
    return in_order(as_array(host), order_of(host))


class Shared(NamedTuple):
    """A result that is, or views, an argument, a captured array or a cell that results share."""

    place: int
    steps: tuple[Step, ...] | None
    # Whether its value follows its steps' operands, which saves reading it again.
    has_value: bool = False


class Results:
    """The leaves that a traced function returned, and how to make them from a program's outputs.

    Args:
        leaves: The results.
        cells: The cell of each argument and captured array, by its place among them.
        count: How many such places there are.
    """

    def __init__(self, leaves: Sequence[Any], cells: dict[int, Any], count: int) -> None:
        places = {id(cell): place for place, cell in cells.items()}
        arrays = [x for x in leaves if isinstance(x, Array)]
        uses = Counter(id(x._cell) for x in arrays if not x._is_immutable)
        own = {id(x._cell): x._cell for x in arrays if uses[id(x._cell)] > 1}
        inner: list[Any] = [cell for key, cell in own.items() if key not in places]
        places |= {id(cell): place for place, cell in enumerate(inner, count)}
        self.outputs: list[Value] = []
        self._inner = [_fresh(cell, self.outputs) for cell in inner]
        self.leaves = [self._slot(x, places) if isinstance(x, Array) else x for x in leaves]
        self.are_fresh = not any(type(x) is Shared for x in self.leaves)
        self._are_outputs = not inner and all(type(x) is Fresh for x in self.leaves)

    def _slot(self, x: Array, places: dict[int, int]) -> Fresh | Padded | Shared:
        place, steps = places.get(id(x._cell)), _steps(x)
        if place is None or any(not own.is_writable and has_symbols(own) for own in steps):
            return _fresh(x, self.outputs)
        if not steps:
            return Shared(place, None)
        has_value = not has_symbols(x._value.shape)
        self.outputs += [operand for step in steps for operand in step.operands]
        self.outputs += [value_of(x)] if has_value else []
        return Shared(place, steps, has_value)

    def rebuilt(
        self, outputs: Iterator[Value], given: Sequence[Any], written: Sequence[int]
    ) -> list[Any]:
        """The results. `given` has the arguments and captured arrays, with their new values.

        A NumPy array whose place is `written` comes back itself, so that later writes reach it.
        """
        if self._are_outputs:
            fresh: Any = self.leaves
            return list(map(Fresh.array, fresh, outputs))
        sources = [*given, *(made(slot, outputs) for slot in self._inner)]

        def shared(slot: Shared) -> Any:
            is_written = slot.steps is None and slot.place in written
            if is_written and type(given[slot.place]) is np.ndarray and current_builder() is None:
                return given[slot.place]
            source = sources[slot.place]
            source = sources[slot.place] = source if type(source) is Array else _adopted(source)
            if slot.steps is None:
                return source
            view = _followed(source, [step.with_operands(outputs) for step in slot.steps])
            value = next(outputs) if slot.has_value else None
            if value and isinstance(view._value, View) and current_builder() is None:
                view._value.remember(value)
            return view

        return [
            made(x, outputs)
            if isinstance(x, Fresh | Padded)
            else shared(x)
            if type(x) is Shared
            else x
            for x in self.leaves
        ]
