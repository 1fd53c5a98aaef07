"""Which mesh dimensions split which array axes."""

import ast
import math
import sys
from collections.abc import Sequence
from typing import Any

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

    Attributes:
        key: For caches. It is quick to hash, and unlike equality it tells timeouts apart.
    """

    __slots__ = ("_axes", "_hash", "key", "mesh")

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
        self.key = sys.intern(repr(self))

    @staticmethod
    def from_string(text: str) -> Layout:
        """The layout that `str(layout)` describes. The text is parsed, and never run."""
        if not isinstance(text, str):
            raise TypeError(f"Layout.from_string needs a string, got {text!r}")
        try:
            specs, dims, options = _parse(text)
            return Layout(specs, Mesh(dims, **options))
        except LayoutError:
            raise
        except SyntaxError, ValueError, TypeError, RecursionError, MemoryError:
            raise LayoutError(
                "Layout.from_string needs text as str(layout) gives it, such as "
                f"\"Layout(['batch', None], Mesh({{'batch': 2}}))\", got {text[:200]!r}"
            ) from None

    @property
    def specs(self) -> list[Spec]:
        """One entry per axis, up to the last split one."""
        return [dims[0] if len(dims) == 1 else dims or None for dims in self._axes]

    @property
    def is_replicated(self) -> bool:
        return not self._axes

    @property
    def split_dims(self) -> list[str]:
        """The mesh dimensions that split some axis."""
        return [name for dims in self._axes for name in dims]

    @property
    def splits_over_all(self) -> bool:
        """Whether no two devices hold the same shard."""
        return math.prod(self.mesh.sizes(self.split_dims)) == self.mesh.size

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

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (self.specs, self.mesh)


def _parse(text: str) -> tuple[Any, Any, dict[str, Any]]:
    """The specs, the mesh's dimensions and the mesh's options."""
    match ast.parse(text.strip(), mode="eval").body:
        case ast.Call(ast.Name("Layout"), [specs, ast.Call(ast.Name("Mesh"), [dims], named)], []):
            options = {
                str(x.arg): math.inf if ast.unparse(x.value) == "inf" else ast.literal_eval(x.value)
                for x in named
            }
            return ast.literal_eval(specs), ast.literal_eval(dims), options
    raise ValueError(text)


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
