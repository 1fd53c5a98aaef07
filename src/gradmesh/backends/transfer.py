"""Moving data between meshes."""

from gradmesh.ir import Constant
from gradmesh.layout import Layout


def move(x: Constant, layout: Layout) -> Constant:
    """The array on another mesh."""
    return Constant(x.type, layout, x.whole())
