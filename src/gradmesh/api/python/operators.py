"""Python's operators, on traced numbers, containers from outside, and users' own classes."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.control import sharing
from gradmesh.api.control.outlines import Leaf, OneOf, PerhapsNone
from gradmesh.api.control.places import CONTAINERS
from gradmesh.api.operands import as_array
from gradmesh.api.python import domains, host_calls, integers, lists
from gradmesh.api.python.branches import and_, choose, not_, or_, truth
from gradmesh.api.python.deferred import Held, Text, concretized, holds_traced, text
from gradmesh.api.python.outside import holds_data, is_plain_object, is_tree_object
from gradmesh.api.python.session import Session, current_session
from gradmesh.api.python.tables import is_scalar, table_of
from gradmesh.api.python.values import COLLECTIONS, Exposure, among, opened, present, received
from gradmesh.api.sharding.sparse import SparseArray, is_sparse
from gradmesh.errors import TraceError
from gradmesh.ir import Literal

_SIMPLE = frozenset([Array, int, float, complex, bool])
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def _operator(name: str) -> Callable[..., Any]:
    return getattr(operator, f"__{name}__")  # type: ignore[no-any-return]


def _folded(x: Any) -> Any:
    """A Python number for a weak array that is one, so that its integers stay unbounded."""
    is_number = type(x) is Array and x.weak and type(x._value) is Literal and x._scope is not None
    return x._value.whole().item() if is_number else x


def _by_users(session: Session, name: str, mirrored: str, x: Any, y: Any) -> Any:
    for own, other, method in ((x, y, name), (y, x, mirrored)):
        found = session.method(own, f"__{method}__")
        if found is not None and (result := found(other)) is not NotImplemented:
            return result
    return NotImplemented


def binary(name: str, x: Any, y: Any) -> Any:
    if (session := current_session()) is None:
        return _operator(name)(x, y)
    x, y = present(x), y if isinstance(x, str) else present(y)
    if type(x) in _SIMPLE and type(y) in _SIMPLE:
        x, y = _folded(x), _folded(y)
        if not integers.are_numbers(x, y):
            return _operator(name)(x, y)
        if name == "truediv" or not (integers.is_integer(x) and integers.is_integer(y)):
            # No array holds an integer beyond 64 bits, and here Python too makes it a float.
            x, y = (float(z) if type(z) is int and z.bit_length() > 63 else z for z in (x, y))
        return domains.of_operator(name, x, y, integers.binary(name, x, y))
    if (result := _by_users(session, name, f"r{name}", x, y)) is not NotImplemented:
        return result
    if name == "mod" and isinstance(x, str):
        return text(operator.mod, x, opened(y))
    if isinstance(x, Text) or isinstance(y, Text):
        return text(_operator(name), x, y)
    if name == "mul":
        # `[0] * n` repeats a list.
        x, y = (_count(one, other) for one, other in ((x, y), (y, x)))
    if name == "add" and type(x) is list and type(y) is list and (table_of(x) or table_of(y)):
        return lists.joined(session, x, y)
    if isinstance(x, COLLECTIONS) and not isinstance(y, Array):
        return session.born(_operator(name)(opened(x), opened(y)))
    shown = Exposure(session, sees_objects=True, stacks=True)
    x, y = shown(x), shown(y)
    if isinstance(x, Held) or isinstance(y, Held):
        return host_calls.call(session, "an operator", _operator(name), _operator(name), (x, y), {})
    if shown.arrays and name in ("mul", "pow") and np.matrix in (type(x), type(y)):
        raise TraceError("an np.matrix multiplies by rules of its own; use np.asarray and @")
    if shown.arrays and name == "matmul":
        x, y = (SparseArray(own) if is_sparse(own) and holds_data(own) else own for own in (x, y))
    return received(session, _operator(name)(x, y))


def _count(x: Any, other: Any) -> Any:
    return concretized(x) if integers.is_integer(x) and isinstance(other, list | tuple | str) else x


def in_place(name: str, x: Any, y: Any) -> Any:
    if (session := current_session()) is None:
        return _operator(f"i{name}")(x, y)
    x = present(x)
    if (method := session.method(x, f"__i{name}__")) is not None:
        return result if (result := method(y)) is not NotImplemented else binary(name, x, y)
    if name == "add" and type(x) is list:
        session.callee(x.extend)(y)
        return x
    if isinstance(x, CONTAINERS):
        session.will_change(x)
        return _operator(f"i{name}")(x, opened(y))
    if isinstance(x, Array):
        is_written = not x._is_scalar()
    elif is_written := hasattr(type(x), f"__i{name}__"):
        session.effect(f"changing a {type(x).__name__}", x)
    if not is_written:
        return binary(name, x, y)
    return _operator(f"i{name}")(x, y if type(y) in _SIMPLE else Exposure(session, True)(y))


def unary(name: str, x: Any) -> Any:
    if (session := current_session()) is not None:
        if (method := session.method(x := present(x), f"__{name}__")) is not None:
            return method()
        if isinstance(x, Array) and integers.is_integer(x):
            return binary("sub", -1 if name == "invert" else 0, x) if name != "pos" else x
    return _operator(name)(x)


def _is(session: Session, x: Any, y: Any) -> Any:
    if isinstance(x, Array) and isinstance(y, Array):
        is_same = sharing.relation(x, y)
        if session.may_be_same(x, y) or (is_same is None and x._cell is not y._cell):
            raise TraceError("only the compiled code knows whether these are one array")
        return False if is_same is None else truth(Array(is_same))
    if isinstance(x, Array) and type(y) is bool and x.weak and x.dtype == np.bool_:
        return x == y
    if x is not y and type(x) is type(y):
        if id(x) in session.twins or id(y) in session.twins:
            raise TraceError("only the compiled code knows whether these are one object")
        session.pin(x)
        session.pin(y)
    return x is y


def _contains(session: Session, container: Any, x: Any) -> Any:
    if (method := session.method(container, "__contains__")) is not None:
        return truth(method(x))
    if (table := table_of(container)) and is_scalar(x) and isinstance(table.outline, Leaf):
        container = table.stacked()
    if isinstance(container, Array):
        return (container == x).any()
    if isinstance(x, Array) and not x.ndim and isinstance(container, COLLECTIONS):
        numbers = [own for own in opened(container) if np.isscalar(own) or isinstance(own, Array)]
        tests = (truth(x == own) for own in numbers if not isinstance(own, str))
        return functools.reduce(lambda found, test: or_(found, lambda: test), tests, False)
    if isinstance(x, Array) and isinstance(container, range) and integers.is_integer(x):
        count, step = len(container), container.step
        steps, left = divmod(binary("sub", x, container.start), step)
        return (left == 0) & (steps >= 0) & (steps < count)
    if isinstance(container, dict | set):
        session.require_keys(container)
        return as_key(x) in container
    return _compared_deeply(session, operator.contains, container, x)


def _compared_deeply(session: Session, function: Callable[..., Any], x: Any, y: Any) -> Any:
    for own in (x, y):
        if (
            is_plain_object(own)
            and session.method(own, "__eq__") is None
            and not is_tree_object(own)
        ):
            session.pin(own)
    shown = Exposure(session, sees_objects=True)
    return received(session, function(shown(x), shown(y)))


def as_key(x: Any) -> Any:
    """A value that a dict or set is about to hash."""
    if (session := current_session()) is None:
        return x
    if is_plain_object(x):
        session.pin(x)
    x = opened(x) if isinstance(x, tuple) else present(x)
    return concretized(x, "a key or an index of a list") if holds_traced(x) else x


def _in_order(name: str, x: tuple[Any, ...], y: tuple[Any, ...]) -> Any:
    """The first items that differ decide how two tuples compare."""
    if not x or not y:
        return _operator(name)(len(x), len(y))
    return choose(
        truth(compared("eq", x[0], y[0])),
        lambda: _in_order(name, x[1:], y[1:]),
        lambda: truth(compared(name, x[0], y[0])),
    )


def compared(name: str, x: Any, y: Any) -> Any:
    session = current_session()
    if name in ("is not", "not in"):
        return not_(truth(compared("is" if name == "is not" else "in", x, y)))
    if name in ("is", "eq", "ne") and PerhapsNone in (type(x), type(y)):
        own, other = (x, y) if isinstance(x, PerhapsNone) else (y, x)
        cases = (functools.partial(compared, name, z, other) for z in (own.value, None))
        return choose(truth(own.is_bound), *cases)
    if name in ("is", "eq", "ne", "in") and isinstance(x, OneOf):
        if isinstance(y, OneOf):
            return compared("ne" if name == "ne" else "eq", x.number, y.number)
        return among(x, lambda own: compared(name, own, y))
    if name in ("is", "eq", "ne") and isinstance(y, OneOf):
        return compared(name, y, x)
    if name == "is":
        return x is y if session is None else _is(session, x, y)
    if name == "in":
        return x in y if session is None else _contains(session, y, x)
    x, y = present(x), present(y)
    if session is None or (type(x) in _SIMPLE and type(y) in _SIMPLE):
        return _operator(name)(x, y)
    if (result := _by_users(session, name, _MIRRORED[name], x, y)) is not NotImplemented:
        return result
    if type(x) is tuple and type(y) is tuple and name in ("eq", "ne") and holds_traced((x, y)):
        equal: Any = len(x) == len(y)
        for pair in zip(opened(x), opened(y), strict=False):
            equal = and_(equal, functools.partial(lambda a, b: truth(compared("eq", a, b)), *pair))
        return equal if name == "eq" else not_(equal)
    is_ordering = name in ("lt", "le", "gt", "ge") and type(x) is tuple and type(y) is tuple
    if is_ordering and holds_traced((x, y)):
        return _in_order(name, opened(x), opened(y))
    if isinstance(x, np.generic) and isinstance(y, Array):
        x = as_array(x)
    return _compared_deeply(session, _operator(name), x, y)


def compare(names: tuple[str, ...], x: Any, y: Any, *rest: Callable[[], Any]) -> Any:
    """A chain such as `x < y < z`, whose later operands are evaluated only if they are needed."""
    first = compared(names[0], x, y)
    return and_(first, lambda: compare(names[1:], y, rest[0](), *rest[1:])) if rest else first
