"""What follows from affine inequalities over integers.

This is Fourier-Motzkin elimination, with each row divided by the common factor of its coefficients
and its constant rounded down (Pugh, "The Omega test", 1991). It may miss that a system has no
solution, but never claims so wrongly.
"""

import functools
import math
from collections.abc import Collection, Iterable

from gradmesh.backends.native.ir.expressions import Affine, Axis, Guard, Inequalities, Symbol

type Unknown = Axis | Symbol
type Row = tuple[int, dict[Unknown, int]]

# Elimination can square the number of rows, and leaving some out only weakens the conclusion.
MOST_ROWS = 150


class _Contradiction(Exception):
    """The system has no solution."""


def unknowns(x: Affine) -> list[Unknown]:
    return [unknown for unknown, _ in x.steps]


def negated(inequality: Affine) -> Affine:
    return Affine(-1).minus(inequality)


def _row(x: Affine) -> Row:
    return x.constant, dict(x.steps)


def _sum(first: Row, scale: int, second: Row, other_scale: int) -> Row:
    steps = {unknown: step * scale for unknown, step in first[1].items()}
    for unknown, step in second[1].items():
        steps[unknown] = steps.get(unknown, 0) + step * other_scale
    return first[0] * scale + second[0] * other_scale, {x: n for x, n in steps.items() if n}


def _tightened(rows: Iterable[Row]) -> list[Row]:
    """Of rows that differ only in their constants, the strongest."""
    strongest: dict[frozenset[tuple[Unknown, int]], Row] = {}
    for constant, steps in rows:
        if not steps:
            if constant < 0:
                raise _Contradiction
            continue
        if (factor := math.gcd(*steps.values())) > 1:
            constant, steps = constant // factor, {x: n // factor for x, n in steps.items()}
        key = frozenset(steps.items())
        if key not in strongest or constant < strongest[key][0]:
            strongest[key] = constant, steps
    return list(strongest.values())[:MOST_ROWS]


def _with_ranges(inequalities: Iterable[Affine], equations: Iterable[Affine]) -> list[Row]:
    rows = list(map(_row, inequalities))
    for unknown in dict.fromkeys([x for y in (*inequalities, *equations) for x in unknowns(y)]):
        low, high = Affine.of(unknown).bounds()
        rows += [(-low, {unknown: 1}), (high - 1, {unknown: -1})]
    return rows


def _use_equations(rows: list[Row], equations: list[Row], kept: Collection[Unknown]) -> list[Row]:
    while equations:
        constant, steps = equations.pop()
        factor = math.gcd(*steps.values())
        if constant % factor if factor else constant:
            raise _Contradiction
        if not factor:
            continue
        equation = constant // factor, {x: n // factor for x, n in steps.items()}
        unit = next((x for x, n in equation[1].items() if abs(n) == 1 and x not in kept), None)
        if unit is None:
            rows += [equation, _sum(equation, -1, (0, {}), 0)]
            continue
        sign = equation[1][unit]
        rows, equations = (
            [_sum(x, 1, equation, -x[1][unit] * sign) if unit in x[1] else x for x in own]
            for own in (rows, equations)
        )
    return rows


def _next_unknown(rows: list[Row], kept: Collection[Unknown]) -> Unknown | None:
    """Small coefficients go first, which leaves rows of large ones with a common factor."""
    found: dict[Unknown, list[int]] = {}
    for _, steps in rows:
        for unknown, step in steps.items():
            if unknown not in kept:
                own = found.setdefault(unknown, [0, 0, 0])
                own[0] = max(own[0], abs(step))
                own[1 + (step > 0)] += 1
    return min(found, key=lambda x: (found[x][0], found[x][1] * found[x][2]), default=None)


@functools.lru_cache(maxsize=4096)
def projected(
    inequalities: Inequalities, equations: Inequalities = (), kept: frozenset[Unknown] = frozenset()
) -> Inequalities | None:
    """What every solution satisfies in the `kept` unknowns alone, or None if there is none."""
    rows = _with_ranges(inequalities, equations)
    try:
        rows = _tightened(_use_equations(rows, list(map(_row, equations)), kept))
        while (unknown := _next_unknown(rows, kept)) is not None:
            lower = [row for row in rows if row[1].get(unknown, 0) > 0]
            upper = [row for row in rows if row[1].get(unknown, 0) < 0]
            rows = [row for row in rows if unknown not in row[1]]
            rows += [_sum(a, -b[1][unknown], b, a[1][unknown]) for a in lower for b in upper]
            rows = _tightened(rows)
    except _Contradiction:
        return None
    found = (Affine.combine(c, [(Affine.of(x), n) for x, n in own.items()]) for c, own in rows)
    return tuple(x for x in found if x.bounds()[0] < 0)


def relevant(facts: Inequalities, *subjects: Affine) -> Inequalities:
    """The facts that are linked to the subjects by a chain of shared unknowns."""
    reached = {unknown for subject in subjects for unknown in unknowns(subject)}
    found: list[Affine] = []
    rest = list(facts)
    while linked := [fact for fact in rest if not reached.isdisjoint(unknowns(fact))]:
        found += linked
        rest = [fact for fact in rest if fact not in linked]
        reached.update(unknown for fact in linked for unknown in unknowns(fact))
    return tuple(found)


def is_possible(facts: Inequalities, inequalities: Inequalities, *equations: Affine) -> bool:
    known = relevant(facts, *inequalities, *equations)
    return projected((*inequalities, *known), equations) is not None


def implies(facts: Inequalities, inequality: Affine) -> bool:
    low, high = inequality.bounds()
    if low >= 0 or high <= 0 or not facts:
        return low >= 0
    return inequality in facts or not is_possible(facts, (negated(inequality),))


def open_guards(guards: Iterable[Guard], facts: Inequalities) -> tuple[Guard, ...] | None:
    """What is left to test, given the facts; or None if some guard never holds."""
    left: list[Guard] = []
    for guard in guards:
        sides = guard.inequalities
        unproved = [side for side in sides if not implies(facts, side)]
        if any(implies(facts, negated(side)) for side in unproved):
            return None
        left += [guard] if len(unproved) == len(sides) > 0 else map(Guard.of, unproved)
    return tuple(left)


def greatest(x: Affine, facts: Inequalities) -> int:
    """A number that `x` never exceeds."""
    low, high = x.bounds()
    value = Symbol(low, high)
    system = (x.minus(Affine.of(value)), *relevant(facts, x))
    rows = projected(system, (), frozenset([value]))
    return min([high - 1, *(row.constant for row in rows or () if row.symbols[0][1] < 0)])
