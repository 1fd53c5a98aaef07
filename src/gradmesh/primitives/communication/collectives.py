"""Communication in one device's program.

All devices of a mesh reach the same collectives in the same order, even those with nothing to
send, so none of these is ever dropped or merged by one device alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from gradmesh.ir import ArrayType, Primitive


@dataclass(frozen=True)
class Communication(Primitive):
    """`timeout` is in seconds, where it is not the mesh's."""

    timeout: float | None = field(default=None, kw_only=True)

    @property
    def has_effects(self) -> bool:
        return True


@dataclass(frozen=True)
class Collective(Communication):
    """An operation among `group`, the device ids in rank order, which lie along `dims`."""

    kind: ClassVar[str]
    dims: tuple[str, ...]
    group: tuple[int, ...]

    def nbytes(self, *types: ArrayType) -> int:
        """The larger of what this device puts in and gets out."""
        return max(sum(t.nbytes for t in side) for side in (types, self.infer(*types)))


def resized(type: ArrayType, axis: int, length: int) -> ArrayType:
    return type.with_shape((*type.shape[:axis], length, *type.shape[axis + 1 :]))


@dataclass(frozen=True)
class AllReduce(Collective):
    """Every rank gets the combination of all operands, taken in rank order."""

    kind = "all_reduce"
    op: str
    algorithm: str = "auto"

    def infer(self, x: ArrayType) -> Sequence[ArrayType]:
        return [x]


@dataclass(frozen=True)
class ReduceScatter(Collective):
    """Rank `r` gets the next `lengths[r]` positions along `axis` of the combination."""

    kind = "reduce_scatter"
    op: str
    axis: int
    lengths: tuple[int, ...]
    rank: int

    def infer(self, x: ArrayType) -> Sequence[ArrayType]:
        return [resized(x, self.axis, self.lengths[self.rank])]


@dataclass(frozen=True)
class AllGather(Collective):
    """Concatenate along `axis`, where rank `r` has `lengths[r]` positions."""

    kind = "all_gather"
    axis: int
    lengths: tuple[int, ...]

    def infer(self, x: ArrayType) -> Sequence[ArrayType]:
        return [resized(x, self.axis, sum(self.lengths))]


@dataclass(frozen=True)
class Exchange(Collective):
    """Send each operand to one device of `targets`, and receive one array from each source.

    With a `root`, that device sends one array to all the others.
    """

    kind = "exchange"
    targets: tuple[int, ...]
    sources: tuple[int, ...]
    received: tuple[ArrayType, ...]
    root: int | None = None

    def infer(self, *types: ArrayType) -> Sequence[ArrayType]:
        return self.received


# From this many bytes, an all-reduce among three or more gains more by dividing its work than a
# second step costs: a barrier, or a round of messages that Python drives.
DIVIDED_BYTES = {"threads": 1 << 15, "python": 1 << 19}


def divides(nbytes: int, algorithm: str, members: int, between: str) -> bool:
    """Whether an all-reduce takes two steps, in which each member reduces only its own part."""
    if algorithm != "auto":
        return algorithm == "bandwidth"
    if members > 2:
        return nbytes >= DIVIDED_BYTES[between]
    # Two move the same bytes either way, and only NumPy's sum outgrows the caches for it.
    return between == "python" and nbytes >= 64 * DIVIDED_BYTES[between]
