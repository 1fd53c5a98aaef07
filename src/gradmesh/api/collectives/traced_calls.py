"""A collective call as operations of a per-device program."""

from collections.abc import Callable, Sequence
from typing import Any

from gradmesh.ir import BOOL, ArrayType, Value, literal
from gradmesh.layout import box_shape, cuts
from gradmesh.layout.groups import Groups
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.movement import move_axis, reshape
from gradmesh.primitives.arrays.reduction import reduce
from gradmesh.primitives.communication.collectives import resized
from gradmesh.primitives.communication.group_collectives import (
    GroupBroadcast,
    GroupGather,
    GroupReduce,
    GroupRoute,
    GroupScatter,
    GroupShuffle,
)
from gradmesh.runtime.numpy_collectives import REDUCTIONS, CollectiveCall, reduction_dtypes


class _Emitter:
    """`types` has each device's operand, and `uniform` picks this trace's entry of such a list."""

    def __init__(
        self,
        groups: Groups,
        types: Sequence[ArrayType],
        uniform: Callable[[Sequence[Any]], Any],
        timeout: float | None,
    ) -> None:
        self.groups, self.types, self.uniform, self.timeout = groups, types, uniform, timeout
        self.devices = range(groups.mesh.size)

    def pieces(self, axis: int) -> tuple[tuple[int, ...], ...]:
        """For each device, the lengths into which it cuts an axis."""
        counts = [len(self.groups.of(device)) for device in self.devices]
        pairs = zip(self.types, counts, strict=True)
        return tuple(box_shape(cuts(type.shape[axis], (count,))) for type, count in pairs)

    def own_pieces(self, axis: int) -> tuple[int, ...]:
        return tuple(own[self.groups.rank(d)] for d, own in enumerate(self.pieces(axis)))

    def size(self) -> int:
        size: int = self.uniform([len(self.groups.of(device)) for device in self.devices])
        return size

    def gather(self, x: Value, axis: int) -> Value:
        lengths = tuple(type.shape[axis] for type in self.types)
        totals = {group[0]: sum(lengths[d] for d in group) for group in self.groups.members}
        length = self.uniform([totals[self.groups.of(device)[0]] for device in self.devices])
        return GroupGather(self.groups, axis, lengths, length, timeout=self.timeout)(x)

    def shuffle(self, x: Value, split: int, concat: int) -> Value:
        groups, sent, received, shapes = self.groups, self.pieces(split), [], []
        for device in self.devices:
            rank = groups.rank(device)
            pieces = [resized(self.types[m], split, sent[m][rank]) for m in groups.of(device)]
            received.append(tuple(piece.shape[concat] for piece in pieces))
            shapes.append(resized(pieces[0], concat, sum(received[-1])).shape)
        arguments = split, concat, sent, tuple(received), self.uniform(shapes)
        return GroupShuffle(groups, *arguments, timeout=self.timeout)(x)

    def scatter(self, x: Value, op: str, axis: int) -> Value:
        lengths = self.own_pieces(axis)
        length = self.uniform(lengths)
        if op == "add":
            return GroupScatter(self.groups, axis, lengths, length, timeout=self.timeout)(x)
        terms = move_axis(self.shuffle(x, axis, axis), axis, 0)
        terms = reshape(terms, (self.size(), length, *terms.shape[1:]))
        return move_axis(reduce(op, terms, [0]), 0, axis)

    def reduction(self, x: Value, call: CollectiveCall) -> Value:
        op, (wide, dtype) = REDUCTIONS[call.op or ""], reduction_dtypes(call.op or "", x.dtype)
        if call.axis is None:
            total = GroupReduce(self.groups, op, call.algorithm, timeout=self.timeout)(
                convert(x, wide)
            )
        else:
            total = self.scatter(convert(x, wide), op, call.axis)
        return convert(scalar.divide(total, self.size()) if call.op == "mean" else total, dtype)


def emit(
    call: CollectiveCall,
    groups: Groups,
    x: Value | None,
    types: Sequence[ArrayType],
    uniform: Callable[[Sequence[Any]], Any],
    timeout: float | None,
) -> Value | None:
    emitter = _Emitter(groups, types, uniform, timeout)
    if x is None:
        GroupReduce(groups, timeout=timeout)(literal(True, BOOL))
        return None
    if call.op:
        return emitter.reduction(x, call)
    if call.axis is not None:
        return emitter.gather(x, call.axis)
    if call.split_axis is not None and call.concat_axis is not None:
        return emitter.shuffle(x, call.split_axis, call.concat_axis)
    if call.root is not None:
        pairs = tuple((call.root, rank) for rank in range(max(map(len, groups.members))))
        return GroupBroadcast(groups, pairs, timeout=timeout)(x)
    return GroupRoute(groups, call.pairs or (), timeout=timeout)(x)
