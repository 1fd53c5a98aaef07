"""Collectives between XLA devices, which all pass arrays of one shape."""

# mypy: allow-untyped-calls

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradmesh.backends.xla.lockstep import Rows
from gradmesh.backends.xla.rules import reduce
from gradmesh.backends.xla.shapes import enclosing, fit
from gradmesh.ir import Equation, Shape
from gradmesh.primitives.communication.collectives import (
    AllGather,
    AllReduce,
    Exchange,
    ReduceScatter,
)

Groups = Sequence[Sequence[int]]


class Wires:
    """The devices of a `shard_map` over `axes`, as the one with the id `device` sees them."""

    def __init__(self, axes: tuple[str, ...], device: Array) -> None:
        self.axes = axes
        self._device = device

    def pick(self, numbers: Sequence[Any]) -> Array:
        """This device's entry of a table."""
        return jnp.asarray(np.asarray(numbers, np.int32))[self._device]

    def classify(self, keys: Sequence[Hashable]) -> tuple[Array, list[int]]:
        """Group the devices by key: this device's class, and the first device of each."""
        distinct = list(dict.fromkeys(keys))
        return self.pick(list(map(distinct.index, keys))), list(map(keys.index, distinct))

    def own(self, options: Sequence[Array | None], shape: Shape) -> Array:
        """This device's one of the devices' arrays, padded. With None, any will do."""
        some = next(x for x in options if x is not None)
        arrays = [some if x is None else x for x in options]
        if all(x is some for x in arrays):
            return fit(some, shape)
        index, leaders = self.classify(list(map(id, arrays)))
        return lax.select_n(index, *(fit(arrays[leader], shape) for leader in leaders))

    def communicate(self, equations: Sequence[Equation], operands: Rows) -> Rows:
        ops: list[Any] = [equation.op for equation in equations]
        if isinstance(ops[0], Exchange):
            return self._exchange(ops, equations, operands)
        groups = list(dict.fromkeys(op.group for op in ops))
        x = self.own([x for (x,) in operands], enclosing(e.operands[0].shape for e in equations))
        shape = enclosing(equation.results[0].shape for equation in equations)
        if isinstance(ops[0], AllReduce):
            result = self._all_reduce(ops[0].op, x, groups)
        elif isinstance(ops[0], ReduceScatter):
            result = self._reduce_scatter(ops, x, groups, shape)
        else:
            result = self._all_gather(ops, x, groups, shape)
        return [[result]] * len(ops)

    def stacked(self, x: Array, groups: Groups) -> Array:
        """The group's arrays in rank order. A smaller group repeats its last one."""
        longest = max(map(len, groups))
        if all(len(group) == longest for group in groups):
            stacked: Array = lax.all_gather(x, self.axes, axis_index_groups=groups)
            return stacked
        padded = {d: [*g, *[g[-1]] * (longest - len(g))] for g in groups for d in g}
        everyone: Array = lax.all_gather(x, self.axes)
        return everyone[self.pick([padded[d] for d in sorted(padded)])]

    def _all_reduce(self, op: str, x: Array, groups: Groups) -> Array:
        if not x.size:
            return x
        if _is_plain_sum(op, x) and len(set(map(len, groups))) == 1:
            total: Array = lax.psum(x, self.axes, axis_index_groups=groups)
            return total
        # XLA's own minimum and maximum lose NaNs, and it has no product.
        stacked = self.stacked(x, groups)
        sizes = {device: len(group) for group in groups for device in group}
        index, leaders = self.classify([sizes[device] for device in sorted(sizes)])
        return lax.select_n(index, *(reduce(op, stacked[: sizes[d]], [0]) for d in leaders))

    def _reduce_scatter(
        self, ops: Sequence[ReduceScatter], x: Array, groups: Groups, shape: Shape
    ) -> Array:
        op = ops[0]
        even = all(other.lengths == op.lengths[:1] * len(op.group) for other in ops)
        if even and x.size and _is_plain_sum(op.op, x):
            part: Array = lax.psum_scatter(
                x, self.axes, scatter_dimension=op.axis, axis_index_groups=groups, tiled=True
            )
            return part
        total = self._all_reduce(op.op, x, groups)
        starts, length = [sum(other.lengths[: other.rank]) for other in ops], shape[op.axis]
        total = fit(total, (*shape[: op.axis], max(starts) + length, *shape[op.axis + 1 :]))
        return lax.dynamic_slice_in_dim(total, self.pick(starts), length, op.axis)

    def _all_gather(
        self, ops: Sequence[AllGather], x: Array, groups: Groups, shape: Shape
    ) -> Array:
        if not x.size:
            return fit(x, shape)
        stacked, axis = self.stacked(x, groups), ops[0].axis

        def joined(lengths: Sequence[int]) -> Array:
            if set(lengths) == {x.shape[axis]} and len(lengths) == len(stacked):
                return fit(lax.collapse(jnp.moveaxis(stacked, 0, axis), axis, axis + 2), shape)
            pieces = [lax.slice_in_dim(stacked[r], 0, n, axis=axis) for r, n in enumerate(lengths)]
            return fit(lax.concatenate(pieces, axis), shape)

        index, leaders = self.classify([op.lengths for op in ops])
        whole: Array = lax.switch(index, [partial(joined, ops[d].lengths) for d in leaders])
        return whole

    def _exchange(
        self, ops: Sequence[Exchange], equations: Sequence[Equation], operands: Rows
    ) -> Rows:
        """One permutation for each distance between ranks."""
        by_distance: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
        for source, op in enumerate(ops):
            for position, target in enumerate(op.targets):
                distance = (op.group.index(target) - op.group.index(source)) % len(op.group)
                by_distance[distance].append((source, target, position))
        arrived: dict[tuple[int, int], Array] = {}
        for moves in by_distance.values():
            sent = {source: operands[source][position] for source, _, position in moves}
            shape = enclosing(equations[s].operands[position].shape for s, _, position in moves)
            pairs = [(source, target) for source, target, _ in moves]
            x = self.own([sent.get(device) for device in range(len(ops))], shape)
            arrived.update(dict.fromkeys(pairs, lax.ppermute(x, self.axes, pairs) if x.size else x))
        return [[arrived[source, target] for source in op.sources] for target, op in enumerate(ops)]


def _is_plain_sum(op: str, x: Array) -> bool:
    return op == "add" and x.dtype.itemsize >= 4
