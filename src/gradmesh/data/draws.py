"""Distinct random numbers for processes that read different rows with the same generators.

After `np.random.seed(0)`, each process would give its first row the same noise. Seeding them apart
for good would spoil what they must draw alike, such as weights. So the generators that the user's
code draws from get another state just while rows are read.
"""

import gc
import itertools
import random
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from gradmesh.api import tree
from gradmesh.data.order import key_of

# A generator lies a few references from the code that uses it; what lies farther is data.
_MOST_OBJECTS = 5000
_MOST_ITEMS = 200
_swapping = threading.RLock()
_readings = itertools.count()


class _Generator(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]
    seed: Callable[[int], Any]

    def fingerprint(self) -> int:
        return key_of(*(np.asarray(x).tolist() for x in tree.leaves(self.get())))


def _as_generator(x: Any) -> _Generator | None:
    kind = type(x)
    if kind is np.random.RandomState:
        return _Generator(
            lambda: x.get_state(legacy=False), x.set_state, lambda key: x.seed(divmod(key, 1 << 32))
        )
    if issubclass(kind, np.random.BitGenerator):
        return _Generator(
            lambda: x.state,
            lambda state: setattr(x, "state", state),
            lambda key: setattr(x, "state", kind(key).state),
        )
    if kind is random.Random:
        return _Generator(x.getstate, x.setstate, x.seed)
    if kind is getattr(sys.modules.get("torch"), "Generator", None):
        return _Generator(x.get_state, x.set_state, x.manual_seed)
    return None


def _references(x: Any) -> list[Any]:
    if type(x) is FunctionType:
        named = map(x.__globals__.get, x.__code__.co_names)
        return [x.__closure__, x.__defaults__, x.__kwdefaults__, *named]
    if issubclass(type(x), type):
        return [own for base in x.__mro__[:-1] for own in vars(base).values()]
    is_data = type(x) in (list, tuple, dict) and len(x) > _MOST_ITEMS
    return [] if is_data or issubclass(type(x), ModuleType) else gc.get_referents(x)


def _generators(code: Sequence[Any]) -> Iterator[_Generator]:
    """The libraries' global generators, and those that these functions and sources refer to."""
    of_torch = getattr(sys.modules.get("torch"), "default_generator", None)
    queue, seen = [np.random.random, random.random, of_torch, *code], set[int]()
    for x in queue:
        if id(x) not in seen and len(seen) < _MOST_OBJECTS:
            seen.add(id(x))
            if generator := _as_generator(x):
                yield generator
            else:
                queue += _references(x)


class Draws:
    """The generators of one epoch's reading.

    Its first use shows which generators the code draws from, and must be on the consumer's thread,
    since that thread's own draws would pass for the code's.
    """

    def __init__(self, code: Sequence[Any]) -> None:
        self._code = code
        self._number = next(_readings)
        self._used: list[tuple[_Generator, int]] | None = None if code else []

    @contextmanager
    def apart(self, *place: int) -> Iterator[None]:
        """A scope whose draws depend on `place`, and leave the generators as they were."""
        if self._used == []:
            yield
            return
        with _swapping:
            used = self._used or [(x, x.fingerprint()) for x in _generators(self._code)]
            states = [x.get() for x, _ in used]
            try:
                for x, key in used:
                    x.seed(key_of(key, self._number, *place))
                before = [x.fingerprint() for x, _ in used if self._used is None]
                yield
                if self._used is None:
                    pairs = zip(used, before, strict=True)
                    self._used = [own for own, old in pairs if own[0].fingerprint() != old]
            finally:
                for (x, _), state in zip(used, states, strict=True):
                    x.set(state)
