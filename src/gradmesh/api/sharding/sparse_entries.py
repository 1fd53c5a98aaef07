"""Between a sparse matrix's entries, as one vector, and the padded rows that hold them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gradmesh.api.sharding.sparse_pattern import Pattern
from gradmesh.api.views.steps import Step, Strides
from gradmesh.ir import INDEX, ArrayType, Constant, NDArray, Shape, Value
from gradmesh.layout import UNPLACED
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.gather_scatter import Gather, Scatter
from gradmesh.primitives.arrays.layout_constraints import Relayout
from gradmesh.primitives.arrays.movement import full
from gradmesh.primitives.precision import working


def _indices(*hosts: NDArray) -> list[Value]:
    return [Constant.of(np.asarray(x, INDEX)) for x in hosts]


def added_at(shape: Shape, x: Value, *places: NDArray) -> Value:
    start = full(ArrayType(shape, wide := working(x.dtype)), 0)
    return convert(Scatter(0, 0, "add")(start, convert(x, wide), *_indices(*places)), x.dtype)


def taken(pattern: Pattern, values: Value, slots: NDArray) -> Value:
    return Gather(0)(values, *_indices(*np.divmod(slots, max(1, pattern.width))))


def in_slots(pattern: Pattern, data: Value, slots: NDArray) -> Value:
    values = added_at(pattern.rows.shape, data, *np.divmod(slots, max(1, pattern.width)))
    return values if pattern.layout == UNPLACED else Relayout(pattern.layout)(values)


@dataclass(frozen=True)
class Entries(Step):
    """The view that `SparseArray.data` is."""

    pattern: Pattern
    runs_on_host = False

    def infer(self, x: ArrayType) -> ArrayType:
        return x.with_shape(self.pattern.entries[0].shape)

    def strides(self, strides: Strides) -> Strides:
        return (1,)

    def read(self, x: Value) -> Value:
        return taken(self.pattern, x, self.pattern.entries[0])

    def write(self, x: Callable[[], Value], part: Value) -> Value:
        return in_slots(self.pattern, part, self.pattern.entries[0])
