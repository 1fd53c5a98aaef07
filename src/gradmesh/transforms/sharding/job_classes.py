"""Classes of devices in a job, where some of a device's peers are in other processes.

    Exchange(to 33), on device 32        ->   Exchange(to 33), which device 32 + n does with 33 + n
    Exchange(to 34), on device 33, ...

A collective that crosses between processes is written for the class's first device. The others do
the same with peers at the same distances, and those that cannot leave the class. A *team* is the
members of a group that are in one process, and its first member is its *leader*.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence

from gradmesh.ir import ArrayType, Shape, Value, Values, bind
from gradmesh.layout import Axes, Box, Interval, box_shape, overlap, relative
from gradmesh.layout.groups import Groups, teams_of
from gradmesh.primitives.communication import group_collectives as group_ops
from gradmesh.primitives.communication.collectives import Collective, Exchange
from gradmesh.primitives.communication.pooled import Pooled
from gradmesh.transforms.sharding.device_classes import DeviceClass, halos_of
from gradmesh.transforms.sharding.reshard import AxisSplit, Device, partners_of

type Boxes = Callable[[int], Box]


def _hull(boxes: Iterable[Box]) -> Box:
    """The least box that holds all of some boxes."""
    first, *others = boxes
    filled = [box for box in (first, *others) if all(box_shape(box))] or [first]
    sides = zip(*filled, strict=True)
    return tuple((min(a for a, _ in spans), max(b for _, b in spans)) for spans in sides)


def _volume(box: Box) -> int:
    return math.prod(box_shape(box))


def _form_a_grid(teams: Iterable[Sequence[int]], have: Boxes) -> bool:
    """Whether each team holds a box, and these boxes line up."""
    parts = [list(map(have, team)) for team in teams]
    hulls = [_hull(own) for own in parts]
    if any(_volume(hull) != sum(map(_volume, own)) for hull, own in zip(hulls, parts, strict=True)):
        return False
    spans = zip(*filter(_volume, hulls), strict=True)
    lengths = [sum(box_shape(tuple(set(own)))) for own in spans]
    return not lengths or tuple(lengths) == box_shape(_hull(hulls))


@functools.lru_cache(maxsize=4096)
def _dealings(
    have: tuple[Interval, ...], want: tuple[Interval, ...], rank: int
) -> tuple[list[int], Hashable]:
    """A piece's partners in a fetch, and which parts it gives to each and gets from each."""
    partners, own, goal = partners_of(rank, have, want), have[rank], want[rank]
    parts = [(overlap(own, want[other]), overlap(have[other], goal)) for other in partners]
    return partners, (box_shape((own, goal)), *(relative(part, (own, goal)) for part in parts))


class JobClass(DeviceClass):
    @property
    def _share(self) -> int:
        return len(self.mesh.local_device_ids)

    def _crosses(self, groups: Groups) -> bool:
        own = {groups.numbers[device] for device in self.mesh.local_device_ids}
        return sum(len(groups.members[number]) for number in own) > self._share

    def _part_alone(self) -> None:
        """Leave the class to the first device."""
        self.own(int)

    def collect(self, op: Collective, x: Value, groups: Groups | None = None) -> Value:
        groups = groups or Groups.whole(self.mesh).along(op.dims)
        if not self._crosses(groups):
            return super().collect(op, x, groups)
        share = self._share

        @functools.cache
        def seating(number: int) -> Hashable:
            group = groups.members[number]
            return tuple(member // share - self.first // share for member in group)

        def role(device: int) -> Hashable:
            teams = teams_of(groups.of(device), share)
            is_leader = teams[device // share][0] == device
            leaders = tuple(team[0] - device for team in teams.values()) if is_leader else ()
            return seating(groups.numbers[device]), leaders

        self.own(role)
        return Pooled(op.dims, op.group, op, groups, timeout=op.timeout)(x)

    def fetch(
        self,
        split: AxisSplit,
        shard: Value,
        axis: int,
        have: Sequence[Interval],
        want: Sequence[Interval],
    ) -> Value:
        groups, ranks = Groups.whole(self.mesh).along(split.dims), self.mesh.ranks(split.dims)
        if not self._crosses(groups):
            return super().fetch(split, shard, axis, have, want)
        have, want = tuple(have), tuple(want)
        boxes: list[Boxes] = [lambda d: (have[ranks[d]],), lambda d: (want[ranks[d]],)]
        if not halos_of(have, want).pays and self._suit_leaders(groups, boxes[0]):
            return self._through_leaders(split, shard, [axis], *boxes)

        def dealings(device: int) -> Hashable:
            partners, parts = _dealings(have, want, ranks[device])
            peers = map(groups.of(device).__getitem__, partners)
            return parts, *((p - device, p // self._share == device // self._share) for p in peers)

        self.own(dealings)
        return Device.fetch(self, split, shard, axis, have, want)

    def exchange(
        self, shard: Value, shape: Shape, have: Axes, want: Axes, dims: tuple[str, ...]
    ) -> Value:
        if not self._crosses(Groups.whole(self.mesh).along(dims)):
            return super().exchange(shard, shape, have, want, dims)
        moved = [axis for axis in range(len(shape)) if have[axis] != want[axis]]

        def boxes(axes: Axes) -> Boxes:
            splits = [(self.split(axes[a]).cuts(shape[a]), self.mesh.ranks(axes[a])) for a in moved]
            return lambda device: tuple(cuts[ranks[device]] for cuts, ranks in splits)

        # Replicas do not trade with each other.
        split = self.split(tuple(name for name in dims if any(name in own for own in have)))
        if self._suit_leaders(Groups.whole(self.mesh).along(split.dims), boxes(have)):
            return self._through_leaders(split, shard, moved, boxes(have), boxes(want))
        self._part_alone()
        return Device.exchange(self, shard, shape, have, want, dims)

    def _suit_leaders(self, groups: Groups, have: Boxes) -> bool:
        """All processes must decide alike, so this looks at every group."""
        teams = [teams_of(group, self._share).values() for group in groups.members]
        has_mates = any(len(team) > 1 for own in teams for team in own)
        return has_mates and all(_form_a_grid(own, have) for own in teams)

    def _through_leaders(
        self, split: AxisSplit, shard: Value, axes: Sequence[int], have: Boxes, want: Boxes
    ) -> Value:
        """Leaders collect their teams' boxes, trade with each other, and hand out what comes.

        The boxes cover only `axes`, since a group's shards agree on the others.
        """
        groups, share = Groups.whole(self.mesh).along(split.dims), self._share

        def team(device: int) -> tuple[int, ...]:
            return teams_of(groups.of(device), share)[device // share]

        def whole(box: Box) -> Box:
            spans = dict(zip(axes, box, strict=True))
            return tuple(spans.get(axis, (0, n)) for axis, n in enumerate(shard.shape))

        @functools.cache
        def hull(boxes: Boxes, mates: tuple[int, ...]) -> Box:
            return whole(_hull(map(boxes, mates)))

        def pool(boxes: Boxes) -> ArrayType:
            return shard.type.with_shape(self.own(lambda d: box_shape(hull(boxes, team(d)))))

        def corner(boxes: Boxes) -> Callable[[int], list[int]]:
            return lambda d: [a for a, _ in relative(whole(boxes(d)), hull(boxes, team(d)))]

        def origin(device: int) -> list[int]:
            return [0] * shard.ndim

        leads, held = self.own(lambda device: team(device)[0] == device), pool(have)
        found = self._pass(groups, held, [(shard, corner(have))], [(held.shape, origin)] * leads)
        if leads:
            self._part_alone()
            teams = {groups.rank(own[0]): own for own in teams_of(split.group, share).values()}
            sides = (lambda r: hull(have, teams[r])), (lambda r: hull(want, teams[r]))
            found = [self._trade(split, found[0], list(teams), *sides)]
        else:
            bind(Exchange(split.dims, split.group, (), (), ()))
        read = self.own(lambda device: box_shape(whole(want(device)))), corner(want)
        return self._pass(groups, pool(want), [(x, origin) for x in found], [read])[0]

    def from_first(self, x: Value | None, type: ArrayType) -> Value:
        self._part_alone()
        return Device.from_first(self, x, type)

    def perform(self, op: group_ops.DeviceSpecific, operands: Values) -> Value:
        if isinstance(op, group_ops.GroupOp) and self._crosses(op.groups):
            return Device.perform(self, op, operands)
        return super().perform(op, operands)
