"""What a trace shows about a traced integer.

v1 = i * 2; v2 = v1 + 3   ->   v2 is 2 i + 3, from 3 to 11 if i is from 0 to 4
"""

import dataclasses
import operator
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np

from gradmesh.api.lengths import symbolic
from gradmesh.api.lengths.symbolic import Integer, Symbolic, high, low, remembered, variable
from gradmesh.ir import BOOL, INDEX, Constant, Literal, Primitive, Value, Var, literal
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import CheckIndex, Convert

# Index arithmetic is a few operations on small numbers. Beyond these, it is a hash or the like.
_DEPTH, _LARGEST_SCALE, _MOST_FACTORS = 12, 2**31, 16
_MEANINGS: dict[Primitive, Callable[..., Integer]] = {
    scalar.add: operator.add,
    scalar.subtract: operator.sub,
    scalar.negative: operator.neg,
    scalar.multiply: operator.mul,
    scalar.minimum: symbolic.minimum,
    scalar.maximum: symbolic.maximum,
}
_COMPARISONS: dict[Primitive, Callable[[Any, Any], bool]] = {
    scalar.equal: operator.eq,
    scalar.not_equal: operator.ne,
    scalar.less: operator.lt,
    scalar.less_equal: operator.le,
}


def assume(value: Value, first: float, last: float) -> Symbolic:
    """Note that a traced integer, such as a loop's counter, lies in a range wherever it is read."""
    remembered()[value] = found = variable(value, first, last)
    return found


def integer(value: Value, depth: int = _DEPTH) -> Integer:
    """The polynomial that a scalar of an integer dtype equals."""
    if isinstance(value, Literal):
        return int(value.whole())
    known = remembered()
    if value not in known:
        found = _from_definition(value, depth) if depth else None
        if found is None or not _is_small(found):
            found = variable(value, 0) if value.dtype.kind == "u" else variable(value)
        if isinstance(found, Symbolic) and value.dtype == INDEX:
            found = Symbolic(found.terms, value)
        known[value] = found
    own: Integer = known[value]
    return own


def _is_small(x: Integer) -> bool:
    terms = x.terms if isinstance(x, Symbolic) else {(): x}
    return sum(map(len, terms)) <= _MOST_FACTORS and max(map(abs, terms.values())) < _LARGEST_SCALE


def _from_definition(value: Value, depth: int) -> Integer | None:
    if (
        not isinstance(value, Var)
        or value.known is not None
        or value.dtype not in (INDEX, np.int32)
    ):
        return None
    if value.equation is None:
        sources = [outer for outer, own in value.builder.captured.items() if own is value]
        return integer(sources[0], depth) if sources else None
    op, operands = value.equation.op, value.equation.operands
    if isinstance(op, CheckIndex):
        return variable(value, 0, max(0, op.length - op.size))
    if isinstance(op, Convert):
        widens = operands[0].dtype.kind in "iu" and np.can_cast(operands[0].dtype, value.dtype)
        return integer(operands[0], depth - 1) if widens else None
    if op.bodies or not op.is_elementwise:
        return None
    if op in (scalar.floor_divide, scalar.remainder):
        x, y = (integer(operand, depth - 1) for operand in operands)
        if low(y) <= 0:
            return None
        return (
            symbolic.floor_divide(x, y)
            if op is scalar.floor_divide
            else variable(value, 0, high(y) - 1)
        )
    if op.selects:
        op, operands = _as_extreme(*operands), operands[1:]
    meaning = _MEANINGS.get(op)
    return meaning and meaning(*(integer(operand, depth - 1) for operand in operands))


def _as_extreme(test: Value, x: Value, y: Value) -> Primitive:
    """Python's `min` and `max` choose between the two sides of a comparison."""
    if isinstance(test, Var) and test.equation and test.equation.op is scalar.less:
        sides = list(test.equation.operands)
        if sides in ([x, y], [y, x]):
            return scalar.minimum if sides == [x, y] else scalar.maximum
    return scalar.where


def settled(value: Value) -> Literal | None:
    """The one value that a traced length, or a comparison of two, can have, or usually has."""
    if not isinstance(value, Var) or value.shape or value.equation is None:
        return None
    if value.dtype == INDEX:
        found = integer(value)
        is_fixed = symbolic.usual(found) is not None
        return literal(symbolic.fixed(found, "Python"), INDEX) if is_fixed else None
    op, operands = value.equation.op, value.equation.operands
    if not op.is_elementwise or op not in _COMPARISONS or operands[0].dtype != INDEX:
        return None
    gap = integer(operands[0]) - integer(operands[1])
    if isinstance(gap, Symbolic):
        outcomes = {
            _COMPARISONS[op](n, 0) for n in (gap.low, min(max(gap.low, 0), gap.high), gap.high)
        }
        if len(outcomes) == 1:
            return literal(outcomes.pop(), BOOL)
    if symbolic.usual(gap) is None:
        return None
    return literal(_COMPARISONS[op](symbolic.fixed(gap, "Python"), 0), BOOL)


def symbols_in(record: object) -> Iterator[Symbolic]:
    """The run-time integers in a shape, or in the fields of a primitive or a step."""
    if isinstance(record, Symbolic):
        yield record
    elif isinstance(record, tuple):
        for part in record:
            if type(part) is not int:
                yield from symbols_in(part)
    elif dataclasses.is_dataclass(record):
        yield from symbols_in(tuple(getattr(record, f.name) for f in dataclasses.fields(record)))


def substituted[T](record: T, change: Callable[[Symbolic], Integer]) -> T:
    """The record with others in place of the integers that `symbols_in` gives, in that order."""
    own: Any = record
    if isinstance(own, Symbolic):
        own = change(own)
    elif isinstance(own, tuple):
        own = tuple.__new__(type(own), [substituted(part, change) for part in own])
    elif has_symbols(own):
        names = [field.name for field in dataclasses.fields(own)]
        own = dataclasses.replace(own, **{x: substituted(getattr(own, x), change) for x in names})
    return cast(T, own)


def rebound(old: Symbolic, value: Value) -> Integer:
    """An integer of a trace that has ended, given the result that stands for it."""
    data = value
    while isinstance(data, Var) and data.known is not None:
        data = data.known
    if isinstance(data, Constant):
        return int(data.whole())
    # Where the code that made it has not run, it is zero.
    ends = (min(old.low, 0), max(old.high, 0))
    return assume(value, *ends) if symbolic.is_exact(old) else variable(value, *ends, False)


_FIXED = frozenset([int])


def has_symbols(record: object) -> bool:
    if type(record) is not tuple:
        return type(record) is not int and next(symbols_in(record), None) is not None
    return not _FIXED.issuperset(map(type, record)) and any(map(has_symbols, record))
