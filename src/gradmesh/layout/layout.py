"""Which mesh dimensions split which array axes."""

from collections.abc import Sequence

from gradmesh.errors import LayoutError
from gradmesh.layout.cuts import Box, cuts
from gradmesh.layout.mesh import NO_MESH, Mesh

Spec = str | Sequence[str] | None
# For each array axis, the mesh dimensions that split it, major first.
Axes = tuple[tuple[str, ...], ...]


class Layout:
    """How an array is split over a mesh.

    Args:
        specs: For each array axis `None`, a mesh dimension, or a tuple of them, major first.
            Missing trailing axes are unsplit.
        mesh: The mesh that the dimensions belong to.
    """

    __slots__ = ("_axes", "_hash", "mesh")

    def __init__(self, specs: Sequence[Spec], mesh: Mesh) -> None:
        if not isinstance(mesh, Mesh):
            raise TypeError(f"Layout needs a Mesh as its second argument, got {mesh!r}")
        if not isinstance(specs, list | tuple):
            raise LayoutError(
                f"Layout needs a list with one entry per array axis, such as ['batch', None], "
                f"got {specs!r}"
            )
        axes = [_dims_of(spec, mesh) for spec in specs]
        used = [name for dims in axes for name in dims]
        for name in used:
            if used.count(name) > 1:
                raise LayoutError(
                    f"Layout may use a mesh dimension once, but {name!r} is repeated in {specs}"
                )
        while axes and not axes[-1]:
            axes.pop()
        self.mesh = mesh
        self._axes: Axes = tuple(axes)
        self._hash = hash((self._axes, mesh))

    @property
    def specs(self) -> list[Spec]:
        """One entry per axis, up to the last split one."""
        return [dims[0] if len(dims) == 1 else dims or None for dims in self._axes]

    @property
    def is_replicated(self) -> bool:
        return not self._axes

    def axes(self, ndim: int) -> Axes:
        """The mesh dimensions of each axis of an array of rank `ndim`."""
        if len(self._axes) > ndim:
            raise LayoutError(
                f"{self} splits axis {len(self._axes) - 1}, but the array has {ndim} axes"
            )
        return self._axes + ((),) * (ndim - len(self._axes))

    def box(self, shape: Sequence[int], device_id: int) -> Box:
        """The part of an array that a device holds."""
        return tuple(
            cuts(length, self.mesh.sizes(dims))[self.mesh.rank(device_id, dims)]
            for length, dims in zip(shape, self.axes(len(shape)), strict=True)
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and (self._axes, self.mesh) == (other._axes, other.mesh)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"Layout({self.specs}, {self.mesh})"


def _dims_of(spec: Spec, mesh: Mesh) -> tuple[str, ...]:
    if spec is None:
        return ()
    dims = tuple(spec) if isinstance(spec, list | tuple) else (spec,)
    for name in dims:
        if not isinstance(name, str) or name not in mesh.dims:
            raise LayoutError(
                f"Layout got the unknown mesh dimension {name!r}; the mesh has {list(mesh.dims)}"
            )
    return tuple(map(str, dims))


# The layout of an array that was given none: it joins the mesh of whatever it meets.
UNPLACED = Layout([], NO_MESH)
