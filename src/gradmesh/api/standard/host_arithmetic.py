"""Eager `+`, `-`, `*` and `/` on small arrays of floats in this process, as one call of NumPy.

These shortcuts give what `elementwise` would, in a third of its time.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.ownership import write_lock
from gradmesh.api.standard.host_keys import mesh_in_memory, on_host, renew
from gradmesh.api.standard.result_order import like_operands
from gradmesh.api.views.view import can_write_in_place, is_in_memory
from gradmesh.backends.eager.by_device import THREADED_BYTES
from gradmesh.backends.eager.execute import SILENT
from gradmesh.ir import FLOAT32, FLOAT64, ArrayType, Constant, current_builder
from gradmesh.ir.source_lines import watching
from gradmesh.layout import NO_MESH, UNPLACED, Layout, Mesh

type Operator = Callable[[Any, Any], Array]


def _operand(other: Any, own: ArrayType, mesh: Mesh) -> Any:
    """A number or data that leaves a shape and dtype as they are, or else None."""
    if (cls := type(other)) is not Array:
        return other if cls is float or cls is int else None
    given = other._value.type
    fits = given.dtype is own.dtype and (given.shape == own.shape or not given.shape)
    return on_host(other, mesh) if fits else None


def _shared_layout(x: Array, other: Any) -> Layout | None:
    """The layout of an array in this process, if the other operand is a number or has it too."""
    if type(own := x._value) is not Constant or not is_in_memory(own.layout.mesh):
        return None
    given = other._value if type(other) is Array else own
    return own.layout if type(given) is Constant and given.layout.key == own.layout.key else None


def binary(ufunc: np.ufunc, general: Operator, reflected: bool = False) -> Operator:
    def method(self: Array, other: Any) -> Array:
        own = self._value.type
        shape, dtype = own.shape, own.dtype
        is_suited = (dtype is FLOAT64 or dtype is FLOAT32) and not self.weak
        if not is_suited or current_builder() is not None or watching.get():
            return general(self, other)
        x, y = (
            on_host(self, NO_MESH),
            other if type(other) is float else _operand(other, own, NO_MESH),
        )
        layout = UNPLACED
        if x is None and (found := _shared_layout(self, other)) is not None:
            layout = found
            layout.mesh.require_own()
            x, y = on_host(self, layout.mesh), _operand(other, own, layout.mesh)
        if x is None or y is None or x.nbytes >= THREADED_BYTES:
            return general(self, other)
        result = SILENT.copy().run(ufunc, y if reflected else x, x if reflected else y)
        # Python calls a class sooner if no argument is left to its default.
        new = Array(Constant(own, layout, result if shape else np.asarray(result), None), False)
        return like_operands(new, self, other) if len(shape) > 1 else new

    return method


def _update(ufunc: np.ufunc, target: Array, other: Any) -> bool:
    cell = target._cell
    with write_lock(cell):
        if watching.get() or not can_write_in_place(cell):
            return False
        x = on_host(target, mesh := mesh_in_memory(cell))
        if x is None or (target is cell and x.nbytes >= THREADED_BYTES):
            return False
        if (y := _operand(other, target._value.type, mesh)) is None:
            return False
        SILENT.copy().run(ufunc, x, y, x)
        renew(cell)
        return True


def in_place(ufunc: np.ufunc, out_of_place: Operator, general: Operator) -> Operator:
    def method(self: Array, other: Any) -> Array:
        shape, dtype, _ = self._value.type
        if current_builder() is not None or not (dtype is FLOAT64 or dtype is FLOAT32):
            return general(self, other)
        if not shape:
            return out_of_place(self, other) if self._is_scalar() else general(self, other)
        return self if _update(ufunc, self, other) else general(self, other)

    return method
