"""Lists whose items lie in arrays, so that a traced loop or branch can add to them.

    [(0, x), (1, y)]   ->   [Table(columns=(int64[room], float64[room, 3]), count=2)]

The list stays the same object, and holds its table as its only item. Python's list would hold the
very arrays that it was given, and a table holds copies. So it *keeps* them: a change to one spoils
the table, and tracing starts again without tables.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.control import outlines, sharing
from gradmesh.api.control.outlines import Conflict, Leaf, Node, Outline, Same
from gradmesh.api.control.places import UNUSED, Result, attribute_names, is_record
from gradmesh.api.control.regions import Region, Uncarried
from gradmesh.api.lengths.checks import checked
from gradmesh.api.lengths.integers import assume, integer
from gradmesh.api.lengths.symbolic import high
from gradmesh.api.operands import as_array
from gradmesh.api.python.session import Session
from gradmesh.api.standard import creation
from gradmesh.api.standard.manipulation import stack
from gradmesh.errors import OutOfRoom
from gradmesh.ir import INDEX, ArrayType
from gradmesh.primitives.arrays import scalar

# A Python integer, which may be traced.
type Integer = Any
# A longer list of numbers, as an item, gets one column and not one for each number.
_MOST_FIELDS = 8
# Each column is state of every loop around it.
_MOST_COLUMNS = 64


class Unlisted(Uncarried):
    """A list is used in a way that its table cannot follow."""


def refuse(reason: str) -> NoReturn:
    raise Unlisted(f"a list that a traced loop or branch builds or indexes {reason}")


class Row(NamedTuple):
    """A list of numbers, or of such lists, as an item. Text, unlike a bool, takes no column."""

    numbers: Array
    kind: str


class Table:
    """The items of one list. Each leaf of their outline has a column, with a row for each item."""

    def __init__(
        self, session: Session, outline: Outline, columns: Sequence[Array], count: Integer
    ) -> None:
        self.session, self.outline, self.columns = session, outline, list(columns)
        self.room: int = columns[0].shape[0] if columns else count
        self._count = Result(count)
        session.born(self._count.holder)
        session.has_tables = True
        # Whether it may run out of room, so that the call must start again with more.
        self.is_guess = False
        # The list that it stands for, or the table of which it is a row and whose memory it views.
        self.source: Any = None
        self.parent: Table | None = None
        # By identity, the lists that its rows were, unless one of them may be in it twice.
        self.rows: dict[int, Any] | None = {}
        self._heirs: list[Table] = []
        self.owns_rows = self.is_spoiled = self.has_lent = False

    @staticmethod
    def of(
        session: Session, items: Sequence[Any], outline: Outline | None = None, room: int = 0
    ) -> Table:
        """A table of these items, which can also hold those of an outline."""
        as_rows = _is_row(outline) if outline else are_rows(items)
        stored = [_stored(session, x, as_rows) for x in items]
        outline = _common(session, stored, outline)
        leaves = leaves_of(session, outline)
        cells = [[x for _, x in _parts(session, outline, own)] for own in stored]
        columns = [_column(leaf, [own[n] for own in cells]) for n, leaf in enumerate(leaves)]
        table = Table(session, outline, columns, len(items))
        if room > len(items):
            table.reshape(outline, room)
        for x in items:
            table.keep(x)
        return table

    @property
    def count(self) -> Integer:
        return self._count.get()

    def recount(self, count: Integer) -> None:
        self.session.store(self._count, count)

    @property
    def most(self) -> int:
        """A bound on the count."""
        count = self.count
        return int(min(high(integer(count._read())), self.room) if type(count) is Array else count)

    def bound(self, most: float) -> None:
        if type(self.count) is Array:
            assume(self.count._read(), 0, min(most, self.room))

    @property
    def has_rows(self) -> bool:
        return _is_row(self.outline)

    def is_inside(self, region: Region) -> bool:
        return region.owns(self._count.holder)

    @property
    def row_size(self) -> int:
        return max(1, sum(math.prod(column.shape[1:]) for column in self.columns))

    def columns_for(self, outline: Outline, room: int) -> list[Array]:
        """New columns with its items, for an outline that suits them too."""
        template = outlines.rebuilt(self.session, self.outline, iter(self.columns), refuse, [])
        columns = []
        for leaf, old in _parts(self.session, outline, template):
            columns.append(new := creation.zeros((room, *leaf.type.shape), leaf.type.dtype))
            if old is not UNUSED and self.room:
                new[: self.room] = old
        return columns

    def reshape(self, outline: Outline, room: int) -> None:
        self.bound(self.most)
        self.outline, self.columns, self.room = outline, self.columns_for(outline, room), room

    def inherit(self, sources: Sequence[Table]) -> None:
        """Note that its items are those of other tables, and so are spoiled along with them."""
        self.rows = None
        for source in sources:
            source._heirs.append(self)
            self.is_spoiled |= source.is_spoiled

    def widened(self, x: Any) -> Outline:
        """An outline for its items and one more."""
        return _common(self.session, [_stored(self.session, x, self.has_rows)], self.outline)

    def keep(self, x: Any) -> None:
        session = self.session
        for own in changeable_parts(session, x).values():
            session.kept.setdefault(id(own), (own, []))[1].append(self.spoil)
            if type(own) is list and self.rows is not None:
                is_new = all(region.owns(own) for region in session.regions[-1:])
                if self.owns_rows or id(own) in self.rows or not is_new:
                    self.rows = None
                else:
                    self.rows[id(own)] = own

    def take_rows(self, numbers: Outline) -> None:
        """Let rows be written, with such numbers. The lists that they were are of no more use."""
        assert isinstance(self.outline, Node) and isinstance(numbers, Leaf)
        if self.rows is None:
            refuse("has a row that may be in it twice")
        shape, kind = self.columns[0].shape[1:], "weak" if numbers.is_weak else "strong"
        outline = _row_outline(ArrayType(shape, numbers.type.dtype), kind)
        if outline != self.outline:
            self.outline, self.columns = outline, [self.columns[0].astype(numbers.type.dtype)]
        for row in () if self.owns_rows else self.rows.values():
            for spoil in self.session.kept.get(id(row), (row, ()))[1]:
                if getattr(spoil, "__self__", None) is not self:
                    spoil()
            sharing.make_stale(row, lambda: refuse("has rows that are also used by name"))
        self.owns_rows = True

    def spoil(self) -> None:
        self.is_spoiled = True
        for heir in self._heirs:
            heir.spoil()
        if self.has_lent:
            self.check()

    def check(self) -> None:
        if self.is_spoiled:
            _changed_item()
        if self.parent is not None:
            self.parent.check()
            if self.columns[0]._cell is not self.parent.columns[0]._cell:
                refuse("has a row that is used after the list has grown")

    def _rebuilt(self, cells: Sequence[Array]) -> Any:
        leaves = leaves_of(self.session, self.outline)
        values = (cell._read() for cell in cells)
        arrays = map(functools.partial(outlines.array_for, self.session), leaves, values)
        return outlines.rebuilt(self.session, self.outline, arrays, refuse, [])

    def _within_room(self, position: Integer) -> Integer:
        """A trace that passes the room is only there to find how much is needed."""
        return min(position, self.room - 1) if type(position) is int else position

    def item(self, position: Integer) -> Any:
        """A copy of an item, at a position that has been checked."""
        self.check()
        position = self._within_room(position)
        if self.has_rows:
            return self._row(position)
        x = self._rebuilt([column[position] for column in self.columns])
        self.lend(x)
        return x

    def lend(self, x: Any) -> None:
        """Note that a copy stands for an item, so that neither may change."""
        for own in changeable_parts(self.session, x).values():
            self.has_lent = True
            self.session.kept[id(own)] = own, [_changed_item]

    def _row(self, position: Integer) -> list[Any]:
        assert isinstance(self.outline, Node) and isinstance(self.outline.children[1], Same)
        numbers, kind = self.columns[0][position], self.outline.children[1].value
        inner = ArrayType(numbers.shape[1:], numbers.dtype)
        is_weak = kind == "weak"
        number = Leaf(inner, is_weak, False, may_overflow=is_weak and inner.dtype == INDEX)
        outline = _row_outline(inner, kind) if inner.shape else number
        row = Table(self.session, outline, [numbers], numbers.shape[0])
        row.parent, self.has_lent = self, True
        return self.session.born([row])

    def store(self, position: Integer, x: Any) -> None:
        """Replace an item by one that suits the outline."""
        parts = _parts(self.session, self.outline, _stored(self.session, x, self.has_rows))
        for column, (leaf, own) in zip(self.columns, parts, strict=True):
            column[self._within_room(position)] = Array(outlines.value_for(leaf, own))
        self.keep(x)

    def append(self, x: Any) -> None:
        count = self.count
        if self.is_guess and type(count) is Array:
            message = f"a list has outgrown its room for {self.room} items; put gm.compile around "
            message += "the whole call, which then makes more room"
            fits = scalar.less(count._read(), self.room)
            count = Array(checked(count._read(), fits, OutOfRoom, message, list), weak=True)
        self.store(count, x)
        self.recount(count + 1)

    def filled(self) -> list[Array]:
        """Views of the columns, without their spare room."""
        self.check()
        return [column[: self.count] for column in self.columns]

    def sliced(self, key: slice) -> list[Any]:
        """A new list."""
        columns = [column[key].copy() for column in self.filled() or refuse("cannot be sliced")]
        count: Integer = columns[0].shape[0]
        room = int(high(integer(count._read()))) if type(count) is Array else count
        padded = [creation.zeros((room, *own.shape[1:]), own.dtype) for own in columns]
        for target, column in zip(padded, columns, strict=True):
            target[:count] = column
        part = Table(self.session, self.outline, padded, count)
        part.inherit([self])
        return self.session.born([part])

    def unzipped(self) -> list[list[Any]] | None:
        """A list for each part of its items, if those are tuples."""
        if not isinstance(self.outline, Node) or self.outline.cls not in (tuple, list):
            return None
        columns, found = iter(self.columns), []
        for child in self.outline.children.values():
            own = [next(columns).copy() for _ in leaves_of(self.session, child)]
            part = Table(self.session, child, own, self.count)
            part.room = self.room
            part.inherit([self])
            found.append(self.session.born([part]))
        return found

    def stacked(self) -> Array | None:
        """`np.array` of the list, unless its items are not numbers, arrays or sequences of them."""
        columns = iter(self.filled())

        def array(outline: Outline) -> Array | None:
            if isinstance(outline, Leaf) or _is_row(outline):
                return next(columns)
            if not isinstance(outline, Node) or not issubclass(outline.cls, list | tuple):
                return None
            parts = [x for x in map(array, outline.children.values()) if x is not None]
            return stack(parts, axis=1) if 0 < len(parts) == len(outline.children) else None

        return found if (found := array(self.outline)) is None else found.copy()

    def known_count(self) -> int | None:
        if type(self.count) is not Array:
            return int(self.count)
        found = self.session.demanded(self.count._read())
        return None if found is None else int(found.whole())

    def items(self) -> list[Any]:
        """Copies of all its items."""
        if (count := self.known_count()) is None:
            refuse(
                "has a length that only the compiled code knows, but this needs each of its "
                "items; loop over it, or make an array of it first"
            )
        return list(map(self.item, range(count)))

    def listing(self) -> Callable[..., list[Any]]:
        """What makes the list from the values of the columns and the count."""
        self.check()
        return functools.partial(_listed, self.outline)


def _listed(outline: Outline, columns: Sequence[Any], count: Any, as_numbers: bool) -> list[Any]:
    count = int(count)
    return unpacked(outline, (column[:count] for column in columns), count, as_numbers)


def unpacked(outline: Outline, columns: Iterator[Any], count: int, as_numbers: bool) -> list[Any]:
    """The list, once the compiled code has run. `as_numbers` gives Python's own for weak ones."""
    if isinstance(outline, Same):
        return [outline.value] * count
    if isinstance(outline, Leaf):
        return _items_of(next(columns), outline.is_weak, as_numbers)
    assert isinstance(outline, Node)
    if outline.cls is Row:
        return _nested(next(columns), outline.children[1] == Same("weak"), as_numbers)
    parts = [unpacked(child, columns, count, as_numbers) for child in outline.children.values()]
    rows = zip(*parts, strict=True) if parts else [()] * count
    made = [outlines.built(outline.cls, dict(zip(outline.children, x, strict=True))) for x in rows]
    if outline.cls is outlines.OneOf:
        return [x.options[x.number] for x in made]
    is_optional = outline.cls is outlines.PerhapsNone
    return [x.value if x.is_bound else None for x in made] if is_optional else made


def _items_of(column: Any, is_weak: bool, as_numbers: bool) -> list[Any]:
    if not is_weak:
        return list(column)
    return column.tolist() if as_numbers else [Array(x._read(), weak=True) for x in column]


def _nested(numbers: Any, is_weak: bool, as_numbers: bool) -> list[Any]:
    if numbers.ndim == 1:
        return _items_of(numbers, is_weak, as_numbers)
    return [_nested(row, is_weak, as_numbers) for row in numbers]


def _changed_item() -> NoReturn:
    refuse("holds copies, but one of its items is changed in place; put a copy() into the list")


def table_of(x: Any) -> Table | None:
    return x[0] if type(x) is list and len(x) == 1 and type(x[0]) is Table else None


def changeable_parts(session: Session, x: Any, path: tuple[Any, ...] = ()) -> dict[Any, Any]:
    """The cells and containers in a value that a change could reach, by their paths."""
    if isinstance(x, Array):
        others = () if x._is_immutable else sharing.reach(x).values()
        return {(*path, n): cell for n, (cell, _) in enumerate(reversed(list(others)))}
    if table := table_of(x):
        return {path: x} | changeable_parts(session, tuple(table.columns), path)
    if not _is_opened(session, x) or len(path) > outlines.DEEPEST:
        return {}
    found = {} if isinstance(x, outlines.FIXED) else {path: x}
    for key, part in _raw_fields(x).items():
        found |= changeable_parts(session, part, (*path, key))
    return found


def _raw_fields(x: Any) -> dict[Any, Any]:
    if isinstance(x, dict | list | tuple):
        return dict(x) if isinstance(x, dict) else dict(enumerate(x))
    return {name: getattr(x, name) for name in attribute_names(x)}


def _is_opened(session: Session, x: Any) -> bool:
    """Whether an item is stored by its parts. Other objects must be the same in every item."""
    if x is session.options:
        return False
    if isinstance(x, (Array, *outlines.FIXED)) or type(x) in (list, dict):
        return True
    session.pin(x)
    return session.is_born(x) and is_record(x) and not callable(x)


def is_scalar(x: Any) -> bool:
    if isinstance(x, Array):
        return x._is_immutable
    return type(x) in (int, float, bool, complex) or isinstance(x, np.number | np.bool_)


def are_rows(items: Sequence[Any]) -> bool:
    """Whether they look like lists of numbers, or of such lists."""
    return all(
        type(x) is list and x and (is_scalar(x[0]) or type(x[0]) in (list, Table)) for x in items
    )


def _is_row(outline: Outline) -> bool:
    return isinstance(outline, Node) and outline.cls is Row


def _row_outline(type: ArrayType, kind: str) -> Outline:
    return Node(Row, {0: Leaf(type, False, True), 1: Same(kind)})


def _stored(session: Session, x: Any, as_row: bool) -> Any:
    """An item as a table holds it."""
    if not are_rows([x]):
        return x
    if (table := table_of(x)) is None:
        if not as_row and len(x) <= _MOST_FIELDS:
            return x
        table = Table.of(session, list(session.fields(x).values()))
    if type(table.count) is Array:
        refuse("cannot hold a list whose length only the compiled code knows")
    match table.outline:
        case Leaf(type=ArrayType(shape=()), is_weak=is_weak):
            return Row(table.filled()[0], "weak" if is_weak else "strong")
        case Node(cls, {1: Same(kind)}) if cls is Row:
            return Row(table.filled()[0], kind)
    return x


def _varying(session: Session, outline: Outline) -> Outline:
    """Numbers differ between items, even if they were the same so far."""
    if isinstance(outline, Same) and (is_scalar(x := outline.value) or type(x) is tuple):
        outline = outlines.opened(session, outline)
    if not isinstance(outline, Node):
        return outline
    if outline.cls is outlines.Listed:
        refuse("cannot hold long lists inside other objects")
    return Node(outline.cls, {key: _varying(session, x) for key, x in outline.children.items()})


def _common(session: Session, items: Sequence[Any], outline: Outline | None) -> Outline:
    is_opened = functools.partial(_is_opened, session)
    each = [outlines.outline_of(session, x, is_opened) for x in items]
    return common_outline(session, [outline or Same(UNUSED), *each])


def common_outline(session: Session, each: Sequence[Outline]) -> Outline:
    found: Outline = Same(UNUSED)
    for own in each:
        found = outlines.joined(session, found, _varying(session, own), widens=True)
    if isinstance(found, Conflict):
        refuse(f"needs items of one structure, shape and dtype, got {found.reason}")
    leaves = leaves_of(session, found)
    if not all(type(length) is int for leaf in leaves for length in leaf.type.shape):
        refuse("needs arrays of one fixed shape; pad them, or join them with np.concatenate")
    if len(leaves) > _MOST_COLUMNS:
        refuse(f"needs items of at most {_MOST_COLUMNS} arrays and numbers")
    return found


def _parts(session: Session, outline: Outline, x: Any) -> list[tuple[Leaf, Any]]:
    parts = outlines.parts(session, outline, x)
    return [(leaf, own) for leaf, own in parts if isinstance(leaf, Leaf)]


def leaves_of(session: Session, outline: Outline) -> list[Leaf]:
    return [leaf for leaf, _ in _parts(session, outline, UNUSED)]


def _column(leaf: Leaf, cells: Sequence[Any]) -> Array:
    if not any(isinstance(x, Array) or x is UNUSED for x in cells):
        return as_array(np.array(cells, leaf.type.dtype).reshape(len(cells), *leaf.type.shape))
    return stack([Array(outlines.value_for(leaf, x)) for x in cells])
