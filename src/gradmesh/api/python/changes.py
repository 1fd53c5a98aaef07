"""What a traced function assigns in its caller's objects, and making that happen at each call.

The new values are more results of the program. An object from outside that a result or a new value
refers to is found again by the check before the call.
"""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np

from gradmesh.api import tree
from gradmesh.api.array import Array
from gradmesh.api.control.outlines import OneOf, Perhaps, PerhapsBound, PerhapsNone, built
from gradmesh.api.control.places import (
    CONTAINERS,
    UNBOUND,
    Attribute,
    Item,
    Place,
    are_same,
    attribute_names,
    contents,
    refill,
)
from gradmesh.api.python.deferred import Held, Text, concretized, holds_traced
from gradmesh.api.python.impure import is_generator
from gradmesh.api.python.outside import (
    holds_data,
    is_number,
    is_plain_object,
    is_tree_object,
    is_value,
)
from gradmesh.api.python.session import Retry, Session, is_constant
from gradmesh.api.python.tables import table_of
from gradmesh.api.python.values import COLLECTIONS, usable, with_items
from gradmesh.errors import TraceError
from gradmesh.ir import current_builder

# From `(args, kwargs)` to one of their containers.
type Path = tuple[tuple[type[Place], Any], ...]


class _Found:
    """An object of the caller's: one that the check gives, or a part of the arguments."""

    def __init__(self, number: int, path: Path | None = None) -> None:
        self.number, self.path = number, path


class _Copied:
    """A library's object that tracing has made, of which each call must give a new one."""

    def __init__(self, original: Any) -> None:
        self.original = original


class _Object:
    """An object that is no tree, as one."""

    def __init__(self, cls: type, fields: dict[Any, Any]) -> None:
        self.cls, self.fields = cls, fields


@dataclass
class _Table:
    """A list whose items are in arrays."""

    listing: Callable[..., list[Any]]
    columns: list[Array]
    count: Any


tree.register(_Object, lambda x: ([x.fields], x.cls), lambda cls, parts: _Object(cls, *parts))


def _is_whole_tree(x: Any) -> bool:
    """A dataclass may have attributes that are not fields, which a tree leaves out."""
    has_more = is_dataclass(x) and len(attribute_names(x)) > len(fields(x))
    return is_tree_object(x) and not has_more


def _differs(old: dict[Any, Any], new: dict[Any, Any]) -> bool:
    return list(old) != list(new) or not all(are_same(x, new[key]) for key, x in old.items())


class Changes:
    """Made as a function is traced. `apply` then takes the program's results at each call."""

    def __init__(self) -> None:
        # The check's variables for the objects that `_Found` numbers.
        self.wanted: list[str] = []
        # For each new value, its holder, and the kind and key of its place, or what to do with it.
        self._targets: list[tuple[_Found, Any, Any]] = []
        # The containers that were traced as different objects, and must be such.
        self._apart: list[_Found] = []
        self.is_needed = False

    def traced(self, session: Session, run: Callable[[], Any], arguments: Any) -> Any:
        """Run the function. What this returns is what the program must return."""
        self._session = session
        self._paths: dict[int, Path] = {}
        self._watched: list[tuple[Any, dict[Any, Any]]] = []
        # The identities of the containers among the arguments that it changes.
        self._changed: set[int] = set()
        self._watch(arguments, ())
        result = run()
        for x, objection in list(session.root.stale.values()) if session.root else ():
            if id(x) in self._paths or session.is_outside(x) or getattr(x, "_scope", 0) is None:
                objection()
        self._learn_inputs()
        values = [*self._in_arguments(), *self._outside()]
        packed = self._packed(result, False), [self._packed(x, True) for x in values]
        self.is_needed |= bool(values)
        self._apart = self._like_those_changed()
        del self._session, self._paths, self._watched
        return packed if self.is_needed else packed[0]

    def _watch(self, x: Any, path: Path) -> None:
        if self._session.is_outside(x) or is_value(x):
            return
        self._paths.setdefault(id(x), path)
        if isinstance(x, Array):
            self._paths.setdefault(id(x._cell), path)
        elif isinstance(x, COLLECTIONS) or is_tree_object(x):
            parts = self._session.fields(self._session.born(x))
            self._watched.append((x, parts))
            for key, part in parts.items():
                self._watch(part, (*path, (Item if isinstance(x, COLLECTIONS) else Attribute, key)))

    def _learn_inputs(self) -> None:
        """A number that the function reads and changes would have it traced at every call."""
        session = self._session
        changed = {
            place
            for place, x in (session.outside.read if session.outside else {}).items()
            if is_number(x) and (place in session.assigned or id(place.holder) in session.taken)
            if not are_same(x, place.get())
        }
        if changed - session.lessons.inputs:
            session.lessons.inputs |= changed
            raise Retry

    def _found(self, x: Any) -> _Found:
        outside = self._session.outside
        assert outside is not None
        if id(x) in self._paths:
            return _Found(0, self._paths[id(x)])
        name = outside.name_of(x) or outside.originals[id(x._cell)][0]
        if name not in self.wanted:
            self.wanted.append(name)
        return _Found(self.wanted.index(name))

    def _like_those_changed(self) -> list[_Found]:
        session = self._session
        assert session.outside is not None
        given = [(x, old) for x, old in self._watched if len(self._paths[id(x)]) >= 2]
        changed = [x for x, old in given if table_of(x) or _differs(old, session.fields(x))]
        changed += [place.holder for place in session.assigned]
        changed += [x for x, _ in (*session.taken.values(), *session.appended.values())]
        kinds = set(map(type, changed)) & {type(x) for x, _ in given}
        every = [*(x for x, _ in given), *session.outside.objects()]
        alike = [x for x in every if type(x) in kinds]
        return list(map(self._found, alike)) if len(alike) > 1 else []

    def _in_arguments(self) -> list[Any]:
        values = []
        for x, old in self._watched:
            new = {None: None} if table_of(x) else self._session.fields(x)
            # The function's own `args` and `kwargs` are not the caller's.
            if len(self._paths[id(x)]) < 2 or not _differs(old, new):
                continue
            self._changed.add(id(x))
            if isinstance(x, CONTAINERS) and list(new) != list(old):
                self._targets.append((self._found(x), refill, None))
                values.append(contents(x))
                continue
            for key in old | new:
                if not are_same(old.get(key, UNBOUND), value := new.get(key, UNBOUND)):
                    kind = Item if isinstance(x, CONTAINERS) else Attribute
                    self._targets.append((self._found(x), kind, key))
                    values.append(value)
        return values

    def _outside(self) -> list[Any]:
        session, values, holders = self._session, [], []
        assert session.outside is not None
        for place in session.assigned:
            if not are_same(session.outside.read.get(place, self), value := place.get()):
                self._targets.append((self._found(place.holder), type(place), place.key))
                holders.append(place.holder)
                values.append(value)
        for container, _ in session.taken.values():
            self._targets.append((self._found(container), refill, None))
            holders.append(container)
            values.append(contents(container))
        for container, items in session.appended.values():
            if id(container) not in session.grown and all(map(is_constant, items)):
                # Like any call that is not rewritten, this happens as the function is traced.
                container.extend(items)
            else:
                self._targets.append((self._found(container), list.extend, None))
                values.append(items)
        session.outside.require_distinct(holders)
        return values

    def _packed(self, x: Any, is_stored: bool) -> Any:
        session = self._session
        assert session.outside is not None
        if not is_stored or not isinstance(x, PerhapsBound):
            x = usable(x)
        is_callers = id(x) in self._paths and (is_stored or id(x) in self._changed)
        if isinstance(x, Array):
            original = session.outside.originals.get(id(x._cell))
            is_callers |= is_stored and original is not None and original[2] is x
        elif isinstance(x, COLLECTIONS) or is_plain_object(x):
            is_callers |= session.is_outside(x)
        if is_callers:
            self.is_needed = True
            return self._found(x)
        if isinstance(x, OneOf):
            self.is_needed = True
            return _Object(OneOf, {"number": x.number, "options": tuple(x.options)})
        if table := table_of(x):
            self.is_needed = True
            session.check(x)
            return _Table(table.listing(), [own.copy() for own in table.filled()], table.count)
        self.is_needed |= isinstance(x, set | Held)
        if isinstance(x, Text):
            self.is_needed = True
            return _Object(
                Text, {"function": x.function, "arguments": self._packed(x.arguments, False)}
            )
        if session.is_born(x) and (is_generator(x) or holds_data(x)) and type(x) is not np.ndarray:
            self.is_needed = True
            return _Copied(x)
        if isinstance(x, set) or not (isinstance(x, (*COLLECTIONS, Perhaps)) or is_plain_object(x)):
            return x
        if isinstance(x, dict) and holds_traced(list(x)):
            x = with_items(x, {concretized(key, "a key"): part for key, part in x.items()})
        old = session.fields(x)
        new = {key: self._packed(part, is_stored) for key, part in old.items()}
        if isinstance(x, COLLECTIONS) or (_is_whole_tree(x) and not _differs(old, new)):
            return with_items(x, new) if _differs(old, new) else x
        self.is_needed = True
        return _Object(type(x), new)

    def apply(self, packed: Any, found: Sequence[Any], arguments: Any, waits: bool) -> Any:
        """Make the changes, and return the result. With `waits`, numbers become Python's own."""

        def located(own: _Found) -> Any:
            if own.path is None:
                return found[own.number]
            x = arguments
            for kind, key in own.path:
                x = kind(x, key).get()
            return x

        def unpacked(x: Any, is_stored: bool) -> Any:
            if type(x) is Array:
                # Under a derivative, a float must keep its own.
                is_plain = waits or (current_builder() is not None and x.dtype.kind in "bi")
                return x.item() if is_stored and is_plain and x.weak and not x.ndim else x
            if type(x) is _Found:
                return located(x)
            if type(x) is _Copied:
                return copy.deepcopy(x.original)
            if type(x) is Held:
                return x.get()
            if type(x) is _Table:
                return x.listing(x.columns, x.count, as_numbers=current_builder() is None)
            if type(x) is _Object:
                made = built(x.cls, unpacked(x.fields, is_stored))
                if x.cls is Text:
                    return concretized(made)
                if x.cls is OneOf:
                    return made.options[made.number]
                return (made.value if made.is_bound else None) if x.cls is PerhapsNone else made
            if isinstance(x, set):
                return x.copy()
            if not isinstance(x, COLLECTIONS):
                return x
            items = x.items() if isinstance(x, dict) else enumerate(x)
            parts = {key: unpacked(part, is_stored) for key, part in items}
            return with_items(x, parts)

        result, values = unpacked(packed[0], False), unpacked(packed[1], True)
        holders = [located(own) for own, _, _ in self._targets]
        if self._apart:
            counts = Counter(id(located(own)) for own in self._apart)
            if twice := [x for x in holders if counts[id(x)] > 1]:
                raise TraceError(
                    f"a compiled function changes a {type(twice[0]).__name__} among its arguments "
                    "that it also gets in another way; pass it once, or pass a copy"
                )
        for holder, (_, kind, key), value in zip(holders, self._targets, values, strict=True):
            if not isinstance(kind, type):
                kind(holder, value)
            elif not isinstance(value, PerhapsBound):
                kind(holder, key).set(value)
            elif value.is_bound:
                kind(holder, key).set(value.value)
        return result
