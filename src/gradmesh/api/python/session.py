"""One trace of plain Python, with what it reads and changes outside the function."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.control.places import (
    CONTAINERS,
    UNBOUND,
    Attribute,
    Item,
    Place,
    contents,
    keys_of,
    refill,
)
from gradmesh.api.control.regions import ALL_INTEGERS, Bounds, LoopRegion, Tracer
from gradmesh.api.python.functions import is_users
from gradmesh.api.python.known import Evaluator
from gradmesh.api.python.outside import Outside, is_tree_object, is_value
from gradmesh.api.scope import Cell, CompileScope, Scope, concrete, current_scope
from gradmesh.errors import TraceError
from gradmesh.ir import Constant, Value, Var
lazy from gradmesh.api.python import carried_lists, lists, tables, values
lazy from gradmesh.api.python.replays import Handler, Replay

# An integer argument within this needs no checks for overflow in ordinary index arithmetic.
_SMALL = 2**31
# So many items or trips compile quickly one by one, and then stay Python's own objects. If tables
# fail, up to the second number do.
SHORT, LONG = 32, 1024


class Retry(BaseException):
    """Trace the function again, with what its `Lessons` now say."""


@dataclass
class Lessons:
    """What earlier traces of the same call have found.

    Attributes:
        static: The positions of the numbers among the arguments whose values Python needs.
        inputs: The places outside whose numbers the function changes.
        loops: How often each loop has left something that could not be used.
        tries: How each `try` that catches a traced error is to be traced.
        read_lists: The identities of the outside lists that it both grows and reads.
        most_unrolled: Only a list of more items than this gets a table, unless it needs one.
        draws_at_run_time: Whether the generators that it seeds are used as the code runs.
        frozen: The positions of the integer arrays among the arguments whose values Python needs.
        refusal: Why tables have failed, if they have.
    """

    static: set[int] = field(default_factory=set)
    inputs: set[Place] = field(default_factory=set)
    loops: dict[Hashable, int] = field(default_factory=dict)
    tries: dict[int, int] = field(default_factory=dict)
    read_lists: set[int] = field(default_factory=set)
    most_unrolled: int = SHORT
    may_use_tables: bool = True
    draws_at_run_time: bool = False
    frozen: set[int] = field(default_factory=set)
    refusal: Exception | None = None


def is_constant(x: Any) -> bool:
    """Whether it is a plain value, or a tuple of constants such as a shape."""
    return all(map(is_constant, x)) if type(x) is tuple else is_value(x)


class Session(Tracer):
    """Without `outside`, nothing is checked or undone, since the trace serves only one call."""

    def __init__(
        self, lessons: Lessons, callee: Callable[[Any], Any], outside: Outside | None = None
    ) -> None:
        super().__init__()
        self.lessons, self.outside, self.callee = lessons, outside, callee
        self.root: Scope | None = None
        self.changes: Any = None
        self._evaluator = Evaluator(self)
        # The inputs for numbers among the arguments: their positions and present values.
        self.numbers: dict[Value, tuple[int, Any]] = {}
        # Those that bound a slice. If tracing fails, it may not once they are static.
        self.in_slices: set[int] = set()
        self.twins_of_functions: dict[FunctionType, FunctionType | None] = {}
        # The handlers of the `try` statements that are running.
        self.handlers: list[Handler] = []
        self.replay: Replay | None = None
        # How many copies of the running code the unrolled loops around it make.
        self.copies = 1
        # The same for the comprehensions around it.
        self.rows = 1
        self.checkpoints: int | None = None
        # What outside places and containers held before the function changed them.
        self.assigned: dict[Place, Any] = {}
        self.taken: dict[int, tuple[Any, Any]] = {}
        # What it adds to outside lists that it does not read.
        self.appended: dict[int, tuple[Any, list[Any]]] = {}
        # Those to which it adds in a loop or branch.
        self.grown: set[int] = set()
        # The stand-ins for arrays from outside that it writes to.
        self.written: set[int] = set()
        self.has_tables = False
        # The lists that may have iterators, and those that the next `for` counts through.
        self.iterated: dict[int, None] = {}
        self.spanned: list[tuple[list[Any], Any]] = []
        self.counters: set[Value] = set()
        # For each new generator, how to get its inverse; and those whose inverse has run.
        self.generators: dict[int, Callable[[], Any]] = {}
        self.spent: set[int] = set()
        # The inputs for integer arrays among the arguments, and those that tracing has asked for.
        self.labels: dict[Value, tuple[int, Any]] = {}
        self.wanted: set[int] = set()

    def invoke(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.mark_born([*args, *kwargs.values()])
        is_object = not isinstance(function, MethodType | type)
        result = self.callee(self.rooted(function) if is_object else function)(*args, **kwargs)
        # A derivative or `vmap` has no use for a result that may be None.
        scope = current_scope()
        is_plain = isinstance(scope, CompileScope) or getattr(scope, "is_strict", False)
        if self.has_tables and scope is not self.root:
            result = values.Exposure(self, sees_objects=False)(result)
        return result if is_plain else values.present(result)

    def method(self, x: Any, name: str) -> Callable[..., Any] | None:
        """A special method, if it is a user's own."""
        function = getattr(type(x), name, None)
        if not isinstance(function, FunctionType) or not is_users(function):
            return None
        if function.__code__.co_filename == "<string>" and dataclasses.is_dataclass(x):
            return None
        self.require_member(type(x), name)
        return self.callee(MethodType(function, x))  # type: ignore[no-any-return]

    def require_member(self, cls: type, name: str) -> None:
        """Check that a user's class still has the same method or property."""
        member = getattr(cls, name, None)
        if self.outside is not None and isinstance(member, FunctionType | property):
            self.outside.holder(cls, cls.__name__)
            self.outside.require_member(cls, name, member)

    def mark_born(self, objects: Iterable[Any]) -> None:
        """Note the containers that gradmesh has made, such as those of a function's arguments."""
        for x in objects:
            is_holder = isinstance(x, (tuple, *CONTAINERS)) or is_tree_object(x)
            if is_holder and not self.is_outside(x) and not self.is_born(x):
                self.born(x)
                self.mark_born(() if isinstance(x, set) else self.fields(x).values())

    def pin(self, x: Any) -> None:
        """Have an outside object stay the very same."""
        if self.outside is not None:
            self.outside.pin(x)

    def freeze(self, objects: Iterable[Any]) -> None:
        """Check the values of the NumPy arrays that these stand for, as other code reads those."""
        for x in objects if self.outside is not None else ():
            if isinstance(x, list | tuple | dict):
                self.freeze(self.fields(x).values())
            elif self.outside is not None and id(x) in self.outside.originals:
                name, original, _ = self.outside.originals[id(x)]
                if original is not x and id(x) in self.written:
                    raise TraceError(
                        "code that is not rewritten would read the old values of a NumPy array "
                        "that this call has written to; pass it the array itself"
                    )
                if original is not x:
                    self.outside.freeze(name, original)

    def wrote(self, cell: Cell) -> None:
        super().wrote(cell)
        if self.outside is not None and id(cell) in self.outside.originals:
            self.written.add(id(cell))

    def may_be_same(self, x: Array, y: Array) -> bool:
        """Whether two arrays may be one in some trip of a loop that is being traced."""
        slots = {key for own in self.regions for key in own.slots}
        return x is not y and (id(x) in slots or id(y) in slots)

    def settle(self, container: Any) -> None:
        if id(container) in self.appended:
            self._take(container)

    def additions_to(self, container: list[Any]) -> list[Any]:
        """The list to which new items go, so that an outside one need not be read."""
        if self.outside is None or container not in self.outside or id(container) in self.taken:
            return container
        if self.outside.has_keys(container) or id(container) in self.lessons.read_lists:
            return container
        if any(region.is_strict for region in self.regions):
            self.grown.add(id(container))
        return self.appended.setdefault(id(container), (container, []))[1]

    def is_outside(self, x: Any) -> bool:
        return self.outside is not None and x in self.outside

    def is_inside(self, x: Any) -> bool:
        if not isinstance(x, Array):
            return self.is_born(x)
        scope = x._scope
        while scope is not None and scope is not self.root:
            scope = scope.parent
        return scope is not None or (
            self.outside is not None and id(x._cell) in self.outside.originals
        )

    def rooted(self, x: Any, path: str = "") -> Any:
        """What stands for an object that tracing reached by no place, such as a default."""
        if self.outside is None or self.is_inside(x) or type(x) is FunctionType:
            return x
        return (
            x if x in self.outside and not isinstance(x, np.ndarray) else self.outside.root(x, path)
        )

    def load(self, place: Place) -> Any:
        holder = place.holder
        if self.outside is None or holder not in self.outside:
            return place.get()
        if id(holder) in self.appended:
            self._take(holder)
        x = place.get()
        if place in self.assigned or (id(holder) in self.taken and isinstance(place, Item)):
            return x
        if (isinstance(x, Array) and x._scope is not None and self.is_inside(x)) or self.is_born(x):
            # Code that was not rewritten has put it there.
            return x
        return self.outside.load(place)

    def require_keys(self, x: Any) -> None:
        if self.outside is not None and x in self.outside and id(x) not in self.taken:
            if id(x) in self.appended or (isinstance(x, dict) and self._has_new_keys(x)):
                self._take(x)
            else:
                self.outside.require_keys(x)

    def _has_new_keys(self, x: Any) -> bool:
        return any(place.holder is x and old is UNBOUND for place, old in self.assigned.items())

    def fields(self, x: Any) -> dict[Any, Any]:
        self.check(x)
        if self.has_tables and (table := tables.table_of(x)):
            return dict(enumerate(table.items()))
        self.require_keys(x)
        if self._holds_atoms(x):
            return dict(x) if isinstance(x, dict) else dict(enumerate(x))
        if isinstance(x, CONTAINERS):
            return {key: self.load(Item(x, key)) for key in keys_of(x)}
        return super().fields(x)

    def list_outline(self, items: list[Any]) -> Any:
        return carried_lists.outline_of(self, items) if self.has_tables else None

    def joined_lists(self, x: Any, y: Any, widens: bool) -> Any:
        return carried_lists.joined(self, x, y, widens)

    def listed(self, items: list[Any], outline: Any) -> Any:
        return carried_lists.listed(self, items, outline)

    def unlisted(self, x: Any) -> list[Any]:
        return carried_lists.unlisted(self, x)

    def _holds_atoms(self, x: Any) -> bool:
        return (
            self.outside is not None
            and x in self.outside
            and isinstance(x, (tuple, *CONTAINERS))
            and id(x) not in self.taken
            and not any(place.holder is x for place in self.assigned)
            and self.outside.require_atoms(x)
        )

    def _take(self, container: Any) -> None:
        """Check all of an outside container, which from now on holds what stands for its items."""
        assert self.outside is not None
        if id(container) in self.grown:
            self.lessons.read_lists.add(id(container))
            raise Retry
        added = self.appended.pop(id(container), (container, []))[1]
        own = {p: p.get() for p in self.assigned if p.holder is container and type(p) is Item}
        for place in own:
            place.set(self.assigned.pop(place))
        original = contents(container)
        self.outside.require_keys(container)
        fields = {} if isinstance(container, set) else self.fields(container)
        self.taken[id(container)] = container, original
        for key, x in (fields | {place.key: x for place, x in own.items()}).items():
            Item(container, key).set(x)
        for x in added:
            container.append(x)

    def will_store(self, place: Place) -> None:
        if self.is_outside(place.holder) and id(place.holder) in self.appended:
            self._take(place.holder)
        super().will_store(place)
        is_taken = id(place.holder) in self.taken and not isinstance(place, Attribute)
        if self.is_outside(place.holder) and not is_taken:
            self.assigned.setdefault(place, place.get())

    def will_change(self, container: Any) -> None:
        if self.is_outside(container) and id(container) not in self.taken:
            self._take(container)
        if self.has_tables:
            lists.unpack(self, container)
        super().will_change(container)

    def note_change(self, items: list[Any]) -> None:
        """Before a change to a list that its table records."""
        self._changing(items)

    def undo(self) -> None:
        """Leave everything outside as it was."""
        for container, original in self.taken.values():
            refill(container, original)
        for place, original in self.assigned.items():
            place.set(original)

    def close(self) -> None:
        """Let go of the caller's objects. A custom derivative's rule may still be traced later."""
        self.undo()
        self.__init__(Lessons(), self.callee)  # type: ignore[misc]

    def bounds_of(self, x: Value) -> Bounds | None:
        if x in self.numbers and x not in self.bounds and self.outside is not None:
            position, number = self.numbers[x]
            # To look at an array's value would be to wait for the call that computes it.
            if not isinstance(number, Array):
                self.bounds[x] = (-_SMALL, _SMALL) if abs(number) <= _SMALL else ALL_INTEGERS
            if not isinstance(number, Array) and abs(number) <= _SMALL:
                condition = "type({0}) is int and -{1} <= {0} <= {1}"
                self.outside.require(f"leaves[{position}]", condition, _SMALL)
        return super().bounds_of(x)

    def _original(self, var: Var) -> tuple[str, Any] | None:
        """The NumPy array or number from outside that an input stands for."""
        if var in self.labels and (position := self.labels[var][0]) in self.lessons.frozen:
            return f"leaves[{position}]", self.labels[var][1]
        if self.outside is not None and isinstance(self.root, CompileScope):
            cell = self.root.cells.get(var)
            name, x, array = self.outside.originals.get(id(cell), ("", None, None))
            if array is not None and (array.weak or not isinstance(x, Array)):
                return name, x
        return None

    def _given(self, inputs: list[Var]) -> list[Any]:
        if needed := {self.numbers[var][0] for var in inputs if var in self.numbers}:
            self.lessons.static |= needed
            raise Retry
        originals = list(filter(None, map(self._original, inputs)))
        for name, x in originals:
            assert self.outside is not None
            self.outside.freeze(name, x)
        return [
            np.array(concrete(x._value).whole() if isinstance(x, Array) else x)
            for _, x in originals
        ]

    def _is_given(self, var: Var) -> bool:
        return var in self.numbers or self._original(var) is not None

    def can_demand(self, value: Value) -> bool:
        if self._evaluator.is_found(value, self._is_given):
            return True
        asked: set[int] = set()

        def is_given(var: Var) -> bool:
            asked.update([self.labels[var][0]] if var in self.labels else ())
            return var in self.labels or self._is_given(var)

        if self.labels and self._evaluator.follows_from(value, is_given):
            self.wanted |= asked
        return False

    def demanded(self, value: Value) -> Constant | None:
        if not self.can_demand(value):
            return None
        return self._evaluator.evaluated(value, True, self._is_given, self._given)

    def is_decided(self, x: Array) -> bool:
        """Whether constants alone decide a value, perhaps after much work."""
        return self._evaluator.inputs_behind(x._read(), self.numbers.__contains__) == []

    def is_counted(self, x: Array) -> bool:
        """Whether unrolling the loops around it would give a value."""
        return self._evaluator.follows_from(
            x._read(), lambda var: var in self.counters or self._is_given(var)
        )

    def fix_length(self, part: slice) -> None:
        """In a loop, the numbers among the arguments that decide a slice's length are static."""
        ends = [x._read() if isinstance(x, Array) else None for x in (part.start, part.stop)]
        if not self.numbers or not any(ends):
            return
        is_number = self.numbers.__contains__
        for end in filter(None, ends):
            inputs = self._evaluator.inputs_behind(end, is_number) or ()
            self.in_slices |= {self.numbers[var][0] for var in inputs}
        # Once a call, a run-time length costs little, and spares compiling for each number.
        if any(isinstance(own, LoopRegion) for own in self.regions):
            terms = self._evaluator.difference(*ends)
            behind = [self._evaluator.inputs_behind(x, is_number) for x in terms]
            if None not in behind:
                self._given([var for own in behind for var in own or ()])

    def known(self, x: Array) -> Any:
        """An array's values, if they are quick to find from constants alone; otherwise None."""
        found = self._evaluator.evaluated(x._read(), False)
        return found and found.whole()


def current_session() -> Session | None:
    scope = current_scope()
    observer = None if scope is None else scope.observer
    return observer if type(observer) is Session else None


def running_session() -> Session:
    """The same, for code that only a trace calls."""
    session = current_session()
    assert session is not None
    return session
