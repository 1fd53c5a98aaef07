"""Putting arrays on a mesh."""

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.operands import value_of
from gradmesh.api.scope import is_eager
from gradmesh.ir import Constant
from gradmesh.layout import Layout
from gradmesh.primitives.placement import Relayout


def relayout(x: ArrayLike, layout: Layout) -> Array:
    """The array with another layout, on the same mesh or another.

    Inside `compile` this is a constraint on the layouts that gradmesh chooses.
    """
    if not isinstance(layout, Layout):
        raise TypeError(f"relayout needs a Layout as its second argument, got {layout!r}")
    value = value_of(x)
    layout.axes(value.ndim)
    if isinstance(value, Constant) and value.layout.mesh != layout.mesh and is_eager():
        return Array(Constant(value.type, layout, value.whole()))
    return Array(Relayout(layout)(value))
