"""What `vmap` asks of all its lanes at once, where they disagree about a loop or branch.

Lanes are independent, so any group of them can ask among themselves and get the same results in the
end. These two therefore mean something only together: each device answers for its own lanes, and
devices may get different answers. Where that would keep them from meeting in a collective,
`across_devices` replaces them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradmesh.ir import ArrayType, NDArray, Value, Values
from gradmesh.ir.primitive import Factors, Primitive, Site
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.boxes import row
from gradmesh.primitives.arrays.elementwise import StopGradient
from gradmesh.primitives.arrays.movement import Iota, full
from gradmesh.primitives.arrays.reduction import reduce


class AmongLanes(Primitive):
    """Its first operand says which lanes are chosen. Its result has no axis of lanes."""

    cheap = True
    # In place of a reduction: each device keeps its own answer.
    OWN = "own"

    def across_devices(self, *operands: Value) -> Value:
        """The same from ordinary operations, which take all lanes into account."""
        raise TypeError(f"{self.name} has no ordinary form")

    def infer(self, *types: ArrayType) -> Sequence[ArrayType]:
        return [types[-1].with_shape(types[-1].shape[1:])]

    def factors(self, *types: ArrayType) -> Factors:
        axes = [range(type.ndim) for type in types]
        return Factors(axes, [axes[-1][1:]], reduction=self.OWN)

    def localize(self, site: Site, *shards: Value) -> Values:
        if not shards[0].shape[0]:
            return [full(self.infer(shards[-1].type)[0], 0)]
        return [self.across_devices(*shards)]

    def differentiable(self, count: int) -> Sequence[int]:
        return ()


@dataclass(frozen=True)
class AnyLane(AmongLanes):
    """Whether some lane is chosen."""

    def across_devices(self, *operands: Value) -> Value:
        return reduce("maximum", operands[0], [0])

    def evaluate(self, chosen: NDArray) -> Sequence[NDArray]:
        return [np.asarray(chosen.any())]


@dataclass(frozen=True)
class ChosenRow(AmongLanes):
    """`(chosen, x)` to the row of `x` of the last chosen lane, with no derivative."""

    def across_devices(self, *operands: Value) -> Value:
        chosen, x = operands
        last = reduce("maximum", scalar.where(chosen, Iota(chosen.shape[0])(), 0), [0])
        return StopGradient()(row(x, last))

    def evaluate(self, chosen: NDArray, x: NDArray) -> Sequence[NDArray]:
        return [x[np.flatnonzero(chosen).max(initial=0), ...]]
