"""Running one operation at once, by a cached plan."""

from collections.abc import Hashable, Sequence
from functools import partial

import numpy as np

from gradmesh.backends.cache import Cache
from gradmesh.backends.lowering import Executable, Lowered
from gradmesh.backends.reference import ReferenceExecutable
from gradmesh.ir import ArrayType, Builder, Constant, Primitive, Program, Value, Var
from gradmesh.ir.builder import escaped_error
from gradmesh.layout import Layout
from gradmesh.primitives.elementwise import Pointwise
from gradmesh.primitives.reduction import Reduce

# Below this, waking the device threads costs more than they save.
THREADED_BYTES = 1 << 21

plans: Cache[Hashable, Executable] = Cache(limit=8192)


def execute(op: Primitive, operands: Sequence[Value]) -> Sequence[Value]:
    constants = [x for x in operands if isinstance(x, Constant)]
    if len(constants) != len(operands):
        raise escaped_error(next(x for x in operands if isinstance(x, Var)))
    key = (op, *[(x.type, x.layout) for x in constants])
    return (plans.get(key) or plans.put(key, _plan(op, constants)))(constants)


def _plan(op: Primitive, operands: Sequence[Constant]) -> Executable:
    builder = Builder()
    results = builder.record(op, [builder.input(x.type) for x in operands])
    program = Program(builder.inputs, builder.equations, results)
    lowered = Lowered(program, [x.layout for x in operands], op.name)
    if not lowered.mesh.is_local or _gains_from_threads(op, lowered):
        return ReferenceExecutable(lowered)
    outputs = list(zip(program.output_types, lowered.output_layouts, strict=True))
    return partial(_run_whole, op, outputs)


def _gains_from_threads(op: Primitive, lowered: Lowered) -> bool:
    """Movement only makes views, and BLAS has threads of its own."""
    (step,) = lowered.plan.steps
    types = [*lowered.program.input_types, *lowered.program.output_types]
    return (
        isinstance(op, Pointwise | Reduce)
        and any(any(placement.axes) for placement in step.operands)
        and max(type.nbytes for type in types) >= THREADED_BYTES
    )


@np.errstate(all="ignore")
def _run_whole(
    op: Primitive, outputs: Sequence[tuple[ArrayType, Layout]], operands: Sequence[Constant]
) -> list[Constant]:
    """Devices of one process share memory, so one thread can do the work of all."""
    results = op.evaluate(*[x.whole() for x in operands])
    return [
        Constant(type, layout, result if type.tape else np.asarray(result))
        for (type, layout), result in zip(outputs, results, strict=True)
    ]
