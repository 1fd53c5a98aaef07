"""Forward-mode differentiation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from gradmesh.ir import Equation, Program, Tangent, Value, bind, trace
from gradmesh.ir.program import Environment
from gradmesh.primitives.control import Loop, Switch, switch
from gradmesh.primitives.tape import zeros
from gradmesh.transforms.dependence import behind, mask_of, positions, result_sources, union

Duals = tuple[Sequence[Value], Sequence[Tangent]]
# (equation, operands, their tangents, the positions of the results that need tangents)
Rule = Callable[[Equation, Sequence[Value], Sequence[Tangent], Sequence[int]], Duals]


def push_tangents(
    program: Program,
    inputs: Sequence[Value],
    tangents: Sequence[Tangent],
    wanted: Sequence[int],
    nested_rule: Rule,
) -> Duals:
    """Emit a program and the tangents of its outputs at the `wanted` positions.

    Operations with nested programs go to `nested_rule`, which is where the two modes differ.
    """
    useful = behind(program, [program.outputs[position] for position in wanted], derivative=True)
    values = Environment(zip(program.inputs, inputs, strict=True))
    derivatives: dict[Value, Tangent] = dict(zip(program.inputs, tangents, strict=True))
    for equation in program.replay():
        op, operands = equation.op, values.read(equation.operands)
        incoming = [derivatives.get(value) for value in equation.operands]
        active, passing = _activity(equation, mask_of(incoming), useful)
        incoming = [t if passing >> position & 1 else None for position, t in enumerate(incoming)]
        outgoing: Sequence[Tangent] = ()
        if active and op.bodies:
            results, outgoing = nested_rule(equation, operands, incoming, active)
        else:
            results = [r.known for r in equation.results if r.known] or bind(op, *operands)
            if active:
                outgoing = op.jvp(operands, results, incoming)
        values.write(equation.results, results)
        derivatives.update(zip(equation.results, outgoing, strict=False))
    return values.read(program.outputs), [derivatives.get(program.outputs[p]) for p in wanted]


def _activity(equation: Equation, given: int, useful: set[Value]) -> tuple[list[int], int]:
    """The results that have a useful tangent, and the mask of the operands behind those."""
    if not given:
        return [], 0
    sources = result_sources(equation, derivative=True)
    chosen = mask_of(result in useful for result in equation.results)
    if isinstance(equation.op, Loop):
        # State that only feeds other state needs its tangent too.
        chosen = union(sources, chosen) & ((1 << len(sources)) - 1)
    active = [position for position in positions(chosen) if sources[position] & given]
    return active, union(sources, sum(1 << position for position in active))


def jvp(
    program: Program, inputs: Sequence[Value], tangents: Sequence[Tangent], wanted: Sequence[int]
) -> Duals:
    """Emit a program's outputs, and the tangents of those at the `wanted` positions."""
    return push_tangents(program, inputs, tangents, wanted, _nested_jvp)


def spread(count: int, chosen: Sequence[int], values: Sequence[Tangent]) -> list[Tangent]:
    """A list of `count` with `values` at the chosen positions and None elsewhere."""
    placed = dict(zip(chosen, values, strict=True))
    return [placed.get(position) for position in range(count)]


def _dense_jvp(
    program: Program, inputs: Sequence[Value], tangents: Sequence[Tangent], wanted: Sequence[int]
) -> list[Value]:
    outputs, derivatives = jvp(program, inputs, tangents, wanted)
    pairs = zip(wanted, derivatives, strict=True)
    return [*outputs, *(tangent or zeros(outputs[position].type) for position, tangent in pairs)]


def _nested_jvp(
    equation: Equation,
    operands: Sequence[Value],
    tangents: Sequence[Tangent],
    active: Sequence[int],
) -> Duals:
    op, count = equation.op, len(equation.results)
    if isinstance(op, Loop):
        results = _loop_jvp(op, operands, tangents, active)
    elif isinstance(op, Switch):
        branches = [partial(_dense_jvp, b, operands[1:], tangents[1:], active) for b in op.branches]
        results = switch(operands[0], branches)
    else:
        results = bind(op, *operands)
        return results, op.jvp(operands, results, tangents)
    return results[:count], spread(count, active, results[count:])


def _loop_jvp(
    op: Loop, operands: Sequence[Value], tangents: Sequence[Tangent], active: Sequence[int]
) -> Sequence[Value]:
    count = op.carried

    def step(*state: Value) -> list[Value]:
        state_tangents = [*spread(count, active, state[count:]), *tangents[count:]]
        return _dense_jvp(op.body, [*state[:count], *operands[count:]], state_tangents, active)

    state = [*operands[:count], *(tangents[p] or zeros(operands[p].type) for p in active)]
    body, constants = trace(step, [value.type for value in state])
    return bind(replace(op, body=body), *state, *constants)
