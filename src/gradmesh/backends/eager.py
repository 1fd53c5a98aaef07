"""Running one operation at once, by a cached plan."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

import gradmesh.backends as backends
from gradmesh.backends import bands
from gradmesh.backends.cache import Cache
from gradmesh.backends.lowering import Executable, Lowered
from gradmesh.backends.reference import ReferenceExecutable
from gradmesh.backends.transfer import move
from gradmesh.ir import ArrayType, Builder, Constant, Primitive, Program, Value, Var, trace
from gradmesh.ir.builder import escaped_error
from gradmesh.layout import Layout
from gradmesh.layout.mesh import on_close
from gradmesh.primitives.control import interpret
from gradmesh.primitives.placement import Relayout

plans: Cache[Hashable, Executable] = Cache(limit=8192)
on_close.append(lambda mesh: plans.entries.clear())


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
    return (plans.get(key) or plans.put(key, _plan(op, operands)))(operands)


def execute_together(function: Callable[[], Value], what: str) -> Value:
    """Run a function's operations as one program, so that its last layout reaches the first."""
    program, captured = trace(lambda: [function()], [])
    for value in captured:
        if isinstance(value, Var):
            raise escaped_error(value)
    inputs = [value for value in captured if isinstance(value, Constant)]
    return _by_device(Lowered(program, [x.layout for x in inputs], what))(inputs)[0]


def _plan(op: Primitive, operands: Sequence[Constant]) -> Executable:
    builder = Builder()
    results = builder.record(op, [builder.input(x.type) for x in operands])
    if isinstance(op, Relayout) and op.layout.mesh != operands[0].layout.mesh:
        return lambda inputs: [move(inputs[0], op.layout)]
    program = Program(builder.inputs, builder.equations, results)
    lowered = Lowered(program, [x.layout for x in operands], op.name)
    if not lowered.mesh.is_local or lowered.mesh.backend != "native":
        return _by_device(lowered)
    evaluate = bands.evaluator(op, program.input_types, lowered.mesh)
    return _on_whole_arrays(evaluate, program.output_types, lowered.output_layouts)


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
    if lowered.mesh.backend != "native":
        return backends.build(lowered)
    programs = lowered.device_programs
    largest = max(t.nbytes for t in (*programs[0].input_types, *programs[0].output_types))
    if programs[0].has_effects or largest >= bands.THREADED_BYTES:
        return ReferenceExecutable(lowered)
    outputs = list(zip(lowered.program.output_types, lowered.output_layouts, strict=True))

    @np.errstate(all="ignore")
    def run_in_turn(inputs: Sequence[Constant]) -> list[Constant]:
        shards = [x.shards() for x in lowered.shard_sources(inputs)]
        results = [interpret(p, [own[n] for own in shards]) for n, p in enumerate(programs)]
        return [
            Constant(type, layout, shards=[own[position] for own in results])
            for position, (type, layout) in enumerate(outputs)
        ]

    return run_in_turn
