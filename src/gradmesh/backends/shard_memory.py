"""Where this process keeps an array's shards. Replicas are stored once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradmesh.ir import ArrayType, Constant, NDArray, Shape
from gradmesh.layout import Box, Layout, box_shape, cut, cuts

# The parts of a smaller result would share cache lines.
LEAST_DIVIDED = 256


def row_major(shape: Shape) -> Shape:
    """Strides, in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _local_boxes(shape: Shape, layout: Layout) -> list[Box]:
    mesh = layout.mesh
    if not (mesh.is_local and mesh.dims):
        return [layout.box(shape, device) for device in mesh.local_device_ids]
    pairs = zip(shape, layout.axes(len(shape)), strict=True)
    axes = [map(cuts(n, mesh.sizes(dims)).__getitem__, mesh.ranks(dims)) for n, dims in pairs]
    return list(zip(*axes, strict=True)) or [()] * mesh.size


class Location(NamedTuple):
    """A strided part of one of an array's blocks, in elements."""

    block: int
    offset: int
    strides: Shape


class Storage:
    """An array's row-major blocks: the whole where the mesh is local, else its distinct shards."""

    def __init__(self, type: ArrayType, layout: Layout) -> None:
        self.type = type
        self.layout = layout
        self.is_whole = layout.mesh.is_local or layout.is_replicated
        self._shards = _local_boxes(type.shape, layout)
        whole = tuple((0, length) for length in type.shape)
        self.boxes = [whole] if self.is_whole else list(dict.fromkeys(self._shards))
        self.shapes = [box_shape(box) for box in self.boxes]
        # The block of each local device, and a device for each block.
        numbers = {box: number for number, box in enumerate(self.boxes)}
        self.block_numbers = [numbers.get(box, 0) for box in self._shards]
        self._holders = {number: thread for thread, number in enumerate(self.block_numbers)}

    def blocks(self, x: Constant) -> list[NDArray]:
        if self.is_whole:
            return [np.asarray(x.whole(), order="C")]
        shards = x.shards()
        return [np.asarray(shards[thread], order="C") for thread in self._holders.values()]

    def wrap(self, blocks: Sequence[NDArray]) -> Constant:
        if self.is_whole:
            return Constant(self.type, self.layout, blocks[0])
        shards = [blocks[number] for number in self.block_numbers]
        return Constant(self.type, self.layout, shards=shards)

    def shard(self, thread: int) -> Box:
        return self._shards[thread]

    @property
    def offsets(self) -> list[int]:
        """Where each shard starts in its block, in elements."""
        if not self.is_whole:
            return [0] * len(self._shards)
        strides = row_major(self.type.shape)
        return [sum(a * n for (a, _), n in zip(box, strides, strict=True)) for box in self._shards]

    def locate(self, thread: int, part: Box | None = None) -> Location:
        """Where a local device's shard starts, or a part of that shard."""
        shard = self._shards[thread]
        block = self.block_numbers[thread]
        strides = row_major(self.shapes[block])
        corners = zip(shard, self.boxes[block], part or [(0, 0)] * len(shard), strict=True)
        starts = [own[0] - origin[0] + inner[0] for own, origin, inner in corners]
        return Location(block, sum(map(math.prod, zip(starts, strides, strict=True))), strides)

    def written_part(self, thread: int) -> Box | None:
        """The part of its shard that a device writes, if any. Replicas divide the work."""
        shard = self._shards[thread]
        replicas = [other for other, box in enumerate(self._shards) if box == shard]
        shape = box_shape(shard)
        box = [(0, length) for length in shape]
        long_axes = [axis for axis, length in enumerate(shape) if length >= len(replicas)]
        if not long_axes or math.prod(shape) < LEAST_DIVIDED:
            return tuple(box) if thread == replicas[0] else None
        box[long_axes[0]] = cut(shape[long_axes[0]], len(replicas), replicas.index(thread))
        return tuple(box)
