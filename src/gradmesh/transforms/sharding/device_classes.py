"""One program for each class of devices, where a process has many.

    y = x + Iota(start 0), on device 0      ->   y = x + (Iota(0) + OwnNumber([0, 4, 8, ...]))
    y = x + Iota(start 4), on device 1, ...

The first device that has no program yet is partitioned on behalf of all the others. Whenever the
program comes to depend on something, such as a shard's length, the devices for which that differs
leave the class. What can be a run-time number becomes one, and makes none leave.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence

from gradmesh.ir import ArrayType, Program, Shape, Value, Values, bind, literal
from gradmesh.ir.types import INDEX
from gradmesh.layout import Axes, Interval, Mesh, box_shape, overlap
from gradmesh.layout.groups import Groups
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.movement import Transpose, full, reshape
from gradmesh.primitives.arrays.window import concatenate, crop_axis
from gradmesh.primitives.communication import group_collectives as group_ops
from gradmesh.primitives.communication.collectives import Collective, resized
from gradmesh.primitives.communication.pooled import OwnNumber, Pass, Place, Pooled
from gradmesh.transforms.sharding.partition import partition_for
from gradmesh.transforms.sharding.propagate import Plan
from gradmesh.transforms.sharding.reshard import AxisSplit, Device

# A shift that gives more kinds of devices than this passes whole shards, which gives fewer.
MOST_HALO_KINDS = 8

# Where a box starts in a pool, for a device.
type Corner = Callable[[int], Sequence[int]]


def partition_by_class(
    plan: Plan, mesh: Mesh, kind: type[DeviceClass]
) -> list[tuple[Program, list[int]]]:
    """Programs for this process's devices, each with those that run it."""
    classes, remaining = [], list(mesh.local_device_ids)
    while remaining:
        device = kind(mesh, remaining)
        classes.append((partition_for(plan, device), device.members))
        remaining = sorted(set(remaining).difference(device.members))
    return classes


def _along(axis: int, ndim: int, start: int) -> list[int]:
    return [start * (own == axis) for own in range(ndim)]


class _Halos:
    """A fetch in which each piece offers only its ends, and keeps what it already has.

    Attributes:
        wanted: For each piece, the intervals that it needs before, within and after its own.
        offered: For each piece, the intervals at its two ends.
        kinds: For each piece, what its program depends on.
    """

    def __init__(self, have: Sequence[Interval], want: Sequence[Interval]) -> None:
        self.wanted = [
            (
                overlap(goal, (0, start)),
                overlap(goal, (start, stop)),
                overlap(goal, (stop, goal[1])),
            )
            for (start, stop), goal in zip(have, want, strict=True)
        ]
        pairs = list(zip(have, self.wanted, strict=True))
        tail = max([start - a for (start, _), ((a, b), _, _) in pairs if a < b], default=0)
        head = max([b - stop for (_, stop), (_, _, (a, b)) in pairs if a < b], default=0)
        self.offered = [((a, min(b, a + head)), (max(a, b - tail), b)) for a, b in have]
        self.kinds = [
            (box_shape(parts), (parts[1][0] - start) * (parts[1][0] < parts[1][1]))
            for (start, _), parts in pairs
        ]
        is_thin = head + tail < max(box_shape(tuple(have)))
        self.pays = is_thin and len(set(self.kinds)) <= MOST_HALO_KINDS


halos_of = functools.lru_cache(maxsize=256)(_Halos)


class DeviceClass(Device):
    """Attributes:
    members: The devices that can run all that has been emitted so far.
    """

    def __init__(self, mesh: Mesh, members: list[int]) -> None:
        super().__init__(mesh, members[0])
        self.members = members

    def own[T: Hashable](self, find: Callable[[int], T]) -> T:
        chosen = find(self.members[0])
        self.members = [device for device in self.members if find(device) == chosen]
        return chosen

    def _table(self, find: Callable[[int], int]) -> tuple[int, ...]:
        ids = self.mesh.local_device_ids
        table = [find(self.members[0])] * len(ids)
        for device in self.members:
            table[device - ids[0]] = find(device)
        return tuple(table)

    def number(self, find: Callable[[int], int]) -> Value:
        table = self._table(find)
        return literal(table[0], INDEX) if min(table) == max(table) else OwnNumber(table)()

    def collect(self, op: Collective, x: Value, groups: Groups | None = None) -> Value:
        groups = groups or Groups.whole(self.mesh).along(op.dims)
        return Pooled(op.dims, op.group, op, groups.local_teams(), timeout=op.timeout)(x)

    def _pass(
        self,
        groups: Groups,
        pool: ArrayType,
        writes: Sequence[tuple[Value, Corner]],
        reads: Sequence[tuple[Shape, Corner]],
        timeout: float | None = None,
    ) -> Values:
        """Write boxes of an array that the group shares, and read others."""
        strides = [math.prod(pool.shape[axis + 1 :]) for axis in range(pool.ndim)]

        def place(shape: Shape, corner: Corner) -> Place:
            offsets = self._table(
                lambda d: pool.dtype.itemsize * int(math.sumprod(corner(d), strides))
            )
            return Place(pool.with_shape(shape), tuple(strides), offsets)

        writes = [(x, corner) for x, corner in writes if x.type.size]
        written = tuple(place(x.shape, corner) for x, corner in writes)
        read = tuple(place(*box) for box in reads)
        op = Pass((), (), groups.local_teams(), pool.nbytes, written, read, timeout=timeout)
        return bind(op, *(x for x, _ in writes))

    def fetch(
        self,
        split: AxisSplit,
        shard: Value,
        axis: int,
        have: Sequence[Interval],
        want: Sequence[Interval],
    ) -> Value:
        groups, ranks = Groups.whole(self.mesh).along(split.dims), self.mesh.ranks(split.dims)
        pool, halos = resized(shard.type, axis, have[-1][1]), halos_of(tuple(have), tuple(want))

        def corner(intervals: Sequence[Interval]) -> Corner:
            return lambda device: _along(axis, shard.ndim, intervals[ranks[device]][0])

        def read(intervals: Sequence[Interval]) -> tuple[Shape, Corner]:
            length = split.own(box_shape(tuple(intervals)))
            return resized(shard.type, axis, length).shape, corner(intervals)

        if not halos.pays:
            return self._pass(groups, pool, [(shard, corner(have))], [read(want)])[0]
        (_, kept, _), start = split.own(halos.kinds)
        heads, tails = zip(*halos.offered, strict=True)
        length, (head, tail) = shard.shape[axis], split.own(list(map(box_shape, halos.offered)))
        writes = [
            (crop_axis(shard, axis, 0, head), corner(heads)),
            (crop_axis(shard, axis, length - tail, length), corner(tails)),
        ]
        befores, _, afters = zip(*halos.wanted, strict=True)
        before, after = self._pass(groups, pool, writes, [read(befores), read(afters)])
        return concatenate([before, crop_axis(shard, axis, start, start + kept), after], axis)

    def exchange(
        self, shard: Value, shape: Shape, have: Axes, want: Axes, dims: tuple[str, ...]
    ) -> Value:
        moves = [old != new for old, new in zip(have, want, strict=True)]
        pool = tuple(n if m else own for n, own, m in zip(shape, shard.shape, moves, strict=True))

        def corner(axes: Axes) -> Corner:
            splits = [
                (self.split(d).cuts(n), self.mesh.ranks(d))
                for n, d in zip(shape, axes, strict=True)
            ]
            return lambda device: [
                cuts[ranks[device]][0] * moved
                for (cuts, ranks), moved in zip(splits, moves, strict=True)
            ]

        groups, read = Groups.whole(self.mesh).along(dims), (self.shape(shape, want), corner(want))
        return self._pass(groups, shard.type.with_shape(pool), [(shard, corner(have))], [read])[0]

    def from_first(self, x: Value | None, type: ArrayType) -> Value:
        def origin(device: int) -> list[int]:
            return [0] * type.ndim

        writes = [(x, origin)] if x else []
        return self._pass(Groups.whole(self.mesh), type, writes, [(type.shape, origin)])[0]

    def perform(self, op: group_ops.DeviceSpecific, operands: Values) -> Value:
        if isinstance(op, group_ops.GroupRoute):
            return self._route(op, *operands)
        if isinstance(op, group_ops.GroupShuffle):
            return self._shuffle(op, *operands)
        return super().perform(op, operands)

    def _route(self, op: group_ops.GroupRoute, x: Value) -> Value:
        """The pool has a row for each rank that sends."""
        groups, sources = op.groups, dict[int, list[int]]()
        for source, target in op.pairs:
            sources.setdefault(target, []).append(source)
        rows = {rank: row for row, rank in enumerate(sorted({source for source, _ in op.pairs}))}

        def heard(device: int) -> list[int]:
            return [r for r in sources.get(groups.rank(device), []) if r < len(groups.of(device))]

        def row_of(find: Callable[[int], int]) -> Corner:
            return lambda device: _along(0, x.ndim + 1, rows[find(device)])

        row, sends = reshape(x, (1, *x.shape)), self.own(lambda d: groups.rank(d) in rows)
        reads = [
            (row.shape, row_of(lambda d, n=n: heard(d)[n]))  # type: ignore[misc]
            for n in range(self.own(lambda d: len(heard(d))))
        ]
        pool, writes = resized(row.type, 0, len(rows)), [(row, row_of(groups.rank))] * sends
        terms = self._pass(groups, pool, writes, reads, op.timeout)
        return reshape(functools.reduce(scalar.add, terms), x.shape) if terms else full(x.type, 0)

    def _shuffle(self, op: group_ops.GroupShuffle, x: Value) -> Value:
        groups, split, joined = op.groups, op.split_axis, op.concat_axis
        received = self.own(op.received.__getitem__)

        def piece_of(member: int, device: int) -> int:
            return sum(op.sent[member][: groups.rank(device)])

        if split != joined:
            # The pool holds all the operands, joined.
            def written(device: int) -> list[int]:
                return _along(joined, x.ndim, sum(received[: groups.rank(device)]))

            read = op.shape, lambda d: _along(split, x.ndim, piece_of(d, d))
            pool = resized(x.type, joined, sum(received))
            return self._pass(groups, pool, [(x, written)], [read], op.timeout)[0]

        # The pool has a row for each operand. Neighbours whose pieces are alike are read as one.
        runs = {g: _runs([op.sent[member] for member in g]) for g in groups.members}
        own = self.own(lambda device: runs[groups.of(device)])
        longest = max(sum(op.sent[groups.of(self.members[0])[first]]) for first, _ in own)
        row = reshape(x, (1, *x.shape))
        pool = resized(resized(row.type, split + 1, longest), 0, len(received))

        def run_from(first: int) -> Corner:
            return lambda d: [first, *_along(split, x.ndim, piece_of(groups.of(d)[first], d))]

        reads = [((n, *resized(x.type, split, received[a]).shape), run_from(a)) for a, n in own]
        writes = [(row, lambda device: _along(0, row.ndim, groups.rank(device)))]
        order = (*range(1, split + 1), 0, *range(split + 1, row.ndim))
        pieces = [
            reshape(Transpose(order)(run), resized(x.type, split, n * received[first]).shape)
            for run, (first, n) in zip(
                self._pass(groups, pool, writes, reads, op.timeout), own, strict=True
            )
        ]
        return concatenate(pieces, split)


def _runs(items: Sequence[object]) -> tuple[tuple[int, int], ...]:
    """The start and length of each run of equal items."""
    starts = [n for n, item in enumerate(items) if not n or item != items[n - 1]]
    return tuple((a, b - a) for a, b in zip(starts, [*starts[1:], len(items)], strict=True))
