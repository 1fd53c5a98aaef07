"""Which operands each result depends on, through any nesting of loops and branches.

Sets of positions are bit masks. Dead code, active tangents and useful cotangents all follow from
this one analysis.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_
from weakref import WeakKeyDictionary

from gradmesh.ir import Equation, Program, Value, is_inexact
from gradmesh.primitives.control.calls import Call
from gradmesh.primitives.control.loop_switch import Loop, Switch

_known: dict[bool, WeakKeyDictionary[Program, list[int]]] = {
    False: WeakKeyDictionary(),
    True: WeakKeyDictionary(),
}


def mask_of(flags: Iterable[object]) -> int:
    return sum(1 << position for position, flag in enumerate(flags) if flag)


def positions(mask: int) -> list[int]:
    found = []
    while mask:
        found.append(position := mask.bit_length() - 1)
        mask ^= 1 << position
    return found[::-1]


def union(masks: Sequence[int], chosen: int) -> int:
    """The union of the masks at the chosen positions."""
    total = 0
    chosen &= (1 << len(masks)) - 1
    while chosen:
        position = chosen.bit_length() - 1
        total, chosen = total | masks[position], chosen ^ 1 << position
    return total


def output_sources(program: Program, derivative: bool) -> list[int]:
    """The inputs behind each output: behind its value, or with `derivative`, its tangent.

    For values, a last entry gives the inputs behind the program's effects.
    """
    if (known := _known[derivative].get(program)) is not None:
        return known
    sources: dict[Value, int] = {
        var: 1 << position
        for position, var in enumerate(program.inputs)
        if is_inexact(var.dtype) or not derivative
    }
    effects = 0
    for equation in program.equations:
        operands = [sources.get(value, 0) for value in equation.operands]
        masks = [union(operands, mask) for mask in result_sources(equation, derivative)]
        sources.update(zip(equation.results, masks, strict=False))
        effects |= 0 if derivative else masks[-1]
    masks = [sources.get(value, 0) for value in program.outputs]
    return _known[derivative].setdefault(program, masks if derivative else [*masks, effects])


def result_sources(equation: Equation, derivative: bool) -> list[int]:
    """The operands behind each result, in the form of `output_sources`."""
    op, count = equation.op, len(equation.operands)
    if isinstance(op, Loop):
        return _loop_sources(op, derivative)
    if isinstance(op, Switch) and not isinstance(op, Call):
        by_branch = [output_sources(branch, derivative) for branch in op.branches]
        masks = [reduce(or_, row) << 1 for row in zip(*by_branch, strict=True)]
        return masks if derivative else [*(m | 1 for m in masks[:-1]), masks[-1] | op.has_effects]
    if derivative:
        passing = sum(1 << position for position in op.differentiable(count))
        return [passing * is_inexact(result.dtype) for result in equation.results]
    everything = (1 << count) - 1
    return [everything] * len(equation.results) + [everything * op.has_effects]


def _loop_sources(op: Loop, derivative: bool) -> list[int]:
    step = output_sources(op.body, derivative)
    if derivative:
        masks = [is_inexact(x.dtype) << position for position, x in enumerate(op.body.outputs)]
    else:
        # The number of trips, and so every result and effect, depends on the predicate.
        masks = [1 << position | 1 for position in range(op.carried)]
        masks.append(step[-1] | op.has_effects)
    while (grown := [mask | union(step[: op.carried], mask) for mask in masks]) != masks:
        masks = grown
    return masks


def behind(program: Program, wanted: Iterable[Value], derivative: bool) -> set[Value]:
    """The values on which the wanted ones depend. For values, effects count as wanted."""
    needed = set(wanted)
    for equation in reversed(program.equations):
        op, operands = equation.op, equation.operands
        if not op.bodies:
            # The same as below, at a fraction of the cost for the long programs of eager code.
            wanted = [result for result in equation.results if result in needed]
            if not derivative:
                needed.update(operands if wanted or op.has_effects else ())
            elif any(is_inexact(result.dtype) for result in wanted):
                needed.update([operands[p] for p in op.differentiable(len(operands))])
            continue
        chosen = mask_of([*(result in needed for result in equation.results), not derivative])
        mask = union(result_sources(equation, derivative), chosen)
        needed.update(equation.operands[position] for position in positions(mask))
    return needed


def threaded_tapes(program: Program) -> list[int]:
    """The positions of the input tapes that, written to or not, become outputs."""
    tapes = {value for value in program.outputs if value.type.tape}
    for equation in reversed(program.equations):
        op, operands = equation.op, equation.operands
        reached = [position for position, x in enumerate(equation.results) if x in tapes]
        if reached and isinstance(op, Switch):
            reached = [p + 1 for branch in op.branches for p in threaded_tapes(branch)]
        tapes.update(operands[position] for position in reached if operands)
    return [position for position, var in enumerate(program.inputs) if var in tapes]
