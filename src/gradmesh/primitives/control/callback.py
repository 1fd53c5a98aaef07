"""Calling Python from a running program."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gradmesh.ir import ArrayType, NDArray, Primitive, Site, Value, Values, bind
from gradmesh.primitives.communication.collectives import Exchange


@dataclass(frozen=True)
class Callback(Primitive):
    """`function(*whole operands)`, which returns arrays of the types `results`.

    The first device of each process makes the call. The others hold a `Callback` with no function
    and no operands, so that all devices agree on which loops have effects.
    """

    function: Callable[..., Sequence[NDArray]] | None = field(repr=False)
    results: tuple[ArrayType, ...] = ()

    @property
    def name(self) -> str:
        return "callback"

    @property
    def has_effects(self) -> bool:
        return True

    def infer(self, *types: ArrayType) -> Sequence[ArrayType]:
        return self.results

    def evaluate(self, *arrays: NDArray) -> Sequence[NDArray]:
        # The operands may be a program's own memory, which the function must not keep or change.
        return self.function(*[array.copy() for array in arrays]) if self.function else ()

    def localize(self, site: Site, *shards: Value) -> Values:
        calls = site.device_id % len(site.mesh.local_device_ids) == 0
        results = bind(self, *shards) if calls else bind(Callback(None))
        if site.mesh.size == 1:
            return results
        # Replicas must hold the same bits, whatever each process's function returns.
        dims, group = tuple(site.mesh.dims), tuple(range(site.mesh.size))
        if site.device_id:
            return [Exchange(dims, group, (), (0,), (type,))() for type in self.results]
        for result in results:
            bind(Exchange(dims, group, group[1:], (), ()), *[result] * len(group[1:]))
        return results
