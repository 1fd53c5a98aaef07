"""One device's side of moving data between placements."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gradmesh.ir import ArrayType, Shape, Value, bind
from gradmesh.layout import Axes, Box, Interval, Mesh, box_shape, cuts, overlap, relative
from gradmesh.primitives.arrays.gather_scatter import NOTHING
from gradmesh.primitives.arrays.movement import full
from gradmesh.primitives.arrays.window import concatenate, crop
from gradmesh.primitives.communication.collectives import (
    AllGather,
    AllReduce,
    Exchange,
    ReduceScatter,
)
from gradmesh.transforms.sharding.placement import Placement, refines


class Device:
    """A device of a mesh, for which a program is being partitioned."""

    def __init__(self, mesh: Mesh, device_id: int) -> None:
        self.mesh = mesh
        self.id = device_id
        self._splits: dict[tuple[str, ...], AxisSplit] = {}

    def split(self, dims: tuple[str, ...]) -> AxisSplit:
        if dims not in self._splits:
            mesh = self.mesh
            self._splits[dims] = AxisSplit(
                dims, mesh.sizes(dims), mesh.group(self.id, dims), mesh.rank(self.id, dims)
            )
        return self._splits[dims]

    def box(self, shape: Shape, axes: Axes) -> Box:
        splits = zip(shape, map(self.split, axes), strict=True)
        return tuple([split.cuts(length)[split.rank] for length, split in splits])

    def shard_type(self, type: ArrayType, placement: Placement) -> ArrayType:
        return type.with_shape(box_shape(self.box(type.shape, placement.axes)))

    def reshard(self, shard: Value, shape: Shape, have: Placement, want: Placement) -> Value:
        """Move a shard of an array of `shape` to another placement."""
        axes = have.axes
        stay = want.pending if have.reduction == "add" else ()
        if finished := tuple(name for name in have.pending if name not in stay):
            shard, axes = self._reduce(shard, shape, have, finished, want.axes)
        shard = self._move(shard, shape, axes, want.axes)
        # A whole value becomes a pending sum by staying on one device of each group.
        begun = tuple(name for name in want.pending if name not in have.pending or name in finished)
        return full(shard.type, NOTHING) if self.split(begun).rank else shard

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
                    op = ReduceScatter(
                        added, split.group, have.reduction, axis, lengths, split.rank
                    )
                    shard = op(shard)
                axes[axis], dims = target, tuple(name for name in dims if name not in added)
        if len(group := self.split(dims).group) > 1:
            shard = AllReduce(dims, group, have.reduction)(shard)
        return shard, tuple(axes)

    def _move(self, shard: Value, shape: Shape, have: Axes, want: Axes) -> Value:
        # Slicing costs nothing and shrinks what is sent, so it goes first.
        used = {name for dims in have for name in dims}
        sliced = tuple(
            new if new[: len(old)] == old and used.isdisjoint(new[len(old) :]) else old
            for old, new in zip(have, want, strict=True)
        )
        shard = crop(shard, relative(self.box(shape, sliced), self.box(shape, have)))
        if not refines(sliced, want):
            return self._exchange(shard, shape, sliced, want)
        for axis, (old, new) in enumerate(zip(sliced, want, strict=True)):
            split = self.split(old[len(new) :])
            if len(split.group) > 1:
                start, stop = self.box(shape, want)[axis]
                lengths = box_shape(split.cuts(stop - start))
                shard = AllGather(split.dims, split.group, axis, lengths)(shard)
        return shard

    def _exchange(self, shard: Value, shape: Shape, have: Axes, want: Axes) -> Value:
        """Each device fetches the parts of its new box straight from their holders."""
        held = [name for dims in have for name in dims]
        moved = {
            name for old, new in zip(have, want, strict=True) if old != new for name in old + new
        }
        split = self.split(tuple(name for name in self.mesh.dims if name in moved))
        peers = [Device(self.mesh, member) for member in split.group]
        # Among replicas, a device trades only with those that match it on the other dimensions.
        spare = tuple(name for name in split.dims if name not in held)
        partners = [
            rank
            for rank, peer in enumerate(peers)
            if self.mesh.rank(peer.id, spare) == self.mesh.rank(self.id, spare)
        ]
        return split.trade(
            shard,
            partners,
            lambda rank: peers[rank].box(shape, have),
            lambda rank: peers[rank].box(shape, want),
        )


@dataclass(frozen=True)
class AxisSplit:
    """The devices along some mesh dimensions, as one of them sees the group."""

    dims: tuple[str, ...]
    sizes: tuple[int, ...]
    group: tuple[int, ...]
    rank: int

    def cuts(self, length: int) -> tuple[Interval, ...]:
        return cuts(length, self.sizes)

    def fetch(
        self, shard: Value, axis: int, have: Sequence[Interval], want: Sequence[Interval]
    ) -> Value:
        def box(interval: Interval) -> Box:
            return tuple(interval if a == axis else (0, n) for a, n in enumerate(shard.shape))

        pairs = zip(have, want, strict=True)
        if all(
            start == stop or overlap(own, (start, stop)) == (start, stop)
            for own, (start, stop) in pairs
        ):
            return crop(shard, relative(box(want[self.rank]), box(have[self.rank])))
        return self.trade(
            shard,
            range(len(self.group)),
            lambda rank: box(have[rank]),
            lambda rank: box(want[rank]),
        )

    def trade(
        self,
        shard: Value,
        partners: Sequence[int],
        have: Callable[[int], Box],
        want: Callable[[int], Box],
    ) -> Value:
        """Assemble `want(rank)` from the partners' boxes, and send them their parts of ours."""
        own, goal = have(self.rank), want(self.rank)
        sent = _parts({rank: (own, want(rank)) for rank in partners if rank != self.rank})
        needed = _parts({rank: (have(rank), goal) for rank in partners})
        remote = {rank: box for rank, box in needed.items() if rank != self.rank}
        exchange = Exchange(
            self.dims,
            self.group,
            tuple(self.group[rank] for rank in sent),
            tuple(self.group[rank] for rank in remote),
            tuple(shard.type.with_shape(box_shape(box)) for box in remote.values()),
        )
        received = bind(exchange, *(crop(shard, relative(box, own)) for box in sent.values()))
        pieces = dict(zip(remote.values(), received, strict=True))
        if self.rank in needed:
            pieces[needed[self.rank]] = crop(shard, relative(needed[self.rank], own))
        return _assemble(pieces) if pieces else full(shard.type.with_shape(box_shape(goal)), 0)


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
