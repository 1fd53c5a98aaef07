"""The record that defines a primitive operation."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from gradmesh.errors import TraceError
from gradmesh.ir.builder import bind
from gradmesh.ir.program import Program, Value
from gradmesh.ir.types import ArrayType, NDArray, Shape
from gradmesh.layout import Interval, Layout, Mesh

# A tangent or cotangent. None is a zero that costs nothing.
Tangent = Value | None
# A term of a cotangent, summed over any axes that its operand was broadcast along; or a function
# that adds one to the running total, so that the transpose of a small read is a small write.
Contribution = Value | Callable[[Value], Value]
# The factor of each axis of one array. None marks an axis that must be whole.
Labels = Sequence[int | None]
Example = tuple["Primitive", Sequence[NDArray]]


@dataclass(frozen=True)
class Factors:
    """How an operation may be split, in the manner of einsum.

    Axes with the same factor are split alike. A factor that no result has is reduced: splitting
    it leaves each device a partial result, to be combined by `reduction`. Splitting a factor in
    `shifted` makes neighbours exchange data.
    """

    operands: Sequence[Labels]
    results: Sequence[Labels]
    reduction: str = "add"
    shifted: frozenset[int] = frozenset()


class Split(Protocol):
    """One device's view of how an axis is split. An unsplit axis has one piece."""

    @property
    def rank(self) -> int:
        """The piece that this device holds."""

    def cuts(self, length: int) -> Sequence[Interval]:
        """All pieces of an axis of this length."""

    def fetch(
        self, shard: Value, axis: int, have: Sequence[Interval], want: Sequence[Interval]
    ) -> Value:
        """Exchange intervals: piece `p` holds `have[p]` of an axis and gets `want[p]`."""


@dataclass(frozen=True)
class Site:
    """Where one device's part of an operation lies in the whole."""

    operand_types: Sequence[ArrayType]
    operand_splits: Sequence[Sequence[Split]]
    result_splits: Sequence[Sequence[Split]]
    result_shapes: Sequence[Shape]
    # Other devices do the same work, and must get the same bits.
    replicated: bool
    mesh: Mesh
    device_id: int

    def operand_interval(self, operand: int, axis: int) -> Interval:
        split = self.operand_splits[operand][axis]
        return split.cuts(self.operand_types[operand].shape[axis])[split.rank]


class Primitive:
    """An operation and its parameters. Subclasses are frozen dataclasses.

    A subclass is the whole definition: its type rule, its meaning in NumPy, how it splits, its
    derivative, and the examples from which its tests are generated.
    """

    # Cheap enough to compute again rather than to store on a tape.
    cheap: ClassVar[bool] = False
    # Each use makes a thing of its own, so that two are never merged.
    is_unique: ClassVar[bool] = False
    # Its result is its first operand with some elements changed, and may take that one's memory.
    updates_in_place: ClassVar[bool] = False
    # It has a meaning only on shards, and so none in NumPy.
    needs_devices: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def bodies(self) -> Sequence[Program]:
        """The programs nested in this operation."""
        return ()

    @property
    def has_effects(self) -> bool:
        """Whether it must run exactly once and in order, even if nothing reads its results."""
        return any(body.has_effects for body in self.bodies)

    def __call__(self, *operands: Value) -> Value:
        """Apply an operation that has one result."""
        return bind(self, *operands)[0]

    def infer(self, *types: Any, **_: Any) -> Sequence[ArrayType]:
        """The result types, given the operand types."""
        raise TypeError(f"{self.name} has no type rule")

    def accepts(self, *types: Any, **_: Any) -> bool:
        """For the verifier: whether operands meet the conditions that `infer` takes for granted."""
        return True

    def evaluate(self, *arrays: Any, **_: Any) -> Sequence[Any]:
        """The meaning in NumPy. Results may be views of operands; operands are left unchanged."""
        raise TypeError(f"{self.name} cannot run on its own")

    def rewrite(self, *operands: Any, **_: Any) -> Value | None:
        """A simpler way to the same bits, if the operands' definitions allow one."""
        return None

    def factors(self, *types: Any, **_: Any) -> Factors:
        """How it may be split. By default it needs whole operands."""
        return Factors(
            [[None] * type.ndim for type in types],
            [[None] * type.ndim for type in self.infer(*types)],
        )

    def fixed_layouts(self) -> tuple[Sequence[Layout], Sequence[Layout]] | None:
        """The layouts of its operands and results, if it names them instead of having factors."""
        return None

    def additive(self, *types: Any, **_: Any) -> Sequence[int]:
        """The operands whose pending sums may pass through, all together."""
        return ()

    def localize(self, site: Site, *shards: Value) -> Sequence[Value]:
        """Emit one device's part, given operands that are split as the factors say."""
        return bind(self, *shards)

    def differentiable(self, count: int) -> Sequence[int]:
        """Which of `count` operands can pass a derivative on, if they are inexact."""
        return range(count)

    def jvp(
        self, operands: Sequence[Value], results: Sequence[Value], tangents: Sequence[Tangent]
    ) -> Sequence[Tangent]:
        """The results' tangents. The rule must be linear in `tangents`."""
        raise TraceError(f"{self.name} has no derivative; use gm.stop_gradient on its input")

    def transpose(self, cotangent: Value, operands: Sequence[Value], position: int) -> Contribution:
        """What a linear use of the operation adds to the cotangent of one operand.

        Of the operands in which the use is linear, only the types may be read.
        """
        raise TraceError(f"{self.name} is not linear, so reverse mode cannot pass through it")

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        """Instances and operands that cover the operation, for the generated tests."""
        return iter(())
