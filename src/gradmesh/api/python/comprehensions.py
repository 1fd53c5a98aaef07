"""`np.array([f(x) for x in xs])` as one loop that fills an array, where the list would be long."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.operands import shape_of
from gradmesh.api.python.libraries import is_among
from gradmesh.api.python.loops import for_
from gradmesh.api.python.session import current_session
from gradmesh.api.python.spans import Span, span_of
from gradmesh.api.python.values import born, each, usable
from gradmesh.api.scope import current_scope, entering
from gradmesh.api.standard import creation
from gradmesh.ir import building, current_builder

# Shorter lists compile quickly as they are, and known items then stay Python's own.
_SHORT = 32
# To these, a list of rows is the same as their array.
_STACKERS = (np.array, np.asarray, np.sum, np.mean, creation.asarray)


class _Rows:
    """The array is made outside the loop, once the loop's body has shown the type of a row."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._builder, self._scope = current_builder(), current_scope()
        self._array: Array | None = None
        # The rows of the trips that were unrolled.
        self._listed: dict[int, Any] = {}

    def _fitting(self, row: Array) -> Array:
        shape = (self._count, *map(int, shape_of(row)))
        with building(self._builder), entering(self._scope):
            if self._array is None:
                self._array = creation.zeros(shape, row.dtype)
            elif (dtype := np.result_type(self._array.dtype, row.dtype)) != self._array.dtype:
                self._array = creation.astype(self._array, dtype)
        if self._array.shape != shape:
            raise ValueError(f"the rows of an array need one shape, got {shape[1:]} and another")
        return self._array

    def add(self, position: Any, row: Any) -> None:
        if isinstance(position, Array):
            row = creation.asarray(row)
            self._fitting(row)[position] = row
        else:
            self._listed[position] = row

    def result(self) -> Any:
        if len(self._listed) == self._count:
            return born(list(self._listed.values()))
        for position, row in self._listed.items():
            self._fitting(creation.asarray(row))[position] = row
        return self._array


def listed(function: Any, items: Any, row: Callable[[Any], Any]) -> Any:
    """`[row(x) for x in items]`, or the same as an array if it is for such a function."""
    span = span_of(items) if current_session() and is_among(function, _STACKERS) else None
    if span is None or not span.is_known or span.count <= _SHORT:
        return born([row(x) for x in each(items)])
    rows = _Rows(span.count)
    for_(Span(0, span.count), lambda number: rows.add(number, usable(row(span.nth(number)))), None)
    return rows.result()
