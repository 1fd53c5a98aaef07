"""One device's side of moving data between placements."""

import itertools
from collections.abc import Callable, Hashable, Sequence

from gradmesh.ir import INDEX, ArrayType, Literal, Shape, Value, Values, bind, literal
from gradmesh.layout import Axes, Box, Interval, Layout, Mesh, box_shape, cuts, overlap, relative
from gradmesh.layout.groups import Groups
from gradmesh.primitives.arrays.boxes import DynamicSlice
from gradmesh.primitives.arrays.gather_scatter import NOTHING
from gradmesh.primitives.arrays.movement import full
from gradmesh.primitives.arrays.window import concatenate, crop, crop_axis
from gradmesh.primitives.communication.collectives import (
    AllGather,
    AllReduce,
    Collective,
    Exchange,
    ReduceScatter,
)
from gradmesh.primitives.communication.group_collectives import DeviceSpecific
from gradmesh.transforms.sharding.placement import Placement, refines


class Device:
    """A device of a mesh, for which a program is being partitioned.

    The program depends on which device that is only through `own` and `number`.
    """

    def __init__(self, mesh: Mesh, device_id: int) -> None:
        self.mesh = mesh
        self.first = device_id
        self._splits: dict[tuple[str, ...], AxisSplit] = {}

    def own[T: Hashable](self, find: Callable[[int], T]) -> T:
        return find(self.first)

    def number(self, find: Callable[[int], int]) -> Value:
        return literal(find(self.first), INDEX)

    def collect(self, op: Collective, x: Value, groups: Groups | None = None) -> Value:
        return op(x)

    def from_first(self, x: Value | None, type: ArrayType) -> Value:
        dims, group = tuple(self.mesh.dims), tuple(range(self.mesh.size))
        if x is None:
            return Exchange(dims, group, (), (0,), (type,), root=0)()
        bind(Exchange(dims, group, group[1:], (), (), root=0), *[x] * len(group[1:]))
        return x

    def perform(self, op: DeviceSpecific, operands: Values) -> Value:
        return op.on(self, *operands)

    def split(self, dims: tuple[str, ...]) -> AxisSplit:
        if dims not in self._splits:
            self._splits[dims] = AxisSplit(self, dims, self.first)
        return self._splits[dims]

    def shape(self, whole: Shape, axes: Axes) -> Shape:
        """The shape of this device's shard."""
        return tuple(map(AxisSplit.length, map(self.split, axes), whole)) + whole[len(axes) :]

    def shard_type(self, type: ArrayType, placement: Placement) -> ArrayType:
        return type.with_shape(self.shape(type.shape, placement.axes))

    def reshard(self, shard: Value, shape: Shape, have: Placement, want: Placement) -> Value:
        """Move a shard of an array of `shape` to another placement."""
        axes = have.axes
        stay = want.pending if have.reduction == "add" else ()
        if finished := tuple(name for name in have.pending if name not in stay):
            shard, axes = self._reduce(shard, shape, have, finished, want.axes)
        shard = self._move(shard, shape, axes, want.axes)
        # A whole value becomes a pending sum by staying on one device of each group.
        begun = tuple(name for name in want.pending if name not in have.pending or name in finished)
        return full(shard.type, NOTHING) if self.split(begun).follows_another else shard

    def _reduce(
        self, shard: Value, shape: Shape, have: Placement, dims: tuple[str, ...], want: Axes
    ) -> tuple[Value, Axes]:
        axes = list(have.axes)
        for axis, target in enumerate(want):
            added = target[len(axes[axis]) :]
            if added and target == axes[axis] + added and set(added) <= set(dims):
                split = self.split(added)
                if len(split.group) > 1:
                    lengths = box_shape(split.cuts(shard.shape[axis]))
                    rank = split.rank_for(lengths)
                    op = ReduceScatter(added, split.group, have.reduction, axis, lengths, rank)
                    shard = self.collect(op, shard)
                axes[axis], dims = target, tuple(name for name in dims if name not in added)
        if len(group := self.split(dims).group) > 1:
            shard = self.collect(AllReduce(dims, group, have.reduction), shard)
        return shard, tuple(axes)

    def _move(self, shard: Value, shape: Shape, have: Axes, want: Axes) -> Value:
        # Slicing costs nothing and shrinks what is sent, so it goes first.
        used = {name for dims in have for name in dims}
        sliced = tuple(
            new if new[: len(old)] == old and used.isdisjoint(new[len(old) :]) else old
            for old, new in zip(have, want, strict=True)
        )
        for axis, (old, new) in enumerate(zip(have, sliced, strict=True)):
            if old != new:
                split = self.split(new[len(old) :])
                shard = split.take(shard, axis, split.cuts(shard.shape[axis]))
        if not refines(sliced, want):
            pairs = zip(sliced, want, strict=True)
            moved = {name for old, new in pairs if old != new for name in old + new}
            dims = tuple(name for name in self.mesh.dims if name in moved)
            return self.exchange(shard, shape, sliced, want, dims)
        for axis, (old, new) in enumerate(zip(sliced, want, strict=True)):
            split = self.split(old[len(new) :])
            if len(split.group) > 1:
                lengths = box_shape(split.cuts(self.split(new).length(shape[axis])))
                shard = self.collect(AllGather(split.dims, split.group, axis, lengths), shard)
        return shard

    def exchange(
        self, shard: Value, shape: Shape, have: Axes, want: Axes, dims: tuple[str, ...]
    ) -> Value:
        """Each device fetches the parts of its new box straight from their holders along `dims`."""
        held, split = [name for own in have for name in own], self.split(dims)
        old, new = Layout(have, self.mesh), Layout(want, self.mesh)
        # Among replicas, a device trades only with those that match it on the other dimensions.
        spare = tuple(name for name in split.dims if name not in held)
        partners = [
            rank
            for rank, peer in enumerate(split.group)
            if self.mesh.rank(peer, spare) == self.mesh.rank(self.first, spare)
        ]
        return self._trade(
            split,
            shard,
            partners,
            lambda rank: old.box(shape, split.group[rank]),
            lambda rank: new.box(shape, split.group[rank]),
        )

    def fetch(
        self,
        split: AxisSplit,
        shard: Value,
        axis: int,
        have: Sequence[Interval],
        want: Sequence[Interval],
    ) -> Value:
        def box(interval: Interval) -> Box:
            return tuple(interval if a == axis else (0, n) for a, n in enumerate(shard.shape))

        partners = partners_of(split.group.index(self.first), have, want)
        return self._trade(split, shard, partners, lambda r: box(have[r]), lambda r: box(want[r]))

    def _trade(
        self,
        split: AxisSplit,
        shard: Value,
        partners: Sequence[int],
        have: Callable[[int], Box],
        want: Callable[[int], Box],
    ) -> Value:
        """Assemble `want(rank)` from the partners' boxes, and send them their parts of ours."""
        own_rank = split.group.index(self.first)
        own, goal = have(own_rank), want(own_rank)
        sent = _parts({rank: (own, want(rank)) for rank in partners if rank != own_rank})
        needed = _parts({rank: (have(rank), goal) for rank in partners})
        remote = {rank: box for rank, box in needed.items() if rank != own_rank}
        exchange = Exchange(
            split.dims,
            split.group,
            tuple(split.group[rank] for rank in sent),
            tuple(split.group[rank] for rank in remote),
            tuple(shard.type.with_shape(box_shape(box)) for box in remote.values()),
        )
        received = bind(exchange, *(crop(shard, relative(box, own)) for box in sent.values()))
        pieces = dict(zip(remote.values(), received, strict=True))
        if own_rank in needed:
            pieces[needed[own_rank]] = crop(shard, relative(needed[own_rank], own))
        return _assemble(pieces) if pieces else full(shard.type.with_shape(box_shape(goal)), 0)


class AxisSplit:
    """The devices along some mesh dimensions, as one of them sees the group."""

    def __init__(self, device: Device, dims: tuple[str, ...], device_id: int) -> None:
        mesh = device.mesh
        self.dims, self.sizes, self.group = dims, mesh.sizes(dims), mesh.group(device_id, dims)
        self._device, self._first_rank = device, self.group.index(device_id)
        self._ranks = mesh.ranks(dims)
        self._lengths: dict[int, int] = {}

    def own[T: Hashable](self, options: Sequence[T]) -> T:
        return self._device.own(lambda d: options[self._ranks[d]]) if self.dims else options[0]

    def number(self, options: Sequence[int]) -> Value:
        return self._device.number(lambda device: options[self._ranks[device]])

    @property
    def follows_another(self) -> bool:
        return bool(self.dims) and self._device.own(lambda device: self._ranks[device] > 0)

    def rank_for(self, lengths: Sequence[int]) -> int:
        """A rank whose entry of `lengths` is this device's."""
        self.own(lengths)
        return self._first_rank

    def cuts(self, length: int) -> tuple[Interval, ...]:
        return cuts(length, self.sizes)

    def length(self, whole: int) -> int:
        """The length of this device's piece."""
        if whole not in self._lengths:
            self._lengths[whole] = self.own(box_shape(self.cuts(whole)))
        return self._lengths[whole]

    def take(self, x: Value, axis: int, intervals: Sequence[Interval]) -> Value:
        """This device's of some intervals of an axis that it holds."""
        length = self.own(box_shape(tuple(intervals)))
        start = self.number([a for a, _ in intervals]) if length else literal(0, INDEX)
        if isinstance(start, Literal):
            return crop_axis(x, axis, int(start.whole()), int(start.whole()) + length)
        return DynamicSlice((axis,), (length,))(x, start)

    def fetch(
        self, shard: Value, axis: int, have: Sequence[Interval], want: Sequence[Interval]
    ) -> Value:
        pairs = list(zip(have, want, strict=True))
        if all(a == b or (start <= a and b <= stop) for (start, stop), (a, b) in pairs):
            return self.take(shard, axis, [(a - start, b - start) for (start, _), (a, b) in pairs])
        return self._device.fetch(self, shard, axis, have, want)


def partners_of(rank: int, have: Sequence[Interval], want: Sequence[Interval]) -> list[int]:
    """The pieces to or from which one moves anything in a fetch, itself included."""
    return [
        other
        for other, (theirs, goal) in enumerate(zip(have, want, strict=True))
        if _meet(theirs, want[rank]) or _meet(have[rank], goal)
    ]


def _meet(first: Interval, second: Interval) -> bool:
    return first[0] < second[1] and second[0] < first[1]


def _parts(pairs: dict[int, tuple[Box, Box]]) -> dict[int, Box]:
    """The overlaps that are not empty."""
    overlaps = {rank: tuple(map(overlap, *boxes)) for rank, boxes in pairs.items()}
    return {rank: box for rank, box in overlaps.items() if all(box_shape(box))}


def _assemble(pieces: dict[Box, Value], axis: int = 0) -> Value:
    """Join a grid of boxes."""
    if len(pieces) == 1:
        return next(iter(pieces.values()))
    rows = itertools.groupby(sorted(pieces), key=lambda box: box[axis])
    return concatenate([_assemble({b: pieces[b] for b in row}, axis + 1) for _, row in rows], axis)
