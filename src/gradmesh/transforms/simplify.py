"""Removing work: dead code, unchanging loop state, and what a loop computes again and again.

Sharing and each primitive's own rewrites happen whenever a program is built.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from weakref import WeakSet

from gradmesh.ir import Equation, Primitive, Program, Value, bind, trace
from gradmesh.ir.program import Environment, replay
from gradmesh.ir.source import source_line
from gradmesh.ir.stages import after
from gradmesh.primitives import scalar
from gradmesh.primitives.calls import Call
from gradmesh.primitives.control import Loop, Switch, switch
from gradmesh.primitives.dot import Dot
from gradmesh.primitives.elementwise import CheckIndex, Pointwise
from gradmesh.primitives.movement import Reshape, Transpose
from gradmesh.primitives.placement import Constraint
from gradmesh.primitives.reduction import Reduce
from gradmesh.transforms.dependence import behind, mask_of, positions, result_sources, union

# Each level of a nested derivative prunes again, and must not look through all those inside it.
_pruned: WeakSet[Program] = WeakSet()


def simplify(program: Program, keep_calls: bool = False) -> Program:
    """The same function with less work. Its inputs stay as they are.

    Calls are inlined, which loses their custom derivatives, unless `keep_calls` is set.
    """
    program = prune(after("trace", program))
    if not keep_calls and any(isinstance(equation.op, Call) for equation in program.walk()):
        program = _retraced(program, _inlined)
    if any(equation.op.bodies for equation in program.equations):
        program = _retraced(program, _rebuild)
    return after("simplify", program)


def _retraced(program: Program, emit: Callable[[Program, Sequence[Value]], list[Value]]) -> Program:
    return prune(trace(lambda *inputs: emit(program, inputs), program.input_types)[0])


def _inlined(program: Program, inputs: Sequence[Value]) -> list[Value]:
    values = Environment(zip(program.inputs, inputs, strict=True))
    for equation in program.replay():
        op, operands = equation.op, values.read(equation.operands)
        results: Sequence[Value]
        if isinstance(op, Call):
            results = _inlined(op.branches[0], operands[1:])
        else:
            results = bind(map_bodies(op, lambda body: _retraced(body, _inlined)), *operands)
        values.write(equation.results, results)
    return values.read(program.outputs)


def is_open(op: Primitive) -> bool:
    """Whether it is a loop or branch whose bodies transformations may rewrite."""
    return isinstance(op, Loop | Switch) and not isinstance(op, Call)


def map_bodies(op: Primitive, change: Callable[[Program], Program]) -> Primitive:
    """A loop or branch with other bodies of the same types; any other operation as it is."""
    if isinstance(op, Loop):
        return replace(op, body=change(op.body))
    return replace(op, branches=tuple(map(change, op.branches))) if isinstance(op, Switch) else op


def prune(program: Program, outputs: Sequence[Value] | None = None) -> Program:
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


def _rebuild(program: Program, inputs: Sequence[Value]) -> list[Value]:
    values = Environment(zip(program.inputs, inputs, strict=True))
    _emit(program.equations, values)
    return values.read(program.outputs)


def _emit(equations: Sequence[Equation], values: Environment) -> None:
    for equation in replay(equations):
        op, operands = equation.op, values.read(equation.operands)
        if isinstance(op, Loop):
            results = _rebuild_loop(op, operands)
        elif isinstance(op, Switch) and is_open(op):
            results = _rebuild_switch(op, operands[0], operands[1:])
        else:
            results = bind(op, *operands)
        values.write(equation.results, results)


def _rebuild_switch(op: Switch, index: Value, operands: Sequence[Value]) -> Sequence[Value]:
    return switch(index, [partial(_rebuild, branch, operands) for branch in op.branches], type(op))


def _rebuild_loop(op: Loop, operands: Sequence[Value]) -> Sequence[Value]:
    body = op.body
    changing = [p for p in range(op.carried) if p == 0 or body.outputs[p] is not body.inputs[p]]
    values = Environment(zip(body.inputs, operands, strict=True))
    varying: set[Value] = {body.inputs[position] for position in changing}
    inside = []
    for equation in body.equations:
        if _may_hoist(equation) and varying.isdisjoint(equation.operands):
            if isinstance(equation.op, CheckIndex):
                # A loop that never starts must not fail.
                with source_line(equation.source):
                    index = scalar.where(operands[0], values[equation.operands[0]], 0)
                    values.write(equation.results, [equation.op(index)])
            else:
                _emit([equation], values)
        else:
            inside.append(equation)
            varying.update(equation.results)

    def step(*state: Value) -> list[Value]:
        values.write([body.inputs[position] for position in changing], state)
        _emit(inside, values)
        return values.read([body.outputs[position] for position in changing])

    state = [operands[position] for position in changing]
    program, constants = trace(step, [value.type for value in state])
    final = dict(zip(changing, bind(replace(op, body=program), *state, *constants), strict=True))
    return [final.get(position, operands[position]) for position in range(op.carried)]


def _may_hoist(equation: Equation) -> bool:
    """Whether it can run before a loop that may never start, and needs no more memory there."""
    op = equation.op
    if isinstance(op, CheckIndex):
        return op.size <= op.length
    if isinstance(op, Pointwise):
        if op is scalar.power and equation.results[0].dtype.kind == "i":
            return False
        return any(value.shape == equation.results[0].shape for value in equation.operands)
    return isinstance(op, Dot | Reduce | Reshape | Transpose | Constraint)


def without_unused(program: Program, captured: Sequence[Value]) -> tuple[Program, list[Value]]:
    """Prune a traced program, and drop the captured values that it then does not read."""
    program = prune(program)
    used = {*program.outputs, *(x for equation in program.equations for x in equation.operands)}
    declared = len(program.inputs) - len(captured)
    kept = {
        var: x for var, x in zip(program.inputs[declared:], captured, strict=True) if var in used
    }
    return replace(program, inputs=[*program.inputs[:declared], *kept]), list(kept.values())
