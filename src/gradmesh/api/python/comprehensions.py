"""List comprehensions, as the loops and branches that they stand for."""

from collections.abc import Callable
from typing import Any

from gradmesh.api.python.branches import Ending
from gradmesh.api.python.loops import for_
from gradmesh.api.python.session import current_session, running_session
from gradmesh.api.python.spans import Span, span_of
from gradmesh.api.python.tables import table_of
from gradmesh.api.python.values import each, opened, received

# A block that calls its argument with each item.
type Feed = Callable[[Callable[[Any], Ending]], Ending]


def listed(feed: Feed) -> list[Any]:
    items: list[Any] = []
    session = current_session()
    feed(items.append if session is None else session.callee(session.born(items).append))
    return items


def over(items: Any, body: Callable[[Any], Ending], orelse: None = None) -> Ending:
    """A comprehension's `for`. A short one would be unrolled anyway, for the sake of its list."""
    session = current_session()
    if session is None or (span := span_of(items)) is None:
        return for_(items, body, orelse)
    if not span.is_known or span.count * session.rows > session.lessons.most_unrolled:
        return for_(span, body, orelse)
    outer, session.rows = session.rows, session.rows * span.count
    try:
        return for_(session.born(iter(span)), body, orelse)
    finally:
        session.rows = outer


def unzipped(function: Any, items: Any) -> Any:
    """`zip(*items)`."""
    if (session := current_session()) is None:
        return function(*items)
    table = table_of(items) if function is zip else None
    parts = table and table.unzipped()
    return session.born(iter(parts)) if parts else session.callee(function)(*each(items))


def as_list(items: Any = ()) -> list[Any]:
    """`list(items)`."""
    if table := table_of(items):
        return table.sliced(slice(None))
    if id(items) in running_session().generators or (
        isinstance(items, Span) and not items.is_known
    ):
        return listed(lambda add: for_(items, lambda x: add(x), None))
    return received(running_session(), list(opened(items)))  # type: ignore[no-any-return]
