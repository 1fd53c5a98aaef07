"""Several eager operations on large arrays, run as one compiled program."""

from collections.abc import Callable, Hashable

import gradmesh.backends as backends
from gradmesh.backends.cache import Cache
from gradmesh.backends.eager import Plan
from gradmesh.backends.lowering import Lowered
from gradmesh.ir import Constant, Value, Var, trace
from gradmesh.ir.builder import escaped_error
from gradmesh.ir.printing import format_program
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
    key = (format_program(program), *[x.layout.key for x in inputs])
    if (plan := _plans.get(key)) is None:
        lowered = Lowered(simplify(program), [x.layout for x in inputs], what)
        plan = _plans.put(key, Plan(backends.build(lowered), lowered.mesh))
    return plan.run(inputs)[0]
