"""Random numbers and clocks, which must be asked at each call and never frozen into a program."""

import copy
import datetime
import random
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.dtypes import NUMBER_DTYPES, SUPPORTED
from gradmesh.api.python.deferred import at_run_time, concretized
from gradmesh.api.python.session import Session
from gradmesh.api.python.values import Exposure
from gradmesh.errors import TraceError
from gradmesh.ir import ArrayType, NDArray, bind
from gradmesh.primitives.control.callback import Callback

_CLOCKS = "time perf_counter monotonic process_time thread_time"
_CLOCK_NAMES = {name + unit for name in _CLOCKS.split() for unit in ("", "_ns")}
_REFUSED_MODULES = frozenset(["time", "secrets", "uuid"])
_REFUSED_NAMES = frozenset(["now", "today", "utcnow", "urandom", "input"])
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
        try:
            args, options = concretized(Exposure(session, sees_objects=False)((args, options)))
        except TraceError:
            message = f"{function.__name__} needs arguments that are known when tracing; {_WAY_OUT}"
            raise TraceError(message) from None
        if (example := trial(*args, **options)) is None:
            return at_run_time(function, *args, **options)
        values = np.asarray(example)
        if values.dtype not in SUPPORTED or isinstance(example, list | tuple):
            return _refusing(function.__name__)()

        def drawn() -> list[NDArray]:
            return [np.asarray(function(*args, **options), values.dtype)]

        (result,) = bind(Callback(drawn, (ArrayType(values.shape, values.dtype),)))
        return Array(result, type(example) in NUMBER_DTYPES)

    return call


def _seeded(session: Session, function: Any) -> Callable[..., Any]:
    def make(*args: Any, **options: Any) -> Any:
        if all(x is None for x in (*args, *options.values())):
            return _refusing(f"{function.__name__}() with no seed")()
        args, options = concretized(
            Exposure(session, sees_objects=False)((args, options)), "a seed"
        )
        return (
            args[0]
            if args and session.is_outside(args[0])
            else session.born(function(*args, **options))
        )

    return make


def replacement(session: Session, function: Any) -> Callable[..., Any] | None:
    """What to call instead of a function whose result changes by itself, or else None."""
    name, owner = getattr(function, "__name__", ""), getattr(function, "__self__", None)
    module = getattr(function, "__module__", None) or ""
    if is_generator(owner) and not session.is_born(owner):
        session.pin(owner)
        if name == "shuffle" or isinstance(owner, random.SystemRandom):
            return _refusing(name)
        return _each_time(session, function, getattr(copy.deepcopy(owner), name))
    if owner is time and name in _CLOCK_NAMES:
        return _each_time(session, function, function)
    if function is time.sleep or (
        module.startswith("numpy.random") and name in ("seed", "set_state")
    ):
        return None if session.is_born(owner) else _each_time(session, function, lambda *_: None)
    is_maker = isinstance(function, type) or name == "default_rng"
    if is_maker and (module.startswith("numpy.random") or function is random.Random):
        return _seeded(session, function)
    is_system = module in ("posix", "builtins") or owner in (datetime.datetime, datetime.date)
    if module in _REFUSED_MODULES or (is_system and name in _REFUSED_NAMES) or name == "rvs":
        return _refusing(f"{module}.{name}".lstrip("."))
    if owner is None and module.startswith("numpy.random"):
        return _refusing(f"{module}.{name}")
    return None
