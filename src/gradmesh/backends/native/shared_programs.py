"""The code of a process with many devices: one program for each class of them."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

from gradmesh.backends.lowered import Lowered
from gradmesh.backends.native.codegen import ThreadPrograms
from gradmesh.backends.native.ir.expressions import Buffer
from gradmesh.backends.native.ir.pointers import Origin, Point
from gradmesh.backends.native.ir.statements import Block
from gradmesh.backends.native.ir.tensors import View
from gradmesh.backends.native.lower import pools  # noqa: F401
from gradmesh.backends.native.lower.equations import lower_device
from gradmesh.backends.shard_memory import LEAST_DIVIDED, Storage
from gradmesh.ir import Program
from gradmesh.layout import Box, box_shape
from gradmesh.layout.groups import Groups
from gradmesh.primitives.communication.pooled import Meet
from gradmesh.transforms.collectives.classes_across_processes import split_classes_at_processes
from gradmesh.transforms.collectives.devices_per_thread import teams
from gradmesh.transforms.collectives.through_pools import LINE_BYTES, through_pools
from gradmesh.transforms.sharding.device_classes import DeviceClass, partition_by_class
from gradmesh.transforms.sharding.divide_replicas import OwnInterval, narrowed
from gradmesh.transforms.sharding.job_classes import JobClass

# Up to this many devices each get code of their own, in which peers read each other's arrays in
# place and every position is a constant.
MOST_SEPARATE = 8


def programs_for(lowered: Lowered) -> ThreadPrograms:
    is_many = len(lowered.mesh.local_device_ids) > MOST_SEPARATE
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
    unused = [name for name in mesh.dims if name not in storage.layout.split_dims]
    copies = Groups.whole(mesh).along(unused).local_teams()
    ranks, replicas = copies.ranks, min(map(len, copies.members))
    box = [(0, length) for length in shape]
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
        self.teams = teams(count := len(lowered.mesh.local_device_ids), count)
        self._unread_bytes = 0

    @cached_property
    def _classes(self) -> list[tuple[Program, list[int]]]:
        mesh = self.lowered.mesh
        return partition_by_class(
            self.lowered.plan, mesh, DeviceClass if mesh.is_local else JobClass
        )

    @cached_property
    def _threads(self) -> list[list[int]]:
        """Each class's members, by their positions in this process."""
        first = self.lowered.mesh.local_device_ids[0]
        return [[device - first for device in members] for _, members in self._classes]

    @cached_property
    def _parts(self) -> list[list[_Part]]:
        return [[_part(x, members[0]) for x in self.outputs] for members in self._threads]

    @cached_property
    def programs(self) -> list[Program]:
        mesh, classes = self.lowered.mesh, [members for _, members in self._classes]
        split = partial(split_classes_at_processes, mesh=mesh, firsts=[own[0] for own in classes])
        programs = through_pools([program for program, _ in self._classes], classes, mesh, split)
        boxes = [[part.box for part in own] for own in self._parts]
        return list(map(narrowed, programs, boxes))

    def program_numbers(self) -> list[int]:
        numbers = {d: n for n, members in enumerate(self._threads) for d in members}
        return [numbers[device] for device in range(len(numbers))]

    def common_bytes(self) -> tuple[int, int]:
        meetings = [e.op.nbytes for e in self.programs[0].walk() if isinstance(e.op, Meet)]
        return max(meetings, default=0), self._unread_bytes

    def lower(self, number: int, external: dict[Buffer, tuple[int, int]]) -> Block:
        members, points, in_place = self._threads[number], [], self.lowered.in_place

        def view(storage: Storage, part: _Part | None = None) -> View:
            shape = box_shape(storage.shard(members[0]))
            shape = tuple(span[1] for span in part.box) if part else shape
            strides, itemsize = storage.locate(members[0]).strides, storage.type.dtype.itemsize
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
            if any(storage.block_numbers):
                blocks = [self.first_block[storage] + n for n in storage.block_numbers]
                points.append(Point(found.buffer, Origin.ARRAYS, tuple(blocks)))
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
