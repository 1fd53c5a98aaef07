"""What the records share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradmesh.ir import ArrayType, Literal, NDArray, Value, Values, Var
from gradmesh.ir.primitive import Contribution, Primitive, Tangents


class LinearInFirst(Primitive):
    """An operation that is linear in its first operand, and so is its own derivative."""

    def differentiable(self, count: int) -> Sequence[int]:
        return (0,)

    def jvp(self, operands: Values, results: Values, tangents: Tangents) -> Tangents:
        return [tangents[0] and self(tangents[0], *operands[1:])]


class Linear(LinearInFirst):
    """One that has no other operand."""

    cheap = True

    def adjoint(self, cotangent: Value, x: ArrayType) -> Contribution:
        """The transposed operation, for an operand of type `x`."""
        raise TypeError(f"{self.name} has no transpose")

    def element_reads(self, x: ArrayType, made: int, wanted: int) -> int:
        return made if self.is_elementwise else wanted * min(x.size, made) // made

    def transpose(self, cotangent: Value, operands: Values, position: int) -> Contribution:
        return self.adjoint(cotangent, operands[0].type)


class Rearrangement(Linear):
    """A linear operation that neither repeats nor adds elements, so pending sums pass through."""

    def additive(self, x: ArrayType) -> Sequence[int]:
        return (0,)

    def is_view(self, x: ArrayType) -> bool:
        return True


def sample(rng: np.random.Generator, *shape: int, dtype: Any = np.float64) -> NDArray:
    """Distinct values for an example."""
    return np.asarray(rng.normal(size=shape) * (1 if np.dtype(dtype).kind == "f" else 20), dtype)


def defined_by[P: Primitive](value: Value, op_type: type[P]) -> tuple[P, Value] | None:
    """The operation and first operand that define `value`, if the operation is an `op_type`."""
    if not isinstance(value, Var) or value.equation is None or value.known is not None:
        return None
    op = value.equation.op
    return (op, value.equation.operands[0]) if isinstance(op, op_type) else None


def is_literal(value: Value, number: float) -> bool:
    return isinstance(value, Literal) and bool(value.whole() == number)
