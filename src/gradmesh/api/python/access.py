"""Reading and assigning variables, attributes and items."""

import functools
import operator
import sys
from collections import deque
from types import CellType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

from gradmesh.api import dispatch
from gradmesh.api.array import Array, Elements
from gradmesh.api.control.outlines import PerhapsBound
from gradmesh.api.control.places import UNBOUND, Attribute, Item, Place, Variable
from gradmesh.api.dtypes import SUPPORTED
from gradmesh.api.operands import as_array, cast
from gradmesh.api.python import growth, host_calls, integers, lists, operators
from gradmesh.api.python.branches import cells_of, choose, truth
from gradmesh.api.python.class_members import class_variable, descriptor_method, member_of, of_super
from gradmesh.api.python.deferred import Held, Text, concretized, holds_traced
from gradmesh.api.python.functions import is_library, is_users
from gradmesh.api.python.handlers import is_caught, required
from gradmesh.api.python.outside import is_plain_object
from gradmesh.api.python.session import Session, current_session
from gradmesh.api.python.tables import is_scalar, table_of
from gradmesh.api.python.values import COLLECTIONS, Exposure, opened, present, received, usable
from gradmesh.api.standard.index_keys import entries_of, positions, with_stepped_positions
from gradmesh.api.standard.manipulation import stack
from gradmesh.ir import BOOL, INDEX

_SEQUENCES = (list, tuple, deque)
# A write at a traced position of a list takes an operation for each item.
_MOST_SELECTED = 256


def _outer(session: Session, holder: Any, name: str) -> Place:
    """A global variable or a closure cell, which is from outside unless tracing has made it."""
    if session.outside is not None and not session.is_born(holder):
        session.outside.holder(holder)
    return Variable(holder, name) if isinstance(holder, CellType) else Item(holder, name)


def global_(value: Any, name: str) -> Any:
    namespace = sys._getframe(1).f_globals
    if name not in namespace or (session := current_session()) is None:
        return value
    return usable(session.load(_outer(session, namespace, name)))


def free(value: Any, closure: FunctionType) -> Any:
    if (session := current_session()) is None:
        return value
    (variable,) = cells_of(closure)
    return usable(session.load(_outer(session, variable.holder, variable.key)))


class _Names:
    """Assigns a `global` or `nonlocal` variable."""

    def __init__(self, holder: Any) -> None:
        self._holder = holder

    def __setitem__(self, name: str, value: Any) -> None:
        if (session := current_session()) is not None:
            session.store(_outer(session, self._holder, name), value)
        else:
            (Variable if isinstance(self._holder, CellType) else Item)(self._holder, name).set(
                value
            )

    def __delitem__(self, name: str) -> None:
        self[name] = UNBOUND


def namespace(names: dict[str, Any]) -> dict[str, Any]:
    """What `globals()` gave."""
    if (session := current_session()) is not None and session.outside is not None:
        session.outside.holder(names)
    return names


def globals_() -> _Names:
    return _Names(sys._getframe(1).f_globals)


def cells(closure: FunctionType) -> _Names:
    return _Names(cells_of(closure)[0].holder)


def born_cells(closure: FunctionType) -> None:
    if (session := current_session()) is not None:
        for variable in cells_of(closure):
            session.born(variable.holder)


def _of_array(session: Session, x: Array, name: str) -> Any:
    if x.weak and name in integers.METHODS and (name == "is_integer" or integers.is_integer(x)):
        return functools.partial(integers.METHODS[name], x)
    if hasattr(Array, name) or not hasattr(np.ndarray, name) or name.startswith("__"):
        return getattr(x, name)
    return received(session, getattr(np.asarray(x), name))


def attribute(x: Any, name: str) -> Any:
    if (session := current_session()) is None:
        return getattr(x, name)
    if isinstance(x := present(x), Array):
        return _of_array(session, x, name)
    if isinstance(x, Held):
        return host_calls.attribute(session, x, name)
    if isinstance(x, ModuleType):
        value = getattr(x, name)
        if is_library(x.__name__.partition(".")[0]) or name not in vars(x):
            return value
        return usable(session.load(_outer(session, vars(x), name)))
    if isinstance(x, type):
        if is_users(x):
            session.require_member(x, name)
        found = class_variable(session, x.__mro__, name)
        return getattr(x, name) if found is UNBOUND else found
    if type(x) is super:
        return of_super(session, x, name)
    if isinstance(x, tuple) and name in (fields := getattr(x, "_fields", ())):
        return item(x, fields.index(name))
    return _of_object(session, str(x) if type(x) is Text else x, name)


def _of_object(session: Session, x: Any, name: str) -> Any:
    session.check(x)
    x = session.rooted(x) if is_plain_object(x) else x
    (owner, member), place = member_of(type(x).__mro__, name), Attribute(x, name)
    if is_users(owner):
        session.require_member(type(x), name)
    if (
        isinstance(member, property)
        and isinstance(member.fget, FunctionType)
        and is_users(member.fget)
    ):
        return session.callee(member.fget)(x)
    getter = descriptor_method(session, member, "__get__")
    if getter and (hasattr(member, "__set__") or session.load(place) is UNBOUND):
        return getter(x, type(x))
    if name == "__dict__" and session.is_outside(x):
        return session.born(session.fields(x))
    is_computed = hasattr(type(member), "__get__") and type(member) is not MemberDescriptorType
    if isinstance(member, functools.cached_property) and is_users(member.func):
        if session.load(place) is UNBOUND:
            session.store(place, session.callee(member.func)(x))
    elif is_computed and place.get() is UNBOUND:
        if session.outside is not None and x in session.outside and is_users(owner):
            session.outside.require_inherited(x, name)
        return _computed(session, x, name)
    own = session.load(place)
    if own is not UNBOUND and not isinstance(own, PerhapsBound):
        return usable(own)
    shared = class_variable(session, type(x).__mro__, name)
    if isinstance(own, PerhapsBound):
        is_bound = True if shared is UNBOUND else truth(own.is_bound)
        return choose(
            is_bound, lambda: usable(own) if shared is UNBOUND else own.value, lambda: shared
        )
    if shared is not UNBOUND:
        return shared
    fallback = None if member is not UNBOUND else session.method(x, "__getattr__")
    return fallback(name) if fallback else _computed(session, x, name)


def _computed(session: Session, x: Any, name: str) -> Any:
    value = getattr(x, name)
    if callable(value) or not session.is_outside(x):
        return value
    Exposure(session, sees_objects=True)(x)
    return received(session, value)


def store_attribute(session: Session, x: Any, name: str, value: Any) -> None:
    """Assign, or with UNBOUND delete, past any `__setattr__` of the class."""
    member = member_of(type(x).__mro__, name)[1]
    if isinstance(member, property) and member.fset and value is not UNBOUND:
        session.callee(member.fset)(x, value)
    elif value is not UNBOUND and (setter := descriptor_method(session, member, "__set__")):
        setter(x, value)
    elif isinstance(x, ModuleType):
        session.store(_outer(session, vars(x), name), value)
    else:
        if isinstance(x, type) and session.outside is not None:
            session.outside.holder(x, x.__name__)
        session.store(Attribute(session.rooted(x) if is_plain_object(x) else x, name), value)


class Attributes:
    """An object's attributes as items, which any statement that assigns can take as its target."""

    def __init__(self, holder: Any) -> None:
        self._holder = present(holder)

    def __getitem__(self, name: str) -> Any:
        return attribute(self._holder, name)

    def __setitem__(self, name: str, value: Any) -> None:
        x, session = self._holder, current_session()
        arguments = (name,) if value is UNBOUND else (name, value)
        special = "__delattr__" if value is UNBOUND else "__setattr__"
        if session is None or isinstance(x, Array):
            getattr(type(x), special)(x, *arguments)
        elif (method := session.method(x, special)) is not None:
            method(*arguments)
        elif isinstance(x, type | ModuleType) or (
            is_plain_object(x) and not isinstance(getattr(type(x), special), FunctionType)
        ):
            store_attribute(session, x, name, value)
        else:
            session.effect(f"assigning .{name} of a {type(x).__name__}", x)
            getattr(type(x), special)(x, *arguments)

    def __delitem__(self, name: str) -> None:
        self[name] = UNBOUND


def _array_key(session: Session, key: Any) -> Any:
    if type(key) is tuple:
        return tuple(_array_key(session, entry) for entry in opened(key))
    if isinstance(key, slice):
        key = slice(*map(present, (key.start, key.stop, key.step)))
        session.fix_length(key)
    elif isinstance(key, Array) and key.dtype == BOOL:
        # A known mask gives a fixed shape.
        return key if (known := session.known(key)) is None else known
    return Exposure(session, sees_objects=False, stacks=True)(key)


def _key_of(session: Session, x: Any, key: Any) -> Any:
    """An array's key. A `try` may catch the error for a position in it."""
    key = _array_key(session, key)
    if not session.handlers or not is_caught(IndexError):
        return key
    entries = list(key if type(key) is tuple else [key])
    for axis, (entry, length) in enumerate(zip(entries, x.shape, strict=False)):
        if isinstance(entry, Array) and entry.dtype.kind == "i":
            holds = ((-length <= entry) & (entry < length)).all()
            entries[axis] = required(entry, holds, IndexError, "an index is out of bounds")
        elif type(entry) is int and isinstance(length, Array):
            holds = (-length <= entry) & (entry < length)
            required(length, holds, IndexError, "an index is out of bounds")
        elif not isinstance(entry, int | slice):
            break
    return tuple(entries)


def _place(session: Session, x: Any, key: Any) -> Item | None:
    """The place of an item that is there, or None."""
    if isinstance(x, dict):
        return Item(x, key) if dict.__contains__(x, key) else None
    position = operator.index(key)
    if position < 0 or position >= len(x):
        session.require_keys(x)
    return Item(x, position % len(x)) if -len(x) <= position < len(x) else None


def _is_traced_index(session: Session, x: Any, key: Any) -> bool:
    """Whether only the compiled code knows which item of a list is meant."""
    if isinstance(x, dict) or not isinstance(key, Array) or key.ndim or key.dtype.kind not in "biu":
        return False
    return bool(x) and not session.is_decided(key)


def _holds_numbers(x: Any) -> bool:
    return all(map(is_scalar, opened(x)))


def _stored_at(session: Session, x: Any, key: Array, value: Any) -> None:
    position = Array(positions(Array(cast(key, INDEX)), len(x)))
    for number, old in enumerate(list(opened(x))):
        new = choose(truth(position == number), lambda: value, lambda: old)  # noqa: B023
        session.store(Item(x, number), new)


def _picked(x: Any, key: Array) -> Array | None:
    items = list(opened(x))
    if not all(map(is_scalar, items)):
        return None
    if not any(isinstance(own, Array) for own in items):
        table = np.array(items)
        if table.dtype not in SUPPORTED:
            return None
        found = as_array(table)
    else:
        found = stack([as_array(own) for own in items])
    is_weak = all(
        type(own) in (int, float, bool, complex) or getattr(own, "weak", 0) for own in items
    )
    return Array(found[Array(cast(key, INDEX))]._read(), is_weak)


def item(x: Any, key: Any) -> Any:
    if (session := current_session()) is None:
        return x[key]
    x, key = present(x), present(key)
    if isinstance(x, Array) or (type(x) is np.ndarray and holds_traced(key)):
        return received(session, x)[_key_of(session, x, key)]
    if isinstance(x, Elements):
        return x[_array_key(session, key)]  # type: ignore[index]
    if (method := session.method(x, "__getitem__")) is not None:
        return method(key)
    if isinstance(x, Held):
        return host_calls.of_held(session, x, operator.getitem, key)
    if x is np.s_:
        return key
    if not isinstance(x, (dict, *_SEQUENCES)):
        if holds_traced(key) and (own := dispatch.lookup(x)) is not None:
            return own[key]
        shown = Exposure(session, sees_objects=True)
        return received(session, shown(x)[operators.as_key(key)])
    return plain_item(session, x, key)


def plain_item(session: Session, x: Any, key: Any) -> Any:
    session.check(x)
    session.settle(x)
    if table := table_of(x):
        return lists.item(table, key)
    if _is_traced_index(session, x, key):
        if not _holds_numbers(x):
            table = lists.table_to_read(session, x, key)
        if (found := lists.item(table, key) if table else _picked(x, key)) is not None:
            return found
    key = operators.as_key(key)
    if isinstance(key, slice) and not isinstance(x, dict):
        return session.born(opened(x)[key])
    if (place := _place(session, x, key)) is not None:
        return usable(session.load(place))
    session.require_keys(x)
    if hasattr(type(x), "__missing__"):
        session.will_change(x)
    return received(session, x[key])


def store_item(session: Session, x: Any, key: Any, value: Any) -> None:
    session.settle(x)
    if value is not UNBOUND and not isinstance(key, slice):
        is_traced = _is_traced_index(session, x, key)
        are_numbers = is_traced and not table_of(x) and is_scalar(value) and _holds_numbers(x)
        is_long = len(x) > session.lessons.most_unrolled
        needs_table = is_traced and (is_long or not (are_numbers or session.is_counted(key)))
        if table_of(x) or (needs_table and growth.may_pack(session, x)):
            return lists.store(session, x, key, value)
        if are_numbers and len(x) <= _MOST_SELECTED:
            return _stored_at(session, x, key, value)
    if value is UNBOUND and not isinstance(key, slice) and lists.wants_table(session, x):
        lists.pop(session, x, key)
        return None
    if table_of(x):
        session.will_change(x)
    key = operators.as_key(key)
    is_one = value is not UNBOUND and (isinstance(x, dict) or not isinstance(key, slice))
    place = _place(session, x, key) if is_one else None
    if is_one and place is None and type(x) is dict and not session.regions:
        place = Item(x, key)
    if place is not None:
        return session.store(place, value)
    session.will_change(x)
    base: Any = next(cls for cls in type(x).__mro__ if not is_users(cls))
    if value is UNBOUND:
        base.__delitem__(x, key)
    else:
        base.__setitem__(x, key, value if is_one else opened(value))
    return None


class Items:
    def __init__(self, holder: Any) -> None:
        self._holder = present(holder)

    def __getitem__(self, key: Any) -> Any:
        return item(self._holder, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        x, session = self._holder, current_session()
        arguments = (key,) if value is UNBOUND else (key, value)
        special = "__delitem__" if value is UNBOUND else "__setitem__"
        if session is None:
            getattr(operator, special)(x, *arguments)
        elif isinstance(x, Array | Elements) and value is not UNBOUND:
            shown = Exposure(session, sees_objects=False, stacks=True)
            key = _key_of(session, x, key) if isinstance(x, Array) else _array_key(session, key)
            x[key] = shown(value)  # type: ignore[index]
        elif (method := session.method(x, special)) is not None:
            method(*arguments)
        elif isinstance(x, COLLECTIONS) and not isinstance(x, tuple | set):
            store_item(session, x, key, value)
        else:
            session.effect(f"assigning an item of a {type(x).__name__}", x)
            getattr(operator, special)(x, *concretized(arguments, f"a {type(x).__name__}"))

    def __delitem__(self, key: Any) -> None:
        self[key] = UNBOUND


def fetched(holder: Attributes | Items, key: Any) -> tuple[Any, Any, Any]:
    x, slices = holder._holder, key if type(key) is tuple else (key,)
    has_step = any(isinstance(own, slice) and isinstance(own.step, Array) for own in slices)
    if has_step and isinstance(x, Array) and (session := current_session()):
        # No view has a traced step, but what is read here is only written back.
        entries = entries_of(_array_key(session, key), x._value.shape)
        if (stepped := with_stepped_positions(entries)) is not entries:
            key = tuple(entry for entry, _ in stepped)
    return holder, key, holder[key]


def update(target: tuple[Any, Any, Any], name: str, value: Any) -> None:
    """`holder[key] += value`, where `target` is what `fetched` gave."""
    holder, key, old = target
    new = operators.in_place(name, old, value)
    is_written = new is old and isinstance(old, Array) and old._cell is not old
    if not (is_written and isinstance(holder._holder, Array) and old._cell is holder._holder._cell):
        holder[key] = new
