"""A mesh's devices divided into groups, each with an order of ranks."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from gradmesh.errors import LayoutError
from gradmesh.layout.mesh import Mesh


@dataclass(frozen=True)
class Groups:
    """`is_regular` says that the groups are all the lines or planes along some dimensions."""

    mesh: Mesh
    members: tuple[tuple[int, ...], ...]
    is_regular: bool = True

    @staticmethod
    def whole(mesh: Mesh) -> Groups:
        return Groups(mesh, (tuple(range(mesh.size)),))

    @cached_property
    def _group_of(self) -> dict[int, tuple[int, ...]]:
        return {device: group for group in self.members for device in group}

    def of(self, device: int) -> tuple[int, ...]:
        return self._group_of[device]

    def rank(self, device: int) -> int:
        return self.ranks[device]

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        """Each device's position in its group."""
        found = {device: rank for group in self.members for rank, device in enumerate(group)}
        return tuple(found[device] for device in range(len(found)))

    @cached_property
    def numbers(self) -> tuple[int, ...]:
        """The position of each device's group."""
        found = {device: number for number, group in enumerate(self.members) for device in group}
        return tuple(found[device] for device in range(len(found)))

    @cached_property
    def dims(self) -> tuple[str, ...]:
        """The dimensions along which the members of some group differ."""
        coords = [[self.mesh.coords(device) for device in group] for group in self.members]
        return tuple(d for d in self.mesh.dims if any(c[d] != g[0][d] for g in coords for c in g))

    @cached_property
    def closed_dims(self) -> tuple[str, ...]:
        """The dimensions along which a step never leaves a group."""
        mesh, group_of = self.mesh, self._group_of
        starts = {d: [mesh.device_id(mesh.coords(n) | {d: 0}) for n in group_of] for d in self.dims}
        return tuple(
            name
            for name, firsts in starts.items()
            if all(
                group_of[first] is own for first, own in zip(firsts, group_of.values(), strict=True)
            )
        )

    def local_teams(self) -> Groups:
        """The members that are in this process, by their positions among its devices."""
        return self if self.mesh.is_local else _local_teams(self, self.mesh.local_device_ids)

    def along(self, dims: Sequence[str]) -> Groups:
        """Each group divided so that members differ only along `dims`, major first."""
        for name in dims:
            if not isinstance(name, str) or name not in self.mesh.dims or dims.count(name) > 1:
                raise LayoutError(
                    f"along needs distinct dimensions among {list(self.mesh.dims)}, got {dims}"
                )
        return _along(self, tuple(dims))

    def split(self, ranks: Iterable[Iterable[int]]) -> Groups:
        """Each group divided by lists of its ranks."""
        parts = [list(map(operator.index, part)) for part in ranks]
        for size in {len(group) for group in self.members}:
            if sorted(rank for part in parts for rank in part) != list(range(size)):
                raise ValueError(f"split needs each of the ranks 0 to {size - 1} once, got {parts}")
        members = [tuple(group[rank] for rank in part) for group in self.members for part in parts]
        return Groups(self.mesh, tuple(filter(None, members)), is_regular=False)


@lru_cache(maxsize=1024)
def teams_of(group: tuple[int, ...], share: int) -> dict[int, tuple[int, ...]]:
    """The members in each process of `share` devices, in the order of their first ranks."""
    teams: dict[int, list[int]] = {}
    for member in group:
        teams.setdefault(member // share, []).append(member)
    return {process: tuple(team) for process, team in teams.items()}


@lru_cache(maxsize=256)
def _local_teams(groups: Groups, ids: tuple[int, ...]) -> Groups:
    first, last = ids[0], ids[-1]
    teams = [tuple(d - first for d in group if first <= d <= last) for group in groups.members]
    return Groups(groups.mesh, tuple(filter(None, teams)), is_regular=False)


@lru_cache(maxsize=256)
def _along(groups: Groups, dims: tuple[str, ...]) -> Groups:
    mesh, others = groups.mesh, tuple(name for name in groups.mesh.dims if name not in dims)
    parts: dict[tuple[int, int], list[int]] = {}
    for group in groups.members:
        for device in sorted(group, key=mesh.ranks(dims).__getitem__):
            parts.setdefault((group[0], mesh.ranks(others)[device]), []).append(device)
    return Groups(mesh, tuple(map(tuple, parts.values())), groups.is_regular)
