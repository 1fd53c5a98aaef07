"""Running one operation at once, by a cached plan."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

import gradmesh.backends as backends
from gradmesh.backends import bands
from gradmesh.backends.cache import Cache
from gradmesh.backends.lowering import Executable, Lowered
from gradmesh.backends.reference import ReferenceExecutable
from gradmesh.backends.transfer import move
from gradmesh.ir import ArrayType, Builder, Constant, Primitive, Program, Value, Var, trace
from gradmesh.ir.builder import escaped_error
from gradmesh.layout import Layout, Mesh
from gradmesh.primitives.calls import CompiledCall
from gradmesh.primitives.placement import Relayout
from gradmesh.transforms.simplify import simplify


class Plan(NamedTuple):
    run: Executable
    mesh: Mesh


plans: Cache[Hashable, Plan] = Cache(limit=8192)


def execute(op: Primitive, operands: Sequence[Any]) -> Sequence[Value]:
    # This is on the path of every eager operation, so the usual counts skip the loop.
    try:
        key: tuple[Any, ...]
        if len(operands) == 2:
            x, y = operands
            key = (op, x.type, x.layout.key, y.type, y.layout.key)
        elif len(operands) == 1:
            key = (op, operands[0].type, operands[0].layout.key)
        else:
            key = (op, *[(x.type, x.layout.key) for x in operands])
    except AttributeError:
        raise escaped_error(next(x for x in operands if isinstance(x, Var))) from None
    plan = plans.get(key)
    if plan is None and isinstance(op, CompiledCall):
        # The call keeps its own plans, so that their code and memory go when it does.
        if "plans" not in op.cache:
            op.cache["plans"] = Cache(limit=256)
        own: Cache[Hashable, Plan] = op.cache["plans"]
        plan = own.get(key[1:]) or own.put(key[1:], _plan(op, operands))
    elif plan is None:
        plan = _plan(op, operands)
        # Loops and callbacks are new at each call, and would only crowd out other plans.
        if not (op.bodies or op.has_effects):
            plans.put(key, plan)
    return plan.run(operands)


def execute_together(function: Callable[[], Value], what: str) -> Value:
    """Run a function's operations as one program, so that its last layout reaches the first."""
    program, captured = trace(lambda: [function()], [])
    for value in captured:
        if isinstance(value, Var):
            raise escaped_error(value)
    inputs = [value for value in captured if isinstance(value, Constant)]
    return _by_device(Lowered(program, [x.layout for x in inputs], what))(inputs)[0]


def _plan(op: Primitive, operands: Sequence[Constant]) -> Plan:
    builder = Builder()
    results = builder.record(op, [builder.input(x.type) for x in operands])
    if isinstance(op, Relayout) and op.layout.mesh != operands[0].layout.mesh:
        op.layout.mesh.require_own()
        return Plan(lambda inputs: [move(inputs[0], op.layout)], op.layout.mesh)
    program = Program(builder.inputs, builder.equations, results)
    has_tapes = any(value.type.tape for value in (*operands, *results))
    if op.bodies and not has_tapes:
        program = simplify(program)
    lowered = Lowered(program, [x.layout for x in operands], op.name)
    if isinstance(op, CompiledCall):
        return Plan(backends.build(lowered), lowered.mesh)
    is_whole = lowered.mesh.is_local and lowered.mesh.backend == "native"
    if not is_whole or any(equation.op.needs_devices for equation in program.walk()):
        return Plan(_by_device(lowered), lowered.mesh)
    evaluate = bands.evaluator(op, program.input_types, lowered.mesh)
    run = _on_whole_arrays(evaluate, program.output_types, lowered.output_layouts)
    return Plan(run, lowered.mesh)


def _on_whole_arrays(
    evaluate: Callable[..., Sequence[Any]], types: Sequence[ArrayType], layouts: Sequence[Layout]
) -> Executable:
    """Devices of one process share memory, so no shard has to move."""
    quietly = np.errstate(all="ignore")(evaluate)

    def run(operands: Sequence[Constant]) -> list[Constant]:
        results = quietly(*[x.whole() for x in operands])
        return [
            Constant(type, layout, result if type.tape else np.asarray(result))
            for type, layout, result in zip(types, layouts, results, strict=True)
        ]

    if len(types) != 1 or types[0].tape:
        return run
    type, layout = types[0], layouts[0]
    return lambda xs: [Constant(type, layout, np.asarray(quietly(*[x.whole() for x in xs])[0]))]


def _by_device(lowered: Lowered) -> Executable:
    types = (*lowered.program.input_types, *lowered.program.output_types)
    # XLA's tapes last for one program, so one that outlives it is kept on the host.
    by_numpy = lowered.mesh.backend == "native" or any(type.tape for type in types)
    return ReferenceExecutable(lowered) if by_numpy else backends.build(lowered)
