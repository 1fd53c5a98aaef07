"""Calls of code that is not rewritten: libraries, and functions with no source.

Such code is shown checked arguments. It counts as an effect unless it is known to be harmless.
"""

import functools
import inspect
import logging
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import BuiltinMethodType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from gradmesh.api import dispatch, tree
from gradmesh.api.array import Array
from gradmesh.api.control.places import CONTAINERS
from gradmesh.api.python import deferred, host_calls, impure, operators, unrewritten
from gradmesh.api.python.functions import NUMERIC, is_library, package_of
from gradmesh.api.python.handlers import is_caught, required
from gradmesh.api.python.lists import JOINERS
from gradmesh.api.python.outside import holds_data, is_plain_object
from gradmesh.api.python.session import Session
from gradmesh.api.python.tables import table_of
from gradmesh.api.python.values import Exposure, consume, opened, pin_closure, received
from gradmesh.api.scope import untraced
from gradmesh.api.sharding.sparse import is_sparse
from gradmesh.errors import TraceError

# These only store their arguments.
_HOLDERS = frozenset(["copy", "dataclasses", "collections", "types", "typing"])
# These change the container that they are given first.
_CHANGERS = frozenset(["heapq", "_heapq", "bisect", "_bisect"])
_HARMLESS = NUMERIC | _HOLDERS | _CHANGERS | {
    "builtins", "math", "cmath", "operator", "_operator", "functools", "_functools", "itertools",
    "enum", "statistics", "fractions", "decimal", "numbers", "string", "re", "textwrap", "json",
}  # fmt: skip
_HARMFUL_NAMES = frozenset([
    "open", "exec", "eval", "save", "savez", "savez_compressed", "savetxt", "tofile", "dump",
    "savemat", "seterr", "set_printoptions", "setitem", "delitem",
])  # fmt: skip
# These take containers apart and put them together, without looking at the items.
_STRUCTURAL = (list, tuple, dict, zip, enumerate, reversed, iter, next, map, filter, slice)
_HIGHER_ORDER = (map, filter, functools.reduce, tree.map)
# To NumPy's other functions, a list is the same as its array.
_OF_SEQUENCES = frozenset([*JOINERS, "block", "dstack", "choose", "select", "multi_dot", "lexsort"])
_OWN_STACKERS = frozenset(["array", "asarray", "sum", "mean"])
# Made by the compiled code, where NumPy's would be stored with the program.
_CREATORS = (np.zeros, np.ones, np.empty, np.full, np.eye, np.identity, np.ndarray)
# Of known arguments, these have a fixed shape.
_SEARCHES = (np.nonzero, np.flatnonzero, np.argwhere, np.unique, np.where, np.repeat)


def is_among(function: Any, group: tuple[Any, ...]) -> bool:
    return any(function is own for own in group)


def is_harmless(cls: type) -> bool:
    return package_of(cls) in _HARMLESS


def converted(session: Session, x: Any) -> Any:
    """A function that a library may call, as rewritten code would call it."""
    if not isinstance(x, FunctionType | MethodType | BuiltinMethodType | functools.partial):
        return x
    return lambda *args, **options: session.callee(x)(*args, **options)


def _package(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    is_bound = owner is not None and not isinstance(owner, ModuleType)
    if isinstance(function, MethodType):
        return _package(function.__func__)
    if is_bound and isinstance(function, BuiltinMethodType | MethodWrapperType):
        return package_of(owner if isinstance(owner, type) else type(owner))
    is_named = isinstance(function, FunctionType | type | BuiltinMethodType)
    return package_of(function if is_named else type(function))


def _note_effect(session: Session, function: Any, package: str) -> None:
    name = getattr(function, "__name__", type(function).__name__)
    owner = getattr(function, "__self__", None)
    if isinstance(owner, Iterator):
        consume(session, owner)
    elif isinstance(owner, CONTAINERS) and name not in ("most_common", "total", "elements"):
        # A `Counter`, say, whose methods are not built in.
        session.will_change(owner)
    elif (
        (package not in _HARMLESS and function is not logging.getLogger)
        or name in _HARMFUL_NAMES
        or impure.is_generator(owner)
        or isinstance(owner, np.ndarray)
    ):
        session.effect(f"{name}()", owner)


def _raise_on_failure(results: Any, given: list[Array]) -> None:
    failed, had_nan = (
        functools.reduce(operator.or_, [(x != x).any() for x in tree.leaves(own)])
        for own in (results, given)
    )
    holds = ~failed | had_nan
    required(holds, holds, LinAlgError, "a matrix is singular, or cannot be factorised")


def _by_gradmesh(
    session: Session, function: Any, own: Any, args: Any, options: Any, arrays: list[Array]
) -> Any:
    """Call one of NumPy's or SciPy's functions, for which `own` stands."""
    if is_among(function, _SEARCHES) and all(session.known(x) is not None for x in arrays):
        args, options = deferred.concretized((args, options))
    elif arrays:
        if is_caught(LinAlgError) and "on_failure" in inspect.signature(own).parameters:
            _raise_on_failure(own(*args, **options, on_failure="nan"), arrays)
        return dispatch.call(function, own, args, options)
    elif is_among(function, _CREATORS):
        # An array of strings or objects stays NumPy's.
        with suppress(TypeError, dispatch.Unsupported):
            return own(*args, **options)
    return function(*args, **options)


def call(session: Session, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    package, owner = _package(function), getattr(function, "__self__", None)
    if type(owner) is np.ndarray and isinstance(own := session.rooted(owner), Array):
        return session.callee(getattr(own, function.__name__))(*args, **options)
    if isinstance(owner, tuple) and isinstance(function, MethodType):
        # A named tuple's methods read its items.
        function = MethodType(function.__func__, opened(owner))
    _note_effect(session, function, package)
    if package in _CHANGERS and args and isinstance(args[0], CONTAINERS):
        session.will_change(args[0])
        return function(*args, **options)
    if hasattr(type(function), "cache_info"):
        # What a cache holds outlives the trace, so it is from outside.
        args, options = deferred.concretized((args, options), "a cached function")
        with untraced():
            result = function(*args, **options)
        return session.rooted(result)
    is_ours = package == "gradmesh"
    if is_ours and getattr(function, "__name__", "") == "callback" and args:
        pin_closure(session, args[0])
    if is_among(function, _HIGHER_ORDER) or package in ("numpy", "scipy", "itertools"):
        args = tuple(converted(session, x) for x in args)
        options = {name: converted(session, x) for name, x in options.items()}
    if package == "itertools" or is_among(function, _STRUCTURAL):
        depth = 2 if function is dict else 1
        return received(session, function(*(opened(x, depth) for x in args), **options))

    name = getattr(function, "__name__", "")
    takes_arrays = package in ("numpy", "scipy") or (is_ours and name in _OWN_STACKERS)
    if args and (table := table_of(args[0])) and name in JOINERS and (takes_arrays or is_ours):
        rows = table.stacked()
        if rows is not None and options.keys() <= {"axis"}:
            return JOINERS[name](rows, *args[1:], **options)
    shown = Exposure(session, not is_ours, stacks=takes_arrays and name not in _OF_SEQUENCES)
    for x in (owner, function):
        if is_plain_object(x) or holds_data(x):
            shown(x)
    args, options = tuple(map(shown, args)), {name: shown(x) for name, x in options.items()}
    if isinstance(owner, str) and function.__name__ == "format":
        return deferred.text(lambda own, named: function(*own, **named), args, options)
    if is_sparse(owner) and function.__name__ == "dot" and shown.arrays:
        return operators.binary("matmul", owner, *args)
    if package == "scipy" or _is_special(function):
        return _of_scipy(session, function, args, options, shown.arrays)
    if (own := dispatch.lookup(function)) is not None:
        return received(session, _by_gradmesh(session, function, own, args, options, shown.arrays))
    needs_numbers = is_library(package) and not is_ours and package not in _HOLDERS
    if needs_numbers:
        args, options = _as_numbers(session, shown.arrays, (args, options))
    given = [x for x in (*args, *options.values()) if not isinstance(x, Array)]
    if is_ours or (is_library(package) and not any(map(_is_users_function, given))):
        return received(session, function(*args, **options))
    with unrewritten.watched(session, function, *given):
        return received(session, function(*args, **options))


def _is_users_function(x: Any) -> bool:
    return isinstance(x, FunctionType | MethodType) and not is_library(_package(x))


def _is_special(function: Any) -> bool:
    special = sys.modules.get("scipy.special")
    return type(function) is np.ufunc and getattr(special, function.__name__, None) is function


def _of_scipy(session: Session, function: Any, args: Any, options: Any, arrays: list[Array]) -> Any:
    """By gradmesh's function, or while tracing, or else whenever the compiled code gets here."""
    name = getattr(function, "__name__", type(function).__name__)
    holds_objects = any(isinstance(x, deferred.Held) for x in (*args, *options.values()))
    try:
        if (own := dispatch.lookup(function)) is not None and not holds_objects:
            return received(session, _by_gradmesh(session, function, own, args, options, arrays))
        if not holds_objects:
            given = _as_numbers(session, arrays, (args, options))
            return received(session, function(*given[0], **given[1]))
    except Exception as error:
        if not isinstance(error, TraceError):
            # SciPy may have taken an array for a list.
            if dispatch.lookup(function) or not arrays:
                raise
            if all(session.can_demand(x._read()) for x in arrays):
                args, options = deferred.concretized((args, options))
                return received(session, function(*args, **options))
        if any(isinstance(x, FunctionType) for x in (*args, *options.values())):
            raise TraceError(
                f"{name} cannot call a function on traced values; write its loop yourself"
                ", or call it through gm.callback"
            ).with_traceback(error.__traceback__) from None
    args, options = deferred.with_known_integers((args, options))
    owner = getattr(function, "__self__", None)
    trial = getattr(owner.copy(), name) if owner is not None and is_sparse(owner) else function
    if (result := host_calls.call(session, name, function, trial, args, options)) is None:
        raise TraceError(f"{name} would put traced values into an object; make a new one of them")
    return result


def _as_numbers(session: Session, arrays: list[Array], arguments: Any) -> Any:
    can_be_known = arrays and all(x.weak and session.can_demand(x._read()) for x in arrays)
    return deferred.concretized(arguments) if can_be_known else arguments
