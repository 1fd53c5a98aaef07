"""Eager `+`, `-`, `*` and `/` on small arrays of floats with no mesh, as one call of NumPy.

These shortcuts give what `elementwise` would, in a third of its time.
"""

import contextvars
from collections.abc import Callable
from typing import Any

import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.ownership import write_lock
from gradmesh.api.standard.host_keys import mesh_in_memory, on_host, renew
from gradmesh.api.standard.result_order import like_operands
from gradmesh.api.views.view import can_write_in_place
from gradmesh.backends.eager.by_device import THREADED_BYTES
from gradmesh.ir import FLOAT32, FLOAT64, Constant, current_builder
from gradmesh.ir.source_lines import watching
from gradmesh.layout import NO_MESH, UNPLACED, Mesh

type Operator = Callable[[Any, Any], Array]

# NumPy keeps its floating-point settings in a context. Entering `np.errstate` takes a microsecond.
_silent = contextvars.Context()
_silent.run(np.seterr, all="ignore")


def _operand(other: Any, x: Array, mesh: Mesh = NO_MESH) -> Any:
    """A number or data that leaves the shape and dtype of `x` as they are, or else None."""
    cls = type(other)
    if cls is float or cls is int:
        return other
    if cls is not Array:
        return None
    given, own = other._value.type, x._value.type
    fits = given == own or (given.dtype is own.dtype and not given.shape)
    return on_host(other, mesh) if fits else None


def binary(ufunc: np.ufunc, general: Operator, reflected: bool = False) -> Operator:
    def method(self: Array, other: Any) -> Array:
        type = self._value.type
        if current_builder() is None and (type.dtype is FLOAT64 or type.dtype is FLOAT32):
            x = None if self.weak or watching.get() else on_host(self)
            if (
                x is not None
                and x.nbytes < THREADED_BYTES
                and (y := _operand(other, self)) is not None
            ):
                run = _silent.copy().run
                result = run(ufunc, y, x) if reflected else run(ufunc, x, y)
                new = Array(Constant(type, UNPLACED, result if type.shape else np.asarray(result)))
                return like_operands(new, self, other) if len(type.shape) > 1 else new
        return general(self, other)

    return method


def _update(ufunc: np.ufunc, target: Array, other: Any) -> bool:
    cell = target._cell
    with write_lock(cell):
        if watching.get() or not can_write_in_place(cell):
            return False
        x = on_host(target, mesh := mesh_in_memory(cell))
        if x is None or (target is cell and x.nbytes >= THREADED_BYTES):
            return False
        if (y := _operand(other, target, mesh)) is None:
            return False
        _silent.copy().run(ufunc, x, y, x)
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
