"""Python's values as rewritten code may use them, and as other code may be shown them."""

from collections.abc import Callable, Iterator
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.control.outlines import OneOf, Perhaps, PerhapsBound, PerhapsNone, Unusable, built
from gradmesh.api.control.places import CONTAINERS, Variable, refill
from gradmesh.api.dtypes import SUPPORTED
from gradmesh.api.lengths.checks import checked
from gradmesh.api.operands import as_array, cast, value_of
from gradmesh.api.python.deferred import Text, concretized, raise_at_run_time, raising
from gradmesh.api.python.outside import holds_data, is_plain_object, is_tree_object
from gradmesh.api.python.session import Session, current_session
from gradmesh.api.python.tables import Unlisted, table_of
from gradmesh.api.standard.result_order import in_order, order_of
from gradmesh.errors import TraceError
from gradmesh.ir import INDEX
from gradmesh.primitives.control.loop_switch import switch

COLLECTIONS = (tuple, *CONTAINERS)


def usable(x: Any) -> Any:
    """What a variable, attribute or item holds, if a branch or loop has left it fit for use."""
    if type(x) is Unusable:
        x.objection(x.reason)
    if type(x) is not PerhapsBound:
        return x
    error = UnboundLocalError("a variable is read that no branch or trip so far has assigned")
    return _required(x, error)


def present(x: Any) -> Any:
    """An operand, which must not be None."""
    if type(x) is OneOf:
        return concretized(x)
    if type(x) is not PerhapsNone:
        return x
    return present(
        _required(x, TypeError("a value is used that a branch or loop has left as None"))
    )


def among(x: OneOf, test: Callable[[Any], Any]) -> Any:
    """Whether a test holds of the option that was chosen."""
    outcomes = np.array([bool(test(own)) for own in x.options])
    return Array(as_array(outcomes)[x.number]._read(), weak=True)


def _required(x: Perhaps, error: Exception) -> Any:
    def fail() -> tuple[()]:
        raise_at_run_time(error)
        return ()

    if x.is_bound is False:
        raise raising(error)
    if x.is_bound is True:
        return x.value
    if isinstance(x.value, Array) and x.value._is_immutable:
        # This costs less than a callback.
        value = checked(x.value._read(), x.is_bound._read(), type(error), str(error), list)
        return Array(value, x.value.weak)
    switch(cast(x.is_bound, INDEX), [fail, tuple])
    return x.value


def born[T](x: T) -> T:
    session = current_session()
    return x if session is None else session.born(x)


def with_items(x: Any, fields: dict[Any, Any]) -> Any:
    """A container or object like `x`, with other parts."""
    if type(x) in (list, dict) or not isinstance(x, CONTAINERS):
        return built(type(x), fields)
    copy = x.copy()
    refill(copy, fields if isinstance(x, dict) else list(fields.values()))
    return copy


def consume(session: Session, iterator: Any) -> None:
    if id(iterator) in session.spent:
        raise Unlisted(
            "an iterator is used again after a loop that only the compiled code can end; make a "
            "list of it first"
        )
    if session.is_outside(iterator):
        raise TraceError(
            f"a {type(iterator).__name__} from outside would give its next item only once, when "
            "the function is traced; pass the item in, or take it with gm.callback"
        )
    session.effect(f"taking an item from a {type(iterator).__name__}", iterator)


def _is_loader(x: Any) -> bool:
    """Whether it may give other items at each pass."""
    is_datas = type(x).__module__.startswith(("gradmesh.data", "torch.utils.data"))
    return is_datas and hasattr(x, "__iter__")


def opened(x: Any, depth: int = 1) -> Any:
    """A container whose items Python may take by itself, to a depth. It may be a copy."""
    x = present(x) if depth else x
    if not depth or isinstance(x, Array) or (session := current_session()) is None:
        return x
    if not isinstance(x, COLLECTIONS):
        if isinstance(x, Iterator) or (session.is_outside(x) and _is_loader(x)):
            consume(session, x)
        elif (iterate := session.method(x, "__iter__")) is not None:
            return x if hasattr(x, "keys") else session.born(iterate())
        return str(x) if type(x) is Text else x
    session.check(x)
    if isinstance(x, set):
        session.require_keys(x)
        return x
    if table_of(x):
        return session.born([opened(own, depth - 1) for own in session.fields(x).values()])
    session.iterated[id(x)] = None
    if depth == 1 and not session.is_outside(x):
        return x
    fields = session.fields(x)
    own = {key: opened(usable(part), depth - 1) for key, part in fields.items()}
    return x if all(own[key] is x[key] for key in own) else session.born(with_items(x, own))


def each(x: Any, depth: int = 0) -> Any:
    """Something to iterate over, whose items are then unpacked to a depth."""
    session = current_session()
    if session is None:
        return x
    if type(x) is list and not session.is_outside(x) and not table_of(x):
        session.iterated[id(x)] = None
        # Its items may change while the loop runs. `growth.pack` looks for the iterator object,
        # which a `for` over the list itself does not make.
        return session.born(opened(usable(item), depth) for item in iter(x))
    items = opened(x)
    items = session.born(iter(items)) if type(items) is list else items
    return session.born(opened(item, depth) for item in items) if depth else items


class Exposure:
    """Shows arguments to code that is not rewritten, so all that it could read is checked.

    Args:
        sees_objects: Whether the code may look into objects that are not trees.
        stacks: Whether a list is the same to it as the array of its items.
    """

    def __init__(self, session: Session, sees_objects: bool, stacks: bool = False) -> None:
        self._session, self._sees_objects, self._stacks = session, sees_objects, stacks
        self._seen: dict[int, Any] = {}
        self.arrays: list[Array] = []

    def __call__(self, x: Any) -> Any:
        if isinstance(x, Array):
            self.arrays.append(x)
            return x
        if x is None or type(x) in (int, float, str, bool):
            return x
        if id(x) not in self._seen:
            self._seen[id(x)] = x, x
            self._seen[id(x)] = x, self._shown(present(usable(x)))
        return self._seen[id(x)][1]

    def _shown(self, x: Any) -> Any:
        session = self._session
        if isinstance(x, Array):
            return self(x)
        if isinstance(x, MethodType | BuiltinMethodType):
            session.pin(x.__self__)
        if session.outside is not None and x in session.outside and holds_data(x):
            session.outside.freeze(session.outside.name_of(x) or "", x)
            session.freeze(
                [own for place, own in session.outside.read.items() if place.holder is x]
            )
        if table := table_of(x):
            session.check(x)
            rows = table.stacked() if self._stacks else None
            return self(opened(x) if rows is None else rows)
        if isinstance(x, set | Iterator | Text):
            return opened(x)
        is_tree = isinstance(x, COLLECTIONS) or is_tree_object(x)
        if not is_tree and not (self._sees_objects and is_plain_object(x)):
            return x
        fields = session.fields(x)
        own = {key: self(part) for key, part in fields.items()}
        if not is_tree:
            for part in filter(table_of, fields.values()):
                session.will_change(part)
            session.freeze(fields.values())
            return x
        raw: Any = x if isinstance(x, COLLECTIONS) else {key: getattr(x, key) for key in own}
        is_same = all(own[key] is raw[key] for key in own)
        return x if is_same else session.born(with_items(x, own))


def pin_closure(session: Session, function: Any) -> None:
    """For a function that runs later, on the very objects that it refers to now."""
    if isinstance(function, FunctionType):
        for cell in function.__closure__ or ():
            session.pin(Variable(cell, "").get())
    session.pin(function)


def received(session: Session, x: Any) -> Any:
    """What other code has made, with arrays that traced values can index and be written into."""
    if type(x) is np.ndarray:
        if session.is_outside(x):
            return session.rooted(x)
        if x.dtype not in SUPPORTED:
            return session.born(x)
        return in_order(Array(value_of(x))._boxed(), order_of(x))
    if isinstance(x, Array | int | float | str | np.generic | None):
        return x
    if session.is_outside(x) or session.is_born(x):
        return x
    session.born(x)
    if isinstance(x, tuple):
        parts = [received(session, part) for part in x]
        is_same = all(new is old for new, old in zip(parts, x, strict=True))
        return x if is_same else tuple.__new__(type(x), parts)
    if type(x) in (list, dict):
        for key in list(x) if type(x) is dict else range(len(x)):
            x[key] = received(session, x[key])
    elif is_plain_object(x):
        session.mark_born(session.fields(x).values())
    return x
