"""The record that defines a primitive operation."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from gradmesh.errors import TraceError
from gradmesh.ir.builder import bind
from gradmesh.ir.program import Program
from gradmesh.ir.types import ArrayType, NDArray, Shape
from gradmesh.ir.values import Value, Values
from gradmesh.layout import Interval, Layout, Mesh
from gradmesh.layout.groups import Groups

# A tangent or cotangent. None is a zero that costs nothing.
Tangent = Value | None
Tangents = Sequence[Tangent]
# A term of a cotangent, summed over any axes that its operand was broadcast along; or a function
# that adds one to the running total, so that the transpose of a small read is a small write.
Contribution = Value | Callable[[Value], Value]
# The factor of each axis of one array. None marks an axis that must be whole.
Labels = Sequence[int | None]
Example = tuple["Primitive", Sequence[NDArray]]


class Lane(NamedTuple):
    """A value under `vmap`, and whether its first axis is the batch."""

    value: Value
    batched: bool


# Results under `vmap`, which are batched unless they are lanes that say otherwise.
Batched = Sequence[Lane | Value] | None


@dataclass(frozen=True)
class Factors:
    """How an operation may be split, in the manner of einsum.

    Axes with the same factor are split alike. A factor that a result lacks is reduced in it:
    splitting it leaves each device a partial result, to be combined by `reduction`. Splitting a
    factor in `shifted` makes neighbours exchange data.
    """

    operands: Sequence[Labels]
    results: Sequence[Labels]
    reduction: str = "add"
    shifted: frozenset[int] = frozenset()


class Member(Protocol):
    """The device whose program is being written, which other devices may come to share."""

    mesh: Mesh
    # The device that stands for the others in a collective's parameters.
    first: int

    def own[T: Hashable](self, find: Callable[[int], T]) -> T:
        """`find(device id)`. Devices for which that differs get different programs."""

    def number(self, find: Callable[[int], int]) -> Value:
        """`find(device id)` as a scalar. Devices for which that differs may share a program."""

    def collect(self, op: Any, x: Value, groups: Groups | None = None) -> Value:
        """Emit a reduction or a gather. Its groups are those along its dimensions, or `groups`."""

    def from_first(self, x: Value | None, type: ArrayType) -> Value:
        """The array that the mesh's first device gives."""

    def perform(self, op: Any, operands: Values) -> Value:
        """Emit this device's version of an operation of `per_device`."""


class Split(Protocol):
    """One device's view of how an axis is split. An unsplit axis has one piece."""

    def own[T: Hashable](self, options: Sequence[T]) -> T:
        """This device's of one option for each piece. See `Member.own`."""

    def number(self, options: Sequence[int]) -> Value:
        """This device's of one integer for each piece. See `Member.number`."""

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
    device: Member
    # Operations on the same operands share this, so that a halo that several need moves once.
    fetched: dict[Hashable, Value]

    def operand_interval(self, operand: int, axis: int) -> Interval:
        split = self.operand_splits[operand][axis]
        return split.own(split.cuts(self.operand_types[operand].shape[axis]))

    def operand_start(self, operand: int, axis: int) -> Value:
        """Where the shard starts. Unlike `operand_interval`, this lets devices share a program."""
        split = self.operand_splits[operand][axis]
        return split.number([a for a, _ in split.cuts(self.operand_types[operand].shape[axis])])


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
    # Each element of its result depends on the matching elements of its operands alone.
    is_elementwise: ClassVar[bool] = False
    # It raises for some values, so all replicas must run all of it.
    checks_values: ClassVar[bool] = False
    # It returns its first operand, and does no work.
    is_identity: ClassVar[bool] = False
    # Whatever its operands, it is worth taking out of a loop. See `may_hoist`.
    hoists: ClassVar[bool] = False
    # It only repeats or scales elements, so a cotangent's mask can wait until after its transpose.
    passes_masks: ClassVar[bool] = False
    # Its first operand is a table, of which its second names the few elements to read.
    reads_table: ClassVar[bool] = False
    # It widens operands of 16 bits itself, so they may reach it as they are stored.
    reads_halves: ClassVar[bool] = False
    # NumPy's work on each byte, against an addition's. At 0, eager code does not divide it.
    eager_work: ClassVar[int] = 0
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

    @property
    def ufunc(self) -> np.ufunc | None:
        """Its meaning, if that can write straight into a given array."""
        return None

    @property
    def selects(self) -> bool:
        """Whether it gives its second operand where its first holds, and elsewhere its third."""
        return False

    @property
    def keeps_zeros(self) -> bool:
        """Whether its transpose maps zeros to zeros, whatever its other operands hold."""
        return False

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

    def arithmetic(self, *types: Any, **_: Any) -> int:
        """Its multiplications, if machine code is so much faster that eager code should compile."""
        return 0

    def is_view(self, *types: Any, **_: Any) -> bool:
        """Whether `evaluate` takes no time, since it gives a view."""
        return False

    def element_reads(self, x: ArrayType, made: int, wanted: int) -> int:
        """How many elements of an operand are read, to read `wanted` of the `made` elements."""
        return made if self.is_elementwise or self.reads_table else x.size

    def may_hoist(self, *types: Any, **_: Any) -> bool:
        """Whether it can run before a loop that may never start, with no more memory."""
        return self.hoists

    def hoisted(self, starts: Value, *operands: Value) -> Values:
        """Emit it before a loop. It must not fail unless that `starts`."""
        return bind(self, *operands)

    def vmap(self, size: int, *operands: Any) -> Batched:
        """Emit it for `size` lanes. With None, `vmap` goes by its factors, or else loops."""
        return None

    def for_replicas(self) -> Primitive:
        """The operation as several devices run it, if all must get the same bits."""
        return self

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

    def localize(self, site: Site, *shards: Value) -> Values:
        """Emit one device's part, given operands that are split as the factors say."""
        return bind(self.for_replicas() if site.replicated else self, *shards)

    def differentiable(self, count: int) -> Sequence[int]:
        """Which of `count` operands can pass a derivative on, if they are inexact."""
        return range(count)

    def jvp(self, operands: Values, results: Values, tangents: Tangents) -> Tangents:
        """The results' tangents. The rule must be linear in `tangents`."""
        raise TraceError(f"{self.name} has no derivative; use gm.stop_gradient on its input")

    def transpose(self, cotangent: Value, operands: Values, position: int) -> Contribution:
        """What a linear use of the operation adds to the cotangent of one operand.

        Of the operands in which the use is linear, only the types may be read.
        """
        raise TraceError(f"{self.name} is not linear, so reverse mode cannot pass through it")

    @classmethod
    def examples(cls, rng: np.random.Generator) -> Iterator[Example]:
        """Instances and operands that cover the operation, for the generated tests."""
        return iter(())
