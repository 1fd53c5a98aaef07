"""Operations of a program that several devices run, each on its own shards.

They are linear maps on the values of all devices together, and that decides their transposes.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from gradmesh.ir import INDEX, ArrayType, Shape, Value, Values, bind
from gradmesh.ir.primitive import Batched, Lane, Member, Primitive, Tangents
from gradmesh.layout.groups import Groups
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.movement import full, reshape
from gradmesh.primitives.arrays.reduction import Reduce
from gradmesh.primitives.arrays.window import concatenate, crop_axis
from gradmesh.primitives.base import LinearInFirst
from gradmesh.primitives.communication.collectives import (
    AllGather,
    AllReduce,
    Communication,
    Exchange,
    ReduceScatter,
    resized,
)


class DeviceSpecific(Primitive):
    """An operation that each device does in its own way."""

    needs_devices = True

    def on(self, member: Member, *operands: Value) -> Value:
        """Emit one device's version."""
        raise TypeError(f"{self.name} has no version for a device")


@dataclass(frozen=True)
class DeviceNumber(DeviceSpecific):
    """An integer that is fixed for each device, and differs only along `dims`."""

    numbers: tuple[int, ...]
    dims: tuple[str, ...]
    cheap = True

    def infer(self) -> Sequence[ArrayType]:
        return [ArrayType((), INDEX)]

    def on(self, member: Member, *operands: Value) -> Value:
        return member.number(self.numbers.__getitem__)


@dataclass(frozen=True)
class GroupOp(DeviceSpecific, Communication, LinearInFirst):
    """A collective within each of some groups, which is linear unless a subclass says more."""

    # Whether all members of a group get the same result.
    equalizes: ClassVar[bool] = False
    groups: Groups

    def infer(self, x: ArrayType) -> Sequence[ArrayType]:
        return [x]

    def vmap(self, size: int, x: Lane) -> Batched:
        return [self(x.value)]

    def _stacked(self, x: Value) -> Value:
        """Every member's array, along a new first axis."""
        size, ones = len(self.groups.members[0]), (1,) * self.groups.mesh.size
        if any(len(group) != size for group in self.groups.members):
            raise TypeError("the derivative of a collective's min, max or prod needs equal groups")
        return GroupGather(self.groups, 0, ones, size)(reshape(x, (1, *x.shape)))

    def _root(self, group: Sequence[int]) -> int | None:
        """The one member that sends, if it sends the same to all."""
        return None

    def _exchange(
        self, device: int, sent: dict[int, Value], wanted: dict[int, ArrayType]
    ) -> list[Value]:
        """The arrays from the `wanted` devices, in that order. A device may send to itself."""
        own, group = sent.pop(device, None), self.groups.of(device)
        sources = tuple(source for source in wanted if source != device)
        types = tuple(wanted[source] for source in sources)
        root = self._root(group)
        op = Exchange(self.groups.dims, group, (*sent,), sources, types, root, timeout=self.timeout)
        arrived = iter(bind(op, *sent.values()))
        return [own if own and source == device else next(arrived) for source in wanted]


@dataclass(frozen=True)
class GroupReduce(GroupOp):
    equalizes = True
    op: str = "add"
    algorithm: str = "auto"

    def on(self, member: Member, *operands: Value) -> Value:
        member.own(lambda device: len(self.groups.of(device)))
        dims, group = self.groups.dims, self.groups.of(member.first)
        op = AllReduce(dims, group, self.op, self.algorithm, timeout=self.timeout)
        return member.collect(op, operands[0], self.groups)

    def jvp(self, operands: Values, results: Values, tangents: Tangents) -> Tangents:
        if self.op == "add" or tangents[0] is None:
            return super().jvp(operands, results, tangents)
        x, tangent = self._stacked(operands[0]), self._stacked(tangents[0])
        return Reduce(self.op, (0,), replicated=True).jvp([x], results, [tangent])

    def transpose(self, cotangent: Value, operands: Values, position: int) -> Value:
        return self(cotangent)


@dataclass(frozen=True)
class _Cut(GroupOp):
    """Each device's piece of `axis` has its entry of `lengths`; the result has `length`."""

    axis: int
    lengths: tuple[int, ...]
    length: int

    def infer(self, x: ArrayType) -> Sequence[ArrayType]:
        return [resized(x, self.axis, self.length)]

    def vmap(self, size: int, x: Lane) -> Batched:
        return [replace(self, axis=self.axis + 1)(x.value)]

    def _pieces(self, member: Member) -> tuple[int, ...]:
        groups = self.groups
        pieces = [tuple(self.lengths[device] for device in group) for group in groups.members]
        member.own(self.lengths.__getitem__)
        return member.own(lambda device: pieces[groups.numbers[device]])

    def transpose(self, cotangent: Value, operands: Values, position: int) -> Value:
        adjoint = GroupScatter if isinstance(self, GroupGather) else GroupGather
        length = operands[0].shape[self.axis]
        return adjoint(self.groups, self.axis, self.lengths, length, timeout=self.timeout)(
            cotangent
        )


@dataclass(frozen=True)
class GroupGather(_Cut):
    equalizes = True

    def on(self, member: Member, *operands: Value) -> Value:
        dims, group = self.groups.dims, self.groups.of(member.first)
        op = AllGather(dims, group, self.axis, self._pieces(member), timeout=self.timeout)
        return member.collect(op, operands[0], self.groups)


@dataclass(frozen=True)
class GroupScatter(_Cut):
    """The sum, of which each member gets its piece."""

    def on(self, member: Member, *operands: Value) -> Value:
        groups, pieces, device = self.groups, self._pieces(member), member.first
        arguments = groups.dims, groups.of(device), "add", self.axis, pieces, groups.rank(device)
        op = ReduceScatter(*arguments, timeout=self.timeout)
        return member.collect(op, operands[0], groups)


@dataclass(frozen=True)
class GroupShuffle(GroupOp):
    """All to all. For each device, `sent` and `received` give the lengths of its pieces by rank."""

    split_axis: int
    concat_axis: int
    sent: tuple[tuple[int, ...], ...]
    received: tuple[tuple[int, ...], ...]
    shape: Shape

    def infer(self, x: ArrayType) -> Sequence[ArrayType]:
        return [x.with_shape(self.shape)]

    def vmap(self, size: int, x: Lane) -> Batched:
        split, concat, shape = self.split_axis + 1, self.concat_axis + 1, (size, *self.shape)
        return [replace(self, split_axis=split, concat_axis=concat, shape=shape)(x.value)]

    def on(self, member: Member, *operands: Value) -> Value:
        device = member.own(int)
        (x,), group = operands, self.groups.of(device)
        spans = itertools.pairwise(itertools.accumulate(self.sent[device], initial=0))
        sent = {m: crop_axis(x, self.split_axis, *s) for m, s in zip(group, spans, strict=True)}
        types = [resized(self.infer(x.type)[0], self.concat_axis, n) for n in self.received[device]]
        pieces = self._exchange(device, sent, dict(zip(group, types, strict=True)))
        return concatenate(pieces, self.concat_axis)

    def transpose(self, cotangent: Value, operands: Values, position: int) -> Value:
        axes, shape = (self.concat_axis, self.split_axis), operands[0].shape
        return GroupShuffle(self.groups, *axes, self.received, self.sent, shape)(cotangent)


@dataclass(frozen=True)
class GroupRoute(GroupOp):
    """Each device gets the sum of what `pairs`, of source and target ranks, send to it."""

    pairs: tuple[tuple[int, int], ...]

    def on(self, member: Member, *operands: Value) -> Value:
        device = member.own(int)
        (x,), group, rank = operands, self.groups.of(device), self.groups.rank(device)
        pairs = [pair for pair in self.pairs if max(pair) < len(group)]
        sent = {group[target]: x for source, target in pairs if source == rank}
        wanted = {group[source]: x.type for source, target in pairs if target == rank}
        terms = self._exchange(device, sent, wanted)
        return functools.reduce(scalar.add, terms) if terms else full(x.type, 0)

    def transpose(self, cotangent: Value, operands: Values, position: int) -> Value:
        pairs = tuple((target, source) for source, target in self.pairs)
        return GroupRoute(self.groups, pairs, timeout=self.timeout)(cotangent)


@dataclass(frozen=True)
class GroupBroadcast(GroupRoute):
    equalizes = True

    def _root(self, group: Sequence[int]) -> int | None:
        return group[self.pairs[0][0]]


@dataclass(frozen=True)
class Copies(DeviceSpecific, LinearInFirst):
    """Treat the copies of a replicated value as one, for a gradient taken on each device.

    It works along the dimensions on which its other operands are all the same, which `groups` holds
    once they are known. It `sums` its first operand there, or else keeps only the first copy.
    """

    sums: bool
    groups: Groups | None = None

    @property
    def has_effects(self) -> bool:
        return self.sums

    def infer(self, *types: ArrayType) -> Sequence[ArrayType]:
        return types[:1]

    def on(self, member: Member, *operands: Value) -> Value:
        x, groups = operands[0], self.groups
        if groups is None or not groups.dims:
            return x
        if self.sums:
            return GroupReduce(groups).on(member, x)
        return full(x.type, 0) if member.own(lambda device: groups.rank(device) > 0) else x

    def vmap(self, size: int, *operands: Lane) -> Batched:
        return [Lane(self(*(x.value for x in operands)), operands[0].batched)]

    def transpose(self, cotangent: Value, operands: Values, position: int) -> Value:
        return self(cotangent, *operands[1:])
