"""Stages that join elements into batches: stacked, padded, bucketed by length or collated."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gradmesh.api import tree
from gradmesh.data.blocks import (
    Block,
    Positions,
    as_arrays,
    detached,
    joined,
    stack_leaves,
    stack_rows,
    stacked,
)
from gradmesh.data.spec import Spec
from gradmesh.data.stage import Epoch, Rows, Stage, Transformation
from gradmesh.ir import NDArray

Join = Callable[[Block], Any]


def collated(collate: Callable[[list[Any]], Any]) -> Join:
    return lambda block: as_arrays(collate(list(block)), "batch")


class Padding:
    """Stacks rows of different shapes, filling up the end of each axis.

    A field's first axis grows to the next of `lengths`, or beyond them to a multiple of the last.
    """

    def __init__(self, fills: Any, lengths: Sequence[int]) -> None:
        values, structure = tree.flatten(fills)
        if not values or not all(isinstance(x, str) or np.isscalar(x) for x in values):
            raise TypeError(f"pad needs a fill value, or a dict of them by field, got {fills!r}")
        self._fills = dict(zip(tree.paths(structure, "row"), values, strict=True))
        self._lengths = lengths

    def _owner(self, field: str) -> str | None:
        """The entry of `fills` that covers a field."""
        return next((x for x in self._fills if f"{field}.".startswith((f"{x}.", f"{x}["))), None)

    def __call__(self, block: Block) -> Any:
        fields: list[str] = []

        def stack(values: Sequence[Any], field: str) -> NDArray:
            fields.append(field)
            owner = self._owner(field)
            if owner is None or not any(map(_has_axes, values)):
                return stack_leaves(values, field)
            return self._padded(values, self._fills[owner], field)

        batch = stack_rows(list(block), "row", stack)
        if unknown := self._fills.keys() - set(map(self._owner, fields)):
            raise ValueError(f"pad names {min(unknown)}, but the fields are {', '.join(fields)}")
        return batch

    def length_of(self, row: Any) -> int:
        """The length of the row's longest padded field."""
        lengths = [0]

        def measure(values: Sequence[Any], field: str) -> None:
            if self._owner(field) and _has_axes(values[0]):
                lengths.append(len(values[0]))

        stack_rows([row], "row", measure)
        return max(lengths)

    def _padded(self, values: Sequence[Any], fill: Any, field: str) -> NDArray:
        # A missing or empty list is all padding, and says nothing about the dtype.
        arrays = {
            number: x if isinstance(x, np.ndarray) else stack_leaves([x], field)[0, ...]
            for number, x in enumerate(values)
            if x is not None and not (isinstance(x, list) and not x)
        }
        shapes = {x.shape for x in arrays.values()} or {(0,)}
        if len(set(map(len, shapes))) > 1:
            raise ValueError(
                f"pad needs one number of axes, but {field} has the shapes {min(shapes, key=len)} "
                f"and {max(shapes, key=len)}"
            )
        longest, *rest = map(max, zip(*shapes, strict=True))
        last = self._lengths[-1]
        length = next((n for n in self._lengths if n >= longest), -(-longest // last) * last)
        dtype = np.result_type(*{x.dtype for x in arrays.values()} or [np.asarray(fill).dtype])
        if dtype.kind in "OU":
            dtype, fill = np.dtype(object), fill if isinstance(fill, str) else ""
        elif isinstance(fill, str) or (dtype.kind in "biu" and not _holds(dtype, fill)):
            raise ValueError(f"pad cannot fill {field}, which is {dtype}, with {fill!r}")
        batch = np.full((len(values), length, *rest), fill, dtype)
        for number, x in arrays.items():
            batch[number][tuple(map(slice, x.shape))] = x
        return batch


def _has_axes(value: Any) -> bool:
    return isinstance(value, list) or getattr(value, "ndim", 0) > 0


def _holds(dtype: Any, fill: Any) -> bool:
    return math.isfinite(fill) and bool(np.asarray(fill).astype(dtype).item() == fill)


def _varying(spec: Any, rows: int | None) -> Any:
    """The spec of batches whose lengths depend on their rows."""
    return tree.map(lambda x: Spec((rows, *[None] * len(x.shape))[: len(x.shape)], x.dtype), spec)


class Batch(Transformation):
    def __init__(
        self, parent: Stage, length: int, drop_remainder: bool, join: Join = stacked
    ) -> None:
        super().__init__(parent)
        if isinstance(parent.size, int):
            self.size = parent.size // length if drop_remainder else -(-parent.size // length)
        self.is_batched, self.cost = True, parent.cost * length if join is stacked else math.inf
        self._length = length
        self._drop_remainder = drop_remainder
        self._join = join

    def _span(self, position: int) -> range:
        start = position * self._length
        return range(start, int(min(start + self._length, self.parent.size or 0)))

    def rows_of(self, epoch: Epoch, position: int) -> Rows | None:
        # How a row is padded or collated depends on the batch's other rows.
        is_separable = self.is_indexed and self._join is stacked
        return Rows(self.parent, epoch, self._span(position)) if is_separable else None

    def read(self, epoch: Epoch, positions: Positions) -> Block:
        return [self._join(self.parent.read(epoch, self._span(int(p)))) for p in positions]

    def blocks(self, epoch: Epoch, start: int) -> Iterator[Block]:
        if not self.is_indexed:
            return self._gathered(self.parent.blocks(epoch, start * self._length))
        positions = (
            range(start, self.size) if isinstance(self.size, int) else itertools.count(start)
        )
        return ([self._join(self.parent.read(epoch, self._span(p)))] for p in positions)

    def _gathered(self, blocks: Iterator[Block]) -> Iterator[Block]:
        parts: list[Block] = []
        missing = self._length
        for block in blocks:
            used, count = 0, len(block)
            while count - used >= missing:
                yield [self._join(joined([*parts, block[used : used + missing]]))]
                parts, used, missing = [], used + missing, self._length
            if used < count:
                parts.append(block[used:])
                missing -= count - used
        if parts and not self._drop_remainder:
            yield [self._join(joined(parts))]

    def spec(self) -> Any:
        length = self._length if self._drop_remainder else None
        if self._join is not stacked:
            return _varying(Stage.spec(self), length if isinstance(self._join, Padding) else None)
        return tree.map(lambda x: Spec((length, *x.shape), x.dtype), self.parent.spec())

    def outline(self) -> str:
        return f"{self.parent.outline()}.batch({self._length})"


class Bucket(Transformation):
    """Each element waits with those of similar length until they fill a batch."""

    def __init__(
        self,
        parent: Stage,
        lengths: list[int],
        sizes: list[int],
        drop_remainder: bool,
        length_of: Callable[[Any], int],
        join: Join,
    ) -> None:
        super().__init__(parent)
        self.size = 0 if parent.size == 0 else None
        self.is_indexed, self.is_plain, self.is_batched, self.cost = False, False, True, math.inf
        self._lengths = lengths
        self._sizes = sizes
        self._drop_remainder = drop_remainder
        self._length_of = length_of
        self._join = join

    def indexed(self) -> None:
        return None

    def blocks(self, epoch: Epoch, start: int) -> Iterator[Block]:
        return ([self._join(rows)] for rows in itertools.islice(self._groups(epoch), start, None))

    def _groups(self, epoch: Epoch) -> Iterator[list[Any]]:
        # Rows beyond the last length have a bucket of their own.
        sizes = [*self._sizes, self._sizes[-1]]
        waiting: list[list[Any]] = [[] for _ in sizes]
        for element in self.parent.elements(epoch, 0):
            number = bisect.bisect_left(self._lengths, self._length_of(element))
            # A row that is a view would keep its whole block alive.
            waiting[number].append(detached(element))
            if len(waiting[number]) == sizes[number]:
                yield waiting[number]
                waiting[number] = []
        if not self._drop_remainder:
            yield from filter(None, waiting)

    def spec(self) -> Any:
        return _varying(Stage.spec(self), None)

    def outline(self) -> str:
        return f"{self.parent.outline()}.bucket({self._lengths}, {self._sizes})"
