"""The one loop by which passes go through a program.

A pass is a rule: given an equation and what its operands stand for now, the rule emits whatever it
likes, and says what the results stand for.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gradmesh.ir.builder import bind, trace
from gradmesh.ir.program import Equation, Program, with_sources
from gradmesh.ir.values import Literal, Value, Values

type Rule[T] = Callable[[Equation, list[T]], Sequence[T]]


def unchanged(equation: Equation, operands: Any) -> Any:
    """The rule that applies each operation as it is."""
    return bind(equation.op, *operands)


class Environment[T](dict[Value, T]):
    """What each variable stands for. A literal stands for `lift(literal)`, or else for itself."""

    def __init__(
        self, variables: Values, values: Sequence[T], lift: Callable[..., T] | None = None
    ) -> None:
        super().__init__(zip(variables, values, strict=True))
        self._lift = lift

    def __missing__(self, key: Value) -> Any:
        if not isinstance(key, Literal):
            raise KeyError(key)
        return self._lift(key) if self._lift else key

    def read(self, values: Values) -> list[T]:
        return [self[value] for value in values]

    def write(self, variables: Values, values: Sequence[T]) -> None:
        self.update(zip(variables, values, strict=True))

    def replay(self, equations: Iterable[Equation], rule: Rule[T] = unchanged) -> None:
        for equation in with_sources(equations):
            self.write(equation.results, rule(equation, self.read(equation.operands)))


def evaluate[T](
    program: Program,
    inputs: Sequence[T],
    rule: Rule[T] = unchanged,
    lift: Callable[..., T] | None = None,
) -> list[T]:
    """Apply a rule to each equation in the current context, and return the outputs."""
    values = Environment(program.inputs, inputs, lift)
    values.replay(program.equations, rule)
    return values.read(program.outputs)


def rewrite(program: Program, rule: Rule[Value]) -> Program:
    """A program with the same inputs, of what the rule emits."""
    return trace(lambda *inputs: evaluate(program, inputs, rule), program.input_types)[0]
