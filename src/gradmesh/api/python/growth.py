"""Giving lists their tables, and the room that a traced loop or branch needs in them.

A table's arrays must exist before the outermost loop or branch that changes its list. So a body
that needs another table raises `Repack`, and that loop or branch is traced again.
"""

import gc
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gradmesh.api.array import Array
from gradmesh.api.control import sharing
from gradmesh.api.control.outlines import Outline
from gradmesh.api.control.places import Place
from gradmesh.api.control.regions import LoopRegion, Region
from gradmesh.api.python.session import Retry, Session
from gradmesh.api.python.tables import Table, changeable_parts, refuse, table_of
from gradmesh.ir import current_builder

# Room for all that a loop could add costs under a millisecond up to this many elements. Beyond it,
# a table starts with the second number of them, or with the third number of items.
_MOST_FORESEEN, _FIRST_ELEMENTS, _FIRST_ITEMS = 1 << 19, 1 << 17, 16
# Each list takes two or three.
_MOST_ATTEMPTS = 256
_LIST_ITERATORS = (type(iter([0])), type(reversed([0])))


class Growth(NamedTuple):
    """The least and most items that a region adds to a list."""

    items: list[Any]
    least: float
    most: float


class Repack(Retry):
    """Make this change to a list, outside the regions that it is older than."""

    def __init__(self, session: Session, items: list[Any], change: Callable[[], None]) -> None:
        self.items, self.change = items, change
        self.depth = len(session.regions) - len(younger_regions(session, items))


def younger_regions(session: Session, items: list[Any]) -> list[Region]:
    return [region for region in session.regions if not region.owns(items)]


def may_pack(session: Session, items: Any) -> bool:
    regions = younger_regions(session, items)
    is_allowed = session.lessons.may_use_tables and type(items) is list
    return is_allowed and bool(regions) and all(region.is_strict for region in regions)


def at_home(session: Session, items: list[Any], change: Callable[[], None]) -> None:
    """Change how a list is stored."""
    if not younger_regions(session, items):
        return change()
    if not may_pack(session, items):
        refuse("cannot grow in the body of gm.while_loop, gm.scan or gm.cond")
    raise Repack(session, items, change)


def pack(session: Session, items: list[Any], outline: Outline | None, room: int = 0) -> None:
    """Give a list a table for its items and those of an outline."""
    if (table := table_of(items)) is not None:
        return table.reshape(outline or table.outline, max(room, table.room))
    # Finding an object's iterators takes a pass over all objects.
    if id(items) in session.iterated and any(
        isinstance(x, _LIST_ITERATORS) for x in gc.get_referrers(items)
    ):
        refuse("is also being iterated over; loop over its positions instead")
    session.will_change(items)
    items[:] = [Table.of(session, items, outline, max(room, 1))]
    items[0].source = items
    return None


def note(session: Session, items: list[Any], least: float, most: float) -> None:
    """Count what is added to a list."""
    if regions := younger_regions(session, items):
        old = regions[-1].growth.get(id(items), Growth(items, 0, 0))
        regions[-1].growth[id(items)] = Growth(items, old.least + least, old.most + most)


class Attempts:
    """Traces a loop or branch until the lists that it changes have the tables that they need."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._kept = len(session.kept)
        # What the lists held that had no table before.
        self._plain: list[tuple[list[Any], list[Any]]] = []
        self._after: list[tuple[Growth, Any, int]] = []

    def run[T](self, attempt: Callable[[], T]) -> T:
        depth = len(self._session.regions)
        try:
            for _ in range(_MOST_ATTEMPTS):
                kept, iterated = len(self._session.kept), len(self._session.iterated)
                try:
                    return attempt()
                except Repack as repack:
                    if repack.depth != depth:
                        raise
                    self._forget_since(kept)
                    while len(self._session.iterated) > iterated:
                        self._session.iterated.popitem()
                    if not table_of(repack.items):
                        self._session.will_change(repack.items)
                        self._plain.append((repack.items, list(repack.items)))
                    repack.change()
            refuse("needs another table each time that the code is traced")
        except BaseException:
            self.undo()
            raise

    def undo(self) -> None:
        """For code that will run in another way."""
        for items, old in self._plain:
            items[:] = old
        self._forget_since(self._kept)

    def _forget_since(self, kept: int) -> None:
        while len(self._session.kept) > kept:
            self._session.kept.popitem()

    @property
    def constant_columns(self) -> list[Array]:
        """Those of the new tables whose lists held no traced values."""
        return [
            column
            for items, old in self._plain
            if not any(isinstance(x, Array) for x in old)
            for column in items[0].columns
        ]

    def make_room(self, regions: Sequence[Region], least: float = 1, most: float = 1) -> None:
        """For one of these regions, which runs between so many times."""
        session, self._after = self._session, []
        for key, items in {k: x.items for own in regions for k, x in own.growth.items()}.items():
            each = [region.growth.get(key, Growth(items, 0, 0)) for region in regions]
            fewest, added = min(x.least for x in each), max(x.most for x in each)
            growth = Growth(
                items, fewest * least if fewest >= 0 else -math.inf, added and added * most
            )
            if not younger_regions(session, items):
                self._fit(items[0], growth, is_loop=most > 1)
            self._after.append((growth, items[0].count, items[0].most))

    def _fit(self, table: Table, growth: Growth, is_loop: bool) -> None:
        builder, needed = current_builder(), table.most + growth.most
        assert builder is not None
        if needed <= table.room:
            return
        # Branches that follow one another would each be traced twice.
        room = needed if is_loop else 2 * needed
        if growth.least != growth.most and needed * table.row_size > _MOST_FORESEEN:
            first = max(_FIRST_ELEMENTS // table.row_size, _FIRST_ITEMS)
            room = min(room, table.most + first * builder.shared.room)
        builder.shared.may_run_out |= room < needed
        if room > table.room or not table.is_guess:
            table.is_guess |= room < needed
            items = growth.items
            raise Repack(self._session, items, lambda: pack(self._session, items, None, int(room)))

    def finish(self) -> None:
        """After the loop or branch has been emitted, say what is known of the lists' lengths."""
        for (items, least, most), count, bound in self._after:
            table: Table = items[0]
            if least == most:
                table.recount(count + int(most))
            if not younger_regions(self._session, items):
                table.bound(bound + most)
            note(self._session, items, least, most)


def pass_on_keepers(session: Session, regions: Sequence[Region], *entry: dict[Place, Any]) -> None:
    """If a table keeps what a place holds on one path or trip, it may keep any of the others."""
    if not session.kept:
        return
    places = dict.fromkeys(place for region in regions for place in region.changes())
    versions = [{place: place.get() for place in places}, *entry]
    versions += [region.before for region in regions if isinstance(region, LoopRegion)]
    groups: dict[Any, list[Any]] = {}

    def add(values: dict[Place, Any]) -> None:
        for place in places.keys() & values.keys():
            for path, own in changeable_parts(session, values[place]).items():
                groups.setdefault((place, path), []).append(own)

    for values in versions:
        add(values)
    for region in regions:
        with region.entered():
            add(region.before | region.after)
    for _ in groups:
        is_settled = True
        for group in groups.values():
            lists = [session.kept[id(x)][1] for x in group if id(x) in session.kept]
            spoilers = dict.fromkeys(spoil for own in lists for spoil in own)
            for x in group if spoilers else ():
                own = session.kept.setdefault(id(x), (x, []))[1]
                missing = [spoil for spoil in spoilers if spoil not in own]
                own += missing
                is_settled &= not missing
        if is_settled:
            return


def check_unchanged(session: Session, body: Region) -> None:
    """A loop's next trip would change the items that this one has put into a table."""
    changed = [*body.written.values(), *(place.holder for place in body.changes())]
    changed += [x for x, _ in body.containers.values()]
    others = [own.other for x in body.written.values() for own in sharing.links(x)]
    for x in (*changed, *others):
        for spoil in session.kept.get(id(x), (x, ()))[1]:
            spoil()
            if (table := getattr(spoil, "__self__", None)) and not table.is_inside(body):
                table.check()
