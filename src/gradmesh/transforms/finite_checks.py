"""Testing the results of the operations that were traced under `check_finite`.

y = log(x)   ->   y = log(x); if y has NaN, or an infinity where x has none: raise
"""

import functools

from gradmesh.ir import BOOL, Equation, Primitive, Program, Value, Values, bind, is_inexact, literal
from gradmesh.ir.replay import rewrite
from gradmesh.ir.source_lines import Watched
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import convert
from gradmesh.primitives.arrays.reduction import reduce
from gradmesh.primitives.control.calls import Reject
from gradmesh.primitives.control.loop_switch import when
from gradmesh.primitives.precision import working
from gradmesh.transforms.simplify import map_bodies


def with_finite_checks(program: Program) -> Program:
    if not any(isinstance(equation.source, Watched) for equation in program.walk()):
        return program
    return rewrite(program, _checked)


def _checked(equation: Equation, operands: list[Value]) -> Values:
    op = map_bodies(equation.op, with_finite_checks)
    results = list(bind(op, *operands))
    if op.bodies or not isinstance(equation.source, Watched):
        return results
    for position, x in enumerate(results):
        if (failed := is_spoiled(op, operands, x)) is not None:
            text = complaint(op, equation.source).replace("{", "{{").replace("}", "}}")
            reject = functools.partial(bind, Reject(FloatingPointError, text, BOOL))
            (passed,) = when(failed, reject, [literal(True, BOOL)])
            # Every reader of the result then comes after its check.
            results[position] = scalar.where(passed, x, x)
    return results


def complaint(op: Primitive, source: str) -> str:
    return f"{op.name} gave NaN or an infinity, on the line {source} or in that line's derivative"


def _anywhere(flags: Value) -> Value:
    return reduce("maximum", flags, range(flags.ndim))


def is_spoiled(op: Primitive, operands: Values, result: Value) -> Value | None:
    """Whether a result holds NaN, or a new infinity. None if it cannot."""
    types = [x.type for x in operands]
    if not is_inexact(result.dtype) or any(type.tape for type in (*types, result.type)):
        return None
    if op.is_identity or op.is_view(*types) or not all(type.size for type in types):
        return None
    result, *given = (convert(x, working(x.dtype)) for x in (result, *operands))
    is_new = scalar.isinf(result)
    for x in given:
        if is_inexact(x.dtype):
            inherited = scalar.isinf(x) if op.is_elementwise else _anywhere(scalar.isinf(x))
            is_new = scalar.bitwise_and(is_new, scalar.bitwise_invert(inherited))
    return _anywhere(scalar.bitwise_or(is_new, scalar.not_equal(result, result)))
