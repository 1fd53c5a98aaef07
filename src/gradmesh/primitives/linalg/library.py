"""Operations that a numerical library does on the last axes of its operands."""

from collections.abc import Sequence
from typing import ClassVar

from gradmesh.ir import ArrayType, Factors, Primitive


class Library(Primitive):
    """All but the last `core` axes of the first operand are a batch, which all arrays share."""

    core: ClassVar[int] = 2
    # An FFT or a factorisation does at least eight times the work of an addition on each byte.
    cheap, eager_work = False, 8

    def factors(self, *types: ArrayType) -> Factors:
        batch = types[0].ndim - self.core

        def labels(side: Sequence[ArrayType]) -> list[list[int | None]]:
            return [[axis if axis < batch else None for axis in range(t.ndim)] for t in side]

        return Factors(labels(types), labels(self.infer(*types)))
