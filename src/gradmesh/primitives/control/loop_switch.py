"""Loops and branches. Each transformation has its own rule for these two."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from gradmesh.ir import BOOL, INDEX, ArrayType, Literal, Program, Value, Values, Var
from gradmesh.ir.builder import Builder, bind, building, trace
from gradmesh.ir.interpret import interpret
from gradmesh.ir.primitive import Primitive
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import convert

Body = Callable[..., Values]


@dataclass(frozen=True)
class Loop(Primitive):
    """Replace the state by `body(*state, *constants)` while the state's first value is true.

    The operands are the state and then the constants.

    Attributes:
        trips: The count, where it is known.
        checkpoints: Reverse mode keeps this many states and recomputes, instead of taping.
        spills: Whether its tapes may go to disk.
    """

    body: Program = field(repr=False)
    trips: int | None = None
    checkpoints: int | None = None
    spills: bool = False

    @property
    def bodies(self) -> Sequence[Program]:
        return (self.body,)

    @property
    def carried(self) -> int:
        """How many of the operands are state."""
        return len(self.body.outputs)

    @cached_property
    def steps(self) -> dict[int, int]:
        """The counters in the state, by position, and the number that each trip adds to them."""
        made = {x: equation for equation in self.body.equations for x in equation.results}
        steps = {}
        for position, (own, new) in enumerate(
            zip(self.body.inputs, self.body.outputs, strict=False)
        ):
            if own.type == ArrayType((), INDEX) and isinstance(new, Var) and new in made:
                match made[new].op, made[new].operands:
                    case scalar.add, [x, Literal() as step] | [Literal() as step, x] if x is own:
                        steps[position] = int(step.whole())
                    case scalar.subtract, [x, Literal() as step] if x is own:
                        steps[position] = -int(step.whole())
        return steps

    def infer(self, *types: ArrayType) -> Sequence[ArrayType]:
        return types[: self.carried]

    def accepts(self, *types: ArrayType) -> bool:
        is_closed = self.body.output_types == list(types[: self.carried])
        return (
            is_closed and self.body.input_types == list(types) and types[0] == ArrayType((), BOOL)
        )

    def evaluate(self, *arrays: Any) -> Sequence[Any]:
        state, constants = list(arrays[: self.carried]), arrays[self.carried :]
        while state[0]:
            state = interpret(self.body, [*state, *constants])
        return state


@dataclass(frozen=True)
class Switch(Primitive):
    """`(index, *operands)` to `branches[index](*operands)`. The index is in range."""

    branches: tuple[Program, ...] = field(repr=False)

    @property
    def bodies(self) -> Sequence[Program]:
        return self.branches

    def infer(self, *types: ArrayType) -> Sequence[ArrayType]:
        return self.branches[0].output_types

    def accepts(self, index: ArrayType, *types: ArrayType) -> bool:
        signature = list(types), self.branches[0].output_types
        is_alike = all((x.input_types, x.output_types) == signature for x in self.branches)
        return is_alike and index == ArrayType((), INDEX)

    def evaluate(self, index: Any, *arrays: Any) -> Sequence[Any]:
        return interpret(self.branches[int(index)], arrays)


def loop(
    body: Body,
    state: Values,
    trips: int | None = None,
    checkpoints: int | None = None,
    spills: bool = False,
) -> Values:
    """Emit a loop. Whatever `body` captures becomes its constants."""
    program, constants = trace(body, [value.type for value in state])
    return bind(Loop(program, trips, checkpoints, spills), *state, *constants)


def switch(
    index: Value, branches: Sequence[Callable[[], Values]], kind: type[Switch] = Switch
) -> Values:
    """Emit a choice between functions. Whatever they capture becomes the operands."""
    builders, outputs = [Builder() for _ in branches], []
    for builder, branch in zip(builders, branches, strict=True):
        with building(builder):
            outputs.append(branch())
    op, operands = switch_of(builders, outputs)
    return bind(kind(op.branches), index, *operands)


def switch_of(builders: Sequence[Builder], outputs: Sequence[Values]) -> tuple[Switch, list[Value]]:
    """A choice between what some builders recorded, and the operands to pass after its index."""
    lifted = [list(map(b.lift, own)) for b, own in zip(builders, outputs, strict=True)]
    operands = list(dict.fromkeys(value for builder in builders for value in builder.captured))
    programs = tuple(
        Program(builder.capture_all(operands), builder.equations, results)
        for builder, results in zip(builders, lifted, strict=True)
    )
    for builder in builders:
        builder.release()
    return Switch(programs), operands


def repeat_while(test: Callable[..., Value], step: Callable[..., Values], state: Values) -> Values:
    def tested(*values: Value) -> list[Value]:
        return [test(*values), *values]

    return loop(lambda _, *values: tested(*step(*values)), tested(*state))[1:]


def when(holds: Value, change: Callable[[], Values], otherwise: Values) -> Values:
    return switch(convert(holds, INDEX), [lambda: otherwise, change])
