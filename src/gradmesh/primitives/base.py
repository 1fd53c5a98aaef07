"""What the records share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from gradmesh.ir import ArrayType, NDArray, Primitive, Tangent, Value, Var
from gradmesh.ir.primitive import Contribution
from gradmesh.ir.program import Literal

P = TypeVar("P", bound=Primitive)


class Linear(Primitive):
    """An operation that is linear in its one operand, and so is its own derivative."""

    cheap = True

    def adjoint(self, cotangent: Value, x: ArrayType) -> Contribution:
        """The transposed operation, for an operand of type `x`."""
        raise TypeError(f"{self.name} has no transpose")

    def jvp(
        self, operands: Sequence[Value], results: Sequence[Value], tangents: Sequence[Tangent]
    ) -> Sequence[Tangent]:
        return [tangents[0] and self(tangents[0])]

    def transpose(self, cotangent: Value, operands: Sequence[Value], position: int) -> Contribution:
        return self.adjoint(cotangent, operands[0].type)


class Rearrangement(Linear):
    """A linear operation that neither repeats nor adds elements, so pending sums pass through."""

    def additive(self, x: ArrayType) -> Sequence[int]:
        return (0,)


def sample(rng: np.random.Generator, *shape: int, dtype: Any = np.float64) -> NDArray:
    """Distinct values for an example."""
    return np.asarray(rng.normal(size=shape) * (1 if np.dtype(dtype).kind == "f" else 20), dtype)


def defined_by(value: Value, op_type: type[P]) -> tuple[P, Value] | None:
    """The operation and first operand that define `value`, if the operation is an `op_type`."""
    if not isinstance(value, Var) or value.equation is None or value.known is not None:
        return None
    op = value.equation.op
    return (op, value.equation.operands[0]) if isinstance(op, op_type) else None


def is_literal(value: Value, number: float) -> bool:
    return isinstance(value, Literal) and bool(value.whole() == number)
