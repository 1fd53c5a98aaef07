"""Random numbers and clocks, which must be asked at each call and never frozen into a program."""

import copy
import datetime
import functools
import logging
import operator
import random
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.control import sharing
from gradmesh.api.python import access, host_calls, lists
from gradmesh.api.python.deferred import Text, at_run_time, concretized, with_known_integers
from gradmesh.api.python.session import Retry, Session
from gradmesh.api.python.values import Exposure
from gradmesh.errors import TraceError
from gradmesh.ir import NDArray
lazy from gradmesh.api.python import libraries

_CLOCKS = "time perf_counter monotonic process_time thread_time"
CLOCK_NAMES = {name + unit for name in _CLOCKS.split() for unit in ("", "_ns")}
_REFUSED_MODULES = frozenset(["time", "secrets", "uuid"])
_REFUSED_NAMES = frozenset(["now", "today", "utcnow", "urandom", "input"])
_LOG_LEVELS = frozenset(["debug", "info", "warning", "error", "critical", "log"])
_WAY_OUT = "use gm.random with a key, or call it through gm.callback"


def is_generator(x: Any) -> bool:
    return isinstance(x, random.Random) or type(x).__module__.startswith("numpy.random")


def _refusing(name: str) -> Callable[..., Any]:
    def refuse(*args: Any, **options: Any) -> None:
        raise TraceError(f"{name} would give every call the result of the first; {_WAY_OUT}")

    return refuse


def _each_time(session: Session, function: Any, trial: Callable[..., Any]) -> Callable[..., Any]:
    """`trial` shows the type of the result, and leaves the real generator as it is."""

    def call(*args: Any, **options: Any) -> Any:
        is_numpys = type(getattr(function, "__self__", None)).__module__.startswith("numpy")
        shown = Exposure(session, sees_objects=False, stacks=is_numpys)((args, options))
        return host_calls.call(
            session, function.__name__, function, trial, *with_known_integers(shown)
        )

    return call


def _drawing(session: Session, function: Any) -> Callable[..., Any]:
    """A method of a generator."""
    owner, name = function.__self__, function.__name__
    if isinstance(owner, random.SystemRandom):
        return _refusing(name)
    if any(scope.what.endswith("under vmap") for scope in sharing.scopes()):
        raise TraceError(
            f"under vmap, {name} would give all lanes one draw; give each a gm.random key"
        )
    trial = getattr(copy.deepcopy(owner), name)
    if name == "shuffle":
        return functools.partial(_shuffle, session, function)
    if name == "choice" and isinstance(owner, random.Random):
        position = _each_time(session, _of_positions(function), lambda _: 0)
        return lambda seq: access.item(seq, position(session.callee(len)(seq)))
    return _each_time(session, function, trial)


def _of_positions(choice: Any) -> Callable[[int], int]:
    return functools.wraps(choice)(lambda count: choice(range(count)))


def _shuffle(session: Session, shuffle: Any, x: Any) -> None:
    """The generator shuffles positions, which takes the same draws."""

    def shuffled(count: int) -> NDArray:
        shuffle(order := np.arange(count))
        return order

    count = operator.index(session.callee(len)(x))
    order = host_calls.call(session, "shuffle", shuffled, np.arange, (count,), {})
    for column in [x] if isinstance(x, Array) else lists.columns_to_move(session, x):
        column[...] = column[order]


def _own_generator(session: Session, function: Any) -> Callable[..., Any] | None:
    """A method of a generator that the function has seeded. It draws while tracing, if it can."""

    def call(*args: Any, **options: Any) -> Any:
        shown = Exposure(session, sees_objects=False)
        shown((args, options))
        is_repeated = any(not region.owns(function.__self__) for region in session.regions)
        if is_repeated or shown.arrays or function.__name__ == "shuffle":
            session.lessons.draws_at_run_time = True
            raise Retry
        return libraries.call(session, function, *args, **options)

    if session.lessons.draws_at_run_time:
        return _drawing(session, function)
    return call if session.outside is not None else None


def _restart(generator: Any) -> None:
    """Have each call draw the same numbers again."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        at_run_time(setattr, bits, "state", bits.state)
    elif isinstance(generator, np.random.RandomState):
        at_run_time(generator.set_state, generator.get_state())
    elif isinstance(generator, random.Random):
        at_run_time(functools.partial(generator.setstate, generator.getstate()))


def _seeded(session: Session, function: Any) -> Callable[..., Any]:
    def make(*args: Any, **options: Any) -> Any:
        if all(x is None for x in (*args, *options.values())):
            return _refusing(f"{function.__name__}() with no seed")()
        args, options = concretized(
            Exposure(session, sees_objects=False)((args, options)), "a seed"
        )
        if args and (session.is_outside(args[0]) or isinstance(args[0], np.random.Generator)):
            return args[0]
        generator = session.born(function(*args, **options))
        if session.lessons.draws_at_run_time:
            _restart(generator)
        return generator

    return make


def _reported(session: Session, function: Any, /, *args: Any, **options: Any) -> None:
    shown = Exposure(session, sees_objects=True)
    at_run_time(function, *(x if isinstance(x, Text) else shown(x) for x in args), **options)


def replacement(session: Session, function: Any) -> Callable[..., Any] | None:
    """What to call instead of a function whose result changes by itself, or else None."""
    name, owner = getattr(function, "__name__", ""), getattr(function, "__self__", None)
    module = getattr(function, "__module__", None) or ""
    if is_generator(owner) and not session.is_born(owner):
        session.pin(owner)
        return _drawing(session, function)
    if isinstance(owner, np.random.Generator | np.random.RandomState | random.Random):
        return _own_generator(session, function)
    if function is warnings.warn or (
        name in _LOG_LEVELS and (module == "logging" or isinstance(owner, logging.Logger))
    ):
        return functools.partial(_reported, session, function)
    if owner is time and name in CLOCK_NAMES:
        return _each_time(session, function, function)
    if function is time.sleep or (
        module.startswith("numpy.random") and name in ("seed", "set_state")
    ):
        return None if session.is_born(owner) else _each_time(session, function, lambda *_: None)
    is_maker = isinstance(function, type) or name == "default_rng"
    if is_maker and (module.startswith("numpy.random") or function is random.Random):
        return _seeded(session, function)
    is_system = module in ("posix", "builtins") or (
        isinstance(owner, type) and issubclass(owner, datetime.date)
    )
    if module in _REFUSED_MODULES or (is_system and name in _REFUSED_NAMES) or name == "rvs":
        return _refusing(f"{module}.{name}".lstrip("."))
    if owner is None and module.startswith("numpy.random"):
        return _refusing(f"{module}.{name}")
    return None
