"""Which operand's memory each result could take, if nothing else needed that operand.

v1 = DynamicUpdate(v0, ...)      v1 takes the memory of v0,
v2, v3 = Loop(v1, v4, ...)       v2 that of v1, and so of v0; v3 that of v4
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from gradmesh.ir import Equation, Program, Value, Var
from gradmesh.primitives.arrays.movement import Iota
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
    if op.selects and _is_range(equation.operands[0]):
        return [2 if equation.operands[2].type == equation.results[0].type else None]
    return [0] if op.updates_in_place else [None] * len(equation.results)


def _is_range(condition: Value, depth: int = 3) -> bool:
    """Whether a condition seems to compare positions, as that of `select_range` does."""
    if not isinstance(condition, Var) or not (equation := condition.equation):
        return False
    return isinstance(equation.op, Iota) or (
        depth > 0 and any(_is_range(x, depth - 1) for x in equation.operands)
    )


def final_values(program: Program) -> dict[Value, Value]:
    """For each value that a chain of updates turns into an output, that output."""
    finals = {output: output for output in program.outputs}
    for equation in reversed(program.equations):
        if equation.op.updates_in_place or equation.op.bodies:
            for result, position in zip(equation.results, updated_operands(equation), strict=True):
                if position is not None and result in finals:
                    finals.setdefault(equation.operands[position], finals[result])
    return finals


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
