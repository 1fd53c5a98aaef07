"""Running operations at once. Every eager operation comes through here.

An operation is planned like any program, and each device's part then runs (`by_device`). These
shortcuts give the same result sooner:

| Where | Shortcut |
| --- | --- |
| The mesh is native and within this process | One NumPy call on the whole arrays |
| That, and the arrays are large | The same call, in a band for each thread (`threaded`) |
| A large convolution or the like | One compiled operation |
| A function of several operations makes large arrays | One compiled program |
"""

import contextvars
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gradmesh.backends.build import build
from gradmesh.backends.eager import threaded
from gradmesh.backends.eager.by_device import ReferenceExecutable
from gradmesh.backends.lowered import Executable, Lowered
from gradmesh.backends.plan_cache import MOST_PROGRAMS, Cache
from gradmesh.backends.transfer import move
from gradmesh.ir import ArrayType, Constant, Literal, Program, Value, Values, Var, evaluate
from gradmesh.ir.builder import Builder, escaped_error, trace
from gradmesh.ir.primitive import Primitive
from gradmesh.ir.printing import format_program
from gradmesh.ir.source_lines import watching
from gradmesh.layout import Layout, Mesh
from gradmesh.primitives.arrays.layout_constraints import Relayout
from gradmesh.primitives.control.calls import CompiledCall
from gradmesh.transforms.simplify import simplify


class EagerPlan(NamedTuple):
    run: Executable
    mesh: Mesh


# A plan takes a few kilobytes, and a large model uses some thousands.
plans: Cache[Hashable, EagerPlan] = Cache(limit=8192)
_compiled_plans: Cache[Hashable, EagerPlan] = Cache(MOST_PROGRAMS)
# From this many elements, NumPy's passes over temporaries cost about as much as compiling once.
FUSED_SIZE = 1 << 22
# From this many multiplications, a few dozen calls in NumPy cost as much as compiling once.
COMPILED_ARITHMETIC = 1 << 25


# NumPy keeps its floating-point settings in a context. Entering `np.errstate` takes a microsecond.
SILENT = contextvars.Context()
SILENT.run(np.seterr, all="ignore")


def quietly(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function that reads no context variable, with no floating-point warnings."""
    return SILENT.copy().run(function, *args)


def execute(op: Primitive, operands: Sequence[Any]) -> Values:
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
            op.cache["plans"] = Cache(MOST_PROGRAMS)
        own: Cache[Hashable, EagerPlan] = op.cache["plans"]
        plan = own.get(key[1:]) or own.put(key[1:], _plan(op, operands))
    elif plan is None and op.arithmetic(*(x.type for x in operands)) >= COMPILED_ARITHMETIC:
        plan = _compiled_plans.get(key) or _compiled_plans.put(key, _plan(op, operands, True))
    elif plan is None:
        plan = _plan(op, operands)
        # Loops and callbacks are new at each call, and would only crowd out other plans.
        if not (op.bodies or op.has_effects):
            plans.put(key, plan)
    return plan.run(operands)


def execute_together(function: Callable[[], Value], what: str, compiles: bool = False) -> Value:
    """Run a function's operations as one program, so that its last layout reaches the first.

    One that `compiles` does so only if it makes large arrays, or reads them twice.
    """
    program, captured = trace(lambda: [function()], [])
    inputs = [value for value in captured if isinstance(value, Constant)]
    if len(inputs) < len(captured):
        raise escaped_error(next(value for value in captured if isinstance(value, Var)))
    if not compiles:
        return _by_device(Lowered(program, [x.layout for x in inputs], what))(inputs)[0]
    working = [e for e in program.equations if not e.op.is_view(*(x.type for x in e.operands))]
    made = sum(x.type.size >= FUSED_SIZE for e in working for x in e.results)
    passes = sum(any(x.type.size >= FUSED_SIZE for x in e.operands) for e in working)
    if not made and passes < 2:
        return evaluate(program, inputs)[0]
    program, numbers = _with_numbers_as_inputs(program)
    inputs += numbers
    key = (format_program(program), watching.get(), *[x.layout.key for x in inputs])
    if (plan := _compiled_plans.get(key)) is None:
        lowered = Lowered(simplify(program), [x.layout for x in inputs], what)
        plan = _compiled_plans.put(key, EagerPlan(build(lowered), lowered.mesh))
    return plan.run(inputs)[0]


def _plan(op: Primitive, operands: Sequence[Constant], compiles: bool = False) -> EagerPlan:
    builder = Builder()
    results = builder.record(op, [builder.input(x.type) for x in operands])
    if isinstance(op, Relayout) and op.layout.mesh != operands[0].layout.mesh:
        op.layout.mesh.require_own()
        return EagerPlan(lambda inputs: [move(inputs[0], op.layout)], op.layout.mesh)
    program = Program(builder.inputs, builder.equations, results)
    has_tapes = any(value.type.tape for value in (*operands, *results))
    if op.bodies and not has_tapes:
        program = simplify(program)
    lowered = Lowered(program, [x.layout for x in operands], op.name)
    if compiles or isinstance(op, CompiledCall):
        return EagerPlan(build(lowered), lowered.mesh)
    is_whole = lowered.mesh.is_local and lowered.mesh.backend == "native"
    if not is_whole or any(equation.op.needs_devices for equation in program.walk()):
        return EagerPlan(_by_device(lowered), lowered.mesh)
    evaluate = threaded.evaluator(op, program.input_types, lowered.mesh)
    is_pure = not (op.bodies or op.has_effects)
    quiet = partial(quietly, evaluate) if is_pure else np.errstate(all="ignore")(evaluate)
    run = _on_whole_arrays(quiet, program.output_types, lowered.output_layouts)
    return EagerPlan(run, lowered.mesh)


def _on_whole_arrays(
    evaluate: Callable[..., Sequence[Any]], types: Sequence[ArrayType], layouts: Sequence[Layout]
) -> Executable:
    """Devices of one process share memory, so no shard has to move."""

    def run(operands: Sequence[Constant]) -> list[Constant]:
        results = evaluate(*[x.whole() for x in operands])
        return [
            Constant(type, layout, result if type.tape else np.asarray(result))
            for type, layout, result in zip(types, layouts, results, strict=True)
        ]

    if len(types) != 1 or types[0].tape:
        return run
    type, layout = types[0], layouts[0]
    return lambda xs: [Constant(type, layout, np.asarray(evaluate(*[x.whole() for x in xs])[0]))]


def _by_device(lowered: Lowered) -> Executable:
    types = (*lowered.program.input_types, *lowered.program.output_types)
    # XLA's tapes last for one program, so one that outlives it is kept on the host.
    by_numpy = lowered.mesh.backend == "native" or any(type.tape for type in types)
    return ReferenceExecutable(lowered) if by_numpy else build(lowered)


def _with_numbers_as_inputs(program: Program) -> tuple[Program, list[Constant]]:
    """So that a function does not compile again for each new number that it is given."""
    builder, numbers = Builder(), []

    def passed(x: Value) -> Value:
        if not isinstance(x, Literal):
            return x
        numbers.append(Constant.of(x.whole()))
        return builder.input(x.type)

    equations = [replace(e, operands=list(map(passed, e.operands))) for e in program.equations]
    return Program([*program.inputs, *builder.inputs], equations, program.outputs), numbers
