"""Arrays that may be one and the same, depending on the data.

After `y = a if c else b`, `y` has a cell of its own, linked to those of `a` and `b`. A link holds
a traced flag for whether the two are the same array, and a write to either then reaches the other.
Where they may only overlap there is no flag, and a write makes the other *stale*, or unusable.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

from gradmesh.api.lengths.bounded import held_like, packed
from gradmesh.api.scope import Cell, Scope, current_scope
from gradmesh.errors import TraceError
from gradmesh.ir import BOOL, Value, literal
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.arrays.layout_constraints import LayoutLike

YES, NO = literal(True, BOOL), literal(False, BOOL)
# Raises, perhaps to have the function traced again in a way that avoids the doubt.
type Objection = Callable[[], NoReturn]


class Link(NamedTuple):
    other: Cell
    is_same: Value | None
    objection: Objection


def changed_through_another_name(kind: str = "array") -> Objection:
    def objection() -> NoReturn:
        raise TraceError(
            f"this {kind} may have been changed through another name, depending on a branch or "
            "loop that only the compiled code decides; give that name a copy() of its own"
        )

    return objection


def scopes() -> Iterator[Scope]:
    scope = current_scope()
    while scope is not None:
        yield scope
        scope = scope.parent


def link(x: Cell, y: Cell, is_same: Value | None, objection: Objection) -> None:
    scope = current_scope()
    if scope is not None and is_same != NO:
        scope.links.setdefault(id(x), []).append(Link(y, is_same, objection))
        scope.links.setdefault(id(y), []).append(Link(x, is_same, objection))


def links(cell: Cell) -> list[Link]:
    return [found for scope in scopes() for found in scope.links.get(id(cell), ())]


def reach(x: Cell) -> dict[int, tuple[Cell, Value | None]]:
    """The cells that an array may share memory with, and whether it is all of each."""
    cell, is_whole = x._cell, x._cell is x
    found = {id(own.other): (own.other, own.is_same if is_whole else None) for own in links(cell)}
    return found | {id(cell): (cell, YES if is_whole else None)}


def relation(x: Cell, y: Cell) -> Value | None:
    """Whether two arrays are the same, or None if they may overlap otherwise."""
    if x is y:
        return YES
    _, is_same = reach(x).get(id(y._cell), (y, NO))
    return is_same if y._cell is y or is_same == NO else None


def both(x: Value, y: Value) -> Value:
    return NO if NO in (x, y) else y if x == YES else x if y == YES else scalar.bitwise_and(x, y)


def either(x: Value, y: Value) -> Value:
    return YES if YES in (x, y) else y if x == NO else x if y == NO else scalar.bitwise_or(x, y)


def assign_if(is_same: Value, cell: Cell, value: Value) -> None:
    """Write to one cell alone."""
    scope = next(scopes())
    old = packed(scope.value_of(cell))
    value = held_like(value, old)
    new = value if is_same == YES else scalar.where(is_same, value, old)
    scope.assign(cell, LayoutLike(optional=True)(new, old))


def spread_write(cell: Cell) -> None:
    for scope in scopes():
        for other, is_same, objection in scope.links.get(id(cell), ()):
            if is_same is None:
                make_stale(other, objection)
            else:
                assign_if(is_same, other, cell._read())
        if not scope.spreads_writes:
            # The loop's own write, when it has ended, does the rest.
            return


def make_stale(x: Any, objection: Objection) -> None:
    for scope in scopes():
        if scope.holds_marks or scope.parent is None or scope is getattr(x, "_scope", None):
            scope.stale[id(x)] = x, objection
            assert scope.observer is not None
            scope.observer.has_stale = True
            return


def check_fresh(x: Any) -> None:
    for scope in scopes():
        if id(x) in scope.stale:
            scope.stale[id(x)][1]()
