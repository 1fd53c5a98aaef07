"""What code on one device uses to talk to the others."""

import operator
from collections.abc import Hashable, Iterable
from typing import Any, Protocol, TypedDict, Unpack

import numpy as np

from gradmesh.api.array import ArrayLike
from gradmesh.api.operands import as_axis
from gradmesh.layout import cut
from gradmesh.layout.groups import Groups
from gradmesh.runtime.numpy_collectives import REDUCTIONS, CollectiveCall

ALGORITHMS = ("auto", "latency", "bandwidth")


class Options(TypedDict, total=False):
    """What every collective takes.

    Attributes:
        timeout: Seconds to wait for the other ranks: the mesh's by default, `math.inf` for ever.
        algorithm: For an all-reduce, `"latency"` takes one step and `"bandwidth"` two that move
            less; `"auto"` chooses by size. The other collectives always move the least they can.
        key: Under `run`, a string, number or tuple that matches calls by name, not by order.
        wait: Under `run`, `False` returns a future with `result()` at once.
    """

    timeout: float | None
    algorithm: str
    key: Hashable
    wait: bool


class Device(Protocol):
    """One device's side of `run`, or that of several in `per_device`."""

    def number(self, find: Any, groups: Groups, static: bool = False) -> Any:
        """`find(device id)` for this device. Unless it is `static`, that may be a traced scalar."""

    def perform(self, groups: Groups, call: CollectiveCall, x: ArrayLike, options: Options) -> Any:
        """Take part in a collective."""


class Communicator:
    """A device's place in a group of devices. Each collective takes the keywords of `Options`."""

    def __init__(self, device: Device, groups: Groups) -> None:
        self._device, self._groups = device, groups

    def __repr__(self) -> str:
        return f"Communicator(rank={self.rank}, size={self.size})"

    @property
    def rank(self) -> Any:
        """The position in the group: an `int` under `run`, a traced scalar under `per_device`."""
        return self._device.number(self._groups.rank, self._groups)

    @property
    def size(self) -> int:
        """The number of devices in the group."""
        size: int = self._device.number(lambda d: len(self._groups.of(d)), self._groups, True)
        return size

    def bounds(self, n: int) -> tuple[Any, Any]:
        """The start and stop of this rank's cut of an axis of length `n`."""
        groups = self._groups
        if operator.index(n) < 0:
            raise ValueError(f"bounds needs a length that is not negative, got {n}")

        def bound(end: int) -> Any:
            return self._device.number(
                lambda d: cut(n, len(groups.of(d)), groups.rank(d))[end], groups
            )

        return bound(0), bound(1)

    def along(self, *mesh_dims: str) -> Communicator:
        """The members that differ from this one only along these dimensions, major first."""
        return Communicator(self._device, self._groups.along(mesh_dims))

    def split(self, groups: Iterable[Iterable[int]]) -> Communicator:
        """This rank's sub-group. `groups` lists every rank once, in the order of the new ranks."""
        return Communicator(self._device, self._groups.split(groups))

    def all_reduce(self, x: ArrayLike, op: str = "sum", **options: Unpack[Options]) -> Any:
        """The `sum`, `prod`, `min`, `max` or `mean` of all ranks' arrays, element by element."""
        return self._perform(CollectiveCall("all_reduce", _reduction(op)), x, options)

    def reduce_scatter(
        self, x: ArrayLike, op: str = "sum", axis: int = 0, **options: Unpack[Options]
    ) -> Any:
        """This rank's cut, along `axis`, of what `all_reduce` would give."""
        return self._perform(
            CollectiveCall("reduce_scatter", _reduction(op), _axis(axis, x)), x, options
        )

    def all_gather(self, x: ArrayLike, axis: int = 0, **options: Unpack[Options]) -> Any:
        """All ranks' arrays joined along `axis`, on which their lengths may differ."""
        return self._perform(CollectiveCall("all_gather", axis=_axis(axis, x)), x, options)

    def all_to_all(
        self, x: ArrayLike, split_axis: int = 0, concat_axis: int = 0, **options: Unpack[Options]
    ) -> Any:
        """Send cut `j` of `split_axis` to rank `j`, and join what comes along `concat_axis`."""
        call = CollectiveCall(
            "all_to_all", split_axis=_axis(split_axis, x), concat_axis=_axis(concat_axis, x)
        )
        return self._perform(call, x, options)

    def broadcast(self, x: ArrayLike = None, root: int = 0, **options: Unpack[Options]) -> Any:
        """The root's array. Under `run`, the other ranks may pass `None`."""
        return self._perform(
            CollectiveCall("broadcast", root=self._rank("broadcast", root)), x, options
        )

    def permute(
        self, x: ArrayLike, pairs: Iterable[tuple[int, int]], **options: Unpack[Options]
    ) -> Any:
        """What `pairs` of (source, destination) send to this rank, or zeros if nothing."""
        routes = sorted((self._rank("permute", a), self._rank("permute", b)) for a, b in pairs)
        if len({target for _, target in routes}) < len(routes):
            raise ValueError(f"permute needs at most one source for each destination, got {routes}")
        return self._perform(CollectiveCall("permute", pairs=tuple(routes)), x, options)

    def barrier(self, **options: Unpack[Options]) -> Any:
        """Wait until all ranks have come this far."""
        return self._perform(CollectiveCall("barrier"), None, options)

    def _rank(self, what: str, rank: int) -> int:
        if not 0 <= operator.index(rank) < self.size:
            raise ValueError(f"{what} needs ranks from 0 to {self.size - 1}, got {rank}")
        return operator.index(rank)

    def _perform(self, call: CollectiveCall, x: ArrayLike, options: Options) -> Any:
        if x is None and call.kind not in ("broadcast", "barrier"):
            raise TypeError(f"{call.kind} needs an array on every rank, got None")
        if options:
            _check(call, options)
            call = call._replace(algorithm=options.get("algorithm", "auto"))
        return self._device.perform(self._groups, call, x, options)


def _check(call: CollectiveCall, options: Options) -> None:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"{call.kind} takes {list(Options.__annotations__)}, got {sorted(unknown)}")
    if (algorithm := options.get("algorithm", "auto")) not in ALGORITHMS:
        raise ValueError(f"{call.kind} needs an algorithm among {ALGORITHMS}, got {algorithm!r}")
    if (timeout := options.get("timeout")) is not None and not timeout > 0:
        raise ValueError(f"{call.kind} needs a positive timeout in seconds, got {timeout!r}")


def _reduction(op: str) -> str:
    if not isinstance(op, str) or op not in REDUCTIONS:
        raise ValueError(f"a collective needs an op among {list(REDUCTIONS)}, got {op!r}")
    return op


def _axis(axis: int, x: ArrayLike) -> int:
    return as_axis(axis, np.ndim(x))
