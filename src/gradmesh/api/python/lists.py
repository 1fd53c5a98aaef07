"""What Python does with a list that has a table, or that needs one."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.control.outlines import Leaf
from gradmesh.api.control.regions import LoopRegion
from gradmesh.api.operands import cast
from gradmesh.api.python import growth
from gradmesh.api.python.handlers import is_caught, required
from gradmesh.api.python.session import Session
from gradmesh.api.python.tables import (
    Integer,
    Table,
    Unlisted,
    are_rows,
    is_scalar,
    refuse,
    table_of,
)
from gradmesh.api.python.values import opened
from gradmesh.api.standard import creation, elementwise
from gradmesh.api.standard.manipulation import concat, moveaxis, reshape, stack
from gradmesh.api.standard.searching import sort
from gradmesh.ir import INDEX
from gradmesh.primitives.arrays import scalar
lazy from gradmesh.api.python.loops import for_


def _position(table: Table, key: Any, message: str = "list index out of range") -> Integer:
    count = table.count
    if not isinstance(key, Array) and type(count) is not Array:
        if not -count <= (key := operator.index(key)) < count:
            raise IndexError(message)
        return key % count
    if isinstance(key, Array) and (key.ndim or key.dtype.kind not in "biu"):
        raise TypeError(f"list indices must be integers or slices, not {key._value.type}")
    key = Array(cast(key, INDEX), weak=True) if isinstance(key, Array) else operator.index(key)
    if type(count) is not Array and count == table.room and not is_caught(IndexError):
        # The columns check it, in a way that loops can do without.
        return key
    index, length = cast(key, INDEX), cast(count, INDEX)
    index = scalar.where(scalar.less(index, 0), scalar.add(index, length), index)
    is_inside = scalar.bitwise_and(scalar.less_equal(0, index), scalar.less(index, length))
    return required(Array(index, weak=True), Array(is_inside), IndexError, message)


def item(table: Table, key: Any) -> Any:
    return table.sliced(key) if isinstance(key, slice) else table.item(_position(table, key))


def table_to_read(session: Session, items: Any, key: Array) -> Table | None:
    """For a list or tuple of more than numbers, at a position that is traced."""
    own, lessons = list(session.fields(items).values()), session.lessons
    is_small = len(own) <= lessons.most_unrolled and not all(type(x) is tuple for x in own)
    # Unrolling the loop gives it the items themselves.
    if not lessons.may_use_tables or (is_small and not are_rows(own) and session.is_counted(key)):
        return None
    try:
        table = Table.of(session, own)
    except Unlisted:
        return None
    table.source, table.rows = items, {}
    return table


def _changing(session: Session, items: list[Any], x: Any) -> Table:
    """The list's table, once it can hold such an item."""
    table = table_of(items)
    if table is not None and table.parent is not None:
        return _writable_row(session, table, x)
    outline = (table or Table.of(session, [])).widened(x)
    if table is None or outline != table.outline:
        growth.at_home(session, items, lambda: growth.pack(session, items, outline))
    session.note_change(items)
    return items[0]  # type: ignore[no-any-return]


def _writable_row(session: Session, row: Table, x: Any) -> Table:
    """A row is written in the table of all the rows, which must be all that is left of them."""
    root = row
    while root.parent is not None:
        root = root.parent
    items, numbers = root.source, row.widened(x)
    if not is_scalar(x) or type(items) is not list:
        refuse("has a row that gets more than numbers")

    def change() -> None:
        growth.pack(session, items, None) if not table_of(items) else None
        items[0].take_rows(numbers)

    if not root.owns_rows or root.rows is None or numbers != row.outline:
        growth.at_home(session, items, change)
        if table_of(items) is not root:
            refuse("has a row that is written at a traced position outside any loop")
    session.note_change(items)
    row.check()
    return row


def _resizable(session: Session, items: list[Any]) -> None:
    if (table := table_of(items)) is not None and table.parent is not None:
        refuse("has rows that cannot change their lengths")


def store(session: Session, items: list[Any], key: Any, x: Any) -> None:
    table = _changing(session, items, x)
    if table.has_rows:
        refuse("cannot have a whole row replaced")
    table.store(_position(table, key, "list assignment index out of range"), x)


def wants_table(session: Session, items: Any) -> bool:
    """Whether a list should get a table to grow, and not have a few trips unrolled."""
    if table_of(items):
        return True
    if not growth.may_pack(session, items):
        return False
    regions = growth.younger_regions(session, items)
    trips = (own.trips if isinstance(own, LoopRegion) else None for own in regions)
    copies = session.copies * math.prod(math.inf if n is None else n for n in trips)
    return copies > session.lessons.most_unrolled


def append(session: Session, items: list[Any], x: Any) -> None:
    _resizable(session, items)
    if not growth.younger_regions(session, items):
        try:
            table = _changing(session, items, x)
        except Unlisted:
            return unpack(session, items).append(x)
        if table.most == table.room:
            table.reshape(table.outline, 2 * table.room)
    _changing(session, items, x).append(x)
    return growth.note(session, items, 1, 1)


def extend(session: Session, items: list[Any], others: Any) -> None:
    others = table.sliced(slice(None)) if others is items and (table := table_of(items)) else others
    add = session.callee(items.append)
    for_(others, lambda x: add(x), None)


def joined(session: Session, first: list[Any], second: list[Any]) -> list[Any]:
    """`first + second`."""
    items: list[Any] = session.callee(list)(first)
    session.callee(items.extend)(second)
    return items


def pop(session: Session, items: list[Any], key: Any = -1) -> Any:
    columns_to_move(session, items)
    table: Table = items[0]
    position, count = _position(table, key, "pop index out of range"), table.count
    x = table.item(position)
    if not (type(key) is int and key == -1):
        position = position % count if type(count) is int else position
        for column in table.columns:
            column[position : count - 1] = column[position + 1 : count].copy()
    table.recount(count - 1)
    growth.note(session, items, -math.inf, 0)
    return x


def columns_to_move(session: Session, items: list[Any]) -> list[Array]:
    """For a change to the order of a list's items."""
    _resizable(session, items)
    if not table_of(items):
        growth.at_home(session, items, lambda: growth.pack(session, items, None))
    session.note_change(items)
    table: Table = items[0]
    if table.has_rows:
        refuse("cannot have its rows moved or removed")
    return table.filled()


def _insert(session: Session, items: list[Any], key: Any, x: Any) -> None:
    append(session, items, x)
    table: Table = items[0]
    last = table.count - 1
    position = elementwise.clip(elementwise.where(key < 0, key + last, key), 0, last)
    for column in columns_to_move(session, items):
        places = creation.arange(column.shape[0])
        column[...] = column[
            elementwise.where(places == position, last, places - (places > position))
        ]


def _numbers(session: Session, items: list[Any]) -> Array | None:
    """The array of a list of numbers, if some are traced."""
    if table := table_of(items):
        is_flat = isinstance(table.outline, Leaf) and not table.outline.type.shape
        return table.filled()[0] if is_flat else None
    own = list(opened(items))
    is_traced = all(map(is_scalar, own)) and any(isinstance(x, Array) for x in own)
    return stack(own) if is_traced else None


def _index(numbers: Array, x: Any) -> Array:
    is_found = concat([numbers == x, creation.ones(1, bool)])
    position = Array(is_found.argmax()._read(), weak=True)
    return required(position, position < numbers.shape[0], ValueError, "x is not in the list")


def _sort(session: Session, items: list[Any], key: Any = None, reverse: bool = False) -> None:
    if key is not None:
        return session.callee(unpack(session, items).sort)(key=key, reverse=reverse)  # type: ignore[no-any-return]
    (column,) = columns_to_move(session, items)
    column[...] = sort(column, descending=reverse)
    return None


def _reverse(session: Session, items: list[Any]) -> None:
    for column in columns_to_move(session, items):
        column[...] = column[::-1].copy()


def unpack(session: Session, items: list[Any]) -> list[Any]:
    """Make it a plain list again, for a change that its table does not know."""
    if (table := table_of(items)) is not None:
        if growth.younger_regions(session, items) or table.parent is not None:
            refuse("can only be indexed, grown, shortened, reversed and sorted there")
        items[:] = table.items()
    return items


def _extend_plain(session: Session, items: list[Any], others: Any) -> None:
    if table_of(others):
        return extend(session, items, others)
    others = list(opened(others))
    session.will_change(items)
    return items.extend(others)


def method(session: Session, items: Any, name: str) -> Callable[..., Any] | None:
    """What stands for a list's method, if its table does."""
    if name in _GROWING and wants_table(session, items):
        return lambda *args: _GROWING[name](session, items, *args)
    if name == "extend":
        return lambda x: _extend_plain(session, items, x)
    if name in ("index", "count") and (numbers := _numbers(session, items)) is not None:
        if name == "count":
            return lambda x: Array((numbers == x).sum()._read(), weak=True)
        return lambda x, *ends: opened(items).index(x, *ends) if ends else _index(numbers, x)
    if (table := table_of(items)) is None:
        return None
    if name == "sort" and _numbers(session, items) is not None:
        return functools.partial(_sort, session, items)
    if name == "copy":
        return lambda: table.sliced(slice(None))
    return (lambda: _reverse(session, items)) if name == "reverse" else None


_GROWING: dict[str, Callable[..., Any]] = {
    "append": append,
    "extend": extend,
    "pop": pop,
    "insert": _insert,
}


def _stacked(rows: Array, axis: int = 0) -> Array:
    return moveaxis(rows, 0, axis)


def _joined(rows: Array, axis: Any = 0) -> Array:
    if axis is None:
        return reshape(rows, (-1,))
    axis = np.lib.array_utils.normalize_axis_index(axis, rows.ndim - 1)
    rows = _stacked(rows, axis)
    return reshape(rows, (*rows.shape[:axis], -1, *rows.shape[axis + 2 :]))


def _with_axes(rows: Array, ndim: int) -> Array:
    """Each row as `np.atleast_1d` or `np.atleast_2d` would give it."""
    return rows[(slice(None), *[None] * (ndim + 1 - rows.ndim))]


# NumPy's functions of a sequence of arrays, in terms of the array of them.
JOINERS: dict[str, Callable[..., Array]] = {
    "stack": _stacked,
    "concatenate": _joined,
    "concat": _joined,
    "vstack": lambda rows: _joined(_with_axes(rows, 2)),
    "hstack": lambda rows: _joined(_with_axes(rows, 1), int(rows.ndim > 2)),
    "column_stack": lambda rows: _joined(rows, 1) if rows.ndim > 2 else _with_axes(rows, 1).T,
}
