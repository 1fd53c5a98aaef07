"""Integers that are found at run time, as polynomials with known ranges.

They show that `a[i:i + 3]` has three elements, and that `a[i:]` and `b[:n - i]` have one length.
"""

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from gradmesh.api.lengths.checks import insist
from gradmesh.errors import TraceError
from gradmesh.ir import INDEX, Constant, Value, current_builder, is_eager, literal
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.elementwise import convert

type Integer = int | Symbolic
# A product of atoms, oldest first.
type Monomial = tuple[Atom, ...]

# How many minima and maxima a proof looks into. Two serve a slice of a slice.
_PROOF_DEPTH = 2
_serials = itertools.count()
_demanded: Callable[[Value], Constant | None]


def set_demand(demanded: Callable[[Value], Constant | None]) -> None:
    """Name what works out a traced value while tracing, where it does not depend on the data."""
    global _demanded
    _demanded = demanded


@dataclass(frozen=True, order=True)
class Atom:
    """A traced value, or `function(*operands)`, where polynomials cannot express that.

    Attributes:
        usual: Its value unless a slice such as `a[i:i + 3]` runs off the end, if that is fixed.
        is_exact: Whether its range holds even though 64-bit arithmetic wraps.
    """

    serial: int
    function: Callable[..., Value] = field(compare=False)
    operands: tuple[Any, ...] = field(compare=False)
    low: float = field(compare=False)
    high: float = field(compare=False)
    usual: int | None = field(compare=False)
    is_exact: bool = field(compare=False)


class Symbolic:
    """A sum of products of atoms. `==` is true only for what is surely equal, and an ordering
    that the ranges do not decide raises `TraceError`, as does any use as a Python integer."""

    def __init__(self, terms: dict[Monomial, int], origin: Value | None = None) -> None:
        self.terms = terms
        # A traced value that already holds it.
        self.origin = origin

    @functools.cached_property
    def low(self) -> float:
        return _lowest(self, _PROOF_DEPTH)

    @functools.cached_property
    def high(self) -> float:
        return -_lowest(-self, _PROOF_DEPTH)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbolic) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __repr__(self) -> str:
        return f"at most {self.high}" if self.high < math.inf else "traced"

    def __add__(self, other: Integer) -> Integer:
        if not isinstance(other, int | Symbolic):
            return NotImplemented
        return self if other == 0 else _sum([*self.terms.items(), *_terms(other)])

    def __mul__(self, other: Integer) -> Integer:
        if not isinstance(other, int | Symbolic):
            return NotImplemented
        pairs = itertools.product(self.terms.items(), _terms(other))
        return (
            self if other == 1 else _sum((tuple(sorted(a + b)), p * q) for (a, p), (b, q) in pairs)
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Symbolic:
        return Symbolic({atoms: -scale for atoms, scale in self.terms.items()})

    def __sub__(self, other: Integer) -> Integer:
        return self + -other

    def __rsub__(self, other: Integer) -> Integer:
        return -self + other

    def __floordiv__(self, other: Integer) -> Integer:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Integer) -> Integer:
        return floor_divide(other, self)

    def __mod__(self, other: Integer) -> Integer:
        return self - floor_divide(self, other) * other

    def __le__(self, other: Integer) -> bool:
        if is_at_most(self, other) or is_at_most(other + 1, self):
            return is_at_most(self, other)
        return operator.index(self) <= operator.index(other)

    def __lt__(self, other: Integer) -> bool:
        return self <= other - 1

    def __ge__(self, other: Integer) -> bool:
        return not self < other

    def __gt__(self, other: Integer) -> bool:
        return not self <= other

    def __index__(self) -> int:
        return fixed(self, "this operation")


def _terms(x: Integer) -> Iterable[tuple[Monomial, int]]:
    return x.terms.items() if isinstance(x, Symbolic) else [((), x)]


def _sum(terms: Iterable[tuple[Monomial, int]]) -> Integer:
    total: dict[Monomial, int] = {}
    for atoms, scale in terms:
        total[atoms] = total.get(atoms, 0) + scale
    total = {atoms: scale for atoms, scale in total.items() if scale}
    return Symbolic(total) if any(total) else total.get((), 0)


def low(x: Integer) -> float:
    return x.low if isinstance(x, Symbolic) else x


def high(x: Integer) -> float:
    return x.high if isinstance(x, Symbolic) else x


def capacity(length: Integer) -> int:
    return max(0, int(high(length)))


def is_at_most(x: Integer, y: Integer) -> bool:
    return low(y - x) >= 0


def is_exact(x: Integer) -> bool:
    return all(atom.is_exact for atoms, _ in _terms(x) for atom in atoms)


def is_within(x: Integer, first: Integer, last: Integer) -> bool:
    """Whether it lies between these for certain, so that memory can be read there unchecked."""
    return is_exact(x) and is_at_most(first, x) and is_at_most(x, last)


def _lowest(x: Integer, depth: int) -> float:
    if isinstance(x, int):
        return x
    found: float = 0
    for atoms, scale in x.terms.items():
        ends: list[float] = [scale]
        for atom in atoms:
            ends = [a * b if a and b else 0 for a in ends for b in (atom.low, atom.high)]
        found += min(ends)
    if not depth or sum(map(bool, x.terms)) < 2:
        return found
    for function, scale, rest, operands in _extremes(x):
        cases = [_lowest(rest + scale * operand, depth - 1) for operand in operands]
        found = max(found, (max if (function is scalar.maximum) == (scale > 0) else min)(cases))
    return found


def _extremes(x: Integer) -> Iterable[tuple[object, int, Integer, tuple[Integer, ...]]]:
    """Each way to write it as `rest + scale * function(*operands)`, for a minimum or maximum."""
    for atoms, scale in _terms(x):
        if len(atoms) == 1 and atoms[0].function in (scalar.minimum, scalar.maximum):
            yield atoms[0].function, scale, x - Symbolic({atoms: scale}), atoms[0].operands


def remembered() -> dict[Hashable, Any]:
    """What the present trace has worked out."""
    builder = current_builder()
    return {} if builder is None or is_eager() else builder.shared.integers


def _atom(
    function: Callable[..., Value],
    operands: tuple[Any, ...],
    ends: tuple[float, float],
    usual: int | None,
    is_exact: bool,
) -> Symbolic:
    known = remembered()
    # An atom outlives the branch or loop body that first made it, and so must not name its values.
    operands = tuple(Symbolic(x.terms) if isinstance(x, Symbolic) else x for x in operands)
    if (key := (function, operands, ends)) not in known:
        known[key] = Atom(next(_serials), function, operands, *ends, usual, is_exact)
    return Symbolic({(known[key],): 1})


def _as_index(value: Value) -> Value:
    return convert(value, INDEX)


def variable(
    value: Value, low: float = -math.inf, high: float = math.inf, is_exact: bool = True
) -> Symbolic:
    """A traced integer of which only the range is known."""
    return _atom(_as_index, (value,), (low, high), None, is_exact and high - low < math.inf)


def derived(
    function: Callable[..., Value],
    meaning: Callable[..., int],
    operands: tuple[Integer, ...],
    ends: tuple[float, float],
) -> Symbolic:
    """`function` of the operands' values, which on Python's integers is `meaning`."""
    usuals = list(map(usual, operands))
    own = None if None in usuals else meaning(*usuals)
    return _atom(function, operands, ends, own, all(map(is_exact, operands)))


def at_most(length: Integer, limit: int, is_usual: bool) -> Integer:
    """A length that is known not to pass a limit, and perhaps usually reaches it."""
    return _atom(_as_index, (length,), (0, limit), limit if is_usual else None, False)


def usual(x: Integer) -> int | None:
    total = 0
    for atoms, scale in _terms(x):
        factors = [atom.usual for atom in atoms if atom.usual is not None]
        if len(factors) < len(atoms):
            return None
        total += scale * math.prod(factors)
    return total


def fixed(x: Integer, use: str) -> int:
    """A Python integer for code that needs one. Compiled code checks that it is the right one."""
    if isinstance(x, int):
        return x
    if (expected := usual(x)) is None:
        if (found := _demanded(value(x))) is not None:
            return int(found.whole())
        raise TraceError(
            f"{use} needs a fixed length, but got one that is known only when the compiled code "
            "runs; use gm.where in place of a mask or slice, or do this outside compile"
        )
    message = (
        f"a slice ran off the end of its array, so that a length of {expected} became {{}}, but "
        f"{use} needs a fixed length when compiled; pad the array, or treat its end separately"
    )
    insist(scalar.equal(value(x), expected), IndexError, message, lambda: [value(x)])
    return expected


def value(x: Integer | Value) -> Value:
    """The integer as a value of the present trace."""
    if not isinstance(x, Symbolic):
        return x if isinstance(x, Value) else literal(x, INDEX)
    if x.origin is not None:
        return x.origin
    total: Value | None = None
    for atoms, scale in sorted(x.terms.items(), key=lambda term: (not term[0], term[1] < 0, term)):
        factors = [atom.function(*map(value, atom.operands)) for atom in atoms]
        factors += [literal(abs(scale), INDEX)] * (abs(scale) != 1 or not atoms)
        term = functools.reduce(scalar.multiply, factors)
        if total is None:
            total = term if scale > 0 else scalar.negative(term)
        else:
            total = (scalar.add if scale > 0 else scalar.subtract)(total, term)
    assert total is not None
    remembered()[total] = Symbolic(x.terms, total)
    return total


def maximum(x: Integer, y: Integer) -> Integer:
    if is_at_most(x, y) or is_at_most(y, x):
        return y if is_at_most(x, y) else x
    # max(max(n - 1, 0) - 1, 0) is max(n - 2, 0).
    for function, scale, rest, (first, second) in _extremes(x):
        if function is scalar.maximum and scale == 1 and is_at_most(rest + second, y):
            return maximum(rest + first, y)
    return derived(scalar.maximum, max, (x, y), (max(low(x), low(y)), max(high(x), high(y))))


def minimum(x: Integer, y: Integer) -> Integer:
    if is_at_most(x, y) or is_at_most(y, x):
        return x if is_at_most(x, y) else y
    return derived(scalar.minimum, min, (x, y), (min(low(x), low(y)), min(high(x), high(y))))


def floor_divide(x: Integer, y: Integer) -> Integer:
    """For a divisor that is not negative. Where it is zero, the result is arbitrary."""
    if isinstance(x, int) and isinstance(y, int):
        return x // y if y else 0
    (divisors, divisor), *others = _terms(y)
    quotient = []
    for atoms, scale in () if others or not divisor else _terms(x):
        quotient.append(
            (tuple(sorted((Counter(atoms) - Counter(divisors)).elements())), scale // divisor)
        )
    if _sum(quotient) * y == x:
        return _sum(quotient)
    if isinstance(y, int):
        ends = [end // y if y and math.isfinite(end) else end for end in (low(x), high(x))]
    else:
        ends = [min(0, low(x)), max(0, high(x))]
    return derived(scalar.floor_divide, floor_divide, (x, y), (ends[0], ends[1]))  # type: ignore[arg-type]


def _counted_from_start(index: Value, length: Value) -> Value:
    return scalar.where(scalar.less(index, 0), scalar.add(index, length), index)


def from_start(index: Integer, length: Integer) -> Integer:
    """A position, which counts from the end if it is negative."""
    if low(index) >= 0 or high(index) < 0:
        return index if low(index) >= 0 else index + length
    ends = min(0, low(index + length)), max(high(index), high(length) - 1)
    return derived(_counted_from_start, lambda i, n: i + n * (i < 0), (index, length), ends)
