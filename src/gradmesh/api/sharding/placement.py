"""Putting arrays on a mesh."""

from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.operands import value_of
from gradmesh.api.scope import is_eager, known
from gradmesh.ir import Var
from gradmesh.layout import NO_MESH, Layout
from gradmesh.primitives.placement import Relayout, Transfer


def relayout(x: ArrayLike, layout: Layout) -> Array:
    """The array with another layout, on the same mesh or another.

    Inside `compile` this is a constraint on the layouts that gradmesh chooses.
    """
    require_layout("relayout", layout)
    value = value_of(x)
    layout.axes(value.ndim)
    source = known(value) if is_eager() else None
    if source and isinstance(value, Var) and source.layout.mesh not in (layout.mesh, NO_MESH):
        return Array(Transfer(layout, source.layout)(value))
    return Array(Relayout(layout)(value))


def require_layout(what: str, layout: object) -> None:
    if not isinstance(layout, Layout):
        raise TypeError(
            f"{what} needs a Layout as its second argument, such as gm.Layout(['batch'], mesh), "
            f"got {layout!r}"
        )
