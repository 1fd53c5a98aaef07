"""One array from the components that its devices hold."""

import itertools
from collections.abc import Sequence

import numpy as np

from gradmesh.errors import LayoutError
from gradmesh.ir import ArrayType, Constant, NDArray, Shape
from gradmesh.layout import Box, Layout, box_slices


def from_components(components: Sequence[NDArray], layout: Layout) -> Constant:
    """Copy one component for each local device into an array."""
    mesh = layout.mesh
    if len(components) != len(mesh.local_device_ids):
        raise LayoutError(
            f"pack needs one component for each of the {len(mesh.local_device_ids)} local devices "
            f"of {mesh}, got {len(components)}"
        )
    type, boxes = _arrange([ArrayType(x.shape, x.dtype) for x in components], layout)
    whole = np.empty(type.shape, type.dtype)
    holders: dict[Box, int] = {}
    for device, (box, component) in enumerate(zip(boxes, components, strict=True)):
        first = holders.setdefault(box, device)
        if first == device:
            whole[box_slices(box)] = component
        elif (
            component is not components[first]
            and component.tobytes() != components[first].tobytes()
        ):
            raise LayoutError(
                f"pack needs equal components on devices {first} and {device}, which are replicas "
                f"under {layout}, but their values differ"
            )
    return Constant(type, layout, whole)


def _arrange(types: Sequence[ArrayType], layout: Layout) -> tuple[ArrayType, list[Box]]:
    """The type of the whole, and where each device's component lies in it."""
    for device, type in enumerate(types):
        if (type.dtype, type.ndim) != (types[0].dtype, types[0].ndim):
            raise LayoutError(
                f"pack needs components of one dtype and rank, got {types[0]} on device 0 and "
                f"{type} on device {device}"
            )
    shapes = [type.shape for type in types]
    spans = [
        _spans(shapes, axis, dims, layout) for axis, dims in enumerate(layout.axes(types[0].ndim))
    ]
    boxes = [tuple(own[device] for own in spans) for device in range(len(types))]
    return types[0].with_shape(tuple(stop for _, stop in boxes[-1])), boxes


def _spans(shapes: Sequence[Shape], axis: int, dims: tuple[str, ...], layout: Layout) -> Box:
    """For each device, its interval of one axis."""
    ranks = [layout.mesh.rank(device, dims) for device in range(len(shapes))]
    group = layout.mesh.group(0, dims)
    for device, rank in enumerate(ranks):
        if shapes[device][axis] != shapes[group[rank]][axis]:
            raise LayoutError(
                f"pack needs one length along axis {axis} on devices {group[rank]} and {device}, "
                f"which hold the same positions of it under {layout}, got shapes "
                f"{shapes[group[rank]]} and {shapes[device]}"
            )
    ends = [0, *itertools.accumulate(shapes[device][axis] for device in group)]
    return tuple((ends[rank], ends[rank + 1]) for rank in ranks)
