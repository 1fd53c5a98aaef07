"""Operations that a numerical library does on the last two axes of its operands."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradmesh.ir import ArrayType, Factors, NDArray, Primitive, Shape, Site, Value, Values, bind
from gradmesh.primitives.base import sample
from gradmesh.primitives.precision import real_dtype

# For matrices up to this order, NumPy's time goes into calling LAPACK, at about this cost for each.
_SMALL_ORDER, _CALL_COST = 8, 512


class Library(Primitive):
    """All but the last two axes of the first operand are a batch, which all arrays share."""

    # A factorisation does at least eight times the work of an addition on each byte.
    cheap, eager_work = False, 8

    @property
    def is_generated(self) -> bool:
        """Whether small matrices get code of their own, and not LAPACK's."""
        return True

    def arithmetic(self, a: ArrayType, *others: ArrayType) -> int:
        is_small = self.is_generated and max(a.shape[-2:]) <= _SMALL_ORDER
        return math.prod(a.shape[:-2]) * _CALL_COST * is_small

    def factors(self, *types: ArrayType) -> Factors:
        batch = types[0].ndim - 2

        def labels(side: Sequence[ArrayType]) -> list[list[int | None]]:
            return [[axis if axis < batch else None for axis in range(t.ndim)] for t in side]

        return Factors(labels(types), labels(self.infer(*types)))


@dataclass(frozen=True, kw_only=True)
class Fallible(Library):
    """One that raises `LinAlgError` for some matrices, and names the first of them.

    Attributes:
        gives_nan: Whether such a matrix's results are NaN instead.
        origin: Where a device's part of the batch begins, unless that is at the start.
    """

    gives_nan: bool = False
    origin: Shape = ()

    def compute(self, *arrays: Any, **_: Any) -> Sequence[NDArray]:
        """The meaning in NumPy, for a batch in which no matrix fails."""
        raise TypeError(f"{self.name} cannot run on its own")

    def localize(self, site: Site, *shards: Value) -> Values:
        origin = tuple(site.operand_interval(0, axis)[0] for axis in range(shards[0].ndim - 2))
        is_named = any(origin) and not self.gives_nan
        return bind(replace(self, origin=origin) if is_named else self, *shards)

    def evaluate(self, *arrays: NDArray) -> Sequence[NDArray]:
        try:
            return self.compute(*arrays)
        except np.linalg.LinAlgError:
            if arrays[0].ndim == 2 and not self.gives_nan:
                raise
        batch = arrays[0].shape[:-2]
        types = self.infer(*(ArrayType(x.shape, x.dtype) for x in arrays))
        results = [np.full(type.shape, np.nan, type.dtype) for type in types]
        operands, targets = (
            [x.reshape(np.prod(batch, dtype=int), *x.shape[len(batch) :]) for x in side]
            for side in (arrays, results)
        )
        for number, error in self._failures(operands, targets, 0, len(operands[0])):
            if not self.gives_nan:
                index = np.add(np.unravel_index(number, batch), self.origin or 0).tolist()
                raise np.linalg.LinAlgError(
                    f"{error}: matrix {index} of the batch; with on_failure='nan', the functions "
                    "of gm.linalg give NaN for it instead"
                )
        return results

    def _failures(
        self, operands: Sequence[NDArray], targets: Sequence[NDArray], start: int, stop: int
    ) -> Iterator[tuple[int, Exception]]:
        """The matrices of a run that fail, found by halving it. The others' results are stored."""
        try:
            found = self.compute(*(x[start:stop] for x in operands))
        except np.linalg.LinAlgError as error:
            if stop - start == 1:
                yield start, error
                return
        else:
            for target, result in zip(targets, found, strict=True):
                target[start:stop] = result
            return
        middle = (start + stop) // 2
        yield from self._failures(operands, targets, start, middle)
        yield from self._failures(operands, targets, middle, stop)


def sized(x: ArrayType, *lengths: int, real: bool = False) -> ArrayType:
    """The type with the batch of `x`, and then these lengths."""
    return ArrayType((*x.shape[:-2], *lengths), real_dtype(x.dtype) if real else x.dtype)


def positive_sample(rng: np.random.Generator, *batch: int, order: int = 4) -> NDArray:
    root = sample(rng, *batch, order, order)
    return np.asarray(root @ root.mT + 3 * np.eye(order))
