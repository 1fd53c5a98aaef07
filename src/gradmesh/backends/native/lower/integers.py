"""Integers that serve as positions, as affine forms over symbols; and the checks on indices.

    Loop(i < 10): j = i + 1; k = CheckIndex(11)(j); x[k]   ->   x[i + 1]

The frame's facts, such as the bounds of the loops around it, prove most checks away.
"""

from collections.abc import Hashable, Sequence

import numpy as np

from gradmesh.backends.native.ir import tensors
from gradmesh.backends.native.ir.expressions import (
    Affine,
    Inequalities,
    Node,
    Substitution,
    Symbol,
    constant,
    operation,
    reachable,
)
from gradmesh.backends.native.ir.folding import (
    ALL_INTEGERS,
    LARGEST,
    affine_of,
    at_least_zero,
    decided_by_ranges,
    fits,
    folded,
    holding,
    inequalities_of,
    integer,
    interval,
    linear,
)
from gradmesh.backends.native.ir.inequalities import implies
from gradmesh.backends.native.ir.statements import Check, Let
from gradmesh.backends.native.ir.tensors import Tensor
from gradmesh.backends.native.lower.frame import Frame, held_type
from gradmesh.ir import BOOL, INDEX, ArrayType, Primitive
from gradmesh.primitives.arrays.elementwise import CheckIndex

# No array is this long, so a position beyond it acts as this one does.
FAR = LARGEST >> 8
UNSIGNED = np.dtype(np.uint64)
_COMPARISONS = ("less", "less_equal", "equal", "not_equal")


def _define(frame: Frame, symbol: Symbol) -> Affine:
    node, form = symbol.definition, Affine.of(symbol)
    assert node is not None
    frame.add(Let(symbol), early=True)
    if node.op in ("minimum", "maximum"):
        sign = 1 if node.op == "minimum" else -1
        frame.learn(x.minus(form).times(sign) for x in map(affine_of, node.operands) if x)
    return form


def _form(frame: Frame, node: Node) -> Affine:
    if form := affine_of(node) or frame.symbols.get(node):
        return form
    key: Hashable = node
    if node.op in ("add", "subtract", "negative"):
        forms = [_form(frame, x) for x in node.operands]
        # A sum that may wrap is a symbol, and the same one wherever it is written.
        key = (node.op, *forms)
        form = linear(node.op, forms) or frame.symbols.get(key)
    form = form or _define(frame, Symbol(*interval(node), node))
    frame.symbols[node] = frame.symbols[key] = form
    return form


def position_of(frame: Frame, x: Tensor) -> Affine:
    """An integer scalar as an affine form, which is a new symbol if nothing better is known."""
    return _form(frame, x.at(()))


def near_position_of(frame: Frame, x: Tensor) -> Affine:
    """The same, but no farther from zero than `FAR`, so that adding an index cannot wrap."""
    low, high = (form := position_of(frame, x)).bounds()
    if low >= -FAR and high <= FAR + 1:
        return form
    if (key := ("near", form)) not in frame.symbols:
        below = operation("minimum", integer(form), constant(FAR))
        frame.symbols[key] = _form(frame, operation("maximum", below, constant(-FAR)))
    return frame.symbols[key]


def offset_of(frame: Frame, x: Tensor) -> Affine:
    """A near position that cancels with its negative, as those of a slice's read and write do."""
    if (node := x.at(())).op == "negative":
        return near_position_of(frame, tensors.scalar(node.operands[0])).times(-1)
    return near_position_of(frame, x)


def as_tensor(position: Affine) -> Tensor:
    return tensors.scalar(integer(position))


def excess(op: str, x: Affine, y: Affine) -> Affine | None:
    """What is at least zero exactly where a comparison holds."""
    return y.minus(x).shifted(-(op == "less")) if op in ("less", "less_equal") else None


def condition_of(frame: Frame, node: Node) -> Inequalities | None:
    """The inequalities that a scalar condition amounts to, if any."""
    if node.op in ("less", "less_equal") and node.operands[0].dtype == INDEX:
        side = excess(node.op, *(_form(frame, x) for x in node.operands))
        return side and at_least_zero(side, frame.facts)
    return inequalities_of(node)


def on_symbols(frame: Frame, x: Tensor) -> Tensor | None:
    """An integer scalar, or a comparison of two, as a formula that reads no memory."""
    if x.shape or x.dtype not in (INDEX, BOOL):
        return None
    if (node := x.at(())).dtype == INDEX:
        return as_tensor(_form(frame, node))
    if node.op in ("less", "less_equal") and node.operands[0].dtype == INDEX:
        sides = [integer(_form(frame, side)) for side in node.operands]
        return tensors.scalar(folded(node.op, BOOL, sides, frame.facts))
    return None


def settled(frame: Frame, known: Inequalities, x: Tensor) -> Substitution:
    """The symbols of an integer that choose between two forms, given more that is known."""
    form = affine_of(x.at(())) if x.type == ArrayType((), INDEX) else None
    values: dict[Symbol, Affine] = {}
    for symbol, _ in form.symbols if form else ():
        if (node := symbol.definition) and node.op in ("guarded", "where"):
            test = holding(side for guard in node.guards for side in guard.inequalities)
            sides = condition_of(frame, test if node.guards else node.operands[0])
            chosen = affine_of(node.operands[-2])
            if chosen and sides and all(implies((*frame.facts, *known), y) for y in sides):
                values[symbol] = chosen
    return values


def is_positional(node: Node) -> bool:
    return all(x.op in ("constant", "index", "guarded") for x in reachable([node]))


def _is_positions(x: Tensor) -> bool:
    if x.sources or x.cost or x.dtype != INDEX or not x.shape:
        return False
    form = affine_of(x.at(tensors.any_index(x.shape)))
    return form is not None and max(map(abs, form.bounds())) < FAR


def integer_operation(
    frame: Frame, name: str, result: ArrayType, operands: Sequence[Tensor]
) -> Tensor | None:
    """An operation on positions, as a formula that costs nothing; or None for any other."""
    if result.dtype not in (INDEX, BOOL):
        return None
    if not result.shape:
        node = folded(name, result.dtype, [x.at(()) for x in operands], frame.facts)
        node = decided_by_ranges(node)
        if node.op in ("minimum", "maximum") and result.dtype == INDEX and fits(interval(node)):
            sides = [integer(_form(frame, x)) for x in node.operands]
            return as_tensor(_form(frame, folded(node.op, INDEX, sides, frame.facts)))
        if node.op == "guarded" and result.dtype == INDEX and is_positional(node):
            return as_tensor(_form(frame, node))
        if same := next((x for x in operands if x.at(()) is node), None):
            return same
        return tensors.scalar(node) if is_positional(node) else None
    if name in _COMPARISONS and any(map(_is_positions, operands)):
        operands = [x if x.shape else as_tensor(near_position_of(frame, x)) for x in operands]
    if any(x.sources or x.cost for x in operands):
        return None
    formula = tensors.mapped(name, result, operands, cost=0)
    return formula if is_positional(formula.at(tensors.any_index(result.shape))) else None


def require(
    frame: Frame, holds: Node, op: Primitive, operands: Sequence[Tensor], result: ArrayType
) -> None:
    """Unless the condition holds, have NumPy run an operation, which raises."""
    if holds.op != "constant" or not holds.detail:
        failure = Frame(frame)
        failure.call_host(op, operands, [failure.allocate(held_type(result))])
        frame.add_nested(Check(holds, failure.block))


def checked_position(frame: Frame, op: CheckIndex, x: Tensor) -> Tensor:
    def apply(name: str, *operands: Node) -> Node:
        dtype = operation(name, *operands).dtype
        return folded(name, dtype, operands, frame.facts)

    given, last = position_of(frame, x), op.length - op.size
    index = integer(given)
    from_end = apply("add", index, constant(op.length))
    wrapped = apply("where", apply("less", index, constant(0)), from_end, index)
    # For one element, the index itself is compared, of which more may be known.
    tested, first = (index, -op.length) if op.size == 1 else (integer(_form(frame, wrapped)), 0)
    sides = (
        apply("less_equal", constant(first), tested),
        apply("less_equal", tested, constant(last)),
    )
    require(frame, apply("bitwise_and", *sides), op, [as_tensor(given)], x.type)
    form = affine_of(wrapped)
    low, high = form.bounds() if form else ALL_INTEGERS
    if form and fits((low, high)) and low <= last and high > 0:
        frame.learn([form, Affine(last).minus(form)])
        return as_tensor(form)
    return as_tensor(_define(frame, Symbol(0, max(1, last + 1), wrapped)))
