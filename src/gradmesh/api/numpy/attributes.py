"""What `x.flags` and `x.flat` give."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gradmesh.api.array import Array, ArrayLike, Elements
from gradmesh.api.numpy import orders, selection, shapes
from gradmesh.api.numpy.arguments import flat, fresh
from gradmesh.api.views.steps import Frozen
from gradmesh.api.views.view import View
from gradmesh.ir import NDArray

_SHORT_NAMES = {"C": "c_contiguous", "F": "f_contiguous", "W": "writeable", "O": "owndata"}


class Flags:
    """The flags that a NumPy array would have, by attribute or by key."""

    __slots__ = ("_array",)

    def __init__(self, array: Array) -> None:
        self._array = array

    @property
    def c_contiguous(self) -> bool:
        return orders.is_row_major(self._array)

    @property
    def f_contiguous(self) -> bool:
        return orders.is_column_major(self._array)

    @property
    def writeable(self) -> bool:
        return not self._array._is_scalar() and self._array._as_view().is_writable

    @writeable.setter
    def writeable(self, may_write: bool) -> None:
        x, view = self._array, self._array._as_view()
        if bool(may_write) == self.writeable:
            return
        if not may_write:
            x._become(x._viewed(Frozen()))
        elif view.steps[-1:] == (Frozen(),):
            x._become(Array(View(view.type, view.cell, view.steps[:-1], False, view.cell_strides)))
        else:
            raise ValueError("a view of a read-only array cannot be made writable")

    @property
    def forc(self) -> bool:
        return self.c_contiguous or self.f_contiguous

    @property
    def fnc(self) -> bool:
        return self.f_contiguous and not self.c_contiguous

    @property
    def owndata(self) -> bool:
        return self._array.base is None

    contiguous = c_contiguous
    aligned = True

    def __getitem__(self, name: str) -> Any:
        return getattr(self, _SHORT_NAMES.get(name, name.lower()))

    def __setitem__(self, name: str, value: bool) -> None:
        setattr(self, _SHORT_NAMES.get(name, name.lower()), value)


class Flat(Elements):
    """An array's elements in row-major order, to iterate over, read and write."""

    def __init__(self, base: Array) -> None:
        self.base = base
        self.index = 0

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Iterator[Array]:
        return self

    def __next__(self) -> Array:
        if self.index == len(self):
            raise StopIteration
        self.index += 1
        return self.base[tuple(map(int, np.unravel_index(self.index - 1, self.base.shape)))]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        return np.array(flat(self.base), dtype, copy=copy)

    def __eq__(self, other: ArrayLike) -> Any:
        return flat(self.base) == other

    def __ne__(self, other: ArrayLike) -> Any:
        return flat(self.base) != other

    def __getitem__(self, key: Any) -> Array:
        return fresh(flat(self.base)[key])

    def __setitem__(self, key: Any, values: ArrayLike) -> None:
        if np.ndim(values):
            values = shapes.resize(values, flat(self.base)[key].shape)
        selection.write_flat(self.base, key, values)

    def copy(self) -> Array:
        return self[:]
