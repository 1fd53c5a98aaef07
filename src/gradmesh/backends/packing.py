"""One array from the components that its devices hold."""

import itertools
from collections.abc import Sequence

import numpy as np

from gradmesh.backends.lowered import checksum
from gradmesh.backends.transfer import assemble
from gradmesh.errors import LayoutError
from gradmesh.ir import ArrayType, Constant, NDArray
from gradmesh.layout import Box, Layout, box_slices
from gradmesh.primitives.communication.shard_arrangement import arrange
from gradmesh.runtime import memory
from gradmesh.runtime.messenger import gather


def from_components(components: Sequence[NDArray], layout: Layout) -> Constant:
    """Copy one component for each local device into an array."""
    if not layout.mesh.is_local:
        return _across_processes(components, layout)
    type, boxes = arrange("pack", [ArrayType(x.shape, x.dtype) for x in components], layout)
    whole = memory.empty(type.shape, type.dtype)
    for device, first in enumerate(_first_holders(boxes)):
        own = components[device]
        if first == device:
            whole[box_slices(boxes[device])] = own
        elif own is not components[first] and own.tobytes() != components[first].tobytes():
            raise _differing_replicas(first, device, layout)
    return Constant(type, layout, whole)


def _first_holders(boxes: Sequence[Box]) -> list[int]:
    holders: dict[Box, int] = {}
    return [holders.setdefault(box, device) for device, box in enumerate(boxes)]


def _differing_replicas(first: int, device: int, layout: Layout) -> LayoutError:
    return LayoutError(
        f"pack needs equal components on devices {first} and {device}, which are replicas "
        f"under {layout}, but their values differ"
    )


def _across_processes(components: Sequence[NDArray], layout: Layout) -> Constant:
    mesh, share = layout.mesh, len(components)
    has_replicas = not layout.splits_over_all
    own = [[x.shape, x.dtype.name, has_replicas and checksum(Constant.of(x))] for x in components]
    rows = list(itertools.chain(*gather(f"pack to {layout}", own, mesh.timeout)))
    types = [ArrayType(tuple(shape), np.dtype(dtype)) for shape, dtype, _ in rows]
    type, boxes = arrange("pack", types, layout)
    for device, first in enumerate(_first_holders(boxes)):
        if rows[device] != rows[first]:
            raise _differing_replicas(first, device, layout)
    pieces = {boxes[d]: x for d, x in zip(mesh.local_device_ids, components, strict=True)}
    held = [boxes[start : start + share] for start in range(0, mesh.size, share)]
    return assemble(type, pieces, held, layout)
