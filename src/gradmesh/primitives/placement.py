"""Identities that ask for a layout. Propagation gives them their effect."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from gradmesh.ir import ArrayType, NDArray, Primitive, Site, Tangent, Value
from gradmesh.layout import Layout


class Constraint(Primitive):
    """Returns its first operand. Gradients get their layouts at the end, not at each of these."""

    cheap = True

    def infer(self, *types: ArrayType) -> Sequence[ArrayType]:
        return types[:1]

    def evaluate(self, *arrays: NDArray) -> Sequence[NDArray]:
        return arrays[:1]

    def localize(self, site: Site, *shards: Value) -> Sequence[Value]:
        return shards[:1]

    def differentiable(self, count: int) -> Sequence[int]:
        return (0,)

    def jvp(
        self, operands: Sequence[Value], results: Sequence[Value], tangents: Sequence[Tangent]
    ) -> Sequence[Tangent]:
        return [tangents[0] and self(tangents[0], *operands[1:])]

    def transpose(self, cotangent: Value, operands: Sequence[Value], position: int) -> Value:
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

    def fixed_layouts(self) -> tuple[Sequence[Layout], Sequence[Layout]]:
        return [self.layout], [self.layout]


@dataclass(frozen=True)
class Transfer(Relayout):
    """A move from `source`, a layout on another mesh, to which the cotangent returns."""

    source: Layout

    def transpose(self, cotangent: Value, operands: Sequence[Value], position: int) -> Value:
        return Transfer(self.source, self.layout)(cotangent)


@dataclass(frozen=True)
class LayoutLike(Constraint):
    """`(x, model)` to `x` in the layout of `model`, whose values are not read.

    With `optional`, a model that was given no layout leaves `x` as it is.
    """

    optional: bool = False
