"""Removing work: dead code, unchanging loop state, and what a loop computes again and again.

    Loop(x): t = w * 2; x = x + t; unused = sin(x)   ->   t = w * 2; Loop(x): x = x + t

Sharing and each primitive's own rewrites happen whenever a program is built.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from weakref import WeakSet

from gradmesh.ir import Environment, Equation, Program, Value, Values, evaluate, rewrite
from gradmesh.ir.builder import bind, trace
from gradmesh.ir.primitive import Primitive
from gradmesh.primitives.arrays.movement import broadcast_to
from gradmesh.primitives.arrays.ranges import MaskDerivative
from gradmesh.primitives.control.calls import Call
from gradmesh.primitives.control.loop_switch import Loop, Switch, switch
from gradmesh.transforms.dependence import behind, mask_of, positions, result_sources, union

# Each level of a nested derivative prunes again, and must not look through all those inside it.
_pruned: WeakSet[Program] = WeakSet()


def simplify(program: Program, keep_calls: bool = False) -> Program:
    """The same function with less work. Its inputs stay as they are.

    Calls are inlined, which loses their custom derivatives, unless `keep_calls` is set.
    """
    program = prune(program)
    if not keep_calls and any(isinstance(e.op, Call | MaskDerivative) for e in program.walk()):
        program = _inlined(program)
    if any(equation.op.bodies for equation in program.equations):
        program = prune(rewrite(program, _rebuild))
    return program


def _inlined(program: Program) -> Program:
    def inline(equation: Equation, operands: list[Value]) -> Values:
        if isinstance(op := equation.op, Call):
            return evaluate(op.branches[0], operands[1:], inline)
        if isinstance(op, MaskDerivative):
            return [broadcast_to(operands[0], equation.results[0].shape)]
        return bind(map_bodies(op, _inlined), *operands)

    return prune(rewrite(program, inline))


def is_open(op: Primitive) -> bool:
    """Whether it is a loop or branch whose bodies transformations may rewrite."""
    return isinstance(op, Loop | Switch) and not isinstance(op, Call)


def map_bodies(op: Primitive, change: Callable[[Program], Program]) -> Primitive:
    """A loop or branch with other bodies of the same types; any other operation as it is."""
    if isinstance(op, Loop):
        return replace(op, body=change(op.body))
    return replace(op, branches=tuple(map(change, op.branches))) if isinstance(op, Switch) else op


def prune(program: Program, outputs: Values | None = None) -> Program:
    """Drop what neither the outputs nor an effect need."""
    outputs = program.outputs if outputs is None else outputs
    if program in _pruned and list(outputs) == list(program.outputs):
        return program
    needed = behind(program, outputs, derivative=False)
    kept = [
        _prune_bodies(equation, needed) if is_open(equation.op) else equation
        for equation in program.equations
        if equation.op.has_effects or any(result in needed for result in equation.results)
    ]
    _pruned.add(program := Program(program.inputs, kept, outputs))
    return program


def _prune_bodies(equation: Equation, needed: set[Value]) -> Equation:
    op = equation.op
    live = mask_of(result in needed for result in equation.results)
    sources = result_sources(equation, derivative=False)
    operands = positions(union(sources, live | 1 << len(equation.results)))

    def narrowed(body: Program, inputs: Sequence[int], outputs: Sequence[int]) -> Program:
        body = prune(body, [body.outputs[position] for position in outputs])
        if len(inputs) < len(body.inputs):
            _pruned.add(body := replace(body, inputs=[body.inputs[p] for p in inputs]))
        return body

    if isinstance(op, Loop):
        results = [position for position in operands if position < op.carried]
        op = replace(op, body=narrowed(op.body, operands, results))
    else:
        assert isinstance(op, Switch)
        results, inputs = positions(live), [position - 1 for position in operands[1:]]
        op = replace(op, branches=tuple(narrowed(b, inputs, results) for b in op.branches))
    return Equation(
        op,
        [equation.operands[position] for position in operands],
        [equation.results[position] for position in results],
        equation.source,
    )


def _rebuild(equation: Equation, operands: list[Value]) -> Values:
    op = equation.op
    if isinstance(op, Switch) and is_open(op):
        branches = [partial(evaluate, branch, operands[1:], _rebuild) for branch in op.branches]
        return switch(operands[0], branches, type(op))
    return _rebuild_loop(op, operands) if isinstance(op, Loop) else bind(op, *operands)


def _rebuild_loop(op: Loop, operands: Values) -> Values:
    body = op.body
    changing = [p for p in range(op.carried) if p == 0 or body.outputs[p] is not body.inputs[p]]
    values = Environment(body.inputs, operands)
    varying: set[Value] = {body.inputs[position] for position in changing}
    inside = []
    for equation in body.equations:
        types = [value.type for value in equation.operands]
        if varying.isdisjoint(equation.operands) and equation.op.may_hoist(*types):
            values.replay([equation], lambda own, given: own.op.hoisted(operands[0], *given))
        else:
            inside.append(equation)
            varying.update(equation.results)

    def step(*state: Value) -> list[Value]:
        values.write([body.inputs[position] for position in changing], state)
        values.replay(inside, _rebuild)
        return values.read([body.outputs[position] for position in changing])

    state = [operands[position] for position in changing]
    program, constants = trace(step, [value.type for value in state])
    final = dict(zip(changing, bind(replace(op, body=program), *state, *constants), strict=True))
    return [final.get(position, operands[position]) for position in range(op.carried)]


def without_unused(program: Program, captured: Values) -> tuple[Program, list[Value]]:
    """Prune a traced program, and drop the captured values that it then does not read."""
    program = prune(program)
    used = {*program.outputs, *(x for equation in program.equations for x in equation.operands)}
    declared = len(program.inputs) - len(captured)
    kept = {
        var: x for var, x in zip(program.inputs[declared:], captured, strict=True) if var in used
    }
    return replace(program, inputs=[*program.inputs[:declared], *kept]), list(kept.values())
