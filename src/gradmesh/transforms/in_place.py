"""Which operand's memory each result could take, if nothing else needed that operand.

v1 = DynamicUpdate(v0, ...)      v1 takes the memory of v0,
v2, v3 = Loop(v1, v4, ...)       v2 that of v1, and so of v0; v3 that of v4
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from gradmesh.ir import Equation, Program, Value
from gradmesh.primitives.control.loop_switch import Loop, Switch

_known: WeakKeyDictionary[Program, list[int | None]] = WeakKeyDictionary()


def updated_operands(equation: Equation) -> Sequence[int | None]:
    """For each result, the position of the operand that it updates, if any."""
    op = equation.op
    if isinstance(op, Loop):
        return range(op.carried)
    if isinstance(op, Switch):
        by_result = zip(*map(updated_inputs, op.branches), strict=True)
        return [next((p + 1 for p in found if p is not None), None) for found in by_result]
    return [0] if op.updates_in_place else [None] * len(equation.results)


def updated_inputs(program: Program) -> list[int | None]:
    """For each output, the position of the input that a chain of updates turns into it, if any."""
    if program not in _known:
        origins: dict[Value, int | None] = {var: p for p, var in enumerate(program.inputs)}
        for equation in program.equations:
            for result, position in zip(equation.results, updated_operands(equation), strict=True):
                if position is not None:
                    origins[result] = origins.get(equation.operands[position])
        _known[program] = list(map(origins.get, program.outputs))
    return _known[program]
