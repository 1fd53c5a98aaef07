"""Functions that keep their identity in a program, because they differentiate in their own way.

Each is a `Switch` with one branch, so only differentiation and batching tell them from one.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradmesh.errors import TraceError
from gradmesh.ir import (
    BOOL,
    INDEX,
    ArrayType,
    DType,
    NDArray,
    Value,
    Values,
    bind,
    is_eager,
    literal,
    trace,
)
from gradmesh.ir.primitive import Batched, Factors, Lane, Primitive, Tangents
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.reduction import reduce
from gradmesh.primitives.control.loop_switch import Body, Switch, switch

ONLY_BRANCH = literal(0, INDEX)
# Results, and their tangents.
Duals = tuple[Values, Tangents]


class OwnRules(Primitive):
    """An operation with nested programs that brings both of its derivatives."""

    def push(self, operands: Values, tangents: Tangents) -> Duals:
        """Emit the results and their tangents."""
        raise TraceError(f"{self.name} has no forward derivative")

    def pull(
        self, operands: Values, given: Sequence[int]
    ) -> tuple[Values, Callable[[Tangents], Tangents]]:
        """Emit the results. The function, which may close over arrays but not over tapes, maps
        their cotangents to those of the `given` operands."""
        raise TraceError(f"{self.name} has no reverse derivative")

    def pullback(
        self, operands: Values, results: Values, given: Sequence[int]
    ) -> Callable[[Tangents], Tangents] | None:
        """The function of `pull`, if it needs no more than results that are already known."""
        return None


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
    pull: Callable[..., tuple[Values, Body]] | None = field(repr=False)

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

    def derive(self, key: Hashable, function: Body, values: Values) -> Values:
        """Emit `function(*values)` as another such call, which is traced once for each `key`."""
        if key not in self.cache:
            program, captured = trace(function, [value.type for value in values])
            self.cache[key] = CompiledCall((program,)), captured
        op, captured = self.cache[key]
        return bind(op, ONLY_BRANCH, *values, *captured)


@dataclass(frozen=True)
class Insist(Primitive):
    """`(holds, x)` to `x`, or `ValueError` unless the boolean `holds` is true throughout."""

    message: str

    def infer(self, holds: ArrayType, x: ArrayType) -> Sequence[ArrayType]:
        return [x]

    def evaluate(self, holds: NDArray, x: NDArray) -> Sequence[NDArray]:
        if not holds.all():
            raise ValueError(self.message)
        return [x]

    def vmap(self, size: int, holds: Lane, x: Lane) -> Batched:
        return [Lane(self(holds.value, x.value), x.batched)]

    def factors(self, holds: ArrayType, x: ArrayType) -> Factors:
        return Factors([[None] * holds.ndim, range(x.ndim)], [range(x.ndim)])

    def jvp(self, operands: Values, results: Values, tangents: Tangents) -> Tangents:
        return tangents[1:]


@dataclass(frozen=True)
class Reject(Primitive):
    """Raise, with its operands in the gaps of a message. It stands for a scalar of `dtype`."""

    error: type[Exception]
    message: str
    dtype: DType

    def infer(self, *numbers: ArrayType) -> Sequence[ArrayType]:
        return [ArrayType((), self.dtype)]

    def evaluate(self, *numbers: NDArray) -> Sequence[NDArray]:
        raise self.error(self.message.format(*numbers))


def require(condition: Value, x: Value, message: str) -> Value:
    """`x`, once a condition is known to hold. Compiled code calls Python only if it does not."""
    holds = reduce("minimum", condition, range(condition.ndim))
    if is_eager():
        return Insist(message)(holds, x)
    if not all(type(length) is int for length in x.shape):
        # A branch cannot return a length that is found at run time.
        return scalar.where(require(holds, literal(True, BOOL), message), x, 0)
    return switch(convert(holds, INDEX), [lambda: [Insist(message)(holds, x)], lambda: [x]])[0]
