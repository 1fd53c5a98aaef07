"""Immutable arrays: variables of a program, and concrete data."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gradmesh.errors import LayoutError, SpoiledArray
from gradmesh.ir.types import ArrayType, DType, NDArray, Shape
from gradmesh.layout import UNPLACED, Layout, box_slices

if TYPE_CHECKING:
    from gradmesh.ir.builder import Builder
    from gradmesh.ir.program import Equation


class Value:
    """An immutable array, symbolic or concrete. Values compare by identity."""

    __slots__ = ("type",)
    type: ArrayType

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    def with_fixed_shape(self) -> Value:
        """The value as a program can hold it."""
        return self


Values = Sequence[Value]


class Var(Value):
    """A symbolic value. `known` is what it stands for, where the trace also runs the code."""

    __slots__ = ("builder", "equation", "known")

    def __init__(self, type: ArrayType, builder: Builder, known: Value | None = None) -> None:
        self.type = type
        self.builder = builder
        self.known = known
        self.equation: Equation | None = None


class Constant(Value):
    """Concrete data with a layout, which nobody writes to.

    Devices of one process share memory, so the data is held either whole, with each shard a view
    of it, or as one shard per local device.
    """

    __slots__ = ("__weakref__", "_shards", "_whole", "layout")

    def __init__(
        self,
        type: ArrayType,
        layout: Layout,
        whole: Any = None,
        shards: Sequence[NDArray] | None = None,
    ) -> None:
        self.type = type
        self.layout = layout
        self._whole = whole
        self._shards = shards

    def settled(self) -> Constant:
        """The value itself, once any call that computes it has ended."""
        return self

    @staticmethod
    def of(array: NDArray, layout: Layout = UNPLACED) -> Constant:
        """Wrap an array that the caller gives up."""
        return Constant(ArrayType(array.shape, array.dtype), layout, array)

    def whole(self) -> NDArray:
        """The whole value. This never talks to another process."""
        shards = self._shards
        if shards is not None and self._whole is None:
            self._whole = self._assemble(shards)
            self._shards = None
        whole: NDArray = self._whole
        return whole

    def shards(self) -> Sequence[NDArray]:
        """One array for each local device, in id order."""
        shards = self._shards
        if shards is not None:
            return shards
        return [
            self._whole[(*box_slices(self.layout.box(self.shape, device)), ...)]
            for device in self.layout.mesh.local_device_ids
        ]

    def _assemble(self, shards: Sequence[NDArray]) -> NDArray:
        if shards[0].shape == self.shape:
            return shards[0]
        devices = self.layout.mesh.local_device_ids
        pieces = {self.layout.box(self.shape, d): s for d, s in zip(devices, shards, strict=True)}
        if sum(piece.size for piece in pieces.values()) < self.type.size:
            raise LayoutError(
                f"other processes hold parts of this array ({self.layout}); in every process, "
                "call gm.relayout(x, gm.Layout([], mesh)) first"
            )
        whole = np.empty(self.shape, self.dtype)
        for box, piece in pieces.items():
            whole[box_slices(box)] = piece
        return whole


class Spoiled(Constant):
    """What a failed call leaves in the arrays that it was writing. Reading it raises."""

    __slots__ = ("_cause",)

    def __init__(self, like: Constant, cause: str) -> None:
        super().__init__(like.type, like.layout)
        self._cause = cause

    def whole(self) -> NDArray:
        raise SpoiledArray(
            f"this array lost its values when {self._cause} after it had begun to overwrite its "
            "arrays; load a checkpoint, or assign all of it with x[...] = values"
        )

    def shards(self) -> Sequence[NDArray]:
        return [self.whole()]


class Literal(Constant):
    """A scalar that is part of a program's text. Equal bits make equal literals."""

    __slots__ = ("_key",)

    def __init__(self, scalar: NDArray) -> None:
        super().__init__(ArrayType((), scalar.dtype), UNPLACED, scalar)
        self._key = (scalar.dtype, scalar.tobytes())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def literal(number: Any, dtype: DType) -> Literal:
    return Literal(np.array(number, dtype))
