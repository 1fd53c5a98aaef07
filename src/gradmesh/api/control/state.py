"""The trees that loops carry and branches return."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradmesh.api import tree
from gradmesh.api.array import Array
from gradmesh.api.lengths.bounded import Axis, Bounded, bounded, data_of, packed
from gradmesh.api.lengths.carrying import fixed_for_outside
from gradmesh.api.lengths.integers import has_symbols
from gradmesh.api.operands import as_array, cast, common_dtype, shape_of, value_of
from gradmesh.errors import TraceError
from gradmesh.ir import Shape, Value, Values
from gradmesh.primitives.arrays.layout_constraints import LayoutLike
from gradmesh.primitives.arrays.movement import broadcast_to


class State:
    """A tree of arrays as values. Each `tree()` has new boxes, so that writes stay local."""

    def __init__(
        self,
        structure: tree.Structure,
        values: Values,
        weak: Sequence[bool],
        shapes: Sequence[Shape] | None = None,
    ) -> None:
        self.structure = structure
        self.values = values
        self.weak = weak
        # The arrays' own shapes, if the values are padded.
        self.shapes = shapes

    @staticmethod
    def of(nested: Any) -> State:
        leaves, structure = tree.flatten(nested)
        arrays = list(map(as_array, leaves))
        return State(structure, list(map(value_of, arrays)), [x.weak for x in arrays])

    def holding(self, values: Values) -> State:
        return State(self.structure, values, self.weak, self.shapes)

    def padded(self, leaving: str | None = None) -> State:
        """With fixed shapes, to pass into a function, or out of the one named by `leaving`."""
        if Bounded not in map(type, self.values):
            return self
        values = [x if leaving is None else fixed_for_outside(x, leaving) for x in self.values]
        data = [data_of(packed(x)) for x in values]
        return State(self.structure, data, self.weak, [x.shape for x in values])

    def fitted(self, position: int, x: Value) -> Value:
        """An array of one leaf's shape, held as that leaf is."""
        shape = self.values[position].shape if self.shapes is None else self.shapes[position]
        if x.ndim != len(shape) or not has_symbols((x.shape, shape)):
            return x
        return data_of(packed(broadcast_to(x, shape)))

    def arrays(self) -> list[Array]:
        values = self.values
        if self.shapes is not None:
            values = [
                bounded(x, list(map(Axis, n))) for x, n in zip(values, self.shapes, strict=True)
            ]
        return list(map(Array, values, self.weak))

    def tree(self) -> Any:
        return tree.unflatten(self.structure, self.arrays())

    @property
    def signature(self) -> list[object]:
        return [(value.dtype, weak) for value, weak in zip(self.values, self.weak, strict=True)]

    def joined(self, other: State, what: str, root: str, stretches: bool = True) -> State:
        """These values, with weak ones in the dtype that they share with the other state's."""
        if other.structure != self.structure:
            raise TraceError(
                f"{what} needs one structure for {root}, got {self.structure} and {other.structure}"
            )
        values, weak = [], []
        for position, (x, y) in enumerate(zip(self.arrays(), other.arrays(), strict=True)):
            dtype = common_dtype(x, y)
            is_alike = x.ndim == y.ndim if stretches else shape_of(x) == shape_of(y)
            if not is_alike or any(not z.weak and z.dtype != dtype for z in (x, y)):
                raise TraceError(
                    f"{what} needs one {'rank' if stretches else 'shape'} and dtype for "
                    f"{tree.paths(self.structure, root)[position]} when compiled, got "
                    f"{x._value.type} and {y._value.type}; use astype or reshape"
                )
            values.append(cast(x, dtype))
            weak.append(x.weak and y.weak)
        return State(self.structure, values, weak)

    def placed_like(self, before: State) -> State:
        """Each value in the layout that it had before, as long as its rank is the same."""
        if before.structure != self.structure:
            return self
        return self.holding(
            [
                LayoutLike(optional=True)(new, old)
                if new is not old and new.ndim == old.ndim > 0
                else new
                for new, old in zip(self.values, before.values, strict=True)
            ]
        )


class Arguments:
    """A tree whose arrays are taken as values, while other leaves stay as they are.

    With `numbers`, NumPy arrays and Python's floats count as arrays too.
    """

    def __init__(self, nested: Any, numbers: bool = False) -> None:
        kinds = (Array, np.ndarray, np.inexact, float, complex) if numbers else (Array,)
        self._leaves, self._structure = tree.flatten(nested)
        self._places = [p for p, leaf in enumerate(self._leaves) if isinstance(leaf, kinds)]
        self._state = State.of([self._leaves[place] for place in self._places]).padded()
        self.values = self._state.values

    def holding(self, values: Values) -> Any:
        """The tree, with these values in its arrays."""
        arrays = dict(zip(self._places, self._state.holding(values).arrays(), strict=True))
        leaves = [arrays.get(place, leaf) for place, leaf in enumerate(self._leaves)]
        return tree.unflatten(self._structure, leaves)

    def copied(self) -> Any:
        return self.holding(self.values)
