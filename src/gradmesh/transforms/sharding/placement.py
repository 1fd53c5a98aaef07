"""Where a value lies while a program runs."""

import math
from typing import NamedTuple

from gradmesh.ir import ArrayType
from gradmesh.layout import NO_MESH, Axes, Layout, Mesh


class Placement(NamedTuple):
    """A layout, and possibly a reduction that is still to be done.

    Attributes:
        axes: The mesh dimensions that split each axis.
        pending: Along these mesh dimensions, devices hold terms that `reduction` must combine.
        placed: Whether a layout that the user gave lies behind the value.
    """

    axes: Axes
    pending: tuple[str, ...] = ()
    reduction: str = "add"
    placed: bool = False

    @staticmethod
    def of(layout: Layout, ndim: int) -> Placement:
        return Placement(layout.axes(ndim), placed=layout.mesh != NO_MESH)

    @property
    def split_dims(self) -> list[str]:
        return [name for dims in self.axes for name in dims]

    @property
    def settled(self) -> Placement:
        return Placement(self.axes, placed=self.placed)

    @property
    def whole(self) -> Placement:
        return Placement(((),) * len(self.axes), placed=self.placed)

    def joined(self, other: Placement) -> Placement:
        """This placement, with the splits of another wherever they fit in."""
        axes, used = list(self.axes), {*self.split_dims, *self.pending}
        for axis, dims in enumerate(other.axes):
            if not axes[axis] and used.isdisjoint(dims):
                axes[axis] = dims
                used.update(dims)
        return self._replace(axes=tuple(axes), placed=self.placed or other.placed)

    def with_pending(self, dims: tuple[str, ...]) -> Placement:
        """This placement as a pending sum along those of `dims` that do not split it."""
        dims = tuple(sorted(set(dims).difference(self.split_dims)))
        return Placement(self.axes, dims, placed=self.placed)

    def __str__(self) -> str:
        pending = f" pending {self.reduction} over {'*'.join(self.pending)}" * bool(self.pending)
        return f"[{', '.join('*'.join(dims) or '_' for dims in self.axes)}]{pending}"

    def shard_bytes(self, type: ArrayType, mesh: Mesh) -> float:
        return type.nbytes / math.prod(mesh.sizes(self.split_dims))


def refines(finer: Axes, coarser: Axes) -> bool:
    """Whether each device's part under `finer` lies within its part under `coarser`."""
    return all(fine[: len(coarse)] == coarse for fine, coarse in zip(finer, coarser, strict=True))
