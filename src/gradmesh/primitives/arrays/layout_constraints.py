"""Identities that ask for a layout. Propagation gives them their effect."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gradmesh.ir import ArrayType, Batched, Lane, NDArray, Site, Value, Values
from gradmesh.layout import Layout
from gradmesh.primitives.base import LinearInFirst


class Constraint(LinearInFirst):
    """Returns its first operand. Gradients get their layouts at the end, not at each of these."""

    cheap = hoists = is_identity = passes_masks = True

    def infer(self, *types: ArrayType) -> Sequence[ArrayType]:
        return types[:1]

    def evaluate(self, *arrays: NDArray) -> Sequence[NDArray]:
        return arrays[:1]

    def localize(self, site: Site, *shards: Value) -> Values:
        return shards[:1]

    def transpose(self, cotangent: Value, operands: Values, position: int) -> Value:
        return cotangent


@dataclass(frozen=True)
class Relayout(Constraint):
    """Give the operand this layout."""

    layout: Layout
    # Equal layouts may differ in their timeouts, which must not share a cached plan.
    _key: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_key", self.layout.key)

    def infer(self, *types: ArrayType) -> Sequence[ArrayType]:
        self.layout.axes(types[0].ndim)
        return types

    def vmap(self, size: int, x: Lane) -> Batched:
        return [Relayout(Layout([None, *self.layout.specs], self.layout.mesh))(x.value)]

    def fixed_layouts(self) -> tuple[Sequence[Layout], Sequence[Layout]]:
        return [self.layout], [self.layout]


@dataclass(frozen=True)
class Transfer(Relayout):
    """A move from `source`, a layout on another mesh, to which the cotangent returns."""

    source: Layout

    def transpose(self, cotangent: Value, operands: Values, position: int) -> Value:
        return Transfer(self.source, self.layout)(cotangent)


@dataclass(frozen=True)
class LayoutLike(Constraint):
    """`(x, model)` to `x` in the layout of `model`, whose values are not read.

    With `optional`, a model that was given no layout leaves `x` as it is.
    """

    optional: bool = False

    def vmap(self, size: int, x: Lane, model: Lane) -> Batched:
        return [self(x.value, model.value)] if x.batched and model.batched else [x]
