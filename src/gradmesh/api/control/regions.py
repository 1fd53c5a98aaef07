"""Tracing a branch or a loop's body: what it changes is recorded, and then undone."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from gradmesh.api.array import Array
from gradmesh.api.control import sharing
from gradmesh.api.control.places import (
    UNBOUND,
    Attribute,
    Item,
    Place,
    are_same,
    attribute_names,
    contents,
    keys_of,
    refill,
)
from gradmesh.api.lengths.bounded import data_of, packed, with_data
from gradmesh.api.scope import Cell, Observer, Scope, current_scope
from gradmesh.errors import TraceError
from gradmesh.ir import Builder, Literal, Value, Var, building

type Bounds = tuple[int, int]
ALL_INTEGERS: Bounds = (-(2**63), 2**63 - 1)


class Uncarried(TraceError):
    """A traced body does something that only Python, running it for real, could do."""


class Unsettled(Uncarried):
    """A loop's state changes in a way that it cannot carry, which may pass after a first trip."""

    def __init__(self, message: str, loop: object = None) -> None:
        super().__init__(message)
        self.loop = loop


class Tracer(Observer):
    """What one trace knows about Python's objects. `api.python.session` adds those from outside."""

    def __init__(self) -> None:
        # What is known of traced Python integers, which decides where overflow is checked.
        self.bounds: dict[Value, Bounds] = {}
        # Containers that a branch or loop has copied, and so may in truth be one object.
        self.twins: dict[int, list[Any]] = {}
        # The input of a loop's body for each array from outside that loop.
        self.entries: dict[Value, tuple[LoopRegion, Cell]] = {}
        # The cells and containers of which copies stand in lists, and what a change must call.
        self.kept: dict[int, tuple[Any, list[Callable[[], None]]]] = {}
        # The strings and members of enums among which paths choose.
        self.options: list[Any] = []
        self._births: dict[int, tuple[Any, int]] = {}

    @property
    def regions(self) -> list[Region]:
        """Those that are being traced, outermost first."""
        scopes = sharing.scopes()
        return [own for own in scopes if isinstance(own, Region) and own.is_recording][::-1]

    @property
    def clock(self) -> int:
        return len(self._births)

    def born[T](self, x: T) -> T:
        """Note a new object. Changes to it are no effect of the regions that are now open."""
        self._births.setdefault(id(x), (x, self.clock))
        return x

    def is_born(self, x: Any, since: int = 0) -> bool:
        return self._births.get(id(x), (x, -1))[1] >= since

    def bounds_of(self, x: Value) -> Bounds | None:
        if isinstance(x, Literal):
            return int(x.whole()), int(x.whole())
        return self.bounds.get(x)

    def load(self, place: Place) -> Any:
        return place.get()

    def fields(self, x: Any) -> dict[Any, Any]:
        """The items of a container, or the attributes of anything else."""
        if isinstance(x, dict | list | tuple):
            return {key: self.load(Item(x, key)) for key in keys_of(x)}
        return {name: self.load(Attribute(x, name)) for name in attribute_names(x)}

    # Only a session gives lists tables. See `api.python.carried_lists` for these four.
    def list_outline(self, items: list[Any]) -> Any:
        return None

    def joined_lists(self, x: Any, y: Any, widens: bool) -> Any:
        raise NotImplementedError

    def listed(self, items: list[Any], outline: Any) -> Any:
        raise NotImplementedError

    def unlisted(self, x: Any) -> list[Any]:
        raise NotImplementedError

    def _changing(self, holder: Any) -> Region | None:
        """The region that must record a change to this object, if any."""
        self.check(holder)
        self._tell_keepers(holder)
        for twin in self.twins.get(id(holder), ()):
            sharing.make_stale(twin, sharing.changed_through_another_name(type(twin).__name__))
        regions = self.regions
        for region in regions if id(holder) in self.twins else ():
            region.changed_twins.add(id(holder))
        return regions[-1] if regions and not self.is_born(holder, regions[-1].clock) else None

    def will_store(self, place: Place) -> None:
        if (region := self._changing(place.holder)) and place not in region.before:
            region.before[place] = self.load(place)

    def store(self, place: Place, value: Any) -> None:
        self.will_store(place)
        place.set(value)

    def will_change(self, container: Any) -> None:
        """Before anything that may add, remove or move a container's items."""
        if (region := self._changing(container)) and id(container) not in region.containers:
            region.containers[id(container)] = container, contents(container)
            for key in () if isinstance(container, set) else keys_of(container):
                region.before.setdefault(Item(container, key), container[key])

    def effect(self, what: str, on: Any = None) -> None:
        """Refuse something that would happen once, however often its region runs."""
        for region in self.regions:
            if region.is_strict and not self.is_born(on, region.clock):
                raise Uncarried(
                    f"{what} may have an effect, which {region.what} would have once instead of "
                    "each time that it runs; move it out, or call it through gm.callback"
                )

    def check(self, x: Any) -> None:
        if self.has_stale:
            sharing.check_fresh(x)

    def wrote(self, cell: Cell) -> None:
        sharing.spread_write(cell)
        for own, _ in sharing.reach(cell).values() if self.kept else ():
            self._tell_keepers(own)

    def _tell_keepers(self, x: Any) -> None:
        for tell in self.kept.get(id(x), (x, ()))[1]:
            tell()


class Region(Scope):
    """A body with a builder of its own, in which writes to outer arrays stay until it has ended.

    Attributes:
        is_strict: Whether it stands for plain Python, whose effects must all happen.
        before: What each place that it assigns held when it began.
        after: What they held at its end.
        latest: The value of each outer cell that it has written, or in a loop, used.
    """

    holds_marks = True
    is_recording = False

    def __init__(self, what: str, is_strict: bool) -> None:
        super().__init__(what)
        self.tracer: Tracer = self.observer if isinstance(self.observer, Tracer) else Tracer()
        self.observer = self.tracer
        self.is_strict = is_strict
        self.builder = Builder()
        self.clock = self.tracer.clock
        self.before: dict[Place, Any] = {}
        self.after: dict[Place, Any] = {}
        self.containers: dict[int, tuple[Any, Any]] = {}
        self.changed_twins: set[int] = set()
        self.latest: dict[int, Value] = {}
        self.written: dict[int, Cell] = {}
        # The identities of the arrays that stand for a loop's variables.
        self.slots: set[int] = set()
        # What it adds to each list that has a table, by the list's identity.
        self.growth: dict[int, Any] = {}

    @contextmanager
    def building(self) -> Iterator[None]:
        with building(self.builder), self.entered():
            yield

    @contextmanager
    def recording(self, variables: Iterable[Place]) -> Iterator[None]:
        """Run the body. Afterwards, every place is as it was, and `after` has the changes."""
        self.before |= {place: place.get() for place in variables}
        self.is_recording = True
        try:
            with self.building():
                yield
            self._check_containers()
            self.after = {place: place.get() for place in self.before}
        finally:
            self.is_recording = False
            for container, items in self.containers.values():
                refill(container, items)
            for place, value in self.before.items():
                place.set(value)

    def _check_containers(self) -> None:
        for container, items in self.containers.values():
            if keys_of(container) != keys_of(items):
                message = (
                    f"{self.what} changes the length or keys of a {type(container).__name__} "
                    "from outside it; write into an array of fixed size, or return it instead"
                )
                # A dict often gets all of its keys in the first trip.
                raise Unsettled(message, self) if isinstance(items, dict) else Uncarried(message)

    def changes(self) -> dict[Place, Any]:
        return {p: x for p, x in self.after.items() if not are_same(x, self.before[p])}

    def owns(self, x: Any) -> bool:
        """Whether it made an object, or anything that an array is made of."""
        if not isinstance(x, Array):
            return self.tracer.is_born(x, self.clock)
        scope = x._scope
        while scope is not None and scope is not self:
            scope = scope.parent
        return scope is self

    def read(self, array: Cell) -> Value:
        return self.latest.get(id(array)) or super().read(array)

    def write(self, array: Cell, value: Value) -> None:
        if isinstance(array, Array) and array._is_immutable:
            super().write(array, value)
        self.read(array)
        self.latest[id(array)], self.written[id(array)] = value, array

    def commit(self, values: dict[Place, Any], own: Iterable[Place]) -> None:
        """Make its changes, in the scope around it. Its `own` variables need no record there."""
        own = set(own)
        for place, value in values.items():
            if place in own or (value is UNBOUND and place.get() is UNBOUND):
                place.set(value)
            else:
                self.tracer.store(place, value)


class LoopRegion(Region):
    """Each outer array that the body uses is an input of its own, since it may yet be written.

    Attributes:
        inputs: For each such array, the cell, its input, and its value before the loop.
        assumed: Those whose values tracing has used, so that they must not change.
        trips: A bound on how often it runs, if there is one.
    """

    def __init__(
        self, what: str, is_strict: bool, spreads_writes: bool, trips: int | None = None
    ) -> None:
        super().__init__(what, is_strict)
        self.spreads_writes, self.trips = spreads_writes, trips
        self.inputs: dict[int, tuple[Cell, Var, Value]] = {}
        self.assumed: set[int] = set()
        self.is_open = True
        self.memories: dict[Hashable, Any] = {}
        self.visits: dict[Hashable, int] = {}

    def read(self, array: Cell) -> Value:
        if not self.is_open or (isinstance(array, Array) and array._is_immutable):
            return Scope.read(self, array)
        if id(array) not in self.latest:
            with building(self.builder.parent):
                whole = packed(Scope.read(self, array))
            outer = data_of(whole)
            var = Var(outer.type, self.builder)
            self.latest[id(array)] = with_data(whole, var)
            self.builder.models[var] = outer
            self.inputs[id(array)] = array, var, outer
            self.tracer.entries[var] = self, array
        return self.latest[id(array)]


def current_tracer() -> Tracer | None:
    scope = current_scope()
    return scope.observer if scope is not None and isinstance(scope.observer, Tracer) else None
