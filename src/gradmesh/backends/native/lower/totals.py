"""Recognising stores that only add to what an element holds.

s = where(c, s + x, s) - y   ->   add, with the term where(c, x, 0) - y
"""

from gradmesh.backends.native.ir.expressions import Node, constant, operation
from gradmesh.backends.native.ir.statements import Store
from gradmesh.backends.native.lower.domains import reads_own_element
from gradmesh.primitives.arrays.reduction import identity

# A total is near the top of its expression, and looking deeper could take exponential time.
DEEPEST = 6


def as_total(store: Store) -> tuple[str, Node] | None:
    """The operation by which a plain store combines its element with a term, and that term."""
    for op in () if store.reduction or store.dynamic else ("add", "maximum", "minimum"):
        if term := _term(store, store.value, op, DEEPEST):
            return op, term[0]
    return None


def _term(store: Store, node: Node, op: str, depth: int) -> list[Node] | None:
    """What a value combines with the element that it replaces, as no nodes or one."""
    if reads_own_element(store, node):
        return []
    if not depth:
        return None
    if node.op == "where":
        condition, *sides = node.operands
        x, y = (_term(store, side, op, depth - 1) for side in sides)
        if x is None or y is None or not (x or y):
            return None
        neutral = constant(identity(op, node.dtype), node.dtype)
        return [operation("where", condition, *(x or [neutral]), *(y or [neutral]))]
    subtracts = (node.op, op) == ("subtract", "add")
    for side in range(1 if subtracts else 2 if node.op == op else 0):
        if (rest := _term(store, node.operands[side], op, depth - 1)) is not None:
            other = node.operands[1 - side]
            other = operation("negative", other) if subtracts else other
            return [operation(op, *rest, other) if rest else other]
    return None
