"""Lists with tables as the results of a branch, or the state of a loop: a count and columns."""

from typing import Any, Self

from gradmesh.api.array import Array
from gradmesh.api.control import outlines
from gradmesh.api.control.outlines import Conflict, Leaf, Listed, Node, Outline, Same
from gradmesh.api.control.places import UNUSED
from gradmesh.api.python import tables
from gradmesh.api.python.session import Session
from gradmesh.api.python.tables import Table, Unlisted, table_of


class _Form:
    """What the lists of all paths share, and the tables that they had."""

    # A class with a `__new__` of its own is never taken apart as a record.
    def __new__(cls, item: Outline, room: int) -> Self:
        return super().__new__(cls)

    def __init__(self, item: Outline, room: int) -> None:
        self.item, self.room, self.sources = item, room, list[Table]()


def _node(session: Session, form: _Form, count: Outline) -> Node:
    types = (leaf.type for leaf in tables.leaves_of(session, form.item))
    columns = [Leaf(own.with_shape((form.room, *own.shape)), False, True) for own in types]
    parts = {"form": Same(form), "count": count, "columns": Node(tuple, dict(enumerate(columns)))}
    return Node(Listed, parts)


def outline_of(session: Session, items: list[Any]) -> Node | None:
    """None for a list that is carried item by item."""
    if (table := table_of(items)) is None:
        return None
    if not isinstance(table.count, Array) and table.count <= session.lessons.most_unrolled:
        return None
    count = outlines.outline_of(session, table.count, lambda _: True)
    return _node(session, _Form(table.outline, table.room), count)


def _form_of(outline: Node) -> Any:
    return outline.children["form"].value  # type: ignore[union-attr]


def joined(session: Session, x: Node, y: Node, widens: bool) -> Outline:
    items: list[Outline] = []
    rooms, counts = [], list[Outline]()
    for own in (x, y):
        is_plain = own.cls is list
        items += own.children.values() if is_plain else [_form_of(own).item]
        rooms.append(len(own.children) if is_plain else _form_of(own).room)
        counts.append(Same(len(own.children)) if is_plain else own.children["count"])
    try:
        form = _Form(tables.common_outline(session, items), max(rooms))
    except Unlisted:
        return Conflict("a list of one kind of items or of another")
    if x.cls is Listed and (form.item, form.room) == (_form_of(x).item, rooms[0]):
        form = _form_of(x)
    elif x.cls is Listed and not widens and form.room > rooms[0]:
        return Conflict("a list that is longer on each trip")
    return _node(session, form, outlines.joined(session, counts[0], counts[1], widens))


def listed(session: Session, items: list[Any], outline: Node) -> Listed:
    form = _form_of(outline)
    if (table := table_of(items)) is None:
        table = Table.of(session, list(session.fields(items).values()), form.item)
    table.check()
    form.sources.append(table)
    return Listed(form, table.count, tuple(table.columns_for(form.item, form.room)))


def unlisted(session: Session, x: Listed) -> list[Any]:
    table = Table(session, x.form.item, x.columns, 0 if x.count is UNUSED else x.count)
    table.room = x.form.room
    table.bound(table.room)
    table.inherit(x.form.sources)
    return [table]
