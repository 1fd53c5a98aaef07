"""Roots of sums of squares, whose derivative at the origin is zero like that of `abs`.

The chain rule would multiply the infinite slope of the root by the zero slope of the squares.
"""

from gradmesh.api.lengths.bounded import data_of
from gradmesh.ir import Literal, Value, Var
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import Convert
from gradmesh.primitives.arrays.layout_constraints import Constraint
from gradmesh.primitives.arrays.movement import Broadcast
from gradmesh.primitives.arrays.ranges import MaskDerivative
from gradmesh.primitives.arrays.reduction import Reduce
from gradmesh.primitives.base import Rearrangement
from gradmesh.primitives.linalg.dot import Dot


def is_sum_of_squares(x: Value) -> bool:
    """Whether the trace shows that `x` is zero only where its derivative is."""
    x = data_of(x)
    pending, seen = [x], {x}
    while pending:
        terms = _terms(pending.pop())
        if terms is None:
            return False
        pending += [term for term in terms if term not in seen]
        seen.update(terms)
    return True


def _terms(x: Value) -> list[Value] | None:
    """What must be sums of squares for `x` to be one."""
    if not isinstance(x, Var) or x.equation is None:
        return [] if isinstance(x, Literal) and x.whole() == 0 else None
    op, operands = x.equation.op, list(x.equation.operands)
    is_product = op is scalar.multiply or (isinstance(op, Dot) and op.left == op.right)
    if is_product and _are_alike(*operands):
        return []
    if op is scalar.multiply and isinstance(operands[0], Literal):
        operands.reverse()
    if op in (scalar.multiply, scalar.divide) and isinstance(scale := operands[1], Literal):
        return operands[:1] if scale.whole().real > 0 else None
    if op is scalar.where:
        return operands[1:]
    is_sum = isinstance(op, Reduce) and op.op == "add"
    if is_sum or isinstance(op, Rearrangement | Broadcast | Convert | Constraint | MaskDerivative):
        return operands[:1]
    return operands if op is scalar.add else None


def _are_alike(x: Value, y: Value) -> bool:
    """Equal or conjugate. Eager code does not share the two sides of `(a - b) * (a - b)`."""
    first, second = (z.equation if isinstance(z, Var) else None for z in (x, y))
    if x == y or (second and second.op is scalar.conj and second.operands[0] is x):
        return True
    if not (first and second) or first.op.bodies or first.op.has_effects:
        return False
    return first.op == second.op and list(first.operands) == list(second.operands)
