"""Applying primitives: recorded by the current builder, or else run at once."""

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np

from gradmesh.errors import TraceError
from gradmesh.ir.program import Equation, Program
from gradmesh.ir.source_lines import current_source
from gradmesh.ir.types import ArrayType, is_inexact
from gradmesh.ir.values import Literal, Value, Values, Var
from gradmesh.layout import Layout

if TYPE_CHECKING:
    from gradmesh.ir.primitive import Primitive

Executor = Callable[["Primitive", Values], Values]

_current: ContextVar[Builder | None] = ContextVar("builder", default=None)
current_builder = _current.get
_execute: Executor
_with_lengths: Executor


def set_executor(executor: Executor) -> None:
    """Name the backend that runs operations outside any trace."""
    global _execute
    _execute = executor


def set_length_rule(rule: Executor) -> None:
    """Name what applies operations in a trace where some lengths are found at run time."""
    global _with_lengths
    _with_lengths = rule


def bind(op: Primitive, *operands: Value) -> Values:
    """Apply `op` and return all its results."""
    builder = _current.get()
    if builder is None:
        return _execute(op, operands)
    return (_with_lengths if builder.shared.has_lengths else builder.apply)(op, operands)


@contextmanager
def building(builder: Builder | None) -> Iterator[None]:
    """Send operations to `builder`; with None, run them at once."""
    token = _current.set(builder)
    try:
        yield
    finally:
        _current.reset(token)


def is_eager() -> bool:
    """Whether operations run as they are called, so that Python can branch on their results."""
    builder = _current.get()
    while builder is not None and builder.runs_code:
        builder = builder.parent
    return builder is None


def escaped_error(var: Var) -> TraceError:
    made = f" (made at {var.equation.source})" if var.equation else ""
    return TraceError(
        f"a traced {var.type} array{made} is used outside the function that was being traced; "
        "return it from that function instead of storing it elsewhere"
    )


class Shared:
    """What the nested builders of one trace know about lengths that are found at run time."""

    def __init__(self) -> None:
        self.has_lengths = False
        self.integers: dict[Hashable, Any] = {}
        # The factor on each guess of a capacity, and whether the program relies on one.
        self.room = 1
        self.may_run_out = False


class Builder:
    """Records operations as a program, sharing repeated ones and applying their rewrites.

    Values from outside become extra inputs, which follow the declared ones.
    """

    # Whether variables carry the values that they stand for.
    runs_code = False

    def __init__(self) -> None:
        self.parent = _current.get()
        self.shared: Shared = Shared() if self.parent is None or is_eager() else self.parent.shared
        self.inputs: list[Var] = []
        self.equations: list[Equation] = []
        self.captured: dict[Value, Var] = {}
        self.models: dict[Var, Value | Layout] = {}
        self._seen: dict[tuple[object, ...], Values] = {}

    def input(
        self, type: ArrayType, known: Value | None = None, like: Value | Layout | None = None
    ) -> Var:
        """A new input, which will have the layout of `like` if that is known."""
        if self.shared.has_lengths:
            type = type.with_shape(tuple(map(operator.index, type.shape)))
        self.inputs.append(Var(type, self, known))
        if like is not None:
            self.models[self.inputs[-1]] = like
        return self.inputs[-1]

    def carries_derivative(self, var: Var) -> bool:
        """Whether an eager derivative that is being taken passes through a variable."""
        return False

    def owns(self, value: Value) -> bool:
        return isinstance(value, Var) and value.builder is self

    def apply(self, op: Primitive, operands: Values) -> Values:
        if op.has_effects or op.is_unique:
            return self.record(op, [self.lift(value) for value in operands])
        key = (op, *operands)
        if (results := self._seen.get(key)) is None:
            results = self._seen[key] = self._simplest(op, operands)
        return results

    def _simplest(self, op: Primitive, operands: Values) -> Values:
        types = op.infer(*(value.type for value in operands))
        if op.cheap and operands and not types[0].shape:
            scalars = [value.whole() for value in operands if isinstance(value, Literal)]
            if len(scalars) == len(operands):
                with np.errstate(all="ignore"):
                    return [Literal(np.asarray(result)) for result in op.evaluate(*scalars)]
        if (simpler := op.rewrite(*operands)) is not None:
            return [simpler]
        return self.record(op, [self.lift(value) for value in operands], types)

    def record(
        self, op: Primitive, operands: Values, types: Sequence[ArrayType] | None = None
    ) -> Sequence[Var]:
        if types is None:
            types = op.infer(*(value.type for value in operands))
        results = [Var(type, self) for type in types]
        equation = Equation(op, operands, results, current_source())
        for result in results:
            result.equation = equation
        self.equations.append(equation)
        return results

    def lift(self, value: Value) -> Value:
        """The value as this program refers to it."""
        if isinstance(value, Literal) or self.owns(value):
            return value
        if value not in self.captured:
            if (fixed := value.with_fixed_shape()) is not value:
                return self.lift(fixed)
            self.captured[value] = Var(value.type, self)
        return self.captured[value]

    def release(self) -> None:
        """Let go of the values from outside, which the cycles through a builder would keep."""
        self.captured, self.models, self._seen = {}, {}, {}

    def capture_all(self, values: Values) -> list[Var]:
        """An input for each outside value, whether or not it was used."""
        return [self.captured.get(value) or Var(value.type, self) for value in values]

    def finish(self, outputs: Values) -> tuple[Program, list[Value]]:
        """The program, and the outside values to pass after its declared inputs."""
        outputs = [self.lift(value) for value in outputs]
        inputs = [*self.inputs, *self.captured.values()]
        return Program(inputs, list(self.equations), outputs), list(self.captured)


class PartialBuilder(Builder):
    """Records only what depends on its inputs, and leaves the rest to the enclosing context."""

    def apply(self, op: Primitive, operands: Values) -> Values:
        if any(self.owns(value) for value in operands):
            return self.apply_dependent(op, operands)
        with building(self.parent):
            return bind(op, *operands)

    def apply_dependent(self, op: Primitive, operands: Values) -> Values:
        return super().apply(op, operands)


class RunningBuilder(PartialBuilder):
    """Runs each operation as it records it, so that Python's `if` and `while` can read values."""

    runs_code = True

    def __init__(self) -> None:
        super().__init__()
        # Whether the function under the derivative is still running.
        self.is_open = True
        self._varying: set[Value] = set()
        self._examined = 0

    def input(
        self, type: ArrayType, known: Value | None = None, like: Value | Layout | None = None
    ) -> Var:
        var = super().input(type, known, like)
        self._varying.update([var] * is_inexact(type.dtype))
        return var

    def carries_derivative(self, var: Var) -> bool:
        for equation in self.equations[self._examined :]:
            passing = equation.op.differentiable(len(equation.operands))
            if any(equation.operands[position] in self._varying for position in passing):
                self._varying.update(x for x in equation.results if is_inexact(x.dtype))
        self._examined = len(self.equations)
        if self.is_open and var in self._varying:
            return True
        return isinstance(var.known, Var) and var.known.builder.carries_derivative(var.known)

    def known(self, value: Value) -> Value:
        if isinstance(value, Var) and value.builder is self and value.known is not None:
            return value.known
        return value

    def apply_dependent(self, op: Primitive, operands: Values) -> Values:
        with building(self.parent):
            values = bind(op, *map(self.known, operands))
        results = self.record(op, [self.lift(v) for v in operands], [v.type for v in values])
        for result, value in zip(results, values, strict=True):
            result.known = value
        return results


def trace(
    function: Callable[..., Values], types: Sequence[ArrayType]
) -> tuple[Program, list[Value]]:
    """Record a function of values. Returns the program and the values that it captured."""
    builder = Builder()
    with building(builder):
        return builder.finish(function(*[builder.input(type) for type in types]))
