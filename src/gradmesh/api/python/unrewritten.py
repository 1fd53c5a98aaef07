"""Calls of a user's function that cannot be rewritten, as one that `exec` has made cannot.

It reads the caller's objects themselves. So all that its bytecode names is checked before each
call, and whatever it has changed there makes the next call trace it again.
"""

import dis
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.control.places import UNBOUND, Attribute, Item, Place, Variable
from gradmesh.api.python.functions import is_library, is_users
from gradmesh.api.python.impure import CLOCK_NAMES, is_generator
from gradmesh.api.python.outside import is_plain_object
from gradmesh.api.python.session import Session
from gradmesh.api.python.source import nested_code
from gradmesh.api.python.values import COLLECTIONS, Exposure
from gradmesh.errors import TraceError


def _state(generator: Any) -> Any:
    """Something that each draw changes."""
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    bits = getattr(generator, "bit_generator", None)
    state = bits.state if bits else getattr(generator, "get_state", tuple)()
    with np.printoptions(threshold=1 << 16):
        return repr(state)


class _Reach:
    """What some functions may read: by their globals and closures, and attributes by any name."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._shown = Exposure(session, sees_objects=True)
        self._seen: dict[int, Any] = {}
        self._names: set[str] = set()
        self._spaces: list[Any] = []
        self.places: dict[Place, Any] = {}
        self.generators: list[Any] = []
        self.has_clock = False

    def add(self, *objects: Any) -> None:
        for x in objects:
            self._visit(x)
        # A name that one function uses may be of a module or class that another has reached.
        looked: set[tuple[int, str]] = set()
        while pairs := [
            (x, n) for x in self._spaces for n in self._names if (id(x), n) not in looked
        ]:
            looked.update((id(x), name) for x, name in pairs)
            for space, name in sorted(pairs, key=lambda pair: pair[1]):
                if name in vars(space):
                    is_class = isinstance(space, type)
                    self._load(Attribute(space, name) if is_class else Item(vars(space), name))

    def _load(self, place: Place) -> None:
        session, holder = self._session, place.holder
        if session.outside is not None and not session.is_born(holder):
            session.outside.holder(holder)
        if place not in self.places:
            self.places[place] = x = place.get()
            own = session.load(place)
            session.freeze([own])
            self._shown(None if own is UNBOUND or isinstance(own, Iterator) else own)
            self._visit(x)

    def _visit(self, x: Any) -> None:
        if id(x) in self._seen:
            return
        self._seen[id(x)] = x
        if is_generator(x) or is_generator(getattr(x, "__self__", None)):
            self.generators.append(x if is_generator(x) else x.__self__)
        elif isinstance(x, FunctionType) and is_users(x):
            self._function(x)
        elif isinstance(x, MethodType | staticmethod | classmethod):
            self._visit(x.__func__)
            self._visit(getattr(x, "__self__", None))
        elif isinstance(x, property):
            self._visit(x.fget)
        elif isinstance(x, ModuleType) and not is_library(x.__name__.partition(".")[0]):
            self._spaces.append(x)
        elif isinstance(x, type):
            self._spaces += (classes := list(filter(is_users, x.__mro__)))
            # Operators name no method.
            members = (item for cls in classes for item in vars(cls).items())
            self._names.update(
                n for n, own in members if n[:2] == "__" and type(own) is FunctionType
            )
        elif is_plain_object(x):
            self._visit(type(x))
            for name, part in list(getattr(x, "__dict__", {}).items()):
                self.places.setdefault(Attribute(x, name), part)
                self._visit(part)
        elif isinstance(x, COLLECTIONS):
            for part in x.values() if isinstance(x, dict) else x:
                self._visit(part)
        elif x is time or getattr(x, "__self__", None) is time:
            self.has_clock |= not CLOCK_NAMES.isdisjoint([*self._names, x.__name__])

    def _function(self, function: FunctionType) -> None:
        codes = list(nested_code(function.__code__))
        self._names.update(name for code in codes for name in code.co_names)
        steps = (step for code in codes for step in dis.get_instructions(code))
        for name in dict.fromkeys(x.argval for x in steps if x.opname.endswith("_GLOBAL")):
            if name in function.__globals__:
                self._load(Item(function.__globals__, name))
        cells: tuple[CellType, ...] = function.__closure__ or ()
        for cell, name in zip(cells, function.__code__.co_freevars, strict=True):
            if name.isidentifier():
                self._load(Variable(cell, name))
        for x in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._session.freeze([self._shown(self._session.rooted(x))])
            self._visit(x)


def _refuse(function: Any, what: str) -> TraceError:
    return TraceError(
        f"{getattr(function, '__name__', 'a function')} has no source, or is called by a library, "
        f"and would {what} only once; put it in a file and call it directly, or use gm.callback"
    )


@contextmanager
def watched(session: Session, function: Callable[..., Any], *arguments: Any) -> Iterator[None]:
    """Check what a call may read, and pass on the traced arrays that it assigns."""
    if session.outside is None:
        yield
        return
    reach = _Reach(session)
    reach.add(function, *arguments)
    if reach.has_clock:
        raise _refuse(function, "read the clock")
    generators = [x for x in reach.generators if not session.is_born(x)]
    generators += [np.random.mtrand._rand, random._inst]
    states = list(map(_state, generators))
    yield
    if states != list(map(_state, generators)):
        raise _refuse(function, "draw its random numbers")
    for place, old in reach.places.items():
        if (new := place.get()) is not old and isinstance(new, Array) and session.is_inside(new):
            place.set(old)
            session.store(place, new)
