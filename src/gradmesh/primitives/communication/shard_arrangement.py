"""How arrays of given shapes, one on each device, make up a whole."""

import itertools
from collections.abc import Sequence

from gradmesh.errors import LayoutError
from gradmesh.ir import ArrayType, Shape
from gradmesh.layout import Box, Layout


def arrange(what: str, types: Sequence[ArrayType], layout: Layout) -> tuple[ArrayType, list[Box]]:
    """The type of the whole, and where each device's component lies in it."""
    for device, type in enumerate(types):
        if (type.dtype, type.ndim) != (types[0].dtype, types[0].ndim):
            raise LayoutError(
                f"{what} needs components of one dtype and rank, got {types[0]} on device 0 and "
                f"{type} on device {device}"
            )
    shapes, axes = [type.shape for type in types], layout.axes(types[0].ndim)
    spans = [_spans(what, shapes, axis, dims, layout) for axis, dims in enumerate(axes)]
    boxes = [tuple(own[device] for own in spans) for device in range(len(types))]
    return types[0].with_shape(tuple(stop for _, stop in boxes[-1])), boxes


def _spans(
    what: str, shapes: Sequence[Shape], axis: int, dims: tuple[str, ...], layout: Layout
) -> Box:
    """For each device, its interval of one axis."""
    ranks = [layout.mesh.rank(device, dims) for device in range(len(shapes))]
    group = layout.mesh.group(0, dims)
    for device, rank in enumerate(ranks):
        if shapes[device][axis] != shapes[group[rank]][axis]:
            raise LayoutError(
                f"{what} needs one length along axis {axis} on devices {group[rank]} and {device}, "
                f"which hold the same positions of it under {layout}, got shapes "
                f"{shapes[group[rank]]} and {shapes[device]}"
            )
    ends = [0, *itertools.accumulate(shapes[device][axis] for device in group)]
    return tuple((ends[rank], ends[rank + 1]) for rank in ranks)
