"""What rewritten code calls in place of each function. A user's own is rewritten in turn."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import BuiltinMethodType, FunctionType, MethodType, MethodWrapperType
from typing import Any

from gradmesh.api.array import Array
from gradmesh.api.control.places import CONTAINERS
from gradmesh.api.python import (
    access,
    builtins,
    generators,
    host_calls,
    impure,
    libraries,
    lists,
    operators,
    spans,
)
from gradmesh.api.python.branches import handling
from gradmesh.api.python.deferred import Held
from gradmesh.api.python.functions import is_rewritten, is_users, twin_of
from gradmesh.api.python.handlers import catching
from gradmesh.api.python.outside import is_plain_object
from gradmesh.api.python.session import (
    Retry,
    Session,
    current_session,
    is_constant,
    running_session,
)
from gradmesh.api.python.values import Exposure, opened, present, received
from gradmesh.errors import TraceError
lazy from gradmesh.api.python import hooks

type Function = Callable[..., Any]

# These never look into their arguments.
_BLIND = (id, callable, super, functools.partial, issubclass, object, contextlib.suppress)
_READERS = frozenset(
    [
        "get",
        "keys",
        "values",
        "items",
        "index",
        "count",
        "copy",
        "union",
        "intersection",
        "difference",
        "issubset",
        "issuperset",
        "isdisjoint",
        "symmetric_difference",
        "most_common",
        "__len__",
        "__iter__",
        "__contains__",
    ]
)


_MAKES_MANAGER = contextlib.contextmanager(iter).__code__
_DISPATCHES = functools.singledispatch(iter).__code__  # type: ignore[attr-defined]


def _twin(session: Session, function: FunctionType) -> FunctionType | None:
    if function not in session.twins_of_functions:
        twin = session.twins_of_functions[function] = twin_of(function, hooks)
        if twin is not None:
            twin.__defaults__ = tuple(map(session.rooted, function.__defaults__ or ()))
            named = function.__kwdefaults__ or {}
            twin.__kwdefaults__ = {name: session.rooted(x) for name, x in named.items()}
            if session.outside is not None and (twin.__defaults__ or named):
                session.outside.require(
                    f"a default of {function.__name__}",
                    "{1}.__defaults__ is {2} and {1}.__kwdefaults__ is {3}",
                    *(function, function.__defaults__, function.__kwdefaults__),
                )
    return session.twins_of_functions[function]


def _generator(
    session: Session, function: FunctionType, twin: FunctionType, /, *args: Any, **options: Any
) -> Any:
    def feed() -> Function | None:
        if (inverse := twin_of(function, hooks, inverts=True)) is None:
            return None
        inverse.__defaults__, inverse.__kwdefaults__ = twin.__defaults__, twin.__kwdefaults__
        return lambda emit: inverse(emit, *args, **options)

    generator = session.born(twin(*args, **options))
    session.generators[id(generator)] = feed
    return generator


def _instance(session: Session, cls: Any, /, *args: Any, **options: Any) -> Any:
    instance = session.born(object.__new__(cls))
    if cls.__init__ is object.__init__:
        return session.born(cls(*args, **options))
    initialize = cls.__init__
    if isinstance(initialize, FunctionType) and is_users(initialize):
        # A dataclass's has no source, and only stores its arguments.
        is_generated = dataclasses.is_dataclass(cls) and _twin(session, initialize) is None
        initialize = initialize if is_generated else callee(initialize)
    initialize(instance, *args, **options)
    session.mark_born(session.fields(instance).values())
    return instance


def _exception(session: Session, cls: Any, /, *args: Any, **options: Any) -> Any:
    """Its own `__init__` may format traced values."""
    error = session.born(cls.__new__(cls, *args, **options))
    callee(cls.__init__)(error, *args, **options)
    return error


def _manager_maker(session: Session, generator: Any) -> Function | None:
    """For a function under `contextlib.contextmanager`."""
    if (own := _of_users(session, generator)) is None:
        return None
    return lambda *args, **options: session.born(contextlib.contextmanager(own)(*args, **options))


def _by_class(function: Any, x: Any, /, *args: Any, **options: Any) -> Any:
    """A function under `functools.singledispatch`."""
    cls = type(x) if type(x) in function.registry else callee(type)(x)
    return callee(function.dispatch(cls))(x, *args, **options)


def _looked_up(session: Session, function: Any, /, *args: Any) -> Any:
    """The value of a weak reference or a context variable, which is one more from outside."""
    x = function(*args)
    if session.outside is None or session.is_inside(x) or any(map(session.is_inside, args)):
        return x
    return session.outside.asked(functools.partial(function, *args), x, repr(function))


def _of_users(session: Session, function: Any) -> Function | None:
    if getattr(function, "__code__", None) is _MAKES_MANAGER and isinstance(function, FunctionType):
        return _manager_maker(session, vars(function)["__wrapped__"])
    if isinstance(function, FunctionType):
        if function.__code__ is _DISPATCHES:
            return functools.partial(_by_class, function)
        if is_rewritten(function):
            return function
        twin = _twin(session, function) if is_users(function) else None
        if twin is not None and twin.__code__.co_flags & inspect.CO_GENERATOR:
            return functools.partial(_generator, session, function, twin)
        return twin
    if isinstance(function, MethodType):
        inner, owner = _of_users(session, function.__func__), function.__self__
        return inner and MethodType(
            inner, session.rooted(owner) if is_plain_object(owner) else owner
        )
    if type(function) is functools.partial:
        root: Function = (lambda x: x) if session.is_born(function) else session.rooted
        named = {name: root(x) for name, x in function.keywords.items()}
        return functools.partial(callee(root(function.func)), *map(root, function.args), **named)
    if getattr(type(function), "is_traced_inline", False):
        return function  # type: ignore[no-any-return]
    if not isinstance(function, type):
        return session.method(function, "__call__")
    if issubclass(function, BaseException):
        is_own = isinstance(initialize := function.__init__, FunctionType) and is_users(initialize)
        return functools.partial(_exception, session, function) if is_own else function
    if not is_users(function) or type(function).__call__ is not type.__call__:
        return None
    if function.__new__ is object.__new__:
        return functools.partial(_instance, session, function)
    return function if issubclass(function, tuple) else None


def _of_container(session: Session, method: Any, /, *args: Any, **options: Any) -> Any:
    container, name = method.__self__, method.__name__
    if name in ("__getitem__", "__setitem__"):
        return (access.plain_item if name == "__getitem__" else access.store_item)(
            session, container, *args
        )
    if name in ("get", "pop", "setdefault", "add", "discard") and args:
        args = (operators.as_key(args[0]), *args[1:])
    if name == "get":
        session.require_keys(container)
        if args[0] in container:
            return access.plain_item(session, container, args[0])
        return container.get(*args)
    if name in ("append", "extend") and isinstance(container, list):
        own = session.additions_to(container)
        if own is not container and id(container) not in session.grown:
            added = list(opened(*args)) if name == "extend" else args
            if not session.regions or all(map(is_constant, added)):
                return own.extend(added)
            args = (added,) if name == "extend" else args
        container, method = own, getattr(own, name)
    if isinstance(container, list) and (by_table := lists.method(session, container, name)):
        return by_table(*args, **options)
    if name in ("extend", "update", "extendleft", *_READERS):
        args = tuple(opened(x, 2 if name == "update" else 1) for x in args)
    if name in _READERS or isinstance(container, tuple):
        return received(session, getattr(opened(container), name)(*args, **options))
    session.will_change(container)
    return method(*args, **{key: libraries.converted(session, x) for key, x in options.items()})


def callee(function: Any) -> Any:
    if (session := current_session()) is None or not callable(function := present(function)):
        return function
    if isinstance(function, Held):
        return host_calls.attribute(session, function, "__call__")
    if (own := _of_users(session, function)) is not None:
        return own
    owner = getattr(function, "__self__", None)
    if type(function) is weakref.ref or (type(owner) is ContextVar and function == owner.get):
        return functools.partial(_looked_up, session, function)
    if isinstance(owner, Array) and isinstance(function, MethodType):
        if (own := builtins.FUNCTIONS.get(function.__func__)) is not None:
            return functools.partial(own, owner)
    elif isinstance(function, BuiltinMethodType | MethodWrapperType) and isinstance(
        owner, (tuple, *CONTAINERS)
    ):
        return functools.partial(_of_container, session, function)
    elif isinstance(function, type | BuiltinMethodType | FunctionType):
        if libraries.is_among(function, _BLIND):
            return lambda *args, **options: session.born(function(*args, **options))
        if (own := builtins.FUNCTIONS.get(function)) is not None:
            return own
    if function is object.__setattr__:
        return functools.partial(access.store_attribute, session)
    if isinstance(function, MethodWrapperType) and function.__name__ in ("__setattr__", "__init__"):
        is_store = function.__name__ == "__setattr__"
        return functools.partial(access.store_attribute, session, owner) if is_store else function
    return impure.replacement(session, function) or functools.partial(
        libraries.call, session, function
    )


def header_callee(function: Any) -> Any:
    """The same in the head of a `for`, where a span can stand for an iterator."""
    if current_session() is None or not spans.is_combiner(function):
        return callee(function)

    def call(*args: Any, **options: Any) -> Any:
        if function is enumerate and args and id(args[0]) in running_session().generators:
            return generators.numbered(running_session(), *args, **options)
        span = spans.combined(function, args, options)
        return callee(function)(*args, **options) if span is None else span

    return call


class _Manager:
    def __init__(self, enter: Function, exit: Function) -> None:
        self._enter, self._exit = enter, exit

    def __enter__(self) -> Any:
        return self._enter()

    def __exit__(self, kind: Any, error: Any, trace: Any) -> Any:
        return self._exit(kind, error, trace) and not isinstance(error, TraceError | Retry)


@contextlib.contextmanager
def _suppressing(kinds: Any) -> Iterator[None]:
    try:
        with catching(lambda: kinds):
            yield
    except kinds:
        handling()


def manager(x: Any) -> Any:
    """The object of a `with`."""
    if (session := current_session()) is None:
        return x
    if isinstance(x, contextlib.suppress):
        return _suppressing(x._exceptions)  # type: ignore[attr-defined]
    enter, exit = (session.method(x, name) for name in ("__enter__", "__exit__"))
    if enter and exit:
        return _Manager(enter, exit)
    if not libraries.is_harmless(type(x)):
        session.effect(f"a {type(x).__name__}", x)
    return x


def subject(x: Any, *classes: Any) -> Any:
    """The subject of a `match`, whose patterns name these classes."""
    if (session := current_session()) is None:
        return x
    x = (shown := Exposure(session, sees_objects=True))(x)
    for cls, array in itertools.product(classes, shown.arrays):
        if callee(isinstance)(array, cls) != isinstance(array, cls):
            raise TraceError(
                f"`case {cls.__name__}()` cannot tell what a traced value stands for; "
                "use isinstance"
            )
    return x
