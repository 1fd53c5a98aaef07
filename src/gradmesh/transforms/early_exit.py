"""Ending a program with a flag in place of an error, which would fail a mesh that spans processes.

n = checked(n); y = f(n)   ->   failed = not fits; y = Switch(failed, [f(n), 0])
"""

import functools
from collections.abc import Sequence

from gradmesh.ir import BOOL, ArrayType, Environment, Equation, Program, Value, Values, literal
from gradmesh.ir.builder import trace
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.movement import full
from gradmesh.primitives.control.calls import Reject
from gradmesh.primitives.control.loop_switch import Loop, Switch, loop, switch, when
from gradmesh.primitives.control.tape import NewTape

_NO, _YES = literal(False, BOOL), literal(True, BOOL)


def with_early_exit(program: Program, error: type[Exception]) -> Program:
    """The program with one more output, which says that it would have raised this error.

    Nothing runs after that point, and the other outputs then mean nothing.
    """
    return trace(lambda *inputs: _Exits(error).run(program, inputs), program.input_types)[0]


def _anything(type: ArrayType) -> Value:
    return NewTape(type)() if type.tape else full(type, 0)


class _Exits:
    def __init__(self, error: type[Exception]) -> None:
        self._error = error

    def _may_raise(self, equation: Equation) -> bool:
        op = equation.op
        if isinstance(op, Loop | Switch):
            return any(self._may_raise(own) for body in op.bodies for own in body.equations)
        return isinstance(op, Reject) and op.error is self._error

    def run(self, program: Program, inputs: Values, on_exit: Values | None = None) -> Values:
        values = Environment(program.inputs, inputs)

        def rest(equations: Sequence[Equation]) -> Values:
            count = next((n for n, x in enumerate(equations) if self._may_raise(x)), len(equations))
            values.replay(equations[:count])
            if count == len(equations):
                return [*values.read(program.outputs), _NO]
            *results, failed = self._flagged(equations[count], values)
            values.write(equations[count].results, results)
            exited = [*(on_exit or map(_anything, program.output_types)), _YES]
            return when(scalar.bitwise_invert(failed), lambda: rest(equations[count + 1 :]), exited)

        return rest(program.equations)

    def _flagged(self, equation: Equation, values: Environment[Value]) -> Values:
        op, operands = equation.op, values.read(equation.operands)
        if isinstance(op, Switch):
            branches = [functools.partial(self.run, body, operands[1:]) for body in op.branches]
            return switch(operands[0], branches, type(op))
        if not isinstance(op, Loop):
            return [*(_anything(result.type) for result in equation.results), _YES]

        def step(*state: Value) -> Values:
            inputs = [*state[:-1], *operands[op.carried :]]
            goes_on, *others, failed = self.run(op.body, inputs, state[:-1])
            return [scalar.bitwise_and(goes_on, scalar.bitwise_invert(failed)), *others, failed]

        return loop(step, [*operands[: op.carried], _NO], spills=op.spills)
