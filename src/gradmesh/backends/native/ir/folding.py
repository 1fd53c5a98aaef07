"""Keeping integer arithmetic affine, and comparisons of positions as guards.

    add(index i, index n)                   ->   index i + n
    where(less(index i, index n), x, 0)     ->   guarded(n - i - 1 >= 0, x, 0)

A condition on positions alone is a guarded node between true and false.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from gradmesh.backends.native.ir.expressions import (
    Affine,
    Guard,
    Inequalities,
    Node,
    Substitution,
    Symbol,
    constant,
    reachable,
    undecided,
)
from gradmesh.backends.native.ir.inequalities import implies, negated, open_guards
from gradmesh.ir import BOOL, INDEX, DType
from gradmesh.layout import Interval
from gradmesh.primitives.arrays.elementwise import SCALAR_OPS

# Affine forms stand for exact values, so none may wrap. This leaves room to add a few together.
LARGEST = 1 << 60
ALL_INTEGERS = (-(1 << 63), 1 << 63)
# NumPy and the generated code agree on these to the last bit.
_EXACT = {"add", "subtract", "multiply", "negative", "abs", "maximum", "minimum", "less", "equal"}
_EXACT |= {"less_equal", "not_equal", "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert"}


def fits(interval: Interval) -> bool:
    return interval[0] >= -LARGEST and interval[1] <= LARGEST


def integer(position: Affine) -> Node:
    if position.is_constant:
        return constant(position.constant)
    return Node("index", INDEX, position=position)


def affine_of(node: Node) -> Affine | None:
    if node.op == "constant" and node.dtype == INDEX:
        return Affine(int(node.detail))
    return node.position if node.op == "index" else None


def guarded(guards: Iterable[Guard], inside: Node, outside: Node) -> Node:
    left = undecided(guards)
    if not left:
        return outside if left is None else inside
    return Node("guarded", inside.dtype, [inside, outside], guards=left)


def holding(inequalities: Iterable[Affine]) -> Node:
    return guarded(map(Guard.of, inequalities), constant(True, BOOL), constant(False, BOOL))


def inequalities_of(condition: Node) -> Inequalities | None:
    """Inequalities that all hold exactly where the condition does, if it is one on positions."""
    if condition.op == "constant":
        return () if condition.detail else (Affine(-1),)
    if condition.op == "guarded" and all(x.op == "constant" for x in condition.operands):
        sides = tuple(side for guard in condition.guards for side in guard.inequalities)
        inside, outside = (bool(x.detail) for x in condition.operands)
        return sides if inside > outside else None
    return None


def at_least_zero(x: Affine, facts: Inequalities = ()) -> Inequalities:
    """The same condition, with no symbol that is just the smaller or larger of two forms."""
    for symbol, step in x.symbols:
        node = symbol.definition
        if node is None or node.op not in ("minimum", "maximum"):
            continue
        forms = list(filter(None, map(affine_of, node.operands)))
        options = [x.substituted({symbol: form}) for form in forms]
        if len(options) < 2 or not all(fits(option.bounds()) for option in options):
            continue
        if (node.op == "minimum") != (step > 0):
            # Either is enough, which is no conjunction unless one of them never holds.
            options = [y for y in options if not implies(facts, negated(y))]
            if len(options) != 1:
                continue
        return tuple(y for option in options for y in at_least_zero(option, facts))
    return (x,)


def linear(op: str, forms: Sequence[Affine]) -> Affine | None:
    """The result of an operation as an affine form, if it is one that cannot wrap."""
    match op, forms:
        case "add", [x, y]:
            result = x.plus(y)
        case "subtract", [x, y]:
            result = x.minus(y)
        case "negative", [x]:
            result = x.times(-1)
        case "multiply", [x, y] if x.is_constant or y.is_constant:
            result = y.times(x.constant) if x.is_constant else x.times(y.constant)
        case _:
            return None
    return result if fits(result.bounds()) else None


def _of_positions(op: str, forms: Sequence[Affine], facts: Inequalities) -> Node | None:
    if result := linear(op, forms):
        return integer(result)
    if len(forms) != 2:
        return None
    x, y = forms
    excess = y.minus(x)
    if op in ("minimum", "maximum"):
        for smaller, larger in ((x, y), (y, x)):
            if implies(facts, larger.minus(smaller)):
                return integer(smaller if op == "minimum" else larger)
    tests = {
        "less": [excess.shifted(-1)],
        "less_equal": [excess],
        "equal": [excess, x.minus(y)],
        "not_equal": [excess, x.minus(y)],
    }
    if op not in tests:
        return None
    sides = [side for test in tests[op] for side in at_least_zero(test, facts)]
    guards = open_guards(map(Guard.of, sides), facts)
    if guards and not fits(excess.bounds()):
        return None
    inside, outside = (constant((op == "not_equal") == flag, BOOL) for flag in (False, True))
    return outside if guards is None else guarded(guards, inside, outside)


def _chosen(condition: Node, x: Node, y: Node) -> Node | None:
    if (sides := inequalities_of(condition)) is not None:
        return guarded(map(Guard.of, sides), x, y)
    compares = condition.op in ("less", "less_equal") and x.dtype.kind in "iu"
    if compares and list(condition.operands) in ([x, y], [y, x]):
        return Node("minimum" if condition.operands[0] is x else "maximum", x.dtype, [x, y])
    return None


def _of_conditions(op: str, operands: Sequence[Node]) -> Node | None:
    sides = list(map(inequalities_of, operands))
    match op, sides:
        case "bitwise_and", [tuple(first), tuple(second)]:
            return holding([*first, *second])
        case "bitwise_and", [(), _] | [_, ()]:
            return operands[sides[0] == ()]
        case "bitwise_invert", [(only,)]:
            return holding([negated(only)])
    return None


def _evaluated(op: str, dtype: DType, operands: Sequence[Node]) -> Node | None:
    if dtype.kind not in "biufc" or not all(x.op == "constant" for x in operands):
        return None
    with np.errstate(all="ignore"):
        values = [np.asarray(x.detail).astype(x.dtype) for x in operands]
        if op == "convert" and np.can_cast(operands[0].dtype, dtype):
            return constant(values[0].astype(dtype), dtype)
        is_exact = op in _EXACT and (dtype.kind != "c" or not any(values))
        return constant(SCALAR_OPS[op].function(*values), dtype) if is_exact else None


def folded(op: str, dtype: DType, operands: Sequence[Node], facts: Inequalities = ()) -> Node:
    """An operation's node, or a simpler one with the same value wherever the facts hold."""
    simpler = None
    if op == "where":
        simpler = _chosen(*operands)
    elif operands[0].op in ("constant", "index", "guarded") or dtype == BOOL:
        forms = list(filter(None, map(affine_of, operands)))
        if len(forms) == len(operands):
            simpler = _of_positions(op, forms, facts)
        elif operands[0].dtype == BOOL:
            simpler = _of_conditions(op, operands)
        simpler = simpler or _evaluated(op, dtype, operands)
    return simpler or Node(op, dtype, operands)


def interval(node: Node) -> Interval:
    """The half-open range of an integer's values."""
    known: dict[Node, Interval] = {}
    for own in reachable([node]):
        known[own] = _interval(own, [known[x] for x in own.operands])
    return known[node]


def decided_by_ranges(node: Node) -> Node:
    """A comparison, minimum or maximum of integers as what their ranges make it, if they do."""
    is_order = node.op in ("less", "less_equal", "equal", "minimum", "maximum")
    if not is_order or node.operands[0].dtype.kind not in "iu":
        return node
    x, y = node.operands
    (a, b), (c, d) = interval(x), interval(y)
    match node.op:
        case "equal" if x is y:
            return constant(True, BOOL)
        case "less" if b <= c or d - 1 <= a:
            return constant(b <= c, BOOL)
        case "less_equal" if b - 1 <= c or d <= a:
            return constant(b - 1 <= c, BOOL)
        case "minimum" | "maximum" if b - 1 <= c or d - 1 <= a:
            return x if (b - 1 <= c) == (node.op == "minimum") else y
    return node


def _interval(node: Node, operands: Sequence[Interval]) -> Interval:
    if node.dtype.kind not in "iu":
        return (0, 2) if node.dtype == BOOL else ALL_INTEGERS
    whole = int(np.iinfo(node.dtype).min), int(np.iinfo(node.dtype).max) + 1
    found = whole
    match node.op, operands:
        case "constant", _:
            found = int(node.detail), int(node.detail) + 1
        case "index", _:
            found = node.position.bounds()
        case "minimum" | "maximum", [(a, b), (c, d)]:
            found = (min(a, c), min(b, d)) if node.op == "minimum" else (max(a, c), max(b, d))
        case "where" | "guarded", [*_, (a, b), (c, d)]:
            found = min(a, c), max(b, d)
        case "add", [(a, b), (c, d)]:
            found = a + c, b + d - 1
        case "subtract", [(a, b), (c, d)]:
            found = a - d + 1, b - c
        case "remainder", [_, (c, d)] if c > 0:
            found = 0, d - 1
        case "floor_divide", [(a, b), (c, d)] if c > 0 and a >= 0:
            found = a // (d - 1), (b - 1) // c + 1
        case "bitwise_and", _ if natural := [high for low, high in operands if low >= 0]:
            found = 0, min(natural)
        case "convert", [own] if node.operands[0].dtype.kind in "biu":
            found = own
    return found if whole[0] <= found[0] and found[1] <= whole[1] else whole


def rebuilt(roots: Iterable[Node], change: Callable[[Node, list[Node]], Node]) -> dict[Node, Node]:
    """What each node becomes, given what its operands have become."""
    new: dict[Node, Node] = {}
    for node in reachable(roots):
        new[node] = change(node, [new[x] for x in node.operands])
    return new


def substituted(node: Node, operands: Sequence[Node], values: Substitution) -> Node:
    """A node with new operands, and with other forms in place of some axes and symbols."""
    if node.op not in ("load", "index", "guarded"):
        return node.with_operands(operands)
    guards = [guard._replace(position=guard.position.substituted(values)) for guard in node.guards]
    position = node.position.substituted(values)
    return Node(node.op, node.dtype, operands, node.detail, position, tuple(guards))


def lone_symbol(x: Affine) -> Symbol | None:
    return x.symbols[0][0] if x.symbols and x == Affine.of(x.symbols[0][0]) else None
