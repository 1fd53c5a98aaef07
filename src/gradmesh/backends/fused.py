"""Several eager operations on large arrays, run as one compiled program."""

from collections.abc import Callable, Hashable
from dataclasses import replace

import gradmesh.backends as backends
from gradmesh.backends.cache import Cache
from gradmesh.backends.eager import Plan
from gradmesh.backends.lowering import Lowered
from gradmesh.ir import Builder, Constant, Program, Value, Var, evaluate, trace
from gradmesh.ir.builder import escaped_error
from gradmesh.ir.printing import format_program
from gradmesh.ir.program import Literal
from gradmesh.primitives.base import Rearrangement
from gradmesh.transforms.simplify import simplify

# From this many elements, NumPy's passes over temporaries cost about as much as compiling once.
FUSED_SIZE = 1 << 22

_plans: Cache[Hashable, Plan] = Cache(limit=256)


def execute_fused(function: Callable[[], Value], what: str) -> Value:
    """Trace a function of concrete values, and run it as machine code."""
    program, captured = trace(lambda: [function()], [])
    inputs = [value for value in captured if isinstance(value, Constant)]
    if len(inputs) < len(captured):
        raise escaped_error(next(value for value in captured if isinstance(value, Var)))
    # A reshape is free, and NumPy is as quick where only the operands are large.
    made = [x for e in program.equations if not isinstance(e.op, Rearrangement) for x in e.results]
    if all(x.type.size < FUSED_SIZE for x in made):
        return evaluate(program, inputs)[0]
    program, numbers = _with_numbers_as_inputs(program)
    inputs += numbers
    key = (format_program(program), *[x.layout.key for x in inputs])
    if (plan := _plans.get(key)) is None:
        lowered = Lowered(simplify(program), [x.layout for x in inputs], what)
        plan = _plans.put(key, Plan(backends.build(lowered), lowered.mesh))
    return plan.run(inputs)[0]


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
