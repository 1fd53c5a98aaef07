"""The code of a mesh with many devices in one process: one program for each class of them."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from gradmesh.backends.lowered import Lowered
from gradmesh.backends.native.codegen import ThreadPrograms
from gradmesh.backends.native.ir.expressions import Buffer
from gradmesh.backends.native.ir.pointers import Origin, Point
from gradmesh.backends.native.ir.statements import Block
from gradmesh.backends.native.ir.tensors import View
from gradmesh.backends.native.lower import pools  # noqa: F401
from gradmesh.backends.native.lower.equations import lower_device
from gradmesh.backends.shard_memory import LEAST_DIVIDED, Storage, row_major
from gradmesh.ir import Program
from gradmesh.layout import Box, box_shape
from gradmesh.primitives.communication.pooled import Meet
from gradmesh.transforms.collectives.devices_per_thread import teams
from gradmesh.transforms.collectives.through_pools import LINE_BYTES, through_pools
from gradmesh.transforms.sharding.device_classes import partition_by_class
from gradmesh.transforms.sharding.divide_replicas import OwnInterval, narrowed

# Up to this many devices each get code of their own, in which peers read each other's arrays in
# place and every position is a constant.
MOST_SEPARATE = 8


def programs_for(lowered: Lowered) -> ThreadPrograms:
    is_many = lowered.mesh.is_local and lowered.mesh.size > MOST_SEPARATE
    return SharedPrograms(lowered) if is_many else ThreadPrograms(lowered)


class _Part(NamedTuple):
    """What a class's devices write of an output: a box of one shape, and who writes it.

    Attributes:
        axis, starts: Where each device's box starts in its shard, if replicas divide that.
    """

    box: Box
    is_writer: Sequence[bool]
    axis: int = 0
    starts: Sequence[int] = ()


def _part(storage: Storage, first: int) -> _Part:
    """Replicas write equal parts, so the last part may overlap another, with the same values."""
    mesh, shape = storage.layout.mesh, box_shape(storage.shard(first))
    ranks = mesh.ranks(tuple(name for name in mesh.dims if name not in storage.layout.split_dims))
    replicas, box = max(ranks) + 1, [(0, length) for length in shape]
    if replicas == 1 or storage.type.with_shape(shape).size < LEAST_DIVIDED:
        return _Part(tuple(box), [not rank for rank in ranks])
    axis = max(range(len(shape)), key=lambda axis: min(shape[axis], replicas))
    length = -(-shape[axis] // replicas)
    starts = tuple(min(rank * length, shape[axis] - length) for rank in ranks)
    box[axis] = OwnInterval(0, length, starts)
    return _Part(tuple(box), [rank * length < shape[axis] for rank in ranks], axis, starts)


class SharedPrograms(ThreadPrograms):
    def __init__(self, lowered: Lowered) -> None:
        super().__init__(lowered)
        self.teams = teams(lowered.mesh.size, lowered.mesh.size)
        self._unread_bytes = 0

    @cached_property
    def _classes(self) -> list[tuple[Program, list[int]]]:
        return partition_by_class(self.lowered.plan, self.lowered.mesh)

    @cached_property
    def _parts(self) -> list[list[_Part]]:
        return [[_part(x, members[0]) for x in self.outputs] for _, members in self._classes]

    @cached_property
    def programs(self) -> list[Program]:
        programs = through_pools([program for program, _ in self._classes])
        boxes = [[part.box for part in own] for own in self._parts]
        return list(map(narrowed, programs, boxes))

    def program_numbers(self) -> list[int]:
        numbers = {d: n for n, (_, members) in enumerate(self._classes) for d in members}
        return [numbers[device] for device in range(len(numbers))]

    def common_bytes(self) -> tuple[int, int]:
        meetings = [e.op.nbytes for e in self.programs[0].walk() if isinstance(e.op, Meet)]
        return max(meetings, default=0), self._unread_bytes

    def lower(self, number: int, external: dict[Buffer, tuple[int, int]]) -> Block:
        members, points, in_place = self._classes[number][1], [], self.lowered.in_place

        def view(storage: Storage, part: _Part | None = None) -> View:
            shape = box_shape(storage.shard(members[0]))
            shape = tuple(span[1] for span in part.box) if part else shape
            strides, itemsize = row_major(storage.type.shape), storage.type.dtype.itemsize
            found = View(storage.type.with_shape(shape), Buffer(), strides)
            offsets = [offset * itemsize for offset in storage.offsets]
            for device in members if part else ():
                assert part
                if not part.is_writer[device]:
                    offsets[device] = ~self._unread_bytes
                    self._unread_bytes += found.span + -found.span % LINE_BYTES
                elif part.starts:
                    offsets[device] += part.starts[device] * strides[part.axis] * itemsize
            external[found.buffer] = self.first_block[storage], 0
            if any(offsets):
                points.append(Point(found.buffer, Origin.ITSELF, tuple(offsets)))
            return found

        inputs = list(map(view, self.inputs))
        outputs = [
            inputs[in_place[position]] if position in in_place else view(storage, part)
            for position, (storage, part) in enumerate(
                zip(self.outputs, self._parts[number], strict=True)
            )
        ]
        external[phase := Buffer()] = self.block_count, 0
        block = lower_device(self.programs[number], inputs, outputs, phase, False)
        block.statements[:0] = points
        return block
