"""Forward-mode differentiation.

y = sin(x)   ->   y = sin(x); dy = dx * cos(x)
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from gradmesh.ir import Equation, Program, Value, Values, Var, bind, evaluate, is_inexact, trace
from gradmesh.ir.primitive import Primitive, Tangent, Tangents
from gradmesh.primitives.arrays.movement import filled
from gradmesh.primitives.control.calls import CompiledCall, Custom, Duals, OwnRules
from gradmesh.primitives.control.loop_switch import Loop, Switch, switch
from gradmesh.primitives.control.tape import zeros
from gradmesh.transforms.dependence import behind, mask_of, positions, result_sources, union
from gradmesh.transforms.effects import silenced, without_effects

# (operation, operands, their tangents, the positions of the results that need tangents, and the
# results, if it has already run)
NestedRule = Callable[[Primitive, Values, Tangents, Sequence[int], Values | None], Duals]


def push_tangents(
    program: Program,
    inputs: Values,
    tangents: Tangents,
    wanted: Sequence[int],
    nested_rule: NestedRule,
) -> Duals:
    """Emit a program and the tangents of its outputs at the `wanted` positions.

    Operations with nested programs go to `nested_rule`, which is where the two modes differ.
    """
    useful = behind(program, [program.outputs[position] for position in wanted], derivative=True)
    derivatives: dict[Value, Tangent] = dict(zip(program.inputs, tangents, strict=True))

    def push(equation: Equation, operands: list[Value]) -> Values:
        op = equation.op
        incoming = [derivatives.get(value) for value in equation.operands]
        results = _known_results(equation)
        outgoing: Tangents = ()
        if op.bodies or isinstance(op, OwnRules):
            active, passing = _activity(equation, mask_of(incoming), useful)
            incoming = [t if passing >> p & 1 else None for p, t in enumerate(incoming)]
            if active:
                results, outgoing = nested_rule(op, operands, incoming, active, results)
            elif results is None:
                results = bind(op, *operands)
        else:
            results = bind(op, *operands) if results is None else results
            if any(incoming) and any(r in useful and is_inexact(r.dtype) for r in equation.results):
                passes = op.differentiable(len(operands))
                incoming = [t if p in passes else None for p, t in enumerate(incoming)]
                outgoing = op.jvp(operands, results, incoming) if any(incoming) else ()
        derivatives.update(zip(equation.results, outgoing, strict=False))
        return results

    return evaluate(program, inputs, push), [derivatives.get(program.outputs[p]) for p in wanted]


def _known_results(equation: Equation) -> Values | None:
    """The results of an equation that ran as it was recorded."""
    if not equation.results:
        ran = any(isinstance(x, Var) and x.known for x in equation.operands)
        return () if ran else None
    return [result.known for result in equation.results if result.known] or None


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


def jvp(program: Program, inputs: Values, tangents: Tangents, wanted: Sequence[int]) -> Duals:
    """Emit a program's outputs, and the tangents of those at the `wanted` positions."""
    return push_tangents(program, inputs, tangents, wanted, _nested_jvp)


def spread(count: int, chosen: Sequence[int], values: Tangents) -> list[Tangent]:
    """A list of `count` with `values` at the chosen positions and None elsewhere."""
    placed = dict(zip(chosen, values, strict=True))
    return [placed.get(position) for position in range(count)]


def _dense_jvp(
    program: Program, inputs: Values, tangents: Tangents, wanted: Sequence[int]
) -> list[Value]:
    outputs, derivatives = jvp(program, inputs, tangents, wanted)
    pairs = zip(wanted, derivatives, strict=True)
    return [*outputs, *(tangent or zeros(outputs[position].type) for position, tangent in pairs)]


def _nested_jvp(
    op: Primitive,
    operands: Values,
    tangents: Tangents,
    active: Sequence[int],
    known: Values | None,
) -> Duals:
    if isinstance(op, Custom):
        return push_custom(op, operands, tangents)
    if isinstance(op, CompiledCall):
        results = bind(op, *operands) if known is None else known
        return results, spread(len(results), active, _compiled_jvp(op, operands, tangents, active))
    op = op if known is None else silenced(op)
    if isinstance(op, OwnRules):
        return op.push(operands, tangents)
    if isinstance(op, Loop):
        results = _loop_jvp(op, operands, tangents, active)
    elif isinstance(op, Switch):
        branches = [partial(_dense_jvp, b, operands[1:], tangents[1:], active) for b in op.branches]
        results = switch(operands[0], branches, type(op))
    else:
        results = bind(op, *operands) if known is None else known
        return results, op.jvp(operands, results, tangents)
    count = len(results) - len(active)
    return results[:count], spread(count, active, results[count:])


def push_custom(op: Custom, operands: Values, tangents: Tangents) -> Duals:
    op.check_varied([position for position, tangent in enumerate(tangents) if tangent])
    own = slice(1, 1 + op.arguments)
    both = op.push(*operands[1:], *filled(tangents[own], operands[own]))
    results = both[: len(both) // 2]
    return results, [t if is_inexact(t.dtype) else None for t in both[len(results) :]]


def _compiled_jvp(
    op: CompiledCall, operands: Values, tangents: Tangents, active: Sequence[int]
) -> Values:
    given = [position for position, tangent in enumerate(tangents[1:]) if tangent]
    count = len(operands) - 1

    def push(*values: Value) -> list[Value]:
        body = without_effects(op.branches[0])
        both = _dense_jvp(body, values[:count], spread(count, given, values[count:]), active)
        return both[len(body.outputs) :]

    return op.derive(("jvp", *given, None, *active), push, [*operands[1:], *filter(None, tangents)])


def _loop_jvp(op: Loop, operands: Values, tangents: Tangents, active: Sequence[int]) -> Values:
    count = op.carried

    def step(*state: Value) -> list[Value]:
        state_tangents = [*spread(count, active, state[count:]), *tangents[count:]]
        return _dense_jvp(op.body, [*state[:count], *operands[count:]], state_tangents, active)

    state = [*operands[:count], *(tangents[p] or zeros(operands[p].type) for p in active)]
    body, constants = trace(step, [value.type for value in state])
    return bind(replace(op, body=body), *state, *constants)
