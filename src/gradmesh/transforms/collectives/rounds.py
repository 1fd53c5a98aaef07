"""Grouping collectives into rounds, so that independent ones share one synchronisation.

a = AllReduce(x); b = a * 2; c = AllReduce(y)   ->   a, c = one round of both; b = a * 2
"""

from collections.abc import Sequence

from gradmesh.ir import Equation, Program, Value
from gradmesh.primitives.communication.collectives import Collective


def into_rounds(programs: Sequence[Program]) -> list[list[list[Equation]]]:
    """Reorder the programs of several devices alike, and cut each into the same number of stages.

    Even stages hold local work and odd stages one round of independent collectives. A collective
    is put off, together with the cheap work that needs it, until something costly needs it.
    """
    needs = [max(column) for column in zip(*map(_needs, programs), strict=True)]
    rounds: list[int] = []
    first = 0
    for number, needed in enumerate(needs):
        begins = needed >= first
        first = number if begins else first
        rounds.append((rounds[-1] if rounds else 0) + begins)
    return [_stages(program, rounds) for program in programs]


def _needs(program: Program) -> list[int]:
    """For each collective, the last earlier one that must have finished before it starts."""
    latest: dict[Value, int] = {}
    needs: list[int] = []
    finished = -1
    for equation in program.equations:
        op = equation.op
        needed = max([latest.get(value, -1) for value in equation.operands], default=-1)
        if isinstance(op, Collective):
            needs.append(max(finished, needed))
            needed = len(needs) - 1
        elif op.has_effects:
            finished = len(needs) - 1
        elif not op.cheap:
            finished = max(finished, needed)
        latest.update(dict.fromkeys(equation.results, needed))
    return needs


def _stages(program: Program, rounds: Sequence[int]) -> list[list[Equation]]:
    stages: list[list[Equation]] = [[] for _ in range(2 * rounds[-1] + 3 if rounds else 1)]
    ready: dict[Value, int] = {}
    upcoming, current = iter(rounds), 0
    reached = 0
    for equation in program.equations:
        if isinstance(equation.op, Collective):
            stage = 2 * next(upcoming) + 1
            current, reached = stage - 1, stage + 1
        else:
            stage = max([current, *(ready.get(value, 0) for value in equation.operands)])
            if equation.op.has_effects:
                stage = max(stage, reached)
            if not equation.op.cheap:
                current = stage
        stages[stage].append(equation)
        ready.update(dict.fromkeys(equation.results, stage + stage % 2))
    return stages
