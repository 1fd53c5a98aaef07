"""State that a function updates while it is differentiated, such as running statistics."""

from gradmesh.api.array import Array
from gradmesh.api.operands import cast
from gradmesh.api.scope import Cell, Scope, current_scope
from gradmesh.ir import Value
from gradmesh.primitives.arrays.elementwise import StopGradient


class DerivativeScope(Scope):
    """Its updates leave it as auxiliary results. Any other write to the outside still raises."""

    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.updates: dict[int, tuple[Array, Value]] = {}

    def read(self, array: Cell) -> Value:
        return self.updates[id(array)][1] if id(array) in self.updates else super().read(array)


def update(x: Array, new: Array) -> None:
    """`x[...] = stop_gradient(new)`, also where `x` is from outside a function under `grad`."""
    scope, value = current_scope(), StopGradient()(cast(new, x.dtype))
    if isinstance(scope, DerivativeScope) and x._cell is x and x._scope is not scope:
        scope.updates[id(x)] = x, value
    else:
        x[...] = Array(value)
