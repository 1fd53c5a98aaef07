"""Calling Python from a running program."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gradmesh.ir import ArrayType, NDArray, Primitive, Site, Value, Values, bind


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
        device = site.device
        calls = device.own(lambda id: id % len(device.mesh.local_device_ids) == 0)
        results = bind(self, *shards) if calls else bind(Callback(None))
        if device.mesh.size == 1:
            return results
        # Replicas must hold the same bits, whatever each process's function returns.
        given = results if device.own(lambda id: id == 0) else [None] * len(self.results)
        return list(map(device.from_first, given, self.results))
