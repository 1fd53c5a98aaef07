"""Collectives on NumPy arrays among more than two ranks in several processes.

Whatever its kind, each begins with an all-reduce by doubling, whose messages say what their senders
are doing. Ranks that disagree therefore still meet, and no rank gets past that unless all agree. It
carries a small all-reduce's data, or the shapes that only some ranks know. Where it carries
nothing, the data travels meanwhile.
"""

from collections.abc import Sequence

import numpy as np

from gradmesh.ir import ArrayType, NDArray
from gradmesh.layout import box_shape, cuts
from gradmesh.primitives.communication.collectives import resized
from gradmesh.runtime import memory, rings_and_trees
from gradmesh.runtime.messenger import Messenger
from gradmesh.runtime.numpy_collectives import (
    REDUCTIONS,
    Turn,
    mismatch,
    parsed,
    reduction_dtypes,
    require_alike,
)
from gradmesh.runtime.rings_and_trees import Step, Steps, pieces
from gradmesh.runtime.transfers import Party, Traffic, Transfer

# The text of any type fits: NumPy allows 64 axes, and 19 digits for the product of their lengths.
_TYPE_CHARACTERS = 192


def turn_class(messenger: Messenger, group: Sequence[int]) -> type[Turn]:
    is_relayed = len(group) > 2 and min(group) // messenger.share != max(group) // messenger.share
    return RelayedTurn if is_relayed else Turn


class RelayedTurn(Turn):
    def _perform(self) -> NDArray | None:
        self._outcome: NDArray | None = None
        steps = getattr(self, f"_relay_{self._call.kind}")(self._x)
        if self._begins_by_doubling():
            self._transfer(steps).run()
            return self._outcome
        traffic = Traffic(self._messenger)
        transfers = self._transfer(self._meet()), self._transfer(steps, "data ")
        try:
            for transfer in transfers:
                traffic.add(transfer, in_the_background=False)
            for transfer in transfers:
                traffic.complete(transfer)
        finally:
            traffic.close()
        return self._outcome

    def _begins_by_doubling(self) -> bool:
        kind, op, x = self._call.kind, self._call.op, self._x
        if op is None or x is None:
            return kind != "permute"
        dtype = reduction_dtypes(op, x.dtype)[0] if op == "mean" else x.dtype
        algorithm = self._call.algorithm if kind == "all_reduce" else "auto"
        return not rings_and_trees.takes_ring(x.size * dtype.itemsize, len(self._group), algorithm)

    def _transfer(self, steps: Steps, series: str = "") -> Transfer:
        messenger, own = self._messenger, self._device
        labels = dict(zip(self._peers, self._labels, strict=True))

        def address(source: int, target: int) -> str:
            peer = target if source == own else source
            return messenger.address(series + labels[peer], source, target)

        mark = str(self._key), self._number
        party = Party(own, self._group, address, self._header, self._check, self._wait, mark)
        return Transfer(messenger, party, steps)

    def _check(self, peer: int, header: str) -> None:
        (own, _), (what, type) = parsed(self._header), parsed(header)
        rank = self._group.index(peer)
        if what != own:
            sides = (self._rank, own, self._type), (rank, what, type)
            raise mismatch(*[(r, f"{call} on {x or 'nothing'}") for r, call, x in sides])
        types = {self._rank: self._type, rank: type}
        require_alike(self._call, tuple(map(types.get, range(max(types) + 1))))

    def _agree_on(self, numbers: NDArray) -> Steps:
        """Replace each number by the largest that any rank has."""
        rank, size = self._rank, len(self._group)
        return rings_and_trees.reduce_by_doubling(numbers.copy(), numbers, rank, size, "maximum")

    def _meet(self) -> Steps:
        return self._agree_on(np.zeros(0, np.int8))

    def _own_length(self, x: NDArray, axis: int) -> NDArray:
        lengths = np.zeros(len(self._group), np.int64)
        lengths[self._rank] = x.shape[axis]
        return lengths

    def _terms(self, x: NDArray) -> NDArray:
        op = self._call.op or ""
        wide, _ = reduction_dtypes(op, x.dtype)
        return x.astype(wide, copy=False) if op == "mean" else x

    def _conclude(self, total: NDArray, like: NDArray) -> None:
        if self._call.op == "mean":
            with np.errstate(all="ignore"):
                total = np.asarray(
                    total / len(self._group), reduction_dtypes("mean", like.dtype)[1]
                )
        self._outcome = total

    def _relay_all_reduce(self, x: NDArray) -> Steps:
        terms, size, algorithm = self._terms(x), len(self._group), self._call.algorithm
        total, op = memory.empty(x.shape, terms.dtype), REDUCTIONS[self._call.op or ""]
        yield from rings_and_trees.all_reduce(terms, total, self._rank, size, op, algorithm)
        self._conclude(total, x)

    def _relay_reduce_scatter(self, x: NDArray) -> Steps:
        terms, axis, op = self._terms(x), self._call.axis or 0, REDUCTIONS[self._call.op or ""]
        lengths = box_shape(cuts(x.shape[axis], (len(self._group),)))
        shape = resized(ArrayType(x.shape, x.dtype), axis, lengths[self._rank]).shape
        total = memory.empty(shape, terms.dtype)
        yield from rings_and_trees.reduce_scatter(terms, total, self._rank, op, axis, lengths)
        self._conclude(total, x)

    def _relay_all_gather(self, x: NDArray) -> Steps:
        axis = self._call.axis or 0
        yield from self._agree_on(lengths := self._own_length(x, axis))
        shape = resized(ArrayType(x.shape, x.dtype), axis, int(lengths.sum())).shape
        self._outcome = whole = memory.empty(shape, x.dtype)
        yield from rings_and_trees.all_gather(x, whole, self._rank, axis, lengths.tolist())

    def _relay_all_to_all(self, x: NDArray) -> Steps:
        split, joined = self._call.split_axis or 0, self._call.concat_axis or 0
        yield from self._agree_on(found := self._own_length(x, joined))
        parts, lengths = self._cut(x, split), found.tolist()
        if split == joined:
            lengths = [box_shape(cuts(n, (len(parts),)))[self._rank] for n in lengths]
        shape = resized(ArrayType(parts[self._rank].shape, x.dtype), joined, sum(lengths)).shape
        self._outcome = whole = memory.empty(shape, x.dtype)
        yield from rings_and_trees.all_to_all(parts, pieces(whole, joined, lengths), self._rank)

    def _relay_broadcast(self, x: NDArray | None) -> Steps:
        root, form = self._call.root or 0, self._header.rsplit("\n", 1)[1]
        text = np.zeros(_TYPE_CHARACTERS, np.uint8)
        if self._rank == root:
            text[: len(form)] = list(form.encode())
        yield from self._agree_on(text)
        _, type = parsed("\n" + text.tobytes().rstrip(b"\0").decode())
        if type is None:
            raise ValueError(f"broadcast needs an array on its root, rank {root}, got None")
        types = {root: type, self._rank: self._type}
        require_alike(self._call, tuple(map(types.get, range(max(types) + 1))))
        self._outcome = x if self._rank == root else memory.empty(type.shape, type.dtype)
        assert self._outcome is not None
        yield from rings_and_trees.broadcast(self._outcome, self._rank, len(self._group), root)

    def _relay_permute(self, x: NDArray) -> Steps:
        pairs, rank = self._call.pairs or (), self._rank
        sources = [source for source, target in pairs if target == rank]
        self._outcome = result = memory.empty(x.shape, x.dtype)
        if sources in ([], [rank]):
            result[...] = x if sources else 0
        yield Step(
            [(target, x) for source, target in pairs if source == rank != target],
            [(source, result) for source in sources if source != rank],
        )

    def _relay_barrier(self, x: None) -> Steps:
        return self._meet()
