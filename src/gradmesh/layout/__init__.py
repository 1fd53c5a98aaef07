"""Meshes, layouts and cuts, as plain values."""

from gradmesh.layout.cuts import Box, Interval, box_shape, box_slices, cut, cuts, overlap, relative
from gradmesh.layout.layout import UNPLACED, Axes, Layout
from gradmesh.layout.mesh import NO_MESH, Mesh

__all__ = [
    "NO_MESH", "UNPLACED", "Axes", "Box", "Interval", "Layout", "Mesh", "box_shape", "box_slices",
    "cut", "cuts", "overlap", "relative",
]  # fmt: skip
