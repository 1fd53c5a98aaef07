"""Functions that keep their identity in a program, because they differentiate in their own way.

Each is a `Switch` with one branch, so only differentiation and batching tell them from one.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradmesh.errors import TraceError
from gradmesh.ir import INDEX, ArrayType, NDArray, Primitive, Tangent, Value, bind, literal, trace
from gradmesh.primitives.control import Body, Switch

ONLY_BRANCH = literal(0, INDEX)
# Results, and their tangents.
Duals = tuple[Sequence[Value], Sequence[Tangent]]


class OwnRules(Primitive):
    """An operation with nested programs that brings both of its derivatives."""

    def push(self, operands: Sequence[Value], tangents: Sequence[Tangent]) -> Duals:
        """Emit the results and their tangents."""
        raise TraceError(f"{self.name} has no forward derivative")

    def pull(
        self, operands: Sequence[Value], given: Sequence[int]
    ) -> tuple[Sequence[Value], Callable[[Sequence[Tangent]], Sequence[Tangent]]]:
        """Emit the results. The function, which may close over arrays but not over tapes, maps
        their cotangents to those of the `given` operands."""
        raise TraceError(f"{self.name} has no reverse derivative")


@dataclass(frozen=True)
class Checkpoint(Switch):
    """A function whose backward pass runs it again. No work is shared across its boundary."""


@dataclass(frozen=True)
class Call(Switch):
    """A function whose operands and results stay as they are, until it is inlined at the end."""


@dataclass(frozen=True)
class Custom(Call):
    """A function with the user's derivative. Its operands are `arguments`, then what it captured.

    Attributes:
        push: `(*operands, *tangents of the arguments)` to `(*results, *their tangents)`.
        pull: The operands to the results, and a function from their cotangents to those of the
            arguments. Without it, reverse mode transposes `push`.
    """

    what: str
    arguments: int
    push: Body = field(repr=False)
    pull: Callable[..., tuple[Sequence[Value], Body]] | None = field(repr=False)

    def check_varied(self, positions: Sequence[int]) -> None:
        if max(positions) > self.arguments:
            raise TraceError(
                f"{self.what} has a derivative for its arguments only, but it uses a "
                "differentiated array from outside; pass that as an argument, or use "
                "gm.stop_gradient on it"
            )


@dataclass(frozen=True)
class CompiledCall(Call):
    """A function that runs as machine code even in eager code, as do its derivatives.

    `cache` holds what is made from it: derived calls and executables.
    """

    cache: dict[Hashable, Any] = field(default_factory=dict, repr=False, compare=False)

    def derive(self, key: Hashable, function: Body, values: Sequence[Value]) -> Sequence[Value]:
        """Emit `function(*values)` as another such call, which is traced once for each `key`."""
        if key not in self.cache:
            program, captured = trace(function, [value.type for value in values])
            self.cache[key] = CompiledCall((program,)), captured
        op, captured = self.cache[key]
        return bind(op, ONLY_BRANCH, *values, *captured)


@dataclass(frozen=True)
class Require(Primitive):
    """Returns its boolean operand if all of it is true, and otherwise raises `ValueError`."""

    message: str

    def infer(self, holds: ArrayType) -> Sequence[ArrayType]:
        return [holds]

    def evaluate(self, holds: NDArray) -> Sequence[NDArray]:
        if not np.all(holds):
            raise ValueError(self.message)
        return [holds]
