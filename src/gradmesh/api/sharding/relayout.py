"""Putting arrays on a mesh."""

from typing import Any

from gradmesh.api import tree
from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.operands import value_of
from gradmesh.api.scope import concrete, demanded, is_eager, known, untraced
from gradmesh.api.sharding import sparse, sparse_placing
from gradmesh.errors import TraceError
from gradmesh.ir import NDArray, Var
from gradmesh.layout import NO_MESH, Layout
from gradmesh.primitives.arrays.layout_constraints import Relayout, Transfer


def relayout(x: ArrayLike, layout: Layout) -> Any:
    """The array with another layout, on the same mesh or another.

    Inside `compile` this is a constraint on the layouts that gradmesh chooses. A SciPy sparse
    matrix becomes a `SparseArray`. In a job, a host array must be the same in every process.
    """
    require_layout("relayout", layout)
    if sparse.is_sparse(x):
        return sparse_placing.placed(x, layout, relayout)
    if isinstance(x, dict | list | tuple) and any(getattr(y, "ndim", 0) for y in tree.leaves(x)):
        raise TypeError(
            f"relayout needs one array, got a {type(x).__name__} of them; use gm.tree.map, or "
            "gm.stack"
        )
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


def on_host(what: str, x: ArrayLike) -> NDArray:
    """The values of an array that decide a shape. In a job, every process gets all of them."""
    constant = demanded(value_of(x))
    if constant is None:
        raise TraceError(
            f"the shape of the result of {what} depends on the data, so it works only outside "
            "compile; use gm.where, or an index array of fixed size"
        )
    if not constant.layout.mesh.is_local:
        with untraced():
            constant = concrete(Relayout(Layout([], constant.layout.mesh))(constant))
    return constant.whole()
